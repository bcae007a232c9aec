//! What one scan leaves for the next: whose turn it is, the runs to watch, and the ETags.
//! It lives in the bucket, and losing it costs only calls.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_core::model::repo::Scope;
use muster_core::time::{Time, minutes};
use muster_core::timing::CLOCKS_DIFFER_BY;
use serde::{Deserialize, Serialize};

use super::Scanner;
use super::inventory::Inventory;
use super::rotation::Work;
use super::turn::{Backoff, Outcome, ScanPass, WorkState};
use super::unannounced::Unheard;
use crate::error::{Failure, Result};
use crate::forge::EtagCache;
use crate::lock;
use crate::ports::bucket::cache_prefix;

/// A gap this long between scans shows that the functions, or something that they need, were down.
const OUTAGE_AFTER: Duration = minutes(5);

/// The state that one scan leaves for the next. Format 1 kept repositories by name under `repos`. That field is not
/// read, because a name may have passed to another repository since.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Memory {
    pub(super) generation: u64,
    pub(super) passes: u64,
    /// The time that the clock showed when it was last noted.
    latest: Time,
    config_digest: String,
    pub(super) inventory: Inventory,
    /// The state of each organisation and of the instance, keyed by the scope's path.
    pub(super) wide_scopes: BTreeMap<String, WideScope>,
    /// A moving average of how many repositories the rotation visits in a pass.
    pub(super) pace: f64,
    /// Whether the last pass left work undone for want of calls or time.
    pub(super) ran_short: bool,
    /// The points that passes have spent beyond their share, which are taken from the next passes' shares.
    pub(super) overdrawn: u32,
    pub(super) unheard: Unheard,
    pub(super) pages: EtagCache,
}

/// What the scan remembers of an organisation or the instance.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct WideScope {
    pub jobs: WorkState,
    /// Whether the token was refused the list of jobs when that was last tried.
    pub is_denied: bool,
    pub runners: WorkState,
}

impl Memory {
    /// If the clock was set back, every remembered time moves with it, so that nothing waits out the step.
    /// A step forward is taken for an outage, which only makes work due early.
    pub(super) fn note_time(&mut self, now: Time) {
        let step = self.latest.since(now);
        if self.latest != Time::default() && now.since(self.latest) > OUTAGE_AFTER {
            self.inventory.repos.values_mut().for_each(|repo| repo.jobs.is_behind = true);
        }
        self.latest = now;
        if step <= CLOCKS_DIFFER_BY {
            return;
        }
        let of_scopes = self
            .wide_scopes
            .values_mut()
            .flat_map(|scope| [&mut scope.jobs.tried_at, &mut scope.runners.tried_at]);
        let times = self.inventory.times_mut().chain(of_scopes).chain(self.unheard.times_mut());
        for time in times.filter(|time| **time != Time::default()) {
            *time = *time - step;
        }
    }

    /// Has the runs looked at again if the config has changed, since the new config may want jobs that the old
    /// refused.
    pub(super) fn note_config(&mut self, digest: &str) {
        if self.config_digest != digest {
            self.config_digest = digest.into();
            self.inventory.repos.values_mut().for_each(|repo| repo.runs.reconsider());
        }
    }

    /// Returns the work's state, or `None` if its subject has gone or this kind of work keeps no state.
    pub(super) fn turn(&self, work: &Work) -> Option<&WorkState> {
        match work {
            Work::Search(source) => self.inventory.sources.get(source).map(|source| &source.turn),
            Work::LookUp(_) => None,
            Work::Jobs(key) => self.inventory.repos.get(key).map(|repo| &repo.jobs),
            Work::Runners(key) => self.inventory.repos.get(key).map(|repo| &repo.runners),
            Work::WideJobs(scope) => self.wide_scopes.get(&scope.path()).map(|scope| &scope.jobs),
            Work::WideRunners(scope) => self.wide_scopes.get(&scope.path()).map(|scope| &scope.runners),
        }
    }

    pub(super) fn state_mut(&mut self, work: &Work) -> Option<&mut WorkState> {
        match work {
            Work::Search(source) => self.inventory.sources.get_mut(source).map(|source| &mut source.turn),
            Work::LookUp(_) => None,
            Work::Jobs(key) => self.inventory.repos.get_mut(key).map(|repo| &mut repo.jobs),
            Work::Runners(key) => self.inventory.repos.get_mut(key).map(|repo| &mut repo.runners),
            Work::WideJobs(scope) => Some(&mut self.wide_scope(scope).jobs),
            Work::WideRunners(scope) => Some(&mut self.wide_scope(scope).runners),
        }
    }

    pub(super) fn wide_scope(&mut self, scope: &Scope) -> &mut WideScope {
        self.wide_scopes.entry(scope.path()).or_default()
    }

    pub(super) fn is_failing(&self, work: &Work) -> bool {
        self.turn(work).is_some_and(WorkState::is_failing)
    }

    /// Records how the work went. When a lasting failure ends, the repositories' back-offs are waived, because their
    /// failures may have had the same cause.
    pub(super) fn note_outcome(&mut self, work: &Work, outcome: &Outcome, pass: ScanPass, started_at: Time) {
        let Some(turn) = self.state_mut(work) else { return };
        let recovers =
            *outcome == Outcome::Complete && turn.backoff.as_ref().is_some_and(Backoff::is_lasting);
        turn.note(outcome, pass, started_at);
        if recovers {
            for repo in self.inventory.repos.values_mut() {
                repo.jobs.is_behind |= repo.jobs.is_failing();
                let own = repo.jobs.backoff.iter_mut().chain(&mut repo.runners.backoff);
                own.chain(repo.runs.backoffs_mut()).for_each(Backoff::waive);
            }
        }
    }

    /// Forgets the organisations that have no repository left.
    pub(super) fn trim_wide_scopes(&mut self) {
        let owners: BTreeSet<_> = self.inventory.repos.values().map(|repo| repo.name.owner()).collect();
        let scopes = owners.into_iter().map(|owner| Scope::Org(owner.into())).chain([Scope::Instance]);
        let paths: BTreeSet<_> = scopes.map(|scope| scope.path()).collect();
        self.wide_scopes.retain(|path, _| paths.contains(path));
    }

    pub(super) fn note_pace(&mut self, rotated_per_pass: f64) {
        self.pace += (rotated_per_pass - self.pace) / if self.pace == 0.0 { 1.0 } else { 20.0 };
    }
}

impl Scanner {
    fn memory_key(&self) -> String {
        format!("{}scan.json", cache_prefix(self.context.name()))
    }

    pub(super) async fn recall(&self, generation: u64) -> Result<Memory> {
        let own = lock(&self.memory).take();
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
        *lock(&self.memory) = Some(memory);
    }
}
