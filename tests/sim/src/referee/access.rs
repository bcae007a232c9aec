//! Checks promise P9, that a job runs only in a pool which allows its repository, even after that changes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_core::model::runner::Purpose;
use muster_core::time::{Time, minutes, seconds};
use muster_sandbox::forge::{JobId, RepoId, Scope};

use super::eligibility::PoolRule;
use super::excuses::Duty;
use super::{OLD_CONFIG_LASTS, Promise, ROUND, breach};
use crate::ecs::TaskId;
use crate::world::State;

/// A launch relies on the forge's answer about the repository, and GitHub may take this long to answer.
const LAUNCH_GRACE: Duration = seconds(10);
/// No webhook reports a change of access, so only the scan, each minute, finds a runner that is already up.
/// This time allows for one scan that just misses the change, one that fails, and one that acts.
const REVOCATION_GRACE: Duration = minutes(3);

/// The moment at which a pool stopped allowing a repository.
#[derive(Clone, Copy)]
struct Ban {
    since: Time,
    /// The value of [`Access::downtime`] when the ban began.
    downtime_then: Duration,
    /// Whether the pool allowed the repository before the ban. If not, no launch for it can be excused.
    was_allowed: bool,
}

struct PoolAccess {
    rule: PoolRule,
    allowed: BTreeSet<RepoId>,
    bans: BTreeMap<RepoId, Ban>,
}

#[derive(Default)]
pub(super) struct Access {
    /// A pool that is removed keeps its last rule, since its runners live on.
    pools: BTreeMap<String, PoolAccess>,
    /// For how long, in all, an outage has kept Muster from taking runners away.
    downtime: Duration,
}

pub(super) fn note_downtime(state: &mut State) {
    if Duty::Revoke.is_excused(&state.conditions) {
        state.referee.access.downtime += ROUND;
    }
}

pub(super) fn note_new_rules(state: &mut State) {
    for rule in &state.referee.rules.pools {
        let fresh = || PoolAccess { rule: rule.clone(), allowed: BTreeSet::new(), bans: BTreeMap::new() };
        state.referee.access.pools.entry(rule.pool.name.clone()).or_insert_with(fresh).rule = rule.clone();
    }
    let in_force_at = state.clock.now() + OLD_CONFIG_LASTS;
    for site in 0..state.sites.len() {
        let repos: Vec<_> = state.sites[site].forge.repos().map(|repo| repo.id).collect();
        repos.into_iter().for_each(|repo| note_repo_change(state, site, repo, in_force_at));
    }
}

pub fn note_repo_change(state: &mut State, site: usize, id: RepoId, at: Time) {
    let repo = state.sites[site].forge.repo(id);
    let Access { pools, downtime } = &mut state.referee.access;
    for pool in pools.values_mut().filter(|pool| pool.rule.site == site) {
        if pool.rule.allows(repo) {
            pool.allowed.insert(id);
            pool.bans.remove(&id);
        } else if repo.removed {
            // A removed repository has no jobs, and a ban on it would make its wider scopes look unsafe.
            pool.allowed.remove(&id);
            pool.bans.remove(&id);
        } else {
            let was_allowed = pool.allowed.remove(&id);
            pool.bans.entry(id).or_insert(Ban { since: at, downtime_then: *downtime, was_allowed });
        }
    }
}

pub(super) fn judge_launch(state: &mut State, id: TaskId) {
    let task = &state.cluster.tasks[&id];
    let forge = &state.sites[task.site].forge;
    let repo = match (task.scope(), task.runner.purpose) {
        (Some(Scope::Repo(repo)), _) => Some(repo),
        (Some(_), Purpose::Job(job)) => forge.job(job).map(|job| job.repo),
        _ => None,
    };
    let (Some(repo), Some(pool)) = (repo, state.referee.access.pools.get(&task.runner.pool)) else {
        return;
    };
    let Some(ban) = pool.bans.get(&repo) else { return };
    if !ban.was_allowed || task.launched_at > ban.since + LAUNCH_GRACE {
        let what = format!(
            "{} was launched in pool {} for {}, forbidden since {}",
            task.runner.name,
            task.runner.pool,
            forge.repo(repo).full_name,
            ban.since
        );
        breach(state, Promise::Forbidden, what);
    }
}

pub(super) fn judge_job(state: &mut State, task: TaskId, job: JobId) {
    let task = &state.cluster.tasks[&task];
    let forge = &state.sites[task.site].forge;
    let access = &state.referee.access;
    let (Some(job), Some(pool), Some(scope)) =
        (forge.job(job), access.pools.get(&task.runner.pool), task.scope())
    else {
        return;
    };
    match (pool.bans.contains_key(&job.repo), task.refused_its_job) {
        (true, false) => {}
        (false, true) => {
            let what =
                format!("job {} on {}: refused, although its pool allows it", job.id, task.runner.name);
            return breach(state, Promise::Killed, what);
        }
        (true, true) | (false, false) => return,
    }
    // A wide scope is unsafe from the moment that the first forbidden repository appears in it.
    let in_scope = pool.bans.iter().filter(|(repo, _)| forge.repo(**repo).scopes().contains(&scope));
    let Some(ban) = in_scope.map(|(_, ban)| ban).min_by_key(|ban| ban.since) else { return };
    let had_to_act_for =
        state.clock.now().since(ban.since).saturating_sub(access.downtime - ban.downtime_then);
    if task.launched_at > ban.since + LAUNCH_GRACE || had_to_act_for > REVOCATION_GRACE {
        let what = format!(
            "job {} of {} started on {} in pool {}, which has been unsafe for it since {}",
            job.id,
            forge.repo(job.repo).full_name,
            task.runner.name,
            task.runner.pool,
            ban.since
        );
        breach(state, Promise::Forbidden, what);
    }
}
