//! Muster replaces a runner that another job takes, that dies, or that never comes online.

use jiff::SignedDuration;
use muster_core::model::runner::{Cause, Purpose};
use muster_core::planner::Wait;
use muster_core::time::{Time, hours, minutes, seconds};
use muster_sandbox::forge::{JobState, RunSpec};
use muster_sim::{Fault, Misbehaviour};

use crate::scenario::{GITEA, LABELS, ONE_BOOT, REPO, assert_says, on, on_both};

#[test]
fn a_job_whose_runner_was_taken_gets_one_more_when_the_other_dies() {
    on_both("", async |scenario| {
        scenario.stop_schedule();
        scenario.misbehave(1, Misbehaviour::DiesIdle);
        scenario.misbehave(1, Misbehaviour::BootsIn(seconds(20)));
        let a = scenario.queue();
        scenario.pass(seconds(3)).await;
        let b = scenario.queue();

        scenario.starts_within(ONE_BOOT * 2, &[a, b]).await;
        scenario.finish(&[a, b]).await;
        assert_eq!(scenario.jobs_of_tasks(), [None, Some(a), Some(b)]);
        let taken = scenario.task_of(a);
        assert_eq!((taken.runner.purpose, &taken.stop_reason), (Purpose::Job(b), &None));
    });
}

#[test]
fn a_job_whose_runner_an_unannounced_job_took_gets_one_more() {
    // Job `b` takes `a`'s runner. Its `queued` and `in_progress` webhooks come late, late and swapped, or
    // never.
    for late in [&[0, 1][..], &[1, 0], &[]] {
        on_both("", async |scenario| {
            scenario.stop_schedule();
            let a = scenario.queue();
            scenario.pass(seconds(5)).await;
            scenario.hold_webhooks(true);
            let b =
                scenario.start(REPO, RunSpec::matrix(1, LABELS).backdated(SignedDuration::from_mins(1)))[0];
            scenario.starts_within(ONE_BOOT, &[b]).await;
            scenario.hold_webhooks(false);
            let held = scenario.take_held(scenario.name);
            scenario.deliver_all(late.iter().map(|position| held[*position].clone())).await;

            scenario.starts_within(seconds(30) + ONE_BOOT, &[a]).await;
            scenario.finish(&[a, b]).await;
            assert_eq!(scenario.jobs_of_tasks(), [Some(b), Some(a)]);
        });
    }
}

#[test]
fn a_large_runner_that_a_small_job_took_is_replaced_and_the_small_spare_retires() {
    on_both("[pools.large]\nlabels = ['fargate', 'large']\ncpu = 8", async |scenario| {
        scenario.misbehave(1, Misbehaviour::BootsIn(seconds(60)));
        scenario.misbehave(1, Misbehaviour::BootsIn(seconds(30)));
        let small = scenario.queue();
        scenario.pass(seconds(3)).await;
        let large = scenario.queue_in(REPO, &["fargate", "large"]);

        scenario.starts_within(seconds(30) + ONE_BOOT, &[small, large]).await;
        scenario.finish(&[small, large]).await;
        let tasks = scenario.tasks();
        assert_eq!(
            Vec::from_iter(tasks.iter().map(|task| (task.runner.pool.as_str(), task.job))),
            [("linux", None), ("large", Some(small)), ("large", Some(large))]
        );
        assert_eq!(scenario.cause_of(&tasks[0]), Some(Cause::Idle));
        assert_says(&scenario.config().warnings().concat(), "pools large and linux overlap");
    });
}

#[test]
fn two_of_ten_tasks_that_never_come_online_are_replaced_ended_and_deregistered() {
    for (misbehaviour, cause) in
        [(Misbehaviour::NeverOnline, Cause::NeverOnline), (Misbehaviour::NeverStarts, Cause::CouldNotStart)]
    {
        on_both("max_runners = 20", async |scenario| {
            scenario.misbehave(2, misbehaviour);
            let jobs = scenario.queue_many(10);

            scenario.starts_within(minutes(2) + ONE_BOOT, &jobs).await;
            scenario.pass(minutes(6)).await;
            let tasks = scenario.tasks();
            for task in &tasks[..2] {
                assert!(task.is_stopped() && !scenario.is_registered(task));
                assert_eq!(scenario.cause_of(task), Some(cause));
            }
            scenario.finish(&jobs).await;
            assert_eq!(scenario.tasks().len(), 12);
        });
    }
}

#[test]
fn a_task_whose_registration_is_gone_stops_counting_ends_and_is_replaced() {
    on_both("", async |scenario| {
        let spare = scenario.spare_runner().await;
        scenario.forge(scenario.name, |forge, now| forge.delete_runner(spare.registration.unwrap(), now));
        let job = scenario.queue();

        scenario.starts_within(seconds(35) + ONE_BOOT, &[job]).await;
        scenario.first_task_stops_within(minutes(6)).await;
        scenario.finish(&[job]).await;
        assert_eq!(scenario.jobs_of_tasks(), [None, Some(job)]);
    });
}

