//! The stack's health in a few numbers. Each is a billed metric, so none is split by pool or forge.

use serde::Serialize;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Metrics {
    pub oldest_wait_seconds: u64,
    pub sweep_age_seconds: u64,
    pub incomplete_listings: u32,
    pub unannounced_jobs: u32,
    pub open_breakers: u32,
    pub failed_cleanups: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allowance_left: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spend_limit_reached: Option<u32>,
    /// The pools whose last build failed. Zero is left out, because a metric is billed for each hour that has a value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_image_builds: Option<u32>,
}

impl Metrics {
    /// Combines two sets of metrics. Counts are added, and each other metric takes the worse of its two values.
    pub fn and(self, other: Self) -> Self {
        Self {
            oldest_wait_seconds: self.oldest_wait_seconds.max(other.oldest_wait_seconds),
            sweep_age_seconds: self.sweep_age_seconds.max(other.sweep_age_seconds),
            incomplete_listings: self.incomplete_listings + other.incomplete_listings,
            unannounced_jobs: self.unannounced_jobs + other.unannounced_jobs,
            open_breakers: self.open_breakers + other.open_breakers,
            failed_cleanups: self.failed_cleanups + other.failed_cleanups,
            allowance_left: self.allowance_left.into_iter().chain(other.allowance_left).min(),
            spend_limit_reached: self.spend_limit_reached.max(other.spend_limit_reached),
            failed_image_builds: self
                .failed_image_builds
                .into_iter()
                .chain(other.failed_image_builds)
                .reduce(u32::saturating_add),
        }
    }
}
