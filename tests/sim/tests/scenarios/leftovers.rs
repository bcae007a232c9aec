//! What is ours and useless goes. What is somebody else's stays.

use muster_core::runner::Namer;
use muster_core::time::{minutes, seconds};
use muster_engine::bucket::credential_key;
use muster_engine::compute::group;
use muster_sim::{DEPLOYMENT, Misbehaviour, Mishap, SimTask};

use crate::scene::{ONE_BOOT, REPO, Scene, assert_says, on_both, reply};

/// Returns the names of everybody else's.
fn pile_up_offline_runners(scene: &Scene) -> Vec<String> {
    let (ours, another) = (Namer::new(DEPLOYMENT, scene.name), Namer::new("another stack", scene.name));
    for serial in 2..217 {
        let (name, now) = (ours.name(serial, scene.now()), scene.now());
        let theirs = [another.name(serial, now), format!("{name}-copy"), format!("muster-{serial}")];
        scene.on_forge(|forge| {
            forge.add_runner(REPO, &name, &["fargate"]);
            theirs.get(serial as usize % 10).map(|name| forge.add_runner(REPO, name, &["fargate"]));
        });
    }
    registered(scene).into_iter().filter(|name| !ours.owns(name)).collect()
}

fn registered(scene: &Scene) -> Vec<String> {
    scene.on_forge(|forge| forge.runners().map(|runner| runner.name.clone()).collect())
}

#[test]
fn a_pile_of_our_offline_runners_goes_and_other_peoples_stay() {
    on_both("", async |scene| {
        let theirs = pile_up_offline_runners(scene);
        assert_eq!((registered(scene).len() - theirs.len(), theirs.len()), (215, 66));

        scene.until("only theirs are left", minutes(10), |_| registered(scene) == theirs).await;
        assert_eq!(scene.next_metrics().await.failed_cleanups, 0);
        assert_eq!(registered(scene), theirs);
    });
}

#[test]
fn a_removal_that_is_forbidden_or_has_the_wrong_path_is_reported_as_a_failure() {
    for (call, status) in [("DELETE", 403), ("DELETE", 404), ("/actions/runners?", 404)] {
        on_both("", async |scene| {
            let theirs = pile_up_offline_runners(scene);
            scene.inject(call, usize::MAX, reply(status, r#"{"message":"no"}"#));

            assert!(scene.next_metrics().await.failed_cleanups > 0);
            let problems = scene.status().await.scan.problems.concat();
            assert_says(&problems, &format!("{REPO}/actions/runners"));
            assert_says(&problems, &format!("answered {status}"));
            scene.heal();
            scene.until("only theirs are left", minutes(10), |_| registered(scene) == theirs).await;
        });
    }
}

#[test]
fn tasks_that_the_table_has_lost_count_toward_the_cap_finish_their_jobs_and_go() {
    on_both("max_runners = 3", async |scene| {
        scene.jobs_take(minutes(20));
        scene.misbehave(1, Misbehaviour::NeverStarts);
        let mut jobs = scene.queue_many(3);
        scene.starts_within(ONE_BOOT, &jobs[..2]).await;
        scene.lose_records(scene.name);
        scene.pass(minutes(1)).await;
        jobs.extend(scene.queue_many(2));

        scene.until("the stuck one is stopped", minutes(7), |world| world.tasks()[0].is_stopped()).await;
        scene.finish(&jobs).await;
        assert_eq!((scene.calls("ecs:StopTask").len(), scene.tasks().len()), (1, 6));
    });
}

#[test]
fn a_credential_without_a_task_is_deleted_and_one_that_a_task_awaits_is_kept() {
    on_both("boot_timeout = '5m'", async |scene| {
        let bucket = scene.parts().bucket;
        let orphan = credential_key(scene.name, &Namer::new(DEPLOYMENT, scene.name).name(77, scene.now()));
        for key in [orphan.as_str(), "notes/read-me.txt"] {
            bucket.put(key, "text".into()).await.unwrap();
        }
        scene.misbehave(1, Misbehaviour::BootsIn(minutes(4)));
        let job = scene.queue();
        scene.pass(minutes(3)).await;
        let awaited = credential_key(scene.name, &scene.tasks()[0].runner.name);
        assert_eq!(bucket.list("credentials/").await.unwrap(), [awaited]);

        scene.starts_within(ONE_BOOT, &[job]).await;
        scene.pass(seconds(1)).await;
        assert_eq!(bucket.list("credentials/").await.unwrap(), [""; 0]);
        scene.finish(&[job]).await;
        assert_eq!(bucket.list("notes/").await.unwrap(), ["notes/read-me.txt"]);
    });
}

#[test]
fn an_event_about_another_stacks_task_changes_nothing() {
    on_both("", async |scene| {
        let job = scene.queue();
        scene.starts_within(ONE_BOOT, &[job]).await;
        scene.finish(&[job]).await;
        scene.stop_schedule();
        scene.pass(minutes(2)).await;
        let SimTask { ecs: mut task, mut runner, .. } = scene.task_of(job);
        runner.name = Namer::new("another stack", scene.name).name(1, scene.now());
        task.group = group(scene.name, &runner);

        scene.record_calls();
        scene.task_event(&task).await;
        assert_eq!(scene.calls(""), []);
    });
}

#[test]
fn a_registration_is_removed_even_while_its_credential_cannot_be() {
    on_both("", async |scene| {
        scene.inject("s3:", usize::MAX, Mishap::Fail);
        let job = scene.queue();
        scene.pass(minutes(3)).await;
        scene.cancel(job);
        scene.pass(minutes(1)).await;
        let namer = Namer::new(DEPLOYMENT, scene.name);
        assert!(scene.on_forge(|forge| forge.runners().all(|runner| !namer.owns(&runner.name))));
        scene.heal();
    });
}
