//! These scenarios cover runner sizes, Spot, fair shares and the spend limit.

use muster_core::planner::Wait;
use muster_core::time::{Time, hours, minutes, seconds};
use muster_sandbox::forge::{JobState, RunSpec};
use muster_sim::{Fault, Misbehaviour, Outage};

use crate::scenario::{
    GITEA, GITHUB, LABELS, ONE_BOOT, ONE_STOP, OTHER_REPO, REPO, Scenario, assert_says, config, on, on_both,
    with_config,
};

/// With these settings a task costs 1 an hour, and the world begins two hours before midnight.
const SPEND: &str = "[spend]\ndaily_limit = 1\ntime_zone = 'America/Noronha'\n\
                     prices = { vcpu = 0.5, memory_gb = 0, public_ip = 0 }\n";

fn on_spot(scenario: &Scenario) -> Vec<bool> {
    scenario.tasks().iter().map(|task| task.runner.spot).collect()
}

#[test]
fn each_job_gets_a_task_of_its_own_size_and_one_over_the_limit_gets_a_reason() {
    on(GITHUB, "max_cpu = 8", async |scenario| {
        let jobs = ["cpu-3", "Memory-12GB", "cpu-16"].map(|size| scenario.queue_in(REPO, &["fargate", size]));
        scenario.starts_within(ONE_BOOT, &jobs[..2]).await;

        let sizes = [jobs[0], jobs[1]].map(|job| scenario.task_of(job).runner.size);
        assert_eq!(sizes.map(|size| (size.cpu / 1024, size.memory_mib / 1024)), [(4, 8), (2, 12)]);
        assert_eq!(scenario.why(jobs[2]).await.code, "too_large");
        scenario.cancel(jobs[2]);
        scenario.finish(&jobs[..2]).await;
        assert_eq!(scenario.tasks().len(), 2);
    });
}

#[test]
fn without_spot_capacity_jobs_start_on_demand_at_once_and_spot_is_tried_again_later() {
    on_both("spot = true", async |scenario| {
        scenario.begin_outage(Outage::Spot);
        let mut jobs = scenario.queue_many(5);
        scenario.pass(seconds(5)).await;
        assert_eq!(on_spot(scenario), [false; 5]);
        assert_eq!(scenario.status().await.faults, []);

        scenario.end_outages();
        scenario.pass(minutes(5)).await;
        jobs.push(scenario.queue());
        scenario.finish(&jobs).await;
        assert_eq!(on_spot(scenario)[5..], [true]);
    });
}

#[test]
fn three_interruptions_pause_spot_for_half_an_hour_and_why_names_the_cause() {
    on(GITHUB, "spot = true", async |scenario| {
        scenario.misbehave(3, Misbehaviour::InterruptedAfter(seconds(90)));
        let mut interrupted = Vec::new();
        for _ in 0..3 {
            assert_eq!(scenario.status().await.pools[0].spot_paused_until, None);
            interrupted.push(scenario.queue());
            scenario.pass(minutes(3)).await;
        }
        assert_eq!(scenario.why(interrupted[0]).await.code, "spot_interrupted");
        assert!(scenario.status().await.pools[0].spot_paused_until.is_some());

        scenario.pass(minutes(27)).await;
        let during = scenario.queue();
        scenario.pass(minutes(3)).await;
        let after = scenario.queue();
        scenario.finish(&[during, after]).await;
        assert_eq!(on_spot(scenario), [true, true, true, false, true]);
    });
}

#[test]
fn a_task_that_spot_takes_back_while_it_boots_is_replaced() {
    on_both("spot = true", async |scenario| {
        scenario.misbehave(3, Misbehaviour::InterruptedAfter(seconds(10)));
        let jobs = scenario.queue_many(3);

        scenario.starts_within(seconds(10) + ONE_STOP + ONE_BOOT, &jobs).await;
        scenario.finish(&jobs).await;
        assert_eq!(scenario.tasks().len(), 6);
    });
}

#[test]
fn with_fair_shares_a_large_matrix_delays_another_repository_by_at_most_one_freed_place() {
    on_both("fair_share = true", async |scenario| {
        scenario.add_repo(OTHER_REPO);
        scenario.queue_many(256);
        scenario.pass(seconds(30)).await;
        let job = scenario.queue_in(OTHER_REPO, LABELS);

        scenario.starts_within(minutes(5), &[job]).await;
        let earlier_tasks = scenario.jobs_of_tasks().iter().position(|taken| *taken == Some(job));
        assert!(matches!(earlier_tasks, Some(10 | 11)), "{:?}", scenario.jobs_of_tasks());
    });
}

#[test]
fn with_fair_shares_two_busy_repositories_take_turns() {
    on_both("max_runners = 1\nfair_share = true", async |scenario| {
        scenario.add_repo(OTHER_REPO);
        let first = scenario.queue_many(4);
        scenario.pass(seconds(10)).await;
        let second = scenario.start(OTHER_REPO, RunSpec::matrix(4, LABELS));

        scenario.finish(&[first.as_slice(), &second].concat()).await;
        let in_turn = first.iter().zip(&second).flat_map(|(first, second)| [Some(*first), Some(*second)]);
        assert_eq!(scenario.jobs_of_tasks(), Vec::from_iter(in_turn));
    });
}

