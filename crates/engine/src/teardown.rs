//! Retiring runners, stopping their tasks and removing what they leave, each on fresh evidence.

use muster_core::job::Sighting;
use muster_core::runner::Runner;
use muster_core::stop::{Evidence, Removal, RunningJobs, StopReason, TaskPhase, may_stop};

use crate::bucket::credential_key;
use crate::compute::Task;
use crate::dispatcher::Dispatcher;
use crate::error::Result;

impl Dispatcher {
    /// Deregisters the runner unless it has a job, and records which it was.
    pub async fn retire(&self, runner: &Runner) -> Result<Removal> {
        let is_busy = !self.forge().kind.capabilities().protects_busy_runners
            && self.running_jobs(runner).await? == RunningJobs::NameIt;
        let removal = if is_busy { Removal::Busy } else { self.remove_registration(runner, true).await? };
        tracing::info!(runner = runner.name, ?removal, "retiring an idle runner");
        self.edit_runner(&runner.name, |runner| match removal {
            Removal::Gone => runner.progress.deregistered = true,
            Removal::Busy => runner.progress.found_busy = true,
        })
        .await?;
        Ok(removal)
    }

    async fn running_jobs(&self, runner: &Runner) -> Result<RunningJobs> {
        Ok(match self.api.busy_runners(&self.current_scope(runner).await?).await? {
            Some(names) if names.contains(&runner.name) => RunningJobs::NameIt,
            Some(_) => RunningJobs::DoNotNameIt,
            None => RunningJobs::Unlistable,
        })
    }

    pub async fn stop(&self, runner: &Runner, reason: StopReason) -> Result<()> {
        let Some(arn) = &runner.progress.task else { return Ok(()) };
        let capabilities = self.forge().kind.capabilities();
        // ECS is asked first: more likely its event is late, and the forge's calls are rationed.
        let mut evidence = Evidence {
            task: self.inspect(std::slice::from_ref(arn)).await?.first().and_then(Task::phase),
            removal: runner.progress.deregistered.then_some(Removal::Gone),
            ..Evidence::default()
        };
        if reason == StopReason::JobOver && evidence.task == Some(TaskPhase::Running) {
            if capabilities.protects_busy_runners {
                evidence.removal = Some(self.retire(runner).await?);
            } else {
                evidence.own_job = self.read_own_job(runner).await?;
            }
        }
        let rests_on_removal = matches!(reason, StopReason::JobOver | StopReason::Retired)
            && evidence.removal == Some(Removal::Gone);
        if rests_on_removal && evidence.task == Some(TaskPhase::Running) {
            evidence.running_jobs = Some(self.running_jobs(runner).await?);
        }
        if may_stop(&runner.name, reason, &evidence, capabilities) {
            tracing::info!(runner = runner.name, task = arn, why = reason.describe(), "stopping a task");
            self.compute.stop(arn, reason.describe()).await?;
        }
        Ok(())
    }

    async fn read_own_job(&self, runner: &Runner) -> Result<Option<Sighting>> {
        let Some(assignment) = &runner.progress.assignment else { return Ok(None) };
        match self.known_job(assignment.job).await {
            Some(job) => self.reread_job(&job).await,
            None => self.api.job(&assignment.repo, assignment.job, None).await,
        }
    }

    pub async fn clean_up(&self, runner: &Runner, deregister: bool, last_try: bool) -> Result<()> {
        let removed = self.remove_traces(runner, deregister).await;
        if removed.is_ok() || last_try {
            // Its task may have turned up in the meantime.
            self.edit_runner(&runner.name, |runner| runner.progress.cleaned = !runner.holds_place()).await?;
        }
        removed
    }

    /// For a runner that has no task.
    pub async fn remove_traces(&self, runner: &Runner, deregister: bool) -> Result<()> {
        // A failure here must not keep the registration, which only a slow rotation would find again.
        let mut deleted = Ok(());
        if !runner.progress.credential_deleted {
            deleted = self.bucket.delete(&credential_key(self.name(), &runner.name)).await;
        }
        if deregister {
            // If GitHub still thinks it busy, it removes the runner itself when it gives up on the job.
            self.remove_registration(runner, false).await?;
        }
        deleted
    }

    /// A forge that was restored from a backup gives ids out again, so only what has the runner's name is deleted.
    async fn remove_registration(&self, runner: &Runner, unless_busy: bool) -> Result<Removal> {
        let scope = self.current_scope(runner).await?;
        let mut removal = Removal::Gone;
        for found in self.api.find_runner(&scope, &runner.name, runner.progress.registration).await? {
            if (unless_busy && found.busy)
                || self.api.deregister(&scope, found.id, &runner.name, None).await? == Removal::Busy
            {
                removal = Removal::Busy;
            }
        }
        Ok(removal)
    }
}
