//! `muster demo`, which runs the real engine against stand-ins for GitHub and AWS.

mod narrator;
mod setup;

use std::process::ExitCode;

use anyhow::{Context, Result};
use muster_engine::Decision;
use muster_engine::operator::{Request, Status};
use muster_sandbox::aws::ecs::faults::capacity_failure;
use muster_sandbox::forge::{JobSpec, RunSpec};
use tracing_subscriber::util::SubscriberInitExt;

use self::narrator::Narrator;
use self::setup::{Demo, LABELS, REPO, Tally};
use crate::operate::why;
use crate::terminal::count;

/// The matrix has more jobs than the 30 that GitHub lists on a page by default.
const JOBS: usize = 53;
const WEBHOOKS_LOST: usize = 13;
const WEBHOOKS_DOUBLED: usize = 8;

/// Watch Muster serve a 53-job matrix through faults, with nothing else installed
#[derive(clap::Args)]
#[command(after_help = "Exits with 0 only if every job of the matrix ran and nothing was left behind.
With MUSTER_LOG=info, Muster's own log goes to standard error.")]
pub struct Args {}

pub async fn run() -> Result<ExitCode> {
    if std::env::var_os("MUSTER_LOG").is_some() {
        muster_engine::logging::subscriber(std::io::stderr).init();
    }
    let demo = Demo::set_up()?;
    let narrator = Narrator::new(&demo, JOBS);
    narrator.say(
        "This is Muster's real engine, between stand-ins for GitHub and AWS. Nothing leaves this machine, \
         and the jobs run no steps.",
    )?;

    let recorded = push_a_matrix(&demo, &narrator).await?;
    launch_by_webhook(&demo, &narrator, recorded).await?;
    scan_for_the_rest(&demo, &narrator).await?;
    let all_is_well = close_the_books(&demo, &narrator)?;
    ask_why(&demo, &narrator).await?;
    narrator.conclude(if all_is_well {
        "Every job of the matrix ran, and nothing was left behind. Next: `muster local` serves your own \
         forge from this machine."
    } else {
        "The demo failed. Run it with MUSTER_LOG=info to see Muster's log."
    })?;

    demo.muster.kill();
    Ok(if all_is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Queues the matrix and delivers some of its webhooks. Returns how many jobs Muster has recorded.
async fn push_a_matrix(demo: &Demo, narrator: &Narrator<'_>) -> Result<usize> {
    narrator.chapter(&format!("A push to {REPO} queues a matrix of {JOBS} jobs"))?;
    demo.aws.faults().inject("ecs:RunTask", 1, capacity_failure());
    let webhooks = demo.github.with(|github, now| {
        github.push(REPO, RunSpec::matrix(JOBS, &LABELS), now);
        github.take_deliveries()
    });
    let arriving = &webhooks[..JOBS - WEBHOOKS_LOST];
    narrator.line(&format!(
        "Of its {JOBS} webhooks, {WEBHOOKS_LOST} are lost and {WEBHOOKS_DOUBLED} arrive twice."
    ))?;

    let mut decisions = Vec::new();
    for webhook in arriving.iter().chain(&arriving[..WEBHOOKS_DOUBLED]) {
        let answer = demo.deliver(webhook.clone()).await.context("a webhook got no answer")?;
        decisions.push(answer.decision);
        narrator.show_progress()?;
    }
    let answered = |wanted| decisions.iter().filter(|decision| **decision == wanted).count();
    narrator.line(&format!(
        "Muster checks each signature, records {} and sees that {} are duplicates.",
        count(answered(Decision::Queued), "job"),
        answered(Decision::Duplicate)
    ))?;
    Ok(answered(Decision::Queued))
}

async fn launch_by_webhook(demo: &Demo, narrator: &Narrator<'_>, recorded: usize) -> Result<()> {
    narrator.chapter("Each recorded job gets a fresh runner in its own task")?;
    demo.deliver_all_from_now_on();
    let tally = narrator.wait_until(|tally| tally.tasks >= recorded).await?;
    narrator.line(&format!(
        "ECS has no capacity for {} of {} launches. Muster deregisters that runner, waits, and launches \
         another.",
        tally.launches - tally.tasks,
        tally.launches
    ))?;
    let tally = narrator.wait_until(|tally| tally.live_tasks == 0).await?;
    narrator.line(&format!(
        "{} have run. {} still wait, and no webhook will ever announce them.",
        count(tally.succeeded, "job"),
        tally.queued
    ))
}

async fn scan_for_the_rest(demo: &Demo, narrator: &Narrator<'_>) -> Result<()> {
    narrator.chapter("The scheduled scan asks GitHub what is really queued")?;
    let before = demo.tally()?;
    demo.muster.scan().await.context("the scan failed; MUSTER_LOG=info shows why")?;
    let status: Status = demo.muster.ask(&Request::Status).await?;
    let found: u32 = status.forges.iter().map(|forge| forge.scan.found_jobs).sum();
    narrator.line(&format!(
        "It reads the run to its last page, and finds {} that no webhook announced.",
        count(found as usize, "job")
    ))?;
    demo.keep_scanning();
    let after = narrator.wait_until(|tally| tally.succeeded == JOBS && tally.left_behind() == 0).await?;
    narrator.line(&format!(
        "Muster launches {}, and {} run.",
        count(after.tasks - before.tasks, "more runner"),
        count(after.succeeded - before.succeeded, "more job")
    ))
}

fn close_the_books(demo: &Demo, narrator: &Narrator<'_>) -> Result<bool> {
    narrator.chapter("The tally, read from GitHub, ECS and S3")?;
    let tally @ Tally { succeeded, tasks, live_tasks, registrations, credentials, .. } = demo.tally()?;
    for (what, number) in [
        ("jobs that succeeded", format!("{succeeded} of {JOBS}")),
        ("tasks started", tasks.to_string()),
        ("tasks still running", live_tasks.to_string()),
        ("registrations left", registrations.to_string()),
        ("credentials left", credentials.to_string()),
    ] {
        narrator.line(&format!("{what:<22}{number}"))?;
    }
    Ok(succeeded == JOBS && tally.left_behind() == 0)
}

async fn ask_why(demo: &Demo, narrator: &Narrator<'_>) -> Result<()> {
    narrator.chapter("Somebody misspells a label, and asks why the job waits")?;
    let url = demo.github.with(|github, now| {
        let run = github.push(REPO, RunSpec::new([JobSpec::new("lint", &["self-hosted", "fargte"])]), now);
        let job = github.run(run)?.jobs.first()?;
        Some(format!("{}/{REPO}/actions/runs/{run}/job/{job}", demo.github.url()))
    });
    let why = demo.muster.ask(&Request::Why { url: url.context("the run has no job")? }).await?;
    narrator.quote(&format!("\n$ muster why JOB_URL\n{}", why::render(&why)))
}
