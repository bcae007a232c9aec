//! Many repositories and runs, inside GitHub's limits.

use http::StatusCode;
use jiff::SignedDuration;
use muster_core::facts::key;
use muster_core::job::{Job, JobState};
use muster_core::time::{hours, minutes, seconds};
use muster_sandbox::forge::{Call, FilteredLists, Limits, RunSpec, TOKEN};
use muster_sim::{Mishap, Outage};

use crate::scene::{GITEA, GITHUB, LABELS, ONE_BOOT, REPO, Scene, assert_says, on, on_both};

const API: &str = "https://api.github.com/";
const A_MONTH: SignedDuration = SignedDuration::from_hours(30 * 24);

/// Muster is an App with GitHub's limits on. Each repository last ran something a month ago, and has been scanned.
pub async fn organisation_of(scene: &Scene, repos: usize) {
    scene.use_app(GITHUB, "acme");
    scene.on_forge(|forge| forge.settings.limits = Some(Limits::per_hour(12_500)));
    for repo in (1..repos).map(|number| format!("acme/repo-{number}")) {
        scene.on_forge(|forge| forge.add_repo(repo.as_str()));
        scene.start(&repo, finished_run().backdated(A_MONTH));
    }
    scene.pass(minutes(6)).await;
    assert_eq!(scene.status().await.scan.repos, repos);
}

pub fn finished_run() -> RunSpec {
    RunSpec::matrix(1, LABELS).first_finished(1)
}

/// Buries what came before beyond the first page of the repository's runs.
pub fn bury(scene: &Scene) {
    (0..120).for_each(|_| drop(scene.start(REPO, finished_run())));
}

fn refused_calls(scene: &Scene) -> u64 {
    scene.on_forge(|forge| forge.usage().total().refused())
}

#[test]
fn with_few_calls_left_scans_yield_to_a_large_matrix_and_every_function_respects_retry_after() {
    on(GITHUB, "max_runners = 300", async |scene| {
        organisation_of(scene, 300).await;
        scene.forge(GITHUB, |forge, now| forge.set_remaining(500, now));
        let paid_for_runs = || scene.on_forge(|forge| forge.usage().of(Call::ListRuns).paid);
        let (paid_before, jobs) = (paid_for_runs(), scene.queue_many(256));
        scene.until("launches are under way", seconds(20), |world| world.tasks().len() >= 40).await;
        let pause = http::Response::builder().status(403).header("retry-after", "120");
        scene.inject(scene.registering(), 1, Mishap::Reply(pause.body("Slow down".into()).unwrap()));
        scene.record_calls();
        scene.pass(minutes(3)).await;

        // Calls that were already under way cannot be called back.
        let asked_at = scene.calls(scene.registering())[0];
        let mut calls = scene.calls(API);
        calls.retain(|at| (asked_at + seconds(2)..asked_at + seconds(120)).contains(at));
        assert_eq!(calls, [], "asked to wait at {asked_at}");
        scene.starts_within(minutes(3), &jobs).await;
        scene.finish(&jobs).await;
        assert_eq!((scene.tasks().len(), refused_calls(scene)), (256, 0));
        assert!(paid_for_runs() - paid_before < 10);
        assert!(scene.metrics().unwrap().allowance_left.is_some_and(|left| left <= 500));
    });
}

#[test]
fn a_job_in_a_silent_repository_starts_within_the_stated_bound_and_its_late_webhook_adds_nothing() {
    on(GITHUB, "", async |scene| {
        organisation_of(scene, 300).await;
        let bound = seconds(scene.status().await.scan.bound_seconds);
        assert!(bound <= minutes(7), "{bound:?}");
        scene.hold_webhooks(true);
        let jobs = [7, 77, 177, 277].map(|number| scene.queue_in(&format!("acme/repo-{number}"), LABELS));
        let (queued_at, late) = (scene.now(), scene.take_held(GITHUB));
        scene.hold_webhooks(false);

        let mut unannounced = 0;
        for _ in 0..20 {
            scene.pass(minutes(1)).await;
            let metrics = scene.metrics().unwrap();
            unannounced += metrics.unannounced_jobs;
            assert!(seconds(metrics.sweep_age_seconds) <= minutes(7), "{metrics:?}");
        }
        scene.deliver_all(late).await;
        scene.finish(&jobs).await;
        assert_eq!((scene.tasks().len(), unannounced, refused_calls(scene)), (4, 0, 0));
        assert!(scene.tasks().iter().all(|task| task.launched_at <= queued_at + bound));
    });
}