#[test]
fn a_repository_at_its_own_cap_leaves_the_rest_of_the_pool_to_others() {
    on_both("max_runners_per_repo = 3", async |scenario| {
        scenario.add_repo(OTHER_REPO);
        let mut jobs = scenario.queue_many(8);
        scenario.pass(seconds(10)).await;
        let held_back = jobs.iter().filter(|job| scenario.wait_of(**job) == Some(Wait::RepoFull)).count();
        assert_eq!((scenario.tasks().len(), held_back), (3, 5));

        jobs.push(scenario.queue_in(OTHER_REPO, LABELS));
        scenario.starts_within(ONE_BOOT, &jobs[8..]).await;
        scenario.finish(&jobs).await;
        assert_eq!(scenario.tasks().len(), 9);
    });
}

#[test]
fn the_spend_limit_holds_across_two_forges_lets_running_jobs_finish_and_lifts_at_midnight() {
    let both = config(GITHUB, SPEND) + &config(GITEA, "").replace("pools.linux", "pools.small");
    with_config(GITHUB, &both, async |scenario| {
        let midnight = scenario.now() + hours(2);
        scenario.forge(GITEA, |forge, _| forge.add_repo(REPO));
        let on_gitea = || scenario.push(GITEA, REPO, RunSpec::matrix(1, LABELS)).1[0];
        scenario.jobs_take(minutes(45));
        let early = [scenario.queue(), on_gitea()];
        assert_eq!(scenario.next_metrics().await.spend_limit_reached, Some(0));
        scenario.pass(minutes(29)).await;

        let late = [scenario.queue(), on_gitea()];
        assert_eq!(scenario.next_metrics().await.spend_limit_reached, Some(1));
        let verdict = scenario.why(late[0]).await;
        assert_eq!((verdict.code.as_str(), verdict.retry_at), ("spend_limit", Some(midnight)));
        assert_says(&verdict.summary, "spend of 1.1");
        assert_eq!(scenario.state_of(early[0]), JobState::Running);

        scenario.jobs_take(minutes(1));
        scenario.finish(&[early[0], late[0]]).await;
        let tasks = scenario.tasks();
        assert_eq!(Vec::from_iter(tasks.iter().map(|task| task.exit_code)), [Some(0); 4]);
        let in_the_first_minute = |at: Time| (midnight..midnight + minutes(1)).contains(&at);
        assert!(tasks[2..].iter().all(|task| in_the_first_minute(task.launched_at)));
        assert_eq!(scenario.metrics().unwrap().spend_limit_reached, Some(0));
    });
}

#[test]
fn only_the_part_of_a_task_after_midnight_counts_against_the_new_day() {
    on(GITHUB, SPEND, async |scenario| {
        scenario.jobs_take(hours(2) + minutes(30));
        let overnight = scenario.queue();
        scenario.pass(hours(2) + minutes(40)).await;
        scenario.jobs_take(minutes(35));
        let morning = scenario.queue();
        scenario.starts_within(ONE_BOOT, &[morning]).await;

        scenario.finish(&[overnight, morning]).await;
        let refused = scenario.queue();
        scenario.pass(minutes(2)).await;
        assert!(matches!(scenario.wait_of(refused), Some(Wait::SpendLimit { .. })));
    });
}

#[test]
fn a_launch_that_is_throttled_a_few_times_keeps_its_registration() {
    on_both("", async |scenario| {
        scenario.inject("ecs:RunTask", 6, Fault::Refuse("ThrottlingException: Rate exceeded"));
        scenario.record_calls();
        scenario.starts_within(seconds(10) + ONE_BOOT, &[scenario.queue()]).await;
        assert_eq!(scenario.calls(scenario.registering()).len(), 1);
    });
}

#[test]
fn long_size_labels_cannot_swell_the_ledger_until_nothing_launches() {
    on(GITHUB, "max_runners = 40\nmax_cpu = 8", async |scenario| {
        let with_labels = |count: usize, width: usize| {
            let sizes = Vec::from_iter((1..=count).map(|number| format!("cpu-0.{number:0width$}")));
            let labels = Vec::from_iter(sizes.iter().map(String::as_str).chain(["fargate"]));
            scenario.start(REPO, RunSpec::matrix(30, &labels))
        };
        let too_long = with_labels(99, 240);
        let longest_allowed = with_labels(64, 10);
        let plain = scenario.queue();

        scenario.starts_within(ONE_BOOT, &[longest_allowed, vec![plain]].concat()).await;
        assert_eq!((scenario.tasks().len(), scenario.why(too_long[0]).await.needs_attention), (31, true));
        scenario.cancel(too_long[0]);
    });
}
