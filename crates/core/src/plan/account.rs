//! Draws the lessons from runners that have ended, once each.

use std::time::Duration;

use super::Input;
use super::chores::cleanup_key;
use super::fleet::{Fleet, Member};
use super::queue::Queue;
use super::withheld::passed_over_by;
use crate::brake::{Brake, Step};
use crate::job::JobState;
use crate::ledger::Ledger;
use crate::runner::{Cause, End, Runner};
use crate::spend::{Spend, cost, hourly_cost};
use crate::time::{Time, doubled, hours, minutes};

pub(super) const STRIKES_TO_PARK: u32 = 3;
/// Good probes after which a brake on launches is forgotten.
const PROBES_TO_RELEASE: usize = 8;
/// The ledger is one item of at most 400 KB, and an outage can fail every repository at once.
const MOST_BRAKES: usize = 250;
const MOST_STRUCK_JOBS: usize = 1000;
const INTERRUPTIONS_TO_AVOID_SPOT: usize = 3;
const INTERRUPTION_MEMORY: Duration = minutes(30);

pub(super) fn for_endings(input: Input<'_>, fleet: &Fleet<'_>, queue: &Queue<'_>, ledger: &mut Ledger) {
    forget_the_past(input, ledger);
    ledger.brakes.retain_mut(|brake| still_needed(brake, fleet, input.now));

    // A clean-up entry in the ledger marks an end as accounted for.
    let fresh: Vec<_> = fleet
        .members
        .iter()
        .filter_map(|member| Some((member, member.runner.progress.end.as_ref()?)))
        .filter(|(member, _)| {
            !member.runner.progress.cleaned && !input.ledger.chores.contains_key(&cleanup_key(member.runner))
        })
        .collect();
    for &(member, end) in &fresh {
        let runner = member.runner;
        if runner.progress.started_at.is_some() {
            retry_after_quota(ledger, input.now);
        }
        if end.cause == Cause::Idle {
            strike(member, end, queue, input, ledger);
        } else if !(runner.spot && avoid_spot(runner, end, ledger, input.now)) {
            apply_brake(member, end, fleet, ledger, input.now);
        }
    }
    if input.config.spend.daily_limit.is_some() {
        add_up_spend(input, fleet, fresh.iter().map(|(member, _)| member.runner), &mut ledger.spend);
    }
}

fn forget_the_past(input: Input<'_>, ledger: &mut Ledger) {
    let (facts, now) = (input.facts, input.now);
    ledger.reservations.retain(|runner| !facts.runners.contains_key(&runner.name));
    ledger.strikes.retain(|id, _| facts.jobs.get(id).is_some_and(|job| job.state == JobState::Queued));
    ledger.points.forget_old(now);
    ledger.spot.retain(|_, health| {
        health.interruptions.retain(|at| *at + INTERRUPTION_MEMORY > now);
        health.avoid_until > now || !health.interruptions.is_empty()
    });
    let heard_at = facts.jobs.values().filter_map(|job| job.heard_at).max();
    if heard_at > ledger.last_webhook.map(|last| last + minutes(1)) {
        ledger.last_webhook = heard_at;
    }
}

fn passed<'a>(
    step: &'a Step,
    after_serial: u64,
    fleet: &'a Fleet<'_>,
) -> impl Iterator<Item = &'a Member<'a>> {
    fleet.members.iter().filter(move |member| {
        let runner = member.runner;
        runner.serial > after_serial
            && step.concerns(&runner.pool, runner.size, &runner.scope)
            && step.passed_by(runner, member.took.is_some())
    })
}

fn still_needed(brake: &mut Brake, fleet: &Fleet<'_>, now: Time) -> bool {
    // With nothing to launch there is no probe, and an old verdict should not stand for ever.
    if now > brake.until.max(brake.last.at) + minutes(30) {
        return false;
    }
    if matches!(brake.step, Step::Boot(_)) {
        return passed(&brake.step, brake.first_serial, fleet).next().is_none();
    }
    let good_probes = passed(&brake.step, brake.probes_after, fleet).count();
    if good_probes > 0 {
        brake.relent();
    }
    good_probes < PROBES_TO_RELEASE && (brake.failures > 0 || now < brake.last.at + minutes(1))
}

