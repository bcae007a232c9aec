//! The compute port for MicroVMs.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::{join, try_join};
use futures::{StreamExt, stream};
use muster_core::backend::MAX_MICROVM_LIFETIME;
use muster_core::model::runner::{Cause, Runner, RunnerNames};
use muster_core::timing::TASK_VISIBLE_WITHIN;
use serde_json::json;

use super::report::{self, MAX_REPORT_BYTES, Reading, Report};
use crate::Ports;
use crate::error::{CallError, Failure, Result};
use crate::ports::bucket::{Bucket, SECRET_MARK, credentials_prefix, reports_prefix, runner_of};
use crate::ports::clock::Clock;
use crate::ports::compute::{Compute, Launch, Owner, Task};
use crate::ports::microvms::{Microvms, Vm, VmLaunch, VmState};

/// The service describes one VM a call, and takes 100 such calls a second.
const CALLS_AT_ONCE: usize = 5;

/// The id of a task that is a MicroVM. It has the pool and the runner, because the VM itself carries neither.
#[derive(Clone, Copy)]
pub struct VmTaskId<'a> {
    pub pool: &'a str,
    pub runner: &'a str,
    pub vm: &'a str,
}

impl<'a> VmTaskId<'a> {
    pub fn parse(id: &'a str) -> Option<Self> {
        match id.splitn(4, '/').collect::<Vec<_>>()[..] {
            ["microvm", pool, runner, vm] => Some(Self { pool, runner, vm }),
            _ => None,
        }
    }
}

impl fmt::Display for VmTaskId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "microvm/{}/{}/{}", self.pool, self.runner, self.vm)
    }
}

/// One forge's MicroVMs, with their credentials and reports. The secret in their keys is kept nowhere else, so each
/// key is found by listing the bucket.
pub struct VmCompute {
    forge: String,
    microvms: Arc<dyn Microvms>,
    bucket: Arc<dyn Bucket>,
    clock: Clock,
}

impl VmCompute {
    pub fn new(forge: &str, ports: &Ports) -> Self {
        let Ports { microvms, bucket, clock, .. } = ports.clone();
        Self { forge: forge.into(), microvms, bucket, clock }
    }

    /// Stores the variables of the runner's start script, and its empty report.
    pub async fn store_credential(&self, runner: &Runner, variables: &BTreeMap<&str, String>) -> Result<()> {
        let mut secret = [0; 16];
        getrandom::fill(&mut secret)
            .map_err(|error| CallError::new(Failure::Unknown, "get", "random bytes", &error.to_string()))?;
        let report_key = self.report_prefix(&runner.pool, &runner.name) + &hex::encode(secret);
        let credential_key = self.credential_key(&report_key);
        let credential = self.bucket.put(&credential_key, json!(variables).to_string().into());
        try_join(credential, self.bucket.put(&report_key, Bytes::new())).await.map(drop)
    }

    pub async fn delete_credential(&self, runner: &Runner) -> Result<()> {
        let prefix =
            format!("{}{}/{}{SECRET_MARK}", credentials_prefix(&self.forge), runner.pool, runner.name);
        self.delete_under(&prefix).await
    }

    pub async fn delete_report(&self, runner: &Runner) -> Result<()> {
        self.delete_under(&self.report_prefix(&runner.pool, &runner.name)).await
    }

    async fn delete_under(&self, prefix: &str) -> Result<()> {
        for key in self.bucket.list(prefix).await? {
            self.bucket.delete(&key).await?;
        }
        Ok(())
    }

    fn report_prefix(&self, pool: &str, runner: &str) -> String {
        format!("{}{pool}/{runner}{SECRET_MARK}", reports_prefix(&self.forge))
    }

    fn credential_key(&self, report_key: &str) -> String {
        report_key.replacen(&reports_prefix(&self.forge), &credentials_prefix(&self.forge), 1) + ".json"
    }

