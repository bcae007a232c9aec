//! What the scan keeps between passes survives an upgrade and a step of the clock, and stays bounded.

use jiff::SignedDuration;
use muster_core::time::{minutes, seconds};
use muster_sandbox::forge::RunSpec;
use muster_sim::Fault;
use serde_json::{Value, json};

use crate::scale::organisation_of;
use crate::scenario::{GITHUB, LABELS, REPO, Scenario, assert_says, config, on};

const MEMORY: &str = "cache/github/scan.json";

async fn stored_memory(scenario: &Scenario) -> Value {
    serde_json::from_slice(&scenario.ports().bucket.get(MEMORY).await.unwrap().unwrap()).unwrap()
}

#[test]
fn a_step_of_the_clock_in_either_direction_stalls_no_scan() {
    for hours in [-7, 7] {
        // The clock steps between two scans, or during a scan whose function dies while holding its claim.
        for interrupts in [false, true] {
            on(GITHUB, "", async |scenario| {
                (1..120).for_each(|number| scenario.add_repo(&format!("acme/repo-{number}")));
                scenario.lose_webhooks(true);
                scenario.pass(minutes(10) - seconds(10)).await;
                if interrupts {
                    scenario.inject("/actions/runs?", 1, Fault::DieBefore);
                    scenario.pass(seconds(20)).await;
                }
                scenario.step_clock(SignedDuration::from_hours(hours));
                scenario.add_repo("acme/new");
                let jobs =
                    ["acme/repo-1", "acme/repo-119", "acme/new"].map(|repo| scenario.queue_in(repo, LABELS));

                scenario.found_within(minutes(6), &jobs).await;
                scenario.pass(minutes(5)).await;
                let scan = scenario.status().await.scan;
                assert!(scan.swept_at <= scan.last_scan_at && scan.bound_seconds <= 7 * 60, "{scan:?}");
                assert!(scenario.metrics().unwrap().sweep_age_seconds <= 6 * 60);
            });
        }
    }
}

#[test]
fn the_memory_of_format_1_opens_and_its_etags_are_used() {
    on(GITHUB, "", async |scenario| {
        organisation_of(scenario, 5).await;
        scenario.pass(seconds(30)).await;
        let current = stored_memory(scenario).await;
        let now = scenario.now();
        let run = json!({ "stage": ["queued", 1], "updated_at": now, "open": [7], "due_at": now });
        let repo = json!({
            "active_until": 0, "glanced_at": now, "tried_at": now, "fully_tried_at": now, "swept_at": now,
            "failing": false, "newest_run": 3, "runs": { "3": run },
        });
        let old = json!({
            "generation": current["generation"], "repos": { REPO: repo }, "discovered_at": now,
            "discovery_fails": false, "denied": { "/admin": now }, "wide_scopes_swept_at": now, "pace": 5.0,
            "pages": current["pages"],
        });
        scenario.ports().bucket.put(MEMORY, old.to_string().into()).await.unwrap();
        scenario.deploy(&config(GITHUB, ""));
        let paid_before = scenario.paid_run_lists();
        scenario.pass(minutes(1)).await;

        let scan = scenario.status().await.scan;
        assert!(scan.repos == 5 && scan.swept_at > Some(now) && scan.problems.is_empty(), "{scan:?}");
        assert_eq!(scenario.paid_run_lists(), paid_before);
    });
}

#[test]
fn more_live_runs_than_are_remembered_is_a_problem_and_new_jobs_are_still_found() {
    on(GITHUB, "", async |scenario| {
        scenario.lose_webhooks(true);
        for age in 1..=5200 {
            scenario.start(REPO, RunSpec::ghost().backdated(SignedDuration::from_mins(age)));
        }
        scenario.pass(minutes(2) - seconds(5)).await;

        let memory = stored_memory(scenario).await;
        let repo = memory["inventory"]["repos"].as_object().unwrap().values().next().unwrap();
        assert_eq!(repo["runs"]["by_id"].as_object().unwrap().len(), 5000);
        assert_says(&scenario.status().await.scan.problems.concat(), "only the newest 5000 of its live runs");
        scenario.found_within(minutes(1), &[scenario.queue()]).await;
        scenario.forge(GITHUB, |forge, now| forge.remove_repo(REPO, now));
    });
}
