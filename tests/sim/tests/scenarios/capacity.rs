//! Sizes, Spot, fair shares and the spend limit.

use muster_core::plan::Wait;
use muster_core::time::{Time, hours, minutes, seconds};
use muster_sandbox::forge::{JobState, RunSpec};
use muster_sim::{Misbehaviour, Mishap, Outage};

use crate::scene::{
    GITEA, GITHUB, LABELS, ONE_BOOT, ONE_STOP, OTHER_REPO, REPO, Scene, assert_says, config, on, on_both,
    with_config,
};

/// A task costs 1 an hour, and the world begins two hours before midnight.
const SPEND: &str = "[spend]\ndaily_limit = 1\ntime_zone = 'America/Noronha'\n\
                     prices = { vcpu = 0.5, memory_gb = 0, public_ip = 0 }\n";

fn on_spot(scene: &Scene) -> Vec<bool> {
    scene.tasks().iter().map(|task| task.runner.spot).collect()
}

#[test]
fn each_job_gets_a_task_of_its_own_size_and_one_over_the_limit_gets_a_reason() {
    on(GITHUB, "max_cpu = 8", async |scene| {
        let jobs = ["cpu-3", "Memory-12GB", "cpu-16"].map(|size| scene.queue_in(REPO, &["fargate", size]));
        scene.starts_within(ONE_BOOT, &jobs[..2]).await;

        let sizes = [jobs[0], jobs[1]].map(|job| scene.task_of(job).runner.size);
        assert_eq!(sizes.map(|size| (size.cpu / 1024, size.memory_mib / 1024)), [(4, 8), (2, 12)]);
        assert_eq!(scene.why(jobs[2]).await.code, "too_large");
        scene.cancel(jobs[2]);
        scene.finish(&jobs[..2]).await;
        assert_eq!(scene.tasks().len(), 2);
    });
}

#[test]
fn without_spot_capacity_jobs_start_on_demand_at_once_and_spot_is_tried_again_later() {
    on_both("spot = true", async |scene| {
        scene.set(|conditions| _ = conditions.outages.insert(Outage::Spot));
        let mut jobs = scene.queue_many(5);
        scene.pass(seconds(5)).await;
        assert_eq!(on_spot(scene), [false; 5]);
        assert_eq!(scene.status().await.faults, []);

        scene.set(|conditions| conditions.outages.clear());
        scene.pass(minutes(5)).await;
        jobs.push(scene.queue());
        scene.finish(&jobs).await;
        assert_eq!(on_spot(scene)[5..], [true]);
    });
}

#[test]
fn three_interruptions_pause_spot_for_half_an_hour_and_why_names_the_cause() {
    on(GITHUB, "spot = true", async |scene| {
        scene.misbehave(3, Misbehaviour::InterruptedAfter(seconds(90)));
        let mut interrupted = Vec::new();
        for _ in 0..3 {
            assert_eq!(scene.status().await.pools[0].spot_paused_until, None);
            interrupted.push(scene.queue());
            scene.pass(minutes(3)).await;
        }
        assert_eq!(scene.why(interrupted[0]).await.code, "spot_interrupted");
        assert!(scene.status().await.pools[0].spot_paused_until.is_some());

        scene.pass(minutes(27)).await;
        let during = scene.queue();
        scene.pass(minutes(3)).await;
        let after = scene.queue();
        scene.finish(&[during, after]).await;
        assert_eq!(on_spot(scene), [true, true, true, false, true]);
    });
}

#[test]
fn a_task_that_spot_takes_back_while_it_boots_is_replaced() {
    on_both("spot = true", async |scene| {
        scene.misbehave(3, Misbehaviour::InterruptedAfter(seconds(10)));
        let jobs = scene.queue_many(3);

        scene.starts_within(seconds(10) + ONE_STOP + ONE_BOOT, &jobs).await;
        scene.finish(&jobs).await;
        assert_eq!(scene.tasks().len(), 6);
    });
}

#[test]
fn with_fair_shares_a_large_matrix_delays_another_repository_by_at_most_one_freed_place() {
    on_both("fair_share = true", async |scene| {
        scene.on_forge(|forge| forge.add_repo(OTHER_REPO));
        scene.queue_many(256);
        scene.pass(seconds(30)).await;
        let job = scene.queue_in(OTHER_REPO, LABELS);

        scene.starts_within(minutes(5), &[job]).await;
        let earlier_tasks = scene.jobs_of_tasks().iter().position(|taken| *taken == Some(job));
        assert!(matches!(earlier_tasks, Some(10 | 11)), "{:?}", scene.jobs_of_tasks());
    });
}

