//! Muster serves many repositories and runs within GitHub's limits.

use http::StatusCode;
use jiff::SignedDuration;
use muster_core::model::job::JobState;
use muster_core::time::{hours, minutes, seconds};
use muster_sandbox::forge::{FilteredLists, Limits, RunSpec, TOKEN};
use muster_sim::{Fault, Outage};

use crate::scenario::{
    GITEA, GITHUB, LABELS, ONE_BOOT, REPO, Scenario, assert_says, config, on, on_both, retry_after,
};

const API: &str = "https://api.github.com/";
const A_MONTH: SignedDuration = SignedDuration::from_hours(30 * 24);

/// Makes Muster an App under GitHub's limits, with scanned repositories whose last runs are a month old.
pub async fn organisation_of(scenario: &Scenario, repos: usize) {
    scenario.use_app(GITHUB, "acme");
    scenario.on_forge(|forge| forge.settings.limits = Some(Limits::per_hour(12_500)));
    for repo in (1..repos).map(|number| format!("acme/repo-{number}")) {
        scenario.add_repo(&repo);
        scenario.start(&repo, finished_run().backdated(A_MONTH));
    }
    scenario.pass(minutes(6)).await;
    assert_eq!(scenario.status().await.scan.repos, repos);
}

pub fn finished_run() -> RunSpec {
    RunSpec::matrix(1, LABELS).first_finished(1)
}

/// Adds so many runs that all earlier ones fall beyond the first page of the repository's list.
pub fn fill_first_page(scenario: &Scenario) {
    (0..120).for_each(|_| drop(scenario.start(REPO, finished_run())));
}

fn refused_calls(scenario: &Scenario) -> u64 {
    scenario.on_forge(|forge| forge.usage().total().refused())
}

#[test]
fn with_few_calls_left_scans_yield_to_a_large_matrix_and_every_function_respects_retry_after() {
    on(GITHUB, "max_runners = 300", async |scenario| {
        organisation_of(scenario, 300).await;
        scenario.forge(GITHUB, |forge, now| forge.set_remaining(500, now));

        let paid_before = scenario.paid_run_lists();
        let jobs = scenario.queue_many(256);
        scenario.until("launches are under way", seconds(20), |world| world.tasks().len() >= 40).await;
        scenario.inject(scenario.registering(), 1, retry_after(403, 120));
        scenario.record_calls();
        scenario.pass(minutes(3)).await;

        // Calls that were already under way cannot be called back.
        let asked_at = scenario.calls(scenario.registering())[0];
        let mut calls = scenario.calls(API);
        calls.retain(|at| (asked_at + seconds(2)..asked_at + seconds(120)).contains(at));
        assert_eq!(calls, [], "asked to wait at {asked_at}");
        scenario.starts_within(minutes(3), &jobs).await;
        scenario.finish(&jobs).await;
        assert_eq!((scenario.tasks().len(), refused_calls(scenario)), (256, 0));
        assert!(scenario.paid_run_lists() - paid_before < 10);
        assert!(scenario.metrics().unwrap().allowance_left.is_some_and(|left| left <= 500));
    });
}

#[test]
fn a_job_in_a_silent_repository_starts_within_the_stated_bound_and_its_late_webhook_adds_nothing() {
    on(GITHUB, "", async |scenario| {
        organisation_of(scenario, 300).await;
        let bound = seconds(scenario.status().await.scan.bound_seconds);
        assert!(bound <= minutes(7), "{bound:?}");
        scenario.hold_webhooks(true);
        let jobs = [7, 77, 177, 277].map(|number| scenario.queue_in(&format!("acme/repo-{number}"), LABELS));
        let queued_at = scenario.now();
        let late = scenario.take_held(GITHUB);
        scenario.hold_webhooks(false);

        let mut unannounced = 0;
        for _ in 0..20 {
            scenario.pass(minutes(1)).await;
            let metrics = scenario.metrics().unwrap();
            unannounced += metrics.unannounced_jobs;
            assert!(seconds(metrics.sweep_age_seconds) <= minutes(7), "{metrics:?}");
        }
        scenario.deliver_all(late).await;
        scenario.finish(&jobs).await;
        assert_eq!((scenario.tasks().len(), unannounced, refused_calls(scenario)), (4, 0, 0));
        assert!(scenario.tasks().iter().all(|task| task.launched_at <= queued_at + bound));
    });
}

