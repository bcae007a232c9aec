//! The scan's pieces of work take turns at its calls and its time, and work that is cut short resumes. No
//! webhook arrives in these scenarios.

use muster_core::model::job::{JobState, LEFT_BEHIND};
use muster_core::time::{hours, minutes, seconds};
use muster_sandbox::forge::{Conclusion, JobSpec, Limits, RunSpec, TOKEN};
use muster_sim::{Fault, Outage};

use crate::scale::{fill_first_page, finished_run, organisation_of};
use crate::scenario::{
    GITEA, GITHUB, LABELS, ONE_BOOT, REPO, Scenario, assert_says, config, on, with_config,
};

/// Runs the script with a scan every two seconds, as under `muster local`. `keys` go into the forge's
/// section.
fn scanned_often(forge: &'static str, keys: &str, script: impl AsyncFnOnce(&Scenario)) {
    let keys = format!("webhooks = false\nscan_interval = '2s'\n{keys}\nrepos =");
    with_config(forge, &config(forge, "").replace("repos =", &keys), script);
}

/// Adds repositories with more runs than a first page shows, so that scanning each takes several calls.
fn add_repos_with_history(scenario: &Scenario, prefix: &str, count: usize) -> Vec<String> {
    let names: Vec<_> = (0..count).map(|number| format!("acme/{prefix}-{number}")).collect();
    for name in &names {
        scenario.add_repo(name);
        (0..35).for_each(|_| drop(scenario.start(name, finished_run())));
    }
    names
}

fn gated_run() -> RunSpec {
    RunSpec::new([JobSpec::new("deploy", LABELS).gated()])
}

#[test]
fn every_job_is_found_and_the_scan_completes_however_few_calls_a_pass_has() {
    // A pass may make twelve calls at 900 points a minute, and one call at 100.
    for (points, repos, limit) in [(900, 3, seconds(20)), (900, 20, minutes(1)), (100, 3, minutes(3))] {
        scanned_often(GITHUB, &format!("points_per_minute = {points}"), async |scenario| {
            let limits = Limits { calls_per_hour: 12_500, points_per_minute: points };
            scenario.on_forge(|forge| forge.settings.limits = Some(limits));
            let names = add_repos_with_history(scenario, "repo", repos);
            let jobs: Vec<_> = names.iter().map(|name| scenario.queue_in(name, LABELS)).collect();

            scenario.found_within(limit, &jobs).await;
            scenario.finish(&jobs).await;
            assert!(scenario.status().await.scan.swept_at.is_some());
            assert_eq!(scenario.on_forge(|forge| forge.usage().total().refused()), 0);

            scenario.record_calls();
            scenario.pass(minutes(5)).await;
            let share = 5 * points as usize * 2 / 5;
            let calls = scenario.calls("GET https://").len();
            assert!(calls <= share + 20, "scans keep to two fifths of the points");
        });
    }
}

#[test]
fn after_an_outage_every_repository_is_read_once_before_the_rotation_goes_on() {
    for outage in [Outage::Forges, Outage::Lambda] {
        on(GITHUB, "max_runners = 1", async |scenario| {
            scenario.jobs_take(seconds(20));
            let names = add_repos_with_history(scenario, "repo", 300);
            scenario.pass(minutes(10)).await;
            scenario.begin_outage(outage);
            scenario.pass(minutes(15)).await;
            let jobs: Vec<_> = names.iter().step_by(3).map(|name| scenario.queue_in(name, LABELS)).collect();
            scenario.pass(seconds(50)).await;
            scenario.end_outages();

            // Finding all the jobs takes 500 calls, and a pass may make 360.
            scenario.found_within(seconds(170), &jobs).await;
        });
    }
}

#[test]
fn a_run_of_more_pages_than_a_pass_has_calls_is_read_to_its_end() {
    scanned_often(GITHUB, "points_per_minute = 100", async |scenario| {
        let jobs = scenario.start(REPO, RunSpec::matrix(1000, LABELS).first_finished(999));

        scenario.found_within(minutes(2), &[jobs[999]]).await;
    });
}

#[test]
fn a_repository_with_very_many_new_runs_takes_turns_with_the_others() {
    scanned_often(GITHUB, "", async |scenario| {
        let names = add_repos_with_history(scenario, "repo", 1);
        (0..600).for_each(|_| _ = scenario.queue_in(REPO, &["somebody-elses"]));
        scenario.pass(seconds(30)).await;

        scenario.found_within(seconds(20), &[scenario.queue_in(&names[0], LABELS)]).await;
    });
}

#[test]
fn runs_in_which_nothing_happens_are_listed_ever_more_rarely_and_the_scan_is_complete() {
    for run in [gated_run(), RunSpec::matrix(1, &["somebody-elses"])] {
        on(GITHUB, "", async |scenario| {
            scenario.lose_webhooks(true);
            (0..150).for_each(|_| drop(scenario.start(REPO, run.clone())));
            scenario.pass(minutes(3)).await;
            assert!(scenario.status().await.scan.swept_at.is_some());

            scenario.pass(hours(2)).await;
            scenario.record_calls();
            scenario.pass(hours(1)).await;
            let listings = scenario.calls("/jobs?").len();
            assert!((150..=300).contains(&listings), "{listings} listings of 150 runs in an hour");
            assert!(scenario.metrics().unwrap().sweep_age_seconds < 120);
        });
    }
}

