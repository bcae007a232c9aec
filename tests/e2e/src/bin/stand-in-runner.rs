//! A stand-in for GitHub's `Runner.Listener` or Gitea's `gitea-runner`, by the name of the symlink that it is
//! called through. A job takes the number of seconds in the file `work-seconds` beside that symlink.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use muster_sandbox::forge::{Conclusion, Credential, Ending, RunnerEvent, RunnerOptions, run_runner};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

const GITHUB_VERSION: &str = "2.336.0";
const GITEA_VERSION: &str = "v3.3.0";
const REFUSAL: &str = "unknown: rpc error: code = Unauthenticated desc = unregistered runner";

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    match play(Path::new(arguments[0]), &arguments[1..]).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("Error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn play(program: &Path, arguments: &[&str]) -> Result<()> {
    let name = program.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    match (name, arguments) {
        ("Runner.Listener", ["--version"]) => println!("{GITHUB_VERSION}"),
        ("Runner.Listener", ["warmup"]) => {}
        ("Runner.Listener", ["run"]) => listener(options(program)?).await?,
        ("gitea-runner", ["--version"]) => println!("gitea-runner version {GITEA_VERSION}"),
        ("gitea-runner", ["daemon", flags @ ..]) => daemon(flags, options(program)?).await?,
        _ => bail!(
            "cannot play {name} {arguments:?}: call this through a link named Runner.Listener or gitea-runner"
        ),
    }
    Ok(())
}

/// Acts as GitHub's runner, which exits 0 after a job, a signal or deregistration. A signal cancels the job.
async fn listener(options: RunnerOptions) -> Result<()> {
    let config =
        env::var("ACTIONS_RUNNER_INPUT_JITCONFIG").context("ACTIONS_RUNNER_INPUT_JITCONFIG is not set")?;
    let on_event = Box::new(|event| {
        let now = jiff::Timestamp::now().strftime("%F %TZ");
        match event {
            RunnerEvent::Online => println!("{now}: Listening for Jobs"),
            RunnerEvent::TookJob { name, .. } => println!("{now}: Running job: {name}"),
            RunnerEvent::Finished { name, conclusion } => {
                let result = if conclusion == Conclusion::Success { "Succeeded" } else { "Canceled" };
                println!("{now}: Job {name} completed with result: {result}");
            }
            RunnerEvent::FetchRefused | RunnerEvent::ReportRefused => {}
        }
    });
    let options = RunnerOptions { drain: false, on_event, ..options };
    match run_runner(Credential::from_jit_config(&config)?, options).await {
        Ending::Refused(cause) => bail!("could not create a session: {cause}"),
        Ending::RegistrationGone => println!("The runner registration has been deleted from the server."),
        _ => {}
    }
    Ok(())
}

/// Acts as Gitea's runner, which polls even once deleted. A signal lets the job finish (`shutdown_timeout`).
async fn daemon(mut flags: &[&str], options: RunnerOptions) -> Result<()> {
    let mut once = false;
    loop {
        flags = match flags {
            [] => break,
            ["--once", rest @ ..] => {
                once = true;
                rest
            }
            ["--config" | "-c", file, rest @ ..] => {
                fs::read(file).with_context(|| format!("could not read the config {file}"))?;
                rest
            }
            [flag, ..] => bail!("unknown flag: {flag}"),
        };
    }
    let credential =
        Credential::from_runner_file(&fs::read_to_string(".runner").context("could not read .runner")?)?;
    let exits_after_job = once || credential.ephemeral;
    let stop = options.stop.clone();
    let name = credential.name.clone();
    let labels = credential.label_names().join(" ");
    let address = credential.address.clone();
    let on_event = Box::new(move |event| match event {
        RunnerEvent::Online => {
            println!(
                "runner: {name}, with version: {GITEA_VERSION}, with labels: [{labels}], declare successfully"
            );
        }
        RunnerEvent::TookJob { task, repository, .. } => {
            println!("task {task} repo is {repository} {address}")
        }
        RunnerEvent::FetchRefused => {
            log("error", &format!(r#"msg="failed to fetch task" error="{REFUSAL}""#))
        }
        RunnerEvent::ReportRefused => {
            log("warning", &format!(r#"msg="UpdateTask error: {REFUSAL}, retrying until reconnected""#));
        }
        RunnerEvent::Finished { .. } => {}
    });
    match run_runner(credential, RunnerOptions { outlive_registration: true, on_event, ..options }).await {
        Ending::Refused(cause) => bail!("could not declare the runner: {cause}"),
        Ending::RegistrationGone => bail!("could not declare the runner: unregistered runner"),
        // The real runner would keep polling, but the server gives an ephemeral runner no second job.
        Ending::RanJob if !exits_after_job => {
            _ = stop.context("no signal handler")?.wait_for(|&stop| stop).await?
        }
        _ => {}
    }
    Ok(())
}

fn log(level: &str, fields: &str) {
    eprintln!(r#"time="{:.0}" level={level} {fields}"#, jiff::Timestamp::now());
}

fn options(program: &Path) -> Result<RunnerOptions> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (signalled, stop) = watch::channel(false);
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        signalled.send_replace(true);
    });
    Ok(RunnerOptions { work: work_time(program)?, stop: Some(stop), ..RunnerOptions::default() })
}

fn work_time(program: &Path) -> Result<Duration> {
    // A shell passes the bare name of a program that it found on PATH.
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .map(|directory| directory.join(program))
        .find(|link| program.components().count() == 1 && link.exists());
    let file = on_path.as_deref().unwrap_or(program).with_file_name("work-seconds");
    if !file.exists() {
        return Ok(Duration::ZERO);
    }
    let seconds = fs::read_to_string(&file)?.trim().parse();
    Ok(Duration::try_from_secs_f64(seconds.with_context(|| format!("{} is not a number", file.display()))?)?)
}
