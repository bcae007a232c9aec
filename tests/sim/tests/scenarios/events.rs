//! Approvals, reruns and cancellations, whose webhooks come in any order or not at all.

use jiff::SignedDuration;
use muster_core::runner::Cause;
use muster_core::time::{hours, minutes, seconds};
use muster_sandbox::forge::{JobSpec, RunSpec};
use muster_sim::{Mishap, Outage};

use crate::scene::{GITEA, GITHUB, LABELS, ONE_BOOT, OTHER_REPO, REPO, assert_says, on, on_both};

#[test]
fn an_approved_job_runs_whatever_the_order_of_its_webhooks_and_holds_no_runner_meanwhile() {
    // GitHub sends queued, waiting, queued; Gitea sends waiting, queued. The last is the approval's.
    let github = [[0, 1, 2], [1, 0, 2], [0, 2, 1], [1, 2, 0], [2, 0, 1], [2, 1, 0]].map(Vec::from);
    let gitea = [[0, 1], [1, 0]].map(Vec::from);
    let orders = github.map(|order| (GITHUB, order)).into_iter().chain(gitea.map(|order| (GITEA, order)));
    for ((forge, order), wait) in orders.flat_map(|case| [(case.clone(), seconds(1)), (case, hours(3))]) {
        println!("in the order {order:?}, approved after {wait:?}");
        on(forge, "", async |scene| {
            scene.on_forge(|forge| forge.settings.approval_lag = SignedDuration::from_secs(20));
            scene.hold_webhooks(true);
            let (run, jobs) = scene.push(forge, REPO, RunSpec::new([JobSpec::new("deploy", LABELS).gated()]));
            let mut sent = scene.take_held(forge);
            let (early, late) = order.split_at(order.iter().position(|next| *next == sent.len()).unwrap());
            scene.deliver_all(early.iter().map(|position| sent[*position].clone())).await;
            // Hours of scanning are slow to simulate, so only the usual order has them all.
            scene.pass(wait.min(minutes(10))).await;
            scene.set(|conditions| conditions.schedule = order.is_sorted());
            scene.pass(wait.saturating_sub(minutes(10))).await;
            for task in scene.tasks().iter().filter(|_| wait > minutes(8)) {
                assert!(task.ecs.stopped_at.is_some_and(|at| task.launched_at + minutes(8) > at.into()));
            }
            // Only a `queued` that comes before the `waiting` is believed.
            assert!(scene.tasks().len() <= usize::from(forge == GITHUB && order[0] == 0));

            scene.stop_schedule();
            scene.forge(forge, |forge, now| forge.approve(run, now));
            sent.extend(scene.take_held(forge));
            scene.hold_webhooks(false);
            scene.deliver_all(late.iter().map(|position| sent[*position].clone())).await;
            scene.starts_within(seconds(30) + ONE_BOOT, &jobs).await;
            scene.finish(&jobs).await;
            assert!(scene.tasks().len() <= 2);
        });
    }
}

#[test]
fn a_queued_webhook_that_comes_after_completed_launches_nothing() {
    on_both("", async |scene| {
        scene.hold_webhooks(true);
        scene.cancel(scene.queue());
        let held = scene.take_held(scene.name);
        assert_eq!(Vec::from_iter(held.iter().map(|delivery| delivery.action)), ["queued", "completed"]);
        scene.deliver_all(held.into_iter().rev()).await;

        scene.pass(minutes(5)).await;
        scene.finish(&[]).await;
        assert_eq!(scene.calls(scene.registering()), []);
    });
}

#[test]
fn a_gitea_job_that_is_rerun_under_its_id_runs_again() {
    for (cancelled, announced) in [(false, true), (true, true), (false, false), (true, false)] {
        on(GITEA, "", async |scene| {
            let job = scene.queue();
            scene.pass(seconds(5)).await;
            if cancelled {
                scene.cancel(job);
            }
            scene.finish(&[]).await;

            scene.set(|conditions| conditions.schedule = !announced);
            scene.lose_webhooks(!announced);
            assert_eq!(scene.rerun(scene.run_of(job)), [job]);
            scene.starts_within(if announced { ONE_BOOT } else { minutes(1) + ONE_BOOT }, &[job]).await;
            scene.finish(&[job]).await;
            assert_eq!(scene.jobs_of_tasks(), [(!cancelled).then_some(job), Some(job)]);
        });
    }
}

