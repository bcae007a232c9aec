//! What a world's tasks do.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster::embedded::runner::{self, exit};
use muster_sandbox::aws::host::{Container, TaskHost};
use muster_sandbox::forge::{Conclusion, ForgeServer, RunnerEvent, RunnerOptions};
use tokio::sync::{Notify, watch};

use super::lock;

/// How the runners behave. None of them enforces the job's time limit, because the start script does that.
#[derive(Clone, Copy, Debug)]
pub enum Runners {
    /// The runner connects, takes a job and finishes it after this long. Without a job, it times out.
    Work(Duration),
    /// The runner connects, takes a job and keeps it until released. Without a job, it times out.
    Hold,
    /// The runner does not connect until it is released.
    Idle,
    /// The runner exits with this code without ever connecting.
    Exit(i32),
}

pub struct TaskRunner {
    forge: Arc<ForgeServer>,
    usual: Mutex<Runners>,
    releases: watch::Sender<()>,
}

impl TaskRunner {
    pub fn new(forge: Arc<ForgeServer>, usual: Runners) -> Self {
        Self { forge, usual: Mutex::new(usual), releases: watch::Sender::new(()) }
    }

    pub fn set(&self, runners: Runners) {
        *lock(&self.usual) = runners;
    }

    pub fn release(&self) {
        self.set(Runners::Work(Duration::ZERO));
        self.releases.send_replace(());
    }

    pub fn host(self: &Arc<Self>) -> impl TaskHost {
        let task_runner = self.clone();
        move |container| task_runner.clone().run(container)
    }

    async fn run(self: Arc<Self>, container: Container) -> i32 {
        let mut releases = self.releases.subscribe();
        let runners = *lock(&self.usual);
        let work = |work| runner::run(&container, RunnerOptions { work, ..RunnerOptions::default() });
        match runners {
            Runners::Work(time) => work(time).await,
            Runners::Hold => self.hold(&container, releases).await,
            Runners::Idle => tokio::select! {
                _ = releases.changed() => work(Duration::ZERO).await,
                () = container.stop.received() => exit::SIGNALLED,
            },
            Runners::Exit(code) => code,
        }
    }

    async fn hold(&self, container: &Container, mut releases: watch::Receiver<()>) -> i32 {
        let took_job = Arc::new(Notify::new());
        let notice = took_job.clone();
        let on_event = Box::new(move |event| {
            if matches!(event, RunnerEvent::TookJob { .. }) {
                notice.notify_one();
            }
        });
        let options =
            RunnerOptions { work: Duration::from_secs(86_400), on_event, ..RunnerOptions::default() };
        tokio::select! {
            code = runner::run(container, options) => code,
            _ = futures::future::join(took_job.notified(), releases.changed()) => {
                let id = runner::credential(container).expect("it connected with this").id;
                // The registration has gone if the job was cancelled meanwhile.
                self.forge.with(|forge, now| forge.finish(id, Conclusion::Success, now)).ok();
                exit::RAN
            }
        }
    }
}
