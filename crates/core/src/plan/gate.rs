//! Everything that can stand between a need and a launch. All launches pass through here.

use std::time::Duration;

use foldhash::HashMap;

use super::fleet::{Fleet, Role};
use super::{Input, Plan, Wait};
use crate::allowance::{WRITE_POINTS, plannable};
use crate::brake::{Brake, Step};
use crate::ledger::Ledger;
use crate::repo::Scope;
use crate::route::Route;
use crate::runner::{Progress, Purpose, Runner, RunnerState};
use crate::time::{Time, seconds};

/// Reserving more than can launch at once would keep other functions from helping.
const MOST_IN_FLIGHT: usize = 20;

/// Fargate takes 20 RunTask calls a second, and no more in a burst.
const LAUNCH_SPACING: Duration = Duration::from_millis(50);
const LAUNCH_BURST: Duration = seconds(1);

pub(super) struct Gate<'a> {
    input: Input<'a>,
    in_pool: HashMap<&'a str, u32>,
    in_repo: HashMap<(&'a str, Scope), u32>,
    in_flight: usize,
    /// For each brake, how many more probes it lets through.
    probes_left: Vec<usize>,
    spend_limit_until: Option<Time>,
}

impl<'a> Gate<'a> {
    pub fn new(input: Input<'a>, fleet: &Fleet<'a>, ledger: &Ledger) -> Self {
        let spend = &input.config.spend;
        let mut gate = Self {
            input,
            in_pool: HashMap::default(),
            in_repo: HashMap::default(),
            in_flight: 0,
            probes_left: ledger.brakes.iter().map(|brake| probes_left(brake, fleet, input.now)).collect(),
            spend_limit_until: spend
                .daily_limit
                .filter(|limit| input.spent_today(ledger) >= *limit)
                .map(|_| spend.day(input.now).1),
        };
        for member in fleet.holding_places() {
            gate.take_place(&member.runner.pool, &member.runner.scope);
            gate.in_flight += usize::from(member.runner.state() == RunnerState::Reserved);
        }
        gate
    }

    /// Reserves a runner with the pool's labels and `labels`, or says why not.
    pub fn launch(
        &mut self,
        route: Route<'a>,
        scope: &Scope,
        labels: &[String],
        purpose: Purpose,
        plan: &mut Plan,
    ) -> Result<(), Wait> {
        let (Route { pool, size }, Input { now, forge, .. }) = (route, self.input);
        self.check_policy(route, scope, plan)?;
        self.check_pace(scope, plan)?;

        self.take_place(&pool.name, scope);
        self.in_flight += 1;
        let ledger = &mut plan.ledger;
        for (brake, left) in ledger.brakes.iter().zip(&mut self.probes_left) {
            *left -= usize::from(brake.step.concerns(&pool.name, size, scope));
        }
        ledger.launch_clock = ledger.launch_clock.max(now) + LAUNCH_SPACING;
        spend_points(self.input, WRITE_POINTS, ledger);
        ledger.serial += 1;

        // The job's own spelling too, since Gitea minds the case.
        let mut all_labels = pool.labels.clone();
        for label in labels {
            if !all_labels.iter().any(|own| forge.kind.same_label(own, label)) {
                all_labels.push(label.clone());
            }
        }
        let runner = Runner {
            name: self.input.namer.name(ledger.serial, now),
            serial: ledger.serial,
            pool: pool.name.clone(),
            scope: scope.clone(),
            labels: all_labels,
            size,
            spot: pool.spot && ledger.spot.get(&pool.name).is_none_or(|health| health.avoid_until <= now),
            purpose,
            limits: pool.limits(),
            reserved_at: now,
            progress: Progress::default(),
        };
        ledger.reservations.push(runner.clone());
        plan.launches.push(runner);
        Ok(())
    }

    fn take_place(&mut self, pool: &'a str, scope: &Scope) {
        *self.in_pool.entry(pool).or_default() += 1;
        if self.input.config.pools.get(pool).is_some_and(|pool| pool.max_runners_per_repo.is_some()) {
            *self.in_repo.entry((pool, scope.clone())).or_default() += 1;
        }
    }

