//! No running job is ended, whatever Muster is told or not told.

use muster_core::model::job::Job;
use muster_core::model::records::Stored;
use muster_core::time::{Time, hours, minutes, seconds};
use muster_sandbox::forge::JobState;
use muster_sim::{Fault, Misbehaviour};
use serde_json::json;

use crate::scenario::{GITHUB, ONE_BOOT, REPO, config, on, on_both, reply};

#[test]
fn a_job_that_comes_in_a_runners_last_idle_seconds_finishes() {
    for idle_for in [298, 299, 300, 301, 304, 305] {
        on_both("", async |scenario| {
            scenario.jobs_take(minutes(10));
            let spare = scenario.spare_runner().await;
            let moment = Time::from(spare.started_at.unwrap()) + seconds(idle_for);
            scenario.pass(moment.since(scenario.now())).await;
            let job = scenario.queue();

            scenario.starts_within(seconds(35) + ONE_BOOT, &[job]).await;
            scenario.finish(&[job]).await;
            assert_eq!(scenario.calls("ecs:StopTask"), []);
            assert!(idle_for >= 300 || scenario.jobs_of_tasks()[0] == Some(job));
        });
    }
}

#[test]
fn a_job_that_muster_cannot_see_finishes_even_if_github_lets_its_runner_be_deleted() {
    for hide_busy in [false, true] {
        on(GITHUB, "", async |scenario| {
            let spare = scenario.spare_runner().await;
            scenario.on_forge(|forge| forge.settings.hide_busy = hide_busy);
            scenario.lose_webhooks(true);
            scenario.inject_always("/actions/runs", Fault::Fail);
            scenario.jobs_take(minutes(40));
            let job = scenario.queue();
            scenario.pass(minutes(30)).await;

            assert_eq!(scenario.calls("DELETE").len(), usize::from(hide_busy));
            assert_eq!(scenario.is_registered(&spare), !hide_busy);
            assert_eq!(scenario.state_of(job), JobState::Running);
            scenario.heal();
            scenario.finish(&[job]).await;
            assert_eq!(scenario.jobs_of_tasks(), [Some(job)]);
        });
    }
}

#[test]
fn a_job_that_starts_in_a_runners_twenty_ninth_idle_minute_gets_its_full_time() {
    for unannounced in [false, true] {
        on_both("idle_timeout = '30m'\njob_timeout = '1h'", async |scenario| {
            scenario.spare_runner().await;
            scenario.pass(minutes(29)).await;
            scenario.lose_webhooks(unannounced);
            scenario.jobs_take(hours(1) - seconds(1));
            let job = scenario.queue();

            scenario.finish(&[job]).await;
            assert_eq!(scenario.jobs_of_tasks()[0], Some(job));
            assert_eq!(scenario.calls("ecs:StopTask"), []);
        });
    }
}

#[test]
fn fifty_busy_runners_outlast_a_runner_list_that_fails_and_then_omits_one() {
    const LIST: &str = "/actions/runners?";
    on_both("max_runners = 50", async |scenario| {
        scenario.jobs_take(minutes(30));
        let jobs = scenario.queue_many(50);
        scenario.starts_within(ONE_BOOT, &jobs).await;
        let tasks = scenario.tasks();
        let all_but_one = Vec::from_iter(tasks[1..].iter().map(|task| {
            json!({ "id": task.registration, "name": task.runner.name, "status": "offline", "busy": false })
        }));
        let partial = json!({ "total_count": 49, "runners": all_but_one }).to_string();

        for (answer, failures) in
            [(reply(403, "Forbidden"), 1), (reply(500, ""), 1), (reply(200, partial), 0)]
        {
            scenario.heal();
            scenario.inject_always(LIST, answer);
            let asked = scenario.calls(LIST).len();
            scenario.pass(minutes(4)).await;
            assert_eq!(scenario.next_metrics().await.failed_cleanups, failures);
            assert!(scenario.calls(LIST).len() > asked);
        }
        scenario.heal();
        scenario.finish(&jobs).await;
        assert_eq!((scenario.calls("ecs:StopTask"), scenario.calls("DELETE")), (vec![], vec![]));
        assert_eq!(scenario.tasks().len(), 50);
    });
}

