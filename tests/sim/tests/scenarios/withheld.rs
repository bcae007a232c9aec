//! Jobs that the forge calls queued and gives to no runner.

use std::time::Duration;

use muster_core::facts::key;
use muster_core::job::Job;
use muster_core::plan::Wait;
use muster_core::time::{hours, minutes, seconds};
use muster_sandbox::forge::{JobId, JobSpec, JobState, RunSpec};
use muster_sim::{Misbehaviour, Mishap};

use crate::scene::{GITHUB, LABELS, ONE_BOOT, ONE_STOP, OTHER_REPO, REPO, Scene, assert_says, on, on_both};

/// Each trial boots and idles for a minute or more, and the next comes three minutes later.
const TRIALS_PER_HOUR: usize = 15;

fn withhold(scene: &Scene, count: usize) -> Vec<JobId> {
    scene.start(REPO, RunSpec::new((0..count).map(|_| JobSpec::new("build", LABELS).withheld())))
}

fn billed(scene: &Scene) -> Duration {
    scene.tasks().iter().map(|task| task.billed_time().unwrap()).sum()
}

#[test]
fn a_job_that_no_runner_is_given_gets_few_launches_and_is_called_unservable() {
    on_both("", async |scene| {
        let job = withhold(scene, 1)[0];
        let unservable = |_: &_| matches!(scene.wait_of(job), Some(Wait::Withheld { unservable: true, .. }));
        scene.until("it is held back", minutes(15), unservable).await;
        assert!(scene.tasks().len() <= 3, "{} launches", scene.tasks().len());
        if scene.name == GITHUB {
            let verdict = scene.why(job).await;
            assert_eq!(verdict.code, "unservable");
            assert_says(&verdict.next_step, "runner group");
        }

        scene.pass(hours(3)).await;
        assert!(scene.tasks().len() <= 3 + 3 * TRIALS_PER_HOUR, "{} launches", scene.tasks().len());
        assert_eq!(scene.status().await.faults, []);
        let other = scene.queue();
        scene.starts_within(ONE_BOOT, &[other]).await;
        scene.cancel(job);
        scene.finish(&[other]).await;
    });
}

#[test]
fn resume_tries_a_job_that_is_held_back_at_once() {
    on_both("", async |scene| {
        let job = withhold(scene, 1)[0];
        scene.pass(minutes(30)).await;
        let far_off = |_: &_| {
            let retry_at = Some(scene.now() + minutes(2));
            scene.live_tasks().is_empty()
                && matches!(scene.wait_of(job), Some(Wait::Withheld { retry_at: at, .. }) if at > retry_at)
        };
        scene.until("its next trial is far off", minutes(10), far_off).await;

        scene.switch("linux", "running").await;
        // A scheduled pass may hold the lease just then.
        scene.until("a runner is launched", seconds(5), |_| scene.live_tasks().len() == 1).await;
    });
}

#[test]
fn a_withheld_matrix_larger_than_the_pool_gives_way_to_another_repository() {
    for arrives_after in [1, 30, 60, 90, 600].map(seconds) {
        on_both("", async |scene| {
            scene.on_forge(|forge| forge.add_repo(OTHER_REPO));
            withhold(scene, 30);
            scene.pass(arrives_after).await;
            let job = scene.queue_in(OTHER_REPO, LABELS);

            // Gitea's runners cannot be taken away safely, so there they first have to boot and idle out.
            let delay = if scene.name == GITHUB { minutes(1) } else { minutes(2) };
            scene.starts_within(delay + ONE_BOOT, &[job]).await;
        });
    }
}

#[test]
fn a_matrix_with_max_parallel_is_billed_under_one_and_a_half_times_its_work() {
    for (cap, job_time) in [(10, minutes(1)), (10, minutes(5)), (10, minutes(30)), (60, minutes(5))] {
        let bill = |spec: RunSpec| {
            let mut total = Duration::ZERO;
            on(GITHUB, &format!("max_runners = {cap}"), async |scene| {
                scene.jobs_take(job_time);
                let jobs = scene.start(REPO, spec);
                scene.starts_within((job_time + ONE_BOOT) * 10, &jobs).await;
                scene.finish(&jobs).await;
                total = billed(scene);
            });
            total
        };
        let (limited, free) =
            (bill(RunSpec::matrix(20, LABELS).max_parallel(2)), bill(RunSpec::matrix(20, LABELS)));
        println!("cap {cap}, jobs of {job_time:?}: {limited:.0?} against {free:.0?} without max-parallel");

        // Its work is what the same jobs are billed when the forge holds none back, boots included.
        assert!(limited < free.mul_f64(1.5), "{limited:?} against {free:?}");
        // Boots and stops alone make short jobs cost more than that, but long ones stay under it by their steps too.
        assert!(job_time < minutes(30) || limited < (job_time * 20).mul_f64(1.5), "{limited:?}");
    }
}

#[test]
fn a_matrix_with_max_parallel_delays_another_repository_by_under_a_minute() {
    for arrives_after in [1, 20, 45, 70, 100, 400].map(seconds) {
        on(GITHUB, "", async |scene| {
            scene.on_forge(|forge| forge.add_repo(OTHER_REPO));
            scene.start(REPO, RunSpec::matrix(20, LABELS).max_parallel(2));
            scene.pass(arrives_after).await;
            let (job, queued_at) = (scene.queue_in(OTHER_REPO, LABELS), scene.now());

            scene.starts_within(minutes(1) + ONE_BOOT, &[job]).await;
            let delay = scene.task_of(job).launched_at.since(queued_at);
            println!("queued after {arrives_after:?}: delayed by {delay:.0?}");
            assert!(delay < minutes(1));
        });
    }
}

