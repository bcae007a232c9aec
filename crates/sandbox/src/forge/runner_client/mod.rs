//! This stand-in runner takes one job, runs no steps, and reports success.

mod protocol;

use std::time::Duration;

use protocol::{CallError, Session, Task};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Conclusion, Credential, Kind};

/// A busy runner reports this often, because Gitea shows it as not busy after ten seconds of silence.
const HEARTBEAT: Duration = Duration::from_secs(1);

pub struct RunnerOptions {
    /// The job takes this long.
    pub work: Duration,
    pub poll: Duration,
    /// How long the runner waits for a job. With `None` it waits for ever, as the real runners do.
    pub idle_timeout: Option<Duration>,
    /// A channel that stops the runner when it carries `true`.
    pub stop: Option<watch::Receiver<bool>>,
    /// Whether a runner that is stopped during a job finishes the job instead of cancelling it.
    pub drain: bool,
    /// Whether the runner goes on polling after its registration is deleted, as Gitea's runner does.
    pub outlive_registration: bool,
    pub on_event: Box<dyn Fn(RunnerEvent) + Send + Sync>,
}

impl Default for RunnerOptions {
    fn default() -> Self {
        Self {
            work: Duration::ZERO,
            poll: Duration::from_millis(50),
            idle_timeout: None,
            stop: None,
            drain: true,
            outlive_registration: false,
            on_event: Box::new(|_| {}),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RunnerEvent {
    Online,
    /// The runner took a job. `task` is the job's id on GitHub, and the task's id on Gitea.
    TookJob {
        task: String,
        name: String,
        repository: String,
    },
    /// The forge no longer knows the runner, but the runner keeps polling, as Gitea's runner does.
    FetchRefused,
    ReportRefused,
    Finished {
        name: String,
        conclusion: Conclusion,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    RanJob,
    RegistrationGone,
    /// The forge could not be reached at the start, or it rejected the runner.
    Refused(String),
    IdleTimeout,
    Stopped,
}

/// Runs one runner, using only the credential that its task is given. On Gitea it speaks the real protocol.
pub async fn run_runner(credential: Credential, mut options: RunnerOptions) -> Ending {
    let session = match Session::connect(credential).await {
        Ok(session) => session,
        Err(CallError::Gone) => return Ending::RegistrationGone,
        Err(CallError::Failed(cause)) => return Ending::Refused(cause),
    };
    (options.on_event)(RunnerEvent::Online);
    let task = match wait_for_task(&session, &mut options).await {
        Ok(task) => task,
        Err(ending) => return ending,
    };
    let Task { id, name, repository } = task.clone();
    (options.on_event)(RunnerEvent::TookJob { task: id, name, repository });
    let mut conclusion = work(&session, &task, &mut options).await;
    for attempt in 1..=5 {
        match session.finish(&task, conclusion).await {
            Ok(()) => break,
            Err(CallError::Gone) => {
                conclusion = Conclusion::Cancelled;
                break;
            }
            Err(CallError::Failed(cause)) => {
                tracing::warn!(attempt, cause, "the stand-in runner could not report its result");
                sleep(options.poll * 2u32.pow(attempt)).await;
            }
        }
    }
    (options.on_event)(RunnerEvent::Finished { name: task.name, conclusion });
    Ending::RanJob
}

/// Polls for a job. A stop takes effect only between polls, so that an assigned job is never dropped.
async fn wait_for_task(session: &Session, options: &mut RunnerOptions) -> Result<Task, Ending> {
    let idle_since = Instant::now();
    loop {
        match session.fetch().await {
            Ok(Some(task)) => return Ok(task),
            Err(CallError::Gone) if !options.outlive_registration => return Err(Ending::RegistrationGone),
            Err(CallError::Gone) => (options.on_event)(RunnerEvent::FetchRefused),
            Ok(None) | Err(CallError::Failed(_)) => {}
        }
        if options.idle_timeout.is_some_and(|timeout| idle_since.elapsed() >= timeout) {
            return Err(Ending::IdleTimeout);
        }
        tokio::select! {
            () = stopped(&mut options.stop) => return Err(Ending::Stopped),
            () = sleep(options.poll) => {}
        }
    }
}

async fn work(session: &Session, task: &Task, options: &mut RunnerOptions) -> Conclusion {
    let end = Instant::now() + options.work;
    while Instant::now() < end {
        match (session.heartbeat(task).await, session.kind()) {
            (Err(CallError::Gone), Kind::GitHub) => return Conclusion::Cancelled,
            // Gitea's runner cannot tell a cancelled job from a failed report, so its steps run on.
            (Err(CallError::Gone), Kind::Gitea) => (options.on_event)(RunnerEvent::ReportRefused),
            _ => {}
        }
        tokio::select! {
            () = stopped(&mut options.stop), if !options.drain => return Conclusion::Cancelled,
            () = sleep_until(end.min(Instant::now() + HEARTBEAT)) => {}
        }
    }
    Conclusion::Success
}

async fn stopped(stop: &mut Option<watch::Receiver<bool>>) {
    if let Some(stop) = stop
        && stop.wait_for(|&stop| stop).await.is_ok()
    {
        return;
    }
    std::future::pending().await
}
