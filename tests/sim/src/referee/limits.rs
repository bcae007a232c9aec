//! P4: no launch goes past a pool's cap, a repository's cap or the day's spend limit.

use muster_core::config::Pool;
use muster_core::model::spend::hourly_cost;
use muster_core::time::{Time, hours};

use super::{OLD_CONFIG_LASTS, Promise};
use crate::ecs::{SimTask, TaskId};
use crate::world::State;

/// Muster may stop a little early, since it counts a task from RunTask until it hears of its end.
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

impl State {
    pub(super) fn retire_caps(&mut self) {
        let now = self.clock.now();
        let retired = &mut self.referee.limits.retired_pools;
        retired.retain(|(_, until)| now < *until);
        retired
            .extend(self.referee.rules.pools.iter().map(|rule| (rule.pool.clone(), now + OLD_CONFIG_LASTS)));
    }

    pub(super) fn judge_caps(&mut self, id: TaskId) {
        let launched = &self.cluster.tasks[&id];
        let Some(pool) = self.config.pools.get(&launched.runner.pool) else { return };
        let in_pool = self.cluster.live().filter(|task| task.runner.pool == pool.name);
        let count = in_pool.clone().count() as u32;
        let in_scope =
            in_pool.filter(|task| task.scope().is_some() && task.scope() == launched.scope()).count() as u32;
        self.figures.launches_to_the_cap += u64::from(count == pool.max_runners);

        let fits = |pool: &Pool| {
            count <= pool.max_runners && pool.max_runners_per_repo.is_none_or(|cap| in_scope <= cap)
        };
        let mut retired = self.referee.limits.retired_pools.iter();
        if !fits(pool)
            && !retired
                .any(|(old, until)| old.name == pool.name && launched.launched_at < *until && fits(old))
        {
            let what = format!(
                "pool {} has {count} tasks, {in_scope} of them for {}",
                pool.name, launched.runner.scope
            );
            self.breach(Promise::OverTheCap, what);
        }
    }

    pub(super) fn judge_spend(&mut self, id: TaskId) {
        let Some(limit) = self.config.spend.daily_limit else { return };
        let task = &self.cluster.tasks[&id];
        let spent = self.spent_until(task.reserved_at);
        if spent >= limit {
            self.breach(Promise::Overspent, format!("{} at {spent:.4} of {limit}", task.runner.name));
        }
    }

    pub(super) fn is_near_spend_limit(&self) -> bool {
        self.config
            .spend
            .daily_limit
            .is_some_and(|limit| self.spent_until(self.clock.now()) >= limit * NEAR_THE_LIMIT)
    }

    pub(super) fn settle_cost(&mut self, id: TaskId) {
        let now = self.clock.now();
        let (day, _) = self.config.spend.day(now);
        let total = self.settled_on(day) + self.cost(&self.cluster.tasks[&id], day, now);
        self.referee.limits.settled_day = day;
        self.referee.limits.settled_cost = total;
    }

    fn settled_on(&self, day: Time) -> f64 {
        let limits = &self.referee.limits;
        if limits.settled_day == day { limits.settled_cost } else { 0.0 }
    }

    fn cost(&self, task: &SimTask, from: Time, until: Time) -> f64 {
        let time = until.since(from.max(task.billed_from()));
        hourly_cost(&self.config, &task.runner) * time.div_duration_f64(hours(1))
    }

    /// On the day of `time`, which is now or a moment ago.
    fn spent_until(&self, time: Time) -> f64 {
        let (day, _) = self.config.spend.day(time);
        self.settled_on(day) + self.cluster.live().map(|task| self.cost(task, day, time)).sum::<f64>()
    }
}
