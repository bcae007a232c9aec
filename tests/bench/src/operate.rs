//! The cost of a reconciler run and of the operator's commands, on a small installation and a tenfold one.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use axum::routing::post;
use axum::{Json, Router};
use futures::FutureExt;
use muster_core::model::job::JobState;
use muster_core::model::records::Item;
use muster_core::model::runner::{Cause, End, Progress};
use muster_core::time::{hours, minutes};
use muster_engine::ports::clock::Clock;
use muster_sandbox::aws::lambda::Function;
use muster_sandbox::forge::RunSpec;
use muster_sandbox::serve::Server;
use serde_json::{Value, json};

use crate::Programs;
use crate::bench::{Bench, FORGE, LABELS, NAME, last_words, peak_memory, processor_time};
use crate::items::{attributes, job_and_runner, repo, stored};
use crate::table::{Table, mebibytes, time};

const REPOS: usize = 300;
/// This many jobs are queued, and as many again finished in the last day.
const JOBS: usize = 1000;
const JOBS_IN_A_RUN: usize = 10;
const OFFLINE_RUNNERS: usize = 100;
/// This wait replaces the rest of the minute. It outlasts the five seconds of writes that a cache rereads.
const SETTLE: Duration = Duration::from_secs(6);

pub async fn measure(programs: &Programs) -> Result<Table> {
    let small = measure_at(programs, 1).await?;
    let large = measure_at(programs, 10).await?;
    let mut table = Table::new(&["Time (the function's processor time)", "Small", "Ten times as large"]);
    for ((what, small), (_, large)) in small.iter().zip(&large) {
        table.row(&[what, small, large]);
    }
    Ok(table)
}

async fn measure_at(programs: &Programs, scale: usize) -> Result<Vec<(&'static str, String)>> {
    let bench = Bench::new(programs)?;
    let last_job = fill_forge(&bench, scale);
    fill_history(&bench, scale).await?;
    let function = Arc::new(bench.reconciler(programs)?);
    let endpoint = operator_endpoint(function.clone());
    let muster = async |arguments: &[&str], expected: &str| {
        let mut command = tokio::process::Command::new(&programs.muster);
        let output = command.args(arguments).args(["--local", &endpoint.url()]).output().await?;
        let said = String::from_utf8_lossy(&output.stdout);
        ensure!(
            output.status.code() < Some(2) && said.contains(expected),
            "muster {arguments:?} did not say {expected:?}: {output:?}"
        );
        Ok(())
    };
    let reconcile = async || {
        function.invoke(&json!({ "detail-type": "Scheduled Event" })).await.result?;
        ensure!(function.output().contains("CloudWatchMetrics"), "no metrics:\n{}", last_words(&function));
        Ok(())
    };

    // Launches are paused, because an invocation would otherwise sleep while it watches them.
    muster(&["pause"], "").await?;
    let jobs = format!(" {} ", JOBS * scale);
    let removed = format!("Removed {},", OFFLINE_RUNNERS * scale);
    let mut rows = vec![
        ("Reconciler, first minute: finds every job", timed(reconcile()).await?),
        ("Reconciler, next minute", tokio::time::sleep(SETTLE).then(|()| timed(reconcile())).await?),
        ("`status`", timed(muster(&["status"], &jobs)).await?),
        ("`why`", timed(muster(&["why", &last_job], "paused")).await?),
        ("`report`", timed(muster(&["report"], &jobs)).await?),
        ("`prune`", timed(muster(&["prune", "--name", "old-*", "--yes"], &removed)).await?),
    ];
    function.idle().await;
    function.kill_all();
    tokio::time::sleep(Duration::from_millis(200)).await;
    rows.insert(3, ("`status`, cold", timed(muster(&["status"], &jobs)).await?));
    rows.push(("Peak memory of the reconciler", mebibytes(peak_memory(&function)?)));
    Ok(rows)
}

async fn timed(work: impl Future<Output = Result<()>>) -> Result<String> {
    let used_before = processor_time()?;
    let started = Instant::now();
    work.await?;
    Ok(format!("{} ({})", time(started.elapsed()), time(processor_time()? - used_before)))
}

/// Starts a server that passes the requests of `muster --local` to the built function.
fn operator_endpoint(function: Arc<Function>) -> Server {
    let ask = async move |Json(request): Json<Value>| {
        let answer = function.invoke(&json!({ "operator": request })).await.result;
        Json(answer.unwrap_or_else(|failure| json!({ "error": failure.to_string() })))
    };
    Server::start(Router::new().route("/operator", post(ask)))
}

/// Fills the forge with repositories, runners and queued jobs, and returns the address of the last job.
fn fill_forge(bench: &Bench, scale: usize) -> String {
    bench.forge.with(|forge, now| {
        forge.settings.webhook = None;
        (0..REPOS * scale).for_each(|number| _ = forge.add_repo(repo(number).as_str()));
        for number in 0..OFFLINE_RUNNERS * scale {
            forge.add_runner(repo(number).as_str(), &format!("old-{number}"), &LABELS);
        }
        let mut address = String::new();
        for repo in (0..JOBS * scale / JOBS_IN_A_RUN).map(repo) {
            let run = forge.push(repo.as_str(), RunSpec::matrix(JOBS_IN_A_RUN, &LABELS), now);
            let job = forge.run(run).expect("it was just pushed").jobs[JOBS_IN_A_RUN - 1];
            address = format!("{}/{repo}/actions/runs/{run}/job/{job}", bench.forge_url);
        }
        address
    })
}

async fn fill_history(bench: &Bench, scale: usize) -> Result<()> {
    let client = reqwest::Client::builder().no_proxy().build()?;
    let now = Clock::System.now();
    let put = async |item: Item| {
        let item: serde_dynamo::Item = serde_dynamo::to_item(attributes(FORGE, &item))?;
        let request = client
            .post(bench.aws.url())
            .header("x-amz-target", "DynamoDB_20120810.PutItem")
            .header("authorization", "AWS4-HMAC-SHA256 Credential=bench/, Signature=unchecked")
            .json(&json!({ "TableName": NAME, "Item": item }));
        request.send().await?.error_for_status().context("could not fill the table")
    };
    for number in 0..JOBS * scale {
        let at = now - hours(23) + (hours(22) * number as u32) / (JOBS * scale) as u32;
        let (job, mut runner) = job_and_runner(
            &bench.config,
            number as u64 + 1,
            repo(number % (REPOS * scale)),
            JobState::Done,
            at,
        );
        let ended_at = at + minutes(5);
        let end = Some(End::new(ended_at, Cause::RanJob, ""));
        runner.progress = Progress { end, cleaned: true, ..Progress::clone(&runner.progress) }.into();
        put(stored(job, ended_at)).await?;
        put(stored(runner, ended_at)).await?;
    }
    Ok(())
}
