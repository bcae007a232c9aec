//! These scenarios cover warm runners and pre-warming.

use muster_core::model::runner::Purpose;
use muster_core::time::{Time, hours, minutes, seconds};

use crate::scenario::{GITEA, GITHUB, LABELS, ONE_BOOT, ONE_STOP, REPO, Scenario, on, on_both};

const PREWARM: &str = "prewarm = { branches = ['main'] }";

fn idle_runners(scenario: &Scenario) -> usize {
    let tasks = scenario.live_tasks();
    let waiting = tasks.iter().filter(|task| task.registration.is_some() && task.job.is_none());
    waiting.filter(|task| task.stop_cause.is_none()).count()
}

#[test]
fn warm_runners_take_jobs_at_once_and_are_refilled() {
    on_both("scope = 'organization'\nwarm_runners = 2", async |scenario| {
        let mut jobs = Vec::new();
        for _ in 0..5 {
            scenario.until("two are warm", ONE_BOOT, |_| idle_runners(scenario) == 2).await;
            jobs.push(scenario.queue());
            scenario.starts_within(seconds(3), &jobs).await;
        }

        scenario.finish(&jobs).await;
        assert_eq!((scenario.tasks().len(), idle_runners(scenario)), (7, 2));
    });
}

#[test]
fn warm_runners_are_relieved_before_they_idle_out() {
    on_both("scope = 'organization'\nwarm_runners = 2", async |scenario| {
        scenario.set(|conditions| conditions.boot_time = seconds(60)..seconds(60));
        scenario.pass(ONE_BOOT).await;
        for _ in 0..3600 {
            let idle = idle_runners(scenario);
            assert!((2..=4).contains(&idle), "{idle} at {}", scenario.now());
            scenario.pass(seconds(1)).await;
        }

        assert_eq!(scenario.tasks().len(), 10, "two for each quarter of an hour, and the next two");
        scenario.finish(&[]).await;
    });
}

#[test]
fn warm_runners_keep_to_their_schedule_in_its_time_zone() {
    let pool = "scope = 'organization'\nwarm_runners = 1\n\
                warm_schedule = { days = 'mon', from = '02:00', to = '03:00', time_zone = 'Europe/Berlin' }";
    on_both(pool, async |scenario| {
        // The world begins on a Monday, at 01:00 in Berlin.
        let opens = scenario.now() + hours(1);
        scenario.pass(hours(3)).await;

        let tasks = scenario.tasks();
        assert!((opens..opens + minutes(1)).contains(&tasks[0].launched_at));
        let last = tasks.last().unwrap();
        assert!(last.launched_at < opens + hours(1));
        assert!(Time::from(last.stopped_at.unwrap()) > opens + hours(1));
        scenario.finish(&[]).await;
    });
}

#[test]
fn warm_runners_count_toward_the_cap_and_are_refilled_only_when_no_job_waits() {
    on_both("scope = 'organization'\nwarm_runners = 2\nmax_runners = 3", async |scenario| {
        scenario.pass(ONE_BOOT).await;
        let jobs = scenario.queue_many(9);
        scenario.finish(&jobs).await;

        let warm = Vec::from_iter(scenario.tasks().iter().map(|task| task.runner.purpose == Purpose::Warm));
        assert_eq!(
            warm[3..],
            [false, false, false, false, false, false, true, true],
            "after the first three"
        );
        assert_eq!(scenario.most_tasks_at_once(), 3);
    });
}

#[test]
fn warm_runners_give_way_to_a_job_that_they_cannot_serve() {
    // On Gitea, retiring a runner early could race with a job's assignment, so the cap must leave room for
    // one more runner.
    for (forge, cap) in [(GITHUB, 2), (GITEA, 3)] {
        let pool = format!("scope = 'organization'\nwarm_runners = 2\nmax_runners = {cap}\nmax_cpu = 8");
        on(forge, &pool, async |scenario| {
            scenario.pass(minutes(2)).await;
            let job = scenario.queue_in(REPO, &["fargate", "cpu-8"]);
            scenario.starts_within(ONE_STOP + ONE_BOOT, &[job]).await;
            scenario.finish(&[job]).await;
            assert_eq!(scenario.task_of(job).runner.size.cpu, 8 * 1024);
        });
    }
}

#[test]
fn a_push_warms_one_runner_which_its_job_takes_at_once() {
    on_both(PREWARM, async |scenario| {
        scenario.announce_push(scenario.name, REPO, "topic");
        scenario.pass(seconds(5)).await;
        assert_eq!(scenario.tasks().len(), 0);
        for _ in 0..3 {
            scenario.announce_push(scenario.name, REPO, "main");
            scenario.pass(seconds(40)).await;
        }
        let job = scenario.queue();

        scenario.starts_within(seconds(3), &[job]).await;
        scenario.finish(&[job]).await;
        assert_eq!(scenario.jobs_of_tasks(), [Some(job)]);
    });
}

#[test]
fn a_prewarmed_runner_stands_in_for_one_job_and_no_more() {
    for gap in [0, 1, 20, 90] {
        on_both(PREWARM, async |scenario| {
            scenario.announce_push(scenario.name, REPO, "main");
            scenario.pass(seconds(gap)).await;
            let jobs = scenario.queue_many(3);

            scenario.starts_within(ONE_BOOT, &jobs).await;
            scenario.finish(&jobs).await;
            assert_eq!(scenario.tasks().len(), 3);
        });
    }
}

#[test]
fn a_runner_prewarmed_in_one_repository_is_not_counted_on_in_another() {
    on(GITHUB, &format!("{PREWARM}\nmax_runners = 1"), async |scenario| {
        scenario.add_repo("acme/gadgets");
        scenario.announce_push(scenario.name, REPO, "main");
        scenario.pass(minutes(2)).await;
        let job = scenario.queue_in("acme/gadgets", LABELS);

        scenario.starts_within(seconds(30) + ONE_BOOT, &[job]).await;
        scenario.finish(&[job]).await;
        assert_eq!(scenario.jobs_of_tasks(), [None, Some(job)]);
    });
}

#[test]
fn a_warm_runner_takes_a_job_that_names_the_labels_which_its_pool_implies() {
    on_both("scope = 'organization'\nwarm_runners = 1", async |scenario| {
        scenario.pass(minutes(3)).await;
        let job = scenario.queue_in(REPO, &["self-hosted", "linux", "x64", "fargate"]);

        scenario.starts_within(seconds(5), &[job]).await;
    });
}