#[test]
fn idle_runners_that_gitea_forgot_to_wake_are_replaced() {
    on(GITEA, "max_runners = 20", async |scenario| {
        scenario.on_forge(|forge| forge.settings.lost_wake_up = true);
        scenario.misbehave(5, Misbehaviour::BootsIn(seconds(40)));
        let jobs = scenario.queue_many(5);
        scenario.pass(minutes(1)).await;
        let overlooked = jobs.iter().filter(|job| scenario.state_of(**job) == JobState::Queued).count();
        assert!(overlooked >= 3 && scenario.tasks().iter().all(|task| task.registration.is_some()));

        scenario.starts_within(minutes(3), &jobs).await;
        scenario.finish(&jobs).await;
        assert!(scenario.tasks().len() <= 5 + overlooked + 2, "{} tasks", scenario.tasks().len());
    });
}

#[test]
fn a_pool_full_of_runners_that_gitea_forgot_to_wake_recovers_when_they_idle_out() {
    on(GITEA, "max_runners = 15", async |scenario| {
        scenario.on_forge(|forge| forge.settings.lost_wake_up = true);
        scenario.misbehave(15, Misbehaviour::BootsIn(seconds(40)));
        let jobs = scenario.queue_many(25);

        scenario.starts_within(minutes(20), &jobs).await;
        scenario.finish(&jobs).await;
        assert!(scenario.tasks().len() <= 2 * 25, "{} tasks", scenario.tasks().len());
    });
}

#[test]
fn a_registration_whose_reply_is_lost_costs_no_task_and_is_removed() {
    for fault in [Fault::LoseReply, Fault::TimeOut, Fault::DieAfter] {
        on_both("", async |scenario| {
            scenario.inject(scenario.registering(), 1, fault.clone());
            let job = scenario.queue();

            scenario.starts_within(minutes(1) + ONE_BOOT, &[job]).await;
            let names =
                scenario.on_forge(|forge| Vec::from_iter(forge.runners().map(|runner| runner.name.clone())));
            assert_eq!(
                names[2..],
                [scenario.task_of(job).runner.name.clone()],
                "after the two of other people's"
            );
            scenario.finish(&[job]).await;
            assert_eq!(scenario.jobs_of_tasks(), [Some(job)]);
            assert_eq!(scenario.calls(scenario.registering()).len(), 2);
        });
    }
}

#[test]
fn a_task_that_stops_for_lack_of_addresses_frees_its_place_though_the_event_is_lost() {
    on_both("max_runners = 1", async |scenario| {
        scenario.set(|conditions| conditions.events_lost = 1.0);
        scenario.misbehave(1, Misbehaviour::NoAddresses);
        let job = scenario.queue();

        scenario.starts_within(minutes(2) + ONE_BOOT, &[job]).await;
        scenario.finish(&[job]).await;
        assert_eq!(scenario.jobs_of_tasks(), [None, Some(job)]);
        assert_eq!(scenario.cause_of(&scenario.tasks()[0]), Some(Cause::NoCapacity));
    });
}

#[test]
fn twenty_five_jobs_pass_through_a_cap_of_fifteen_as_places_come_free() {
    for later_webhooks_lost in [false, true] {
        on_both("max_runners = 15", async |scenario| {
            scenario.stop_schedule();
            let jobs = scenario.queue_many(25);
            scenario.lose_webhooks(later_webhooks_lost);
            futures::join!(scenario.reconcile(), scenario.reconcile());

            scenario.starts_within(minutes(6), &jobs).await;
            scenario.finish(&jobs).await;
            let tasks = scenario.tasks();
            assert_eq!((scenario.most_tasks_at_once(), tasks.len()), (15, 25));
            let mut freed = Vec::from_iter(tasks.iter().filter_map(|task| task.stopped_at.map(Time::from)));
            freed.sort();
            for (freed_at, task) in freed.iter().zip(&tasks[15..]) {
                let delay = task.launched_at.since(*freed_at);
                assert!(delay < seconds(3), "a place stood free for {delay:?}");
            }
        });
    }
}

#[test]
fn a_full_pool_registers_nothing_however_often_it_is_scanned() {
    on_both("max_runners = 20", async |scenario| {
        scenario.jobs_take(hours(2));
        let jobs = scenario.queue_many(100);
        scenario.pass(hours(1)).await;

        assert_eq!(scenario.status().await.scan.generation, 60);
        assert_eq!(scenario.calls(scenario.registering()).len(), 20);
        assert_eq!(scenario.wait_of(jobs[99]), Some(Wait::PoolFull));
    });
}
