//! How the forges differ, as far as planning is concerned.

use std::time::Duration;

use crate::config::ForgeKind;
use crate::time::hours;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// Removing a runner's registration fails if it has a job, so a removal that succeeds proves it idle.
    pub protects_busy_runners: bool,
    /// An idle runner can miss a queued job that a fresh runner would be given.
    pub overlooks_idle_runners: bool,
    /// A job can stay queued in a run that is over.
    pub leaves_jobs_behind: bool,
    /// A job that awaits an approval is first announced as queued, and the two events can come in either order.
    pub announces_gated_jobs_as_queued: bool,
    /// A job that has been queued this long is given to no runner, although the API can go on calling it queued.
    pub queue_expiry: Option<Duration>,
}

impl ForgeKind {
    pub fn capabilities(self) -> Capabilities {
        match self {
            Self::Github => Capabilities {
                protects_busy_runners: true,
                overlooks_idle_runners: false,
                leaves_jobs_behind: true,
                announces_gated_jobs_as_queued: true,
                queue_expiry: Some(hours(25)),
            },
            Self::Gitea => Capabilities {
                protects_busy_runners: false,
                overlooks_idle_runners: true,
                leaves_jobs_behind: false,
                announces_gated_jobs_as_queued: false,
                queue_expiry: None,
            },
        }
    }
}
