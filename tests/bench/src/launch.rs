//! The time from a webhook to RunTask, with the latencies of the real services.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use muster_sandbox::aws::Service;
use muster_sandbox::aws::lambda::Function;

use crate::Programs;
use crate::bench::{Bench, deliver, last_words, processor_time};
use crate::table::{Table, percentile, time};

const REGISTRATION: Duration = Duration::from_millis(300);
const SINGLE_LAUNCHES: usize = 15;
const BURST: usize = 256;
/// The delay that the rate limit forces on a burst: 20 RunTask calls go at once, and the rest at 20 a second.
const FORCED: Duration = Duration::from_millis((BURST as u64 - 20) * 50);

struct Outcome {
    last_answer: Duration,
    last_run_task: Duration,
    tasks: usize,
}

pub async fn measure(programs: &Programs) -> Result<Table> {
    let mut table = Table::new(&["Launching", "Cold", "Warm"]);

    let bench = bench_with_latencies(programs)?;
    let function = bench.webhook(programs)?;
    let (mut times, mut work) = ([const { Vec::new() }; 2], [const { Vec::new() }; 2]);
    for _ in 0..SINGLE_LAUNCHES {
        function.kill_all();
        let mut used_before = Duration::ZERO;
        for (times, work) in times.iter_mut().zip(&mut work) {
            times.push(launch(&bench, &function, 1).await?.last_run_task);
            let used = processor_time()?;
            work.push(used - std::mem::replace(&mut used_before, used));
        }
    }
    let [cold, warm] = times.map(|times| percentile(&times, 50));
    table.row(&["Webhook to RunTask, p50", &against(cold, REGISTRATION), &against(warm, REGISTRATION)]);
    let [cold, warm] = work.map(|work| time(percentile(&work, 50)));
    table.row(&["Processor time for that, p50", &cold, &warm]);

    let bench = bench_with_latencies(programs)?;
    let function = bench.yielding_webhook(programs)?;
    let cold = launch(&bench, &function, BURST).await?;
    // This pause lets the rate limit's allowance fill up again.
    tokio::time::sleep(Duration::from_secs(6)).await;
    let warm = launch(&bench, &function, BURST).await?;
    table.row(&["256 at once: last answer", &time(cold.last_answer), &time(warm.last_answer)]);
    table.row(&["256 at once: tasks", &cold.tasks.to_string(), &warm.tasks.to_string()]);
    let [cold, warm] = [cold, warm].map(|outcome| against(outcome.last_run_task, FORCED));
    table.row(&["256 at once: last RunTask", &cold, &warm]);
    Ok(table)
}

fn bench_with_latencies(programs: &Programs) -> Result<Bench> {
    let bench = Bench::new(programs)?;
    bench.aws.record_calls();
    bench.aws.set_latency(Service::DynamoDb, Duration::from_millis(5));
    bench.aws.set_latency(Service::S3, Duration::from_millis(20));
    bench.forge.set_registration_latency(REGISTRATION);
    Ok(bench)
}

/// Delivers `jobs` webhooks at once, and waits for every invocation to end.
async fn launch(bench: &Bench, function: &Function, jobs: usize) -> Result<Outcome> {
    let events = bench.queue(jobs);
    let tasks_before = bench.aws.ecs().tasks().len();
    let sent_at = SystemTime::now();
    let answers = try_join_all(events.iter().map(|event| deliver(function, event)));
    answers.await.context("a delivery failed; 256 processes need a machine that is otherwise idle")?;
    let last_answer = sent_at.elapsed()?;
    function.idle().await;

    let tasks = bench.aws.ecs().tasks().len() - tasks_before;
    ensure!(tasks >= jobs, "{jobs} jobs got {tasks} tasks\n{}", last_words(function));
    let last = bench.aws.calls().into_iter().rfind(|call| call.access.action == "ecs:RunTask");
    let last_run_task =
        SystemTime::try_from(last.context("no RunTask was seen")?.at)?.duration_since(sent_at)?;
    Ok(Outcome { last_answer, last_run_task, tasks })
}

fn against(measured: Duration, floor: Duration) -> String {
    format!("{} ({:.2}x)", time(measured), measured.div_duration_f64(floor))
}