#[test]
fn scans_do_not_start_afresh_while_their_memory_cannot_be_read() {
    on(GITHUB, "", async |scene| {
        organisation_of(scene, 300).await;
        scene.deploy(&crate::scene::config(GITHUB, ""));
        scene.set(|conditions| _ = conditions.outages.insert(Outage::S3));
        let paid = || scene.on_forge(|forge| forge.usage().of(Call::ListRuns).paid);
        let paid_before = paid();
        scene.pass(minutes(10)).await;
        assert_eq!(paid(), paid_before);

        scene.set(|conditions| conditions.outages.clear());
        scene.lose_webhooks(true);
        scene.starts_within(minutes(7) + ONE_BOOT, &[scene.queue()]).await;
    });
}

#[test]
fn a_steady_stream_of_webhooks_is_planned_in_few_passes() {
    on(GITEA, "max_runners = 1", async |scene| {
        scene.record_calls();
        let mut jobs = Vec::new();
        for _ in 0..400 {
            jobs.push(scene.queue());
            scene.pass(seconds(1) / 20).await;
        }
        let passes = scene.calls("dynamodb:Query").len();
        assert!(passes < 100, "{passes} passes");
        jobs.into_iter().for_each(|job| scene.cancel(job));
    });
}

#[test]
fn the_rerun_of_a_month_old_run_is_found_without_a_webhook() {
    on_both("", async |scene| {
        let (run, _) = scene.push(scene.name, REPO, finished_run().backdated(A_MONTH));
        bury(scene);
        if scene.name == GITHUB {
            organisation_of(scene, 50).await;
        }
        scene.lose_webhooks(true);
        let jobs = scene.rerun(run);

        scene.starts_within(minutes(6) + ONE_BOOT, &jobs).await;
        scene.finish(&jobs).await;
        assert_eq!(scene.tasks().len(), 1);
    });
}

#[test]
fn a_job_behind_more_than_a_thousand_live_runs_is_found() {
    on(GITHUB, "", async |scene| {
        organisation_of(scene, 1).await;
        scene.lose_webhooks(true);
        let ago = |minutes| SignedDuration::from_mins(minutes);
        let job = scene.start(REPO, RunSpec::matrix(1, LABELS).backdated(ago(1101)))[0];
        for age in 1..=1100 {
            scene.start(REPO, RunSpec::matrix(1, &["somebody-elses"]).backdated(ago(age)));
        }

        scene.starts_within(minutes(14), &[job]).await;
        scene.finish(&[job]).await;
        assert_eq!((scene.tasks().len(), refused_calls(scene)), (1, 0));
    });
}

#[test]
fn a_run_that_has_been_queued_for_weeks_without_jobs_costs_next_to_nothing() {
    on(GITHUB, "", async |scene| {
        let (ghost, _) = scene.push(GITHUB, REPO, RunSpec::ghost().backdated(A_MONTH));
        bury(scene);
        organisation_of(scene, 1).await;
        scene.pass(hours(1)).await;

        assert_eq!(scene.calls(&format!("/runs/{ghost}/jobs")).len(), 1);
        assert_eq!(scene.status().await.scan.active_repos, 0);
    });
}