#[test]
fn a_gitea_job_that_is_rerun_while_its_cancelled_attempt_still_has_a_task_runs_again() {
    on(GITEA, "", async |scene| {
        scene.jobs_take(hours(1));
        let job = scene.queue();
        scene.starts_within(ONE_BOOT, &[job]).await;
        scene.pass(seconds(5)).await;
        scene.cancel(job);
        scene.jobs_take(minutes(10));
        scene.rerun(scene.run_of(job));

        scene.starts_within(ONE_BOOT, &[job]).await;
        scene.until("the first task is stopped", minutes(3), |world| world.tasks()[0].is_stopped()).await;
        scene.finish(&[job]).await;
        assert_eq!(scene.jobs_of_tasks(), [Some(job), Some(job)]);
    });
}

#[test]
fn the_runner_of_a_cancelled_job_serves_the_next() {
    on_both("", async |scene| {
        let a = scene.queue();
        scene.pass(seconds(5)).await;
        scene.cancel(a);
        scene.pass(seconds(5)).await;
        let b = scene.queue();

        scene.finish(&[b]).await;
        assert_eq!(scene.jobs_of_tasks(), [Some(b)]);
    });
}

#[test]
fn the_runner_of_a_cancelled_job_retires_if_no_other_comes() {
    on_both("", async |scene| {
        let spare = scene.spare_runner().await;

        let idled = scene.until("it retires", minutes(6), |world| world.tasks()[0].is_stopped()).await;
        assert!(idled >= minutes(5), "{idled:?}");
        scene.finish(&[]).await;
        assert_eq!((scene.tasks().len(), scene.cause_of(&spare)), (1, Some(Cause::Idle)));
    });
}

#[test]
fn a_gitea_job_cancelled_without_an_event_has_its_task_stopped_once_the_api_confirms_it() {
    on(GITEA, "", async |scene| {
        scene.jobs_take(hours(1));
        let job = scene.queue();
        scene.starts_within(ONE_BOOT, &[job]).await;
        scene.inject(&format!("/actions/jobs/{job}"), usize::MAX, Mishap::Fail);
        scene.cancel(job);
        scene.pass(minutes(5)).await;
        assert_eq!(scene.calls("ecs:StopTask"), []);

        scene.heal();
        scene.until("its task is stopped", minutes(2), |world| world.tasks()[0].is_stopped()).await;
        assert_says(&scene.task_of(job).stop_reason.unwrap(), "job is over");
        scene.finish(&[]).await;
        assert_eq!(scene.tasks().len(), 1);
    });
}

#[test]
fn while_ecs_is_down_finished_jobs_are_not_read_again_and_again() {
    on(GITHUB, "", async |scene| {
        scene.jobs_take(minutes(2));
        let jobs = scene.queue_many(10);
        scene.starts_within(ONE_BOOT, &jobs).await;
        scene.set(|conditions| _ = conditions.outages.insert(Outage::Ecs));
        scene.record_calls();
        scene.pass(minutes(20)).await;
        assert_eq!(scene.calls("/actions/jobs/").len(), 0);
        scene.set(|conditions| conditions.outages.clear());
        scene.finish(&jobs).await;
    });
}

#[test]
fn a_job_that_a_scan_finds_late_keeps_its_place_ahead_of_those_queued_after_it() {
    on(GITHUB, "max_runners = 1", async |scene| {
        scene.stop_schedule();
        scene.on_forge(|forge| forge.add_repo(OTHER_REPO));
        scene.jobs_take(minutes(5));
        let running = scene.queue();
        scene.pass(seconds(5)).await;
        scene.lose_webhooks(true);
        let lost = scene.queue_in(OTHER_REPO, LABELS);
        scene.lose_webhooks(false);
        scene.on_forge(|forge| forge.add_repo("acme/third"));
        let later = scene.queue_in("acme/third", LABELS);
        scene.pass(seconds(30)).await;

        scene.finish(&[running, lost, later]).await;
        assert_eq!(scene.jobs_of_tasks(), [running, lost, later].map(Some));
    });
}
