//! A host is what an ECS task runs in place of its container.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::Context;
use async_trait::async_trait;
use nix::sys::signal::Signal;
use tokio::sync::watch;

use super::process::Process;

/// A task's essential container, which is about to start.
#[derive(Clone, Debug)]
pub struct Container {
    pub task_id: String,
    pub image: String,
    /// The entry point, followed by the command.
    pub command: Vec<String>,
    /// The variables. An override takes precedence over the definition, and both over the environment files.
    pub environment: BTreeMap<String, String>,
    pub stop: StopSignal,
}

/// A stand-in for the SIGTERM that a container gets.
#[derive(Clone, Debug)]
pub struct StopSignal(pub(super) watch::Receiver<bool>);

impl StopSignal {
    pub async fn received(&self) {
        // A closed channel means that the task is gone, which counts as a stop.
        let _ = self.0.clone().wait_for(|&stop| stop).await;
    }
}

#[async_trait]
pub trait TaskHost: Send + Sync + 'static {
    /// Runs the container and returns its exit code. The future is dropped, in place of SIGKILL, when the
    /// container outlives its `stopTimeout` or the sandbox ends.
    async fn run(&self, container: Container) -> i32;
}

/// Returns a host whose tasks do nothing until they are stopped.
pub fn idle() -> impl TaskHost {
    |container: Container| async move {
        container.stop.received().await;
        128 + Signal::SIGTERM as i32
    }
}

/// Any async function can serve as a host. It is called once for each task.
#[async_trait]
impl<R, F> TaskHost for R
where
    R: Fn(Container) -> F + Send + Sync + 'static,
    F: Future<Output = i32> + Send,
{
    async fn run(&self, container: Container) -> i32 {
        self(container).await
    }
}

/// This host runs each task's command as a local process, in a temporary home. It does not isolate the task.
#[derive(Clone, Debug)]
pub struct ProcessHost {
    logs: PathBuf,
}

impl ProcessHost {
    /// Creates a host whose tasks write their output to files in the directory `logs`.
    pub fn new(logs: impl Into<PathBuf>) -> Self {
        Self { logs: logs.into() }
    }

    pub fn log_path(&self, task_id: &str) -> PathBuf {
        self.logs.join(format!("{task_id}.log"))
    }

    async fn run_process(&self, container: &Container) -> anyhow::Result<i32> {
        let path = self.log_path(&container.task_id);
        let log = fs::create_dir_all(&self.logs)
            .and_then(|()| File::create(&path))
            .with_context(|| format!("could not create {}", path.display()))?;
        let home = tempfile::tempdir().context("could not create the task's directory")?;
        let (program, arguments) = container.command.split_first().context("the container has no command")?;
        let mut process = Process::spawn(program, arguments, &container.environment, home.path(), &log)
            .with_context(|| format!("could not run {program}"))?;
        tokio::select! {
            code = process.wait() => return Ok(code?),
            () = container.stop.received() => process.signal(Signal::SIGTERM),
        }
        Ok(process.wait().await?)
    }
}

#[async_trait]
impl TaskHost for ProcessHost {
    async fn run(&self, container: Container) -> i32 {
        const COULD_NOT_RUN: i32 = 127;
        self.run_process(&container).await.unwrap_or_else(|error| {
            tracing::error!(task = container.task_id, "{error:#}");
            COULD_NOT_RUN
        })
    }
}
