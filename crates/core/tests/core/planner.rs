use std::collections::BTreeSet;

use muster_core::model::job::{Job, JobState, NeedsRefresh};
use muster_core::model::runner::{Cause, End, RunnerEvent, TaskObservation};
use muster_core::planner::leftovers::{is_leftover, is_lost};
use muster_core::planner::stop::StopReason;
use muster_core::planner::{Action, Wait};
use muster_core::time::{hours, minutes, seconds};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::jobs::job;
use crate::planner_tester::PlannerTester;

#[test]
fn an_idle_runner_is_looked_into_before_it_is_replaced() {
    let mut tester = PlannerTester::new("");
    tester.queue(1, "acme/a");
    let runner = tester.launch().remove(0);
    tester.boot(&runner);
    tester.wait(seconds(31));
    let plan = tester.plan();
    assert!(plan.launches.is_empty() && matches!(plan.actions[..], [Action::Audit(_)]), "{plan:?}");
    tester.find_idle(&runner);
    assert_eq!(tester.launch().len(), 1);
}

#[test]
fn a_runner_that_ran_an_unknown_job_holds_up_its_scope_until_it_is_read() {
    let mut tester = PlannerTester::new("");
    tester.queue(1, "acme/a");
    let runner = tester.launch().remove(0);
    tester.end(&runner, Cause::RanJob);
    let plan = tester.plan();
    assert!(plan.launches.is_empty() && matches!(plan.actions[..], [Action::Audit(_)]), "{plan:?}");
    tester.wait(minutes(1));
    assert_eq!(tester.launch().len(), 1, "but not for ever");
}

#[test]
fn a_runner_that_keeps_dying_before_any_job_opens_the_breaker() {
    for cause in [Cause::CouldNotStart, Cause::Died, Cause::Stopped, Cause::Dismissed] {
        let mut tester = PlannerTester::new("");
        tester.queue(1, "acme/a");
        for _ in 0..3 {
            let runner = tester.launch().remove(0);
            tester.end(&runner, cause);
        }
        assert_eq!(tester.plan().waits, [(1, Wait::Breaker(0))], "{cause:?}");
        assert!(tester.ledger.breakers[0].is_open());
    }
}

#[test]
fn tasks_that_are_accepted_and_then_find_no_capacity_are_probed_one_at_a_time() {
    let mut tester = PlannerTester::new("");
    (1..=10).for_each(|id| tester.queue(id, "acme/a"));
    for runner in tester.launch() {
        tester.end(&runner, Cause::NoCapacity);
    }
    tester.plan();
    tester.wait(seconds(5));
    assert_eq!((tester.launch().len(), tester.launch().len()), (1, 0));
}

#[test]
fn a_runner_that_two_jobs_name_is_busy_while_either_runs() {
    let mut tester = PlannerTester::new("");
    tester.queue(1, "acme/a");
    let runner = tester.launch().remove(0);
    tester.boot(&runner);
    tester.start(1, &runner);
    tester.write(Job { runner: Some(runner), ..job(2, "acme/a", &["ecs"], JobState::Done, tester.now) });
    assert_eq!(tester.stops_within(minutes(10)), []);
}

#[test]
fn a_matrix_that_the_forge_holds_back_gets_no_second_wave_and_a_new_job_its_own() {
    let mut tester = PlannerTester::new("max_runners = 100");
    (1..=20).for_each(|id| tester.queue(id, "acme/a"));
    let runners = tester.launch();
    runners.iter().for_each(|runner| tester.boot(runner));
    tester.wait(seconds(31));
    runners.iter().for_each(|runner| tester.find_idle(runner));
    let plan = tester.plan();
    let retired = plan.actions.iter().filter(|action| matches!(action, Action::Retire(_))).count();
    assert_eq!((runners.len(), retired, plan.launches.len()), (20, 20, 0));

    runners.iter().for_each(|runner| tester.end(runner, Cause::Idle));
    tester.queue(21, "acme/a");
    let plan = tester.plan();
    assert_eq!((plan.wait_of(21), plan.launches.len()), (Some(&Wait::Launching), 1));
}

