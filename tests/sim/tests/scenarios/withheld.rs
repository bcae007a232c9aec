//! These scenarios cover jobs that the forge reports as queued but gives to no runner.

use std::time::Duration;

use muster_core::planner::Wait;
use muster_core::time::{hours, minutes, seconds};
use muster_sandbox::forge::{JobId, JobSpec, JobState, RunSpec};
use muster_sim::{Fault, Misbehaviour, billed_time};

use crate::scenario::{
    GITHUB, LABELS, ONE_BOOT, ONE_STOP, OTHER_REPO, REPO, Scenario, assert_says, on, on_both,
};

/// Each trial boots and idles for a minute or more, and the next comes three minutes later.
const TRIALS_PER_HOUR: usize = 15;

fn withhold(scenario: &Scenario, count: usize) -> Vec<JobId> {
    scenario.start(REPO, RunSpec::new((0..count).map(|_| JobSpec::new("build", LABELS).withheld())))
}

fn billed(scenario: &Scenario) -> Duration {
    scenario.tasks().iter().map(|task| billed_time(task).unwrap()).sum()
}

#[test]
fn a_job_that_no_runner_is_given_gets_few_launches_and_is_called_unservable() {
    on_both("", async |scenario| {
        let job = withhold(scenario, 1)[0];
        let unservable =
            |_: &_| matches!(scenario.wait_of(job), Some(Wait::Withheld { unservable: true, .. }));
        scenario.until("it is held back", minutes(15), unservable).await;
        assert!(scenario.tasks().len() <= 3, "{} launches", scenario.tasks().len());
        if scenario.name == GITHUB {
            let verdict = scenario.why(job).await;
            assert_eq!(verdict.code, "unservable");
            assert_says(&verdict.next_step, "runner group");
        }

        scenario.pass(hours(3)).await;
        assert!(scenario.tasks().len() <= 3 + 3 * TRIALS_PER_HOUR, "{} launches", scenario.tasks().len());
        assert_eq!(scenario.status().await.faults, []);
        let other = scenario.queue();
        scenario.starts_within(ONE_BOOT, &[other]).await;
        scenario.cancel(job);
        scenario.finish(&[other]).await;
    });
}

#[test]
fn resume_tries_a_job_that_is_held_back_at_once() {
    on_both("", async |scenario| {
        let job = withhold(scenario, 1)[0];
        scenario.pass(minutes(30)).await;
        let far_off = |_: &_| {
            let retry_at = Some(scenario.now() + minutes(2));
            scenario.live_tasks().is_empty()
                && matches!(scenario.wait_of(job), Some(Wait::Withheld { retry_at: at, .. }) if at > retry_at)
        };
        scenario.until("its next trial is far off", minutes(10), far_off).await;

        scenario.switch("linux", "running").await;
        // The launch may be delayed, because a scheduled pass can hold the planner's lease at this moment.
        scenario.until("a runner is launched", seconds(5), |_| scenario.live_tasks().len() == 1).await;
    });
}

#[test]
fn a_withheld_matrix_larger_than_the_pool_gives_way_to_another_repository() {
    for arrives_after in [1, 30, 60, 90, 600].map(seconds) {
        on_both("", async |scenario| {
            scenario.add_repo(OTHER_REPO);
            withhold(scenario, 30);
            scenario.pass(arrives_after).await;
            let job = scenario.queue_in(OTHER_REPO, LABELS);

            // Gitea's runners cannot be taken away safely, so there they first have to boot and idle out.
            let delay = if scenario.name == GITHUB { minutes(1) } else { minutes(2) };
            scenario.starts_within(delay + ONE_BOOT, &[job]).await;
        });
    }
}

#[test]
fn a_matrix_with_max_parallel_is_billed_under_one_and_a_half_times_its_work() {
    for (cap, job_time) in [(10, minutes(1)), (10, minutes(5)), (10, minutes(30)), (60, minutes(5))] {
        let bill = |spec: RunSpec| {
            let mut total = Duration::ZERO;
            on(GITHUB, &format!("max_runners = {cap}"), async |scenario| {
                scenario.jobs_take(job_time);
                let jobs = scenario.start(REPO, spec);
                scenario.starts_within((job_time + ONE_BOOT) * 10, &jobs).await;
                scenario.finish(&jobs).await;
                total = billed(scenario);
            });
            total
        };
        let limited = bill(RunSpec::matrix(20, LABELS).max_parallel(2));
        let free = bill(RunSpec::matrix(20, LABELS));
        println!("cap {cap}, jobs of {job_time:?}: {limited:.0?} against {free:.0?} without max-parallel");

        // The matrix's work is measured as the bill, boots included, when the forge holds no job back.
        assert!(limited < free.mul_f64(1.5), "{limited:?} against {free:?}");
        // Long jobs also stay under 1.5 times the duration of their steps. Short jobs cannot, because their
        // boots and stops alone cost more.
        assert!(job_time < minutes(30) || limited < (job_time * 20).mul_f64(1.5), "{limited:?}");
    }
}

#[test]
fn a_matrix_with_max_parallel_delays_another_repository_by_under_a_minute() {
    for arrives_after in [1, 20, 45, 70, 100, 400].map(seconds) {
        on(GITHUB, "", async |scenario| {
            scenario.add_repo(OTHER_REPO);
            scenario.start(REPO, RunSpec::matrix(20, LABELS).max_parallel(2));
            scenario.pass(arrives_after).await;
            let job = scenario.queue_in(OTHER_REPO, LABELS);
            let queued_at = scenario.now();

            scenario.starts_within(minutes(1) + ONE_BOOT, &[job]).await;
            let delay = scenario.task_of(job).launched_at.since(queued_at);
            println!("queued after {arrives_after:?}: delayed by {delay:.0?}");
            assert!(delay < minutes(1));
        });
    }
}

