//! Carrying out the planner's actions. Each is safe to repeat, and the planner repeats those that fail.

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use muster_core::facts::key;
use muster_core::job::Job;
use muster_core::plan::Action;
use muster_core::time::minutes;

use crate::compute::Task;
use crate::dispatcher::Dispatcher;
use crate::error::Result;

impl Dispatcher {
    /// Each future tells whether to plan again.
    pub fn carry_out(&self, actions: Vec<Action>) -> Vec<BoxFuture<'_, bool>> {
        let (mut futures, mut to_inspect) = (Vec::new(), Vec::new());
        for action in actions {
            match action {
                // One call describes a hundred tasks.
                Action::Inspect(runner) => to_inspect.extend(runner.progress.task),
                action => futures.push(self.act(action).boxed()),
            }
        }
        if !to_inspect.is_empty() {
            let inspected =
                async move { succeeded("inspect tasks", self.inspect(&to_inspect).map_ok(drop).await) };
            futures.push(inspected.map(|_| true).boxed());
        }
        futures
    }

    async fn act(&self, action: Action) -> bool {
        // The next plan would be the same after these, unless they fail and have to be tried again.
        let is_routine = matches!(action, Action::CleanUp { .. } | Action::Assign(..));
        let (what, outcome) = match action {
            Action::ReadJob(job) => ("read a job", self.settle_doubt(&job).await),
            Action::Audit(audit) => ("check on idle runners", self.audit(&audit).await),
            Action::CheckRepo(runners) => ("check a repository", self.check_repo(&runners).await),
            Action::CheckScope { pool, scope } => (
                "look for public repositories",
                self.check_scope(&self.config.pools[&pool], &scope).map_ok(drop).await,
            ),
            Action::Inspect(runner) => {
                ("inspect a task", self.inspect(runner.progress.task.as_slice()).map_ok(drop).await)
            }
            Action::Resume(runner) => ("resume a launch", self.resume(&runner.name).await),
            Action::Abandon(runner) => ("give up a launch", self.abandon(runner).await),
            Action::Assign(name, assignment) => {
                let stored =
                    self.edit_runner(&name, |runner| runner.progress.assignment = Some(assignment.clone()));
                ("note a runner's job", stored.map_ok(drop).await)
            }
            Action::Retire(runner) => ("retire a runner", self.retire(&runner).map_ok(drop).await),
            Action::Stop(runner, reason) => ("stop a task", self.stop(&runner, reason).await),
            Action::CleanUp { runner, deregister, last_try } => {
                ("clean up", self.clean_up(&runner, deregister, last_try).await)
            }
        };
        !(succeeded(what, outcome) && is_routine)
    }

    async fn settle_doubt(&self, job: &Job) -> Result<()> {
        let read = self.reread_job(job).await;
        if read.is_err() && job.doubt.is_some_and(|doubt| self.now() > doubt.since + minutes(2)) {
            // The scan takes it from here.
            self.edit_job(job.id, |job| job.doubt = None).await?;
        }
        read.map(drop)
    }

    /// Asks ECS about these tasks, and records what it says.
    pub async fn inspect(&self, arns: &[String]) -> Result<Vec<Task>> {
        let tasks = self.compute.describe(arns).await?;
        for task in &tasks {
            self.task_changed(task).await?;
        }
        Ok(tasks)
    }

    /// Returns whether it was news.
    pub async fn task_changed(&self, task: &Task) -> Result<bool> {
        let Some(owner) = task.owner().filter(|owner| self.namer.owns(owner.runner)) else {
            return Ok(false);
        };
        match self.table.get(&key::runner(owner.runner)).await? {
            Some(record) => self.record_task(record, task).await,
            None => Ok(false),
        }
    }
}

fn succeeded(what: &str, outcome: Result<()>) -> bool {
    outcome.inspect_err(|error| tracing::warn!(%error, "could not {what}")).is_ok()
}