#[test]
fn a_job_is_held_back_even_if_the_api_cannot_be_read_and_tried_sooner_when_another_job_ends() {
    let mut tester = PlannerTester::new("");
    tester.queue(1, "acme/a");
    for _ in 0..2 {
        let runner = tester.launch().remove(0);
        tester.boot(&runner);
        tester.wait(minutes(5));
        tester.end(&runner, Cause::Idle);
    }
    let retry_at = Some(tester.now + minutes(2));
    assert_eq!(tester.plan().waits, [(1, Wait::Withheld { unservable: true, retry_at })]);
    tester.wait(minutes(1));
    tester.write(job(2, "acme/a", &["ecs"], JobState::Done, tester.now));
    assert_eq!(tester.plan().waits, [(1, Wait::Launching)]);
}

#[test]
fn the_release_of_a_job_that_is_held_back_outlasts_the_record_of_the_job_that_released_it() {
    let mut tester = PlannerTester::new("");
    (1..=4).for_each(|id| tester.queue(id, "acme/a"));
    let runners = tester.launch();
    runners.iter().for_each(|runner| tester.boot(runner));
    tester.wait(minutes(5));
    runners.iter().for_each(|runner| tester.end(runner, Cause::Idle));
    let retry_at = Some(tester.now + minutes(3));
    assert_eq!(tester.plan().wait_of(1), Some(&Wait::Withheld { unservable: true, retry_at }));
    tester.wait(seconds(1));
    tester.write(job(5, "acme/a", &["ecs"], JobState::Done, tester.now));
    assert_eq!(tester.plan().launches, []);

    tester.wait(minutes(3));
    tester.records.forget_closed(tester.now);
    assert_eq!((tester.records.jobs.len(), tester.plan().launches.len()), (4, 1));
}

#[test]
fn launches_slow_to_five_a_second_while_ecs_throttles() {
    for (throttled, per_second) in [(false, 20), (true, 5)] {
        let mut tester = PlannerTester::new("max_runners = 200");
        tester.config.forges.get_mut("github").unwrap().points_per_minute = None;
        (1..=200).for_each(|id| tester.queue(id, "acme/a"));
        let first = tester.launch().remove(0);
        if throttled {
            tester.apply(&first, RunnerEvent::LaunchThrottled);
        }
        for _ in 0..3 {
            tester.wait(seconds(1));
            assert_eq!(tester.launch().len(), per_second);
        }
    }
}

#[test]
fn a_job_too_large_for_the_quota_does_not_hold_up_smaller_ones() {
    let mut tester = PlannerTester::new("max_cpu = 16");
    tester.write(job(1, "acme/a", &["ecs", "cpu-16"], JobState::Queued, tester.now));
    let mut refused = tester.plan().launches.remove(0);
    refused.apply(RunnerEvent::LaunchFailed(End::new(tester.now, Cause::Quota, "")));
    tester.write(refused);
    tester.queue(2, "acme/a");
    assert_eq!(tester.plan().waits, [(1, Wait::Breaker(0)), (2, Wait::Launching)]);
}

#[test]
fn a_thousand_failing_repositories_share_a_few_trials_fit_the_ledger_and_let_a_healthy_one_through() {
    let mut tester = PlannerTester::new("");
    (0..1000).for_each(|id| tester.queue(id, &format!("acme/repository-number-{id}")));
    tester.config.forges.get_mut("github").unwrap().points_per_minute = None;
    let refuse_for = |tester: &mut PlannerTester, count| {
        let mut refused = 0;
        for _ in 0..count {
            let plan = tester.plan();
            for mut runner in plan.launches {
                if runner.scope.to_string() == "acme/healthy" {
                    return None;
                }
                runner.apply(RunnerEvent::LaunchFailed(End::new(
                    tester.now,
                    Cause::RegistrationRefused,
                    &"x".repeat(1000),
                )));
                tester.write(runner);
                refused += 1;
            }
            for action in plan.actions {
                let Action::CleanUp { runner, .. } = action else { continue };
                tester.apply(&runner.name, RunnerEvent::CleanedUp);
            }
            tester.wait(seconds(1));
        }
        Some(refused)
    };
    refuse_for(&mut tester, 60);

    assert!(refuse_for(&mut tester, 60).unwrap() <= 31);
    assert!(serde_json::to_vec(&tester.ledger).unwrap().len() < 200_000);
    tester.queue(1000, "acme/healthy");
    assert_eq!(refuse_for(&mut tester, 3), None, "the healthy repository got no launch");
}

