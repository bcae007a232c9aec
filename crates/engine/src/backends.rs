//! Passes each call about a task to the back end that runs it.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join;
use muster_core::config::Pool;
use muster_core::model::runner::Runner;

use crate::context::ForgeContext;
use crate::error::Result;
use crate::microvm::{VmCompute, VmTaskId};
use crate::ports::bucket::{Bucket, credential_key};
use crate::ports::compute::{Compute, Task};

pub(crate) struct Backends {
    context: Arc<ForgeContext>,
    bucket: Arc<dyn Bucket>,
    pub containers: Arc<dyn Compute>,
    pub microvms: VmCompute,
}

impl Backends {
    pub fn new(
        context: Arc<ForgeContext>,
        bucket: Arc<dyn Bucket>,
        containers: Arc<dyn Compute>,
        microvms: VmCompute,
    ) -> Self {
        Self { context, bucket, containers, microvms }
    }

    pub fn of(&self, runner: &Runner) -> &dyn Compute {
        if runner.is_microvm() { &self.microvms } else { &*self.containers }
    }

    pub async fn describe(&self, ids: &[String]) -> Result<Vec<Task>> {
        let (of_vms, of_containers): (Vec<_>, Vec<_>) =
            ids.iter().cloned().partition(|id| VmTaskId::parse(id).is_some());
        let (vms, containers) =
            try_join(describe(&self.microvms, &of_vms), describe(&*self.containers, &of_containers)).await?;
        Ok([vms, containers].concat())
    }

    /// Stores the variables that are the runner's alone, its credential among them, where only its task can read them.
    /// No value may have a line break.
    pub async fn store_credential(
        &self,
        runner: &Runner,
        pool: &Pool,
        variables: BTreeMap<&str, String>,
    ) -> Result<()> {
        if !runner.is_microvm() {
            let file = String::from_iter(variables.iter().map(|(name, value)| format!("{name}={value}\n")));
            return self.bucket.put(&self.credential_key(runner), file.into()).await;
        }
        // A MicroVM has no task definition to carry the pool's variables, and its image should not hold them.
        let mut all: BTreeMap<_, _> =
            pool.environment.iter().map(|(name, value)| (name.as_str(), value.clone())).collect();
        all.extend(pool.script_variables(self.context.forge.capabilities()));
        all.extend(variables);
        self.microvms.store_credential(runner, &all).await
    }

    pub async fn delete_credential(&self, runner: &Runner) -> Result<()> {
        if runner.is_microvm() {
            self.microvms.delete_credential(runner).await
        } else {
            self.bucket.delete(&self.credential_key(runner)).await
        }
    }

    /// Deletes all that the bucket holds for a runner that has no task.
    pub async fn delete_objects(&self, runner: &Runner) -> Result<()> {
        if !runner.progress.credential_deleted {
            self.delete_credential(runner).await?;
        }
        if runner.is_microvm() {
            self.microvms.delete_report(runner).await?;
        }
        Ok(())
    }

    fn credential_key(&self, runner: &Runner) -> String {
        credential_key(self.context.name(), &runner.pool, &runner.name)
    }
}

async fn describe(compute: &dyn Compute, ids: &[String]) -> Result<Vec<Task>> {
    if ids.is_empty() { Ok(Vec::new()) } else { compute.describe(ids).await }
}
