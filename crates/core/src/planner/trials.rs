//! Which launches the breakers let through.
//!
//! A breaker that has waited lets one trial through, and one more for each that succeeds. The whole forge has a limit
//! too: however many scopes fail, their trials share one slow pace.

use std::time::Duration;

use foldhash::HashMap;

use super::breakers::{MAX_BREAKERS, trials};
use super::fleet::{Fleet, Role};
use super::queue::Spec;
use super::{Plan, Wait};
use crate::model::breaker::{Breaker, OPENS_AT, Step};
use crate::model::ledger::Ledger;
use crate::model::repo::ScopeId;
use crate::time::{Time, seconds};

const REGISTER_TRIAL_SPACING: Duration = seconds(2);
const CONNECT_TRIAL_SPACING: Duration = seconds(10);
/// The trials of scopes whose runners fail to connect hold at most one in this many of a pool's places.
const PLACES_PER_CONNECT_TRIAL: usize = 5;

pub(super) struct TrialLimits<'a, 'f> {
    fleet: &'f Fleet<'a>,
    now: Time,
    /// The positions of each scope's breakers in the ledger. The breakers that cover a whole pool are under `None`.
    by_scope: HashMap<Option<ScopeId>, Vec<usize>>,
    /// For each breaker, how many more launches it lets through.
    left: Vec<usize>,
    /// For each pool, how many places are held by the trials of scopes whose runners fail to connect.
    connecting: HashMap<String, usize>,
}

impl<'a, 'f> TrialLimits<'a, 'f> {
    pub fn new(fleet: &'f Fleet<'a>, ledger: &Ledger, now: Time) -> Self {
        let mut limits = Self {
            fleet,
            now,
            by_scope: HashMap::default(),
            left: Vec::new(),
            connecting: HashMap::default(),
        };
        for (position, breaker) in ledger.breakers.iter().enumerate() {
            let trials = trials(breaker, fleet);
            limits.by_scope.entry(breaker.scope).or_default().push(position);
            limits.left.push(match breaker.holds_back() {
                false => usize::MAX,
                true if now < breaker.until => 0,
                true => (1 + trials.passed).saturating_sub(trials.pending),
            });
            if let (Step::Connect { pool }, true) = (&breaker.step, breaker.shares_trials()) {
                *limits.connecting.entry(pool.clone()).or_default() += trials.pending;
            }
        }
        limits
    }

    /// Returns the breakers that cover a launch of `spec`, with their positions in the ledger.
    fn breakers<'l>(&self, spec: &Spec<'_>, ledger: &'l Ledger) -> Vec<(usize, &'l Breaker)> {
        let positions = [None, Some(spec.scope_id)].into_iter().filter_map(|scope| self.by_scope.get(&scope));
        let breakers = positions.flatten().map(|position| (*position, &ledger.breakers[*position]));
        breakers
            .filter(|(_, breaker)| breaker.step.applies_to(&spec.route.pool.name, spec.route.size))
            .collect()
    }

    /// Returns the newest serial at the time of the scope's last trial, if the scope's own launches are failing.
    pub fn serial_at_last_trial(&self, spec: &Spec<'_>, ledger: &Ledger) -> Option<u64> {
        let own = self.breakers(spec, ledger).into_iter().filter(|(_, breaker)| breaker.scope.is_some());
        own.filter(|(_, breaker)| breaker.failures > 0).map(|(_, breaker)| breaker.trials_after).max()
    }

    /// Whether the scope may have lost its breaker to make room, which can happen when the list of breakers is full.
    pub fn breaker_may_be_evicted(&self, spec: &Spec<'_>, ledger: &Ledger) -> bool {
        ledger.breakers.len() >= MAX_BREAKERS
            && !self.by_scope.contains_key(&Some(spec.scope_id))
            && self.fleet.in_scope(spec.scope_id).all(|member| member.runner.progress.task.is_none())
    }

    pub fn check(&self, spec: &Spec<'_>, plan: &mut Plan) -> Result<(), Wait> {
        let holding = self.breakers(spec, &plan.ledger).into_iter().find_map(|(position, breaker)| {
            let retry_at = match self.left[position] {
                0 => Some(breaker.until),
                _ => self.shared_turn(breaker, spec, &plan.ledger),
            };
            Some((position, retry_at?, breaker.step.is_boot()))
        });
        if let Some((position, retry_at, is_boot)) = holding {
            if retry_at > self.now {
                plan.plan_again_at(retry_at);
            } else {
                plan.backlogged |= !is_boot;
            }
            return Err(Wait::Breaker(position));
        }
        if self.breaker_may_be_evicted(spec, &plan.ledger)
            && let Some(at) = self.next_slot(plan.ledger.register_trial_at, REGISTER_TRIAL_SPACING)
        {
            plan.plan_again_at(at);
            return Err(Wait::Pacing);
        }
        if self.boots_are_overdue(spec) { Err(Wait::BootsOverdue) } else { Ok(()) }
    }

    pub fn record_launch(&mut self, spec: &Spec<'_>, ledger: &mut Ledger) {
        let mut registers = self.breaker_may_be_evicted(spec, ledger);
        let mut connects = false;
        for (position, breaker) in self.breakers(spec, ledger) {
            self.left[position] -= 1;
            registers |= breaker.shares_trials() && breaker.step == Step::Register;
            connects |= breaker.shares_trials() && breaker.step != Step::Register;
        }
        if registers {
            ledger.register_trial_at = self.now;
        }
        if connects {
            ledger.connect_trial_at = self.now;
            *self.connecting.entry(spec.route.pool.name.clone()).or_default() += 1;
        }
    }

    /// Returns when this trial may go, if the trials of other failing scopes delay it.
    fn shared_turn(&self, breaker: &Breaker, spec: &Spec<'_>, ledger: &Ledger) -> Option<Time> {
        let pool = spec.route.pool;
        let places = (pool.max_runners as usize / PLACES_PER_CONNECT_TRIAL).max(1);
        match breaker.step {
            _ if !breaker.shares_trials() => None,
            Step::Register => self.next_slot(ledger.register_trial_at, REGISTER_TRIAL_SPACING),
            _ if self.connecting.get(&pool.name).is_some_and(|held| *held >= places) => Some(self.now),
            _ => self.next_slot(ledger.connect_trial_at, CONNECT_TRIAL_SPACING),
        }
    }

    /// Returns when the next trial may go, or `None` if it may go now. A `last` that lies far ahead shows that the
    /// clock was set back.
    fn next_slot(&self, last: Time, spacing: Duration) -> Option<Time> {
        Some(last + spacing).filter(|next| *next > self.now && last <= self.now + spacing)
    }

    /// Whether several of the scope's runners in a row are late. A runner that cannot connect takes minutes to fail,
    /// and would be replaced several times over meanwhile.
    fn boots_are_overdue(&self, spec: &Spec<'_>) -> bool {
        let in_pool =
            self.fleet.in_scope(spec.scope_id).filter(|member| member.runner.pool == spec.route.pool.name);
        let since_success = in_pool.rev().take_while(|member| !member.came_online());
        since_success.filter(|member| member.role == Role::Late).count() >= OPENS_AT as usize
    }
}
