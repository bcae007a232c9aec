//! Comparing the table with ECS and the bucket, so that a lost event leaks nothing.

use std::collections::BTreeSet;

use futures::future::try_join;
use muster_core::config::Pool;
use muster_core::facts::key;
use muster_core::repo::Scope;
use muster_core::runner::{Cause, End, Progress, Purpose, Runner};
use muster_core::time::Time;

use crate::bucket::{cache_prefix, credential_key, credentials_prefix};
use crate::compute::Task;
use crate::dispatcher::Dispatcher;
use crate::error::Result;

impl Dispatcher {
    /// Returns whether it found any news.
    pub async fn sweep_tasks(&self) -> Result<bool> {
        let listed_at = self.now();
        let (listed, picture) = try_join(self.compute.list(), self.picture()).await?;
        let runners: Vec<_> =
            picture.facts().runners.values().filter(|runner| runner.holds_place()).cloned().collect();
        let skipped_seconds = picture.ledger.clock.skipped_seconds;
        drop(picture);

        let arns: BTreeSet<_> = listed
            .iter()
            .chain(runners.iter().filter_map(|runner| runner.progress.task.as_ref()))
            .cloned()
            .collect();
        let mut unseen: std::collections::BTreeMap<_, _> =
            runners.iter().map(|runner| (runner.name.as_str(), runner)).collect();
        let mut news = false;
        for task in self.compute.describe(&Vec::from_iter(arns)).await? {
            let Some(owner) = task.owner().filter(|owner| self.namer.owns(owner.runner)) else { continue };
            let record = match unseen.remove(owner.runner) {
                Some(record) => Some(record.clone()),
                None => self.table.get(&key::runner(owner.runner)).await?,
            };
            news |= match record {
                Some(record) => self.record_task(record, &task).await?,
                None => self.adopt(owner.runner, owner.pool, &task, skipped_seconds).await?,
            };
        }

        for record in unseen.into_values().filter(|runner| runner.should_be_visible(listed_at)) {
            if record.progress.task.as_ref().is_none_or(|arn| !listed.contains(arn)) {
                tracing::warn!(
                    runner = record.name,
                    task = record.progress.task,
                    "ECS has no task for this runner"
                );
                let end = End::new(listed_at, Cause::Lost, "neither ListTasks nor DescribeTasks shows it");
                news |= self
                    .table
                    .put(
                        record.version,
                        Runner {
                            progress: Progress { end: Some(end), ..record.progress.clone() },
                            ..record.value.clone()
                        },
                    )
                    .await
                    .map(|_| true)?;
            }
        }
        Ok(news)
    }

    /// An orphan may be running a job, so it is not stopped here. With a record, it counts toward the cap
    /// and ends by the same rules as any other task.
    async fn adopt(&self, name: &str, pool: &str, task: &Task, skipped_seconds: u64) -> Result<bool> {
        tracing::warn!(runner = name, task = task.task_arn, "adopting a task that the table does not know");
        let settings = self.config.pools.get(pool).cloned().unwrap_or_else(Pool::default);
        let created_at = task.created_at.map_or(self.now(), Time::from);
        let mut runner = Runner {
            name: name.into(),
            serial: 0,
            pool: pool.into(),
            scope: Scope::Instance,
            repo_id: None,
            labels: Vec::new(),
            size: settings.size,
            spot: false,
            purpose: Purpose::Adopted,
            limits: settings.limits(),
            reserved_at: created_at,
            skipped_seconds,
            progress: Progress::default(),
        };
        runner.observe(&task.sighting(self.now()), created_at);
        self.table.put(0, runner).await.map(|_| true)
    }

    /// Deletes credentials that no task is still waiting for.
    pub async fn sweep_credentials(&self) -> Result<()> {
        // Listed first: a runner is reserved before its credential is written.
        let mut keys: BTreeSet<_> =
            self.bucket.list(&credentials_prefix(self.name())).await?.into_iter().collect();
        if keys.is_empty() {
            return Ok(());
        }
        let picture = self.picture().await?;
        let runners =
            picture.facts().runners.values().map(|runner| &runner.value).chain(&picture.ledger.reservations);
        for runner in runners.filter(|runner| runner.holds_place() && runner.progress.started_at.is_none()) {
            keys.remove(&credential_key(self.name(), &runner.name));
        }
        drop(picture);
        self.delete_objects(keys).await
    }

    /// A stack can be deleted only with its bucket empty.
    pub async fn empty_bucket(&self) -> Result<()> {
        self.sweep_credentials().await?;
        self.delete_objects(self.bucket.list(&cache_prefix(self.name())).await?).await
    }

    async fn delete_objects(&self, keys: impl IntoIterator<Item = String>) -> Result<()> {
        for key in keys {
            self.bucket.delete(&key).await?;
        }
        Ok(())
    }
}
