//! The records that both dialects describe.

use std::collections::{BTreeMap, BTreeSet};

use http::StatusCode;
use jiff::Timestamp;

use super::JobSpec;

pub type OwnerId = u64;
pub type RepoId = u64;
pub type RunId = u64;
pub type JobId = u64;
pub type RunnerId = u64;

/// The last id of each kind. The ranges differ, so that a client which mixes up two kinds is refused;
/// job and run ids exceed 32 bits, as GitHub's do.
pub(super) struct Ids {
    pub owner: OwnerId,
    pub repo: RepoId,
    pub run: RunId,
    pub job: JobId,
    pub runner: RunnerId,
    pub delivery: u64,
    pub request: u64,
}

impl Default for Ids {
    fn default() -> Self {
        Self {
            owner: 9_000_000,
            repo: 70_000_000,
            run: 30_000_000_000,
            job: 100_000_000_000,
            runner: 0,
            delivery: 0,
            request: 0,
        }
    }
}

pub(super) fn next(last: &mut u64) -> u64 {
    *last += 1;
    *last
}

/// Where a runner is registered, and so whose jobs it may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    Repo(RepoId),
    Owner(OwnerId),
    Instance,
}

/// What a scope holds, kept so that no call scans the whole forge.
#[derive(Default)]
pub(super) struct ScopeIndex {
    pub repos: BTreeSet<RepoId>,
    /// The jobs on offer, longest-waiting first.
    pub queue: BTreeSet<(Timestamp, JobId)>,
    /// How many jobs were ever queued.
    pub queue_version: u64,
    pub last_claim: Option<Timestamp>,
    /// Gitea only.
    pub jobs: BTreeMap<JobState, BTreeSet<JobId>>,
    pub runners: BTreeSet<RunnerId>,
    /// GitHub only: on Gitea, names need not be unique.
    pub runner_names: BTreeMap<String, RunnerId>,
}

pub(super) struct Owner {
    pub id: OwnerId,
    pub login: String,
    pub personal: bool,
    pub installation: Option<u64>,
    /// Whether the App's installation here has the permissions for runners.
    pub app_manages_runners: bool,
}

#[derive(Debug)]
pub struct Repo {
    pub id: RepoId,
    pub full_name: String,
    pub private: bool,
    pub archived: bool,
    pub removed: bool,
    /// A policy forbids new runners at this repository's own scope.
    pub refuses_runners: bool,
    pub(super) owner: OwnerId,
    pub(super) broken: Option<StatusCode>,
    pub(super) last_run_number: u64,
    pub(super) runs: BTreeSet<(Timestamp, RunId)>,
    pub(super) runs_by_status: BTreeMap<RunStatus, BTreeSet<(Timestamp, RunId)>>,
    /// The live runs of each `concurrency` group. The first holds the group.
    pub(super) concurrency_groups: BTreeMap<String, Vec<RunId>>,
}

impl Repo {
    /// Whether every call about it fails.
    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    pub(super) fn name(&self) -> &str {
        self.full_name.split_once('/').map_or("", |(_, name)| name)
    }

    /// The scopes whose runners may take this repository's jobs.
    pub fn scopes(&self) -> [Scope; 3] {
        [Scope::Repo(self.id), Scope::Owner(self.owner), Scope::Instance]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum RunStatus {
    Requested,
    Pending,
    Queued,
    Waiting,
    InProgress,
    Completed,
}

impl RunStatus {
    pub(super) const ALL: [Self; 6] =
        [Self::Requested, Self::Pending, Self::Queued, Self::Waiting, Self::InProgress, Self::Completed];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Requested => "requested",
            Self::Pending => "pending",
            Self::Queued => "queued",
            Self::Waiting => "waiting",
            Self::InProgress => "in_progress",
            Self::Completed => "completed",
        }
    }
}

