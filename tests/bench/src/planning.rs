//! The time that the planner alone takes on many records.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use muster_core::config::Config;
use muster_core::model::job::JobState;
use muster_core::model::ledger::Ledger;
use muster_core::model::records::Records;
use muster_core::model::runner::RunnerNames;
use muster_core::planner::{Input, plan};
use muster_core::time::{Time, seconds};

use crate::bench::{FORGE, NAME, config_text};
use crate::items::{job_and_runner, repo, stored};
use crate::table::{Table, percentile, time};

const QUEUED: usize = 10_000;
const RUNNERS: usize = 2000;
const ROUNDS: usize = 51;

pub fn measure() -> Result<Table> {
    let mut table = Table::new(&["Planning 10,000 queued jobs and 2,000 runners", "p50"]);
    for (what, repos) in [("In 1 repository", 1), ("In 300", 300), ("In 3,000", 3000)] {
        table.row(&[what, &time(time_a_plan(repos)?)]);
    }
    Ok(table)
}

/// Times a plan in which half of the runners are busy, half are starting, and the pool has room for more.
fn time_a_plan(repos: usize) -> Result<Duration> {
    let config = Config::parse("muster.toml", &config_text("https://github.com", 2 * RUNNERS))?;
    let mut records = Records::default();
    let now = Time(1_800_000_000_000);
    let busy = RUNNERS / 2;
    for number in 0..busy + QUEUED {
        let state = if number < busy { JobState::Running } else { JobState::Queued };
        // Webhooks do not arrive in order of id.
        let at = now - seconds(20) + Duration::from_millis((number * 7919 % QUEUED) as u64);
        let (job, runner) = job_and_runner(&config, number as u64 + 1, repo(number % repos), state, at);
        records.absorb(stored(job, at));
        if number < RUNNERS {
            records.absorb(stored(runner, at));
        }
    }
    let input = Input {
        config: &config,
        forge: &config.forges[FORGE],
        runner_names: &RunnerNames::new(NAME, FORGE),
        records: &records,
        ledger: &Ledger { serial: RUNNERS as u64, ..Ledger::default() },
        spent_elsewhere: 0.0,
        now,
    };
    let first = plan(input);
    ensure!(first.waits.len() == QUEUED && !first.launches.is_empty(), "the planner did not do the work");
    let rounds = [(); ROUNDS].map(|()| {
        let started = Instant::now();
        black_box(plan(black_box(input)));
        started.elapsed()
    });
    Ok(percentile(&rounds, 50))
}
