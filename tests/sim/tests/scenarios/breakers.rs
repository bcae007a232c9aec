//! Faults that last: each spends within a budget, is named, and is got over without anybody's help.

use std::time::Duration;

use muster_core::plan::Wait;
use muster_core::time::{hours, minutes, seconds};
use muster_sandbox::forge::RunSpec;
use muster_sim::{Misbehaviour, Mishap};

use crate::scene::{GITHUB, LABELS, ONE_BOOT, OTHER_REPO, REPO, assert_says, on, on_both};

fn outlasts(misbehaviour: Misbehaviour, outage: Duration, queued: usize, cause: &str) {
    on_both("max_runners = 50", async |scene| {
        scene.set(|conditions| conditions.patience = hours(9));
        scene.misbehave(usize::MAX, misbehaviour);
        let jobs = scene.queue_many(queued);
        scene.pass(minutes(3)).await;
        let faults = scene.status().await.faults;
        assert_eq!(Vec::from_iter(faults.iter().map(|fault| &fault.code)), ["breaker_open"]);
        assert_says(&faults[0].summary, cause);

        scene.pass(outage).await;
        assert_eq!(scene.metrics().unwrap().open_breakers, 1);
        let wasted = scene.tasks().len();
        let probes = 5 + outage.as_secs() as usize / 240;
        assert!(wasted <= 50 + probes, "{wasted} launches: more than the first wave and its probes");

        scene.heal();
        scene.starts_within(minutes(6) + ONE_BOOT, &jobs[..50]).await;
        assert_eq!(scene.status().await.faults, []);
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
        let faults = scene.status().await.faults;
        assert_eq!(faults.len(), 1, "{faults:?}");
        assert_says(&faults[0].summary, "The breaker on launches in pool broken is open");
        assert_says(&faults[0].summary, "subnet-0");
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

#[test]
fn a_repository_whose_runners_cannot_connect_holds_no_other_back() {
    on_both("", async |scene| {
        scene.on_forge(|forge| forge.add_repo(OTHER_REPO));
        scene.misbehave_in(REPO, Some(Misbehaviour::NeverOnline));
        let stuck = scene.queue_many(30);
        scene.pass(minutes(10)).await;
        assert_says(&scene.status().await.faults[0].summary, "boots in pool linux for acme/widgets");

        for _ in 0..5 {
            let healthy = scene.start(OTHER_REPO, RunSpec::matrix(4, LABELS));
            scene.starts_within(ONE_BOOT, &healthy).await;
            scene.pass(minutes(7)).await;
        }
        scene.misbehave_in(REPO, None);
        scene.finish(&stuck).await;
    });
}

#[test]
fn a_trial_that_comes_online_closes_the_breaker_even_if_its_job_was_cancelled() {
    on_both("", async |scene| {
        scene.misbehave(10, Misbehaviour::TooOld);
        let job = scene.queue();
        let is_held_back =
            |_: &_| matches!(scene.wait_of(job), Some(Wait::Breaker(_))) && scene.live_tasks().is_empty();
        scene.until("the breaker opens", minutes(10), is_held_back).await;
        scene.heal();
        scene.until("the trial is launched", minutes(5), |_| scene.live_tasks().len() == 1).await;
        scene.cancel(job);
        assert_eq!(scene.status().await.faults[0].code, "breaker_open");

        scene.pass(ONE_BOOT + seconds(30)).await;
        assert_eq!(scene.status().await.faults, []);
        let jobs = scene.queue_many(5);
        scene.starts_within(ONE_BOOT, &jobs).await;
    });
}

#[test]
fn runners_that_claim_a_job_which_stays_queued_are_replaced_within_a_budget() {
    on_both("", async |scene| {
        scene.set(|conditions| {
            (conditions.boot_time, conditions.stop_time) = (seconds(4)..seconds(5), seconds(1)..seconds(2))
        });
        scene.misbehave_in(REPO, Some(Misbehaviour::ClaimsAJob));
        let job = scene.queue();
        scene.pass(hours(1)).await;
        // Two at once, and then a trial every three minutes.
        assert!(scene.tasks().len() <= 2 + 60 / 3, "{} launches", scene.tasks().len());
        assert!(scene.tasks().iter().all(|task| !task.is_stopped() || !scene.is_registered(task)));

        scene.misbehave_in(REPO, None);
        scene.starts_within(minutes(7), &[job]).await;
    });
}

#[test]
fn a_refused_registration_names_the_likely_causes_and_resume_tries_again_at_once() {
    on(GITHUB, "", async |scene| {
        scene.on_forge(|forge| forge.refuse_runners(REPO, true));
        let job = scene.queue();
        scene.pass(minutes(18)).await;
        let verdict = scene.why(job).await;
        assert_says(&verdict.next_step, "policy");
        assert!(verdict.retry_at > Some(scene.now() + minutes(1)), "{verdict:?}");

        scene.on_forge(|forge| forge.refuse_runners(REPO, false));
        scene.switch("linux", "running").await;
        scene.starts_within(ONE_BOOT, &[job]).await;
    });
}

#[test]
fn while_no_plan_can_be_stored_status_why_and_the_alarm_say_so() {
    on(GITHUB, "", async |scene| {
        let too_large = "ValidationException: Item size has exceeded the maximum allowed size";
        scene.inject("dynamodb:PutItem ledger", usize::MAX, Mishap::Refuse(too_large));
        let job = scene.queue();
        assert_eq!(scene.next_metrics().await.open_breakers, 1);
        let verdict = scene.why(job).await;
        assert_eq!(verdict.code, "cannot_plan");
        assert_says(&verdict.summary, too_large);
        assert_eq!(scene.status().await.faults, [verdict]);

        scene.heal();
        scene.starts_within(minutes(1) + ONE_BOOT, &[job]).await;
        assert_eq!(scene.status().await.faults, []);
    });
}

#[test]
fn runners_that_idle_out_long_before_the_boot_timeout_are_replaced_within_a_budget() {
    on_both("idle_timeout = '20s'\nboot_timeout = '5m'", async |scene| {
        scene.set(|conditions| {
            (conditions.boot_time, conditions.stop_time) = (seconds(4)..seconds(5), seconds(1)..seconds(2))
        });
        scene.misbehave_in(REPO, Some(Misbehaviour::Deaf));
        let job = scene.queue();
        scene.pass(hours(1)).await;
        assert!(scene.tasks().len() <= 2 + 60 / 3, "{} launches", scene.tasks().len());

        scene.misbehave_in(REPO, None);
        scene.starts_within(minutes(7), &[job]).await;
    });
}

#[test]
fn three_hundred_repositories_that_refuse_runners_cost_few_calls_and_hold_no_other_back() {
    on(GITHUB, "", async |scene| {
        let refused = Vec::from_iter((0..300).map(|number| {
            let repo = format!("acme/refusing-{number}");
            scene.on_forge(|forge| {
                forge.add_repo(repo.as_str());
                forge.refuse_runners(&repo, true);
            });
            scene.queue_in(&repo, LABELS)
        }));
        scene.pass(minutes(4)).await;
        assert!(scene.calls(scene.registering()).len() >= 300, "each has been tried");

        scene.record_calls();
        scene.pass(minutes(1)).await;
        let calls = scene.calls(scene.registering()).len();
        assert!(calls <= 31, "{calls} refused calls in a minute");
        scene.starts_within(ONE_BOOT, &[scene.queue()]).await;
        refused.into_iter().for_each(|job| scene.cancel(job));
    });
}

#[test]
fn when_one_repositorys_runners_connect_again_another_that_still_fails_gets_only_trials() {
    on_both("max_runners = 50", async |scene| {
        scene.on_forge(|forge| forge.add_repo(OTHER_REPO));
        for repo in [REPO, OTHER_REPO] {
            scene.misbehave_in(repo, Some(Misbehaviour::NeverOnline));
        }
        scene.queue_many(20);
        let job = scene.queue_in(OTHER_REPO, LABELS);
        scene.pass(minutes(30)).await;
        scene.misbehave_in(OTHER_REPO, None);
        let earlier = scene.tasks().len();

        scene.starts_within(minutes(4) + ONE_BOOT, &[job]).await;
        scene.pass(minutes(4)).await;
        let tasks = scene.tasks();
        let trials = tasks[earlier..].iter().filter(|task| task.runner.scope.to_string() == REPO).count();
        assert!((1..=3).contains(&trials), "{trials} launches for 20 jobs");
    });
}

#[test]
fn when_one_repository_accepts_runners_again_another_that_still_refuses_them_gets_only_trials() {
    on_both("max_runners = 50", async |scene| {
        scene.on_forge(|forge| {
            forge.add_repo(OTHER_REPO);
            forge.refuse_runners(REPO, true);
            forge.refuse_runners(OTHER_REPO, true);
        });
        scene.queue_many(20);
        let job = scene.queue_in(OTHER_REPO, LABELS);
        scene.pass(minutes(15)).await;
        scene.on_forge(|forge| forge.refuse_runners(OTHER_REPO, false));
        scene.record_calls();

        scene.starts_within(minutes(4) + ONE_BOOT, &[job]).await;
        let registering = if scene.name == GITHUB { "/generate-jitconfig" } else { "/registration-token" };
        let trials = scene.calls(&format!("{REPO}/actions/runners{registering}")).len();
        assert!((1..=3).contains(&trials), "{trials} registrations for 20 jobs");
    });
}
