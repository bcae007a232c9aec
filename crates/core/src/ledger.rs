//! The planner's own memory. It is one item, written on condition of its version, and that write is the fence:
//! of two planners that read the same ledger, only one gets to act.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::allowance::Points;
use crate::brake::Brake;
use crate::runner::Runner;
use crate::spend::Spend;
use crate::time::Time;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// That of the newest reservation.
    pub serial: u64,
    /// Runners that have no record of their own yet.
    pub reservations: Vec<Runner>,
    pub brakes: Vec<Brake>,
    /// Chores under way or failing, by their key.
    pub chores: BTreeMap<String, Attempts>,
    /// By job id.
    pub strikes: BTreeMap<u64, Strikes>,
    /// By pool.
    pub spot: BTreeMap<String, SpotHealth>,
    pub spend: Spend,
    /// When the launches so far would have been through at RunTask's sustained rate.
    pub launch_clock: Time,
    pub points: Points,
    /// To the minute.
    pub last_webhook: Option<Time>,
    /// A function sleeps until then and will plan again, so no other needs to.
    pub wake_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempts {
    pub made: u32,
    pub next_at: Time,
}

/// Held against a job that idle runners were not given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Strikes {
    pub count: u32,
    pub parked_until: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SpotHealth {
    /// Launch on demand until then.
    pub avoid_until: Time,
    pub interruptions: Vec<Time>,
}
