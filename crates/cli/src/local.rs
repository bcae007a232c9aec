//! `muster local`, which serves a real forge from the user's machine with no AWS account.

mod handover;
mod secrets;
mod state;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use muster_aws::{Ecs, Resources};
use muster_core::backend::Backend;
use muster_core::config::Config;
use muster_core::model::size::INCLUDED_DISK_GIB;
use muster_core::text::parse_span;
use muster_core::time::{hours, seconds};
use muster_engine::Deployment;
use muster_engine::operator::{Position, Request, Status};
use muster_engine::ports::compute::{Compute, TaskLogs, short_id};
use muster_sandbox::aws::Aws;
use muster_sandbox::aws::host::ProcessHost;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::util::SubscriberInitExt;

use self::handover::Handover;
use self::state::State;
use crate::config_file;
use crate::connect::random_secret;
use crate::embedded::{self, Embedded};

/// How long a shutdown may take. The start script gives GitHub's runner 25 seconds to cancel its job.
const MAX_WIND_DOWN: Duration = seconds(40);

/// Serve a real forge from this machine, with no AWS account
#[derive(clap::Args)]
#[command(after_help = "Jobs run here as you, with no isolation, on the runner program that is on PATH.

Secrets, for a forge named NAME:
  MUSTER_NAME_TOKEN           or MUSTER_NAME_APP_ID and MUSTER_NAME_APP_PRIVATE_KEY
  MUSTER_NAME_WEBHOOK_SECRET  unless the forge has webhooks = false

Example:
  muster local --config muster.toml --listen 127.0.0.1:8080")]
pub struct Args {
    /// The config file
    #[arg(long, value_name = "FILE", default_value = config_file::DEFAULT)]
    config: PathBuf,
    /// Where to take webhooks, at /webhook/NAME
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: String,
    /// How often to look for jobs that no webhook announced
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = scan_interval)]
    scan_interval: Duration,
}

fn scan_interval(text: &str) -> Result<Duration, &'static str> {
    let interval = parse_span(text).ok();
    interval
        .filter(|interval| (seconds(1) / 10..=hours(24)).contains(interval))
        .ok_or("give a time from 100ms to 24h, such as 2s")
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let handover = Handover::obtain()?;
    let bundle = config_file::read_bundle(&args.config)?;
    let network = config_file::network(&bundle)?;
    let certificates = bundle.certificates;
    let config = Arc::new(for_this_machine(bundle.config, args.scan_interval));
    let secrets = secrets::read(&config, |name| handover.variable(name))?;

    let state = State::open(&args.config)?;
    let listener = TcpListener::bind(&args.listen).await.with_context(|| {
        format!("cannot listen on {}; give --listen a free address, such as 127.0.0.1:8081", args.listen)
    })?;
    let mut signals = Signals::new(handover.has_terminal)?;

    muster_engine::logging::subscriber(std::io::stdout).init();
    warnings(&config).for_each(|warning| tracing::warn!("{warning}"));
    let aws = Aws::start_private(ProcessHost::new(&state.task_logs), random_secret()?.expose());
    let deployment = Deployment {
        runner_logs: Some(Arc::new(LogDirectory(state.task_logs.clone()))),
        ..Deployment::new(&state.deployment, &config.stack.name)
    };
    let (muster, resources) =
        embedded::deploy(&aws, &config, certificates.as_deref(), deployment, secrets, network)?;

    let address = listener.local_addr()?;
    let routes = config.forges.keys().map(|forge| format!("http://{address}/webhook/{forge}"));
    let webhooks = routes.collect::<Vec<_>>().join(" ");
    let task_logs = state.task_logs.display();
    tracing::info!(%address, webhooks, %task_logs, embedded_aws = aws.url(), "listening");
    let service = muster.router().into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, service).into_future());
    tokio::select! {
        () = muster.scan_every(args.scan_interval) => {}
        () = signals.next() => {}
    }

    tracing::info!("stopping the tasks and removing their registrations; press Ctrl-C to kill them at once");
    let outcome = tokio::select! {
        outcome = wind_down(&muster, &aws, &config, resources) => outcome,
        () = tokio::time::sleep(MAX_WIND_DOWN) => Err(anyhow!("it took too long")),
        () = signals.next() => Err(anyhow!("it was interrupted")),
    };
    muster.kill();
    aws.shutdown().await;
    let Err(error) = outcome else {
        tracing::info!("stopped");
        return Ok(ExitCode::SUCCESS);
    };
    tracing::warn!(%error, "could not clean up; the next run with this config removes offline registrations");
    Ok(ExitCode::FAILURE)
}

/// The directory that holds one log file for each task.
#[derive(Debug)]
struct LogDirectory(PathBuf);

impl TaskLogs for LogDirectory {
    fn location(&self, _pool: &str, task: &str) -> String {
        self.0.join(format!("{}.log", short_id(task))).display().to_string()
    }
}

fn for_this_machine(mut config: Config, scan_interval: Duration) -> Config {
    config.forges.values_mut().for_each(|forge| forge.scan_interval = scan_interval);
    for pool in config.pools.values_mut() {
        // The start script would use sudo to start a second daemon beside this machine's own.
        pool.docker = false;
        // Every task is a process here, which the sandbox's ECS starts.
        if pool.is_microvm() {
            pool.backend = Backend::Fargate;
            pool.size.disk_gib = INCLUDED_DISK_GIB;
        }
    }
    config
}

fn warnings(config: &Config) -> impl Iterator<Item = String> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let missing_runners = config.forges.values().filter_map(move |forge| {
        let programs = forge.capabilities().runner_program.names;
        let holds_one = |directory: PathBuf| programs.iter().any(|program| directory.join(program).is_file());
        (!std::env::split_paths(&path).any(holds_one)).then(|| {
            format!(
                "{} is not on PATH, so no job of forge {} can run until you install it",
                programs[0], forge.name
            )
        })
    });
    let unfilled_secrets = config.pools.values().filter(|pool| !pool.secrets.is_empty()).map(|pool| {
        format!("the `secrets` of pool {} are in AWS, so its jobs do not get them here", pool.name)
    });
    config.warnings().into_iter().chain(missing_runners).chain(unfilled_secrets)
}

/// Pauses every pool and stops its tasks, until the engine has cleaned up after all of them.
async fn wind_down(muster: &Embedded, aws: &Aws, config: &Arc<Config>, resources: Resources) -> Result<()> {
    let ecs = Ecs::new(&embedded::sdk(aws), config.clone(), resources);
    let mut status: Status = muster.ask(&Request::Switch { pool: None, to: Position::Paused }).await?;
    while !status.forges.iter().flat_map(|forge| &forge.pools).all(|pool| pool.tally.is_empty()) {
        for task in ecs.list().await? {
            ecs.stop(&task, "muster local is stopping").await?;
        }
        tokio::time::sleep(seconds(1) / 5).await;
        status = muster.ask(&Request::Status).await?;
    }
    Ok(())
}

/// The signals that stop the command: Ctrl-C, SIGTERM, and the closing of the terminal.
struct Signals(Vec<Signal>);

impl Signals {
    fn new(has_terminal: bool) -> std::io::Result<Self> {
        let mut signals = vec![signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
        // With no terminal, as under `nohup`, a hang-up is caught and means nothing.
        let hang_up = signal(SignalKind::hangup())?;
        signals.extend(has_terminal.then_some(hang_up));
        Ok(Self(signals))
    }

    async fn next(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
