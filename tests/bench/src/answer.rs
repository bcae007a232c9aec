//! The time to answer a webhook. The built function and a Node.js handler take turns against fixed replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::Bytes;
use muster_sandbox::aws::lambda::{self, Function};
use muster_sandbox::serve::Server;
use serde_json::{Value, json};

use crate::Programs;
use crate::bench::{self, Bench, deliver, peak_memory};
use crate::table::{Table, mebibytes, percentile, time};

const COLD_STARTS: usize = 100;
const WARM_ANSWERS: usize = 3000;
/// This many calls come before the measurement, so that Node.js has compiled its hot code.
const WARM_UP: usize = 1000;

struct Contender {
    function: Function,
    cold: Vec<Duration>,
    warm: Vec<Duration>,
    memory: u64,
}

pub async fn measure(programs: &Programs) -> Result<Table> {
    let mut bench = Bench::new(programs)?;
    let memory = memory_with_launches(&bench, programs).await?;
    let calls = Arc::<AtomicUsize>::default();
    let event = &bench.queue(1)[0];

    let _slow_stubs = stubs(&mut bench, Duration::from_millis(50), &calls)?;
    let mut counts = Vec::new();
    for function in [bench.webhook(programs)?, baseline(&bench, programs)?] {
        answer(&function, event).await?;
        calls.store(0, Relaxed);
        deliver(&function, event).await?;
        counts.push(calls.load(Relaxed));
        function.idle().await;
    }

    let _stubs = stubs(&mut bench, Duration::ZERO, &calls)?;
    let mut contenders = [bench.webhook(programs)?, baseline(&bench, programs)?].map(|function| Contender {
        function,
        cold: Vec::new(),
        warm: Vec::new(),
        memory: 0,
    });
    for _ in 0..COLD_STARTS {
        for contender in &mut contenders {
            contender.function.kill_all();
            // This pause lets the old process exit before the new one needs the processor.
            tokio::time::sleep(Duration::from_millis(20)).await;
            contender.cold.push(answer(&contender.function, event).await?);
            contender.memory = peak_memory(&contender.function)?;
        }
    }
    for _ in 0..WARM_UP + WARM_ANSWERS {
        for contender in &mut contenders {
            contender.warm.push(answer(&contender.function, event).await?);
        }
    }

    let [muster, node] = &contenders;
    let mut table = Table::new(&["Answering", "Muster", "Node.js", "Ratio"]);
    let mut compare = |what: &str, sample: &dyn Fn(&Contender) -> Duration| {
        let ratio = sample(node).div_duration_f64(sample(muster));
        table.row(&[what, &time(sample(muster)), &time(sample(node)), &format!("{ratio:.1}x")]);
    };
    compare("Cold start to answer, p50", &|contender| percentile(&contender.cold, 50));
    compare("Warm answer, p50", &|contender| percentile(&contender.warm[WARM_UP..], 50));
    compare("Warm answer, p99", &|contender| percentile(&contender.warm[WARM_UP..], 99));
    for (what, ours, theirs) in [
        ("Peak memory, first answer", muster.memory, node.memory),
        ("Peak memory, in use (Muster also launches)", memory, peak_memory(&node.function)?),
    ] {
        let ratio = theirs as f64 / ours as f64;
        table.row(&[what, &mebibytes(ours), &mebibytes(theirs), &format!("{ratio:.1}x")]);
    }
    let ours = counts[0].to_string();
    let theirs = counts[1].to_string();
    table.row(&["Calls before a warm answer", &ours, &theirs, ""]);
    Ok(table)
}

/// Returns the time to the answer, after waiting for the follow-up work, which would slow the other side.
async fn answer(function: &Function, event: &Value) -> Result<Duration> {
    let elapsed = deliver(function, event).await?;
    function.idle().await;
    Ok(elapsed)
}

/// Returns the peak memory with launches, which need the full stand-ins: fixed replies never grant the lease.
async fn memory_with_launches(bench: &Bench, programs: &Programs) -> Result<u64> {
    let function = bench.webhook(programs)?;
    for event in bench.queue(20) {
        answer(&function, &event).await?;
    }
    peak_memory(&function)
}

/// Starts servers that give fixed replies in place of AWS. `calls` counts those replies.
fn stubs(bench: &mut Bench, delay: Duration, calls: &Arc<AtomicUsize>) -> Result<Vec<Server>> {
    let replies = [("DYNAMODB", json!({})), ("SECRETS_MANAGER", json!({ "SecretString": bench::secret() }))];
    let servers = replies.into_iter().map(|(service, reply)| {
        let reply = reply.to_string();
        let calls = calls.clone();
        let server = Server::start(Router::new().fallback(move |_: Bytes| async move {
            if !delay.is_zero() {
                tokio::time::sleep(delay).await;
            }
            calls.fetch_add(1, Relaxed);
            ([("content-type", "application/x-amz-json-1.0")], reply)
        }));
        bench.send_calls(service, &server.url())?;
        Ok(server)
    });
    servers.collect()
}

fn baseline(bench: &Bench, programs: &Programs) -> Result<Function> {
    let script = std::path::absolute(&programs.baseline)?.display().to_string();
    Function::new(lambda::Config {
        // This flag makes Node.js read SSL_CERT_FILE, as Muster does.
        arguments: vec!["--use-openssl-ca".into(), script],
        environment: bench.environment.clone(),
        ..lambda::Config::new("baseline", "node")
    })
}
