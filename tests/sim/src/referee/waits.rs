//! Checks promises P1 and P10, that a job which is on offer gets a runner if its pool has room.

use std::collections::HashMap;

use muster_core::time::Time;
use muster_sandbox::forge::{JobId, RepoId, Scope};

use super::eligibility::PoolRule;
use super::excuses::Duty;
use super::jobs::JobKey;
use super::{Promise, ROUND, breach, excuses, just_passed, limits};
use crate::ecs::{Cluster, TaskId};
use crate::world::State;

/// For each pool, when a job of each repository last started on one of its runners.
pub(super) type Turns = HashMap<String, HashMap<RepoId, Time>>;

/// A job that Muster owes a runner now.
#[derive(Clone, Copy)]
struct Waiting {
    key: JobKey,
    repo: RepoId,
    queued_at: Time,
    /// The position of the job's pool in the rules.
    pool: usize,
}

pub(super) fn note_turn(state: &mut State, task: TaskId, job: JobId) {
    let task = &state.cluster.tasks[&task];
    if let Some(job) = state.sites[task.site].forge.job(job) {
        let turns = state.referee.turns.entry(task.runner.pool.clone()).or_default();
        turns.insert(job.repo, state.clock.now());
    }
}

pub(super) fn judge(state: &mut State) {
    if Duty::Launch.is_excused(&state.conditions) || limits::is_near_spend_limit(state) {
        return;
    }
    for key @ (site, repo, id) in jobs_with_room(state) {
        let job = state.referee.jobs.get_mut(key).expect("a waiting job is in the log");
        job.neglected += ROUND;
        state.figures.longest_neglect = state.figures.longest_neglect.max(job.neglected);
        if just_passed(job.neglected, state.conditions.deadline) {
            let repo = &state.sites[site].forge.repo(repo).full_name;
            let what = format!("job {id} of {repo} has been on offer since {}", job.offered_at);
            breach(state, Promise::Stranded, what);
        }
    }
}

pub(super) fn jobs_that_never_ran(state: &State) -> Vec<String> {
    let describe = |Waiting { key: (site, repo, id), .. }| {
        format!("job {id} of {} never ran", state.sites[site].forge.repo(repo).full_name)
    };
    waiting_jobs(state).into_iter().map(describe).collect()
}

/// Returns the jobs that are owed a runner, oldest first, which is how a forge hands them out.
fn waiting_jobs(state: &State) -> Vec<Waiting> {
    let owed = state.referee.jobs.queued().filter_map(|(key @ (site, repo, id), job)| {
        let forge = &state.sites[site].forge;
        // Only a list can show a job whose webhook was lost.
        let cannot_be_found = !job.announced && state.sites[site].hanging_lists.contains(&repo);
        if job.excused
            || cannot_be_found
            || !forge.job(id)?.is_on_offer()
            || excuses::fault_prevents_running(state, site, repo)
        {
            return None;
        }
        let pool = state.referee.rules.pool_for(site, forge.repo(repo), &job.labels)?;
        Some(Waiting { key, repo, queued_at: job.queued_at, pool })
    });
    let mut waiting: Vec<_> = owed.collect();
    waiting.sort_by_key(|job| job.queued_at);
    waiting
}

/// Returns the jobs that would fit under their pool's caps after all that come before them. A slot
/// that is held by a runner which is booting, idle or doomed counts as room.
fn jobs_with_room(state: &State) -> Vec<JobKey> {
    let waiting = waiting_jobs(state);
    let rules = &state.referee.rules.pools;
    let mut with_room = Vec::new();
    // For each pool and repository, this map holds when its oldest job without room was queued.
    let mut without_room = HashMap::new();
    for (position, rule) in rules.iter().enumerate() {
        let line: Vec<_> = waiting.iter().copied().filter(|job| job.pool == position).collect();
        if line.is_empty() {
            continue;
        }
        let mut taken = slots_taken(&state.cluster, rule);
        let mut room = rule.pool.max_runners.saturating_sub(taken.values().sum());
        for job in in_order_of_service(state, rule, line) {
            let taken = taken.entry(Some(Scope::Repo(job.repo))).or_insert(0);
            if room > 0 && rule.pool.max_runners_per_repo.is_none_or(|cap| *taken < cap) {
                room -= 1;
                *taken += 1;
                with_room.push(job);
            } else {
                without_room.entry((position, job.repo)).or_insert(job.queued_at);
            }
        }
    }
    // Where labels overlap, the forge gives a job's runner to an older job whose own pool is full.
    let is_overtaken = |job: &Waiting| {
        rules.iter().enumerate().any(|(position, rival)| {
            rival.site == rules[job.pool].site
                && without_room.get(&(position, job.repo)).is_some_and(|since| *since < job.queued_at)
                && rival.pool.labels.iter().all(|label| rules[job.pool].offers(label))
        })
    };
    with_room.into_iter().filter(|job| !is_overtaken(job)).map(|job| job.key).collect()
}

/// Counts the pool's tasks that have taken a job, by the scope in which their runners were registered.
fn slots_taken(cluster: &Cluster, rule: &PoolRule) -> HashMap<Option<Scope>, u32> {
    let mut taken = HashMap::new();
    for task in cluster.live().filter(|task| task.job.is_some() && task.runner.pool == rule.pool.name) {
        *taken.entry(task.scope()).or_insert(0) += 1;
    }
    taken
}

/// Orders the jobs. With fair shares, every repository's first job comes before any second one, and the
/// repository that was served longest ago leads, so a starved repository is always at the front.
fn in_order_of_service(state: &State, rule: &PoolRule, line: Vec<Waiting>) -> Vec<Waiting> {
    let in_pool = state.cluster.live().filter(|task| task.runner.pool == rule.pool.name);
    let mut scopes = in_pool.filter_map(|task| task.scope());
    // In a wider scope the forge chooses, and it takes the oldest job.
    if !rule.pool.fair_share || scopes.any(|scope| !matches!(scope, Scope::Repo(_))) {
        return line;
    }
    let last_served = |repo| state.referee.turns.get(&rule.pool.name)?.get(&repo).copied();
    let mut in_line = HashMap::new();
    let mut ranked: Vec<_> = line
        .into_iter()
        .map(|job| {
            let round = in_line.entry(job.repo).or_insert(0_usize);
            *round += 1;
            ((*round, last_served(job.repo)), job)
        })
        .collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, job)| job).collect()
}
