//! This module holds the records of runs, jobs and runners, which GitHub's and Gitea's APIs both describe.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::JobSpec;

pub type OwnerId = u64;
pub type RepoId = u64;
pub type RunId = u64;
pub type JobId = u64;
pub type RunnerId = u64;

/// The last id given out of each kind. The ranges differ, so that a client that mixes up two kinds is
/// refused. Job and run ids exceed 32 bits, as GitHub's do.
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

/// The level at which a runner is registered, which decides whose jobs the runner may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Scope {
    Repo(RepoId),
    Owner(OwnerId),
    Instance,
}

/// An index of the contents of one scope, so that no call has to scan the whole forge.
#[derive(Default)]
pub(super) struct ScopeIndex {
    pub repos: BTreeSet<RepoId>,
    /// The jobs that runners may take, longest-waiting first.
    pub queue: BTreeSet<(Timestamp, JobId)>,
    /// The number of times that a job has been put in the queue.
    pub queue_version: u64,
    pub last_claim: Option<Timestamp>,
    /// The scope's jobs by state. Only Gitea lists a scope's jobs, so the map is empty on GitHub.
    pub jobs: BTreeMap<JobState, BTreeSet<JobId>>,
    pub runners: BTreeSet<RunnerId>,
    /// The scope's runners by name. The map is empty on Gitea, where names need not be unique.
    pub runner_names: BTreeMap<String, RunnerId>,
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
    /// The number of `jobs` in each state. A state with no jobs has no entry.
    pub(super) tally: BTreeMap<JobState, usize>,
    pub(super) max_parallel: Option<usize>,
    pub(super) concurrency: Option<String>,
    pub(super) failed_at_startup: bool,
}

impl Run {
    pub(super) fn may_hold_jobs(&self) -> bool {
        self.max_parallel.is_some() || self.concurrency.is_some() || self.failed_at_startup
    }

    /// Records in the tally that one job has changed state.
    pub(super) fn recount(&mut self, from: JobState, to: JobState) {
        *self.tally.entry(to).or_default() += 1;
        self.tally.entry(from).and_modify(|count| *count -= 1);
        self.tally.retain(|_, count| *count > 0);
    }

    /// Derives the run's status from its jobs. GitHub documents no rule for it, but as on GitHub, a run that
    /// is waiting or in progress can have queued jobs.
    pub(super) fn derive_status(&self) -> RunStatus {
        let states = || self.tally.keys();
        let all_ended = !self.jobs.is_empty() && states().all(|state| state.conclusion().is_some());
        if all_ended || self.failed_at_startup {
            RunStatus::Completed
        } else if let Some(status) = self.listed_as {
            status
        } else if self.tally.contains_key(&JobState::Waiting) {
            RunStatus::Waiting
        } else if states().any(|&state| state >= JobState::Running) {
            RunStatus::InProgress
        } else {
            RunStatus::Queued
        }
    }

    /// Returns the worst conclusion among the run's jobs. Conclusions are ordered from best to worst.
    pub(super) fn derive_conclusion(&self) -> Option<Conclusion> {
        if self.failed_at_startup {
            return Some(Conclusion::Failure);
        }
        self.tally.keys().filter_map(|state| state.conclusion()).max()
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
    /// The job waits for its `needs`. Gitea shows it as waiting; GitHub does not show it yet.
    Blocked,
    /// The job waits for approval.
    Waiting,
    Queued,
    Running,
    Done(Conclusion),
}

impl JobState {
    /// Returns the `status` that both forges report.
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
    /// The run's attempt on GitHub, or the number of times that a runner has taken the job on Gitea.
    pub attempt: u32,
    pub created_at: Timestamp,
    pub queued_at: Option<Timestamp>,
    pub started_at: Option<Timestamp>,
    pub completed_at: Option<Timestamp>,
    /// The job keeps the id and name of the runner that took it, even after that runner is deleted.
    pub runner: Option<(RunnerId, String)>,
    pub(super) position: usize,
    pub(super) shown_waiting_until: Option<Timestamp>,
    /// Whether the job's run holds it back from runners although it is queued.
    pub(super) held: bool,
}

impl Job {
    /// Returns whether a matching runner would get the job now. A job can show as queued and not be on offer.
    pub fn is_on_offer(&self) -> bool {
        self.state == JobState::Queued && !self.held && !self.spec.withheld
    }

    /// Returns the job's key in a [`ScopeIndex::queue`], if it belongs there.
    pub(super) fn queue_key(&self) -> Option<(Timestamp, JobId)> {
        self.queued_at.filter(|_| self.is_on_offer()).map(|queued_at| (queued_at, self.id))
    }

    pub(super) fn runner_id(&self) -> Option<RunnerId> {
        self.runner.as_ref().map(|&(id, _)| id)
    }

    /// Sets the state and its timestamps, and returns the change that the forge reports as an [`Event`].
    pub(super) fn enter(&mut self, state: JobState, now: Timestamp) -> Option<Change> {
        self.state = state;
        match state {
            JobState::Blocked => {
                self.queued_at = None;
                self.started_at = None;
                self.completed_at = None;
                self.runner = None;
                None
            }
            JobState::Waiting => Some(Change::Waiting),
            JobState::Queued => {
                self.queued_at = Some(now);
                Some(Change::Queued)
            }
            JobState::Running => {
                self.started_at = Some(now);
                self.runner_id().map(|runner| Change::Started { runner })
            }
            JobState::Done(conclusion) => {
                self.completed_at = Some(now);
                Some(Change::Finished(conclusion))
            }
        }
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
    /// Whether the runner was deleted during a job that it may still finish.
    pub(super) deleted: bool,
    /// The queue version at which the runner lost a race for a job. It takes none until the version changes.
    pub(super) stalled_at: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Presence {
    NeverSeen,
    /// The runner is assumed to be polling, so that a simulation need not send the polls.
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
    /// The job waits for approval.
    Waiting,
    Queued,
    /// A queued job was released, or other runners may now take it. No webhook reports this change.
    Offered,
    Started {
        runner: RunnerId,
    },
    Finished(Conclusion),
}
