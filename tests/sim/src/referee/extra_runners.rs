//! Checks promise P3: at each launch, the spare runners of its kind must not outnumber their possible uses.
//! These are the queued jobs, the jobs that left the queue without Muster being told, the warm reserve, and
//! the pushes that pre-warm. A repeated webhook adds no use, and a failed or late boot is not a spare.

use std::collections::VecDeque;
use std::time::Duration;

use muster_core::time::{Time, minutes, seconds};
use muster_sandbox::forge::{RepoId, Scope};

use super::{Promise, breach, jobs};
use crate::ecs::{Registration, SimTask, TaskId};
use crate::world::State;

/// A plan may rely on records that were read up to one planner's lease earlier.
const PLANNING: Duration = seconds(10);
/// A push's webhook can be a minute late, and its runner is reserved within another minute.
const PUSH_COUNTS_FOR: Duration = minutes(2);

pub(super) struct Push {
    at: Time,
    site: usize,
    repo: RepoId,
    git_ref: String,
}

pub(super) type Pushes = VecDeque<Push>;

pub fn note_push(state: &mut State, site: usize, repo: RepoId, git_ref: String) {
    let at = state.clock.now();
    let pushes = &mut state.referee.pushes;
    pushes.retain(|push| at < push.at + PUSH_COUNTS_FOR * 2);
    pushes.push_back(Push { at, site, repo, git_ref });
}

pub(super) fn judge(state: &mut State, id: TaskId) {
    let task = &state.cluster.tasks[&id];
    let Some(registration) = &task.registered_as else { return };
    let planned_at = task.reserved_at - PLANNING;
    let (jobs, oldest) = jobs_for(state, task.site, registration, planned_at);
    let is_alike = |other: &&SimTask| {
        other.site == task.site
            && other.registered_as.as_ref().is_some_and(|theirs| {
                theirs.scope == registration.scope && theirs.labels == registration.labels
            })
            && other.runner.pool == task.runner.pool
            && other.runner.size == task.runner.size
            && other.runner.serial < task.runner.serial
    };
    let alike = state.cluster.live().filter(is_alike);
    let spares = alike.filter(|other| can_count_on(state, other, planned_at, oldest)).count();
    let reserve = reserve_for(state, task, registration.scope, planned_at);
    if spares >= jobs + reserve {
        let what = format!(
            "{} was launched for {} beside {spares} spare runners, with {jobs} jobs and {reserve} to keep \
             warm",
            task.runner.name, task.runner.scope
        );
        breach(state, Promise::ExtraRunner, what);
    }
}

/// Returns how many jobs the runner could take that, as far as Muster had been told, were queued at some time
/// since `planned_at`. It also returns when the oldest of them was queued.
fn jobs_for(
    state: &State,
    site: usize,
    registration: &Registration,
    planned_at: Time,
) -> (usize, Option<Time>) {
    let has_label = |label: &String| registration.labels.iter().any(|own| own.eq_ignore_ascii_case(label));
    let queued_at: Vec<_> = jobs::logged_jobs_in(state, site, registration.scope)
        .filter(|job| {
            job.leaving_heard_at.is_none_or(|at| at >= planned_at) && job.labels.iter().all(has_label)
        })
        .map(|job| job.queued_at)
        .collect();
    (queued_at.len(), queued_at.into_iter().min())
}

/// Whether the task was a spare at `planned_at`, and has given no cause for doubt since.
fn can_count_on(state: &State, task: &SimTask, planned_at: Time, oldest_job: Option<Time>) -> bool {
    let now = state.clock.now();
    let limits = task.runner.limits;
    let is_used = task.job_started_at.is_some_and(|at| at < planned_at || !state.has_running_job(task));
    if task.is_doubtful || is_used {
        return false;
    }
    let forge = &state.sites[task.site].forge;
    let is_registered = || task.registered_as.as_ref().is_some_and(|own| forge.runner(own.id).is_some());
    if task.job.is_none() && (task.stop_cause.is_some() || !is_registered()) {
        return false;
    }
    if !task.start_heard && now >= task.reserved_at + limits.boot() {
        return false;
    }
    task.started_at.map(Time::from).is_none_or(|started_at| {
        // A runner's successor must be launched one boot time before the runner retires.
        let retires_soon = now + limits.boot() >= started_at + limits.idle();
        let passes_a_job_over = oldest_job.is_some_and(|at| now >= at.max(started_at) + limits.pickup());
        !retires_soon && !passes_a_job_over
    })
}

/// Returns how many runners the pool's settings ask for without a job.
fn reserve_for(state: &State, task: &SimTask, scope: Scope, planned_at: Time) -> usize {
    let Some(pool) = state.config.pools.get(&task.runner.pool) else { return 0 };
    let in_hours = pool.warm_schedule.as_ref().is_none_or(|hours| hours.includes(task.runner.reserved_at));
    let forge = &state.sites[task.site].forge;
    let prewarms = |push: &&Push| {
        push.site == task.site
            && planned_at < push.at + PUSH_COUNTS_FOR
            && forge.repo(push.repo).scopes().contains(&scope)
            && pool.prewarm.matches(&push.git_ref)
    };
    pool.warm_runners as usize * usize::from(in_hours) + state.referee.pushes.iter().filter(prewarms).count()
}
