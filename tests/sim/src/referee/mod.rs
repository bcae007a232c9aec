//! The promises, judged by what happens to jobs, tasks, registrations and objects, not by what Muster believes.
//! Each module judges one kind of breach, and gives the reason for each of its thresholds.

mod access;
mod eligibility;
mod excuses;
mod extra_runners;
mod jobs;
mod leaks;
mod limits;
mod retries;
mod waits;

use std::fmt;
use std::time::Duration;

use muster_core::time::{Time, hours, minutes, seconds};
use muster_sandbox::forge::{Change, Event, JobId, JobState};

pub(crate) use self::eligibility::Rules;
use crate::ecs::{SimTask, TaskId};
use crate::world::{State, World};

/// How often waits and leaks are judged.
const ROUND: Duration = seconds(20);
const SETTLES_WITHIN: Duration = hours(3);
/// After a deployment, an invocation with the old config can run for as long as the functions' longest timeout.
const OLD_CONFIG_LASTS: Duration = minutes(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    /// A job never ran, or waited too long while its pool had room and nothing that it needs was down.
    Stranded,
    /// Muster ended a running job before its time limit.
    Killed,
    OverTheCap,
    /// A task, registration, credential or live record outlasted its use.
    Leaked,
    /// Somebody else's runner or task was touched.
    Trespassed,
    /// A runner was reserved after the day's spend limit was reached.
    Overspent,
    /// A runner was launched for, or ran a job of, a repository that its pool does not allow.
    Forbidden,
    /// A runner was launched that nothing accounts for.
    ExtraRunner,
    /// Unused tasks or refused calls for one repository went beyond their budget.
    RetryStorm,
}

impl Promise {
    pub(crate) const ALL: [Self; 9] = [
        Self::Stranded,
        Self::Killed,
        Self::OverTheCap,
        Self::Leaked,
        Self::Trespassed,
        Self::Overspent,
        Self::Forbidden,
        Self::ExtraRunner,
        Self::RetryStorm,
    ];
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Breach {
    pub promise: Promise,
    pub at: Time,
    pub what: String,
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}: {}", self.at, self.promise, self.what)
    }
}

#[derive(Default)]
pub(crate) struct Referee {
    breaches: Vec<Breach>,
    rules: Rules,
    jobs: jobs::JobLog,
    turns: waits::Turns,
    leaks: leaks::Ages,
    limits: limits::Limits,
    access: access::Access,
    pushes: extra_runners::Pushes,
    retries: retries::Accounts,
}

impl World {
    /// Lets the jobs finish and Muster tidy up, and returns every breach since the world began. Whatever is
    /// left after three hours is a breach too.
    pub async fn settle(&self) -> Vec<Breach> {
        let deadline = self.now() + SETTLES_WITHIN;
        while self.now() < deadline && !self.state().unfinished().is_empty() {
            self.pass(minutes(1)).await;
        }
        let mut state = self.state();
        state.unfinished().into_iter().for_each(|(promise, what)| state.breach(promise, what));
        state.referee.breaches.clone()
    }

    /// The breaches so far.
    pub fn breaches(&self) -> Vec<Breach> {
        self.state().referee.breaches.clone()
    }

    /// Muster owes this queued job no runner for a reason that only the script knows, such as a paused pool.
    pub fn excuse(&self, forge: &str, job: JobId) {
        let mut state = self.state();
        let site = state.site_named(forge);
        if let Some(job) = state.logged_job(site, job) {
            job.excused = true;
        }
    }

    pub(crate) async fn keep_watch(self) {
        loop {
            self.pass(ROUND).await;
            (0..self.config().forges.len()).for_each(|site| self.act(site, |forge, now| forge.advance(now)));
            let mut state = self.state();
            state.age_job_log();
            state.note_downtime();
            state.judge_waits();
            state.judge_leaks();
        }
    }
}

impl State {
    pub fn breach(&mut self, promise: Promise, what: String) {
        let breach = Breach { promise, at: self.clock.now(), what };
        tracing::error!(%breach, "the referee saw a breach");
        self.referee.breaches.push(breach);
    }

    /// The rules of the config that has just come into force.
    pub fn adopt_rules(&mut self, rules: Rules) {
        self.retire_caps();
        self.referee.rules = rules;
        self.note_new_rules();
    }

    pub fn note_job_event(&mut self, site: usize, event: &Event) {
        self.log_job_event(site, event);
        if let Change::Started { runner } = event.change
            && let Some(&task) = self.sites[site].connected.get(&runner)
        {
            self.note_turn(task, event.job);
            self.judge_job_access(task, event.job);
        }
    }

    pub fn judge_launch(&mut self, id: TaskId) {
        self.figures.tasks += 1;
        self.judge_caps(id);
        self.judge_spend(id);
        self.judge_launch_access(id);
        self.judge_need(id);
    }

    pub fn note_task_stopped(&mut self, id: TaskId) {
        self.settle_cost(id);
        self.judge_unused_task(id);
        self.figures.note_stopped(&self.cluster.tasks[&id]);
    }

    pub fn is_working(&self, task: TaskId) -> bool {
        self.has_running_job(&self.cluster.tasks[&task])
    }

    fn has_running_job(&self, task: &SimTask) -> bool {
        task.job.and_then(|job| self.sites[task.site].forge.job(job)).is_some_and(|job| {
            job.state == JobState::Running && job.runner.as_ref().map(|(id, _)| *id) == task.registration
        })
    }

    /// Muster is ending this task, or its link to the forge.
    pub fn judge_ending(&mut self, id: TaskId, how: &str) {
        let task = &self.cluster.tasks[&id];
        let in_time = task.job_started_at.is_some_and(|at| self.clock.now() < at + task.runner.limits.job());
        if let Some(job) = task.job.filter(|_| in_time && self.has_running_job(task)) {
            self.breach(Promise::Killed, format!("job {job} on {}: {how}", task.runner.name));
        }
    }

    /// All that a world at rest does not have.
    fn unfinished(&self) -> Vec<(Promise, String)> {
        let stranded = self.jobs_that_never_ran().into_iter().map(|what| (Promise::Stranded, what));
        let leaked = self.leftovers().into_iter().map(|what| (Promise::Leaked, format!("{what} is left")));
        stranded.chain(leaked).collect()
    }
}

/// True in the one round in which `time`, which grows by a round at a time, goes past `limit`.
fn just_passed(time: Duration, limit: Duration) -> bool {
    time > limit && time - ROUND <= limit
}
