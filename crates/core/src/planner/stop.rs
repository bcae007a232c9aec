//! Decides whether a task may be stopped, which would kill any job that it runs.
//!
//! Stopping needs a positive sign that the task runs no job, gathered just before the call. Whatever is unknown or
//! missing counts against stopping. For example, a finished job that names a runner proves nothing on GitHub, where a
//! job that is cancelled as it is offered names a runner that then takes another.

use crate::forge::Capabilities;
use crate::model::job::{JobObservation, JobState};

/// Why the planner wants a task stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    NeverStarted,
    JobOver,
    /// The task's runner has been deregistered, and has not exited.
    Retired,
    /// The runner's pool no longer allows its repository, and the task has not started.
    Revoked,
    PastTimeLimit,
    /// The start script has exited, which does not end a MicroVM.
    Exited,
}

impl StopReason {
    /// Returns the text that is kept with the task as the reason for the stop.
    pub fn describe(self) -> &'static str {
        match self {
            Self::NeverStarted => "Muster: the task did not start in time",
            Self::JobOver => "Muster: the runner's job is over",
            Self::Retired => "Muster: the runner was retired",
            Self::Revoked => "Muster: the pool no longer allows the repository",
            Self::PastTimeLimit => "Muster: the task is past its pool's time limit",
            Self::Exited => "Muster: the runner has exited",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskPhase {
    /// The task's start script has not started.
    Pending,
    Running,
    /// The task's start script has exited, and the task goes on until it is stopped.
    Exited,
    /// The task is on its way out, and AWS will do the rest.
    Stopping,
}

/// The forge's answer to a request to remove a registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    Gone,
    /// The runner has a job, so its registration stays.
    Busy,
}

/// What a complete listing of a scope's running jobs says about one of the scope's runners.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunningJobs {
    IncludeRunner,
    ExcludeRunner,
    /// The forge has no such listing for the scope.
    Unlistable,
}

/// What AWS and the forge said just before a stop. A field is `None` if its question was not asked, or not answered.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    pub task: Option<TaskPhase>,
    pub removal: Option<Removal>,
    pub running_jobs: Option<RunningJobs>,
    /// What the forge now says of the job that the runner took.
    pub own_job: Option<JobObservation>,
}

pub fn may_stop(runner: &str, reason: StopReason, evidence: &Evidence, forge: &Capabilities) -> bool {
    match (evidence.task, reason) {
        (None | Some(TaskPhase::Stopping), _) => false,
        (Some(TaskPhase::Exited), _) | (_, StopReason::PastTimeLimit) => true,
        (_, StopReason::Exited) => false,
        (Some(phase), StopReason::NeverStarted | StopReason::Revoked) => phase == TaskPhase::Pending,
        (_, StopReason::JobOver) if !forge.protects_busy_runners => {
            evidence.own_job.as_ref().is_some_and(|job| is_over_for(runner, job))
        }
        _ if evidence.removal != Some(Removal::Gone) => false,
        (Some(TaskPhase::Pending), _) => true,
        // It is widely reported, but not documented, that GitHub refuses to remove a busy runner. So the running jobs
        // are checked as well wherever they can be listed.
        _ => matches!(evidence.running_jobs, Some(RunningJobs::ExcludeRunner | RunningJobs::Unlistable)),
    }
}

/// Whether the runner is done with `job`. Gitea gives a one-job runner no second job, and runs a job again under the
/// same id.
fn is_over_for(runner: &str, job: &JobObservation) -> bool {
    match (job.state, job.runner.as_deref()) {
        (JobState::Running, taker) => taker.is_some_and(|taker| taker != runner),
        // A status that is new to Muster reads as waiting, and so proves nothing.
        (JobState::Waiting, _) => false,
        (JobState::Queued | JobState::Done, _) => true,
    }
}
