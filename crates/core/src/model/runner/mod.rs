//! The runner record, from its reservation to its clean-up.

mod end;
mod lifecycle;
mod limits;
mod names;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::end::{Cause, End};
pub use self::lifecycle::{Assignment, Lifecycle, Presence, Progress, RunnerEvent, TaskObservation};
pub use self::limits::Limits;
pub use self::names::RunnerNames;
use crate::model::repo::Scope;
use crate::model::size::Size;
use crate::text::stable_hash;
use crate::time::{Time, seconds};
use crate::timing::{RECONCILER_TIMEOUT, TASK_VISIBLE_WITHIN};

/// Why a runner was launched. The forge may give it any matching job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Job(u64),
    Warm,
    Prewarm,
    /// A task of ours that the table did not know. Its scope and labels are unknown.
    Adopted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunnerState {
    Reserved,
    Launched,
    Finished,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Runner {
    pub name: String,
    /// The runner's number among its forge's reservations, starting from 1.
    pub serial: u64,
    pub pool: String,
    pub scope: Scope,
    /// The forge's id for the scope, if that is a repository. Records of format 1 have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repo_id: Option<u64>,
    pub labels: Vec<String>,
    pub size: Size,
    pub spot: bool,
    /// The name of the image that the runner's MicroVM starts from. A runner on ECS has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    pub purpose: Purpose,
    pub limits: Limits,
    pub reserved_at: Time,
    /// The ledger's [`skipped_seconds`](crate::model::ledger::ClockWatch::skipped_seconds) when the runner was
    /// reserved.
    #[serde(default)]
    pub skipped_seconds: u64,
    #[serde(default)]
    pub progress: Lifecycle,
}

/// An exit this soon after the start shows that the runner did not wait for a job.
const PROMPT_EXIT: Duration = seconds(10);

impl Runner {
    /// Returns the hash that stands for the runner's name in the ledger.
    pub fn id(&self) -> u64 {
        stable_hash(&self.name)
    }

    pub fn is_microvm(&self) -> bool {
        self.image.is_some()
    }

    pub fn state(&self) -> RunnerState {
        match (&self.progress.end, &self.progress.task) {
            (Some(end), _) if end.cause.was_online() => RunnerState::Finished,
            (Some(_), _) => RunnerState::Failed,
            (None, Some(_)) => RunnerState::Launched,
            (None, None) => RunnerState::Reserved,
        }
    }

    /// Whether the runner counts toward its pool's cap.
    pub fn holds_place(&self) -> bool {
        self.progress.end.is_none()
    }

    pub fn cause(&self) -> Option<Cause> {
        self.progress.end.as_ref().map(|end| end.cause)
    }

    pub fn exited_at_once(&self) -> bool {
        let progress = &self.progress;
        let exited_at = progress.exited_at.or(progress.end.as_ref().map(|end| end.at));
        exited_at.zip(progress.started_at).is_some_and(|(exited_at, started_at)| {
            exited_at.since(started_at) < PROMPT_EXIT.min(self.limits.idle() / 2)
        })
    }

    /// Whether RunTask may still be sent for a runner that has no known task. A sweep frees the place of a runner that
    /// has long had no task, so none may be started around that time.
    pub fn may_be_started(&self, now: Time) -> bool {
        let is_withdrawn = self.progress.revoked || self.progress.deregistered;
        self.state() == RunnerState::Reserved
            && !is_withdrawn
            && !self.should_be_visible(now + RECONCILER_TIMEOUT)
    }

    /// Whether a task that is wanted has yet to fetch the runner's credential.
    pub fn needs_credential(&self, now: Time) -> bool {
        self.may_be_started(now)
            || (self.state() == RunnerState::Launched && self.progress.started_at.is_none())
    }

    /// Whether enough time has passed that, if ECS does not know the runner's task, there is no such task.
    pub fn should_be_visible(&self, now: Time) -> bool {
        now >= self.progress.launched_at.unwrap_or(self.reserved_at) + TASK_VISIBLE_WITHIN
    }
}
