//! The checks that can hold a launch back: pauses, images, the spend limit, breakers, caps and pacing. Every launch passes
//! through them.

use foldhash::HashMap;

use super::fleet::Fleet;
use super::pacing::Pacing;
use super::queue::Spec;
use super::trials::TrialLimits;
use super::{Input, Plan, Wait};
use crate::config::Pool;
use crate::model::ledger::Ledger;
use crate::model::repo::ScopeId;
use crate::model::runner::{Lifecycle, Limits, Purpose, Runner};
use crate::time::Time;

pub(super) struct Admission<'a, 'f> {
    input: Input<'a>,
    in_pool: HashMap<&'a str, u32>,
    in_scope: HashMap<(&'a str, ScopeId), u32>,
    spend_limit_until: Option<Time>,
    pub trials: TrialLimits<'a, 'f>,
    pacing: Pacing<'a>,
}

impl<'a, 'f> Admission<'a, 'f> {
    pub fn new(input: Input<'a>, fleet: &'f Fleet<'a>, ledger: &mut Ledger) -> Self {
        let spend = &input.config.spend;
        let limit_reached = spend.daily_limit.is_some_and(|limit| input.spent_today(ledger) >= limit);
        let pools = input.config.pools_of(input.forge);
        let mut admission = Self {
            input,
            in_pool: pools.map(|pool| (pool.name.as_str(), unreadable_runners(pool, input))).collect(),
            in_scope: HashMap::default(),
            spend_limit_until: limit_reached.then(|| spend.day(input.now).1),
            trials: TrialLimits::new(fleet, ledger, input.now),
            pacing: Pacing::new(input, fleet, ledger),
        };
        for member in fleet.holding_places() {
            admission.take_place(&member.runner.pool, member.scope);
        }
        admission
    }

    /// Reserves a runner, or returns why it cannot. `withheld` means that the forge may well give the runner no job.
    pub fn launch(
        &mut self,
        spec: &Spec<'a>,
        purpose: Purpose,
        withheld: bool,
        plan: &mut Plan,
    ) -> Result<(), Wait> {
        let pool = spec.route.pool;
        if self.input.records.pause_state.is_paused(&pool.name) {
            return Err(Wait::Paused);
        }
        if pool.is_microvm() && self.input.records.images.usable(pool).is_none() {
            return Err(Wait::NoImage);
        }
        if let Some(until) = self.spend_limit_until {
            plan.plan_again_at(until);
            return Err(Wait::SpendLimit { until });
        }
        self.trials.check(spec, plan)?;
        self.check_caps(spec)?;
        self.pacing.check(spec, plan)?;

        self.take_place(&pool.name, spec.scope_id);
        self.trials.record_launch(spec, &mut plan.ledger);
        self.pacing.record_launch(spec, &mut plan.ledger);
        let runner = self.reserve(spec, purpose, self.limits(pool, purpose, withheld), &mut plan.ledger);
        plan.launches.push(runner);
        Ok(())
    }

    pub fn holds_no_place(&self, spec: &Spec<'a>) -> bool {
        !self.in_scope.contains_key(&(spec.route.pool.name.as_str(), spec.scope_id))
    }

    fn take_place(&mut self, pool: &'a str, scope: ScopeId) {
        *self.in_pool.entry(pool).or_default() += 1;
        *self.in_scope.entry((pool, scope)).or_default() += 1;
    }

    fn check_caps(&self, spec: &Spec<'a>) -> Result<(), Wait> {
        let pool = spec.route.pool;
        let in_scope = self.in_scope.get(&(pool.name.as_str(), spec.scope_id)).copied().unwrap_or(0);
        if pool.max_runners_per_repo.is_some_and(|cap| in_scope >= cap) {
            Err(Wait::RepoFull)
        } else if self.in_pool[pool.name.as_str()] >= pool.max_runners {
            Err(Wait::PoolFull)
        } else {
            Ok(())
        }
    }

    /// Chooses a runner's timeouts. Where Muster cannot safely retire an idle runner, a runner whose place may be
    /// needed gets a short idle timeout, so that it leaves by itself.
    fn limits(&self, pool: &Pool, purpose: Purpose, withheld: bool) -> Limits {
        let is_crowded = self.in_pool[pool.name.as_str()] * 2 > pool.max_runners;
        let must_leave_soon = !self.input.capabilities().protects_busy_runners
            && matches!(purpose, Purpose::Job(_))
            && (withheld || is_crowded);
        if must_leave_soon { pool.limits.with_short_idle() } else { pool.limits }
    }

    fn reserve(&self, spec: &Spec<'_>, purpose: Purpose, limits: Limits, ledger: &mut Ledger) -> Runner {
        let pool = spec.route.pool;
        let Input { now, forge, runner_names, records, .. } = self.input;
        // The job's own spelling of each label is added too, since Gitea's labels are case-sensitive.
        let mut labels = pool.runner_labels.clone();
        for label in spec.labels {
            if !labels.iter().any(|own| forge.kind.same_label(own, label)) {
                labels.push(label.clone());
            }
        }
        ledger.serial += 1;
        let runner = Runner {
            name: runner_names.name(ledger.serial, now),
            serial: ledger.serial,
            pool: pool.name.clone(),
            scope: spec.scope.clone(),
            repo_id: spec.repo_id,
            labels,
            size: spec.route.size,
            spot: pool.spot && ledger.spot.get(&pool.name).is_none_or(|health| health.avoid_until <= now),
            image: records.images.usable(pool).filter(|_| pool.is_microvm()).map(|build| build.name.clone()),
            purpose,
            limits,
            reserved_at: now,
            skipped_seconds: ledger.clock.skipped_seconds,
            progress: Lifecycle::default(),
        };
        ledger.reservations.push(runner.clone());
        runner
    }
}

/// Counts the unreadable items that may be runners of the pool. Each counts toward the cap for as long as its task
/// could live.
fn unreadable_runners(pool: &Pool, input: Input<'_>) -> u32 {
    let items = input.records.unreadable.values().filter(|item| item.may_be_runner_of(&pool.name));
    items.filter(|item| input.now < item.written_at + pool.limits.lifetime()).count() as u32
}
