//! Faults that last: each spends within a budget, is named, and is got over without anybody's help.

use std::time::Duration;

use muster_core::plan::Wait;
use muster_core::time::{hours, minutes, seconds};
use muster_sandbox::forge::{JobSpec, RunSpec};
use muster_sim::{Misbehaviour, Mishap};

use crate::scene::{GITHUB, LABELS, ONE_BOOT, REPO, assert_says, on, on_both};

fn outlasts(misbehaviour: Misbehaviour, outage: Duration, queued: usize, cause: &str) {
    on_both("max_runners = 50", async |scene| {
        scene.set(|conditions| conditions.patience = hours(9));
        scene.misbehave(usize::MAX, misbehaviour);
        let jobs = scene.queue_many(queued);
        scene.pass(minutes(3)).await;
        let brakes = scene.status().await.brakes;
        assert_eq!(Vec::from_iter(brakes.iter().map(|brake| &brake.code)), ["breaker_open"]);
        assert_says(&brakes[0].summary, cause);

        scene.pass(outage).await;
        assert_eq!(scene.metrics().unwrap().open_breakers, 1);
        let wasted = scene.tasks().len();
        let probes = 5 + outage.as_secs() as usize / 240;
        assert!(wasted <= 50 + probes, "{wasted} launches: more than the first wave and its probes");

        scene.heal();
        scene.starts_within(minutes(6) + ONE_BOOT, &jobs[..50]).await;
        assert_eq!(scene.status().await.brakes, []);
        scene.finish(&jobs).await;
        assert_eq!((scene.tasks().len() - wasted, scene.metrics().unwrap().open_breakers), (queued, 0));
    });
}

#[test]
fn runners_that_are_too_old_open_a_breaker_that_closes_after_the_fix() {
    outlasts(Misbehaviour::TooOld, minutes(30), 60, "too old");
}

#[test]
fn image_pulls_that_fail_for_eight_hours_open_a_breaker_that_closes_after_the_fix() {
    outlasts(Misbehaviour::PullFails, hours(8), 200, "CannotPullContainerError");
}

#[test]
fn a_job_that_no_runner_is_given_gets_few_launches_and_is_called_unservable() {
    on_both("", async |scene| {
        let job = scene.start(REPO, RunSpec::new([JobSpec::new("build", LABELS).withheld()]))[0];
        scene.excuse(scene.name, job);
        let parked = |_: &_| matches!(scene.wait_of(job), Some(Wait::Parked { .. }));
        scene.until("it is parked", minutes(15), parked).await;
        assert!(scene.tasks().len() <= 6, "{} launches", scene.tasks().len());
        if scene.name == GITHUB {
            let verdict = scene.why(job).await;
            assert_eq!(verdict.code, "unservable");
            assert_says(&verdict.next_step, "runner group");
        }

        scene.pass(hours(3)).await;
        assert!(
            scene.tasks().len() <= 6 * 5,
            "{} launches: it is parked for doubling periods",
            scene.tasks().len()
        );
        assert_eq!(scene.status().await.brakes, []);
        let other = scene.queue();
        scene.starts_within(ONE_BOOT, &[other]).await;
        scene.cancel(job);
        scene.finish(&[other]).await;
    });
}

#[test]
fn a_pool_that_aws_refuses_is_held_back_alone_until_it_is_fixed() {
    on_both("[pools.broken]\nlabels = ['broken']", async |scene| {
        scene.inject(
            "ecs:RunTask broken",
            usize::MAX,
            Mishap::Refuse("The subnet ID 'subnet-0' does not exist"),
        );
        scene.inject("ecs:RunTask linux", 13, Mishap::Refuse("RequestLimitExceeded"));
        let (throttled, refused) = (scene.queue(), scene.queue_in(REPO, &["broken"]));
        scene.excuse(scene.name, refused);

        scene.starts_within(seconds(25) + ONE_BOOT, &[throttled]).await;
        scene.pass(minutes(10)).await;
        let brakes = scene.status().await.brakes;
        assert_eq!(brakes.len(), 1, "{brakes:?}");
        assert_says(&brakes[0].summary, "The breaker on launches in pool broken is open");
        assert_says(&brakes[0].summary, "subnet-0");
        assert!(scene.calls("ecs:RunTask broken").len() <= 10);

        scene.heal();
        scene.starts_within(minutes(4) + ONE_BOOT, &[refused]).await;
        scene.finish(&[throttled, refused]).await;
    });
}

#[test]
fn jobs_take_turns_under_a_small_quota_and_no_breaker_opens() {
    on(GITHUB, "", async |scene| {
        scene.set(|conditions| conditions.vcpu_quota = Some(6));
        let jobs = scene.queue_many(9);
        scene.pass(minutes(2)).await;
        assert_eq!(scene.why(jobs[8]).await.code, "quota");
        assert_eq!(scene.next_metrics().await.open_breakers, 0);

        scene.starts_within(minutes(5), &jobs).await;
        scene.finish(&jobs).await;
        assert_eq!((scene.most_tasks_at_once(), scene.tasks().len()), (3, 9));
    });
}

#[test]
fn a_rate_limit_on_registering_is_waited_out() {
    on_both("", async |scene| {
        let pause = http::Response::builder().status(429).header("retry-after", "90");
        scene.inject(scene.registering(), 1, Mishap::Reply(pause.body("Slow down".into()).unwrap()));
        scene.record_calls();
        let job = scene.queue();
        scene.pass(seconds(85)).await;
        assert_eq!(scene.calls(scene.registering()).len(), 1);
        scene.starts_within(minutes(1) + ONE_BOOT, &[job]).await;
    });
}

#[test]
fn a_lasting_refusal_after_an_unanswered_run_task_is_named() {
    on(GITHUB, "", async |scene| {
        scene.inject("ecs:RunTask", 1, Mishap::Fail);
        scene.inject("ecs:RunTask", usize::MAX, Mishap::Refuse("ClientException: unable to assume the role"));
        let job = scene.queue();
        scene.pass(minutes(4)).await;
        assert_says(&scene.why(job).await.summary, "unable to assume the role");
        scene.heal();
        scene.starts_within(minutes(5) + ONE_BOOT, &[job]).await;
    });
}
