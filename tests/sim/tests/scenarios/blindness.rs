//! The scan reports a problem when it cannot read something, but not when it is merely late.

use muster_core::time::{minutes, seconds};
use muster_sim::Fault;

use crate::scenario::{GITEA, GITHUB, REPO, Scenario, assert_says, config, on, on_both, reply, with_config};

const SAML: &str = r#"{"message":"Resource protected by organization SAML enforcement."}"#;

/// Lets some scans pass, none of which may count as complete, and returns their problems.
async fn problems_of_blind_scans(scenario: &Scenario) -> String {
    let blind_since = scenario.now();
    scenario.pass(minutes(5)).await;
    let scan = scenario.status().await.scan;
    assert!(scan.swept_at <= Some(blind_since), "{scan:?}");
    scan.problems.concat()
}

#[test]
fn an_owner_that_refuses_the_token_is_a_problem_that_quotes_the_forge_and_keeps_its_repositories() {
    on(GITHUB, "", async |scenario| {
        scenario.pass(minutes(2)).await;
        scenario.inject_always("/user/repos", reply(200, "[]"));
        scenario.inject_always("/acme/", reply(403, SAML));

        assert_says(&problems_of_blind_scans(scenario).await, "SAML enforcement");
        assert_eq!(scenario.status().await.scan.repos, 1);
        scenario.heal();
        scenario.pass(seconds(70)).await;
        assert_eq!(scenario.status().await.scan.problems, [""; 0]);
    });
}

#[test]
fn organisations_that_github_leaves_out_of_a_list_are_a_problem() {
    with_config(GITHUB, &config(GITHUB, "").replace("acme/*", "*/*"), async |scenario| {
        let partial = http::Response::builder().header("x-github-sso", "partial-results; organizations=9");
        scenario.inject_always("/user/repos", Fault::Reply(partial.body("[]".into()).unwrap()));

        assert_says(&problems_of_blind_scans(scenario).await, "partial-results; organizations=9");
    });
}

#[test]
fn an_owner_that_does_not_exist_or_lacks_the_app_is_a_problem_and_the_others_are_scanned() {
    for (forge, uses_app) in [(GITHUB, false), (GITHUB, true), (GITEA, false)] {
        with_config(forge, &config(forge, "").replace("'acme/*'", "'acme/*', 'beta/*'"), async |scenario| {
            if uses_app {
                scenario.use_app(GITHUB, "acme");
            }
            scenario.lose_webhooks(true);
            let job = scenario.queue();

            let problems = problems_of_blind_scans(scenario).await;
            assert!(problems.starts_with("beta/*: ") && problems.contains("answered 404"), "{problems}");
            scenario.finish(&[job]).await;
        });
    }
}

#[test]
fn an_owner_of_whom_the_token_is_shown_nothing_is_a_problem() {
    on_both("", async |scenario| {
        scenario.pass(minutes(2)).await;
        scenario.inject_always("/orgs/acme/repos", reply(200, "[]"));
        scenario.inject_always(REPO, reply(404, "{}"));

        assert_says(&problems_of_blind_scans(scenario).await, "acme/*: the forge answers with an empty list");
    });
}

#[test]
fn a_list_in_which_nothing_matches_is_a_problem() {
    with_config(GITHUB, &config(GITHUB, "").replace("acme/*", "acme/app-*"), async |scenario| {
        assert_says(&problems_of_blind_scans(scenario).await, "no repository that the token or App can see");
    });
}

#[test]
fn a_job_counts_as_unannounced_only_if_no_webhook_has_come_minutes_later() {
    for (delay, unannounced) in [(minutes(2), 0), (minutes(6), 1)] {
        on_both("", async |scenario| {
            scenario.hold_webhooks(true);
            let job = scenario.queue();
            scenario.until("a scan has found it", minutes(2), |world| !world.tasks().is_empty()).await;
            let mut counted = 0;
            for minute in 1..=10 {
                scenario.pass(minutes(1)).await;
                counted += scenario.metrics().unwrap().unannounced_jobs;
                if minutes(minute) == delay {
                    scenario.deliver_all(scenario.take_held(scenario.name).into_iter().take(1)).await;
                }
            }

            assert_eq!(counted, unannounced);
            scenario.finish(&[job]).await;
        });
    }
}

#[test]
fn jobs_that_end_unannounced_while_their_lists_hang_get_no_more_runners() {
    for (forge, count) in [(GITHUB, 2), (GITHUB, 25), (GITEA, 2)] {
        on(forge, "max_runners = 30", async |scenario| {
            scenario.hang_lists(forge, REPO, true);
            let jobs = scenario.queue_many(count);
            scenario.pass(seconds(5)).await;
            scenario.lose_webhooks(true);
            scenario.cancel(jobs[0]);

            scenario.pass(minutes(40)).await;
            assert_eq!(scenario.tasks().len(), count);
            assert!(jobs.iter().all(|job| scenario.wait_of(*job).is_none()));
        });
    }
}
