//! The referee judges the promises by what really happens, and not by what Muster has recorded. Each module
//! judges one kind of breach, and explains its thresholds. The models call the `note_*` functions to tell the
//! referee what has happened, and the `judge_*` functions to have it checked.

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

use muster_core::time::{Time, minutes, seconds};
use muster_sandbox::forge::{Change, Event};

pub(crate) use self::access::note_repo_change;
pub(crate) use self::eligibility::Rules;
pub(crate) use self::extra_runners::note_push;
pub(crate) use self::jobs::{excuse, is_owed_a_runner, note_acknowledged};
pub(crate) use self::retries::{judge_answer, judge_refused_launch};
use crate::ecs::TaskId;
use crate::world::{State, World};

/// How often waits and leaks are judged.
const ROUND: Duration = seconds(20);
/// After a deployment, an invocation with the old config can run until the functions' longest timeout.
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
    /// Muster removed a runner or stopped a task that is not its own.
    Trespassed,
    /// A runner was reserved after the day's spend limit was reached.
    Overspent,
    /// A runner was launched for, or ran a job of, a repository that its pool does not allow.
    Forbidden,
    /// A runner was launched that nothing accounts for.
    ExtraRunner,
    /// Unused tasks or refused calls for one repository, or one wider scope, went beyond their budget.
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
    pub breaches: Vec<Breach>,
    rules: Rules,
    jobs: jobs::JobLog,
    turns: waits::Turns,
    leaks: leaks::Ages,
    limits: limits::Limits,
    access: access::Access,
    pushes: extra_runners::Pushes,
    retries: retries::Accounts,
}

/// Judges waits and leaks once in each round, for as long as the world lasts.
pub async fn run(world: World) {
    loop {
        world.pass(ROUND).await;
        (0..world.config().forges.len()).for_each(|site| world.act(site, |forge, now| forge.advance(now)));
        let state = &mut *world.state();
        jobs::expire(state);
        access::note_downtime(state);
        waits::judge(state);
        leaks::judge(state);
    }
}

pub fn breach(state: &mut State, promise: Promise, what: String) {
    let breach = Breach { promise, at: state.clock.now(), what };
    tracing::error!(%breach, "the referee saw a breach");
    state.referee.breaches.push(breach);
}

/// Switches to the rules of a config that has just been deployed.
pub fn adopt_rules(state: &mut State, rules: Rules) {
    limits::retire_caps(state);
    state.referee.rules = rules;
    access::note_new_rules(state);
}

pub fn note_job_event(state: &mut State, site: usize, event: &Event) {
    jobs::log_event(state, site, event);
    if let Change::Started { runner } = event.change
        && let Some(&task) = state.sites[site].connected.get(&runner)
    {
        waits::note_turn(state, task, event.job);
        access::judge_job(state, task, event.job);
    }
}

pub fn judge_launch(state: &mut State, id: TaskId) {
    state.figures.tasks += 1;
    limits::judge_caps(state, id);
    limits::judge_spend(state, id);
    access::judge_launch(state, id);
    extra_runners::judge(state, id);
}

pub fn note_task_stopped(state: &mut State, id: TaskId) {
    limits::settle_cost(state, id);
    retries::judge_unused_task(state, id);
    state.figures.note_stopped(&state.cluster.tasks[&id]);
}

/// Reports a breach if Muster ends this task, or deregisters its runner, during a job's time limit.
pub fn judge_ending(state: &mut State, id: TaskId, how: &str) {
    let task = &state.cluster.tasks[&id];
    let in_time = task.job_started_at.is_some_and(|at| state.clock.now() < at + task.runner.limits.job());
    if let Some(job) = task.job.filter(|_| in_time && state.has_running_job(task)) {
        breach(state, Promise::Killed, format!("job {job} on {}: {how}", task.runner.name));
    }
}

/// Lists the jobs that have not run and the resources that remain. Each is a breach at the end of a run.
pub fn unfinished(state: &State) -> Vec<(Promise, String)> {
    let stranded = waits::jobs_that_never_ran(state).into_iter().map(|what| (Promise::Stranded, what));
    let leaked = leaks::leftovers(state).into_iter().map(|what| (Promise::Leaked, format!("{what} is left")));
    stranded.chain(leaked).collect()
}

/// Returns true only in the round in which `time`, which grows by a round at a time, passes `limit`.
fn just_passed(time: Duration, limit: Duration) -> bool {
    time > limit && time - ROUND <= limit
}
