//! Small records beside the jobs and runners.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::repo::Repo;
use crate::time::{Time, minutes, seconds};

/// What operators have switched off on one forge.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PauseState {
    pub paused: BTreeSet<String>,
    /// The pools that are draining. Such a pool is paused, and its idle runners are retired at once.
    pub draining: BTreeSet<String>,
}

impl PauseState {
    /// This name stands for every pool, including those that are added later.
    pub const ALL: &str = "*";

    pub fn is_paused(&self, pool: &str) -> bool {
        self.paused.contains(pool) || self.paused.contains(Self::ALL) || self.is_draining(pool)
    }

    pub fn is_draining(&self, pool: &str) -> bool {
        self.draining.contains(pool) || self.draining.contains(Self::ALL)
    }
}

/// A push or new tag that some pool pre-warms for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Push {
    /// The id is the same for every delivery of one push.
    pub id: String,
    pub repo: Repo,
    pub public: bool,
    pub git_ref: String,
    pub at: Time,
}

impl Push {
    /// After this long, the push's jobs have either been queued or are not coming soon.
    pub const FRESH_FOR: Duration = seconds(30);
}

/// How scanning a forge is going.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ScanReport {
    /// The number of finished scans, which tells a function whether its copy of the scan's stored state is current.
    pub generation: u64,
    /// The claim of the scan that is under way. It keeps two scans from spending the allowance twice.
    pub claim: Option<ScanClaim>,
    pub first_scan_at: Option<Time>,
    pub last_scan_at: Option<Time>,
    /// Every repository that can be read has been listed completely since this time.
    pub swept_at: Option<Time>,
    /// How long a job in a quiet repository may go unnoticed at the present pace.
    pub bound_seconds: u64,
    pub repos: usize,
    pub active_repos: usize,
    pub calls: u32,
    pub incomplete_listings: u32,
    /// How many queued jobs the last scan found before any webhook announced them.
    pub found_jobs: u32,
    /// When a scan last found a job that no webhook had announced.
    pub last_unannounced_at: Option<Time>,
    /// How many jobs were found unannounced some minutes before the last scan, and have had no webhook since.
    pub unannounced_jobs: u32,
    pub failed_cleanups: u32,
    /// The first few of the calls that are failing.
    pub problems: Vec<String>,
    /// The last few repositories that have moved out of `repos`, or that Muster can no longer see.
    pub departures: Vec<String>,
}

impl ScanReport {
    /// A scan is overdue after this long. The schedule fires each minute, and a scan may take two minutes.
    pub const OVERDUE_AFTER: Duration = minutes(5);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScanClaim {
    pub holder: u64,
    pub until: Time,
}
