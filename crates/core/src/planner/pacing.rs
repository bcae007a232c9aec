//! Keeps launches and other calls within the rates that the back end and the forge allow.

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::fleet::Fleet;
use super::queue::Spec;
use super::{Input, Plan, Wait};
use crate::model::allowance::WRITE_POINTS;
use crate::model::ledger::Ledger;
use crate::model::repo::ScopeId;
use crate::model::runner::RunnerState;
use crate::time::{Time, minutes, seconds};
use crate::timing::CLOCKS_DIFFER_BY;

/// A scope has at most this many reservations. Reserving more than can launch at once would keep other functions from
/// sharing the work.
const MAX_IN_FLIGHT_PER_SCOPE: usize = 20;
/// The limit for the whole forge is a little higher, so that a scope whose registrations hang leaves room for the
/// others.
const MAX_IN_FLIGHT: usize = 25;

const THROTTLING_COUNTS_FOR: Duration = minutes(1);
const BURST: Duration = seconds(1);

pub(super) struct Pacing<'a> {
    input: Input<'a>,
    is_ecs_throttled: bool,
    are_microvms_throttled: bool,
    in_flight: HashMap<ScopeId, usize>,
    /// The scopes that already have a launch in this pass. Launches in the same scope share two reads of its
    /// repository, one before their registrations and one after.
    confirmed: HashSet<ScopeId>,
}

impl<'a> Pacing<'a> {
    pub fn new(input: Input<'a>, fleet: &Fleet<'_>, ledger: &mut Ledger) -> Self {
        // A launch clock is never more than `BURST` ahead, unless the clock has been set back.
        for clock in [&mut ledger.launch_clock, &mut ledger.microvm_launch_clock] {
            if *clock > input.now + BURST + CLOCKS_DIFFER_BY {
                *clock = input.now;
            }
        }
        let mut is_ecs_throttled = false;
        let mut are_microvms_throttled = false;
        let mut in_flight = HashMap::default();
        for member in &fleet.members {
            let runner = member.runner;
            if runner.progress.throttled && input.now < runner.reserved_at + THROTTLING_COUNTS_FOR {
                is_ecs_throttled |= !runner.is_microvm();
                are_microvms_throttled |= runner.is_microvm();
            }
            if runner.state() == RunnerState::Reserved {
                *in_flight.entry(member.scope).or_default() += 1;
            }
        }
        Self { input, is_ecs_throttled, are_microvms_throttled, in_flight, confirmed: HashSet::default() }
    }

    pub fn check(&self, spec: &Spec<'_>, plan: &mut Plan) -> Result<(), Wait> {
        let now = self.input.now;
        if let Some(until) = api_closed_until(self.input, spec.scope.owner(), self.points(spec), &plan.ledger)
        {
            plan.plan_again_at(until);
            return Err(Wait::RateLimited { until });
        }
        let next_slot = *launch_clock(spec, &mut plan.ledger) + self.spacing(spec) - BURST;
        let too_many_in_flight = self.in_flight.values().sum::<usize>() >= MAX_IN_FLIGHT
            || self.in_flight.get(&spec.scope_id).is_some_and(|count| *count >= MAX_IN_FLIGHT_PER_SCOPE);
        if next_slot > now {
            // The next pass comes a little after the first free slot, so that it launches several runners.
            plan.plan_again_at(next_slot + (self.spacing(spec) * 3).min(BURST - self.spacing(spec)));
        } else if too_many_in_flight {
            plan.backlogged = true;
            plan.plan_again_at(now + if plan.launches.is_empty() { BURST / 2 } else { BURST });
        } else {
            return Ok(());
        }
        Err(Wait::Pacing)
    }

    pub fn record_launch(&mut self, spec: &Spec<'_>, ledger: &mut Ledger) {
        let clock = launch_clock(spec, ledger);
        *clock = (*clock).max(self.input.now) + self.spacing(spec);
        spend_points(self.input, self.points(spec), ledger);
        self.confirmed.insert(spec.scope_id);
        *self.in_flight.entry(spec.scope_id).or_default() += 1;
    }

    fn spacing(&self, spec: &Spec<'_>) -> Duration {
        let pool = spec.route.pool;
        let pace = pool.backend.launch_pace();
        let is_throttled =
            if pool.is_microvm() { self.are_microvms_throttled } else { self.is_ecs_throttled };
        if is_throttled { pace.while_throttled } else { pace.usual }
    }

    fn points(&self, spec: &Spec<'_>) -> u32 {
        WRITE_POINTS + if self.confirmed.contains(&spec.scope_id) { 0 } else { 2 }
    }
}

fn launch_clock<'l>(spec: &Spec<'_>, ledger: &'l mut Ledger) -> &'l mut Time {
    if spec.route.pool.is_microvm() { &mut ledger.microvm_launch_clock } else { &mut ledger.launch_clock }
}

/// Returns when to try again, if the forge's API cannot take `points` more on `owner`'s account now.
pub(super) fn api_closed_until(input: Input<'_>, owner: &str, points: u32, ledger: &Ledger) -> Option<Time> {
    let allowance = &input.records.allowance;
    let now = input.now;
    allowance.blocked_until(owner, now).or_else(|| {
        let limit = allowance.points_for_launches(input.forge.points_per_minute?, now);
        let over = ledger.points.recent(now) + points > limit;
        let spent = [&ledger.points, &allowance.scan_points];
        spent.iter().filter_map(|points| points.next_relief(now)).min().filter(|_| over)
    })
}

pub(super) fn spend_points(input: Input<'_>, points: u32, ledger: &mut Ledger) {
    if input.forge.points_per_minute.is_some() {
        ledger.points.spend(points, input.now);
    }
}