fn apply_brake(member: &Member<'_>, end: &End, fleet: &Fleet<'_>, ledger: &mut Ledger, now: Time) {
    let runner = member.runner;
    let Some(step) = Step::failed_by(runner, member.took.is_some()) else { return };
    if matches!(step, Step::Boot(_)) && passed(&step, runner.serial, fleet).next().is_some() {
        // A later runner booted, so this is not a failure in a row.
        return;
    }
    let position = ledger.brakes.iter().position(|brake| brake.step == step).unwrap_or_else(|| {
        if ledger.brakes.len() >= MOST_BRAKES
            && let Some(soonest_over) = (0..ledger.brakes.len()).min_by_key(|at| ledger.brakes[*at].until)
        {
            ledger.brakes.swap_remove(soonest_over);
        }
        ledger.brakes.push(Brake::new(step, runner, end));
        ledger.brakes.len() - 1
    });
    ledger.brakes[position].fail(runner, end, ledger.serial, now);
}

/// A task that ended has given its vCPUs back.
fn retry_after_quota(ledger: &mut Ledger, now: Time) {
    for brake in ledger.brakes.iter_mut().filter(|brake| brake.last.cause == Cause::Quota) {
        brake.until = brake.until.min(now);
    }
}

/// Returns whether the end was Spot's doing, which says nothing against on-demand capacity.
fn avoid_spot(runner: &Runner, end: &End, ledger: &mut Ledger, now: Time) -> bool {
    if !matches!(end.cause, Cause::NoCapacity | Cause::Quota | Cause::SpotInterruption) {
        return false;
    }
    let health = ledger.spot.entry(runner.pool.clone()).or_default();
    if end.cause == Cause::SpotInterruption {
        health.interruptions.push(now);
    } else {
        health.avoid_until = health.avoid_until.max(now + minutes(5));
    }
    if health.interruptions.len() >= INTERRUPTIONS_TO_AVOID_SPOT {
        health.interruptions.clear();
        health.avoid_until = now + INTERRUPTION_MEMORY;
    }
    true
}

/// The table's word is enough here, so that launches stay bounded while the API cannot be read.
fn strike(member: &Member<'_>, end: &End, queue: &Queue<'_>, input: Input<'_>, ledger: &mut Ledger) {
    let progress = &member.runner.progress;
    let available_until = if progress.deregistered { progress.audited_at } else { Some(end.at) };
    let Some(job) = available_until.and_then(|at| passed_over_by(member, at, queue, input, ledger)) else {
        return;
    };
    if ledger.strikes.len() >= MOST_STRUCK_JOBS && !ledger.strikes.contains_key(&job.id) {
        return;
    }
    let strikes = ledger.strikes.entry(job.id).or_default();
    strikes.count += 1;
    if strikes.count.is_multiple_of(STRIKES_TO_PARK) {
        strikes.parked_until = input.now + doubled(minutes(5), strikes.count / STRIKES_TO_PARK - 1, hours(4));
    }
}

fn add_up_spend<'a>(
    input: Input<'_>,
    fleet: &Fleet<'_>,
    ended: impl Iterator<Item = &'a Runner>,
    spend: &mut Spend,
) {
    let (config, now) = (input.config, input.now);
    let (day, _) = config.spend.day(now);
    let running = || {
        fleet
            .holding_places()
            .map(|member| member.runner)
            .filter(|runner| runner.progress.launched_at.is_some())
    };
    let hourly = running().map(|runner| hourly_cost(config, runner)).sum();
    *spend = Spend {
        day,
        settled: if spend.day == day { spend.settled } else { 0.0 }
            + ended.map(|runner| cost(config, runner, day, now)).sum::<f64>(),
        accrued: running().map(|runner| cost(config, runner, day, now)).sum(),
        at: now,
        hourly,
    };
}
