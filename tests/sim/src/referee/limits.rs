//! Checks promise P4, that no launch goes past a pool's cap, a repository's cap or the day's spend limit.

use muster_core::config::{Config, Pool};
use muster_core::model::spend::hourly_cost;
use muster_core::time::{Time, hours};

use super::{OLD_CONFIG_LASTS, Promise, breach};
use crate::ecs::{SimTask, TaskId};
use crate::world::State;

/// Muster may stop launching at this share of the limit, since it counts more task time than is billed.
const NEAR_THE_LIMIT: f64 = 0.98;

#[derive(Default)]
pub(super) struct Limits {
    /// The pools of earlier configs, each with the time until which an invocation may still obey it.
    retired_pools: Vec<(Pool, Time)>,
    /// The beginning of the day that `settled_cost` is for.
    settled_day: Time,
    /// What the tasks that have stopped cost on that day.
    settled_cost: f64,
}

impl Limits {
    fn settled_on(&self, day: Time) -> f64 {
        if self.settled_day == day { self.settled_cost } else { 0.0 }
    }
}

pub(super) fn retire_caps(state: &mut State) {
    let now = state.clock.now();
    let retired = &mut state.referee.limits.retired_pools;
    retired.retain(|(_, until)| now < *until);
    retired.extend(state.referee.rules.pools.iter().map(|rule| (rule.pool.clone(), now + OLD_CONFIG_LASTS)));
}

pub(super) fn judge_caps(state: &mut State, id: TaskId) {
    let launched = &state.cluster.tasks[&id];
    let Some(pool) = state.config.pools.get(&launched.runner.pool) else { return };
    let in_pool = state.cluster.live().filter(|task| task.runner.pool == pool.name);
    let count = in_pool.clone().count() as u32;
    let in_scope =
        in_pool.filter(|task| task.scope().is_some() && task.scope() == launched.scope()).count() as u32;
    state.figures.launches_to_the_cap += u64::from(count == pool.max_runners);

    let fits = |pool: &Pool| {
        count <= pool.max_runners && pool.max_runners_per_repo.is_none_or(|cap| in_scope <= cap)
    };
    let mut retired = state.referee.limits.retired_pools.iter();
    if !fits(pool)
        && !retired.any(|(old, until)| old.name == pool.name && launched.launched_at < *until && fits(old))
    {
        let what =
            format!("pool {} has {count} tasks, {in_scope} of them for {}", pool.name, launched.runner.scope);
        breach(state, Promise::OverTheCap, what);
    }
}

pub(super) fn judge_spend(state: &mut State, id: TaskId) {
    let Some(limit) = state.config.spend.daily_limit else { return };
    let task = &state.cluster.tasks[&id];
    let spent = spent_until(state, task.reserved_at);
    if spent >= limit {
        breach(state, Promise::Overspent, format!("{} at {spent:.4} of {limit}", task.runner.name));
    }
}

pub(super) fn is_near_spend_limit(state: &State) -> bool {
    let limit = state.config.spend.daily_limit;
    limit.is_some_and(|limit| spent_until(state, state.clock.now()) >= limit * NEAR_THE_LIMIT)
}

pub(super) fn settle_cost(state: &mut State, id: TaskId) {
    let now = state.clock.now();
    let (day, _) = state.config.spend.day(now);
    let total =
        state.referee.limits.settled_on(day) + cost(&state.config, &state.cluster.tasks[&id], day, now);
    state.referee.limits.settled_day = day;
    state.referee.limits.settled_cost = total;
}

fn cost(config: &Config, task: &SimTask, from: Time, until: Time) -> f64 {
    let time = until.since(from.max(task.billed_from()));
    hourly_cost(config, &task.runner) * time.div_duration_f64(hours(1))
}

/// Returns what had been spent by `time` on its day. That time must be now or a moment ago.
fn spent_until(state: &State, time: Time) -> f64 {
    let (day, _) = state.config.spend.day(time);
    state.referee.limits.settled_on(day)
        + state.cluster.live().map(|task| cost(&state.config, task, day, time)).sum::<f64>()
}
