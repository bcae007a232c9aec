//! The planner's own state. It is one item, written on condition of its version, so of two planners that read the
//! same ledger only one gets to act.
//!
//! An item holds at most 400 KB, so every collection here has a bound, which the code that fills it enforces.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::allowance::Points;
use crate::model::breaker::Breaker;
use crate::model::holdback::Holdback;
use crate::model::runner::Runner;
use crate::model::spend::Spend;
use crate::time::{Time, minutes};
use crate::timing::MAX_GAP_BETWEEN_PASSES;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// The serial of the newest reservation.
    pub serial: u64,
    /// Runners that have no record of their own yet.
    pub reservations: Vec<Runner>,
    /// The runners whose end has been counted toward the breakers and the spend, by [`Runner::id`].
    pub counted_ends: BTreeSet<u64>,
    /// The runners that have been counted toward a holdback, by [`Runner::id`].
    pub counted_misses: BTreeSet<u64>,
    /// The breakers are in order of their latest failure, with the most recent last.
    pub breakers: Vec<Breaker>,
    /// When the scopes that fail to register last got a trial.
    pub register_trial_at: Time,
    /// When the scopes whose runners fail to connect last got a trial.
    pub connect_trial_at: Time,
    /// The holdbacks, by a hash of the pool, scope and labels that the withheld jobs share.
    pub holdbacks: BTreeMap<u64, Holdback>,
    /// The serial of the latest runner of each pool and scope whose jobs wait, by a hash of the two.
    pub turns: BTreeMap<u64, u64>,
    /// Actions that are under way or failing, by their kind and a hash of their subject.
    pub attempts: BTreeMap<ActionKind, BTreeMap<u64, Attempts>>,
    /// The health of Spot capacity, by pool name.
    pub spot: BTreeMap<String, SpotHealth>,
    pub spend: Spend,
    /// When the launches so far would have finished, had they been sent at RunTask's sustained rate.
    pub launch_clock: Time,
    /// The same for MicroVMs, which have a rate of their own.
    pub microvm_launch_clock: Time,
    pub points: Points,
    pub clock: ClockWatch,
    /// When the last webhook about a job arrived, to the minute.
    pub last_webhook: Option<Time>,
    /// A function sleeps until this time and will then plan again, so no other function needs to.
    pub wake_at: Option<Time>,
}

impl Ledger {
    /// Forgets every failure, so that whatever was held back is tried at once.
    pub fn reset_backoff(&mut self) {
        self.breakers.clear();
        self.holdbacks.clear();
        self.attempts.clear();
    }

    /// How many removals have failed more than once and are still being tried.
    pub fn failing_cleanups(&self) -> u32 {
        // The later tries to terminate a VM also ask whether it has ended, so a few of them show no failure.
        let usual_tries = [
            (ActionKind::CleanUp, 2),
            (ActionKind::Retire, 2),
            (ActionKind::Stop, 2),
            (ActionKind::Terminate, 7),
        ];
        let failing = usual_tries.into_iter().map(|(kind, usual)| {
            let attempts = self.attempts.get(&kind).into_iter().flat_map(BTreeMap::values);
            attempts.filter(|attempts| attempts.made > usual).count()
        });
        failing.sum::<usize>() as u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ActionKind {
    ReadJob,
    Audit,
    CheckRepo,
    CheckScope,
    Inspect,
    Resume,
    Abandon,
    Assign,
    Retire,
    Stop,
    Terminate,
    CleanUp,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempts {
    pub made: u32,
    pub next_at: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SpotHealth {
    /// The pool launches on demand, and not on Spot, until this time.
    pub avoid_until: Time,
    pub interruptions: Vec<Time>,
}

/// Tells time that has passed from a clock that has jumped, so that a jump cannot end a young job.
///
/// The schedule runs the planner each minute. A much longer gap between two passes is an outage or a jump, and
/// as the two look alike, neither counts toward a task's time limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClockWatch {
    /// When a pass last ran, to the minute. The time is kept only while there are tasks.
    last_pass: Option<Time>,
    /// The total length of the gaps between passes that were taken for an outage or a jump.
    pub skipped_seconds: u64,
}

impl ClockWatch {
    const RESOLUTION: Duration = minutes(1);

    pub fn record_pass(&mut self, has_tasks: bool, now: Time) {
        let gap = now.since(self.last_pass.unwrap_or(now));
        if gap > MAX_GAP_BETWEEN_PASSES {
            self.skipped_seconds = self.skipped_seconds.saturating_add(gap.as_secs());
        }
        let is_current = |at: &Time| gap < Self::RESOLUTION && *at <= now + Self::RESOLUTION;
        self.last_pass = has_tasks.then(|| self.last_pass.filter(is_current).unwrap_or(now));
    }
}
