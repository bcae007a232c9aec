//! Drives the planner over records that a test writes directly.

use std::time::Duration;

use muster_core::config::Config;
use muster_core::model::job::{Job, JobState};
use muster_core::model::ledger::Ledger;
use muster_core::model::records::{Record, Records, Stored};
use muster_core::model::runner::{Cause, End, Presence, RunnerEvent, RunnerNames, TaskObservation};
use muster_core::planner::stop::StopReason;
use muster_core::planner::{Action, Input, Plan, plan};
use muster_core::time::{Time, minutes};

use crate::github_with;
use crate::jobs::job;

pub struct PlannerTester {
    pub config: Config,
    pub records: Records,
    pub ledger: Ledger,
    pub now: Time,
    pub writes: u64,
}

fn pending_task(id: &str) -> TaskObservation {
    TaskObservation { id: id.into(), started_at: None, exited_at: None, end: None }
}

impl PlannerTester {
    pub fn new(pool: &str) -> Self {
        let config = github_with(&format!("[pools.linux]\nlabels = [\"ecs\"]\n{pool}"));
        Self {
            config,
            records: Records::default(),
            ledger: Ledger::default(),
            now: Time(1_800_000_000_000),
            writes: 0,
        }
    }

    pub fn write(&mut self, record: impl Into<Record>) {
        self.writes += 1;
        self.records.absorb(Stored { version: self.writes, written_at: self.now, value: record.into() });
    }

    pub fn wait(&mut self, time: Duration) {
        self.now = self.now + time;
    }

    pub fn queue(&mut self, id: u64, repo: &str) {
        self.write(job(id, repo, &["ecs"], JobState::Queued, self.now));
    }

    pub fn plan(&mut self) -> Plan {
        let forge = &self.config.forges["github"];
        let runner_names = &RunnerNames::new("test", "github");
        let plan = plan(Input {
            config: &self.config,
            forge,
            runner_names,
            records: &self.records,
            ledger: &self.ledger,
            spent_elsewhere: 0.0,
            now: self.now,
        });
        self.ledger = plan.ledger.clone();
        plan
    }

    /// Plans, and has ECS accept every launch.
    pub fn launch(&mut self) -> Vec<String> {
        let launches = self.plan().launches;
        for mut runner in launches.clone() {
            runner.apply(RunnerEvent::Registered(runner.serial));
            runner.apply(RunnerEvent::TaskObserved { task: pending_task(&runner.name), at: self.now });
            self.write(runner);
        }
        launches.into_iter().map(|runner| runner.name).collect()
    }

    pub fn apply(&mut self, name: &str, event: RunnerEvent) {
        let mut runner = self.records.runners[name].value.clone();
        runner.apply(event);
        self.write(runner);
    }

    pub fn boot(&mut self, name: &str) {
        let task = TaskObservation { started_at: Some(self.now), ..pending_task(name) };
        self.apply(name, RunnerEvent::TaskObserved { task, at: self.now });
    }

    /// Records an audit that finds the runner online and without a job.
    pub fn find_idle(&mut self, name: &str) {
        self.apply(name, RunnerEvent::Audited { at: self.now, presence: Presence::Online, busy: false });
    }

    /// Plans each minute, as the schedule does, and returns why tasks were to be stopped.
    pub fn stops_within(&mut self, time: Duration) -> Vec<StopReason> {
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

    pub fn end(&mut self, name: &str, cause: Cause) {
        let task = TaskObservation { end: Some(End::new(self.now, cause, "")), ..pending_task(name) };
        self.apply(name, RunnerEvent::TaskObserved { task, at: self.now });
    }

    pub fn start(&mut self, id: u64, runner: &str) {
        self.write(Job {
            state: JobState::Running,
            runner: Some(runner.into()),
            ..self.records.jobs[&id].value.clone()
        });
    }
}
