//! These scenarios cover approvals, reruns and cancellations, whose webhooks come in any order or not at all.

use jiff::SignedDuration;
use muster_core::model::runner::Cause;
use muster_core::time::{hours, minutes, seconds};
use muster_sandbox::forge::{JobSpec, RunSpec};
use muster_sim::{Fault, Outage};

use crate::scenario::{
    GITEA, GITHUB, LABELS, ONE_BOOT, ONE_STOP, OTHER_REPO, REPO, assert_says, on, on_both,
};

#[test]
fn an_approved_job_runs_whatever_the_order_of_its_webhooks_and_holds_no_runner_meanwhile() {
    // GitHub sends `queued`, `waiting` and `queued`, and Gitea sends `waiting` and `queued`. On both, the
    // approval causes the last webhook.
    let github = [[0, 1, 2], [1, 0, 2], [0, 2, 1], [1, 2, 0], [2, 0, 1], [2, 1, 0]].map(Vec::from);
    let gitea = [[0, 1], [1, 0]].map(Vec::from);
    let orders = github.map(|order| (GITHUB, order)).into_iter().chain(gitea.map(|order| (GITEA, order)));
    for ((forge, order), wait) in orders.flat_map(|case| [(case.clone(), seconds(1)), (case, hours(3))]) {
        println!("in the order {order:?}, approved after {wait:?}");
        on(forge, "", async |scenario| {
            scenario.on_forge(|forge| forge.settings.approval_lag = SignedDuration::from_secs(20));
            scenario.hold_webhooks(true);
            let (run, jobs) =
                scenario.push(forge, REPO, RunSpec::new([JobSpec::new("deploy", LABELS).gated()]));
            let mut sent = scenario.take_held(forge);
            let (early, late) = order.split_at(order.iter().position(|next| *next == sent.len()).unwrap());
            scenario.deliver_all(early.iter().map(|position| sent[*position].clone())).await;
            // Hours of scanning are slow to simulate, so scans go on only if the webhooks are in order.
            scenario.pass(wait.min(minutes(10))).await;
            scenario.set(|conditions| conditions.schedule = order.is_sorted());
            scenario.pass(wait.saturating_sub(minutes(10))).await;
            for task in scenario.tasks().iter().filter(|_| wait > minutes(8)) {
                assert!(task.stopped_at.is_some_and(|at| task.launched_at + minutes(8) > at.into()));
            }
            // Muster launches a runner only for a `queued` webhook that comes before the `waiting` one.
            assert!(scenario.tasks().len() <= usize::from(forge == GITHUB && order[0] == 0));

            scenario.stop_schedule();
            scenario.forge(forge, |forge, now| forge.approve(run, now));
            sent.extend(scenario.take_held(forge));
            scenario.hold_webhooks(false);
            scenario.deliver_all(late.iter().map(|position| sent[*position].clone())).await;
            scenario.starts_within(seconds(30) + ONE_BOOT, &jobs).await;
            scenario.finish(&jobs).await;
            assert!(scenario.tasks().len() <= 2);
        });
    }
}

#[test]
fn a_queued_webhook_that_comes_after_completed_launches_nothing() {
    on_both("", async |scenario| {
        scenario.hold_webhooks(true);
        scenario.cancel(scenario.queue());
        let held = scenario.take_held(scenario.name);
        assert_eq!(Vec::from_iter(held.iter().map(|delivery| delivery.action)), ["queued", "completed"]);
        scenario.deliver_all(held.into_iter().rev()).await;

        scenario.pass(minutes(5)).await;
        scenario.finish(&[]).await;
        assert_eq!(scenario.calls(scenario.registering()), []);
    });
}

#[test]
fn a_gitea_job_that_is_rerun_under_its_id_runs_again() {
    for (cancelled, announced) in [(false, true), (true, true), (false, false), (true, false)] {
        on(GITEA, "", async |scenario| {
            let job = scenario.queue();
            scenario.pass(seconds(5)).await;
            if cancelled {
                scenario.cancel(job);
            }
            scenario.finish(&[]).await;

            scenario.set(|conditions| conditions.schedule = !announced);
            scenario.lose_webhooks(!announced);
            assert_eq!(scenario.rerun(scenario.run_of(job)), [job]);
            scenario.starts_within(if announced { ONE_BOOT } else { minutes(1) + ONE_BOOT }, &[job]).await;
            scenario.finish(&[job]).await;
            assert_eq!(scenario.jobs_of_tasks(), [(!cancelled).then_some(job), Some(job)]);
        });
    }
}

