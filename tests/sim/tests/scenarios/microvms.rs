//! Pools of MicroVMs, which send no events and go on until they are terminated, and their images.

use muster_core::model::runner::Cause;
use muster_core::planner::Wait;
use muster_core::time::{Time, hours, minutes, seconds};
use muster_sandbox::images::Status;
use muster_sim::{Fault, Misbehaviour};
use serde_json::{Value, json};

use crate::scenario::{GITHUB, ONE_BOOT, REPO, Scenario, assert_says, config, on, on_both};

const DOCKER: &str = "docker = true\n";

fn good_images(scenario: &Scenario) -> Vec<String> {
    let good = scenario.images().into_iter().filter(|(_, image)| image.status == Status::Created);
    good.map(|(name, _)| name).collect()
}

/// Runs a job, and returns the image that its VM started from.
async fn image_of_next_job(scenario: &Scenario) -> String {
    let job = scenario.queue();
    scenario.starts_within(ONE_BOOT, &[job]).await;
    scenario.task_of(job).runner.image.clone().unwrap()
}

#[test]
fn a_job_waits_for_the_first_image_and_its_vm_ends_within_seconds_of_it() {
    on_both(DOCKER, async |scenario| {
        let job = scenario.queue();
        scenario.pass(minutes(1)).await;
        assert_eq!(scenario.wait_of(job), Some(Wait::NoImage));
        scenario.starts_within(minutes(7), &[job]).await;
        scenario.finish(&[job]).await;

        let task = scenario.task_of(job);
        assert!(Time::from(task.stopped_at.unwrap()).since(task.stopping_at.unwrap().into()) < seconds(10));
        assert_eq!((scenario.tasks().len(), scenario.cause_of(&task)), (1, Some(Cause::RanJob)));
        assert_eq!(scenario.ports().bucket.list("images/").await.unwrap(), [""; 0]);
    });
}

#[test]
fn a_vm_whose_report_is_lost_is_terminated_whether_or_not_it_ran_a_job() {
    on_both(DOCKER, async |scenario| {
        scenario.until_images_are_ready().await;
        scenario.set(|conditions| conditions.guests_killed = 1.0);
        let job = scenario.queue();
        scenario.starts_within(ONE_BOOT, &[job]).await;
        scenario.first_task_stops_within(minutes(4)).await;

        scenario.spare_runner().await;
        scenario.until("the spare has ended", minutes(13), |_| scenario.live_tasks().is_empty()).await;
        scenario.finish(&[job]).await;
    });
}

#[test]
fn without_any_event_or_webhook_the_schedule_runs_jobs_and_ends_their_vms() {
    on_both(&format!("{DOCKER}max_runners = 2"), async |scenario| {
        scenario.until_images_are_ready().await;
        scenario.lose_webhooks(true);
        scenario.set(|conditions| conditions.events_lost = 1.0);
        let jobs = scenario.queue_many(5);
        scenario.finish(&jobs).await;
        assert_eq!((scenario.tasks().len(), scenario.most_tasks_at_once()), (5, 2));
    });
}

#[test]
fn a_launch_whose_outcome_is_lost_leaves_one_vm_or_none() {
    for misbehaviour in [Misbehaviour::None, Misbehaviour::NeverStarts] {
        for fault in [Fault::DieAfter, Fault::LoseReply] {
            on_both(DOCKER, async |scenario| {
                scenario.until_images_are_ready().await;
                scenario.misbehave(1, misbehaviour);
                scenario.inject("lambda:RunMicrovm", 1, fault.clone());
                let job = scenario.queue();
                scenario.finish(&[job]).await;
                assert_eq!(scenario.tasks().len(), if misbehaviour == Misbehaviour::None { 1 } else { 2 });
            });
        }
    }
}

#[test]
fn vms_that_the_table_has_lost_finish_their_jobs_and_go_with_their_image() {
    on_both(&format!("{DOCKER}max_runners = 3"), async |scenario| {
        scenario.until_images_are_ready().await;
        let old = good_images(scenario);
        scenario.jobs_take(minutes(20));
        scenario.misbehave(1, Misbehaviour::NeverStarts);
        let jobs = scenario.queue_many(3);
        scenario.starts_within(ONE_BOOT, &jobs[..2]).await;
        scenario.lose_records(scenario.name);

        scenario.first_task_stops_within(minutes(8)).await;
        scenario.finish(&jobs).await;
        assert!(scenario.images().len() == 1 && good_images(scenario) != old);
    });
}

