//! What has happened to a runner since it was reserved, and the one function that changes that.
//!
//! A runner goes from reserved to launched to ended, and is then cleaned up. Events come from several functions,
//! late, twice or out of order, so applying one never undoes what an earlier one has shown. The exception is a task
//! that turns up after Muster has given up on it. For example, if a launch is recorded as failed and ECS then
//! reports the task running, the runner counts toward its pool's cap again.

use std::ops::Deref;

use serde::{Deserialize, Serialize};

use super::{Cause, End, Runner, RunnerState};
use crate::model::repo::Repo;
use crate::time::Time;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RunnerEvent {
    /// The forge has registered the runner under this id.
    Registered(u64),
    /// The launch has started no task. This is ignored once the runner has a task or an end.
    LaunchFailed(End),
    /// The launch was throttled several times over.
    LaunchThrottled,
    /// The compute service has described the runner's task.
    TaskObserved {
        task: TaskObservation,
        at: Time,
    },
    /// The compute service has known nothing of the task for longer than a new task can take to show.
    TaskLost(End),
    /// The forge's list of runners was read, to learn why this runner has taken no job.
    Audited {
        at: Time,
        presence: Presence,
        busy: bool,
    },
    Assigned(Assignment),
    /// The forge has refused to remove the runner, because it has a job.
    FoundBusy,
    /// The runner's pool no longer allows its repository.
    Revoked,
    /// The runner has no registration, because it was removed or never asked for.
    Deregistered,
    CredentialDeleted,
    /// Nothing of the runner is left to remove. This is ignored while it may have a task.
    CleanedUp,
}

/// A runner's [`Progress`], which anybody can read and only [`Runner::apply`] can change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Lifecycle(Progress);

impl From<Progress> for Lifecycle {
    fn from(progress: Progress) -> Self {
        Self(progress)
    }
}

impl Deref for Lifecycle {
    type Target = Progress;

    fn deref(&self) -> &Progress {
        &self.0
    }
}

/// What the compute service said about a task at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskObservation {
    pub id: String,
    pub started_at: Option<Time>,
    /// When the task's start script exited or was told to exit. The task can take up to a minute from then to stop.
    pub exited_at: Option<Time>,
    /// The end is set once the task has stopped.
    pub end: Option<End>,
}

/// The job that a runner took. The job's own record may expire, or come to name another runner.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub job: u64,
    pub repo: Repo,
    pub at: Time,
}

/// How the forge listed a runner that had been given no job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    Online,
    Offline,
    Absent,
}

/// What has become of a reservation. A field stays set, unless a task that was thought lost turns up.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The forge's id for the runner. Once the id is stored, RunTask may have been sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub registration: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launched_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    /// When the API was last asked whether the runner has taken one of its scope's queued jobs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audited_at: Option<Time>,
    /// How the forge listed the runner when it was last asked before the runner ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub presence: Option<Presence>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub assignment: Option<Assignment>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exited_at: Option<Time>,
    /// ECS throttled the runner's launch several times over.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub throttled: bool,
    /// The runner's repository has been moved, or made public, so that its pool no longer allows it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub revoked: bool,
    /// The forge has said that the runner has a job.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub found_busy: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub deregistered: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub credential_deleted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<End>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cleaned: bool,
}

impl Runner {
    pub fn apply(&mut self, event: RunnerEvent) {
        let is_reserved = self.state() == RunnerState::Reserved;
        let is_live = self.holds_place();
        let progress = &mut self.progress.0;
        match event {
            RunnerEvent::Registered(id) => progress.registration = Some(id),
            RunnerEvent::LaunchFailed(end) if is_reserved => progress.end = Some(end),
            RunnerEvent::TaskLost(end) if is_live => progress.end = Some(end),
            RunnerEvent::LaunchFailed(_) | RunnerEvent::TaskLost(_) => {}
            RunnerEvent::LaunchThrottled => progress.throttled = true,
            RunnerEvent::TaskObserved { task, at } => self.observe(&task, at),
            RunnerEvent::Audited { at, presence, busy } => {
                progress.audited_at = Some(at);
                if is_live {
                    progress.presence = Some(presence);
                    progress.found_busy |= busy;
                }
            }
            RunnerEvent::Assigned(assignment) => progress.assignment = Some(assignment),
            RunnerEvent::FoundBusy => progress.found_busy = true,
            RunnerEvent::Revoked => progress.revoked = true,
            RunnerEvent::Deregistered => progress.deregistered = true,
            RunnerEvent::CredentialDeleted => progress.credential_deleted = true,
            RunnerEvent::CleanedUp => progress.cleaned = !is_live,
        }
    }

    /// Observations of a task may come late, twice or in any order.
    fn observe(&mut self, task: &TaskObservation, now: Time) {
        let progress = &mut self.progress.0;
        if progress.task.is_none() || progress.end.as_ref().is_some_and(|end| end.cause == Cause::Lost) {
            // The task exists after all, whatever was concluded while it could not be seen.
            progress.task = Some(task.id.clone());
            progress.launched_at.get_or_insert(now);
            progress.end = None;
            progress.cleaned = false;
        }
        // A start before the reservation shows that ECS's clock is behind ours, so the timers count from now.
        let started_at = task.started_at.map(|at| if at < self.reserved_at { now } else { at });
        progress.started_at = progress.started_at.or(started_at);
        progress.exited_at = progress.exited_at.or(task.exited_at);
        if let (None, Some(end)) = (&progress.end, &task.end) {
            progress.end = Some(end.clone());
            self.progress.0.end = Some(End { cause: self.explain(end.cause), ..end.clone() });
        }
    }

    /// Refines the cause that ECS gave. ECS knows only how the task ended, and what Muster did and saw can tell why.
    fn explain(&self, cause: Cause) -> Cause {
        let progress = &self.progress;
        let was_retired = progress.deregistered && progress.assignment.is_none();
        match (cause, progress.presence) {
            (Cause::Stopped | Cause::CouldNotStart, Some(Presence::Offline)) if was_retired => {
                Cause::NeverOnline
            }
            (Cause::Stopped, Some(Presence::Online)) if was_retired => Cause::Idle,
            // GitHub removes idle runners by itself now and then, which is no fault unless it comes at once.
            (Cause::Idle, _) if !progress.deregistered && self.exited_at_once() => Cause::Dismissed,
            _ => cause,
        }
    }
}