#[test]
fn lost_webhooks_in_quiet_repositories_are_found_while_launches_want_every_point() {
    on(GITHUB, "max_runners = 1000", async |scenario| {
        organisation_of(scenario, 200).await;
        // With more runs than its first page shows, a repository's visit in the rotation takes three calls.
        let repos: Vec<_> = (1..200).map(|number| format!("acme/repo-{number}")).collect();
        for repo in &repos {
            (0..30).for_each(|_| drop(scenario.start(repo, finished_run().backdated(A_MONTH))));
        }
        scenario.pass(minutes(6)).await;
        scenario.jobs_take(minutes(10));
        let burst: Vec<_> = (0..4).flat_map(|_| scenario.queue_many(220)).collect();
        scenario.pass(seconds(10)).await;
        scenario.lose_webhooks(true);
        let lost: Vec<_> = repos.iter().step_by(10).map(|repo| scenario.queue_in(repo, LABELS)).collect();
        scenario.lose_webhooks(false);

        scenario.found_within(minutes(5) + seconds(30), &lost).await;
        assert!(scenario.tasks().len() < burst.len(), "the burst still wants every point");
        scenario.finish(&lost).await;
        assert_eq!(refused_calls(scenario), 0);
    });
}

#[test]
fn scans_do_not_start_afresh_while_their_memory_cannot_be_read() {
    on(GITHUB, "", async |scenario| {
        organisation_of(scenario, 300).await;
        scenario.deploy(&config(GITHUB, ""));
        scenario.begin_outage(Outage::S3);
        let paid_before = scenario.paid_run_lists();
        scenario.pass(minutes(10)).await;
        assert_eq!(scenario.paid_run_lists(), paid_before);

        scenario.end_outages();
        scenario.lose_webhooks(true);
        scenario.starts_within(minutes(7) + ONE_BOOT, &[scenario.queue()]).await;
    });
}

#[test]
fn a_steady_stream_of_webhooks_is_planned_in_few_passes() {
    on(GITEA, "max_runners = 1", async |scenario| {
        scenario.record_calls();
        let mut jobs = Vec::new();
        for _ in 0..400 {
            jobs.push(scenario.queue());
            scenario.pass(seconds(1) / 20).await;
        }
        let passes = scenario.calls("dynamodb:Query").len();
        assert!(passes < 100, "{passes} passes");
        jobs.into_iter().for_each(|job| scenario.cancel(job));
    });
}

#[test]
fn the_rerun_of_a_month_old_run_is_found_without_a_webhook() {
    on_both("", async |scenario| {
        let (run, _) = scenario.push(scenario.name, REPO, finished_run().backdated(A_MONTH));
        fill_first_page(scenario);
        if scenario.name == GITHUB {
            organisation_of(scenario, 50).await;
        }
        scenario.lose_webhooks(true);
        let jobs = scenario.rerun(run);

        scenario.starts_within(minutes(6) + ONE_BOOT, &jobs).await;
        scenario.finish(&jobs).await;
        assert_eq!(scenario.tasks().len(), 1);
    });
}

#[test]
fn a_job_behind_more_than_a_thousand_live_runs_is_found() {
    on(GITHUB, "", async |scenario| {
        organisation_of(scenario, 1).await;
        scenario.lose_webhooks(true);
        let ago = |minutes| SignedDuration::from_mins(minutes);
        let job = scenario.start(REPO, RunSpec::matrix(1, LABELS).backdated(ago(1101)))[0];
        for age in 1..=1100 {
            scenario.start(REPO, RunSpec::matrix(1, &["somebody-elses"]).backdated(ago(age)));
        }

        scenario.starts_within(minutes(14), &[job]).await;
        scenario.finish(&[job]).await;
        assert_eq!((scenario.tasks().len(), refused_calls(scenario)), (1, 0));
    });
}

#[test]
fn a_run_that_has_been_queued_for_weeks_without_jobs_costs_next_to_nothing() {
    on(GITHUB, "", async |scenario| {
        let (ghost, _) = scenario.push(GITHUB, REPO, RunSpec::ghost().backdated(A_MONTH));
        fill_first_page(scenario);
        organisation_of(scenario, 1).await;
        scenario.pass(hours(1)).await;

        assert_eq!(scenario.calls(&format!("/runs/{ghost}/jobs")).len(), 1);
        assert_eq!(scenario.status().await.scan.active_repos, 0);
    });
}

