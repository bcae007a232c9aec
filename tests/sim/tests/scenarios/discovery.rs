//! These scenarios check which repositories are scanned, and through which lists. No webhook arrives in them.

use muster_core::time::{minutes, seconds};
use muster_sandbox::forge::TOKEN;

use crate::scenario::{GITEA, GITHUB, LABELS, ONE_BOOT, REPO, Scenario, config, on_both, with_config};

async fn is_served(scenario: &Scenario, repo: &str) {
    scenario.lose_webhooks(true);
    let job = scenario.queue_in(repo, LABELS);
    scenario.starts_within(minutes(1) + ONE_BOOT, &[job]).await;
    scenario.finish(&[job]).await;
}

async fn is_left_alone(scenario: &Scenario, repo: &str) {
    scenario.pass(minutes(2)).await;
    scenario.record_calls();
    let metrics = scenario.next_metrics().await;
    assert_eq!((scenario.calls(&format!("/repos/{repo}/")), metrics.incomplete_listings), (vec![], 0));
}

fn for_every_owner(forge: &str) -> String {
    config(forge, "").replace("acme/*", "*/*")
}

#[test]
fn a_repository_is_followed_as_it_is_added_renamed_and_archived() {
    on_both("", async |scenario| {
        scenario.pass(minutes(2)).await;
        scenario.add_repo("acme/new");
        is_served(scenario, "acme/new").await;

        scenario.on_forge(|forge| forge.rename_repo("acme/new", "renamed"));
        is_served(scenario, "acme/renamed").await;
        is_left_alone(scenario, "acme/new").await;
        assert_eq!(scenario.status().await.scan.repos, 2);

        scenario.on_forge(|forge| forge.archive_repo("acme/renamed"));
        is_left_alone(scenario, "acme/renamed").await;
        assert_eq!((scenario.status().await.scan.repos, scenario.tasks().len()), (1, 2));
    });
}

#[test]
fn jobs_under_way_when_their_repository_is_renamed_finish() {
    on_both("max_runners = 2", async |scenario| {
        let jobs = scenario.queue_many(5);
        scenario.starts_within(ONE_BOOT, &jobs[..2]).await;
        scenario.lose_webhooks(true);
        scenario.on_forge(|forge| forge.rename_repo(REPO, "renamed"));

        scenario.finish(&jobs).await;
        assert!(scenario.tasks().len() <= 6, "lost events cost at most a spare");
    });
}

#[test]
fn a_repository_that_is_removed_with_jobs_under_way_leaves_nothing_behind() {
    on_both("max_runners = 2", async |scenario| {
        scenario.jobs_take(minutes(5));
        let jobs = scenario.queue_many(5);
        scenario.starts_within(ONE_BOOT, &jobs[..2]).await;
        scenario.forge(scenario.name, |forge, now| forge.remove_repo(REPO, now));

        scenario.finish(&[]).await;
        is_left_alone(scenario, REPO).await;
        assert_eq!((scenario.status().await.scan.repos, scenario.tasks().len()), (0, 2));
    });
}

#[test]
fn a_new_installation_of_the_app_is_served_and_one_that_goes_is_forgotten() {
    with_config(GITHUB, &for_every_owner(GITHUB), async |scenario| {
        scenario.use_app(GITHUB, "acme");
        scenario.add_repo("beta/tools");
        is_left_alone(scenario, "beta/tools").await;

        scenario.on_forge(|forge| forge.install_app("beta"));
        is_served(scenario, "beta/tools").await;
        scenario.on_forge(|forge| forge.uninstall_app("beta"));
        is_left_alone(scenario, "beta/tools").await;
    });
}

#[test]
fn gitea_is_scanned_through_the_widest_list_that_the_token_may_read() {
    let lists = ["/admin/actions/jobs?", "/orgs/beta/actions/jobs?", "/repos/beta/one/actions/jobs?"];
    let scopes = ["read:admin", "read:organization", "write:repository"];
    for widest in 0..3 {
        with_config(GITEA, &for_every_owner(GITEA), async |scenario| {
            scenario.on_forge(|forge| {
                forge.add_token(TOKEN, &scopes[widest..]);
                ["beta/one", "beta/two"].map(|repo| forge.add_repo(repo))
            });
            is_served(scenario, "beta/one").await;

            scenario.record_calls();
            let metrics = scenario.next_metrics().await;
            assert_eq!(
                lists.map(|list| !scenario.calls(list).is_empty()),
                [0, 1, 2].map(|list| list == widest)
            );
            assert_eq!(metrics.incomplete_listings, 0);
        });
    }
}

#[test]
fn without_webhooks_a_job_is_found_within_seconds_and_raises_no_alarm() {
    for forge in [GITHUB, GITEA] {
        let config = config(forge, "").replace("repos =", "webhooks = false\nrepos =");
        with_config(forge, &config, async |scenario| {
            let mut jobs = Vec::new();
            for _ in 0..12 {
                scenario.pass(seconds(77)).await;
                jobs.push(scenario.queue());
                scenario
                    .until("it is launched for", seconds(20), |world| world.tasks().len() >= jobs.len())
                    .await;
                assert_eq!(scenario.metrics().unwrap().unannounced_jobs, 0);
            }

            scenario.finish(&jobs).await;
            assert_eq!(scenario.tasks().len(), 12);
        });
    }
}
