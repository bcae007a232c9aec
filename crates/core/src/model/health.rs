//! Records of what keeps Muster itself from working, so that `status` and `why` can say so.

use serde::{Deserialize, Serialize};

use crate::time::Time;

/// Whether the planner is failing. This is a record of its own because the ledger may be the very item that cannot be
/// written.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlannerHealth {
    /// The failure is set when several passes in a row have failed, and cleared by the next pass that stores its
    /// plan.
    pub failure: Option<PlanFailure>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlanFailure {
    pub since: Time,
    pub error: String,
}

/// A placeholder for an item that cannot be decoded, such as one that a later version of Muster wrote.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unreadable {
    pub key: String,
    pub error: String,
    /// Whether the table's index has the item among the live records.
    pub live: bool,
    /// The item's `pool` attribute, if it has one.
    pub pool: Option<String>,
}

impl Unreadable {
    pub fn may_be_runner_of(&self, pool: &str) -> bool {
        self.live && self.key.starts_with("runner#") && self.pool.as_ref().is_none_or(|own| own == pool)
    }
}