#[test]
fn a_job_that_forges_its_report_ends_no_vm_but_its_own() {
    on_both(DOCKER, async |scenario| {
        scenario.until_images_are_ready().await;
        scenario.jobs_take(minutes(20));
        let jobs = [scenario.queue(), scenario.queue()];
        scenario.starts_within(ONE_BOOT, &jobs).await;
        let bucket = scenario.ports().bucket;
        let [forger, victim] = [0, 1].map(|position| scenario.task_of(jobs[position]));
        let keys = bucket.list("reports/").await.unwrap();
        let key = keys.iter().find(|key| key.contains(&format!("{}~", forger.runner.name))).unwrap();
        bucket.put(key, format!(r#"{{"vm":"microvm-{}"}}"#, victim.number).into()).await.unwrap();
        scenario.pass(minutes(6)).await;

        scenario.cancel(jobs[0]);
        scenario.until("the forger's VM has ended", minutes(3), |_| scenario.live_tasks().len() == 1).await;
        scenario.finish(&jobs[1..]).await;
    });
}

#[test]
fn an_image_is_rebuilt_on_a_change_and_the_old_one_goes_after_its_last_vm() {
    on(GITHUB, DOCKER, async |scenario| {
        scenario.until_images_are_ready().await;
        scenario.jobs_take(minutes(40));
        let old = image_of_next_job(scenario).await;
        scenario.deploy(&config(GITHUB, &format!("{DOCKER}packages = 'ffmpeg'")));
        scenario.pass(seconds(70)).await;
        assert_eq!(image_of_next_job(scenario).await, old);

        scenario.pass(minutes(20)).await;
        let new = image_of_next_job(scenario).await;
        assert_eq!(good_images(scenario), [old, new.clone()]);
        scenario.finish(&[]).await;
        assert_eq!(good_images(scenario), [new]);

        scenario.deploy(&config(GITHUB, ""));
        scenario.until("no image is left", minutes(10), |_| scenario.images().is_empty()).await;
    });
}

#[test]
fn a_drain_deletes_the_image_of_a_pool_that_has_just_been_removed() {
    on(GITHUB, DOCKER, async |scenario| {
        scenario.until_images_are_ready().await;
        scenario.stop_schedule();
        scenario.pass(minutes(1)).await;
        scenario.deploy(&config(GITHUB, ""));
        scenario.ask::<Value>(json!({"command": "switch", "pool": null, "to": "draining"})).await;
        scenario.until("no image is left", seconds(30), |_| scenario.images().is_empty()).await;
    });
}

#[test]
fn a_list_of_vms_that_is_throttled_is_no_failed_cleanup_and_waits_for_the_next_search() {
    on(GITHUB, DOCKER, async |scenario| {
        scenario.until_images_are_ready().await;
        scenario.record_calls();
        scenario.inject_always("lambda:ListMicrovms", Fault::Refuse("ThrottlingException: Rate exceeded"));
        scenario.pass(minutes(18)).await;
        assert_eq!(scenario.next_metrics().await.failed_cleanups, 0);
        assert!((3..=4).contains(&scenario.calls("lambda:ListMicrovms").len()));
    });
}

#[test]
fn a_weekly_build_that_fails_keeps_the_last_good_image_and_raises_the_alarm() {
    on(GITHUB, DOCKER, async |scenario| {
        scenario.until_images_are_ready().await;
        let old = good_images(scenario);
        scenario.set(|conditions| conditions.builds_failing = 1.0);
        scenario.stop_schedule();
        scenario.pass(hours(7 * 24 - 1)).await;
        scenario.set(|conditions| conditions.schedule = true);
        scenario.pass(minutes(30)).await;
        assert_eq!(scenario.calls("lambda:CreateMicrovmImage").len(), 1);

        scenario.pass(hours(6)).await;
        assert!((5..=10).contains(&scenario.calls("lambda:CreateMicrovmImage").len()));
        assert_eq!(scenario.next_metrics().await.failed_image_builds, Some(1));
        assert_says(&scenario.status().await.notices[0].summary, "uses its last good image, which is 7d");
        assert_eq!([image_of_next_job(scenario).await], *old);

        scenario.set(|conditions| conditions.builds_failing = 0.0);
        scenario.switch("linux", "running").await;
        scenario.pass(minutes(10)).await;
        assert_ne!([image_of_next_job(scenario).await], *old);
        assert_eq!(scenario.next_metrics().await.failed_image_builds, None);
    });
}

#[test]
fn a_small_memory_quota_lets_jobs_through_in_turn_and_is_named() {
    on(GITHUB, DOCKER, async |scenario| {
        scenario.until_images_are_ready().await;
        scenario.set(|conditions| conditions.memory_quota_mib = Some(8192));
        let jobs = scenario.queue_many(6);
        scenario.pass(minutes(1)).await;
        assert_says(&scenario.why(jobs[5]).await.next_step, "L-CD1C0CC4");
        scenario.starts_within(minutes(8), &jobs).await;
        scenario.finish(&jobs).await;
    });
}

#[test]
fn trouble_on_one_back_end_does_not_hold_up_the_other() {
    let other = "[pools.vm]\nlabels = 'vm'\ndocker = true";
    for (broken, call, working) in [("vm", "lambda:", "fargate"), ("fargate", "ecs:", "vm")] {
        on(GITHUB, other, async |scenario| {
            scenario.until_images_are_ready().await;
            let first = scenario.queue_in(REPO, &[broken]);
            scenario.starts_within(ONE_BOOT, &[first]).await;
            scenario.inject_always(call, Fault::Fail);
            let held_up = scenario.queue_in(REPO, &[broken]);
            scenario.excuse(GITHUB, held_up);
            scenario.pass(minutes(2)).await;
            scenario.set(|conditions| conditions.events_lost = 1.0);

            let job = scenario.queue_in(REPO, &[working]);
            scenario.starts_within(ONE_BOOT, &[job]).await;
            let has_ended = |_: &_| scenario.cause_of(&scenario.task_of(job)) == Some(Cause::RanJob);
            scenario.until("its end is on record", minutes(5), has_ended).await;
            scenario.heal();
        });
    }
}

#[test]
fn an_idle_pool_makes_few_calls() {
    on(GITHUB, DOCKER, async |scenario| {
        scenario.until_images_are_ready().await;
        scenario.record_calls();
        scenario.pass(hours(1)).await;
        assert!(scenario.calls("s3:ListObjectsV2 reports/").len() <= 12);
        assert!(scenario.calls("dynamodb:PutItem images").len() <= 12);
        assert_eq!(scenario.calls("lambda:RunMicrovm"), []);
    });
}
