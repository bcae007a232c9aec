//! Muster spends a limited budget on a lasting fault, names the fault, and recovers without anybody's help.

use std::time::Duration;

use muster_core::planner::Wait;
use muster_core::time::{hours, minutes, seconds};
use muster_sandbox::forge::RunSpec;
use muster_sim::{Conditions, Fault, Misbehaviour};

use crate::scenario::{GITHUB, LABELS, ONE_BOOT, OTHER_REPO, REPO, assert_says, on, on_both, retry_after};

fn fast_tasks(conditions: &mut Conditions) {
    conditions.boot_time = seconds(4)..seconds(5);
    conditions.stop_time = seconds(1)..seconds(2);
}

fn outlasts(misbehaviour: Misbehaviour, outage: Duration, queued: usize, cause: &str) {
    on_both("max_runners = 50", async |scenario| {
        scenario.set(|conditions| conditions.deadline = hours(9));
        scenario.misbehave(usize::MAX, misbehaviour);
        let jobs = scenario.queue_many(queued);
        scenario.pass(minutes(3)).await;
        let faults = scenario.status().await.faults;
        assert_eq!(Vec::from_iter(faults.iter().map(|fault| &fault.code)), ["breaker_open"]);
        assert_says(&faults[0].summary, cause);

        scenario.pass(outage).await;
        assert_eq!(scenario.metrics().unwrap().open_breakers, 1);
        let wasted = scenario.tasks().len();
        let probes = 5 + outage.as_secs() as usize / 240;
        assert!(wasted <= 50 + probes, "{wasted} launches: more than the first wave and its probes");

        scenario.heal();
        scenario.starts_within(minutes(6) + ONE_BOOT, &jobs[..50]).await;
        assert_eq!(scenario.status().await.faults, []);
        scenario.finish(&jobs).await;
        assert_eq!((scenario.tasks().len() - wasted, scenario.metrics().unwrap().open_breakers), (queued, 0));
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
    on_both("[pools.broken]\nlabels = ['broken']", async |scenario| {
        scenario
            .inject_always("ecs:RunTask broken", Fault::Refuse("The subnet ID 'subnet-0' does not exist"));
        scenario.inject("ecs:RunTask linux", 13, Fault::Refuse("RequestLimitExceeded"));
        let throttled = scenario.queue();
        let refused = scenario.queue_in(REPO, &["broken"]);
        scenario.excuse(scenario.name, refused);

        scenario.starts_within(seconds(25) + ONE_BOOT, &[throttled]).await;
        scenario.pass(minutes(10)).await;
        let faults = scenario.status().await.faults;
        assert_eq!(faults.len(), 1, "{faults:?}");
        assert_says(&faults[0].summary, "The breaker on launches in pool broken is open");
        assert_says(&faults[0].summary, "subnet-0");
        assert!(scenario.calls("ecs:RunTask broken").len() <= 10);

        scenario.heal();
        scenario.starts_within(minutes(4) + ONE_BOOT, &[refused]).await;
        scenario.finish(&[throttled, refused]).await;
    });
}

#[test]
fn jobs_take_turns_under_a_small_quota_and_no_breaker_opens() {
    on(GITHUB, "", async |scenario| {
        scenario.set(|conditions| conditions.vcpu_quota = Some(6));
        let jobs = scenario.queue_many(9);
        scenario.pass(minutes(2)).await;
        assert_eq!(scenario.why(jobs[8]).await.code, "quota");
        assert_eq!(scenario.next_metrics().await.open_breakers, 0);

        scenario.starts_within(minutes(5), &jobs).await;
        scenario.finish(&jobs).await;
        assert_eq!((scenario.most_tasks_at_once(), scenario.tasks().len()), (3, 9));
    });
}

#[test]
fn a_rate_limit_on_registering_is_waited_out() {
    on_both("", async |scenario| {
        scenario.inject(scenario.registering(), 1, retry_after(429, 90));
        scenario.record_calls();
        let job = scenario.queue();
        scenario.pass(seconds(85)).await;
        assert_eq!(scenario.calls(scenario.registering()).len(), 1);
        scenario.starts_within(minutes(1) + ONE_BOOT, &[job]).await;
    });
}

#[test]
fn a_lasting_refusal_after_an_unanswered_run_task_is_named() {
    on(GITHUB, "", async |scenario| {
        scenario.inject("ecs:RunTask", 1, Fault::Fail);
        scenario.inject_always("ecs:RunTask", Fault::Refuse("ClientException: unable to assume the role"));
        let job = scenario.queue();
        scenario.pass(minutes(4)).await;
        assert_says(&scenario.why(job).await.summary, "unable to assume the role");
        scenario.heal();
        scenario.starts_within(minutes(5) + ONE_BOOT, &[job]).await;
    });
}

#[test]
fn a_repository_whose_runners_cannot_connect_holds_no_other_back() {
    on_both("", async |scenario| {
        scenario.add_repo(OTHER_REPO);
        scenario.misbehave_in(REPO, Some(Misbehaviour::NeverOnline));
        let stuck = scenario.queue_many(30);
        scenario.pass(minutes(10)).await;
        assert_says(&scenario.status().await.faults[0].summary, "boots in pool linux for acme/widgets");

        for _ in 0..5 {
            let healthy = scenario.start(OTHER_REPO, RunSpec::matrix(4, LABELS));
            scenario.starts_within(ONE_BOOT, &healthy).await;
            scenario.pass(minutes(7)).await;
        }
        scenario.misbehave_in(REPO, None);
        scenario.finish(&stuck).await;
    });
}

#[test]
fn a_trial_that_comes_online_closes_the_breaker_even_if_its_job_was_cancelled() {
    on_both("", async |scenario| {
        scenario.misbehave(10, Misbehaviour::TooOld);
        let job = scenario.queue();
        let is_held_back = |_: &_| {
            matches!(scenario.wait_of(job), Some(Wait::Breaker(_))) && scenario.live_tasks().is_empty()
        };
        scenario.until("the breaker opens", minutes(10), is_held_back).await;
        scenario.heal();
        scenario.until("the trial is launched", minutes(5), |_| scenario.live_tasks().len() == 1).await;
        scenario.cancel(job);
        assert_eq!(scenario.status().await.faults[0].code, "breaker_open");

        scenario.pass(ONE_BOOT + seconds(30)).await;
        assert_eq!(scenario.status().await.faults, []);
        let jobs = scenario.queue_many(5);
        scenario.starts_within(ONE_BOOT, &jobs).await;
    });
}

#[test]
fn runners_that_claim_a_job_which_stays_queued_are_replaced_within_a_budget() {
    on_both("", async |scenario| {
        scenario.set(fast_tasks);
        scenario.misbehave_in(REPO, Some(Misbehaviour::ClaimsAJob));
        let job = scenario.queue();
        scenario.pass(hours(1)).await;
        // Two runners are launched at once, and then one trial every three minutes.
        assert!(scenario.tasks().len() <= 2 + 60 / 3, "{} launches", scenario.tasks().len());
        assert!(scenario.tasks().iter().all(|task| !task.is_stopped() || !scenario.is_registered(task)));

        scenario.misbehave_in(REPO, None);
        scenario.starts_within(minutes(7), &[job]).await;
    });
}

#[test]
fn a_refused_registration_names_the_likely_causes_and_resume_tries_again_at_once() {
    on(GITHUB, "", async |scenario| {
        scenario.on_forge(|forge| forge.refuse_runners(REPO, true));
        let job = scenario.queue();
        scenario.pass(minutes(18)).await;
        let verdict = scenario.why(job).await;
        assert_says(&verdict.next_step, "policy");
        assert!(verdict.retry_at > Some(scenario.now() + minutes(1)), "{verdict:?}");

        scenario.on_forge(|forge| forge.refuse_runners(REPO, false));
        scenario.switch("linux", "running").await;
        scenario.starts_within(ONE_BOOT, &[job]).await;
    });
}

#[test]
fn while_no_plan_can_be_stored_status_why_and_the_alarm_say_so() {
    on(GITHUB, "", async |scenario| {
        let too_large = "ValidationException: Item size has exceeded the maximum allowed size";
        scenario.inject_always("dynamodb:PutItem ledger", Fault::Refuse(too_large));
        let job = scenario.queue();
        assert_eq!(scenario.next_metrics().await.open_breakers, 1);
        let verdict = scenario.why(job).await;
        assert_eq!(verdict.code, "cannot_plan");
        assert_says(&verdict.summary, too_large);
        assert_eq!(scenario.status().await.faults, [verdict]);

        scenario.heal();
        scenario.starts_within(minutes(1) + ONE_BOOT, &[job]).await;
        assert_eq!(scenario.status().await.faults, []);
    });
}

#[test]
fn runners_that_idle_out_long_before_the_boot_timeout_are_replaced_within_a_budget() {
    on_both("idle_timeout = '20s'\nboot_timeout = '5m'", async |scenario| {
        scenario.set(fast_tasks);
        scenario.misbehave_in(REPO, Some(Misbehaviour::Deaf));
        let job = scenario.queue();
        scenario.pass(hours(1)).await;
        assert!(scenario.tasks().len() <= 2 + 60 / 3, "{} launches", scenario.tasks().len());

        scenario.misbehave_in(REPO, None);
        scenario.starts_within(minutes(7), &[job]).await;
    });
}

#[test]
fn three_hundred_repositories_that_refuse_runners_cost_few_calls_and_hold_no_other_back() {
    on(GITHUB, "", async |scenario| {
        let refused = Vec::from_iter((0..300).map(|number| {
            let repo = format!("acme/refusing-{number}");
            scenario.on_forge(|forge| {
                forge.add_repo(repo.as_str());
                forge.refuse_runners(&repo, true);
            });
            scenario.queue_in(&repo, LABELS)
        }));
        scenario.pass(minutes(4)).await;
        assert!(scenario.calls(scenario.registering()).len() >= 300, "each has been tried");

        scenario.record_calls();
        scenario.pass(minutes(1)).await;
        let calls = scenario.calls(scenario.registering()).len();
        assert!(calls <= 31, "{calls} refused calls in a minute");
        scenario.starts_within(ONE_BOOT, &[scenario.queue()]).await;
        refused.into_iter().for_each(|job| scenario.cancel(job));
    });
}

#[test]
fn when_one_repositorys_runners_connect_again_another_that_still_fails_gets_only_trials() {
    on_both("max_runners = 50", async |scenario| {
        scenario.add_repo(OTHER_REPO);
        for repo in [REPO, OTHER_REPO] {
            scenario.misbehave_in(repo, Some(Misbehaviour::NeverOnline));
        }
        scenario.queue_many(20);
        let job = scenario.queue_in(OTHER_REPO, LABELS);
        scenario.pass(minutes(30)).await;
        scenario.misbehave_in(OTHER_REPO, None);
        let earlier = scenario.tasks().len();

        scenario.starts_within(minutes(4) + ONE_BOOT, &[job]).await;
        scenario.pass(minutes(4)).await;
        let tasks = scenario.tasks();
        let trials = tasks[earlier..].iter().filter(|task| task.runner.scope.to_string() == REPO).count();
        assert!((1..=3).contains(&trials), "{trials} launches for 20 jobs");
    });
}

#[test]
fn when_one_repository_accepts_runners_again_another_that_still_refuses_them_gets_only_trials() {
    on_both("max_runners = 50", async |scenario| {
        scenario.on_forge(|forge| {
            forge.add_repo(OTHER_REPO);
            forge.refuse_runners(REPO, true);
            forge.refuse_runners(OTHER_REPO, true);
        });
        scenario.queue_many(20);
        let job = scenario.queue_in(OTHER_REPO, LABELS);
        scenario.pass(minutes(15)).await;
        scenario.on_forge(|forge| forge.refuse_runners(OTHER_REPO, false));
        scenario.record_calls();

        scenario.starts_within(minutes(4) + ONE_BOOT, &[job]).await;
        let registering = if scenario.name == GITHUB { "/generate-jitconfig" } else { "/registration-token" };
        let trials = scenario.calls(&format!("{REPO}/actions/runners{registering}")).len();
        assert!((1..=3).contains(&trials), "{trials} registrations for 20 jobs");
    });
}
