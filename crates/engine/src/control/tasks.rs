//! Keeps the runners' records in step with their tasks, from events and from a sweep that makes up for lost ones.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join;
use muster_core::model::records::{Stored, key};
use muster_core::model::repo::Scope;
use muster_core::model::runner::{Cause, End, Lifecycle, Limits, Purpose, Runner, RunnerEvent};
use muster_core::model::size::Size;
use muster_core::planner::leftovers::is_lost;

use crate::backends::Backends;
use crate::context::ForgeContext;
use crate::error::Result;
use crate::ports::compute::{Compute, Owner, Task};
use crate::records::{Change, RecordStore};

pub(crate) struct TaskTracker {
    context: Arc<ForgeContext>,
    records: Arc<RecordStore>,
    backends: Arc<Backends>,
}

/// The runners that hold a place, as the table had them at one moment.
struct LiveRunners {
    containers: Vec<Stored<Runner>>,
    microvms: Vec<Stored<Runner>>,
    skipped_seconds: u64,
}

impl TaskTracker {
    pub fn new(context: Arc<ForgeContext>, records: Arc<RecordStore>, backends: Arc<Backends>) -> Self {
        Self { context, records, backends }
    }

    /// Compares the table with the tasks that exist, and records each difference. One back end's failure does not
    /// keep the other from being swept. MicroVMs are left out while the table has none.
    pub async fn sweep_tasks(&self) -> Result<Change> {
        let LiveRunners { containers, microvms, skipped_seconds } = self.live_runners().await?;
        let of_microvms = async {
            if microvms.is_empty() {
                return Ok(Change::Unchanged);
            }
            self.sweep(&self.backends.microvms, &microvms, skipped_seconds).await
        };
        let (first, second) =
            join(self.sweep(&*self.backends.containers, &containers, skipped_seconds), of_microvms).await;
        let mut change = first?;
        change |= second?;
        Ok(change)
    }

    /// Sweeps the MicroVMs even if the table has none.
    pub async fn sweep_microvms(&self) -> Result<Change> {
        let live = self.live_runners().await?;
        self.sweep(&self.backends.microvms, &live.microvms, live.skipped_seconds).await
    }

    async fn live_runners(&self) -> Result<LiveRunners> {
        let snapshot = self.records.snapshot().await?;
        let runners = snapshot.records().runners.values().filter(|runner| runner.holds_place());
        let (microvms, containers) = runners.cloned().partition(|runner| runner.is_microvm());
        Ok(LiveRunners { containers, microvms, skipped_seconds: snapshot.ledger.clock.skipped_seconds })
    }

    async fn sweep(
        &self,
        compute: &dyn Compute,
        runners: &[Stored<Runner>],
        skipped_seconds: u64,
    ) -> Result<Change> {
        let listed_at = self.context.now();
        let listed = compute.list().await?;
        let ids: BTreeSet<_> = listed
            .iter()
            .chain(runners.iter().filter_map(|runner| runner.progress.task.as_ref()))
            .cloned()
            .collect();
        let mut unseen: BTreeMap<_, _> =
            runners.iter().map(|runner| (runner.name.as_str(), runner)).collect();
        let mut change = Change::Unchanged;
        for task in self.backends.describe(&Vec::from_iter(ids)).await? {
            let Some(owner) = self.owner_if_ours(&task) else { continue };
            let record = match unseen.remove(owner.runner.as_str()) {
                Some(record) => Some(record.clone()),
                None => self.records.table.get(&key::runner(&owner.runner)).await?,
            };
            if let Some(record) = record {
                change |= self.record_task(record, &task).await?;
            } else {
                self.adopt(owner, &task, skipped_seconds).await?;
                change = Change::Changed;
            }
        }

        for record in unseen.into_values().filter(|runner| is_lost(runner, &listed, listed_at)) {
            tracing::warn!(
                runner = record.name,
                task = record.progress.task,
                "AWS has no task for this runner"
            );
            let end = End::new(listed_at, Cause::Lost, "it is neither listed nor described");
            let mut runner = record.value.clone();
            runner.apply(RunnerEvent::TaskLost(end));
            // A record that was written meanwhile has newer information, so a conflict is not tried again.
            self.records.table.put(record.version, runner).await?;
            change = Change::Changed;
        }
        Ok(change)
    }