#[test]
fn a_gitea_job_that_is_rerun_while_its_cancelled_attempt_still_has_a_task_runs_again() {
    on(GITEA, "", async |scenario| {
        scenario.jobs_take(hours(1));
        let job = scenario.queue();
        scenario.starts_within(ONE_BOOT, &[job]).await;
        scenario.pass(seconds(5)).await;
        scenario.cancel(job);
        scenario.jobs_take(minutes(10));
        scenario.rerun(scenario.run_of(job));

        scenario.starts_within(ONE_BOOT, &[job]).await;
        scenario.first_task_stops_within(minutes(3)).await;
        scenario.finish(&[job]).await;
        assert_eq!(scenario.jobs_of_tasks(), [Some(job), Some(job)]);
    });
}

#[test]
fn the_runner_of_a_cancelled_job_serves_the_next() {
    on_both("", async |scenario| {
        let a = scenario.queue();
        scenario.pass(seconds(5)).await;
        scenario.cancel(a);
        scenario.pass(seconds(5)).await;
        let b = scenario.queue();

        scenario.finish(&[b]).await;
        assert_eq!(scenario.jobs_of_tasks(), [Some(b)]);
    });
}

#[test]
fn the_runner_of_a_cancelled_job_retires_if_no_other_comes() {
    on_both("", async |scenario| {
        let spare = scenario.spare_runner().await;

        let idled = scenario.first_task_stops_within(minutes(6)).await;
        assert!(idled >= minutes(5), "{idled:?}");
        scenario.finish(&[]).await;
        assert_eq!((scenario.tasks().len(), scenario.cause_of(&spare)), (1, Some(Cause::Idle)));
    });
}

#[test]
fn a_gitea_job_cancelled_without_an_event_has_its_task_stopped_once_the_api_confirms_it() {
    on(GITEA, "", async |scenario| {
        scenario.jobs_take(hours(1));
        let job = scenario.queue();
        scenario.starts_within(ONE_BOOT, &[job]).await;
        scenario.inject_always(&format!("/actions/jobs/{job}"), Fault::Fail);
        scenario.cancel(job);
        scenario.pass(minutes(5)).await;
        assert_eq!(scenario.calls("ecs:StopTask"), []);

        scenario.heal();
        scenario
            .until("StopTask is called", seconds(90), |world| world.tasks()[0].stop_reason.is_some())
            .await;
        scenario.first_task_stops_within(ONE_STOP).await;
        assert_says(scenario.task_of(job).stop_reason.as_ref().unwrap(), "job is over");
        scenario.finish(&[]).await;
        assert_eq!(scenario.tasks().len(), 1);
    });
}

#[test]
fn while_ecs_is_down_finished_jobs_are_not_read_again_and_again() {
    on(GITHUB, "", async |scenario| {
        scenario.jobs_take(minutes(2));
        let jobs = scenario.queue_many(10);
        scenario.starts_within(ONE_BOOT, &jobs).await;
        scenario.begin_outage(Outage::Ecs);
        scenario.record_calls();
        scenario.pass(minutes(20)).await;
        assert_eq!(scenario.calls("/actions/jobs/").len(), 0);
        scenario.end_outages();
        scenario.finish(&jobs).await;
    });
}

#[test]
fn a_job_that_a_scan_finds_late_keeps_its_place_ahead_of_those_queued_after_it() {
    on(GITHUB, "max_runners = 1", async |scenario| {
        scenario.stop_schedule();
        scenario.add_repo(OTHER_REPO);
        scenario.jobs_take(minutes(5));
        let running = scenario.queue();
        scenario.pass(seconds(5)).await;
        scenario.lose_webhooks(true);
        let lost = scenario.queue_in(OTHER_REPO, LABELS);
        scenario.lose_webhooks(false);
        scenario.add_repo("acme/third");
        let later = scenario.queue_in("acme/third", LABELS);
        scenario.pass(seconds(30)).await;

        scenario.finish(&[running, lost, later]).await;
        assert_eq!(scenario.jobs_of_tasks(), [running, lost, later].map(Some));
    });
}
