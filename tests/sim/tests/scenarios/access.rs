//! A job runs only if its repository is allowed in that pool, whatever was renamed, moved or made public.

use std::sync::Arc;

use muster_core::model::records::{Record, Stored, key};
use muster_core::model::runner::RunnerEvent;
use muster_core::time::{minutes, seconds};
use muster_engine::operator::Position;
use muster_sandbox::forge::{Forge, JobState, RepoSpec};
use muster_sim::Fault;

use crate::scenario::{
    GITEA, GITHUB, LABELS, ONE_BOOT, REPO, Scenario, assert_says, config, on, on_both, with_config,
};

const PUBLIC_REPO: &str = "acme/website";
const NO_ATTIC: &str = "repos = ['acme/*', '!acme/attic']";

/// Each of these changes takes [`REPO`] out of a pool that has [`NO_ATTIC`].
const CHANGES: [fn(&mut Forge); 3] = [
    |forge| forge.set_private(REPO, false),
    |forge| forge.transfer_repo(REPO, "rival"),
    |forge| {
        forge.rename_repo(REPO, "attic");
        forge.add_repo(REPO);
    },
];

#[test]
fn a_recorded_job_gets_no_runner_once_its_repository_is_made_public_moved_or_renamed_out_of_the_list() {
    for change in CHANGES {
        on_both(NO_ATTIC, async |scenario| {
            scenario.stop_schedule();
            scenario.switch("linux", "paused").await;
            let job = scenario.queue();
            scenario.pass(seconds(10)).await;
            scenario.on_forge(change);
            scenario.switch("linux", "running").await;
            scenario.pass(minutes(5)).await;

            assert_eq!(scenario.calls(scenario.registering()), []);
            assert_eq!(scenario.state_of(job), JobState::Queued);
            scenario.set(|conditions| conditions.schedule = true);
        });
    }
}

#[test]
fn an_idle_runner_is_taken_from_a_repository_that_is_no_longer_allowed() {
    for change in CHANGES {
        on_both(&format!("{NO_ATTIC}\nidle_timeout = '30m'"), async |scenario| {
            let spare = scenario.spare_runner().await;
            scenario.on_forge(change);

            scenario.until("it is deregistered", minutes(2), |_| !scenario.is_registered(&spare)).await;
            scenario.first_task_stops_within(minutes(1)).await;
        });
    }
}

#[test]
fn a_repository_that_is_renamed_within_the_list_keeps_its_runners_and_its_successor_gets_its_own() {
    on_both("max_runners = 1", async |scenario| {
        let mut jobs = scenario.queue_many(2);
        scenario.pass(seconds(10)).await;
        scenario.on_forge(|forge| {
            forge.rename_repo(REPO, "former");
            forge.add_repo(REPO);
        });
        jobs.push(scenario.queue());

        scenario.finish(&jobs).await;
        assert_eq!(scenario.tasks().len(), 3);
    });
}

#[test]
fn a_public_repository_that_takes_the_name_during_a_launch_gets_no_runner() {
    on_both("", async |scenario| {
        let forge = scenario.name;
        let pass_name_on = Fault::Before(Arc::new(move |world| {
            world.forge(forge, |forge, _| {
                forge.rename_repo(REPO, "former");
                forge.add_repo(RepoSpec::new(REPO).public());
            });
        }));
        let naming_call = if forge == GITHUB { scenario.registering() } else { "/registration-token" };
        let foreign_runners = scenario.on_forge(|forge| forge.runners().count());
        scenario.inject(naming_call, 1, pass_name_on);
        let jobs = scenario.queue_many(3);
        scenario.pass(seconds(30)).await;

        let registrations = scenario.on_forge(|forge| forge.runners().count());
        assert_eq!(registrations, foreign_runners + scenario.tasks().len());
        scenario.finish(&jobs).await;
        let scopes: Vec<_> = scenario.tasks().iter().map(|task| task.runner.scope.to_string()).collect();
        assert_eq!(scopes, ["acme/former"; 3]);
    });
}

#[test]
fn a_pool_serves_only_the_repositories_of_its_own_list_and_why_names_the_exclusion() {
    on(GITHUB, "repos = ['!acme/widgets']", async |scenario| {
        let job = scenario.queue();
        scenario.pass(minutes(3)).await;

        let verdict = scenario.why(job).await;
        assert_eq!((verdict.code.as_str(), scenario.tasks().len()), ("not_allowed_in_pool", 0));
        assert_says(&verdict.summary, "!acme/widgets");
    });
}

fn with_warm_runners_in_a_wide_scope(script: impl AsyncFn(&Scenario)) {
    on_both("scope = 'organization'\nwarm_runners = 2", &script);
    let instance = config(GITEA, "scope = 'instance'\nwarm_runners = 2").replace("acme/*", "*/*");
    with_config(GITEA, &instance, &script);
}

