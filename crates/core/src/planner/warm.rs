//! Runners that are launched ahead of any job: after a push, and to keep a pool warm.

use super::admission::Admission;
use super::fleet::{Fleet, Member, Role};
use super::queue::{Queue, Spec};
use super::scope_ids::ScopeIds;
use super::{Input, Plan};
use crate::config::Pool;
use crate::model::notes::Push;
use crate::model::repo::Scope;
use crate::model::runner::Purpose;
use crate::route::Route;

pub(super) struct WarmRunners<'a, 'f> {
    pub input: Input<'a>,
    pub pool: &'a Pool,
    pub fleet: &'f Fleet<'a>,
    pub scope_ids: &'f ScopeIds<'a>,
}

impl<'a> WarmRunners<'a, '_> {
    pub fn prewarm(&self, queue: &Queue<'_>, admission: &mut Admission<'a, '_>, plan: &mut Plan) {
        let pool = self.pool;
        let Input { records, now, .. } = self.input;
        for push in records.pushes.values() {
            if now >= push.at + Push::FRESH_FOR
                || !pool.prewarm.matches(&push.git_ref)
                || !pool.admits(&push.repo, push.public)
            {
                continue;
            }
            let scope = records.scope_checks.scope_for(pool, &push.repo);
            // A push gets no second runner if one was launched since the push, whatever has become of that runner.
            let mut runners = self.fleet.members.iter().map(|member| member.runner).chain(&plan.launches);
            let answered = runners.any(|runner| {
                runner.pool == pool.name && runner.scope == scope && runner.reserved_at >= push.at
            });
            let mut specs = queue.demands.iter().map(|demand| &demand.spec);
            let has_jobs = specs.any(|spec| spec.route.pool.name == pool.name && spec.scope == scope);
            if !answered && !has_jobs && self.spares(&scope).next().is_none() {
                // A refusal needs no record: the push's jobs will ask again.
                admission.launch(&self.spec(scope), Purpose::Prewarm, false, plan).ok();
            }
        }
    }

    pub fn keep_warm(&self, admission: &mut Admission<'a, '_>, plan: &mut Plan) {
        let pool = self.pool;
        let Input { records, now, .. } = self.input;
        let Some(scope) = &pool.warm_scope else { return };
        if pool.warm_schedule.as_ref().is_some_and(|schedule| !schedule.includes(now))
            || records.scope_checks.failed(pool, scope).is_some()
        {
            return;
        }
        let launches = plan.launches.iter();
        let mut warm =
            launches.filter(|runner| runner.pool == pool.name && runner.purpose == Purpose::Prewarm).count();
        for member in self.spares(scope).filter(|member| member.paired.is_none()) {
            // A warm runner's successor is launched early, so that it boots while the old runner still waits. A boot
            // takes up to half the boot timeout.
            let limits = member.runner.limits;
            let overlap = (limits.boot() * 3 / 4).min(limits.idle() / 2);
            let relieved_at = member.runner.progress.started_at.map(|at| at + limits.idle() - overlap);
            if relieved_at.is_none_or(|at| at > now) {
                warm += 1;
                relieved_at.into_iter().for_each(|at| plan.plan_again_at(at));
            }
        }
        let spec = self.spec(scope.clone());
        for _ in warm..pool.warm_runners as usize {
            if admission.launch(&spec, Purpose::Warm, false, plan).is_err() {
                break;
            }
        }
    }

    /// The spec has no repository id, because the launch finds the repository by its name.
    fn spec(&self, scope: Scope) -> Spec<'a> {
        let route = Route { pool: self.pool, size: self.pool.size };
        Spec { route, scope_id: self.scope_ids.of(&scope, None), scope, repo_id: None, labels: &[] }
    }

    fn spares(&self, scope: &Scope) -> impl Iterator<Item = &Member<'a>> {
        self.fleet.members.iter().filter(move |member| {
            matches!(member.role, Role::Starting | Role::Idle)
                && member.runner.pool == self.pool.name
                && member.runner.scope == *scope
        })
    }
}
