//! Carrying out the planner's chores. Each is safe to repeat, and the planner repeats those that fail.

use std::collections::BTreeSet;

use futures::FutureExt;
use futures::future::BoxFuture;
use muster_core::config::ForgeKind;
use muster_core::facts::key;
use muster_core::job::{Job, JobState, Sighting};
use muster_core::plan::{Chore, MOST_RUNS_PER_AUDIT, RunJobs, StopReason};
use muster_core::runner::Runner;
use muster_core::time::minutes;

use crate::bucket::credential_key;
use crate::compute::Task;
use crate::dispatcher::Dispatcher;
use crate::error::{CallError, Failure, Result};
use crate::forge::{Gap, Removal};
use crate::record::log_listing;

impl Dispatcher {
    /// Each future tells whether to plan again.
    pub fn chores(&self, chores: Vec<Chore>) -> Vec<BoxFuture<'_, bool>> {
        let (mut futures, mut to_inspect) = (Vec::new(), Vec::new());
        for chore in chores {
            let (what, future) = match chore {
                Chore::Inspect(runner) => {
                    to_inspect.extend(runner.progress.task);
                    continue;
                }
                Chore::CleanUp { runner, deregister, last_try } => {
                    futures.push(async move { !succeeded("clean up", self.clean_up(&runner, deregister, last_try).await) }.boxed());
                    continue;
                }
                Chore::ReadJob(job) => ("read a job", async move { self.settle_doubt(&job).await }.boxed()),
                Chore::Audit { runs, runners } => {
                    ("check on idle runners", async move { self.audit(&runs, &runners).await }.boxed())
                }
                Chore::Resume(runner) => {
                    ("resume a launch", async move { self.resume(&runner.name).await }.boxed())
                }
                Chore::Abandon(runner) => ("give up a launch", self.abandon(runner).boxed()),
                Chore::Retire(runner) => {
                    ("retire a runner", async move { self.retire(&runner).await }.boxed())
                }
                Chore::Stop(runner, reason) => {
                    ("stop a task", async move { self.stop(&runner, &reason).await }.boxed())
                }
            };
            futures.push(then_plan(what, future));
        }
        if !to_inspect.is_empty() {
            futures.push(then_plan(
                "inspect tasks",
                async move { self.inspect(&to_inspect).await.map(drop) }.boxed(),
            ));
        }
        futures
    }

    async fn settle_doubt(&self, job: &Job) -> Result<()> {
        let read = self.reread_job(job, None).await;
        if read.is_err() && job.doubt.is_some_and(|doubt| self.now() > doubt.since + minutes(2)) {
            // The scan takes it from here.
            let record = self.table.get::<Job>(&key::job(job.id)).await?;
            self.table.update(record, |record| Some(Job { doubt: None, ..record?.value.clone() })).await?;
        }
        read.map(drop)
    }

    async fn audit(&self, runs: &[RunJobs], runners: &[String]) -> Result<()> {
        let asked_at = self.now();
        let mut still_queued = BTreeSet::new();
        let mut note =
            |job: &Sighting| still_queued.extend((job.state == JobState::Queued).then_some(job.id));
        for run in runs {
            let mut unseen: Vec<&Job> = run.queued.iter().collect();
            if unseen.len() > 1 {
                let listing = self.api.jobs_of_run(&run.repo, run.run_id, None).await;
                log_listing(
                    "jobs",
                    &run.repo,
                    Some(run.run_id),
                    &listing,
                    Some(listing.items.iter().filter(|job| self.wants_runner(job)).count()),
                );
                unseen.retain(|job| listing.items.iter().all(|seen| seen.id != job.id));
                for sighting in listing.items {
                    note(&sighting);
                    let known = self.known_job(sighting.id).await;
                    if known.is_some() || self.explains_a_runner(&sighting).await {
                        self.record_answer(known, sighting, &run.queued[0].repo_info(), asked_at).await?;
                    }
                }
                if let Some(gap) = listing.gap.filter(|gap| !gap.has_status(&[404])) {
                    return Err(incomplete("jobs", gap));
                }
            }
            for job in unseen {
                self.reread_job(job, None).await?.inspect(&mut note);
            }
        }
        // Jobs are handed out oldest first, so the runners may have got further than the runs that were read.
        let is_used_up = |run: &RunJobs| run.queued.iter().all(|job| !still_queued.contains(&job.id));
        if runs.len() == MOST_RUNS_PER_AUDIT && runs.last().is_some_and(is_used_up) {
            return Ok(());
        }
        for name in runners {
            self.edit_runner(name, |runner| runner.progress.audited_at = Some(asked_at)).await?;
        }
        Ok(())
    }

    /// Asks ECS about these tasks, and records what it says.
    async fn inspect(&self, arns: &[String]) -> Result<Vec<Task>> {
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

    async fn retire(&self, runner: &Runner) -> Result<()> {
        let removal = self.remove_registration(runner).await?;
        tracing::info!(runner = runner.name, ?removal, "retiring an idle runner");
        let noted = self.edit_runner(&runner.name, |runner| match removal {
            Removal::Gone => runner.progress.deregistered = true,
            Removal::Busy => runner.progress.found_busy = true,
        });
        noted.await.map(drop)
    }

    async fn stop(&self, runner: &Runner, reason: &StopReason) -> Result<()> {
        let Some(arn) = &runner.progress.task else { return Ok(()) };
        let (confirmed, why) = match reason {
            StopReason::NeverStarted => (
                self.inspect(std::slice::from_ref(arn)).await?.iter().any(Task::is_pending),
                "Muster: the task did not start in time",
            ),
            StopReason::JobOver(job) => {
                // ECS first: more likely its event is late, and the forge's calls are rationed.
                let tasks = self.inspect(std::slice::from_ref(arn)).await?;
                let over = tasks.iter().any(|task| task.sighting(self.now()).end.is_none())
                    && self.reread_job(job, None).await?.is_some_and(|answer| {
                        let here = answer.runner.as_ref() == Some(&runner.name);
                        // GitHub's API can trail, so there only this runner's own finished job counts.
                        (here && answer.state == JobState::Done)
                            || (!here
                                && self.forge().kind == ForgeKind::Gitea
                                && answer.runner.is_some() == (answer.state == JobState::Running))
                    });
                (over, "Muster: the runner's job is over")
            }
            StopReason::PastTimeLimit => (true, "Muster: the task is past its pool's time limit"),
        };
        if confirmed {
            tracing::info!(runner = runner.name, task = arn, why, "stopping a task");
            self.compute.stop(arn, why).await?;
        }
        Ok(())
    }

    async fn clean_up(&self, runner: &Runner, deregister: bool, last_try: bool) -> Result<()> {
        let removed = self.remove_traces(runner, deregister).await;
        if removed.is_ok() || last_try {
            // Its task may have turned up in the meantime.
            self.edit_runner(&runner.name, |runner| runner.progress.cleaned = !runner.holds_place()).await?;
        }
        removed
    }

    pub async fn remove_traces(&self, runner: &Runner, deregister: bool) -> Result<()> {
        // A failure here must not keep the registration, which only a slow rotation would find again.
        let mut deleted = Ok(());
        if !runner.progress.credential_deleted {
            deleted = self.bucket.delete(&credential_key(self.name(), &runner.name)).await;
        }
        if deregister {
            // If GitHub still thinks it busy, it removes the runner itself when it gives up on the job.
            self.remove_registration(runner).await?;
        }
        deleted
    }

    async fn remove_registration(&self, runner: &Runner) -> Result<Removal> {
        let ids = match runner.progress.registration {
            Some(id) => vec![id],
            None => self
                .api
                .find_runner(&runner.scope, &runner.name)
                .await
                .map_err(|gap| incomplete("runners", gap))?,
        };
        let mut removal = Removal::Gone;
        for id in ids {
            removal = self.api.deregister(&runner.scope, id, &runner.name, None).await?;
        }
        Ok(removal)
    }
}

fn succeeded(what: &str, outcome: Result<()>) -> bool {
    outcome.inspect_err(|error| tracing::warn!(%error, "could not {what}")).is_ok()
}

fn then_plan<'a>(what: &'static str, chore: BoxFuture<'a, Result<()>>) -> BoxFuture<'a, bool> {
    chore
        .map(move |outcome| {
            succeeded(what, outcome);
            true
        })
        .boxed()
}

fn incomplete(what: &str, gap: Gap) -> CallError {
    match gap {
        Gap::Failed { error, .. } => error,
        gap => CallError::new(Failure::Unknown, "list", what, &gap.to_string()),
    }
}
