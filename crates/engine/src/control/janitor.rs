//! Retires runners, stops their tasks and removes what they leave behind, each on evidence gathered just before.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_core::model::job::JobObservation;
use muster_core::model::runner::{Runner, RunnerEvent};
use muster_core::planner::leftovers::is_leftover;
use muster_core::planner::stop::{Evidence, Removal, RunningJobs, StopReason, TaskPhase, may_stop};
use muster_core::time::Time;

use crate::backends::Backends;
use crate::context::ForgeContext;
use crate::control::{AccessChecker, TaskTracker};
use crate::error::Result;
use crate::forge::{Api, Registered};
use crate::ports::bucket::{
    Bucket, build_contexts_prefix, cache_prefix, credentials_prefix, reports_prefix, runner_of,
};
use crate::records::RecordStore;

pub(crate) struct Janitor {
    context: Arc<ForgeContext>,
    api: Arc<Api>,
    records: Arc<RecordStore>,
    access: Arc<AccessChecker>,
    tasks: Arc<TaskTracker>,
    backends: Arc<Backends>,
    bucket: Arc<dyn Bucket>,
}

impl Janitor {
    pub fn new(
        context: Arc<ForgeContext>,
        api: Arc<Api>,
        records: Arc<RecordStore>,
        access: Arc<AccessChecker>,
        tasks: Arc<TaskTracker>,
        backends: Arc<Backends>,
        bucket: Arc<dyn Bucket>,
    ) -> Self {
        Self { context, api, records, access, tasks, backends, bucket }
    }

    /// Deregisters the runner unless it has a job, and records whether it was removed or found busy.
    pub async fn retire(&self, runner: &Runner) -> Result<Removal> {
        let is_busy = !self.context.forge.capabilities().protects_busy_runners
            && self.running_jobs(runner).await? == RunningJobs::IncludeRunner;
        let removal = if is_busy { Removal::Busy } else { self.remove_registration(runner, true).await? };
        tracing::info!(runner = runner.name, ?removal, "retiring an idle runner");
        let event = match removal {
            Removal::Gone => RunnerEvent::Deregistered,
            Removal::Busy => RunnerEvent::FoundBusy,
        };
        self.records.apply(&runner.name, event).await?;
        Ok(removal)
    }

    async fn running_jobs(&self, runner: &Runner) -> Result<RunningJobs> {
        Ok(match self.api.busy_runners(&self.access.current_scope(runner).await?).await? {
            Some(names) if names.contains(&runner.name) => RunningJobs::IncludeRunner,
            Some(_) => RunningJobs::ExcludeRunner,
            None => RunningJobs::Unlistable,
        })
    }

    pub async fn stop(&self, runner: &Runner, reason: StopReason) -> Result<()> {
        let Some(id) = &runner.progress.task else { return Ok(()) };
        let capabilities = self.context.forge.capabilities();
        // The task is read first, because its event is most likely just late, and the forge's calls are limited.
        let mut evidence = Evidence {
            task: self.tasks.inspect(std::slice::from_ref(id)).await?.first().and_then(|task| task.phase),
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
            tracing::info!(runner = runner.name, task = id, why = reason.describe(), "stopping a task");
            self.backends.of(runner).stop(id, reason.describe()).await?;
        }
        Ok(())
    }

    async fn read_own_job(&self, runner: &Runner) -> Result<Option<JobObservation>> {
        let Some(assignment) = &runner.progress.assignment else { return Ok(None) };
        match self.records.known_job(assignment.job).await {
            Some(job) => self.records.reread_job(&job).await,
            None => self.api.job(&assignment.repo, assignment.job, None).await,
        }
    }

    pub async fn clean_up(&self, runner: &Runner, deregister: bool, last_try: bool) -> Result<()> {
        let removed = self.remove_traces(runner, deregister).await;
        if removed.is_ok() || last_try {
            self.records.apply(&runner.name, RunnerEvent::CleanedUp).await?;
        }
        removed
    }

    /// Removes the credential and the registration of a runner that has no task.
    pub async fn remove_traces(&self, runner: &Runner, deregister: bool) -> Result<()> {
        // A failure to delete the credential must not leave the runner registered, because the scan would be slow to
        // find that registration again.
        let deleted = self.backends.delete_objects(runner).await;
        if deregister {
            // If GitHub still thinks that the runner is busy, GitHub removes it when it gives up on the job.
            self.remove_registration(runner, false).await?;
        }
        deleted
    }

    /// Deletes the runner's registration. A forge that was restored from a backup gives ids out again, so a
    /// registration is deleted only if it has the runner's name.
    async fn remove_registration(&self, runner: &Runner, unless_busy: bool) -> Result<Removal> {
        let scope = self.access.current_scope(runner).await?;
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

    /// Returns the runners in `listed` that are ours, are offline, and are not being launched or in use. The list
    /// must have been read before this call, since a runner is reserved before it is registered. A runner that was
    /// cleaned up after `asked_at` is left out, because it is gone already.
    pub async fn leftovers(&self, mut listed: Vec<Registered>, asked_at: Time) -> Result<Vec<Registered>> {
        listed.retain(|runner| runner.is_offline() && self.context.runner_names.owns(&runner.name));
        if !listed.is_empty() {
            let snapshot = self.records.snapshot().await?;
            let reserved =
                |name: &String| snapshot.ledger.reservations.iter().any(|runner| runner.name == *name);
            listed.retain(|runner| {
                is_leftover(snapshot.records().runners.get(&runner.name), reserved(&runner.name), asked_at)
            });
        }
        Ok(listed)
    }

    /// Deletes credentials that no task is still waiting for.
    pub async fn sweep_credentials(&self) -> Result<()> {
        // The bucket is listed before the table is read, because a runner is reserved before its credential is
        // written.
        let mut keys = self.bucket.list(&credentials_prefix(self.context.name())).await?;
        if keys.is_empty() {
            return Ok(());
        }
        let snapshot = self.records.snapshot().await?;
        let runners = snapshot
            .records()
            .runners
            .values()
            .map(|runner| &runner.value)
            .chain(&snapshot.ledger.reservations);
        let waiting = runners.filter(|runner| runner.needs_credential(self.context.now()));
        let waiting: BTreeSet<_> = waiting.map(|runner| runner.name.as_str()).collect();
        keys.retain(|key| !waiting.contains(runner_of(key)));
        drop(snapshot);
        self.delete_objects(keys).await
    }

    /// Deletes all that the bucket holds for a forge that has no runner left, because a stack can be deleted only if
    /// its bucket is empty.
    pub async fn empty_bucket(&self) -> Result<()> {
        self.sweep_credentials().await?;
        for prefix in [cache_prefix, reports_prefix, build_contexts_prefix] {
            self.delete_objects(self.bucket.list(&prefix(self.context.name())).await?).await?;
        }
        Ok(())
    }

    async fn delete_objects(&self, keys: impl IntoIterator<Item = String>) -> Result<()> {
        for key in keys {
            self.bucket.delete(&key).await?;
        }
        Ok(())
    }
}
