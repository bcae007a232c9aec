//! Keeps checking that runners which wait for a job could be given only jobs that their pool allows.
//!
//! No webhook tells that a repository was moved or made public. Each launch checks first, and these checks cover
//! the time that a runner then spends booting or idle.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::actions::Action;
use super::agenda::{Agenda, Timing, Wanted};
use super::fleet::{Fleet, Member};
use super::queue::Queue;
use crate::model::exposure::needs_check;
use crate::model::ledger::ActionKind;
use crate::model::repo::ScopeId;
use crate::text::stable_hash;
use crate::time::{Time, seconds};

/// A runner is first checked at this age. Most runners have a job by then, and so cost no call.
const FIRST_CHECK_AFTER: Duration = seconds(65);
/// The interval is a little under the schedule's minute, so that each scheduled pass finds the check due.
const CHECK_EVERY: Duration = seconds(45);

pub(super) fn plan_checks(fleet: &Fleet<'_>, queue: &Queue<'_>, agenda: &mut Agenda<'_, '_>) {
    let now = agenda.input.now;
    let waiting = fleet.members.iter().filter(|member| member.awaits_job());
    let (in_repos, in_wide_scopes): (Vec<_>, Vec<_>) = waiting
        .filter(|member| now >= member.runner.reserved_at + FIRST_CHECK_AFTER)
        .partition(|member| member.runner.scope.repo().is_some());
    check_repos(&in_repos, agenda);
    check_scopes(&in_wide_scopes, queue, agenda);
}

fn check_repos(members: &[&Member<'_>], agenda: &mut Agenda<'_, '_>) {
    let mut by_scope: BTreeMap<ScopeId, Vec<_>> = BTreeMap::new();
    for member in members {
        by_scope.entry(member.scope).or_default().push(member.runner);
    }
    for (scope, runners) in by_scope {
        let wanted = Wanted {
            kind: ActionKind::CheckRepo,
            subject: stable_hash(&scope.to_string()),
            scope,
            timing: Timing::Periodic { due: Time(0), every: CHECK_EVERY },
            cost: Some((runners[0].scope.owner(), 1)),
        };
        agenda.offer(wanted, |_| Action::CheckRepo(runners.iter().copied().cloned().collect()));
    }
}

/// A scope that failed its check is checked again while the pool has a use for it.
fn check_scopes(members: &[&Member<'_>], queue: &Queue<'_>, agenda: &mut Agenda<'_, '_>) {
    let input = agenda.input;
    let checks = &input.records.scope_checks;
    let mut scopes = BTreeSet::new();
    for pool in
        input.config.pools_of(input.forge).filter(|pool| !input.records.pause_state.is_draining(&pool.name))
    {
        let own = members.iter().map(|member| member.runner).filter(|runner| runner.pool == pool.name);
        let in_use = own.map(|runner| runner.scope.clone()).filter(|scope| needs_check(pool, scope));
        let demands = queue.demands.iter().filter(|demand| demand.spec.route.pool.name == pool.name);
        let wanted = demands.filter_map(|demand| Some(pool.scope_for(demand.spec.scope.repo()?)));
        let barred =
            wanted.chain(pool.warm_scope.clone()).filter(|scope| checks.failed(pool, scope).is_some());
        scopes.extend(in_use.chain(barred).map(|scope| {
            let due = checks.failed(pool, &scope).map_or(Time(0), |check| check.at + CHECK_EVERY);
            (&pool.name, scope, due)
        }));
    }
    for (pool, scope, due) in scopes {
        let wanted = Wanted {
            kind: ActionKind::CheckScope,
            subject: stable_hash(&format!("{pool}\n{scope}")),
            scope: ScopeId::of_name(&scope),
            timing: Timing::Periodic { due, every: CHECK_EVERY },
            cost: Some((scope.owner(), 2)),
        };
        agenda.offer(wanted, |_| Action::CheckScope { pool: pool.clone(), scope: scope.clone() });
    }
}
