//! What tasks cost, and how much of the day's limit is gone.

use std::time::Duration;

use jiff::tz::TimeZone;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::config::{Architecture, Config, values};
use crate::model::runner::Runner;
use crate::model::size::INCLUDED_DISK_GIB;
use crate::time::{Time, hours, minutes};

/// Fargate bills every task for at least this long. MicroVMs are billed by the second.
const MIN_BILLED_TIME: Duration = minutes(1);
/// The most that a price or a daily limit may be, in any currency.
pub(crate) const MAX_AMOUNT: f64 = 1e12;

/// The `[spend]` section.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct SpendConfig {
    /// The most that all forges and pools together may spend in a day, in the currency of the prices.
    #[serde(deserialize_with = "values::some_number")]
    pub daily_limit: Option<f64>,
    #[serde(deserialize_with = "zone")]
    time_zone: Option<TimeZone>,
    pub prices: Prices,
}

fn zone<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<TimeZone>, D::Error> {
    crate::config::time_zone(&String::deserialize(deserializer)?).map(Some).map_err(serde::de::Error::custom)
}

impl SpendConfig {
    /// When the day that includes `now` began, and when it ends.
    pub fn day(&self, now: Time) -> (Time, Time) {
        let local = now.timestamp().to_zoned_datetime(self.time_zone.clone().unwrap_or(TimeZone::UTC));
        let midnight =
            |day: Result<jiff::ZonedDateTime, jiff::Error>| day.map_or(now, |day| day.timestamp().into());
        (midnight(local.start_of_day()), midnight(local.tomorrow().and_then(|day| day.start_of_day())))
    }
}

/// The prices for one hour. The defaults are AWS's in us-east-1, in USD.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Prices {
    #[serde(deserialize_with = "values::number")]
    pub vcpu: f64,
    #[serde(deserialize_with = "values::number")]
    pub memory_gb: f64,
    #[serde(deserialize_with = "values::number")]
    pub arm_vcpu: f64,
    #[serde(deserialize_with = "values::number")]
    pub arm_memory_gb: f64,
    #[serde(deserialize_with = "values::number")]
    pub disk_gb: f64,
    #[serde(deserialize_with = "values::number")]
    pub public_ip: f64,
    /// What Spot costs as a share of on-demand.
    #[serde(deserialize_with = "values::number")]
    pub spot_share: f64,
    #[serde(deserialize_with = "values::number")]
    pub microvm_vcpu: f64,
    #[serde(deserialize_with = "values::number")]
    pub microvm_memory_gb: f64,
    #[serde(deserialize_with = "values::number")]
    pub microvm_arm_vcpu: f64,
    #[serde(deserialize_with = "values::number")]
    pub microvm_arm_memory_gb: f64,
}

impl Default for Prices {
    fn default() -> Self {
        Self {
            vcpu: 0.04048,
            memory_gb: 0.004445,
            arm_vcpu: 0.03238,
            arm_memory_gb: 0.00356,
            disk_gb: 0.000111,
            public_ip: 0.005,
            spot_share: 0.3,
            microvm_vcpu: 0.11756,
            microvm_memory_gb: 0.015565,
            microvm_arm_vcpu: 0.0997,
            microvm_arm_memory_gb: 0.0132,
        }
    }
}

impl Prices {
    /// Returns each key with its value and the most that the value may be.
    pub(crate) fn with_maximums(&self) -> [(&'static str, f64, f64); 11] {
        [
            ("vcpu", self.vcpu, MAX_AMOUNT),
            ("memory_gb", self.memory_gb, MAX_AMOUNT),
            ("arm_vcpu", self.arm_vcpu, MAX_AMOUNT),
            ("arm_memory_gb", self.arm_memory_gb, MAX_AMOUNT),
            ("disk_gb", self.disk_gb, MAX_AMOUNT),
            ("public_ip", self.public_ip, MAX_AMOUNT),
            ("spot_share", self.spot_share, 1.0),
            ("microvm_vcpu", self.microvm_vcpu, MAX_AMOUNT),
            ("microvm_memory_gb", self.microvm_memory_gb, MAX_AMOUNT),
            ("microvm_arm_vcpu", self.microvm_arm_vcpu, MAX_AMOUNT),
            ("microvm_arm_memory_gb", self.microvm_arm_memory_gb, MAX_AMOUNT),
        ]
    }
}

pub fn hourly_cost(config: &Config, runner: &Runner) -> f64 {
    let prices = &config.spend.prices;
    let pool = config.pools.get(&runner.pool);
    let is_arm = pool.is_some_and(|pool| pool.architecture == Architecture::Arm64);
    let (vcpu, memory_gb) = match (runner.is_microvm(), is_arm) {
        (false, false) => (prices.vcpu, prices.memory_gb),
        (false, true) => (prices.arm_vcpu, prices.arm_memory_gb),
        (true, false) => (prices.microvm_vcpu, prices.microvm_memory_gb),
        (true, true) => (prices.microvm_arm_vcpu, prices.microvm_arm_memory_gb),
    };
    let compute = runner.size.vcpus() * vcpu + runner.size.memory_gib() * memory_gb;
    if runner.is_microvm() {
        return compute;
    }
    let has_public_ip = pool.map_or(config.stack.public_ip, |pool| config.gives_public_ip(pool));
    compute * if runner.spot { prices.spot_share } else { 1.0 }
        + f64::from(runner.size.disk_gib.saturating_sub(INCLUDED_DISK_GIB)) * prices.disk_gb
        + if has_public_ip { prices.public_ip } else { 0.0 }
}

/// The runner's task time between `from` and `now`.
pub fn billed_time(runner: &Runner, from: Time, now: Time) -> Duration {
    let Some(launched_at) = runner.progress.launched_at else { return Duration::ZERO };
    let least = if runner.is_microvm() { Duration::ZERO } else { MIN_BILLED_TIME };
    let until = runner.progress.end.as_ref().map_or(now, |end| end.at).max(launched_at + least);
    until.since(launched_at.max(from))
}

pub fn cost(config: &Config, runner: &Runner, from: Time, now: Time) -> f64 {
    hourly_cost(config, runner) * billed_time(runner, from, now).div_duration_f64(hours(1))
}

/// One forge's spend today, in a form from which the other forges' planners can work out its present value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spend {
    pub day: Time,
    /// The cost of the tasks that have ended.
    #[serde(serialize_with = "storable")]
    pub settled: f64,
    /// The cost of the tasks that have not ended, as of `at`. `hourly` is what they add each hour.
    #[serde(serialize_with = "storable")]
    pub accrued: f64,
    pub at: Time,
    #[serde(serialize_with = "storable")]
    pub hourly: f64,
}

/// Clamps and rounds an amount, because DynamoDB refuses a whole item for one number that is NaN, infinite, tiny or
/// longer than 38 digits.
fn storable<S: Serializer>(amount: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    const PARTS: f64 = 1e12;
    const MOST: f64 = 1e24;
    let rounded = if *amount > 0.0 { (amount.min(MOST) * PARTS).round() / PARTS } else { 0.0 };
    serializer.serialize_f64(rounded)
}

impl Spend {
    pub fn total(&self, day: Time, now: Time) -> f64 {
        let earlier = if self.day == day { self.settled + self.accrued } else { 0.0 };
        earlier + self.hourly * now.since(self.at.max(day)).div_duration_f64(hours(1))
    }
}
