use std::collections::BTreeSet;
use std::time::Duration;

use muster_core::config::Config;
use muster_core::facts::{Facts, Record, Stored};
use muster_core::job::{Doubt, Job, JobState};
use muster_core::ledger::Ledger;
use muster_core::plan::{Action, Input, Plan, Wait, plan};
use muster_core::runner::{Cause, End, Namer, Presence, Runner, TaskSighting};
use muster_core::stop::StopReason;
use muster_core::time::{Time, hours, minutes, seconds};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::github_with;
use crate::jobs::job;

/// The planner, with a table that does as it is told.
struct Desk {
    config: Config,
    facts: Facts,
    ledger: Ledger,
    now: Time,
    writes: u64,
}

impl Desk {
    fn new(pool: &str) -> Self {
        let config = github_with(&format!("[pools.linux]\nlabels = [\"ecs\"]\n{pool}"));
        Self {
            config,
            facts: Facts::default(),
            ledger: Ledger::default(),
            now: Time(1_800_000_000_000),
            writes: 0,
        }
    }

    fn write(&mut self, record: impl Into<Record>) {
        self.writes += 1;
        self.facts.absorb(Stored { version: self.writes, written_at: self.now, value: record.into() });
    }

    fn wait(&mut self, time: Duration) {
        self.now = self.now + time;
    }

    fn queue(&mut self, id: u64, repo: &str) {
        self.write(job(id, repo, &["ecs"], JobState::Queued, self.now));
    }

    fn plan(&mut self) -> Plan {
        let (forge, namer) = (&self.config.forges["github"], &Namer::new("test", "github"));
        let plan = plan(Input {
            config: &self.config,
            forge,
            namer,
            facts: &self.facts,
            ledger: &self.ledger,
            spent_elsewhere: 0.0,
            now: self.now,
        });
        self.ledger = plan.ledger.clone();
        plan
    }

    /// Plans, and has ECS accept every launch.
    fn launch(&mut self) -> Vec<String> {
        let launches = self.plan().launches;
        for mut runner in launches.clone() {
            runner.progress.registration = Some(runner.serial);
            runner.observe(
                &TaskSighting { arn: runner.name.clone(), started_at: None, exited_at: None, end: None },
                self.now,
            );
            self.write(runner);
        }
        launches.into_iter().map(|runner| runner.name).collect()
    }

    fn edit(&mut self, name: &str, edit: impl FnOnce(&mut Runner, Time)) {
        let mut runner = self.facts.runners[name].value.clone();
        edit(&mut runner, self.now);
        self.write(runner);
    }

    fn boot(&mut self, name: &str) {
        self.edit(name, |runner, now| runner.progress.started_at = Some(now));
    }

    /// An audit finds the runner online, and with no job.
    fn find_idle(&mut self, name: &str) {
        self.edit(name, |runner, now| {
            (runner.progress.audited_at, runner.progress.presence) = (Some(now), Some(Presence::Online));
        });
    }

    /// Plans each minute, as the schedule does, and returns why tasks were to be stopped.
    fn stops_within(&mut self, time: Duration) -> Vec<StopReason> {
        let mut reasons = Vec::new();
        for _ in 0..time.as_secs() / 60 {
            self.wait(minutes(1));
            let actions = self.plan().actions.into_iter();
            reasons.extend(
                actions.filter_map(
                    |action| if let Action::Stop(_, reason) = action { Some(reason) } else { None },
                ),
            );
        }
        reasons
    }

    fn end(&mut self, name: &str, cause: Cause) {
        self.edit(name, |runner, now| runner.progress.end = Some(End::new(now, cause, "")));
    }

    fn start(&mut self, id: u64, runner: &str) {
        self.write(Job {
            state: JobState::Running,
            runner: Some(runner.into()),
            ..self.facts.jobs[&id].value.clone()
        });
    }
}

#[test]
fn an_idle_runner_is_looked_into_before_it_is_replaced() {
    let mut desk = Desk::new("");
    desk.queue(1, "acme/a");
    let runner = desk.launch().remove(0);
    desk.boot(&runner);
    desk.wait(seconds(31));
    let plan = desk.plan();
    assert!(plan.launches.is_empty() && matches!(plan.actions[..], [Action::Audit(_)]), "{plan:?}");
    desk.find_idle(&runner);
    assert_eq!(desk.launch().len(), 1);
}

