//! A job runs only if its repository is allowed in that pool, whatever was renamed, moved or made public.

use muster_core::facts::{Record, Stored, key};
use muster_core::time::{minutes, seconds};
use muster_engine::operator::Position;
use muster_sandbox::forge::{Forge, JobState, RepoSpec};

use crate::scene::{
    GITEA, GITHUB, LABELS, ONE_BOOT, REPO, Scene, assert_says, config, on, on_both, with_config,
};

const PUBLIC_REPO: &str = "acme/website";
const NO_ATTIC: &str = "repos = ['acme/*', '!acme/attic']";

/// Each takes [`REPO`] out of a pool that has [`NO_ATTIC`].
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
        on_both(NO_ATTIC, async |scene| {
            scene.stop_schedule();
            scene.switch("linux", "paused").await;
            let job = scene.queue();
            scene.pass(seconds(10)).await;
            scene.on_forge(change);
            scene.switch("linux", "running").await;
            scene.pass(minutes(5)).await;

            assert_eq!((scene.calls(scene.registering()), scene.state_of(job)), (vec![], JobState::Queued));
            scene.set(|conditions| conditions.schedule = true);
        });
    }
}

#[test]
fn an_idle_runner_is_taken_from_a_repository_that_is_no_longer_allowed() {
    for change in CHANGES {
        on_both(&format!("{NO_ATTIC}\nidle_timeout = '30m'"), async |scene| {
            let spare = scene.spare_runner().await;
            scene.on_forge(change);

            scene.until("it is deregistered", minutes(2), |_| !scene.is_registered(&spare)).await;
            scene.until("it is stopped", minutes(1), |world| world.tasks()[0].is_stopped()).await;
        });
    }
}

#[test]
fn a_repository_that_is_renamed_within_the_list_keeps_its_runners_and_its_successor_gets_its_own() {
    on_both("max_runners = 1", async |scene| {
        let mut jobs = scene.queue_many(2);
        scene.pass(seconds(10)).await;
        scene.on_forge(|forge| {
            forge.rename_repo(REPO, "former");
            forge.add_repo(REPO);
        });
        jobs.push(scene.queue());

        scene.finish(&jobs).await;
        assert_eq!(scene.tasks().len(), 3);
    });
}

#[test]
fn a_pool_serves_only_the_repositories_of_its_own_list_and_why_names_the_exclusion() {
    on(GITHUB, "repos = ['!acme/widgets']", async |scene| {
        let job = scene.queue();
        scene.pass(minutes(3)).await;

        let verdict = scene.why(job).await;
        assert_eq!((verdict.code.as_str(), scene.tasks().len()), ("not_allowed_in_pool", 0));
        assert_says(&verdict.summary, "!acme/widgets");
    });
}

fn with_warm_runners_in_a_wide_scope(script: impl AsyncFn(&Scene)) {
    on_both("scope = 'organization'\nwarm_runners = 2", &script);
    let instance = config(GITEA, "scope = 'instance'\nwarm_runners = 2").replace("acme/*", "*/*");
    with_config(GITEA, &instance, &script);
}

#[test]
fn while_a_public_repository_could_reach_a_wide_scope_runners_register_in_their_own_and_status_says_so() {
    with_warm_runners_in_a_wide_scope(async |scene| {
        scene.on_forge(|forge| forge.settings.group_admits_public = true);
        scene.pass(minutes(3)).await;
        assert_eq!(scene.live_tasks().len(), 2);

        scene.on_forge(|forge| forge.add_repo(RepoSpec::new(PUBLIC_REPO).public()));
        scene.until("the warm runners are gone", minutes(3), |_| scene.live_tasks().is_empty()).await;
        let (public, private) = (scene.queue_in(PUBLIC_REPO, LABELS), scene.queue());
        scene.starts_within(ONE_BOOT, &[private]).await;
        scene.pass(minutes(10)).await;
        assert_eq!(scene.state_of(public), JobState::Queued);
        assert_eq!(scene.task_of(private).runner.scope.to_string(), REPO);
        let status = scene.status().await;
        assert_says(&status.notices[0].summary, "acme/website is public");
        assert_eq!(status.faults, []);

        scene.cancel(public);
        scene.on_forge(|forge| forge.set_private(PUBLIC_REPO, true));
        scene.until("they are back", minutes(2), |_| scene.live_tasks().len() == 2).await;
        assert_eq!(scene.status().await.notices, []);
    });
}