#[test]
fn a_busy_runner_is_stopped_only_past_its_time_limit() {
    let mut tester = PlannerTester::new("job_timeout = \"1h\"");
    tester.queue(1, "acme/a");
    let runner = tester.launch().remove(0);
    tester.boot(&runner);
    tester.start(1, &runner);
    assert_eq!(
        tester.stops_within(hours(1) + minutes(10)),
        [],
        "the job may have begun in its last idle second"
    );
    assert_eq!(tester.stops_within(minutes(1)), [StopReason::PastTimeLimit]);
}

#[test]
fn a_runner_that_took_a_job_is_no_spare_when_the_jobs_record_is_gone() {
    let mut tester = PlannerTester::new("");
    tester.queue(1, "acme/a");
    let runner = tester.launch().remove(0);
    tester.boot(&runner);
    tester.start(1, &runner);
    let [Action::Assign(_, assignment)] = &tester.plan().actions[..] else { panic!("the job is not stored") };
    tester.apply(&runner, RunnerEvent::Assigned(assignment.clone()));
    tester.records.jobs.clear();
    tester.queue(2, "acme/a");
    assert_eq!(tester.plan().waits, [(2, Wait::Launching)]);
}

#[test]
fn only_a_runner_that_is_dismissed_within_seconds_of_its_start_counts_toward_the_breaker() {
    for (lived, opens) in [(seconds(3), true), (seconds(20), false)] {
        let mut tester = PlannerTester::new("warm_runners = 1\nrepos = [\"acme/a\"]");
        for _ in 0..3 {
            let name = tester.launch().remove(0);
            let started_at = Some(tester.now);
            tester.wait(lived);
            let exited_at = Some(tester.now);
            tester.wait(seconds(40));
            let end = Some(End::new(tester.now, Cause::Idle, ""));
            let task = TaskObservation { id: name.clone(), started_at, exited_at, end };
            tester.apply(&name, RunnerEvent::TaskObserved { task, at: tester.now });
        }
        tester.plan();
        assert_eq!(tester.ledger.breakers.iter().any(|breaker| breaker.is_open()), opens, "{lived:?}");
    }
}

#[test]
fn with_fair_shares_the_repositories_take_turns() {
    for (fair_share, next_repo) in [(false, "acme/matrix"), (true, "acme/other")] {
        let mut tester = PlannerTester::new(&format!("max_runners = 1\nfair_share = {fair_share}"));
        (1..=5).for_each(|id| tester.queue(id, "acme/matrix"));
        let runner = tester.launch().remove(0);
        tester.start(1, &runner);
        tester.wait(seconds(1));
        tester.queue(6, "acme/other");
        tester.end(&runner, Cause::RanJob);
        assert_eq!(tester.plan().launches[0].scope.to_string(), next_repo);
    }
}

#[derive(Clone, Debug)]
enum Event {
    Queue(u8, usize),
    Boot(usize),
    Take(usize),
    End(usize, Cause),
    Wait(u64),
}