#[test]
fn a_runner_that_ran_an_unknown_job_holds_up_its_scope_until_it_is_read() {
    let mut desk = Desk::new("");
    desk.queue(1, "acme/a");
    let runner = desk.launch().remove(0);
    desk.end(&runner, Cause::RanJob);
    let plan = desk.plan();
    assert!(plan.launches.is_empty() && matches!(plan.actions[..], [Action::Audit(_)]), "{plan:?}");
    desk.wait(minutes(1));
    assert_eq!(desk.launch().len(), 1, "but not for ever");
}

#[test]
fn a_runner_that_keeps_dying_before_any_job_opens_the_breaker() {
    for cause in [Cause::CouldNotStart, Cause::Died, Cause::Stopped, Cause::Dismissed] {
        let mut desk = Desk::new("");
        desk.queue(1, "acme/a");
        for _ in 0..3 {
            let runner = desk.launch().remove(0);
            desk.end(&runner, cause);
        }
        assert_eq!(desk.plan().waits, [(1, Wait::Breaker(0))], "{cause:?}");
        assert!(desk.ledger.breakers[0].is_open());
    }
}

#[test]
fn tasks_that_are_accepted_and_then_find_no_capacity_are_probed_one_at_a_time() {
    let mut desk = Desk::new("");
    (1..=10).for_each(|id| desk.queue(id, "acme/a"));
    for runner in desk.launch() {
        desk.end(&runner, Cause::NoCapacity);
    }
    desk.plan();
    desk.wait(seconds(5));
    assert_eq!((desk.launch().len(), desk.launch().len()), (1, 0));
}

#[test]
fn a_runner_that_two_jobs_name_is_busy_while_either_runs() {
    let mut desk = Desk::new("");
    desk.queue(1, "acme/a");
    let runner = desk.launch().remove(0);
    desk.boot(&runner);
    desk.start(1, &runner);
    desk.write(Job { runner: Some(runner), ..job(2, "acme/a", &["ecs"], JobState::Done, desk.now) });
    assert_eq!(desk.stops_within(minutes(10)), []);
}

#[test]
fn a_matrix_that_the_forge_holds_back_gets_no_second_wave_and_a_new_job_its_own() {
    let mut desk = Desk::new("max_runners = 100");
    (1..=20).for_each(|id| desk.queue(id, "acme/a"));
    let runners = desk.launch();
    runners.iter().for_each(|runner| desk.boot(runner));
    desk.wait(seconds(31));
    runners.iter().for_each(|runner| desk.find_idle(runner));
    let plan = desk.plan();
    let retired = plan.actions.iter().filter(|action| matches!(action, Action::Retire(_))).count();
    assert_eq!((runners.len(), retired, plan.launches.len()), (20, 20, 0));

    runners.iter().for_each(|runner| desk.end(runner, Cause::Idle));
    desk.queue(21, "acme/a");
    let plan = desk.plan();
    assert_eq!((plan.wait_of(21), plan.launches.len()), (Some(&Wait::Launching), 1));
}

#[test]
fn a_job_is_held_back_even_if_the_api_cannot_be_read_and_tried_sooner_when_another_job_ends() {
    let mut desk = Desk::new("");
    desk.queue(1, "acme/a");
    for _ in 0..2 {
        let runner = desk.launch().remove(0);
        desk.boot(&runner);
        desk.wait(minutes(5));
        desk.end(&runner, Cause::Idle);
    }
    let retry_at = Some(desk.now + minutes(2));
    assert_eq!(desk.plan().waits, [(1, Wait::Withheld { unservable: true, retry_at })]);
    desk.wait(minutes(1));
    desk.write(job(2, "acme/a", &["ecs"], JobState::Done, desk.now));
    assert_eq!(desk.plan().waits, [(1, Wait::Launching)]);
}

#[test]
fn the_release_of_a_job_that_is_held_back_outlasts_the_record_of_the_job_that_released_it() {
    let mut desk = Desk::new("");
    (1..=4).for_each(|id| desk.queue(id, "acme/a"));
    let runners = desk.launch();
    runners.iter().for_each(|runner| desk.boot(runner));
    desk.wait(minutes(5));
    runners.iter().for_each(|runner| desk.end(runner, Cause::Idle));
    let retry_at = Some(desk.now + minutes(3));
    assert_eq!(desk.plan().wait_of(1), Some(&Wait::Withheld { unservable: true, retry_at }));
    desk.wait(seconds(1));
    desk.write(job(5, "acme/a", &["ecs"], JobState::Done, desk.now));
    assert_eq!(desk.plan().launches, []);

    desk.wait(minutes(3));
    desk.facts.forget_closed(desk.now);
    assert_eq!((desk.facts.jobs.len(), desk.plan().launches.len()), (4, 1));
}