#[test]
fn no_runner_is_ever_launched_for_a_wide_scope_that_has_a_public_repository() {
    with_warm_runners_in_a_wide_scope(async |scene| {
        scene.on_forge(|forge| {
            forge.settings.group_admits_public = true;
            forge.add_repo(RepoSpec::new(PUBLIC_REPO).public());
        });
        scene.queue_in(PUBLIC_REPO, LABELS);
        let private = scene.queue();

        scene.starts_within(ONE_BOOT, &[private]).await;
        scene.pass(minutes(10)).await;
        assert_eq!(scene.jobs_of_tasks(), [Some(private)]);
    });
}

#[test]
fn a_runner_group_that_admits_no_public_repository_keeps_its_warm_runners() {
    on(GITHUB, "scope = 'organization'\nwarm_runners = 2", async |scene| {
        scene.on_forge(|forge| {
            forge.settings.group_admits_public = false;
            forge.add_repo(RepoSpec::new(PUBLIC_REPO).public());
        });
        scene.pass(minutes(5)).await;

        scene.starts_within(seconds(5), &[scene.queue()]).await;
        assert_eq!(scene.status().await.notices, []);
    });
}

#[test]
fn status_shows_the_tasks_and_the_pause_of_a_pool_that_was_renamed() {
    on(GITHUB, "", async |scene| {
        scene.jobs_take(minutes(10));
        let jobs = scene.queue_many(2);
        scene.starts_within(ONE_BOOT, &jobs).await;
        scene.switch("linux", "paused").await;
        scene.deploy(&config(GITHUB, "").replace("pools.linux", "pools.new"));
        let old_pool = async || {
            let pools = scene.status().await.pools.into_iter();
            pools.filter(|pool| pool.name == "linux").map(|pool| (pool.position, pool.tally.busy)).next()
        };
        assert_eq!(old_pool().await, Some((Position::Paused, 2)));

        scene.finish(&jobs).await;
        assert_eq!(old_pool().await, Some((Position::Paused, 0)));
        scene.switch("linux", "running").await;
        assert_eq!(old_pool().await, None);
    });
}

#[test]
fn a_registration_whose_id_has_passed_to_another_runner_is_not_deleted() {
    on_both("", async |scene| {
        let spare = scene.spare_runner().await;
        let theirs = scene.on_forge(|forge| forge.add_runner(REPO, "somebody-elses", LABELS));
        let store = scene.parts().store;
        let mut item = store.get(scene.name, &key::runner(&spare.runner.name)).await.unwrap().unwrap();
        let Record::Runner(runner) = &mut item.value else { panic!("{item:?}") };
        runner.progress.registration = Some(theirs);
        store
            .put(scene.name, Stored { version: item.version + 1, written_at: scene.now(), ..item })
            .await
            .unwrap();

        scene.finish(&[]).await;
        assert!(scene.on_forge(|forge| forge.runner(theirs).is_some()) && !scene.is_registered(&spare));
    });
}

#[test]
fn an_idle_runner_that_moves_beyond_the_apps_reach_with_its_repository_runs_no_job_there() {
    on(GITHUB, "", async |scene| {
        scene.use_app(GITHUB, "acme");
        scene.spare_runner().await;
        scene.on_forge(|forge| forge.transfer_repo(REPO, "rival"));
        scene.pass(minutes(4)).await;
        let job = scene.queue_in("rival/widgets", LABELS);

        scene.starts_within(seconds(5), &[job]).await;
        assert!(scene.task_of(job).refused_its_job);
    });
}