#[test]
fn an_approval_deep_in_a_pile_is_noticed_by_the_next_rotation() {
    on(GITHUB, "", async |scenario| {
        scenario.on_forge(|forge| forge.settings.approval_lag = jiff::SignedDuration::from_secs(70));
        organisation_of(scenario, 50).await;
        scenario.lose_webhooks(true);
        let pile: Vec<_> = (0..150).map(|_| scenario.push(GITHUB, REPO, gated_run())).collect();
        scenario.pass(hours(2)).await;

        for (run, jobs) in [&pile[0], &pile[149]] {
            scenario.forge(GITHUB, |forge, now| forge.approve(*run, now));
            scenario.starts_within(minutes(7) + ONE_BOOT, jobs).await;
        }
    });
}

#[test]
fn a_job_that_follows_somebody_elses_long_job_is_found_within_minutes() {
    on(GITHUB, "", async |scenario| {
        scenario.lose_webhooks(true);
        let stages = [JobSpec::new("build", &["somebody-elses"]), JobSpec::new("test", LABELS).needs([0])];
        let jobs = scenario.start(REPO, RunSpec::new(stages));
        scenario.forge(GITHUB, |forge, now| forge.start_hosted(jobs[0], now));
        scenario.pass(hours(3)).await;

        scenario.forge(GITHUB, |forge, now| forge.finish_job(jobs[0], Conclusion::Success, now));
        scenario.found_within(minutes(4) + seconds(10), &[jobs[1]]).await;
    });
}

#[test]
fn repositories_that_hang_delay_no_other_and_are_reported_and_tried_ever_more_rarely() {
    for (forge, hanging) in [(GITHUB, 1), (GITHUB, 12), (GITEA, 12)] {
        scanned_often(forge, "points_per_minute = 9000", async |scenario| {
            if forge == GITEA {
                // This token makes the scan ask each repository, and not the organisation.
                scenario.on_forge(|forge| forge.add_token(TOKEN, &["write:repository"]));
            }
            let names = add_repos_with_history(scenario, "hangs", hanging);
            names.iter().for_each(|name| scenario.hang_lists(forge, name, true));
            for _ in 0..12 {
                scenario.pass(seconds(7)).await;
                scenario.found_within(seconds(8), &[scenario.queue()]).await;
            }
            scenario.pass(minutes(15)).await;
            scenario.record_calls();
            scenario.pass(minutes(20)).await;
            let lists = if forge == GITEA { "jobs?" } else { "runs?" };
            let tries = scenario.calls(&format!("{}/actions/{lists}", names[0])).len();
            assert!((3..=6).contains(&tries), "{tries} tries in 20 minutes");
            let scan = scenario.status().await.scan;
            assert_eq!(scan.incomplete_listings as usize, hanging);
            assert_says(&scan.problems[0], "no answer in 12s");

            let waiting = scenario.queue_in(&names[0], LABELS);
            scenario.hang_lists(forge, &names[0], false);
            scenario.found_within(minutes(5), &[waiting]).await;
        });
    }
}

#[test]
fn a_hanging_owner_run_filter_or_runner_list_hides_no_other_job() {
    let hanging =
        ["/orgs/beta/repos", "/actions/runs/{run}/jobs", "status=queued", "/actions/runners?per_page"];
    for call in hanging {
        let keys =
            "webhooks = false\nscan_interval = '2s'\npoints_per_minute = 9000\nrepos = ['acme/*', 'beta/*']";
        with_config(GITHUB, &config(GITHUB, "").replace("repos = ['acme/*']", keys), async |scenario| {
            scenario.add_repo("beta/tools");
            fill_first_page(scenario);
            let run = scenario.run_of(scenario.queue_in(REPO, &["somebody-elses"]));
            scenario.inject_always(&call.replace("{run}", &run.to_string()), Fault::TimeOut);
            scenario.pass(minutes(10)).await;

            for _ in 0..6 {
                scenario.pass(seconds(41)).await;
                // The limit allows for one retry of the hanging call, which can be part of this repository's
                // visit.
                scenario.found_within(seconds(18), &[scenario.queue()]).await;
            }
            assert_says(&scenario.status().await.scan.problems.concat(), "no answer");
        });
    }
}

#[test]
fn a_gitea_organisation_whose_list_hangs_is_read_repository_by_repository() {
    on(GITEA, "", async |scenario| {
        scenario.add_repo("acme/gadgets");
        scenario.lose_webhooks(true);
        scenario.inject_always("/orgs/acme/actions/jobs", Fault::TimeOut);
        scenario.pass(minutes(2)).await;

        scenario.found_within(seconds(70), &[scenario.queue()]).await;
    });
}

#[test]
fn a_recorded_job_that_stays_queued_in_a_finished_run_is_closed_with_no_runner_to_show_it() {
    for is_buried in [false, true] {
        on(GITHUB, "", async |scenario| {
            scenario.switch("linux", "paused").await;
            let job = scenario.queue();
            scenario.excuse(GITHUB, job);
            if is_buried {
                fill_first_page(scenario);
            }
            scenario.pass(minutes(2)).await;
            let run = scenario.run_of(job);
            scenario.forge(GITHUB, |forge, now| forge.fail_run_at_startup(run, now));
            scenario.pass(minutes(3)).await;
            scenario.switch("linux", "running").await;
            scenario.pass(minutes(10)).await;

            let record = scenario.job_record(job).unwrap();
            assert_eq!((record.state, record.conclusion.as_deref()), (JobState::Done, Some(LEFT_BEHIND)));
            assert_eq!(scenario.tasks().len(), 0);
        });
    }
}
