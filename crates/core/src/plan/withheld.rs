//! Jobs that the forge calls queued and gives to no idle runner: Actions may be off, a runner group may not
//! admit them, or `max-parallel` may hold them back.

use foldhash::HashMap;

use super::account::STRIKES_TO_PARK;
use super::fleet::{Fleet, Member, Role};
use super::queue::{Demand, Queue};
use super::{Input, Plan, Wait};
use crate::job::{Job, JobState};
use crate::ledger::Ledger;
use crate::time::{Time, minutes};

/// Once this many runners pass a demand over, fresh ones are tried only this many at a time.
const FEW: usize = 3;

/// The oldest job that was still queued at `known_at`, though the member had had the time to take it.
pub(super) fn passed_over_by<'a>(
    member: &Member<'_>,
    known_at: Time,
    queue: &Queue<'a>,
    input: Input<'_>,
    ledger: &Ledger,
) -> Option<&'a Job> {
    let demands = queue.demands.iter().filter(|demand| demand.is_met_by(member.runner, input.forge.kind));
    demands
        .filter_map(|demand| {
            demand.jobs.iter().copied().find(|job| parked_until(job, ledger, input.now).is_none())
        })
        .filter(|job| member.pickup_due(job).is_some_and(|due| due <= known_at))
        .min_by_key(|job| job.since)
}

fn parked_until(job: &Job, ledger: &Ledger, now: Time) -> Option<Time> {
    ledger.strikes.get(&job.id).map(|strikes| strikes.parked_until).filter(|until| *until > now)
}

/// Before pairing: stops counting on runners that take no job, and on jobs that are parked.
pub(super) fn set_aside(input: Input<'_>, fleet: &mut Fleet<'_>, queue: &mut Queue<'_>, plan: &mut Plan) {
    for member in fleet.members.iter_mut().filter(|member| member.role == Role::Idle) {
        if member
            .runner
            .progress
            .audited_at
            .is_some_and(|at| passed_over_by(member, at, queue, input, &plan.ledger).is_some())
        {
            member.role = Role::PassedOver;
        }
    }
    if plan.ledger.strikes.is_empty() {
        return;
    }

    // Under `max-parallel`, each job that ends lets another of its run go.
    let mut turns: HashMap<u64, usize> = HashMap::default();
    for job in input
        .facts
        .jobs
        .values()
        .filter(|job| job.state == JobState::Done && input.now < job.since + minutes(2))
    {
        *turns.entry(job.run_id).or_default() += 1;
    }
    queue.unpaired.retain(|(job, _)| {
        let Some(until) = parked_until(job, &plan.ledger, input.now) else { return true };
        if let Some(turns) = turns.get_mut(&job.run_id).filter(|turns| **turns > 0) {
            *turns -= 1;
            return true;
        }
        plan.look_again(until);
        plan.waits.push((job.id, Wait::Parked { until }));
        false
    });
}

/// After pairing: holds back the replacement of runners that pass jobs over, unless fresh ones do better.
pub(super) fn limit_replacements(
    input: Input<'_>,
    fleet: &Fleet<'_>,
    queue: &mut Queue<'_>,
    plan: &mut Plan,
) {
    let passing_over: Vec<_> =
        fleet.members.iter().filter(|member| member.role == Role::PassedOver).collect();
    if passing_over.is_empty() {
        return;
    }
    let mut holds: Vec<_> =
        queue.demands.iter().map(|demand| hold(demand, &passing_over, fleet, input, &plan.ledger)).collect();
    queue.unpaired.retain(|&(job, position)| {
        let Some((count, witness)) = holds[position].as_mut().filter(|(count, _)| *count > 0) else {
            return true;
        };
        if witness.pickup_due(job) > witness.runner.progress.audited_at {
            return true;
        }
        *count -= 1;
        plan.waits.push((job.id, Wait::PassedOver));
        false
    });
}

/// How many of the demand's jobs get no further runner, and the runner most lately found to pass them over.
fn hold<'a>(
    demand: &Demand<'_>,
    passing_over: &[&'a Member<'a>],
    fleet: &Fleet<'_>,
    input: Input<'_>,
    ledger: &Ledger,
) -> Option<(usize, &'a Member<'a>)> {
    let meets = |member: &&Member<'_>| demand.is_met_by(member.runner, input.forge.kind);
    let passing_over: Vec<_> = passing_over.iter().copied().filter(meets).collect();
    let audited_at = |member: &&Member<'_>| member.runner.progress.audited_at;
    // Runners that have idled out since the job was last parked were tries too.
    let gone =
        ledger.strikes.get(&demand.jobs.first()?.id).map_or(0, |strikes| strikes.count % STRIKES_TO_PARK)
            as usize;
    let first_found_at =
        passing_over.iter().filter_map(audited_at).min().filter(|_| passing_over.len() + gone >= FEW)?;
    let is_fresh = |member: &&Member<'_>| {
        member.runner.reserved_at >= first_found_at
            && matches!(member.role, Role::Starting | Role::Idle | Role::PassedOver)
    };
    let tries_left = FEW.saturating_sub(gone + fleet.members.iter().filter(meets).filter(is_fresh).count());
    let held = passing_over.len().min(demand.jobs.len()).saturating_sub(tries_left);
    Some((held, passing_over.into_iter().max_by_key(audited_at)?))
}
