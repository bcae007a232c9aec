//! The order in which jobs are given the places of a pool and the launches of a forge.
//!
//! Every scope's first job comes before any scope's second, and the scope whose last runner is oldest leads.
//! So a matrix of 200 jobs delays another repository by one place, and a scope that fails goes to the back.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::fleet::Fleet;
use super::queue::{Entry, Queue};
use super::trials::TrialLimits;
use crate::model::ledger::Ledger;
use crate::text::stable_hash;
use crate::time::Time;

/// An entry takes about 25 bytes, and the oldest are dropped. A scope without one goes first, as it would have anyway.
const MAX_TURNS: usize = 1000;

pub(super) struct Turns {
    /// For each demand, the key of its pool and scope.
    keys: Vec<u64>,
    /// By that key, the serial of the latest runner.
    latest: HashMap<u64, u64>,
}

impl Turns {
    pub fn new(fleet: &Fleet<'_>, queue: &Queue<'_>, trials: &TrialLimits<'_, '_>, ledger: &Ledger) -> Self {
        let mut turns = Self { keys: Vec::new(), latest: HashMap::default() };
        for spec in queue.demands.iter().map(|demand| &demand.spec) {
            let key = stable_hash(&format!("{}\n{}", spec.route.pool.name, spec.scope_id));
            let own =
                fleet.in_scope(spec.scope_id).rfind(|member| member.runner.pool == spec.route.pool.name);
            let known = [
                own.map(|member| member.runner.serial),
                ledger.turns.get(&key).copied(),
                trials.serial_at_last_trial(spec, ledger),
            ];
            turns.keys.push(key);
            turns.latest.insert(key, known.into_iter().flatten().max().unwrap_or(0));
        }
        turns
    }

    /// In a pool without fair shares, all scopes stand in one line.
    pub fn order<'a>(
        &self,
        queue: &Queue<'a>,
        trials: &TrialLimits<'_, '_>,
        ledger: &Ledger,
    ) -> Vec<Entry<'a>> {
        let mut rounds = HashMap::default();
        let mut order = queue.unpaired.clone();
        order.sort_by_cached_key(|entry| {
            let spec = &queue.demands[entry.demand].spec;
            let key = self.keys[entry.demand];
            let pool = spec.route.pool;
            let round: &mut usize = rounds.entry((&pool.name, pool.fair_share.then_some(key))).or_default();
            *round += 1;
            if trials.breaker_may_be_evicted(spec, ledger) {
                // The newest job goes first, since its scope is the least likely to be a failing one.
                return (0, 0, Reverse(entry.job.since));
            }
            (*round, if pool.fair_share { self.latest[&key] } else { 0 }, Reverse(Time(0)))
        });
        order
    }

    pub fn record_launch(&mut self, demand: usize, serial: u64) {
        self.latest.insert(self.keys[demand], serial);
    }

    /// A runner's record is soon forgotten, so the ledger keeps the turns of the demands that still wait.
    pub fn store(&self, waiting: impl Iterator<Item = usize>, ledger: &mut Ledger) {
        let turns = waiting.map(|demand| (self.keys[demand], self.latest[&self.keys[demand]]));
        let mut turns: Vec<_> = turns.filter(|(_, serial)| *serial > 0).collect();
        turns.sort_by_key(|(_, serial)| Reverse(*serial));
        ledger.turns = turns.into_iter().take(MAX_TURNS).collect();
    }
}
