//! These tests run one busy hour of each preset. The `muster-sim` command runs whole days.

use muster_core::time::{minutes, seconds};
use muster_sim::{LongRun, Preset, Report};

fn run_an_hour(preset: Preset, seed: u64, repos: usize) -> Report {
    without_breach(an_hour(preset, seed, repos))
}

fn an_hour(preset: Preset, seed: u64, repos: usize) -> LongRun {
    LongRun {
        preset,
        seed,
        repos,
        hours: 1,
        without_bad_repos: false,
        never_full: false,
        mixed: false,
        log: false,
    }
}

fn without_breach(run: LongRun) -> Report {
    let report = run.run();
    assert!(report.breaches.is_empty() && report.figures.waits.count() > 500, "{report}");
    report
}

#[test]
fn without_faults_each_job_gets_one_runner_as_soon_as_an_ideal_dispatcher_would_give_it() {
    let report = run_an_hour(Preset::Calm, 1, 30);
    let figures = &report.figures;

    assert_eq!(figures.tasks, figures.waits.count() as u64, "{report}");
    assert!(figures.waits.within(0.5) <= figures.boots.within(0.5) + seconds(3), "{report}");
}

#[test]
fn faults_cost_few_runners_and_little_time() {
    let report = run_an_hour(Preset::Faults, 1, 30);

    assert!(report.figures.deaths > 0 && report.figures.runners_per_job() <= 1.03, "{report}");
    assert!(report.figures.waits.within(0.99) <= seconds(180), "{report}");
}

#[test]
fn the_promises_hold_through_every_kind_of_outage() {
    // A run has two kinds of outage, and the seed picks the first. The last test covers the seventh kind.
    for seed in [0, 2, 4] {
        run_an_hour(Preset::Storm, seed, 15);
    }
}

#[test]
fn the_promises_hold_with_every_option_on() {
    run_an_hour(Preset::Options, 1, 15);
}

#[test]
fn the_promises_hold_beside_repositories_with_lasting_faults() {
    let report = run_an_hour(Preset::Neighbours, 1, 200);
    let alone = LongRun { without_bad_repos: true, ..report.run }.run();
    let beside = &report.figures.healthy_waits;
    let alone = &alone.figures.waits;

    assert!(beside.count() < report.figures.waits.count(), "{report}");
    assert!(beside.count().abs_diff(alone.count()) < alone.count() / 50, "{report}");
    assert!(beside.within(0.9) <= alone.within(0.9) + seconds(15), "{report}");
}

#[test]
fn the_promises_hold_with_pools_on_both_back_ends() {
    // This seed has the outages of S3 and of the compute services, and GitHub's busier pool on MicroVMs.
    without_breach(LongRun { mixed: true, ..an_hour(Preset::Storm, 4, 15) });
}

#[test]
fn three_hundred_repositories_are_scanned_within_githubs_limits() {
    let report = run_an_hour(Preset::Github, 1, 300);
    let figures = &report.figures;

    assert!(figures.refused_reads == 0 && figures.most_paid_reads_in_an_hour <= 12_500 / 2, "{report}");
    assert!(figures.found_in_any_repo.count() > 20, "{report}");
    assert!(figures.found_in_any_repo.within(0.99) <= minutes(6), "{report}");
}

#[test]
fn a_seed_decides_everything() {
    let [once, again] = [6, 6].map(|seed| run_an_hour(Preset::Storm, seed, 15));

    assert!(once.figures == again.figures);
    assert_eq!(once.to_string(), again.to_string());
}