#[derive(Debug)]
pub struct Run {
    pub id: RunId,
    pub repo: RepoId,
    pub attempt: u32,
    pub status: RunStatus,
    pub conclusion: Option<Conclusion>,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
    /// The jobs of the latest attempt, in the order of the spec.
    pub jobs: Vec<JobId>,
    pub(super) earlier_jobs: Vec<JobId>,
    pub(super) number: u64,
    pub(super) listed_as: Option<RunStatus>,
    /// How many of `jobs` are in each state. States with none are absent.
    pub(super) tally: BTreeMap<JobState, usize>,
    pub(super) max_parallel: Option<usize>,
    pub(super) concurrency: Option<String>,
    pub(super) failed_at_startup: bool,
}

impl Run {
    pub(super) fn may_hold_jobs(&self) -> bool {
        self.max_parallel.is_some() || self.concurrency.is_some() || self.failed_at_startup
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Conclusion {
    Skipped,
    Success,
    Failure,
    Cancelled,
}

impl Conclusion {
    pub(super) const ALL: [Self; 4] = [Self::Skipped, Self::Success, Self::Failure, Self::Cancelled];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Skipped => "skipped",
            Self::Success => "success",
            Self::Failure => "failure",
            Self::Cancelled => "cancelled",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum JobState {
    /// Held by `needs`. Gitea shows it as waiting; GitHub does not show it yet.
    Blocked,
    /// Held for approval.
    Waiting,
    Queued,
    Running,
    Done(Conclusion),
}

impl JobState {
    /// The `status` that both forges report.
    pub fn status(self) -> &'static str {
        match self {
            Self::Blocked | Self::Waiting => "waiting",
            Self::Queued => "queued",
            Self::Running => "in_progress",
            Self::Done(_) => "completed",
        }
    }

    pub fn conclusion(self) -> Option<Conclusion> {
        match self {
            Self::Done(conclusion) => Some(conclusion),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub struct Job {
    pub id: JobId,
    pub run: RunId,
    pub repo: RepoId,
    pub spec: JobSpec,
    pub state: JobState,
    /// GitHub: the run's attempt. Gitea: how many times a runner has picked the job up.
    pub attempt: u32,
    pub created_at: Timestamp,
    pub queued_at: Option<Timestamp>,
    pub started_at: Option<Timestamp>,
    pub completed_at: Option<Timestamp>,
    /// The id and name of the runner that took it, kept after that runner is deleted.
    pub runner: Option<(RunnerId, String)>,
    pub(super) position: usize,
    pub(super) shown_waiting_until: Option<Timestamp>,
    /// Queued, but kept from runners by its run.
    pub(super) held: bool,
}

impl Job {
    /// Whether a matching runner would be given it now. The API shows a job as queued either way.
    pub fn is_on_offer(&self) -> bool {
        self.state == JobState::Queued && !self.held && !self.spec.withheld
    }
}

#[derive(Debug)]
pub struct Runner {
    pub id: RunnerId,
    pub name: String,
    pub scope: Scope,
    pub labels: Vec<String>,
    pub ephemeral: bool,
    pub job: Option<JobId>,
    pub(super) presence: Presence,
    /// Deleted in the middle of a job that it may still finish.
    pub(super) deleted: bool,
    /// The queue version at which it lost a wake-up.
    pub(super) stalled_at: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Presence {
    NeverSeen,
    /// Taken to be polling, so that a simulation need not.
    Connected,
    LastSeen(Timestamp),
}

impl Runner {
    pub fn is_online(&self, now: Timestamp) -> bool {
        self.seen_within(60, now)
    }

    pub(super) fn seen_within(&self, seconds: i64, now: Timestamp) -> bool {
        match self.presence {
            Presence::NeverSeen => false,
            Presence::Connected => true,
            Presence::LastSeen(seen) => now.duration_since(seen).as_secs() < seconds,
        }
    }

    pub(super) fn status(&self, now: Timestamp) -> &'static str {
        if self.is_online(now) { "online" } else { "offline" }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub at: Timestamp,
    pub job: JobId,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Held for approval.
    Waiting,
    Queued,
    /// A queued job was released, or has come within reach of other runners. No webhook tells of it.
    Offered,
    Started {
        runner: RunnerId,
    },
    Finished(Conclusion),
}
