//! Turns a reservation into a task.
//!
//! A function can die after any step, and a reservation must still get at most one task. So the runner's record is
//! written before the task is asked for, only the function that wins that write asks, and every try carries the
//! runner's name as its idempotency token. For example, if a function dies just after sending RunTask, another finds
//! a record without a task 30 seconds later, sends the same request, and is told of the task that the first one
//! started.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use muster_core::model::records::{Stored, key};
use muster_core::model::runner::{Cause, End, Runner, RunnerEvent, TaskObservation};
use muster_core::timing::TASK_RECORDED_WITHIN;

use super::batch::Batch;
use crate::backends::Backends;
use crate::context::ForgeContext;
use crate::control::{AccessChecker, Janitor};
use crate::error::{CallError, Failure, Rejection, Result};
use crate::forge::Api;
use crate::ports::compute::Launch;
use crate::ports::secrets::Secret;
use crate::ports::store::Put;
use crate::records::RecordStore;

/// The pauses between tries of a RunTask that got no answer.
const BACKOFF_IF_UNANSWERED: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_factor(3.2).with_max_times(3);
/// The pauses between tries of a throttled RunTask. A burst runs at ECS's full rate, so some calls are throttled, and
/// to give up one launch would hold back all the others.
const BACKOFF_IF_THROTTLED: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(150)).with_factor(1.3).with_max_times(10);
/// More throttled tries than this show that the region allows fewer launches a second than Muster assumed.
const TRIES_THAT_SHOW_A_LOWER_RATE: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LaunchOutcome {
    Started,
    /// The launch has failed or is left for a later pass.
    NotStarted,
}

pub(crate) struct Launcher {
    context: Arc<ForgeContext>,
    api: Arc<Api>,
    records: Arc<RecordStore>,
    access: Arc<AccessChecker>,
    janitor: Arc<Janitor>,
    backends: Arc<Backends>,
}

impl Launcher {
    pub fn new(
        context: Arc<ForgeContext>,
        api: Arc<Api>,
        records: Arc<RecordStore>,
        access: Arc<AccessChecker>,
        janitor: Arc<Janitor>,
        backends: Arc<Backends>,
    ) -> Self {
        Self { context, api, records, access, janitor, backends }
    }

    pub(super) async fn launch(&self, runner: Runner, batch: &Batch) -> LaunchOutcome {
        let name = runner.name.clone();
        self.try_launch(runner, batch)
            .await
            .inspect_err(|error| tracing::error!(runner = name, %error, "launch left for a later pass"))
            .unwrap_or(LaunchOutcome::NotStarted)
    }

    async fn try_launch(&self, mut runner: Runner, batch: &Batch) -> Result<LaunchOutcome> {
        if let Err((cause, detail)) = self.prepare(&mut runner, batch).await {
            runner.apply(RunnerEvent::LaunchFailed(self.failed(&runner, cause, &detail)));
        }
        // RunTask is sent only by whoever wins this write, so a reservation without a record has no task.
        match self.records.table.put(0, runner.clone()).await? {
            Put::Written(record) if record.holds_place() => self.start(record, false).await,
            Put::Written(_) => Ok(LaunchOutcome::NotStarted),
            Put::Conflict(_) => {
                tracing::warn!(runner = runner.name, "launch took so long that it was given up");
                self.janitor.remove_traces(&runner, runner.progress.registration.is_some()).await?;
                Ok(LaunchOutcome::NotStarted)
            }
        }
    }

    /// Does all that must come before RunTask.
    async fn prepare(&self, runner: &mut Runner, batch: &Batch) -> Result<(), (Cause, String)> {
        let credential = self.register(runner).await;
        batch.registered.wait().await;
        let credential = credential?;
        // Runners are registered by their repository's name, which can pass to another repository at any moment.
        if *batch.is_name_reused.get_or_init(|| self.access.is_name_reused(runner)).await {
            return Err(self.withdraw_from_namesake(runner).await);
        }
        self.store_credential(runner, &credential).await
    }

    /// Confirms that the runner may be launched, registers it, and returns its credential.
    async fn register(&self, runner: &mut Runner) -> Result<Secret, (Cause, String)> {
        let confirmed = self.access.confirm_access(runner).await;
        if confirmed.is_err() {
            // No registration was asked for, so none has to be looked for.
            runner.apply(RunnerEvent::Deregistered);
        }
        if let Some(reason) = confirmed.map_err(registration_failure)? {
            return Err((Cause::RepositoryChanged, reason));
        }
        let pool = &self.context.config.pools[&runner.pool];
        let registration =
            self.api.register(runner, pool.runner_group_id).await.map_err(registration_failure)?;
        runner.apply(RunnerEvent::Registered(registration.id));
        Ok(registration.credential)
    }

    /// Removes the runner from the repository that has taken its own repository's name, and returns why the launch
    /// fails. If the runner was registered before the name passed on, its usual clean-up removes it.
    async fn withdraw_from_namesake(&self, runner: &Runner) -> (Cause, String) {
        let by_name = Runner { repo_id: None, ..runner.clone() };
        if let Err(error) = self.janitor.remove_traces(&by_name, true).await {
            tracing::warn!(runner = runner.name, %error, "registration left for the scan to remove");
        }
        let detail = format!("the name {} passed to another repository during the launch", runner.scope);
        (Cause::RegistrationUnknown, detail)
    }

