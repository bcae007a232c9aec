//! The scan knows a repository by its id, whatever is renamed, moved or made public.

use muster_core::model::job::JobState;
use muster_core::time::minutes;
use muster_sandbox::forge::RepoSpec;

use crate::scale::{fill_first_page, organisation_of};
use crate::scenario::{
    GITEA, GITHUB, LABELS, ONE_BOOT, REPO, Scenario, assert_says, config, on, on_both, with_config,
};

/// Runs the script on both forges, with the repository listed by a wildcard and then by its full name.
fn however_listed(script: impl AsyncFn(&Scenario, bool)) {
    for forge in [GITHUB, GITEA] {
        for (pattern, is_named) in [("acme/*", false), (REPO, true)] {
            with_config(forge, &config(forge, "").replace("acme/*", pattern), async |scenario| {
                scenario.add_repo("acme/gadgets");
                scenario.pass(minutes(2)).await;
                script(scenario, is_named).await;
            });
        }
    }
}

#[test]
fn a_repository_that_moves_to_an_unlisted_owner_gets_no_runner_and_status_tells_of_the_move() {
    however_listed(async |scenario, is_named| {
        scenario.on_forge(|forge| forge.transfer_repo(REPO, "spinoff"));
        let job = scenario.queue_in("spinoff/widgets", LABELS);
        scenario.pass(minutes(5)).await;

        assert_eq!((scenario.job_record(job), scenario.tasks().len()), (None, 0));
        let scan = scenario.status().await.scan;
        // The move counts as a problem only if the config names the repository, and so has to be corrected.
        let (told, other) =
            if is_named { (scan.problems, scan.departures) } else { (scan.departures, scan.problems) };
        assert!(told.len() == 1 && told[0].starts_with(REPO) && other.is_empty(), "{told:?} {other:?}");
        assert_says(&told[0], "has moved to spinoff/widgets");

        scenario.on_forge(|forge| forge.transfer_repo("spinoff/widgets", "acme"));
        scenario.starts_within(minutes(1) + ONE_BOOT, &[job]).await;
        let scan = scenario.status().await.scan;
        assert_eq!((scan.problems, scan.departures), (vec![], vec![]));
    });
}

#[test]
fn status_tells_of_a_repository_that_has_moved_out_of_the_apps_sight() {
    on(GITHUB, "", async |scenario| {
        organisation_of(scenario, 2).await;
        scenario.on_forge(|forge| forge.transfer_repo(REPO, "spinoff"));
        scenario.pass(minutes(2)).await;

        let scan = scenario.status().await.scan;
        assert_says(&scan.departures[0], "acme/widgets was deleted, or has moved");
        assert_eq!((scan.repos, scan.problems.len()), (1, 0));
    });
}

#[test]
fn a_recorded_job_follows_its_repository_into_public_view_and_out_of_it() {
    however_listed(async |scenario, _| {
        scenario.switch("linux", "paused").await;
        let job = scenario.queue();
        scenario.pass(minutes(1)).await;
        for public in [true, false] {
            scenario.on_forge(|forge| forge.set_private(REPO, !public));
            scenario
                .until("the record follows", minutes(2), |_| {
                    scenario.job_record(job).unwrap().public == public
                })
                .await;
        }

        scenario.switch("linux", "running").await;
        scenario.starts_within(minutes(1) + ONE_BOOT, &[job]).await;
    });
}

#[test]
fn jobs_that_were_refused_for_hours_are_found_at_once_when_the_repository_or_the_config_changes() {
    let changes: [fn(&Scenario); 2] = [
        |scenario| scenario.on_forge(|forge| forge.set_private(REPO, true)),
        |scenario| scenario.deploy(&config(GITHUB, "max_runners = 60\nallow_public = true")),
    ];
    for change in changes {
        on(GITHUB, "max_runners = 60", async |scenario| {
            scenario.on_forge(|forge| forge.set_private(REPO, false));
            let jobs: Vec<_> = (0..60).map(|_| scenario.queue()).collect();
            scenario.pass(minutes(120)).await;
            assert_eq!(scenario.tasks().len(), 0);

            change(scenario);
            scenario.starts_within(minutes(2) + ONE_BOOT, &jobs).await;
        });
    }
}

#[test]
fn a_repository_that_takes_a_name_between_two_discoveries_inherits_nothing_and_both_are_served() {
    for forge in [GITHUB, GITEA] {
        on(forge, "", async |scenario| {
            // There are so many repositories that they are not listed anew on every pass.
            (0..120).for_each(|number| scenario.add_repo(&format!("acme/repo-{number}")));
            fill_first_page(scenario);
            scenario.switch("linux", "paused").await;
            let old = scenario.queue();
            scenario.pass(minutes(5)).await;

            scenario.lose_webhooks(true);
            let former = scenario.on_forge(|forge| forge.repo_id(REPO));
            let successor = scenario.on_forge(|forge| {
                forge.rename_repo(REPO, "former");
                forge.add_repo(REPO)
            });
            let new = scenario.queue();
            let states = || [old, new].map(|job| scenario.job_record(job).map(|job| job.state));
            let is_settled = |_: &_| {
                assert_eq!(states()[0], Some(JobState::Queued), "the job has not vanished");
                states()[1].is_some() && scenario.job_record(old).unwrap().repo.as_str() == "acme/former"
            };
            scenario.until("both are known for what they are", minutes(2) + ONE_BOOT / 7, is_settled).await;
            assert_eq!(
                [old, new].map(|job| scenario.job_record(job).unwrap().repo_id),
                [former, successor].map(Some)
            );

            scenario.switch("linux", "running").await;
            scenario.finish(&[old, new]).await;
        });
    }
}

#[test]
fn a_name_that_passes_from_a_private_repository_to_a_public_one_gets_no_job_recorded() {
    on_both("", async |scenario| {
        scenario.finish(&[scenario.queue()]).await;
        scenario.lose_webhooks(true);
        scenario.inject_always("/orgs/acme/repos", muster_sim::Fault::Fail);
        scenario.on_forge(|forge| {
            forge.rename_repo(REPO, "former");
            forge.add_repo(RepoSpec::new(REPO).public());
        });
        let job = scenario.queue();
        scenario.pass(minutes(5)).await;

        assert_eq!(scenario.job_record(job), None);
    });
}
