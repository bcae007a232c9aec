//! `muster report`, which shows jobs, waits, minutes and estimated cost.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt};
use muster_core::explain::report::{Line, Report, Usage};
use muster_core::text::{parse_span, span};
use muster_core::time::{Time, hours};
use muster_engine::operator::Request;
use muster_engine::ports::clock::Clock;

use super::Common;
use crate::terminal::{paragraph, table};

/// How long the table keeps finished jobs.
const HISTORY: Duration = hours(8 * 24);
/// Each request covers this much time, which keeps its answer within Lambda's 6 MB up to about 25,000 jobs an hour.
const PER_REQUEST: Duration = hours(1);
const REQUESTS_AT_ONCE: usize = 4;
const BAR_WIDTH: f64 = 12.0;

/// Show jobs, waits, minutes and estimated cost, by repository and by pool
#[derive(clap::Args)]
#[command(after_help = "Example:\n  muster report --since 7d")]
pub struct Args {
    /// How far back to look, up to 8d
    #[arg(long, default_value = "24h", value_parser = parse_span)]
    since: Duration,
    #[command(flatten)]
    common: Common,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    ensure!(args.since <= HISTORY, "the table keeps finished jobs for 8 days; give --since 8d or less");
    let target = args.common.target().await?;
    let now = Clock::System.now();
    let since = now - args.since;
    let starts =
        std::iter::successors(Some(since), |from| Some(*from + PER_REQUEST)).take_while(|from| *from <= now);
    let requests = starts.map(|from| {
        // The last request is open-ended, to catch records that are written while the others are read.
        let to = Some(from + PER_REQUEST).filter(|to| *to <= now).unwrap_or(Time(i64::MAX));
        let target = &target;
        async move { target.ask::<Usage>(&Request::Usage { since, from, to }).await }
    });
    let mut usage = Usage::default();
    let mut answers = futures::stream::iter(requests).buffered(REQUESTS_AT_ONCE);
    while let Some(later) = answers.try_next().await? {
        usage.extend(later);
    }
    args.common.show(&usage.report(), |report| render(report, args.since))?;
    Ok(ExitCode::SUCCESS)
}

fn render(report: &Report, since: Duration) -> String {
    if report.pools.is_empty() {
        return format!("No runner has run in the last {}.", span(since));
    }
    let section = |heading: &str, lines: &[Line]| {
        let dearest = lines.first().map_or(0.0, |line| line.cost);
        let rows = lines.iter().map(|line| row(line, line.cost / dearest));
        table(
            &[heading, "JOBS", "WAIT P50", "P95", "MINUTES", "COST", ""],
            rows.chain([row(&report.total, 0.0)]),
        )
    };
    let heading = paragraph(
        "",
        &format!("The last {}. Cost is task time at the prices under [spend.prices].", span(since)),
    );
    [heading, section("REPOSITORY", &report.repositories), section("POOL", &report.pools)].join("\n\n")
}

fn row(line: &Line, share: f64) -> Vec<String> {
    let wait = |seconds: Option<f64>| {
        seconds.map_or("-".into(), |seconds| span(Duration::from_secs_f64(seconds.round())))
    };
    let bar = "█".repeat((share * BAR_WIDTH).ceil() as usize);
    vec![
        line.name.clone(),
        line.jobs.to_string(),
        wait(line.wait_p50_seconds),
        wait(line.wait_p95_seconds),
        format!("{:.0}", line.minutes),
        format!("{:.2}", line.cost),
        bar,
    ]
}
