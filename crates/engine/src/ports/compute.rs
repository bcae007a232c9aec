//! The service that runs one task for each runner.

use std::fmt::Debug;

use async_trait::async_trait;
use muster_core::model::runner::{Cause, Runner, TaskObservation};
use muster_core::planner::stop::TaskPhase;
use muster_core::time::Time;

use crate::error::{CallError, Result};

#[async_trait]
pub trait Compute: Send + Sync {
    /// Starts at most one task for the runner, however often it is called. The runner's credential is in the
    /// bucket by then.
    async fn run(&self, forge: &str, runner: &Runner) -> Launch;
    /// Describes the tasks with these ids. It leaves out those that the service does not know, which may just be too
    /// new.
    async fn describe(&self, ids: &[String]) -> Result<Vec<Task>>;
    /// Returns the id of every task of this deployment whose start script may be running, or an error. Tasks that
    /// have yet to start may be among them.
    async fn list(&self) -> Result<Vec<String>>;
    async fn stop(&self, id: &str, reason: &str) -> Result<()>;
}

#[derive(Debug)]
pub enum Launch {
    /// The runner has the task with this id.
    Started(String),
    /// The service answered that this runner has no task, and would answer so again.
    Declined(Cause, String),
    /// This call started nothing, which says nothing of an earlier one.
    Refused(Cause, CallError),
    /// The call may or may not have started a task.
    Unknown(CallError),
}

/// What the service said about a task at one moment.
#[derive(Clone, Debug)]
pub struct Task {
    pub observation: TaskObservation,
    /// This is `None` for a task that no Muster launched.
    pub owner: Option<Owner>,
    /// This is `None` if the service tells neither whether the task has started nor whether it has exited.
    pub phase: Option<TaskPhase>,
    pub created_at: Time,
}

/// The names that a task was launched with.
#[derive(Clone, Debug)]
pub struct Owner {
    pub forge: String,
    pub pool: String,
    pub runner: String,
    /// The image of a MicroVM.
    pub image: Option<String>,
}

/// Where the tasks' output goes.
pub trait TaskLogs: Debug + Send + Sync {
    /// Returns an address or a path at which an operator can read the task's log.
    fn location(&self, pool: &str, task: &str) -> String;
}

/// The last part of a task's id, which is what people know the task by.
pub fn short_id(task: &str) -> &str {
    task.rsplit('/').next().unwrap_or(task)
}
