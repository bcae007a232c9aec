//! Warm runners and pre-warming.

use muster_core::runner::Purpose;
use muster_core::time::{Time, hours, minutes, seconds};

use crate::scene::{GITEA, GITHUB, LABELS, ONE_BOOT, ONE_STOP, REPO, Scene, on, on_both};

const PREWARM: &str = "prewarm = { branches = ['main'] }";

fn idle_runners(scene: &Scene) -> usize {
    let tasks = scene.live_tasks();
    let waiting = tasks.iter().filter(|task| task.registration.is_some() && task.job.is_none());
    waiting.filter(|task| task.ecs.stop_code.is_none()).count()
}

#[test]
fn warm_runners_take_jobs_at_once_and_are_refilled() {
    on_both("scope = 'organization'\nwarm_runners = 2", async |scene| {
        let mut jobs = Vec::new();
        for _ in 0..5 {
            scene.until("two are warm", ONE_BOOT, |_| idle_runners(scene) == 2).await;
            jobs.push(scene.queue());
            scene.starts_within(seconds(3), &jobs).await;
        }

        scene.finish(&jobs).await;
        assert_eq!((scene.tasks().len(), idle_runners(scene)), (7, 2));
    });
}

#[test]
fn warm_runners_are_relieved_before_they_idle_out() {
    on_both("scope = 'organization'\nwarm_runners = 2", async |scene| {
        scene.set(|conditions| conditions.boot_time = seconds(60)..seconds(60));
        scene.pass(ONE_BOOT).await;
        for _ in 0..3600 {
            assert!((2..=4).contains(&idle_runners(scene)), "{} at {}", idle_runners(scene), scene.now());
            scene.pass(seconds(1)).await;
        }

        assert_eq!(scene.tasks().len(), 10, "two for each quarter of an hour, and the next two");
        scene.finish(&[]).await;
    });
}

#[test]
fn warm_runners_keep_to_their_schedule_in_its_time_zone() {
    let pool = "scope = 'organization'\nwarm_runners = 1\n\
                warm_schedule = { days = 'mon', from = '02:00', to = '03:00', time_zone = 'Europe/Berlin' }";
    on_both(pool, async |scene| {
        // The world begins on a Monday, at 01:00 in Berlin.
        let opens = scene.now() + hours(1);
        scene.pass(hours(3)).await;

        let tasks = scene.tasks();
        assert!((opens..opens + minutes(1)).contains(&tasks[0].launched_at));
        let last = tasks.last().unwrap();
        assert!(last.launched_at < opens + hours(1));
        assert!(Time::from(last.ecs.stopped_at.unwrap()) > opens + hours(1));
        scene.finish(&[]).await;
    });
}

#[test]
fn warm_runners_count_toward_the_cap_and_are_refilled_only_when_no_job_waits() {
    on_both("scope = 'organization'\nwarm_runners = 2\nmax_runners = 3", async |scene| {
        scene.pass(ONE_BOOT).await;
        let jobs = scene.queue_many(9);
        scene.finish(&jobs).await;

        let warm = Vec::from_iter(scene.tasks().iter().map(|task| task.runner.purpose == Purpose::Warm));
        assert_eq!(
            warm[3..],
            [false, false, false, false, false, false, true, true],
            "after the first three"
        );
        assert_eq!(scene.most_tasks_at_once(), 3);
    });
}

#[test]
fn warm_runners_give_way_to_a_job_that_they_cannot_serve() {
    // On Gitea retiring a runner early could race an assignment, so the config must leave a place.
    for (forge, cap) in [(GITHUB, 2), (GITEA, 3)] {
        on(
            forge,
            &format!("scope = 'organization'\nwarm_runners = 2\nmax_runners = {cap}\nmax_cpu = 8"),
            async |scene| {
                scene.pass(minutes(2)).await;
                let job = scene.queue_in(REPO, &["fargate", "cpu-8"]);
                scene.starts_within(ONE_STOP + ONE_BOOT, &[job]).await;
                scene.finish(&[job]).await;
                assert_eq!(scene.task_of(job).runner.size.cpu, 8 * 1024);
            },
        );
    }
}

#[test]
fn a_push_warms_one_runner_which_its_job_takes_at_once() {
    on_both(PREWARM, async |scene| {
        scene.announce_push(scene.name, REPO, "topic");
        scene.pass(seconds(5)).await;
        assert_eq!(scene.tasks().len(), 0);
        for _ in 0..3 {
            scene.announce_push(scene.name, REPO, "main");
            scene.pass(seconds(40)).await;
        }
        let job = scene.queue();

        scene.starts_within(seconds(3), &[job]).await;
        scene.finish(&[job]).await;
        assert_eq!(scene.jobs_of_tasks(), [Some(job)]);
    });
}

#[test]
fn a_prewarmed_runner_stands_in_for_one_job_and_no_more() {
    for gap in [0, 1, 20, 90] {
        on_both(PREWARM, async |scene| {
            scene.announce_push(scene.name, REPO, "main");
            scene.pass(seconds(gap)).await;
            let jobs = scene.queue_many(3);

            scene.starts_within(ONE_BOOT, &jobs).await;
            scene.finish(&jobs).await;
            assert_eq!(scene.tasks().len(), 3);
        });
    }
}

#[test]
fn a_runner_prewarmed_in_one_repository_is_not_counted_on_in_another() {
    on(GITHUB, &format!("{PREWARM}\nmax_runners = 1"), async |scene| {
        scene.on_forge(|forge| forge.add_repo("acme/gadgets"));
        scene.announce_push(scene.name, REPO, "main");
        scene.pass(minutes(2)).await;
        let job = scene.queue_in("acme/gadgets", LABELS);

        scene.starts_within(seconds(30) + ONE_BOOT, &[job]).await;
        scene.finish(&[job]).await;
        assert_eq!(scene.jobs_of_tasks(), [None, Some(job)]);
    });
}

#[test]
fn a_warm_runner_takes_a_job_that_names_the_labels_which_its_pool_implies() {
    on_both("scope = 'organization'\nwarm_runners = 1", async |scene| {
        scene.pass(minutes(3)).await;
        let job = scene.queue_in(REPO, &["self-hosted", "linux", "x64", "fargate"]);

        scene.starts_within(seconds(5), &[job]).await;
    });
}