    /// Stores the credential where only the runner's task can read it.
    async fn store_credential(&self, runner: &Runner, credential: &Secret) -> Result<(), (Cause, String)> {
        let pool = &self.context.config.pools[&runner.pool];
        let mut variables = BTreeMap::from([("MUSTER_CREDENTIAL", credential.expose().to_owned())]);
        if runner.scope.repo().is_some() {
            let owners: BTreeSet<_> = self.context.forge.owner_patterns().collect();
            variables.insert("MUSTER_OWNERS", Vec::from_iter(owners).join("|"));
        }
        if runner.limits.idle() < pool.limits.idle() {
            variables.insert("MUSTER_SHORT_IDLE_TIMEOUT", runner.limits.idle().as_secs().to_string());
        }
        let stored = self.backends.store_credential(runner, pool, variables).await;
        stored.map_err(|error| {
            (
                if error.failure == Failure::Refused { Cause::Config } else { Cause::Transient },
                error.to_string(),
            )
        })
    }

    /// Sends RunTask again for a runner that has a record but no task, because the function that launched it died.
    pub async fn resume(&self, name: &str) -> Result<()> {
        match self.records.table.get::<Runner>(&key::runner(name)).await? {
            Some(record) if record.may_be_started(self.context.now()) => {
                match self.access.confirm_access(&mut record.value.clone()).await? {
                    None => self.start(record, true).await.map(drop),
                    // An earlier try may have started a task, so the place is kept until a sweep has shown none.
                    Some(_refusal) => self
                        .records
                        .edit_runner(Some(record), |runner| runner.apply(RunnerEvent::Revoked))
                        .await
                        .map(drop),
                }
            }
            _ => Ok(()),
        }
    }

    /// Ends a reservation that never got a record. Expecting version 0 makes the write fail if it has one by now.
    pub async fn abandon(&self, mut runner: Runner) -> Result<()> {
        let detail = "the function that reserved it did not get as far as RunTask";
        runner.apply(RunnerEvent::LaunchFailed(End::new(self.context.now(), Cause::Abandoned, detail)));
        self.records.table.put(0, runner).await.map(drop)
    }

    /// Sends RunTask, with retries, and records the outcome. `may_have_started` says that an earlier try may have
    /// started a task, in which case a prompt refusal no longer proves that there is none.
    async fn start(&self, record: Stored<Runner>, mut may_have_started: bool) -> Result<LaunchOutcome> {
        let mut unanswered = BACKOFF_IF_UNANSWERED.build();
        let mut throttled = BACKOFF_IF_THROTTLED.build();
        let mut answered_tries = 0;
        let (cause, detail) = loop {
            let outcome = self.backends.of(&record).run(self.context.name(), &record).await;
            may_have_started |= matches!(outcome, Launch::Unknown(_));
            let pause = if matches!(outcome, Launch::Unknown(_)) {
                unanswered.next()
            } else {
                answered_tries += 1;
                throttled.next()
            };
            match (outcome, pause) {
                (Launch::Started(id), _) => {
                    self.record_start(record, id, answered_tries).await?;
                    return Ok(LaunchOutcome::Started);
                }
                (Launch::Unknown(error) | Launch::Refused(Cause::Throttled, error), Some(pause)) => {
                    tracing::warn!(runner = record.name, %error, "repeating a launch");
                    tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
                }
                (Launch::Declined(cause, detail), _) => break (cause, detail),
                // By `TASK_RECORDED_WITHIN` an earlier try's task is usually on record, so a refusal is then final.
                (Launch::Refused(cause, error), _)
                    if !may_have_started
                        || (cause != Cause::Throttled
                            && self.context.now() > record.reserved_at + TASK_RECORDED_WITHIN) =>
                {
                    break (cause, error.to_string());
                }
                (Launch::Unknown(error) | Launch::Refused(_, error), _) => return Err(error),
            }
        };
        let end = self.failed(&record, cause, &detail);
        self.records
            .edit_runner(Some(record), |runner| runner.apply(RunnerEvent::LaunchFailed(end.clone())))
            .await?;
        Ok(LaunchOutcome::NotStarted)
    }

    async fn record_start(&self, record: Stored<Runner>, id: String, answered_tries: usize) -> Result<()> {
        let Runner { name, pool, scope, purpose, .. } = &record.value;
        tracing::info!(runner = name, pool, %scope, ?purpose, task = id, "launched");
        let task = TaskObservation { id, started_at: None, exited_at: None, end: None };
        let at = self.context.now();
        let launched = |runner: &mut Runner| {
            runner.apply(RunnerEvent::TaskObserved { task: task.clone(), at });
            if answered_tries > TRIES_THAT_SHOW_A_LOWER_RATE {
                runner.apply(RunnerEvent::LaunchThrottled);
            }
        };
        self.records.edit_runner(Some(record), launched).await.map(drop)
    }

    fn failed(&self, runner: &Runner, cause: Cause, detail: &str) -> End {
        tracing::warn!(runner = runner.name, pool = runner.pool, ?cause, error = detail, "launch failed");
        End::new(self.context.now(), cause, detail)
    }
}

fn registration_failure(error: CallError) -> (Cause, String) {
    let cause = match error.failure {
        Failure::RateLimited(_) => Cause::RateLimited,
        // A 409 says that the name is taken, so an earlier try got through.
        Failure::Refused if !error.is(Rejection::Conflict) => Cause::RegistrationRefused,
        _ => Cause::RegistrationUnknown,
    };
    (cause, error.to_string())
}
