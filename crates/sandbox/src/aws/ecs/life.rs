//! This module drives a task from `PROVISIONING` to `STOPPED`.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::request::Launch;
use super::{Ecs, Status, Stop, Task};
use crate::aws::host::Container;
use crate::aws::lock;

const ABORTED: i32 = 134;
const KILLED: i32 = 137;

type Environment = BTreeMap<String, String>;

impl Ecs {
    pub(super) async fn live(self, task: Task, boot_time: Duration) {
        let update = |change: &dyn Fn(&mut Task)| lock(&self.state).update(task.number, change);
        let stop = task.stop_signal();
        let cut_short = self.boots_finished.notified();
        update(&|task| task.status = Status::Pending);
        let booted = tokio::select! {
            biased;
            () = stop.received() => Err("Stopped before it started".to_owned()),
            () = sleep(boot_time) => self.boot(&task.launch),
            () = cut_short => self.boot(&task.launch),
        };
        let (exit_code, cause) = match booted {
            Err(reason) => (None, Stop::new("TaskFailedToStart", &reason)),
            Ok(environment) => {
                update(&|task| {
                    task.status = Status::Running;
                    task.started_at = Some(Timestamp::now());
                    task.environment = environment.clone();
                });
                let exit_code = self.run_container(&task, environment).await;
                (Some(exit_code), Stop::new("EssentialContainerExited", "Essential container in task exited"))
            }
        };
        update(&|task| {
            task.status = Status::Deprovisioning;
            task.exit_code = exit_code;
            task.begin_stopping(cause.clone());
        });
        update(&|task| {
            task.status = Status::Stopped;
            task.stopped_at = Some(Timestamp::now());
            task.ended = Some(Instant::now());
        });
    }

    /// Return the container's environment, or why the task cannot start.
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
        let stop = task.stop_signal();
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

/// Parse `NAME=value` lines. Values keep their quotes. Comments, other lines and empty values are dropped.
fn parse_environment_file(file: &[u8]) -> Result<Environment, &'static str> {
    let text = str::from_utf8(file).map_err(|_| "the file is not UTF-8")?;
    if text.len() > 124 * 1024 || text.lines().any(|line| line.len() > 64 * 1024) {
        return Err("the file or one of its lines is too long");
    }
    let pairs = text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('='));
    let pairs = pairs.filter(|(name, value)| !name.is_empty() && !value.is_empty());
    Ok(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}
