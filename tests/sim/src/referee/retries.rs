//! Checks promise P4, that every retry has a budget. Each scope has an account for each kind of waste. It
//! allows a burst, a rate, and one more try for each job, since a first try cannot know that it will fail.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::{Request, StatusCode};
use muster_core::model::runner::{Purpose, Runner};
use muster_core::time::{Time, hours};
use muster_sandbox::forge::{Call, Scope};

use super::jobs::JobKey;
use super::{Promise, breach, jobs};
use crate::ecs::TaskId;
use crate::world::State;

/// A throttled call costs a tenth of a launch, because a launch is sent ten times before it fails.
const THROTTLED_CALL: f64 = 0.1;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Waste {
    /// Tasks of this pool that ran no job.
    UnusedTasks(String),
    /// Registrations that the forge refused, and RunTask calls that ECS refused.
    RefusedLaunches,
    /// Every other call that the forge refused.
    RefusedCalls,
}

impl Waste {
    /// Returns how much of this waste is allowed at once, and how much more in each hour.
    fn budget(&self) -> (f64, f64) {
        match self {
            // The rate is twice that of a breaker's trial launches at its longest delay, four minutes.
            Self::UnusedTasks(_) => (20.0, 30.0),
            // The rate is twice that of the retries during a shortage, which are a minute apart.
            Self::RefusedLaunches => (30.0, 120.0),
            // The rate is ten for each minute's scan and clean-up, or a twentieth of an App's allowance.
            Self::RefusedCalls => (300.0, 600.0),
        }
    }
}

struct Account {
    debt: f64,
    as_of: Time,
}

#[derive(Default)]
pub(super) struct Accounts(BTreeMap<(usize, Scope), BTreeMap<Waste, Account>>);

pub(super) fn judge_unused_task(state: &mut State, id: TaskId) {
    let task = &state.cluster.tasks[&id];
    let Some(scope) = task.scope().filter(|_| task.job.is_none()) else { return };
    let waited = task.started_at.map(|at| state.clock.now().since(at.into()));
    // A warm or pre-warmed runner that waited out its idle limit did what the config asked of it.
    let served_as_reserve = matches!(task.runner.purpose, Purpose::Warm | Purpose::Prewarm)
        && task.registration.is_some()
        && waited >= Some(task.runner.limits.idle());
    if !served_as_reserve {
        charge(state, task.site, scope, Waste::UnusedTasks(task.runner.pool.clone()), 1.0);
    }
}

/// Charges the runner's scope for a RunTask call that started no task.
pub fn judge_refused_launch(state: &mut State, site: usize, runner: &Runner, throttled: bool) {
    let scope = state.sites[site]
        .registration_of(&runner.name)
        .map_or(Scope::Instance, |registered| registered.scope);
    charge(state, site, scope, Waste::RefusedLaunches, if throttled { THROTTLED_CALL } else { 1.0 });
}

pub fn judge_answer(state: &mut State, site: usize, request: &Request<Bytes>, status: StatusCode) {
    if !status.is_client_error() && !status.is_server_error() {
        return;
    }
    let (call, scope) = state.sites[site].forge.classify(request);
    let waste = match call {
        Call::Register | Call::RegistrationToken => Waste::RefusedLaunches,
        // A 404 for a job or a runner says that it is gone, which is a normal answer for any job.
        Call::GetJob | Call::GetRunner | Call::DeleteRunner if status == StatusCode::NOT_FOUND => return,
        _ => Waste::RefusedCalls,
    };
    charge(state, site, scope.unwrap_or(Scope::Instance), waste, 1.0);
}

fn charge(state: &mut State, site: usize, scope: Scope, waste: Waste, amount: f64) {
    let now = state.clock.now();
    let (burst, per_hour) = waste.budget();
    let jobs = jobs::logged_jobs_in(state, site, scope).count();
    let accounts = state.referee.retries.0.entry((site, scope)).or_default();
    let account = accounts.entry(waste.clone()).or_insert(Account { debt: 0.0, as_of: now });
    let earned = per_hour * now.since(account.as_of).div_duration_f64(hours(1));
    account.debt = (account.debt - earned).max(0.0) + amount;
    account.as_of = now;
    if account.debt > burst + jobs as f64 {
        // The debt is reset, so that a breach is reported once for each budget spent and not for each retry.
        let debt = std::mem::take(&mut account.debt);
        let site = &state.sites[site];
        let whose = match scope {
            Scope::Repo(repo) => site.forge.repo(repo).full_name.clone(),
            Scope::Owner(_) | Scope::Instance => format!("{scope:?}"),
        };
        let what = format!(
            "{waste:?} of {whose} on {}: {debt:.0} beyond the hourly rate, for {jobs} jobs",
            site.name
        );
        breach(state, Promise::RetryStorm, what);
    }
}

/// Forgives one try in each of the job's scopes as the job leaves the log and stops adding to their budgets.
pub(super) fn pay_job_allowance(state: &mut State, (site, repo, _): JobKey) {
    for scope in state.sites[site].forge.repo(repo).scopes() {
        for account in
            state.referee.retries.0.get_mut(&(site, scope)).into_iter().flat_map(BTreeMap::values_mut)
        {
            account.debt = (account.debt - 1.0).max(0.0);
        }
    }
}