#[test]
fn each_job_that_max_parallel_releases_gets_a_runner_at_once() {
    on(GITHUB, "", async |scenario| {
        scenario.jobs_take(minutes(3));
        let jobs = scenario.start(REPO, RunSpec::matrix(12, LABELS).max_parallel(1));
        scenario.starts_within(ONE_BOOT, &jobs[..1]).await;

        for job in &jobs[1..] {
            scenario.starts_within(minutes(3) + ONE_BOOT, &[*job]).await;
        }
    });
}

#[test]
fn a_job_left_queued_in_a_finished_run_gets_one_runner_at_most_and_why_says_so() {
    on(GITHUB, "", async |scenario| {
        scenario.stop_schedule();
        let job = scenario.queue();
        scenario.pass(seconds(5)).await;
        let run = scenario.run_of(job);
        scenario.forge(GITHUB, |forge, now| forge.fail_run_at_startup(run, now));
        scenario.pass(minutes(30)).await;

        assert_eq!((scenario.tasks().len(), scenario.why(job).await.code.as_str()), (1, "run_finished"));
    });
}

#[test]
fn the_runners_of_runs_that_wait_for_their_concurrency_group_give_way_within_a_minute() {
    on(GITHUB, "", async |scenario| {
        scenario.add_repo(OTHER_REPO);
        scenario.jobs_take(minutes(5));
        let runs = [(); 4].map(|()| scenario.start(REPO, RunSpec::matrix(3, LABELS).concurrency("deploy")));
        scenario.pass(ONE_BOOT).await;
        let idle = Vec::from_iter(scenario.live_tasks().into_iter().filter(|task| task.job.is_none()));
        assert_eq!(idle.len(), 7, "they fill the pool");

        let other = scenario.queue_in(OTHER_REPO, LABELS);
        scenario
            .until("they are retired", minutes(1), |_| !idle.iter().any(|task| scenario.is_registered(task)))
            .await;
        scenario.starts_within(ONE_STOP + ONE_BOOT, &[other]).await;
        for pair in runs.windows(2) {
            let is_over = |_: &_| pair[0].iter().all(|job| scenario.state_of(*job) > JobState::Running);
            scenario.until("a run is over", minutes(6), is_over).await;
            // One trial runner shows that the next run is released, and Muster then launches for its other
            // jobs.
            let took = scenario.starts_within(minutes(1) + ONE_BOOT * 2, &pair[1]).await;
            println!("the next run had its runners after {took:.0?}");
        }
        scenario.finish(&runs.concat()).await;
    });
}

#[test]
fn once_runners_stop_claiming_jobs_falsely_the_backlog_starts_one_boot_after_the_first() {
    on_both("max_runners = 40", async |scenario| {
        scenario.misbehave_in(REPO, Some(Misbehaviour::ClaimsAJob));
        let jobs: Vec<_> = (0..30).map(|_| scenario.queue()).collect();
        scenario.pass(minutes(30)).await;
        scenario.misbehave_in(REPO, None);

        scenario.starts_within(minutes(7), &jobs[..1]).await;
        scenario.starts_within(ONE_BOOT, &jobs).await;
    });
}

#[test]
fn a_released_backlog_of_one_job_runs_starts_within_a_few_boots() {
    on(GITHUB, "max_runners = 40", async |scenario| {
        scenario.jobs_take(minutes(10));
        scenario.misbehave_in(REPO, Some(Misbehaviour::Deaf));
        let jobs: Vec<_> = (0..20).map(|_| scenario.queue()).collect();
        scenario.pass(minutes(30)).await;
        scenario.misbehave_in(REPO, None);

        scenario.starts_within(minutes(7), &jobs[..1]).await;
        scenario.starts_within(ONE_BOOT * 3, &jobs).await;
    });
}

#[test]
fn a_job_that_ends_while_its_run_is_being_read_is_not_taken_for_one_that_was_left_behind() {
    on(GITHUB, "", async |scenario| {
        scenario.stop_schedule();
        scenario.misbehave(1, Misbehaviour::Deaf);
        scenario.inject("/actions/jobs/", 1, Fault::Stall(seconds(4)));
        let job = scenario.queue();
        scenario
            .until("the job is being read", minutes(2), |_| !scenario.calls("/actions/jobs/").is_empty())
            .await;
        scenario.pass(seconds(1)).await;
        scenario.lose_webhooks(true);
        scenario.cancel(job);

        scenario.pass(seconds(10)).await;
        let record = scenario.job_record(job).unwrap();
        assert_eq!(record.conclusion.as_deref(), Some("cancelled"));
    });
}

#[test]
fn each_run_that_a_concurrency_group_releases_costs_few_unused_runners() {
    on(GITHUB, "max_runners = 100", async |scenario| {
        scenario.jobs_take(minutes(3));
        let runs =
            [8, 1].repeat(6).into_iter().map(|size| RunSpec::matrix(size, LABELS).concurrency("deploy"));
        let jobs: Vec<_> = runs.flat_map(|run| scenario.start(REPO, run)).collect();
        scenario.pass(minutes(3)).await;
        let first_tries = scenario.tasks().len();

        scenario.finish(&jobs).await;
        let unused = scenario.tasks()[first_tries..].iter().filter(|task| task.job.is_none()).count();
        assert!(unused <= 2 * 12, "{unused} unused runners for 12 runs");
    });
}
