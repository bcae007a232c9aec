//! A task that runs the sandbox's runner in this process, and exits as the start script would.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::{Either, select};
use muster_sandbox::aws::host::Container;
use muster_sandbox::forge::{Credential, Ending, Kind, RunnerOptions, run_runner};
use tokio::sync::watch;

/// The start script's exit codes.
pub mod exit {
    pub const RAN: i32 = 0;
    pub const IDLE: i32 = 80;
    pub const CANNOT_START: i32 = 81;
    pub const SIGNALLED: i32 = 85;
}

/// Runs the runner and returns its exit code. The task's variables set the idle timeout, and the task's SIGTERM
/// cancels the job.
pub async fn run(container: &Container, options: RunnerOptions) -> i32 {
    let Ok(credential) = credential(container) else { return exit::CANNOT_START };
    let idle_seconds = ["MUSTER_SHORT_IDLE_TIMEOUT", "MUSTER_IDLE_TIMEOUT"]
        .into_iter()
        .find_map(|name| container.environment.get(name)?.parse().ok());
    let (signal, stop) = watch::channel(false);
    let options = RunnerOptions {
        idle_timeout: idle_seconds.map(Duration::from_secs),
        stop: Some(stop),
        drain: false,
        outlive_registration: credential.kind == Kind::Gitea,
        ..options
    };
    match select(Box::pin(run_runner(credential, options)), Box::pin(container.stop.received())).await {
        Either::Left((Ending::RanJob, _)) => exit::RAN,
        Either::Left((Ending::Refused(_), _)) => exit::CANNOT_START,
        Either::Left(_) => exit::IDLE,
        Either::Right(((), runner)) => {
            signal.send_replace(true);
            runner.await;
            exit::SIGNALLED
        }
    }
}

/// The one-job credential that the task was given.
pub fn credential(container: &Container) -> Result<Credential> {
    let variable = |name| container.environment.get(name).with_context(|| format!("{name} is not set"));
    let kind = if variable("MUSTER_RUNNER_KIND")? == "gitea" { Kind::Gitea } else { Kind::GitHub };
    Credential::decode(kind, variable("MUSTER_CREDENTIAL")?)
}