#[test]
fn filtered_lists_that_are_stale_or_empty_hide_no_job_and_finish_none() {
    for lists in [FilteredLists::Stale(SignedDuration::from_mins(30)), FilteredLists::Empty] {
        on(GITHUB, "max_runners = 1", async |scenario| {
            scenario.on_forge(|forge| forge.settings.filtered_lists = lists);
            scenario.jobs_take(minutes(20));
            let known = scenario.queue_many(2);
            fill_first_page(scenario);
            organisation_of(scenario, 1).await;
            scenario.lose_webhooks(true);
            let unannounced = scenario.queue();
            scenario.pass(minutes(10)).await;

            let jobs = [known[0], known[1], unannounced];
            assert_eq!(
                jobs.map(|job| scenario.job_record(job).map(|job| job.state)),
                [JobState::Running, JobState::Queued, JobState::Queued].map(Some)
            );
            scenario.finish(&jobs).await;
            assert_eq!(scenario.tasks().len(), 3);
        });
    }
}

#[test]
fn a_repository_that_always_fails_is_reported_and_the_others_are_scanned() {
    for status in [StatusCode::NOT_FOUND, StatusCode::FORBIDDEN, StatusCode::INTERNAL_SERVER_ERROR] {
        on_both("", async |scenario| {
            if scenario.name == GITEA {
                // This token makes the scan ask each repository, and not the organisation.
                scenario.on_forge(|forge| forge.add_token(TOKEN, &["write:repository"]));
            }
            scenario.on_forge(|forge| {
                forge.settings.limits = Some(Limits::per_hour(12_500));
                forge.add_repo("acme/broken");
                forge.break_repo("acme/broken", Some(status));
            });
            scenario.lose_webhooks(true);
            scenario.pass(minutes(20)).await;
            let job = scenario.queue();

            scenario.starts_within(minutes(1) + ONE_BOOT, &[job]).await;
            let metrics = scenario.next_metrics().await;
            let problems = scenario.status().await.scan.problems.concat();
            assert!(metrics.incomplete_listings == 1 && metrics.sweep_age_seconds < 120, "{metrics:?}");
            assert_says(&problems, "acme/broken");
            assert_says(&problems, &format!("answered {}", status.as_u16()));
            scenario.finish(&[job]).await;
        });
    }
}

#[test]
fn cold_instances_share_the_installation_token_and_the_etags_and_the_table_holds_neither() {
    on(GITHUB, "", async |scenario| {
        organisation_of(scenario, 10).await;
        let paid = || scenario.on_forge(|forge| forge.usage().total().paid);
        let paid_before = paid();
        for _ in 0..5 {
            scenario.deploy(&config(GITHUB, ""));
            scenario.pass(minutes(1)).await;
        }
        assert_eq!(paid(), paid_before);
        scenario.finish(&scenario.queue_many(5)).await;
        assert_eq!(scenario.calls("/access_tokens").len(), 1);

        let bucket = scenario.ports().bucket;
        let table = format!("{:?}", scenario.records(GITHUB));
        let shared = async |key| String::from_utf8(bucket.get(key).await.unwrap().unwrap().into()).unwrap();
        let token = shared("cache/github/token-acme").await;
        let memory = shared("cache/github/scan.json").await;
        let token = serde_json::from_str::<serde_json::Value>(&token).unwrap()["token"].take();
        let etag =
            memory.split(r#""etag":""#).nth(1).unwrap().split('"').find(|part| part.len() > 8).unwrap();
        assert_says(&table, REPO);
        assert!(!table.contains(token.as_str().unwrap()) && !table.contains(etag.trim_end_matches('\\')));
    });
}

#[test]
fn the_metrics_show_a_forge_that_cannot_be_scanned_and_its_recovery() {
    on_both("", async |scenario| {
        scenario.pass(minutes(1)).await;
        scenario.inject_always("GET https://", Fault::Fail);
        scenario.pass(minutes(10)).await;
        let metrics = scenario.next_metrics().await;
        assert!(metrics.sweep_age_seconds >= 600 && metrics.incomplete_listings > 0, "{metrics:?}");

        scenario.heal();
        let metrics = scenario.next_metrics().await;
        assert!(metrics.sweep_age_seconds < 60 && metrics.incomplete_listings == 0, "{metrics:?}");
    });
}