    fn owner_if_ours<'t>(&self, task: &'t Task) -> Option<&'t Owner> {
        task.owner.as_ref().filter(|owner| self.context.runner_names.owns(&owner.runner))
    }

    /// Writes a record for a task that the table does not know. Such a task may be running a job, so it is not
    /// stopped here. With a record, it counts toward the cap and ends by the same rules as any other task.
    async fn adopt(&self, owner: &Owner, task: &Task, skipped_seconds: u64) -> Result<()> {
        let Owner { runner: name, pool, image, .. } = owner;
        tracing::warn!(
            runner = name,
            task = task.observation.id,
            "adopting a task that the table does not know"
        );
        let settings = self.context.config.pools.get(pool);
        let mut runner = Runner {
            name: name.into(),
            serial: 0,
            pool: pool.into(),
            scope: Scope::Instance,
            repo_id: None,
            labels: Vec::new(),
            size: settings.map_or(Size::default(), |pool| pool.size),
            spot: false,
            image: image.clone(),
            purpose: Purpose::Adopted,
            limits: settings.map_or(Limits::DEFAULT, |pool| pool.limits),
            reserved_at: task.created_at,
            skipped_seconds,
            progress: Lifecycle::default(),
        };
        runner.apply(RunnerEvent::TaskObserved { task: task.observation.clone(), at: task.created_at });
        self.records.table.put(0, runner).await.map(drop)
    }

    /// Asks the compute service about these tasks, and records what it says.
    pub async fn inspect(&self, ids: &[String]) -> Result<Vec<Task>> {
        let tasks = self.backends.describe(ids).await?;
        for task in &tasks {
            self.task_changed(task).await?;
        }
        Ok(tasks)
    }

    /// Asks about the task of the runner with this name, if it has one, and records the answer.
    pub async fn inspect_runner(&self, name: &str) -> Result<Change> {
        let record = self.records.table.get::<Runner>(&key::runner(name)).await?;
        let Some(record) = record.filter(|record| record.holds_place()) else { return Ok(Change::Unchanged) };
        match self.backends.describe(record.progress.task.as_slice()).await?.first() {
            Some(task) => self.record_task(record, task).await,
            None => Ok(Change::Unchanged),
        }
    }

    pub async fn task_changed(&self, task: &Task) -> Result<Change> {
        let Some(owner) = self.owner_if_ours(task) else { return Ok(Change::Unchanged) };
        match self.records.table.get(&key::runner(&owner.runner)).await? {
            Some(record) => self.record_task(record, task).await,
            None => Ok(Change::Unchanged),
        }
    }

    async fn record_task(&self, known: Stored<Runner>, task: &Task) -> Result<Change> {
        let observation = &task.observation;
        // A job can name another VM in its report, whose end must not count as that of the job's own.
        if known.progress.task.as_ref().is_some_and(|own| *own != observation.id) {
            return Ok(Change::Unchanged);
        }
        let mut events =
            vec![RunnerEvent::TaskObserved { task: observation.clone(), at: self.context.now() }];
        // A task that has started or stopped has no more use for its credential.
        if (observation.started_at.is_some() || observation.end.is_some())
            && !known.progress.credential_deleted
        {
            match self.backends.delete_credential(&known).await {
                Ok(()) => events.push(RunnerEvent::CredentialDeleted),
                Err(error) => tracing::warn!(%error, "could not delete a credential"),
            }
        }
        let name = known.name.clone();
        let pool = known.pool.clone();
        // An event and a sweep can both report the end, and only the one whose write wins logs it.
        let mut was_live = false;
        let apply = |runner: &mut Runner| {
            was_live = runner.holds_place();
            events.iter().for_each(|event| runner.apply(event.clone()));
        };
        let change = self.records.edit_runner(Some(known), apply).await?;
        if let Some(End { cause, detail, .. }) = observation.end.as_ref().filter(|_| was_live) {
            tracing::info!(runner = name, pool, task = observation.id, ?cause, detail, "task stopped");
        }
        Ok(change)
    }
}