#[test]
fn launches_slow_to_five_a_second_while_ecs_throttles() {
    for (throttled, per_second) in [(false, 20), (true, 5)] {
        let mut desk = Desk::new("max_runners = 200");
        desk.config.forges.get_mut("github").unwrap().points_per_minute = None;
        (1..=200).for_each(|id| desk.queue(id, "acme/a"));
        let first = desk.launch().remove(0);
        desk.edit(&first, |runner, _| runner.progress.throttled = throttled);
        for _ in 0..3 {
            desk.wait(seconds(1));
            assert_eq!(desk.launch().len(), per_second);
        }
    }
}

#[test]
fn a_job_too_large_for_the_quota_does_not_hold_up_smaller_ones() {
    let mut desk = Desk::new("max_cpu = 16");
    desk.write(job(1, "acme/a", &["ecs", "cpu-16"], JobState::Queued, desk.now));
    let mut refused = desk.plan().launches.remove(0);
    refused.fail_launch(&End::new(desk.now, Cause::Quota, ""));
    desk.write(refused);
    desk.queue(2, "acme/a");
    assert_eq!(desk.plan().waits, [(1, Wait::Breaker(0)), (2, Wait::Launching)]);
}

#[test]
fn a_thousand_failing_repositories_share_a_few_trials_fit_the_ledger_and_let_a_healthy_one_through() {
    let mut desk = Desk::new("");
    (0..1000).for_each(|id| desk.queue(id, &format!("acme/repository-number-{id}")));
    desk.config.forges.get_mut("github").unwrap().points_per_minute = None;
    let refuse_for = |desk: &mut Desk, count| {
        let mut refused = 0;
        for _ in 0..count {
            let plan = desk.plan();
            for mut runner in plan.launches {
                if runner.scope.to_string() == "acme/healthy" {
                    return None;
                }
                runner.fail_launch(&End::new(desk.now, Cause::RegistrationRefused, &"x".repeat(1000)));
                desk.write(runner);
                refused += 1;
            }
            for action in plan.actions {
                let Action::CleanUp { runner, .. } = action else { continue };
                desk.edit(&runner.name, |runner, _| runner.progress.cleaned = true);
            }
            desk.wait(seconds(1));
        }
        Some(refused)
    };
    refuse_for(&mut desk, 60);

    assert!(refuse_for(&mut desk, 60).unwrap() <= 31);
    assert!(serde_json::to_vec(&desk.ledger).unwrap().len() < 200_000);
    desk.queue(1000, "acme/healthy");
    assert_eq!(refuse_for(&mut desk, 3), None, "the healthy repository got no launch");
}

#[test]
fn a_busy_runner_is_stopped_only_past_its_time_limit() {
    let mut desk = Desk::new("job_timeout = \"1h\"");
    desk.queue(1, "acme/a");
    let runner = desk.launch().remove(0);
    desk.boot(&runner);
    desk.start(1, &runner);
    assert_eq!(
        desk.stops_within(hours(1) + minutes(10)),
        [],
        "the job may have begun in its last idle second"
    );
    assert_eq!(desk.stops_within(minutes(1)), [StopReason::PastTimeLimit]);
}

#[test]
fn a_runner_that_took_a_job_is_no_spare_when_the_jobs_record_is_gone() {
    let mut desk = Desk::new("");
    desk.queue(1, "acme/a");
    let runner = desk.launch().remove(0);
    desk.boot(&runner);
    desk.start(1, &runner);
    let [Action::Assign(_, assignment)] = &desk.plan().actions[..] else { panic!("the job is not stored") };
    desk.edit(&runner, |runner, _| runner.progress.assignment = Some(assignment.clone()));
    desk.facts.jobs.clear();
    desk.queue(2, "acme/a");
    assert_eq!(desk.plan().waits, [(2, Wait::Launching)]);
}

