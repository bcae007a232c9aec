use std::collections::BTreeSet;
use std::time::Duration;

use muster_core::config::Config;
use muster_core::facts::{Facts, Record, Stored};
use muster_core::job::{Job, JobState};
use muster_core::ledger::Ledger;
use muster_core::plan::{Chore, Input, Plan, StopReason, Wait, plan};
use muster_core::runner::{Cause, End, Namer, Runner, TaskSighting};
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
            runner.observe(&TaskSighting { arn: runner.name.clone(), started_at: None, end: None }, self.now);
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
    assert!(plan.launches.is_empty() && matches!(plan.chores[..], [Chore::Audit { .. }]), "{plan:?}");
    desk.edit(&runner, |runner, now| runner.progress.audited_at = Some(now));
    assert_eq!(desk.launch().len(), 1);
}

#[test]
fn a_runner_that_ran_an_unknown_job_holds_up_its_scope_until_it_is_read() {
    let mut desk = Desk::new("");
    desk.queue(1, "acme/a");
    let runner = desk.launch().remove(0);
    desk.end(&runner, Cause::RanJob);
    let plan = desk.plan();
    assert!(plan.launches.is_empty() && matches!(plan.chores[..], [Chore::Audit { .. }]), "{plan:?}");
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
        assert_eq!(desk.plan().waits, [(1, Wait::Braked { brake: 0 })], "{cause:?}");
        assert!(desk.ledger.brakes[0].is_open_breaker());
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
    desk.wait(minutes(1));
    assert_eq!(desk.plan().chores, []);
}

#[test]
fn a_matrix_that_the_forge_holds_back_gets_three_fresh_runners_and_a_new_job_its_own() {
    let mut desk = Desk::new("max_runners = 100");
    (1..=20).for_each(|id| desk.queue(id, "acme/a"));
    let mut waves = Vec::new();
    for _ in 0..4 {
        let runners = desk.launch();
        runners.iter().for_each(|runner| desk.boot(runner));
        desk.wait(seconds(31));
        runners
            .iter()
            .for_each(|runner| desk.edit(runner, |runner, now| runner.progress.audited_at = Some(now)));
        waves.push(runners.len());
    }
    assert_eq!(waves, [20, 3, 0, 0]);
    desk.queue(21, "acme/a");
    assert_eq!(desk.plan().wait_of(21), Some(&Wait::Launching));
}

#[test]
fn a_job_is_parked_even_if_the_api_cannot_be_read_and_let_go_when_another_of_its_run_ends() {
    let mut desk = Desk::new("");
    desk.queue(1, "acme/a");
    for _ in 0..3 {
        let runner = desk.launch().remove(0);
        desk.boot(&runner);
        desk.wait(minutes(5));
        desk.end(&runner, Cause::Idle);
    }
    assert!(matches!(desk.plan().waits[..], [(1, Wait::Parked { .. })]));
    desk.write(job(2, "acme/a", &["ecs"], JobState::Done, desk.now));
    assert_eq!(desk.plan().waits, [(1, Wait::Launching)]);
}

#[test]
fn a_job_too_large_for_the_quota_does_not_hold_up_smaller_ones() {
    let mut desk = Desk::new("max_cpu = 16");
    desk.write(job(1, "acme/a", &["ecs", "cpu-16"], JobState::Queued, desk.now));
    let mut refused = desk.plan().launches.remove(0);
    refused.fail_launch(&End::new(desk.now, Cause::Quota, ""));
    desk.write(refused);
    desk.queue(2, "acme/a");
    assert_eq!(desk.plan().waits, [(1, Wait::Braked { brake: 0 }), (2, Wait::Launching)]);
}

#[test]
fn the_ledger_fits_one_item_when_every_repository_fails() {
    let mut desk = Desk::new("");
    (0..1000).for_each(|id| desk.queue(id, &format!("acme/repository-number-{id}")));
    desk.config.forges.get_mut("github").unwrap().points_per_minute = None;
    for _ in 0..100 {
        for mut runner in desk.plan().launches {
            runner.fail_launch(&End::new(desk.now, Cause::RegistrationRefused, &"x".repeat(1000)));
            let muster_core::runner::Purpose::Job(id) = runner.purpose else { panic!() };
            desk.facts.jobs.remove(&id);
            desk.write(runner);
        }
        desk.wait(seconds(1));
    }
    assert!(desk.facts.jobs.is_empty());
    assert!(serde_json::to_vec(&desk.ledger).unwrap().len() < 400_000);
}

#[test]
fn a_busy_runner_is_stopped_only_past_its_time_limit() {
    let mut desk = Desk::new("job_timeout = \"1h\"");
    desk.queue(1, "acme/a");
    let runner = desk.launch().remove(0);
    desk.boot(&runner);
    desk.start(1, &runner);
    desk.wait(hours(1) + minutes(7));
    assert_eq!(desk.plan().chores, [], "the job may have begun in the runner's last idle second");
    desk.wait(minutes(5));
    assert!(matches!(desk.plan().chores[..], [Chore::Stop(_, StopReason::PastTimeLimit)]));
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
