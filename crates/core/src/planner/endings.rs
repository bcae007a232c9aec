//! Counts each runner's end, once, toward the breakers, the health of Spot and the day's spend.

use std::time::Duration;

use super::fleet::Fleet;
use super::{Input, breakers};
use crate::model::ledger::Ledger;
use crate::model::runner::{Cause, End, Runner};
use crate::model::spend::{Spend, cost, hourly_cost};
use crate::time::{Time, minutes};

/// A pool launches on demand for this long after Spot had no capacity.
const AVOID_SPOT_AFTER_SHORTAGE: Duration = minutes(5);
const INTERRUPTIONS_TO_AVOID_SPOT: usize = 3;
const INTERRUPTION_MEMORY: Duration = minutes(30);
/// A pass counts no more ends than this ahead of their clean-up, so that the ledger stays small.
const MAX_COUNTED_ENDS: usize = 2000;

pub(super) fn count(input: Input<'_>, fleet: &Fleet<'_>, ledger: &mut Ledger) {
    let now = input.now;
    ledger.spot.retain(|_, health| {
        health.interruptions.retain(|at| *at + INTERRUPTION_MEMORY > now);
        health.avoid_until > now || !health.interruptions.is_empty()
    });

    // A runner is cleaned up only after its end was counted, so from then on the ledger need not remember it.
    let (counted, fresh): (Vec<_>, Vec<_>) = fleet
        .members
        .iter()
        .filter(|member| !member.runner.progress.cleaned)
        .filter_map(|member| Some((member, member.runner.progress.end.as_ref()?)))
        .partition(|(member, _)| input.ledger.counted_ends.contains(&member.id));
    let fresh = &fresh[..fresh.len().min(MAX_COUNTED_ENDS.saturating_sub(counted.len()))];
    ledger.counted_ends = counted.iter().chain(fresh).map(|(member, _)| member.id).collect();

    for &(member, end) in fresh {
        let runner = member.runner;
        if runner.progress.started_at.is_some() {
            breakers::retry_after_quota(ledger, now);
        }
        if !(runner.spot && avoid_spot(runner, end, ledger, now)) {
            breakers::record_end(member, end, fleet, ledger, now);
        }
    }
    if input.config.spend.daily_limit.is_some() {
        add_up_spend(input, fleet, fresh.iter().map(|(member, _)| member.runner), &mut ledger.spend);
    }
}

/// Records an end that Spot capacity caused, and returns whether this end was one. Such an end says nothing against
/// on-demand capacity.
fn avoid_spot(runner: &Runner, end: &End, ledger: &mut Ledger, now: Time) -> bool {
    if !matches!(end.cause, Cause::NoCapacity | Cause::Quota | Cause::SpotInterruption) {
        return false;
    }
    let health = ledger.spot.entry(runner.pool.clone()).or_default();
    if end.cause == Cause::SpotInterruption {
        health.interruptions.push(now);
    } else {
        health.avoid_until = health.avoid_until.max(now + AVOID_SPOT_AFTER_SHORTAGE);
    }
    if health.interruptions.len() >= INTERRUPTIONS_TO_AVOID_SPOT {
        health.interruptions.clear();
        health.avoid_until = now + INTERRUPTION_MEMORY;
    }
    true
}

fn add_up_spend<'a>(
    input: Input<'_>,
    fleet: &Fleet<'_>,
    ended: impl Iterator<Item = &'a Runner>,
    spend: &mut Spend,
) {
    let config = input.config;
    let now = input.now;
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