#[test]
fn only_a_runner_that_is_dismissed_within_seconds_of_its_start_counts_toward_the_breaker() {
    for (lived, opens) in [(seconds(3), true), (seconds(20), false)] {
        let mut desk = Desk::new("warm_runners = 1\nrepos = [\"acme/a\"]");
        for _ in 0..3 {
            let name = desk.launch().remove(0);
            let started_at = Some(desk.now);
            desk.wait(lived);
            let exited_at = Some(desk.now);
            desk.wait(seconds(40));
            let end = Some(End::new(desk.now, Cause::Idle, ""));
            let task = TaskSighting { arn: name.clone(), started_at, exited_at, end };
            desk.edit(&name, |runner, now| runner.observe(&task, now));
        }
        desk.plan();
        assert_eq!(desk.ledger.breakers.iter().any(|breaker| breaker.is_open()), opens, "{lived:?}");
    }
}

#[test]
fn with_fair_shares_the_repositories_take_turns() {
    for (fair_share, next_repo) in [(false, "acme/matrix"), (true, "acme/other")] {
        let mut desk = Desk::new(&format!("max_runners = 1\nfair_share = {fair_share}"));
        (1..=5).for_each(|id| desk.queue(id, "acme/matrix"));
        let runner = desk.launch().remove(0);
        desk.start(1, &runner);
        desk.wait(seconds(1));
        desk.queue(6, "acme/other");
        desk.end(&runner, Cause::RanJob);
        assert_eq!(desk.plan().launches[0].scope.to_string(), next_repo);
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
        let mut desk = Desk::new("max_runners = 25\nmax_runners_per_repo = 15\nfair_share = true\nspot = true");
        for event in events {
            let live: Vec<_> = desk.facts.runners.values().filter(|runner| runner.holds_place()).map(|runner| runner.value.clone()).collect();
            let pick = |index: usize| live.get(index % live.len().max(1));
            match event {
                Event::Queue(repo, jobs) => (0..jobs).for_each(|_| desk.queue(desk.writes, &format!("acme/{repo}"))),
                Event::Boot(index) => pick(index).into_iter().for_each(|runner| desk.boot(&runner.name)),
                Event::Take(index) => {
                    let job = desk.facts.jobs.values().find(|job| job.state == JobState::Queued).map(|job| job.id);
                    job.zip(pick(index)).into_iter().for_each(|(job, runner)| desk.start(job, &runner.name));
                }
                Event::End(index, cause) => pick(index).into_iter().for_each(|runner| desk.end(&runner.name, cause)),
                Event::Wait(time) => desk.wait(seconds(time)),
            }
            let before = desk.ledger.clone();
            let first = desk.plan();
            prop_assert!(desk.plan().launches.is_empty());
            prop_assert!(first.next_at.is_none_or(|at| at > desk.now));

            let mut explained: Vec<_> = first.waits.iter().map(|(id, _)| *id).collect();
            explained.sort_unstable();
            prop_assert_eq!(explained, desk.facts.jobs.values().filter(|job| job.state == JobState::Queued).map(|job| job.id).collect::<Vec<_>>());
            let paired: Vec<_> = first.waits.iter().filter_map(|(_, wait)| if let Wait::Paired { runner } = wait { Some(runner) } else { None }).collect();
            prop_assert_eq!(paired.len(), paired.iter().collect::<BTreeSet<_>>().len());

            desk.ledger = before;
            desk.launch();
            let scopes: Vec<_> = desk.facts.runners.values().filter(|runner| runner.holds_place()).map(|runner| &runner.scope).collect();
            prop_assert!(scopes.len() <= 25);
            prop_assert!(scopes.iter().all(|scope| scopes.iter().filter(|other| *other == scope).count() <= 15));
        }
    }
}

#[test]
fn a_job_that_may_await_approval_gets_no_runner_until_the_api_has_settled_it() {
    let mut desk = Desk::new("");
    desk.queue(1, "acme/a");
    let job = desk.facts.jobs[&1].value.clone();
    desk.write(Job { doubt: Some(Doubt { since: desk.now, hinted: JobState::Waiting }), ..job.clone() });
    let plan = desk.plan();
    assert!(plan.launches.is_empty() && matches!(plan.actions[..], [Action::ReadJob(_)]), "{plan:?}");

    desk.write(job);
    assert_eq!(desk.launch().len(), 1);
}

#[test]
fn a_job_whose_record_has_no_repository_id_does_not_take_the_id_from_the_others_runners() {
    let mut desk = Desk::new("");
    for (id, repo_id) in [(1, Some(70)), (2, None)] {
        desk.write(Job { repo_id, ..job(id, "acme/a", &["ecs"], JobState::Queued, desk.now) });
    }
    let ids: Vec<_> = desk.plan().launches.iter().map(|runner| runner.repo_id).collect();
    assert_eq!(ids, [Some(70); 2]);
}