#[test]
fn with_fair_shares_two_busy_repositories_take_turns() {
    on_both("max_runners = 1\nfair_share = true", async |scene| {
        scene.on_forge(|forge| forge.add_repo(OTHER_REPO));
        let first = scene.queue_many(4);
        scene.pass(seconds(10)).await;
        let second = scene.start(OTHER_REPO, RunSpec::matrix(4, LABELS));

        scene.finish(&[first.as_slice(), &second].concat()).await;
        let in_turn = first.iter().zip(&second).flat_map(|(first, second)| [Some(*first), Some(*second)]);
        assert_eq!(scene.jobs_of_tasks(), Vec::from_iter(in_turn));
    });
}

#[test]
fn a_repository_at_its_own_cap_leaves_the_rest_of_the_pool_to_others() {
    on_both("max_runners_per_repo = 3", async |scene| {
        scene.on_forge(|forge| forge.add_repo(OTHER_REPO));
        let mut jobs = scene.queue_many(8);
        scene.pass(seconds(10)).await;
        let held_back = jobs.iter().filter(|job| scene.wait_of(**job) == Some(Wait::RepoFull)).count();
        assert_eq!((scene.tasks().len(), held_back), (3, 5));

        jobs.push(scene.queue_in(OTHER_REPO, LABELS));
        scene.starts_within(ONE_BOOT, &jobs[8..]).await;
        scene.finish(&jobs).await;
        assert_eq!(scene.tasks().len(), 9);
    });
}

#[test]
fn the_spend_limit_holds_across_two_forges_lets_running_jobs_finish_and_lifts_at_midnight() {
    let both = config(GITHUB, SPEND) + &config(GITEA, "").replace("pools.linux", "pools.small");
    with_config(GITHUB, &both, async |scene| {
        let midnight = scene.now() + hours(2);
        scene.forge(GITEA, |forge, _| forge.add_repo(REPO));
        let on_gitea = || scene.push(GITEA, REPO, RunSpec::matrix(1, LABELS)).1[0];
        scene.jobs_take(minutes(45));
        let early = [scene.queue(), on_gitea()];
        assert_eq!(scene.next_metrics().await.spend_limit_reached, Some(0));
        scene.pass(minutes(29)).await;

        let late = [scene.queue(), on_gitea()];
        assert_eq!(scene.next_metrics().await.spend_limit_reached, Some(1));
        let verdict = scene.why(late[0]).await;
        assert_eq!((verdict.code.as_str(), verdict.retry_at), ("spend_limit", Some(midnight)));
        assert_says(&verdict.summary, "spend of 1.1");
        assert_eq!(scene.state_of(early[0]), JobState::Running);

        scene.jobs_take(minutes(1));
        scene.finish(&[early[0], late[0]]).await;
        let tasks = scene.tasks();
        assert_eq!(Vec::from_iter(tasks.iter().map(|task| task.exit_code())), [Some(0); 4]);
        let in_the_first_minute = |at: Time| (midnight..midnight + minutes(1)).contains(&at);
        assert!(tasks[2..].iter().all(|task| in_the_first_minute(task.launched_at)));
        assert_eq!(scene.metrics().unwrap().spend_limit_reached, Some(0));
    });
}

#[test]
fn only_the_part_of_a_task_after_midnight_counts_against_the_new_day() {
    on(GITHUB, SPEND, async |scene| {
        scene.jobs_take(hours(2) + minutes(30));
        let overnight = scene.queue();
        scene.pass(hours(2) + minutes(40)).await;
        scene.jobs_take(minutes(35));
        let morning = scene.queue();
        scene.starts_within(ONE_BOOT, &[morning]).await;

        scene.finish(&[overnight, morning]).await;
        let refused = scene.queue();
        scene.pass(minutes(2)).await;
        assert!(matches!(scene.wait_of(refused), Some(Wait::SpendLimit { .. })));
    });
}

#[test]
fn a_launch_that_is_throttled_a_few_times_keeps_its_registration() {
    on_both("", async |scene| {
        scene.inject("ecs:RunTask", 6, Mishap::Refuse("ThrottlingException: Rate exceeded"));
        scene.record_calls();
        scene.starts_within(seconds(10) + ONE_BOOT, &[scene.queue()]).await;
        assert_eq!(scene.calls(scene.registering()).len(), 1);
    });
}

#[test]
fn long_size_labels_cannot_swell_the_ledger_until_nothing_launches() {
    on(GITHUB, "max_runners = 40\nmax_cpu = 8", async |scene| {
        let with_labels = |count: usize, width: usize| {
            let sizes = Vec::from_iter((1..=count).map(|number| format!("cpu-0.{number:0width$}")));
            let labels = Vec::from_iter(sizes.iter().map(String::as_str).chain(["fargate"]));
            scene.start(REPO, RunSpec::matrix(30, &labels))
        };
        let (too_long, longest_allowed) = (with_labels(99, 240), with_labels(64, 10));
        let plain = scene.queue();

        scene.starts_within(ONE_BOOT, &[longest_allowed, vec![plain]].concat()).await;
        assert_eq!((scene.tasks().len(), scene.why(too_long[0]).await.needs_attention), (31, true));
        scene.cancel(too_long[0]);
    });
}