#[test]
fn filtered_lists_that_are_stale_or_empty_hide_no_job_and_finish_none() {
    for lists in [FilteredLists::Stale(SignedDuration::from_mins(30)), FilteredLists::Empty] {
        on(GITHUB, "max_runners = 1", async |scene| {
            scene.on_forge(|forge| forge.settings.filtered_lists = lists);
            scene.jobs_take(minutes(20));
            let known = scene.queue_many(2);
            bury(scene);
            organisation_of(scene, 1).await;
            scene.lose_webhooks(true);
            let unannounced = scene.queue();
            scene.pass(minutes(10)).await;

            let jobs = [known[0], known[1], unannounced];
            assert_eq!(
                jobs.map(|job| scene.record::<Job>(GITHUB, &key::job(job)).map(|job| job.state)),
                [JobState::Running, JobState::Queued, JobState::Queued].map(Some)
            );
            scene.finish(&jobs).await;
            assert_eq!(scene.tasks().len(), 3);
        });
    }
}

#[test]
fn a_repository_that_always_fails_is_reported_and_the_others_are_scanned() {
    for status in [StatusCode::NOT_FOUND, StatusCode::FORBIDDEN, StatusCode::INTERNAL_SERVER_ERROR] {
        on_both("", async |scene| {
            if scene.name == GITEA {
                // So that each repository is asked, and not their organisation.
                scene.on_forge(|forge| forge.add_token(TOKEN, &["write:repository"]));
            }
            scene.on_forge(|forge| {
                forge.settings.limits = Some(Limits::per_hour(12_500));
                forge.add_repo("acme/broken");
                forge.break_repo("acme/broken", Some(status));
            });
            scene.lose_webhooks(true);
            scene.pass(minutes(20)).await;
            let job = scene.queue();

            scene.starts_within(minutes(1) + ONE_BOOT, &[job]).await;
            let (metrics, problems) =
                (scene.next_metrics().await, scene.status().await.scan.problems.concat());
            assert!(metrics.incomplete_listings == 1 && metrics.sweep_age_seconds < 120, "{metrics:?}");
            assert_says(&problems, "acme/broken");
            assert_says(&problems, &format!("answered {}", status.as_u16()));
            scene.finish(&[job]).await;
        });
    }
}

#[test]
fn cold_instances_share_the_installation_token_and_the_etags_and_the_table_holds_neither() {
    on(GITHUB, "", async |scene| {
        organisation_of(scene, 10).await;
        let paid = || scene.on_forge(|forge| forge.usage().total().paid);
        let paid_before = paid();
        for _ in 0..5 {
            scene.deploy(&crate::scene::config(GITHUB, ""));
            scene.pass(minutes(1)).await;
        }
        assert_eq!(paid(), paid_before);
        scene.finish(&scene.queue_many(5)).await;
        assert_eq!(scene.calls("/access_tokens").len(), 1);

        let (bucket, table) = (scene.parts().bucket, format!("{:?}", scene.records(GITHUB)));
        let shared = async |key| String::from_utf8(bucket.get(key).await.unwrap().unwrap().into()).unwrap();
        let (token, memory) =
            (shared("cache/github/token-acme").await, shared("cache/github/scan.json").await);
        let token = serde_json::from_str::<serde_json::Value>(&token).unwrap()["token"].take();
        let etag =
            memory.split(r#""etag":""#).nth(1).unwrap().split('"').find(|part| part.len() > 8).unwrap();
        assert_says(&table, REPO);
        assert!(!table.contains(token.as_str().unwrap()) && !table.contains(etag.trim_end_matches('\\')));
    });
}

#[test]
fn the_metrics_show_a_forge_that_cannot_be_scanned_and_its_recovery() {
    on_both("", async |scene| {
        scene.pass(minutes(1)).await;
        scene.inject("GET https://", usize::MAX, Mishap::Fail);
        scene.pass(minutes(10)).await;
        let metrics = scene.next_metrics().await;
        assert!(metrics.sweep_age_seconds >= 600 && metrics.incomplete_listings > 0, "{metrics:?}");

        scene.heal();
        let metrics = scene.next_metrics().await;
        assert!(metrics.sweep_age_seconds < 60 && metrics.incomplete_listings == 0, "{metrics:?}");
    });
}