fn event() -> impl Strategy<Value = Event> {
    let cause = prop::sample::select(
        &[Cause::RanJob, Cause::Idle, Cause::CouldNotStart, Cause::Quota, Cause::SpotInterruption][..],
    );
    prop_oneof![
        (0..3_u8, 1..30_usize).prop_map(|(repo, jobs)| Event::Queue(repo, jobs)),
        any::<usize>().prop_map(Event::Boot),
        any::<usize>().prop_map(Event::Take),
        (any::<usize>(), cause).prop_map(|(runner, cause)| Event::End(runner, cause)),
        (0..200_u64).prop_map(Event::Wait),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_queued_job_has_one_reason_no_cap_is_passed_and_planning_again_launches_nothing(events in prop::collection::vec(event(), 1..60)) {
        let mut tester = PlannerTester::new("max_runners = 25\nmax_runners_per_repo = 15\nfair_share = true\nspot = true");
        for event in events {
            let live: Vec<_> = tester.records.runners.values().filter(|runner| runner.holds_place()).map(|runner| runner.value.clone()).collect();
            let pick = |index: usize| live.get(index % live.len().max(1));
            match event {
                Event::Queue(repo, jobs) => (0..jobs).for_each(|_| tester.queue(tester.writes, &format!("acme/{repo}"))),
                Event::Boot(index) => pick(index).into_iter().for_each(|runner| tester.boot(&runner.name)),
                Event::Take(index) => {
                    let job = tester.records.jobs.values().find(|job| job.state == JobState::Queued).map(|job| job.id);
                    job.zip(pick(index)).into_iter().for_each(|(job, runner)| tester.start(job, &runner.name));
                }
                Event::End(index, cause) => pick(index).into_iter().for_each(|runner| tester.end(&runner.name, cause)),
                Event::Wait(time) => tester.wait(seconds(time)),
            }
            let before = tester.ledger.clone();
            let first = tester.plan();
            prop_assert!(tester.plan().launches.is_empty());
            prop_assert!(first.next_at.is_none_or(|at| at > tester.now));

            let mut explained: Vec<_> = first.waits.iter().map(|(id, _)| *id).collect();
            explained.sort_unstable();
            prop_assert_eq!(explained, tester.records.jobs.values().filter(|job| job.state == JobState::Queued).map(|job| job.id).collect::<Vec<_>>());
            let paired: Vec<_> = first.waits.iter().filter_map(|(_, wait)| if let Wait::Paired { runner } = wait { Some(runner) } else { None }).collect();
            prop_assert_eq!(paired.len(), paired.iter().collect::<BTreeSet<_>>().len());

            tester.ledger = before;
            tester.launch();
            let scopes: Vec<_> = tester.records.runners.values().filter(|runner| runner.holds_place()).map(|runner| &runner.scope).collect();
            prop_assert!(scopes.len() <= 25);
            prop_assert!(scopes.iter().all(|scope| scopes.iter().filter(|other| *other == scope).count() <= 15));
        }
    }
}

#[test]
fn a_job_that_may_await_approval_gets_no_runner_until_the_api_has_settled_it() {
    let mut tester = PlannerTester::new("");
    tester.queue(1, "acme/a");
    let job = tester.records.jobs[&1].value.clone();
    tester.write(Job {
        needs_refresh: Some(NeedsRefresh { since: tester.now, hinted: JobState::Waiting }),
        ..job.clone()
    });
    let plan = tester.plan();
    assert!(plan.launches.is_empty() && matches!(plan.actions[..], [Action::ReadJob(_)]), "{plan:?}");

    tester.write(job);
    assert_eq!(tester.launch().len(), 1);
}

#[test]
fn a_job_whose_record_has_no_repository_id_does_not_take_the_id_from_the_others_runners() {
    let mut tester = PlannerTester::new("");
    for (id, repo_id) in [(1, Some(70)), (2, None)] {
        tester.write(Job { repo_id, ..job(id, "acme/a", &["ecs"], JobState::Queued, tester.now) });
    }
    let ids: Vec<_> = tester.plan().launches.iter().map(|runner| runner.repo_id).collect();
    assert_eq!(ids, [Some(70); 2]);
}

#[test]
fn a_runner_is_lost_only_when_it_is_old_and_unlisted() {
    let mut tester = PlannerTester::new("");
    tester.queue(1, "acme/a");
    let name = tester.launch().remove(0);
    let runner = &tester.records.runners[&name];
    for (age, listed, lost) in [(9, vec![], false), (10, vec![name.clone()], false), (10, vec![], true)] {
        assert_eq!(is_lost(runner, &listed, tester.now + minutes(age)), lost, "{age} {listed:?}");
    }
}

#[test]
fn an_offline_registration_is_a_leftover_only_when_nothing_accounts_for_it() {
    let mut tester = PlannerTester::new("");
    tester.queue(1, "acme/a");
    let name = tester.launch().remove(0);
    tester.apply(&name, RunnerEvent::CleanedUp);
    let booting = tester.records.runners[&name].clone();
    tester.end(&name, Cause::Died);
    tester.apply(&name, RunnerEvent::CleanedUp);
    let cleaned = &tester.records.runners[&name];
    let before = cleaned.written_at - minutes(1);
    let after = cleaned.written_at + minutes(1);
    for (case, record, is_reserved, listed_at, expected) in [
        ("unknown", None, false, after, true),
        ("reserved", None, true, after, false),
        ("booting", Some(&booting), false, after, false),
        ("cleaned up since the list was read", Some(cleaned), false, before, false),
        ("cleaned up before", Some(cleaned), false, after, true),
    ] {
        assert_eq!(is_leftover(record, is_reserved, listed_at), expected, "{case}");
    }
}
