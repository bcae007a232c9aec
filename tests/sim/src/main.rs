//! The `muster-sim` command, which makes one long run of the simulation.

use std::process::ExitCode;

use clap::Parser;
use muster_sim::{LongRun, Preset};

/// Runs the real engine through simulated days of 20,000 jobs, and exits 1 if a promise is broken
#[derive(Parser)]
struct Arguments {
    #[arg(default_value = "storm")]
    preset: Preset,
    /// The same seed gives the same output
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// 52 make a million jobs
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    days: u16,
    /// For a run of less than a day
    #[arg(long, conflicts_with = "days", value_parser = clap::value_parser!(u64).range(1..24))]
    hours: Option<u64>,
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u16).range(1..))]
    repos: u16,
    /// In `neighbours`, leave out the bad repositories; the others push what they would have
    #[arg(long)]
    without_bad_repos: bool,
    /// In `neighbours`, raise the caps so far that no pool fills
    #[arg(long)]
    never_full: bool,
    /// Run one of each forge's two pools on MicroVMs; not with `options`, whose Spot and sizes they lack
    #[arg(long)]
    mixed: bool,
    /// Write the engine's log, and each job's changes, to standard error
    #[arg(long)]
    log: bool,
}

fn main() -> ExitCode {
    let Arguments { preset, seed, days, hours, repos, without_bad_repos, never_full, mixed, log } =
        Arguments::parse();
    if mixed && preset == Preset::Options {
        eprintln!("error: MicroVMs have no Spot or sizes; use --mixed with another preset");
        return ExitCode::from(2);
    }
    let hours = hours.unwrap_or(u64::from(days) * 24);
    let report =
        LongRun { preset, seed, repos: repos.into(), hours, without_bad_repos, never_full, mixed, log }.run();
    print!("{report}");
    if report.breaches.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
