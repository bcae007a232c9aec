//! This module drives a task from `PROVISIONING` to `STOPPED`.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use tokio::time::sleep;

use super::request::Launch;
use super::{Ecs, Task};
use crate::aws::host::{Container, StopSignal};
use crate::aws::lock;
use crate::cluster::{Status, StopCause, parse_environment_file};

const ABORTED: i32 = 134;
const KILLED: i32 = 137;

type Environment = BTreeMap<String, String>;

impl Ecs {
    pub(super) async fn live(self, task: Task, boot_time: Duration) {
        let update = |change: &dyn Fn(&mut Task)| lock(&self.state).update(task.number, change);
        let stop = StopSignal(task.sigterm.subscribe());
        let cut_short = self.boots_finished.notified();
        update(&|task| task.status = Status::Pending);
        let booted = tokio::select! {
            biased;
            () = stop.received() => Err("Stopped before it started".to_owned()),
            () = sleep(boot_time) => self.boot(&task.launch),
            () = cut_short => self.boot(&task.launch),
        };
        let (exit_code, cause) = match booted {
            Err(reason) => (None, StopCause::FailedToStart(reason)),
            Ok(environment) => {
                update(&|task| {
                    task.start_container(Timestamp::now());
                    task.environment = environment.clone();
                });
                let exit_code = self.run_container(&task, environment).await;
                (Some(exit_code), StopCause::ContainerExited)
            }
        };
        let mut state = lock(&self.state);
        state.update(task.number, |task| task.end_container(exit_code, cause, Timestamp::now()));
        task.sigterm.send_replace(true);
        state.cluster.finish_stopping(task.number, Timestamp::now());
        state.publish(task.number);
    }

    /// Returns the container's environment, or the reason why the task cannot start.
    fn boot(&self, launch: &Launch) -> Result<Environment, String> {
        if let Some((remaining @ 1.., reason)) = &mut lock(&self.state).failing_boots {
            *remaining -= 1;
            return Err(reason.clone());
        }
        let mut environment = Environment::new();
        for (bucket, key) in &launch.environment_files {
            let failed =
                |why| format!("ResourceInitializationError: failed to download env files: {key}: {why}");
            let object = self.s3.object(bucket, key).ok_or_else(|| failed("NoSuchKey"))?;
            environment.extend(parse_environment_file(&object.body).map_err(failed)?);
        }
        environment.extend(launch.environment.clone());
        Ok(environment)
    }

    async fn run_container(&self, task: &Task, environment: Environment) -> i32 {
        let stop = StopSignal(task.sigterm.subscribe());
        let container = Container {
            task_id: task.id.clone(),
            image: task.launch.definition.essential().image.clone(),
            command: task.launch.command.clone(),
            environment,
            stop: stop.clone(),
        };
        let overdue = async {
            stop.received().await;
            sleep(task.launch.stop_timeout).await;
        };
        tokio::select! {
            // A host that panics must not leave its task running for ever.
            code = AssertUnwindSafe(self.host.run(container)).catch_unwind() => code.unwrap_or(ABORTED),
            () = overdue => KILLED,
        }
    }
}
