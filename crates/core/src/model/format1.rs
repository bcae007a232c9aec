//! Reads the ledger of table format 1, which Muster 0.1.0 wrote. That format's other records differ from today's only
//! by fields that may be left out.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::model::allowance::Points;
use crate::model::breaker::{self, Breaker};
use crate::model::ledger::{self, Attempts, SpotHealth};
use crate::model::repo::{Scope, ScopeId};
use crate::model::runner::{End, Runner};
use crate::model::size::Size;
use crate::model::spend::Spend;
use crate::text::stable_hash;
use crate::time::Time;

/// The ledger of format 1, without its counts of runners that were not given a job. The withheld jobs are therefore
/// tried once more, and held back anew.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Ledger {
    serial: u64,
    reservations: Vec<Runner>,
    brakes: Vec<Brake>,
    chores: BTreeMap<String, Attempts>,
    spot: BTreeMap<String, SpotHealth>,
    spend: Spend,
    launch_clock: Time,
    points: Points,
    last_webhook: Option<Time>,
    wake_at: Option<Time>,
}

#[derive(Deserialize)]
struct Brake {
    step: Step,
    last: End,
    failures: u32,
    until: Time,
    first_serial: u64,
    probes_after: u64,
    rounds: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Step {
    Register(Scope),
    Launch(String, Size),
    Boot(String),
}

impl From<Ledger> for ledger::Ledger {
    fn from(old: Ledger) -> Self {
        Self {
            serial: old.serial,
            reservations: old.reservations,
            // In format 1, an entry for a runner's clean-up marked its end as counted.
            counted_ends: old
                .chores
                .keys()
                .filter_map(|key| key.strip_prefix("clean "))
                .map(stable_hash)
                .collect(),
            breakers: old.brakes.into_iter().map(Breaker::from).collect(),
            spot: old.spot,
            spend: old.spend,
            launch_clock: old.launch_clock,
            points: old.points,
            last_webhook: old.last_webhook,
            wake_at: old.wake_at,
            ..Self::default()
        }
    }
}

impl From<Brake> for Breaker {
    fn from(old: Brake) -> Self {
        let (step, scope) = match old.step {
            Step::Register(scope) => (breaker::Step::Register, Some(scope)),
            Step::Launch(pool, size) => (breaker::Step::Launch { pool, size }, None),
            Step::Boot(pool) => (breaker::Step::Start { pool }, None),
        };
        Self {
            step,
            scope: scope.as_ref().map(ScopeId::of_name),
            scope_name: scope.map(|scope| scope.to_string()).unwrap_or_default(),
            last: old.last,
            failures: old.failures,
            rounds: old.rounds,
            until: old.until,
            first: old.first_serial,
            trials_after: old.probes_after,
            skips_turn: false,
        }
    }
}