    async fn find_report(&self, pool: &str, runner: &str) -> Result<Option<String>> {
        Ok(self.bucket.list(&self.report_prefix(pool, runner)).await?.pop())
    }

    async fn read_report(&self, key: &str) -> Result<Reading> {
        match self.bucket.get_up_to(key, MAX_REPORT_BYTES).await {
            Ok(body) => Ok(body.map_or(Reading::Spoilt, |body| Reading::parse(&body))),
            // A job can make its own report too large, or encrypt it, and that must not last.
            Err(error) if matches!(error.failure, Failure::TooLarge | Failure::Refused) => {
                tracing::warn!(%error, "could not read a MicroVM's report");
                Ok(Reading::Spoilt)
            }
            Err(error) => Err(error),
        }
    }

    /// `keys` are the reports' keys by runner, unless they could not be listed.
    async fn reading_of(&self, runner: &str, keys: Option<&HashMap<&str, &String>>) -> Reading {
        match keys.map(|keys| keys.get(runner)) {
            None => Reading::Unavailable,
            Some(None) => Reading::Spoilt,
            Some(Some(key)) => self.read_report(key).await.unwrap_or_else(|error| {
                tracing::warn!(%error, "could not read a MicroVM's report");
                Reading::Unavailable
            }),
        }
    }

