//! P9: a job runs only if its repository is allowed in that pool, whatever was renamed, moved or made public.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_core::model::runner::Purpose;
use muster_core::time::{Time, minutes, seconds};
use muster_sandbox::forge::{JobId, RepoId, Scope};

use super::eligibility::PoolRule;
use super::excuses::Duty;
use super::{OLD_CONFIG_LASTS, Promise, ROUND};
use crate::ecs::TaskId;
use crate::world::State;

/// A launch rests on the forge's answer about the repository, and GitHub may take this long over one request.
const LAUNCH_GRACE: Duration = seconds(10);
/// No webhook tells of a change, so a runner that is already up is found by the minute's scan. This allows one
/// scan that just misses the change, one that fails, and one that acts.
const REVOCATION_GRACE: Duration = minutes(3);

/// The moment at which a pool stopped allowing a repository.
#[derive(Clone, Copy)]
struct Ban {
    since: Time,
    /// [`Access::downtime`] at that moment.
    downtime_then: Duration,
    /// False if the repository was forbidden from the start, so that no launch can have been meant for it.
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

impl State {
    pub(super) fn note_downtime(&mut self) {
        if self.outage_excuses(Duty::Revoke) {
            self.referee.access.downtime += ROUND;
        }
    }

    pub(super) fn note_new_rules(&mut self) {
        for rule in &self.referee.rules.pools {
            let fresh = || PoolAccess { rule: rule.clone(), allowed: BTreeSet::new(), bans: BTreeMap::new() };
            self.referee.access.pools.entry(rule.pool.name.clone()).or_insert_with(fresh).rule = rule.clone();
        }
        let in_force_at = self.clock.now() + OLD_CONFIG_LASTS;
        for site in 0..self.sites.len() {
            let repos: Vec<_> = self.sites[site].forge.repos().map(|repo| repo.id).collect();
            repos.into_iter().for_each(|repo| self.note_repo_change(site, repo, in_force_at));
        }
    }

    pub fn note_repo_change(&mut self, site: usize, id: RepoId, at: Time) {
        let repo = self.sites[site].forge.repo(id);
        let Access { pools, downtime } = &mut self.referee.access;
        for pool in pools.values_mut().filter(|pool| pool.rule.site == site) {
            if pool.rule.allows(repo) {
                pool.allowed.insert(id);
                pool.bans.remove(&id);
            } else if repo.removed {
                // It has no jobs to run, and must not make a wide scope look as if it held a forbidden one.
                pool.allowed.remove(&id);
                pool.bans.remove(&id);
            } else {
                let was_allowed = pool.allowed.remove(&id);
                pool.bans.entry(id).or_insert(Ban { since: at, downtime_then: *downtime, was_allowed });
            }
        }
    }

    pub(super) fn judge_launch_access(&mut self, id: TaskId) {
        let task = &self.cluster.tasks[&id];
        let forge = &self.sites[task.site].forge;
        let repo = match (task.scope(), task.runner.purpose) {
            (Some(Scope::Repo(repo)), _) => Some(repo),
            (Some(_), Purpose::Job(job)) => forge.job(job).map(|job| job.repo),
            _ => None,
        };
        let (Some(repo), Some(pool)) = (repo, self.referee.access.pools.get(&task.runner.pool)) else {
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
            self.breach(Promise::Forbidden, what);
        }
    }

    pub(super) fn judge_job_access(&mut self, task: TaskId, job: JobId) {
        let task = &self.cluster.tasks[&task];
        let forge = &self.sites[task.site].forge;
        let access = &self.referee.access;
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
                return self.breach(Promise::Killed, what);
            }
            (true, true) | (false, false) => return,
        }
        // A wide scope is unsafe from the moment that the first forbidden repository appears in it.
        let in_scope = pool.bans.iter().filter(|(repo, _)| forge.repo(**repo).scopes().contains(&scope));
        let Some(ban) = in_scope.map(|(_, ban)| ban).min_by_key(|ban| ban.since) else { return };
        let had_to_act_for =
            self.clock.now().since(ban.since).saturating_sub(access.downtime - ban.downtime_then);
        if task.launched_at > ban.since + LAUNCH_GRACE || had_to_act_for > REVOCATION_GRACE {
            let what = format!(
                "job {} of {} started on {} in pool {}, which has been unsafe for it since {}",
                job.id,
                forge.repo(job.repo).full_name,
                task.runner.name,
                task.runner.pool,
                ban.since
            );
            self.breach(Promise::Forbidden, what);
        }
    }
}