    fn check_policy(
        &self,
        Route { pool, size }: Route<'a>,
        scope: &Scope,
        plan: &mut Plan,
    ) -> Result<(), Wait> {
        if self.input.facts.switches.is_paused(&pool.name) {
            return Err(Wait::Paused);
        }
        if let Some(until) = self.spend_limit_until {
            plan.look_again(until);
            return Err(Wait::SpendLimit { until });
        }
        let mut brakes = plan.ledger.brakes.iter().zip(&self.probes_left);
        if let Some(brake) =
            brakes.position(|(brake, left)| *left == 0 && brake.step.concerns(&pool.name, size, scope))
        {
            let Brake { until, ref step, .. } = plan.ledger.brakes[brake];
            if until > self.input.now {
                plan.look_again(until);
            } else {
                plan.backlogged |= !matches!(step, Step::Boot(_));
            }
            return Err(Wait::Braked { brake });
        }
        if self.in_pool.get(pool.name.as_str()).is_some_and(|count| *count >= pool.max_runners()) {
            return Err(Wait::PoolFull);
        }
        match pool.max_runners_per_repo {
            Some(cap)
                if self
                    .in_repo
                    .get(&(pool.name.as_str(), scope.clone()))
                    .is_some_and(|count| *count >= cap) =>
            {
                Err(Wait::RepoFull)
            }
            _ => Ok(()),
        }
    }

    fn check_pace(&self, scope: &Scope, plan: &mut Plan) -> Result<(), Wait> {
        let now = self.input.now;
        if let Some(until) = api_closed_until(self.input, scope.owner(), WRITE_POINTS, &plan.ledger) {
            plan.look_again(until);
            return Err(Wait::RateLimited { until });
        }
        let next_slot = plan.ledger.launch_clock + LAUNCH_SPACING - LAUNCH_BURST;
        if next_slot > now {
            // A little later than the first slot, so that one pass launches several.
            plan.look_again(next_slot + LAUNCH_SPACING * 3);
        } else if self.in_flight >= MOST_IN_FLIGHT {
            plan.backlogged = true;
            plan.look_again(now + if plan.launches.is_empty() { LAUNCH_BURST / 2 } else { LAUNCH_BURST });
        } else {
            return Ok(());
        }
        Err(Wait::Pacing)
    }
}

/// One probe at a time, and one more for each that gets through.
fn probes_left(brake: &Brake, fleet: &Fleet<'_>, now: Time) -> usize {
    if !brake.holds_back() {
        return usize::MAX;
    }
    if now < brake.until {
        return 0;
    }
    let (mut allowed, mut pending) = (1_usize, 0);
    for member in &fleet.members {
        let runner = member.runner;
        if runner.serial > brake.probes_after && brake.step.concerns(&runner.pool, runner.size, &runner.scope)
        {
            if brake.step.passed_by(runner, member.took.is_some()) {
                allowed += 1;
            } else if runner.holds_place() && member.role != Role::Late {
                pending += 1;
            }
        }
    }
    allowed.saturating_sub(pending)
}

/// If the forge's API cannot take `points` more on `owner`'s account now, when to try again.
pub(super) fn api_closed_until(input: Input<'_>, owner: &str, points: u32, ledger: &Ledger) -> Option<Time> {
    let (allowance, now) = (&input.facts.allowance, input.now);
    allowance.blocked_until(owner, now).or_else(|| {
        let spent = [&ledger.points, &allowance.scan_points];
        let over = spent.iter().map(|points| points.recent(now)).sum::<u32>() + points
            > plannable(input.forge.points_per_minute?);
        spent.iter().filter_map(|points| points.next_relief(now)).min().filter(|_| over)
    })
}

pub(super) fn spend_points(input: Input<'_>, points: u32, ledger: &mut Ledger) {
    if input.forge.points_per_minute.is_some() {
        ledger.points.spend(points, input.now);
    }
}
