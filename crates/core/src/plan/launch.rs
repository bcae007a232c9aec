//! Who gets a runner next: queued jobs, then pushes, then the warm reserve.

use foldhash::HashMap;

use super::fleet::{Fleet, Member, Role};
use super::gate::Gate;
use super::queue::Queue;
use super::{Input, Plan, Wait};
use crate::config::Pool;
use crate::job::Job;
use crate::notes::Push;
use crate::repo::Scope;
use crate::route::Route;
use crate::runner::Purpose;

/// Returns, for each full pool, how many jobs want a place in it.
pub(super) fn for_the_unpaired<'a>(
    input: Input<'a>,
    fleet: &Fleet<'a>,
    queue: &Queue<'a>,
    plan: &mut Plan,
) -> HashMap<&'a str, usize> {
    let mut gate = Gate::new(input, fleet, &plan.ledger);
    // What stops one job of a demand stops the rest.
    let mut stopped: Vec<Option<Wait>> = vec![None; queue.demands.len()];
    let mut unserved = vec![0; queue.demands.len()];
    for (job, position) in in_turn(input, fleet, queue) {
        let demand = &queue.demands[position];
        if stopped[position].is_none() {
            stopped[position] =
                gate.launch(demand.route, &demand.scope, demand.labels, Purpose::Job(job.id), plan).err();
        }
        unserved[position] += usize::from(stopped[position] == Some(Wait::PoolFull));
        plan.waits.push((job.id, stopped[position].clone().unwrap_or(Wait::Launching)));
    }

    let mut wanting_places = HashMap::default();
    for (demand, count) in queue.demands.iter().zip(unserved).filter(|(_, count)| *count > 0) {
        *wanting_places.entry(demand.route.pool.name.as_str()).or_default() += count;
    }
    for pool in input.config.pools_of(input.forge) {
        prewarm(input, pool, fleet, queue, &mut gate, plan);
        keep_warm(input, pool, fleet, &mut gate, plan);
    }
    wanting_places
}

/// Oldest first, except that in a pool with fair shares the repositories take turns.
fn in_turn<'a>(input: Input<'_>, fleet: &Fleet<'_>, queue: &Queue<'a>) -> Vec<(&'a Job, usize)> {
    let mut order = queue.unpaired.clone();
    for pool in input.config.pools_of(input.forge).filter(|pool| pool.fair_share) {
        // For each repository: how many of its jobs are in line already, and its latest runner.
        let mut turns: HashMap<&Scope, (usize, u64)> = fleet
            .members
            .iter()
            .filter(|member| member.runner.pool == pool.name)
            .map(|member| (&member.runner.scope, (0, member.runner.serial)))
            .collect();
        let slots: Vec<_> = (0..order.len())
            .filter(|slot| queue.demands[order[*slot].1].route.pool.name == pool.name)
            .collect();
        let mut line: Vec<_> = slots
            .iter()
            .map(|slot| {
                let turn = turns.entry(&queue.demands[order[*slot].1].scope).or_default();
                turn.0 += 1;
                (*turn, order[*slot])
            })
            .collect();
        line.sort_by_key(|(turn, _)| *turn);
        for (slot, (_, entry)) in slots.into_iter().zip(line) {
            order[slot] = entry;
        }
    }
    order
}

fn spares<'a>(
    fleet: &'a Fleet<'_>,
    pool: &'a Pool,
    scope: &'a Scope,
) -> impl Iterator<Item = &'a Member<'a>> {
    fleet.members.iter().filter(move |member| {
        matches!(member.role, Role::Starting | Role::Idle)
            && member.runner.pool == pool.name
            && member.runner.scope == *scope
    })
}

fn prewarm<'a>(
    input: Input<'_>,
    pool: &'a Pool,
    fleet: &Fleet<'_>,
    queue: &Queue<'_>,
    gate: &mut Gate<'a>,
    plan: &mut Plan,
) {
    for push in input.facts.pushes.values() {
        if input.now >= push.at + Push::FRESH_FOR
            || !pool.prewarm.matches(&push.git_ref)
            || (push.public && !pool.allow_public)
        {
            continue;
        }
        let scope = pool.scope_for(&push.repo);
        // A runner launched since the push answers it, whatever has become of that runner.
        let mut runners = fleet.members.iter().map(|member| member.runner).chain(&plan.launches);
        let answered = runners
            .any(|runner| runner.pool == pool.name && runner.scope == scope && runner.reserved_at >= push.at);
        let has_jobs =
            queue.demands.iter().any(|demand| demand.route.pool.name == pool.name && demand.scope == scope);
        if !answered && !has_jobs && spares(fleet, pool, &scope).next().is_none() {
            // A refusal needs no record: the push's jobs will ask again.
            gate.launch(Route { pool, size: pool.size }, &scope, &[], Purpose::Prewarm, plan).ok();
        }
    }
}

fn keep_warm<'a>(input: Input<'_>, pool: &'a Pool, fleet: &Fleet<'_>, gate: &mut Gate<'a>, plan: &mut Plan) {
    let Some(scope) = &pool.warm_scope else { return };
    if pool.warm_schedule.as_ref().is_some_and(|schedule| !schedule.includes(input.now)) {
        return;
    }
    let mut warm = plan
        .launches
        .iter()
        .filter(|runner| runner.pool == pool.name && runner.purpose == Purpose::Prewarm)
        .count();
    for member in spares(fleet, pool, scope).filter(|member| member.paired.is_none()) {
        // Its successor is launched and boots while it still waits. A boot takes up to half the timeout.
        let limits = member.runner.limits;
        let relieved_at = member
            .runner
            .progress
            .started_at
            .map(|at| at + limits.idle() - (limits.boot() * 3 / 4).min(limits.idle() / 2));
        if relieved_at.is_none_or(|at| at > input.now) {
            warm += 1;
            relieved_at.into_iter().for_each(|at| plan.look_again(at));
        }
    }
    for _ in warm..pool.warm_runners as usize {
        if gate.launch(Route { pool, size: pool.size }, scope, &[], Purpose::Warm, plan).is_err() {
            break;
        }
    }
}