    async fn describe_one(
        &self,
        id: VmTaskId<'_>,
        keys: Option<&HashMap<&str, &String>>,
    ) -> Result<Option<Task>> {
        let (vm, reading) = join(self.microvms.get(id.vm), self.reading_of(id.runner, keys)).await;
        let now = self.clock.now();
        let age = now.since(RunnerNames::reserved_at(id.runner).unwrap_or_default());
        let vm = match vm {
            Ok(Some(vm)) => Some(vm),
            // A new VM can write its report before the service admits to knowing it.
            Ok(None) if age < TASK_VISIBLE_WITHIN && reading.vm() == Some(id.vm) => None,
            Ok(None) => return Ok(None),
            // No VM lasts this long, so its place is not held for ever if the service keeps refusing to say so.
            Err(error)
                if error.failure == Failure::Refused && age > MAX_MICROVM_LIFETIME + TASK_VISIBLE_WITHIN =>
            {
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        Ok(Some(self.task(id, vm.as_ref(), &reading)))
    }

    fn task(&self, id: VmTaskId<'_>, vm: Option<&Vm>, reading: &Reading) -> Task {
        let now = self.clock.now();
        let owner = Owner {
            forge: self.forge.clone(),
            pool: id.pool.into(),
            runner: id.runner.into(),
            image: Some(vm.map(|vm| vm.image.clone()).unwrap_or_default()),
        };
        Task {
            observation: report::observation(id.to_string(), vm, reading, now),
            owner: Some(owner),
            phase: Some(report::phase(vm, reading)),
            created_at: vm.map_or(now, |vm| vm.launched_at),
        }
    }

    /// Returns the id of the task whose VM the report names, unless that VM is known to have ended.
    async fn claimed_task(&self, key: &str) -> Result<Option<String>> {
        let reading = self.read_report(key).await?;
        let (Some(vm), Some(pool)) = (reading.vm(), key.rsplit('/').nth(1)) else { return Ok(None) };
        let id = VmTaskId { pool, runner: runner_of(key), vm };
        let is_new =
            RunnerNames::reserved_at(id.runner).is_some_and(|at| self.clock.now() < at + TASK_VISIBLE_WITHIN);
        // A job can name any VM in its report, so a failure to look one up must not fail the whole list.
        let may_be_live = self
            .microvms
            .get(vm)
            .await
            .map_or(true, |vm| vm.map_or(is_new, |vm| vm.state != VmState::Terminated));
        Ok(may_be_live.then(|| id.to_string()))
    }
}

#[async_trait]
impl Compute for VmCompute {
    async fn run(&self, _forge: &str, runner: &Runner) -> Launch {
        let report_key = match self.find_report(&runner.pool, &runner.name).await {
            Ok(Some(key)) => key,
            Ok(None) => {
                let error =
                    CallError::new(Failure::Refused, "find", &runner.name, "the runner has no report");
                return Launch::Refused(Cause::Transient, error);
            }
            Err(error) => return Launch::Refused(Cause::Transient, error),
        };
        let task_id = |vm: &str| VmTaskId { pool: &runner.pool, runner: &runner.name, vm }.to_string();
        // The service does not say how long it remembers a launch, so a VM that has reported is not asked for again.
        if let Some(vm) = self.read_report(&report_key).await.ok().as_ref().and_then(Reading::vm) {
            return Launch::Started(task_id(vm));
        }
        let launch = VmLaunch {
            runner,
            image: runner.image.as_deref().unwrap_or_default(),
            credential_key: &self.credential_key(&report_key),
            report_key: &report_key,
        };
        match self.microvms.run(launch).await {
            Launch::Started(vm) => Launch::Started(task_id(&vm)),
            other => other,
        }
    }

    /// Fails only if no VM can be looked up. Otherwise one that cannot is described as in no known phase.
    async fn describe(&self, ids: &[String]) -> Result<Vec<Task>> {
        let ids: Vec<_> = ids.iter().filter_map(|id| VmTaskId::parse(id)).collect();
        let prefix = match ids[..] {
            [only] => self.report_prefix(only.pool, only.runner),
            _ => reports_prefix(&self.forge),
        };
        let listed = self.bucket.list(&prefix).await;
        let listed =
            listed.inspect_err(|error| tracing::warn!(%error, "could not list the MicroVMs' reports"));
        let keys = listed.as_ref().ok().map(|keys| keys.iter().map(|key| (runner_of(key), key)).collect());
        let lookups = Vec::from_iter(ids.iter().map(|id| self.describe_one(*id, keys.as_ref())));
        let outcomes: Vec<_> = stream::iter(lookups).buffered(CALLS_AT_ONCE).collect().await;
        if outcomes.iter().all(Result::is_err) {
            return outcomes.into_iter().filter_map(Result::transpose).collect();
        }
        let tasks = ids.into_iter().zip(outcomes).filter_map(|(id, outcome)| {
            outcome.unwrap_or_else(|error| {
                tracing::warn!(%error, "could not look a MicroVM up");
                Some(Task { phase: None, ..self.task(id, None, &Reading::Unavailable) })
            })
        });
        Ok(tasks.collect())
    }

    async fn list(&self) -> Result<Vec<String>> {
        let keys = self.bucket.list(&reports_prefix(&self.forge)).await?;
        let lookups = Vec::from_iter(keys.iter().map(|key| self.claimed_task(key)));
        let outcomes: Vec<_> = stream::iter(lookups).buffered(CALLS_AT_ONCE).collect().await;
        outcomes.into_iter().filter_map(Result::transpose).collect()
    }

    async fn stop(&self, id: &str, reason: &str) -> Result<()> {
        let Some(id) = VmTaskId::parse(id) else { return Ok(()) };
        // The report is read first, because the guest answers the termination with an exit code of its own.
        let found = async {
            let Some(key) = self.find_report(id.pool, id.runner).await? else { return Ok(None) };
            Ok::<_, CallError>(self.read_report(&key).await?.report().cloned().map(|report| (key, report)))
        };
        let found = found.await;
        self.microvms.terminate(id.vm).await?;
        // The service keeps no reason, and without one this end would look like a crash.
        let noted = match found {
            Ok(Some((key, report))) if report.exit_code.is_none() => {
                let report = Report { stopped: Some(reason.into()), ..report };
                self.bucket.put(&key, json!(report).to_string().into()).await
            }
            found => found.map(drop),
        };
        noted.unwrap_or_else(|error| tracing::warn!(%error, "could not note why a MicroVM was terminated"));
        Ok(())
    }
}
