//! Muster removes its own unneeded resources, and leaves other people's alone.

use muster_aws::ecs::group;
use muster_core::model::runner::RunnerNames;
use muster_core::time::{minutes, seconds};
use muster_engine::ports::bucket::credential_key;
use muster_sim::{DEPLOYMENT, Fault, Misbehaviour};

use crate::scenario::{ONE_BOOT, REPO, Scenario, assert_says, on_both, reply};

/// Registers many offline runners, and returns the names of those that are not this deployment's.
fn pile_up_offline_runners(scenario: &Scenario) -> Vec<String> {
    let ours = RunnerNames::new(DEPLOYMENT, scenario.name);
    let another = RunnerNames::new("another stack", scenario.name);
    for serial in 2..217 {
        let name = ours.name(serial, scenario.now());
        let now = scenario.now();
        let theirs = [another.name(serial, now), format!("{name}-copy"), format!("muster-{serial}")];
        scenario.on_forge(|forge| {
            forge.add_runner(REPO, &name, &["fargate"]);
            theirs.get(serial as usize % 10).map(|name| forge.add_runner(REPO, name, &["fargate"]));
        });
    }
    registered(scenario).into_iter().filter(|name| !ours.owns(name)).collect()
}

fn registered(scenario: &Scenario) -> Vec<String> {
    scenario.on_forge(|forge| forge.runners().map(|runner| runner.name.clone()).collect())
}

#[test]
fn a_pile_of_our_offline_runners_goes_and_other_peoples_stay() {
    on_both("", async |scenario| {
        let theirs = pile_up_offline_runners(scenario);
        assert_eq!((registered(scenario).len() - theirs.len(), theirs.len()), (215, 66));

        scenario.until("only theirs are left", minutes(10), |_| registered(scenario) == theirs).await;
        assert_eq!(scenario.next_metrics().await.failed_cleanups, 0);
        assert_eq!(registered(scenario), theirs);
    });
}

#[test]
fn a_removal_that_is_forbidden_or_has_the_wrong_path_is_reported_as_a_failure() {
    for (call, status) in [("DELETE", 403), ("DELETE", 404), ("/actions/runners?", 404)] {
        on_both("", async |scenario| {
            let theirs = pile_up_offline_runners(scenario);
            scenario.inject_always(call, reply(status, r#"{"message":"no"}"#));

            assert!(scenario.next_metrics().await.failed_cleanups > 0);
            let problems = scenario.status().await.scan.problems.concat();
            assert_says(&problems, &format!("{REPO}/actions/runners"));
            assert_says(&problems, &format!("answered {status}"));
            scenario.heal();
            scenario.until("only theirs are left", minutes(10), |_| registered(scenario) == theirs).await;
        });
    }
}

#[test]
fn tasks_that_the_table_has_lost_count_toward_the_cap_finish_their_jobs_and_go() {
    on_both("max_runners = 3", async |scenario| {
        scenario.jobs_take(minutes(20));
        scenario.misbehave(1, Misbehaviour::NeverStarts);
        let mut jobs = scenario.queue_many(3);
        scenario.starts_within(ONE_BOOT, &jobs[..2]).await;
        scenario.lose_records(scenario.name);
        scenario.pass(minutes(1)).await;
        jobs.extend(scenario.queue_many(2));

        scenario.first_task_stops_within(minutes(7)).await;
        scenario.finish(&jobs).await;
        assert_eq!((scenario.calls("ecs:StopTask").len(), scenario.tasks().len()), (1, 6));
    });
}

#[test]
fn a_credential_without_a_task_is_deleted_and_one_that_a_task_awaits_is_kept() {
    on_both("boot_timeout = '5m'", async |scenario| {
        let bucket = scenario.ports().bucket;
        let name = RunnerNames::new(DEPLOYMENT, scenario.name).name(77, scenario.now());
        let orphan = credential_key(scenario.name, "linux", &name);
        for key in [orphan.as_str(), "notes/read-me.txt"] {
            bucket.put(key, "text".into()).await.unwrap();
        }
        scenario.misbehave(1, Misbehaviour::BootsIn(minutes(4)));
        let job = scenario.queue();
        scenario.pass(minutes(3)).await;
        let awaited = credential_key(scenario.name, "linux", &scenario.tasks()[0].runner.name);
        assert_eq!(bucket.list("credentials/").await.unwrap(), [awaited]);

        scenario.starts_within(ONE_BOOT, &[job]).await;
        scenario.pass(seconds(1)).await;
        assert_eq!(bucket.list("credentials/").await.unwrap(), [""; 0]);
        scenario.finish(&[job]).await;
        assert_eq!(bucket.list("notes/").await.unwrap(), ["notes/read-me.txt"]);
    });
}

#[test]
fn an_event_about_another_stacks_task_changes_nothing() {
    on_both("", async |scenario| {
        let job = scenario.queue();
        scenario.starts_within(ONE_BOOT, &[job]).await;
        scenario.finish(&[job]).await;
        scenario.stop_schedule();
        scenario.pass(minutes(2)).await;
        let mut task = scenario.describe(&scenario.task_of(job));
        let mut runner = scenario.task_of(job).runner.clone();
        runner.name = RunnerNames::new("another stack", scenario.name).name(1, scenario.now());
        task.group = group(scenario.name, &runner);

        scenario.record_calls();
        scenario.task_event(&task).await;
        assert_eq!(scenario.calls(""), []);
    });
}

#[test]
fn a_registration_is_removed_even_while_its_credential_cannot_be() {
    on_both("", async |scenario| {
        scenario.inject_always("s3:", Fault::Fail);
        let job = scenario.queue();
        scenario.pass(minutes(3)).await;
        scenario.cancel(job);
        scenario.pass(minutes(1)).await;
        let runner_names = RunnerNames::new(DEPLOYMENT, scenario.name);
        assert!(scenario.on_forge(|forge| forge.runners().all(|runner| !runner_names.owns(&runner.name))));
        scenario.heal();
    });
}

#[test]
fn the_credential_of_a_launch_that_died_and_cannot_be_resumed_is_deleted() {
    let obstacles: [(fn(&Scenario), _); 2] = [
        (|scenario| scenario.on_forge(|forge| forge.set_private(REPO, false)), minutes(3)),
        (|scenario| scenario.inject_always("ecs:RunTask", Fault::Fail), minutes(9) + seconds(30)),
    ];
    for (obstruct, limit) in obstacles {
        on_both("", async |scenario| {
            scenario.inject("ecs:RunTask", 1, Fault::DieBefore);
            let job = scenario.queue();
            scenario.pass(seconds(5)).await;
            let bucket = scenario.ports().bucket;
            let key = bucket.list("credentials/").await.unwrap().remove(0);
            obstruct(scenario);
            scenario.excuse(scenario.name, job);
            scenario.pass(limit).await;

            assert_eq!(bucket.get(&key).await.unwrap(), None);
            scenario.cancel(job);
        });
    }
}