#[test]
fn each_job_that_max_parallel_releases_gets_a_runner_at_once() {
    on(GITHUB, "", async |scene| {
        scene.jobs_take(minutes(3));
        let jobs = scene.start(REPO, RunSpec::matrix(12, LABELS).max_parallel(1));
        scene.starts_within(ONE_BOOT, &jobs[..1]).await;

        for job in &jobs[1..] {
            scene.starts_within(minutes(3) + ONE_BOOT, &[*job]).await;
        }
    });
}

#[test]
fn a_job_left_queued_in_a_finished_run_gets_one_runner_at_most_and_why_says_so() {
    on(GITHUB, "", async |scene| {
        scene.stop_schedule();
        let job = scene.queue();
        scene.pass(seconds(5)).await;
        let run = scene.run_of(job);
        scene.forge(GITHUB, |forge, now| forge.fail_run_at_startup(run, now));
        scene.pass(minutes(30)).await;

        assert_eq!((scene.tasks().len(), scene.why(job).await.code.as_str()), (1, "run_finished"));
    });
}

#[test]
fn the_runners_of_runs_that_wait_for_their_concurrency_group_give_way_within_a_minute() {
    on(GITHUB, "", async |scene| {
        scene.on_forge(|forge| forge.add_repo(OTHER_REPO));
        scene.jobs_take(minutes(5));
        let runs = [(); 4].map(|()| scene.start(REPO, RunSpec::matrix(3, LABELS).concurrency("deploy")));
        scene.pass(ONE_BOOT).await;
        let idle = Vec::from_iter(scene.live_tasks().into_iter().filter(|task| task.job.is_none()));
        assert_eq!(idle.len(), 7, "they fill the pool");

        let other = scene.queue_in(OTHER_REPO, LABELS);
        scene
            .until("they are retired", minutes(1), |_| !idle.iter().any(|task| scene.is_registered(task)))
            .await;
        scene.starts_within(ONE_STOP + ONE_BOOT, &[other]).await;
        for pair in runs.windows(2) {
            let is_over = |_: &_| pair[0].iter().all(|job| scene.state_of(*job) > JobState::Running);
            scene.until("a run is over", minutes(6), is_over).await;
            // One trial finds that the next run is released, and earns the runners for its other jobs.
            let took = scene.starts_within(minutes(1) + ONE_BOOT * 2, &pair[1]).await;
            println!("the next run had its runners after {took:.0?}");
        }
        scene.finish(&runs.concat()).await;
    });
}

#[test]
fn once_runners_stop_claiming_jobs_falsely_the_backlog_starts_one_boot_after_the_first() {
    on_both("max_runners = 40", async |scene| {
        scene.misbehave_in(REPO, Some(Misbehaviour::ClaimsAJob));
        let jobs: Vec<_> = (0..30).map(|_| scene.queue()).collect();
        scene.pass(minutes(30)).await;
        scene.misbehave_in(REPO, None);

        scene.starts_within(minutes(7), &jobs[..1]).await;
        scene.starts_within(ONE_BOOT, &jobs).await;
    });
}

#[test]
fn a_released_backlog_of_one_job_runs_starts_within_a_few_boots() {
    on(GITHUB, "max_runners = 40", async |scene| {
        scene.jobs_take(minutes(10));
        scene.misbehave_in(REPO, Some(Misbehaviour::Deaf));
        let jobs: Vec<_> = (0..20).map(|_| scene.queue()).collect();
        scene.pass(minutes(30)).await;
        scene.misbehave_in(REPO, None);

        scene.starts_within(minutes(7), &jobs[..1]).await;
        scene.starts_within(ONE_BOOT * 3, &jobs).await;
    });
}

#[test]
fn a_job_that_ends_while_its_run_is_being_read_is_not_taken_for_one_that_was_left_behind() {
    on(GITHUB, "", async |scene| {
        scene.stop_schedule();
        scene.misbehave(1, Misbehaviour::Deaf);
        scene.inject("/actions/jobs/", 1, Mishap::Stall(seconds(4)));
        let job = scene.queue();
        scene.until("the job is being read", minutes(2), |_| !scene.calls("/actions/jobs/").is_empty()).await;
        scene.pass(seconds(1)).await;
        scene.lose_webhooks(true);
        scene.cancel(job);

        scene.pass(seconds(10)).await;
        let record = scene.record::<Job>(GITHUB, &key::job(job)).unwrap();
        assert_eq!(record.conclusion.as_deref(), Some("cancelled"));
    });
}

#[test]
fn each_run_that_a_concurrency_group_releases_costs_few_unused_runners() {
    on(GITHUB, "max_runners = 100", async |scene| {
        scene.jobs_take(minutes(3));
        let runs =
            [8, 1].repeat(6).into_iter().map(|size| RunSpec::matrix(size, LABELS).concurrency("deploy"));
        let jobs: Vec<_> = runs.flat_map(|run| scene.start(REPO, run)).collect();
        scene.pass(minutes(3)).await;
        let first_tries = scene.tasks().len();

        scene.finish(&jobs).await;
        let unused = scene.tasks()[first_tries..].iter().filter(|task| task.job.is_none()).count();
        assert!(unused <= 2 * 12, "{unused} unused runners for 12 runs");
    });
}
