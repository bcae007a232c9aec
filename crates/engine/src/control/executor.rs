//! Carries out a plan. Each action is safe to repeat, and the planner repeats those that fail.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use muster_core::model::job::Job;
use muster_core::model::runner::RunnerEvent;
use muster_core::planner::{Action, Plan};
use muster_core::time::minutes;

use super::batch::in_batches;
use super::launcher::LaunchOutcome;
use crate::context::ForgeContext;
use crate::control::{AccessChecker, Auditor, Janitor, Launcher, TaskTracker};
use crate::error::Result;
use crate::records::RecordStore;

/// A job that cannot be read for this long is left to the scan.
const GIVE_UP_REFRESH_AFTER: Duration = minutes(2);

/// What the control loop should do once a step is over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Next {
    PlanAgain,
    Nothing,
}

pub(crate) struct Executor {
    context: Arc<ForgeContext>,
    records: Arc<RecordStore>,
    access: Arc<AccessChecker>,
    tasks: Arc<TaskTracker>,
    janitor: Arc<Janitor>,
    launcher: Launcher,
    auditor: Auditor,
}

impl Executor {
    pub fn new(
        context: Arc<ForgeContext>,
        records: Arc<RecordStore>,
        access: Arc<AccessChecker>,
        tasks: Arc<TaskTracker>,
        janitor: Arc<Janitor>,
        launcher: Launcher,
        auditor: Auditor,
    ) -> Self {
        Self { context, records, access, tasks, janitor, launcher, auditor }
    }

    /// Returns one future for each launch and action, so that the control loop can plan while they run.
    pub(super) fn carry_out(&self, plan: Plan) -> impl Iterator<Item = BoxFuture<'_, Next>> {
        let backlogged = plan.backlogged;
        let launches = in_batches(plan.launches).into_iter().map(move |(runner, batch)| {
            let launch = async move {
                match self.launcher.launch(runner, &batch).await {
                    LaunchOutcome::Started if !backlogged => Next::Nothing,
                    _ => Next::PlanAgain,
                }
            };
            launch.boxed()
        });
        launches.chain(plan.actions.into_iter().map(|action| self.act(action).boxed()))
    }

    async fn act(&self, action: Action) -> Next {
        // The next plan would be the same after these actions, unless they fail and have to be tried again.
        let is_routine = matches!(action, Action::CleanUp { .. } | Action::Assign(..));
        let (what, outcome) = match action {
            Action::ReadJob(job) => ("read a job", self.refresh_job(&job).await),
            Action::Audit(audit) => ("check on idle runners", self.auditor.audit(&audit).await),
            Action::CheckRepo(runners) => ("check a repository", self.access.check_repo(&runners).await),
            Action::CheckScope { pool, scope } => (
                "look for public repositories",
                self.access.check_scope(&self.context.config.pools[&pool], &scope).map_ok(drop).await,
            ),
            Action::Inspect(ids) => ("inspect tasks", self.tasks.inspect(&ids).map_ok(drop).await),
            Action::Resume(runner) => ("resume a launch", self.launcher.resume(&runner.name).await),
            Action::Abandon(runner) => ("give up a launch", self.launcher.abandon(runner).await),
            Action::Assign(name, assignment) => {
                let stored = self.records.apply(&name, RunnerEvent::Assigned(assignment)).await;
                ("note a runner's job", stored.map(drop))
            }
            Action::Retire(runner) => ("retire a runner", self.janitor.retire(&runner).map_ok(drop).await),
            Action::Stop(runner, reason) => ("stop a task", self.janitor.stop(&runner, reason).await),
            Action::CleanUp { runner, deregister, last_try } => {
                ("clean up", self.janitor.clean_up(&runner, deregister, last_try).await)
            }
        };
        if let Err(error) = &outcome {
            tracing::warn!(%error, "could not {what}");
        }
        if outcome.is_ok() && is_routine { Next::Nothing } else { Next::PlanAgain }
    }

    async fn refresh_job(&self, job: &Job) -> Result<()> {
        let read = self.records.reread_job(job).await;
        if read.is_err()
            && job
                .needs_refresh
                .is_some_and(|needs_refresh| self.context.now() > needs_refresh.since + GIVE_UP_REFRESH_AFTER)
        {
            // From now on the job is left to the scan.
            self.records.edit_job(job.id, |job| job.needs_refresh = None).await?;
        }
        read.map(drop)
    }
}