#[test]
fn while_a_public_repository_could_reach_a_wide_scope_runners_register_in_their_own_and_status_says_so() {
    with_warm_runners_in_a_wide_scope(async |scenario| {
        scenario.on_forge(|forge| forge.settings.group_admits_public = true);
        scenario.pass(minutes(3)).await;
        assert_eq!(scenario.live_tasks().len(), 2);

        scenario.on_forge(|forge| forge.add_repo(RepoSpec::new(PUBLIC_REPO).public()));
        scenario.until("the warm runners are gone", minutes(3), |_| scenario.live_tasks().is_empty()).await;
        let public = scenario.queue_in(PUBLIC_REPO, LABELS);
        let private = scenario.queue();
        scenario.starts_within(ONE_BOOT, &[private]).await;
        scenario.pass(minutes(10)).await;
        assert_eq!(scenario.state_of(public), JobState::Queued);
        assert_eq!(scenario.task_of(private).runner.scope.to_string(), REPO);
        let status = scenario.status().await;
        assert_says(&status.notices[0].summary, "acme/website is public");
        assert_eq!(status.faults, []);

        scenario.cancel(public);
        scenario.on_forge(|forge| forge.set_private(PUBLIC_REPO, true));
        scenario.until("they are back", minutes(2), |_| scenario.live_tasks().len() == 2).await;
        assert_eq!(scenario.status().await.notices, []);
    });
}

#[test]
fn no_runner_is_ever_launched_for_a_wide_scope_that_has_a_public_repository() {
    with_warm_runners_in_a_wide_scope(async |scenario| {
        scenario.on_forge(|forge| {
            forge.settings.group_admits_public = true;
            forge.add_repo(RepoSpec::new(PUBLIC_REPO).public());
        });
        scenario.queue_in(PUBLIC_REPO, LABELS);
        let private = scenario.queue();

        scenario.starts_within(ONE_BOOT, &[private]).await;
        scenario.pass(minutes(10)).await;
        assert_eq!(scenario.jobs_of_tasks(), [Some(private)]);
    });
}

#[test]
fn a_runner_group_that_admits_no_public_repository_keeps_its_warm_runners() {
    on(GITHUB, "scope = 'organization'\nwarm_runners = 2", async |scenario| {
        scenario.on_forge(|forge| {
            forge.settings.group_admits_public = false;
            forge.add_repo(RepoSpec::new(PUBLIC_REPO).public());
        });
        scenario.pass(minutes(5)).await;

        scenario.starts_within(seconds(5), &[scenario.queue()]).await;
        assert_eq!(scenario.status().await.notices, []);
    });
}

#[test]
fn status_shows_the_tasks_and_the_pause_of_a_pool_that_was_renamed() {
    on(GITHUB, "", async |scenario| {
        scenario.jobs_take(minutes(10));
        let jobs = scenario.queue_many(2);
        scenario.starts_within(ONE_BOOT, &jobs).await;
        scenario.switch("linux", "paused").await;
        scenario.deploy(&config(GITHUB, "").replace("pools.linux", "pools.new"));
        let old_pool = async || {
            let pools = scenario.status().await.pools.into_iter();
            pools.filter(|pool| pool.name == "linux").map(|pool| (pool.position, pool.tally.busy)).next()
        };
        assert_eq!(old_pool().await, Some((Position::Paused, 2)));

        scenario.finish(&jobs).await;
        assert_eq!(old_pool().await, Some((Position::Paused, 0)));
        scenario.switch("linux", "running").await;
        assert_eq!(old_pool().await, None);
    });
}

#[test]
fn a_registration_whose_id_has_passed_to_another_runner_is_not_deleted() {
    on_both("", async |scenario| {
        let spare = scenario.spare_runner().await;
        let theirs = scenario.on_forge(|forge| forge.add_runner(REPO, "somebody-elses", LABELS));
        let store = scenario.ports().store;
        let mut item = store.get(scenario.name, &key::runner(&spare.runner.name)).await.unwrap().unwrap();
        let Record::Runner(runner) = &mut item.value else { panic!("{item:?}") };
        runner.apply(RunnerEvent::Registered(theirs));
        let item = Stored { version: item.version + 1, written_at: scenario.now(), ..item };
        store.put(scenario.name, item).await.unwrap();

        scenario.finish(&[]).await;
        assert!(scenario.on_forge(|forge| forge.runner(theirs).is_some()) && !scenario.is_registered(&spare));
    });
}

#[test]
fn an_idle_runner_that_moves_beyond_the_apps_reach_with_its_repository_runs_no_job_there() {
    on(GITHUB, "", async |scenario| {
        scenario.use_app(GITHUB, "acme");
        scenario.spare_runner().await;
        scenario.on_forge(|forge| forge.transfer_repo(REPO, "rival"));
        scenario.pass(minutes(4)).await;
        let job = scenario.queue_in("rival/widgets", LABELS);

        scenario.starts_within(seconds(5), &[job]).await;
        assert!(scenario.task_of(job).refused_its_job);
    });
}