#[test]
fn the_runners_of_a_pool_that_is_removed_finish_and_are_cleaned_up() {
    on_both("[pools.old]\nlabels = ['old']\njob_timeout = '8h'", async |scenario| {
        scenario.jobs_take(minutes(30));
        let jobs = [(); 3].map(|()| scenario.queue_in(REPO, &["old"]));
        scenario.pass(seconds(5)).await;
        scenario.cancel(jobs[2]);
        scenario.starts_within(ONE_BOOT, &jobs).await;
        scenario.deploy(&config(scenario.name, "job_timeout = '1m'"));
        scenario.pass(minutes(20)).await;

        let pools = scenario.status().await.pools;
        assert_eq!(pools.iter().find(|pool| pool.name == "old").map(|pool| pool.tally.busy), Some(2));
        assert_eq!(scenario.live_tasks().len(), 2, "the idle one has retired");
        scenario.finish(&jobs[..2]).await;
        assert_eq!((scenario.tasks().len(), scenario.status().await.pools.len()), (3, 1));
    });
}

#[test]
fn a_runner_that_a_cancelled_job_names_is_not_stopped_in_the_job_that_it_took_instead() {
    on(GITHUB, "", async |scenario| {
        let spare = scenario.spare_runner().await;
        scenario.lose_webhooks(true);
        scenario.inject_always("/actions/runs", Fault::Fail);
        scenario.jobs_take(minutes(8));
        let job = scenario.queue();
        let mut records = scenario.records(GITHUB).into_iter();
        let cancelled =
            records.find_map(|item| Some(item.with(Job::try_from(item.value.clone()).ok()?))).unwrap();
        let naming = Job { runner: Some(spare.runner.name.clone()), ..cancelled.value };
        let item =
            Stored { version: cancelled.version + 1, written_at: scenario.now(), value: naming.into() };
        scenario.ports().store.put(GITHUB, item).await.unwrap();

        scenario.pass(minutes(7)).await;
        assert!(!scenario.calls("/actions/runners/").is_empty(), "the forge was asked");
        scenario.heal();
        scenario.finish(&[job]).await;
        assert_eq!((scenario.jobs_of_tasks(), scenario.calls("ecs:StopTask")), (vec![Some(job)], vec![]));
    });
}

#[test]
fn a_runner_that_stays_up_after_it_is_deregistered_has_its_task_stopped() {
    on(GITHUB, "", async |scenario| {
        scenario.misbehave(1, Misbehaviour::IgnoresDeregistration);
        let spare = scenario.spare_runner().await;
        scenario.until("it is retired", minutes(6), |_| !scenario.is_registered(&spare)).await;

        scenario.until("it is stopped", seconds(15), |world| world.tasks()[0].stop_reason.is_some()).await;
    });
}

#[test]
fn a_task_whose_container_has_exited_is_left_to_ecs_however_long_that_takes() {
    on_both("", async |scenario| {
        scenario.set(|conditions| conditions.stop_time = minutes(3)..minutes(3));
        scenario.finish(&scenario.queue_many(5)).await;
        scenario.spare_runner().await;
        scenario.finish(&[]).await;

        assert_eq!(scenario.calls("ecs:StopTask"), []);
    });
}

#[test]
fn a_runner_that_stays_up_after_github_itself_removed_it_has_its_task_stopped() {
    on(GITHUB, "", async |scenario| {
        scenario.misbehave(1, Misbehaviour::IgnoresDeregistration);
        let spare = scenario.spare_runner().await;
        scenario.forge(GITHUB, |forge, now| forge.delete_runner(spare.registration.unwrap(), now));

        // The runner's own backstop would end the task only after seven minutes, and without a StopTask.
        let is_stopped = |_: &_| scenario.tasks()[0].stop_reason.is_some();
        scenario.until("it is stopped", minutes(5) + seconds(30), is_stopped).await;
    });
}
