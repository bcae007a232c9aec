//! Turning a reservation into a task. Another function can take over after any step.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_core::facts::{Stored, key};
use muster_core::runner::{Cause, End, Runner, RunnerState, TaskSighting};
use muster_core::time::minutes;

use crate::bucket::credential_key;
use crate::compute::Launch;
use crate::dispatcher::Dispatcher;
use crate::error::{CallError, Failure, Result};
use crate::store::Put;

/// Milliseconds between tries of a RunTask that got no answer.
const PAUSES_IF_UNANSWERED: [u64; 3] = [200, 700, 2000];
/// A burst runs at ECS's full rate, so some calls are throttled. To give one up would hold back all the others.
const PAUSES_IF_THROTTLED: [u64; 10] = [150, 150, 250, 250, 400, 400, 700, 700, 1000, 2000];
const TRIES_THAT_SHOW_A_LOWER_RATE: usize = 4;

/// By then an event or a sweep has put any task that an unanswered try started on the runner's record.
const TASK_SHOWS_WITHIN: Duration = Duration::from_secs(90);

impl Dispatcher {
    /// Returns whether a task was started.
    pub async fn launch(&self, runner: Runner) -> bool {
        let name = runner.name.clone();
        self.try_launch(runner)
            .await
            .inspect_err(|error| tracing::error!(runner = name, %error, "launch left for a later pass"))
            .unwrap_or(false)
    }

    async fn try_launch(&self, mut runner: Runner) -> Result<bool> {
        if let Err((cause, detail)) = self.prepare(&mut runner).await {
            runner.fail_launch(&self.failed(&runner, cause, &detail));
        }
        // RunTask is sent only by whoever wins this write, so a reservation without a record has no task.
        match self.table.put(0, runner.clone()).await? {
            Put::Written(record) if record.holds_place() => self.start(record, false).await,
            Put::Written(_) => Ok(false),
            Put::Conflict(_) => {
                tracing::warn!(runner = runner.name, "launch took so long that it was given up");
                self.remove_traces(&runner, runner.progress.registration.is_some()).await.map(|()| false)
            }
        }
    }

    /// Confirms that it may be launched, registers the runner, and puts its credential where only its task's execution role reads.
    async fn prepare(&self, runner: &mut Runner) -> Result<(), (Cause, String)> {
        let confirmed = self.confirm_access(runner).await;
        // No registration was asked for, so none has to be looked for.
        runner.progress.deregistered = confirmed.is_err();
        if let Some(reason) = confirmed.map_err(registration_failure)? {
            return Err((Cause::RepositoryChanged, reason));
        }
        let pool = &self.config.pools[&runner.pool];
        let registration =
            self.api.register(runner, pool.runner_group_id).await.map_err(registration_failure)?;
        runner.progress.registration = Some(registration.id);
        let mut file = format!("MUSTER_CREDENTIAL={}\n", registration.credential.expose());
        if runner.scope.repo().is_some() {
            let owners: BTreeSet<_> = self.forge().owner_patterns().collect();
            file += &format!("MUSTER_OWNERS={}\n", Vec::from_iter(owners).join("|"));
        }
        if runner.limits.idle() < pool.limits().idle() {
            file += &format!("MUSTER_SHORT_IDLE_TIMEOUT={}\n", runner.limits.idle().as_secs());
        }
        let stored = self.bucket.put(&credential_key(self.name(), &runner.name), file.into()).await;
        stored.map_err(|error| {
            (
                if error.failure == Failure::Refused { Cause::Config } else { Cause::Transient },
                error.to_string(),
            )
        })
    }

    pub async fn resume(&self, name: &str) -> Result<()> {
        // A sweep frees the place of a runner that has long had no task, so none may be started around that time.
        let too_late = |runner: &Runner| runner.should_be_visible(self.now() + minutes(2));
        match self.table.get::<Runner>(&key::runner(name)).await? {
            Some(record) if record.state() == RunnerState::Reserved && !too_late(&record) => {
                match self.confirm_access(&mut record.value.clone()).await? {
                    None => self.start(record, true).await.map(drop),
                    // An earlier try may have started a task, so the place is kept until a sweep has shown none.
                    Some(_) => self
                        .edit_known_runner(Some(record), |runner| runner.progress.revoked = true)
                        .await
                        .map(drop),
                }
            }
            _ => Ok(()),
        }
    }

    pub async fn abandon(&self, mut runner: Runner) -> Result<()> {
        runner.fail_launch(&End::new(
            self.now(),
            Cause::Abandoned,
            "the function that reserved it did not get as far as RunTask",
        ));
        self.table.put(0, runner).await.map(drop)
    }

    /// Once any try `may_have_started` a task, a prompt refusal no longer proves that there is none.
    async fn start(&self, record: Stored<Runner>, mut may_have_started: bool) -> Result<bool> {
        let (mut unanswered, mut throttled) =
            (PAUSES_IF_UNANSWERED.into_iter(), PAUSES_IF_THROTTLED.into_iter());
        let (cause, detail) = loop {
            let outcome = self.compute.run(self.name(), &record).await;
            may_have_started |= matches!(outcome, Launch::Unknown(_));
            let pause =
                if matches!(outcome, Launch::Unknown(_)) { unanswered.next() } else { throttled.next() };
            match (outcome, pause.map(Duration::from_millis)) {
                (Launch::Started(arn), _) => {
                    tracing::info!(runner = record.name, pool = record.pool, scope = %record.scope, purpose = ?record.purpose, task = arn, "launched");
                    let task = TaskSighting { arn, started_at: None, exited_at: None, end: None };
                    let (now, tries) = (self.now(), PAUSES_IF_THROTTLED.len() - throttled.len());
                    let launched = |runner: &mut Runner| {
                        runner.observe(&task, now);
                        runner.progress.throttled |= tries > TRIES_THAT_SHOW_A_LOWER_RATE;
                    };
                    return self.edit_known_runner(Some(record), launched).await.map(|_| true);
                }
                (Launch::Unknown(error) | Launch::Refused(Cause::Throttled, error), Some(pause)) => {
                    tracing::warn!(runner = record.name, %error, "repeating RunTask");
                    tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
                }
                (Launch::Declined(cause, detail), _) => break (cause, detail),
                (Launch::Refused(cause, error), _)
                    if !may_have_started
                        || (cause != Cause::Throttled
                            && self.now() > record.reserved_at + TASK_SHOWS_WITHIN) =>
                {
                    break (cause, error.to_string());
                }
                (Launch::Unknown(error) | Launch::Refused(_, error), _) => return Err(error),
            }
        };
        let end = self.failed(&record, cause, &detail);
        self.edit_known_runner(Some(record), |runner| runner.fail_launch(&end)).await.map(|_| false)
    }

    fn failed(&self, runner: &Runner, cause: Cause, detail: &str) -> End {
        tracing::warn!(runner = runner.name, pool = runner.pool, ?cause, error = detail, "launch failed");
        End::new(self.now(), cause, detail)
    }
}

fn registration_failure(error: CallError) -> (Cause, String) {
    let cause = match error.failure {
        Failure::RateLimited(_) => Cause::RateLimited,
        // A 409 says that the name is taken, so an earlier try got through.
        Failure::Refused if !error.has_status(&[409]) => Cause::RegistrationRefused,
        _ => Cause::RegistrationUnknown,
    };
    (cause, error.to_string())
}
