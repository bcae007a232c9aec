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
    /// Paused, and idle runners are retired at once.
    pub draining: BTreeSet<String>,
}

impl PauseState {
    /// Stands for every pool, those added later too.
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
    /// The same for every delivery of one push.
    pub id: String,
    pub repo: Repo,
    pub public: bool,
    pub git_ref: String,
    pub at: Time,
}

impl Push {
    /// After this, its jobs have either been queued or are not coming soon.
    pub const FRESH_FOR: Duration = seconds(30);
}

/// How scanning a forge is going.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ScanReport {
    /// Counts finished scans, so that a function knows whether its copy of the scan's memory is current.
    pub generation: u64,
    /// Keeps two scans from spending the allowance twice.
    pub claim: Option<ScanClaim>,
    pub first_scan_at: Option<Time>,
    pub last_scan_at: Option<Time>,
    /// Every repository that can be read has been listed completely since then.
    pub swept_at: Option<Time>,
    /// How long a job in a quiet repository may go unnoticed at the present pace.
    pub bound_seconds: u64,
    pub repos: usize,
    pub active_repos: usize,
    pub calls: u32,
    pub incomplete_listings: u32,
    /// Queued jobs that the last scan found before any webhook announced them.
    pub found_jobs: u32,
    /// When a scan last found such a job.
    pub last_unannounced_at: Option<Time>,
    /// Jobs that were found in this way some minutes before the last scan, and have had no webhook since.
    pub unannounced_jobs: u32,
    pub failed_cleanups: u32,
    /// The first few of the calls that are failing.
    pub problems: Vec<String>,
    /// The last few repositories that have moved out of `repos`, or out of sight.
    pub departures: Vec<String>,
}

impl ScanReport {
    /// The schedule fires each minute, and a scan may take two.
    pub const OVERDUE_AFTER: Duration = minutes(5);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScanClaim {
    pub holder: u64,
    pub until: Time,
}
