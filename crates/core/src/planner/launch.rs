//! Decides who gets a runner next: first queued jobs in their turn, then pushes, then warm runners.

use foldhash::{HashMap, HashSet};

use super::admission::Admission;
use super::fleet::Fleet;
use super::queue::Queue;
use super::scope_ids::ScopeIds;
use super::turns::Turns;
use super::warm::WarmRunners;
use super::{Input, Plan, Wait};
use crate::model::repo::ScopeId;
use crate::model::runner::Purpose;

/// What is waiting for a place in one full pool.
#[derive(Default)]
pub(super) struct Shortfall {
    pub jobs: usize,
    /// The scopes that hold no place at all, and whose runners can be expected to get a job.
    pub scopes: HashSet<ScopeId>,
}

/// Returns the shortfall of each full pool.
pub(super) fn plan_launches<'a>(
    input: Input<'a>,
    fleet: &Fleet<'a>,
    queue: &Queue<'a>,
    scope_ids: &ScopeIds<'a>,
    plan: &mut Plan,
) -> HashMap<&'a str, Shortfall> {
    let mut admission = Admission::new(input, fleet, &mut plan.ledger);
    let mut turns = Turns::new(fleet, queue, &admission.trials, &plan.ledger);
    let mut shortfalls: HashMap<_, Shortfall> = HashMap::default();
    // What stops one job of a demand stops the rest.
    let mut stopped: Vec<Option<Wait>> = vec![None; queue.demands.len()];
    for entry in turns.order(queue, &admission.trials, &plan.ledger) {
        let spec = &queue.demands[entry.demand].spec;
        let wait = &mut stopped[entry.demand];
        if wait.is_none() {
            match admission.launch(spec, Purpose::Job(entry.job.id), entry.withheld, plan) {
                Ok(()) => turns.record_launch(entry.demand, plan.ledger.serial),
                Err(reason) => *wait = Some(reason),
            }
        }
        if *wait == Some(Wait::PoolFull) {
            let shortfall = shortfalls.entry(spec.route.pool.name.as_str()).or_default();
            shortfall.jobs += 1;
            if !entry.withheld
                && admission.holds_no_place(spec)
                && admission.trials.serial_at_last_trial(spec, &plan.ledger).is_none()
            {
                shortfall.scopes.insert(spec.scope_id);
            }
        }
        plan.waits.push((entry.job.id, wait.clone().unwrap_or(Wait::Launching)));
    }
    turns.store((0..stopped.len()).filter(|demand| stopped[*demand].is_some()), &mut plan.ledger);

    for pool in input.config.pools_of(input.forge) {
        let reserve = WarmRunners { input, pool, fleet, scope_ids };
        reserve.prewarm(queue, &mut admission, plan);
        reserve.keep_warm(&mut admission, plan);
    }
    shortfalls
}
