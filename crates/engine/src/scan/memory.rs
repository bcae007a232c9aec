//! What one scan leaves for the next: the rotation's place, the runs to watch, and the ETags.
//! It lives in the bucket, and losing it costs only calls.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_core::job::{Job, JobState};
use muster_core::repo::Repo;
use muster_core::time::{Time, minutes, seconds};
use serde::{Deserialize, Serialize};

use super::rotation::{Depth, Outcome};
use crate::bucket::cache_prefix;
use crate::dispatcher::Dispatcher;
use crate::error::{Failure, Result};
use crate::forge::EtagCache;
use crate::lock;

/// How long after its last job a repository is looked at on every pass.
const ACTIVE_FOR: Duration = minutes(12);
const DISCOVER_EVERY: Duration = seconds(270);
/// Up to here discovery is one conditional call, and is made on every pass.
const REPOS_PER_PAGE: usize = 100;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Memory {
    pub(super) generation: u64,
    pub(super) repos: BTreeMap<Repo, RepoMemory>,
    pub(super) discovered_at: Time,
    pub(super) discovery_fails: bool,
    /// Gitea's wide lists that the token may not read, with when to try each again.
    pub(super) denied: BTreeMap<String, Time>,
    pub(super) wide_scopes_swept_at: Time,
    /// Repositories that the rotation gets through in a pass, smoothed.
    pub(super) pace: f64,
    pub(super) pages: EtagCache,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct RepoMemory {
    pub active_until: Time,
    /// When calls run short, the active repository that was looked at longest ago is next.
    pub glanced_at: Time,
    /// The rotation's cursor: the repository that was tried longest ago is next.
    pub tried_at: Time,
    pub fully_tried_at: Time,
    pub swept_at: Option<Time>,
    pub failing: bool,
    pub newest_run: u64,
    pub runs: BTreeMap<u64, RunMemory>,
}

/// A GitHub run that may still produce jobs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct RunMemory {
    /// Its status and attempt when a list last showed it.
    pub stage: (String, u32),
    pub updated_at: Time,
    /// Its unfinished jobs when they were last listed.
    pub open: Vec<u64>,
    /// When to list them again even if nothing seems to have changed.
    pub due_at: Time,
}

impl Memory {
    pub(super) fn is_discovery_due(&self, now: Time) -> bool {
        self.repos.len() < REPOS_PER_PAGE || now >= self.discovered_at + DISCOVER_EVERY
    }

    /// A job that waits days for an approval does not keep its repository active.
    pub(super) fn note_activity(&mut self, job: &Job, now: Time) {
        if let Some(repo) = self.repos.get_mut(&job.repo) {
            let last_active =
                if matches!(job.state, JobState::Queued | JobState::Running) { now } else { job.since };
            repo.active_until = repo.active_until.max(last_active + ACTIVE_FOR);
        }
    }

    pub(super) fn note_pace(&mut self, rotated: usize) {
        let rotated = rotated as f64;
        self.pace = if self.generation == 0 { rotated } else { self.pace + (rotated - self.pace) / 20.0 };
    }
}

impl RepoMemory {
    pub fn active(now: Time) -> Self {
        Self { active_until: now + ACTIVE_FOR, ..Self::default() }
    }

    pub fn note_visit(&mut self, depth: Depth, outcome: Outcome, at: Time) {
        if outcome == Outcome::Postponed {
            return;
        }
        self.failing = outcome == Outcome::Failed;
        if depth >= Depth::Common {
            self.tried_at = at;
            self.swept_at = if self.failing { self.swept_at } else { Some(at) };
        }
        if depth == Depth::Full {
            self.fully_tried_at = at;
        }
    }
}

impl Dispatcher {
    fn memory_key(&self) -> String {
        format!("{}scan.json", cache_prefix(self.name()))
    }

    pub(super) async fn recall(&self, generation: u64) -> Result<Memory> {
        let own = lock(&self.scan_memory).take();
        if let Some(current) = own.filter(|memory| memory.generation == generation) {
            return Ok(current);
        }
        let stored = match self.bucket.get(&self.memory_key()).await {
            // Nothing can launch while the bucket is down, and starting afresh each minute would spend the
            // calls that are needed when it is back.
            Err(error) if error.failure == Failure::Unknown => return Err(error),
            stored => stored.inspect_err(|error| tracing::warn!(%error, "scanning afresh")),
        };
        Ok(stored.ok().flatten().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default())
    }

    pub(super) async fn remember(&self, memory: Memory) {
        if let Ok(json) = serde_json::to_vec(&memory)
            && let Err(error) = self.bucket.put(&self.memory_key(), json.into()).await
        {
            tracing::warn!(%error, "could not share the scan's memory");
        }
        *lock(&self.scan_memory) = Some(memory);
    }
}
