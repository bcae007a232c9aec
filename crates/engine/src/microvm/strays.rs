//! Finds the MicroVMs and the reports that no record has. No event tells of either.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use muster_core::time::seconds;
use muster_core::timing::TASK_RECORDED_WITHIN;

use super::VmTaskId;
use crate::backends::Backends;
use crate::context::ForgeContext;
use crate::error::Result;
use crate::ports::bucket::{Bucket, reports_prefix, runner_of};
use crate::ports::compute::Compute;
use crate::ports::microvms::{Microvms, Vm};
use crate::records::RecordStore;

/// A VM that is younger than this may still be on its way to a record.
const STRAY_AFTER: Duration = TASK_RECORDED_WITHIN;
const LIST_TIMEOUT: Duration = seconds(10);

pub(crate) struct StrayFinder {
    context: Arc<ForgeContext>,
    records: Arc<RecordStore>,
    backends: Arc<Backends>,
    microvms: Arc<dyn Microvms>,
    bucket: Arc<dyn Bucket>,
}

impl StrayFinder {
    pub fn new(
        context: Arc<ForgeContext>,
        records: Arc<RecordStore>,
        backends: Arc<Backends>,
        microvms: Arc<dyn Microvms>,
        bucket: Arc<dyn Bucket>,
    ) -> Self {
        Self { context, records, backends, microvms, bucket }
    }

    /// Terminates the image's VMs that neither a record nor a report names. Such a VM has started no runner, since
    /// its guest would first have written its report. Returns how many are left because they are too new.
    pub async fn terminate_stray_vms(&self, image: &str) -> Result<usize> {
        let mut vms = self.live_vms(image).await?;
        if vms.is_empty() {
            return Ok(0);
        }
        let snapshot = self.records.snapshot().await?;
        let runners = snapshot.records().runners.values().filter(|runner| runner.holds_place());
        let recorded: Vec<_> = runners.filter_map(|runner| runner.progress.task.clone()).collect();
        drop(snapshot);
        let is_among = |tasks: &[String], vm: &str| {
            tasks.iter().any(|task| VmTaskId::parse(task).is_some_and(|task| task.vm == vm))
        };
        vms.retain(|vm| !is_among(&recorded, &vm.id));
        if vms.is_empty() {
            return Ok(0);
        }
        let reported = self.backends.microvms.list().await?;
        vms.retain(|vm| !is_among(&reported, &vm.id));
        for vm in
            vms.extract_if(.., |vm| self.context.now() > vm.launched_at + STRAY_AFTER).collect::<Vec<_>>()
        {
            tracing::warn!(vm = vm.id, image, "terminating a MicroVM that has no runner");
            self.microvms.terminate(&vm.id).await?;
        }
        Ok(vms.len())
    }

    /// The service lists the VMs that have ended too, so the list can be long and is easily throttled. Then it is left
    /// for the next search, which is safe because every VM has a maximum duration.
    async fn live_vms(&self, image: &str) -> Result<Vec<Vm>> {
        let why = match tokio::time::timeout(LIST_TIMEOUT, self.microvms.list(image)).await {
            Ok(Err(error)) if error.status != Some(403) => error.to_string(),
            Ok(outcome) => return outcome,
            Err(elapsed) => elapsed.to_string(),
        };
        tracing::warn!(image, error = why, "could not list an image's MicroVMs");
        Ok(Vec::new())
    }

    pub async fn has_reports(&self) -> Result<bool> {
        Ok(!self.bucket.list(&reports_prefix(self.context.name())).await?.is_empty())
    }

    /// Deletes the reports of runners that are over. One that names a live VM stays, so that the VM can be adopted.
    pub async fn delete_stray_reports(&self) -> Result<()> {
        // The bucket is listed before the table is read, because a runner is reserved before its report is created.
        let mut keys = self.bucket.list(&reports_prefix(self.context.name())).await?;
        if keys.is_empty() {
            return Ok(());
        }
        let snapshot = self.records.snapshot().await?;
        let recorded = snapshot.records().runners.values().map(|runner| &runner.value);
        let runners = recorded.filter(|runner| !runner.progress.cleaned).chain(&snapshot.ledger.reservations);
        let names: HashSet<_> = runners.map(|runner| runner.name.clone()).collect();
        drop(snapshot);
        keys.retain(|key| !names.contains(runner_of(key)));
        if keys.is_empty() {
            return Ok(());
        }
        let live = self.backends.microvms.list().await?;
        let live: HashSet<_> = live.iter().filter_map(|id| Some(VmTaskId::parse(id)?.runner)).collect();
        for key in keys.iter().filter(|key| !live.contains(runner_of(key))) {
            self.bucket.delete(key).await?;
        }
        Ok(())
    }
}
