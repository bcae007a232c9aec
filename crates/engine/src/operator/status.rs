//! The state of every pool and forge.

use futures::future::try_join_all;
use muster_core::config::ForgeKind;
use muster_core::explain::status;
use muster_core::explain::verdict::Verdict;
use muster_core::model::allowance::Account;
use muster_core::model::image::PoolImages;
use muster_core::model::notes::ScanReport;
use muster_core::model::records::key;
use muster_core::planner::{PoolTally, tally};
use muster_core::time::Time;
use serde::{Deserialize, Serialize};

use super::Position;
use crate::Engine;
use crate::error::Result;
use crate::services::ForgeServices;

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub stack: String,
    /// The version of the function that answered.
    pub version: String,
    pub config_digest: String,
    pub now: Time,
    pub daily_limit: Option<f64>,
    /// Today's spend, which is tracked only if there is a daily limit.
    pub spent_today: Option<f64>,
    pub forges: Vec<ForgeStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ForgeStatus {
    pub name: String,
    pub kind: ForgeKind,
    pub url: String,
    pub webhooks: bool,
    /// When the last delivery came that changed the state of one of our jobs, to the minute.
    pub last_webhook: Option<Time>,
    pub scan: ScanReport,
    /// The allowance of the installation or token that is closest to its limit.
    pub allowance: Option<Account>,
    pub pools: Vec<PoolStatus>,
    /// What keeps Muster from seeing, planning or launching, such as an open breaker or a used-up quota.
    #[serde(rename = "brakes")]
    pub faults: Vec<Verdict>,
    /// The ways in which Muster works, but not as the config asks.
    #[serde(default)]
    pub notices: Vec<Verdict>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PoolStatus {
    pub name: String,
    pub position: Position,
    #[serde(flatten)]
    pub tally: PoolTally,
    /// Until this time the pool launches on demand instead of on Spot.
    pub spot_paused_until: Option<Time>,
    /// The images of a pool of MicroVMs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub images: Option<PoolImages>,
}

pub(super) async fn status(engine: &Engine) -> Result<Status> {
    let (forges, spent): (Vec<_>, Vec<_>) =
        try_join_all(engine.forges.values().map(forge_status)).await?.into_iter().unzip();
    let daily_limit = engine.config.spend.daily_limit;
    Ok(Status {
        stack: engine.deployment.stack.clone(),
        version: VERSION.into(),
        config_digest: engine.config.digest.clone(),
        now: engine.clock().now(),
        daily_limit,
        spent_today: daily_limit.and(spent.first().copied()),
        forges,
    })
}

/// Returns the forge's status, and today's spend over all forges.
async fn forge_status(services: &ForgeServices) -> Result<(ForgeStatus, f64)> {
    let (scan, snapshot) = futures::try_join!(
        services.records.table.get_or_default::<ScanReport>(key::SCAN),
        services.records.snapshot()
    )?;
    let input = snapshot.input();
    let records = input.records;
    let ledger = input.ledger;
    let forge = input.forge;
    let pools = tally(input).into_iter().map(|(name, tally)| PoolStatus {
        position: Position::of(&records.pause_state, &name),
        spot_paused_until: ledger
            .spot
            .get(&name)
            .map(|health| health.avoid_until)
            .filter(|until| *until > input.now),
        images: records.images.pools.get(&name).cloned(),
        name,
        tally,
    });
    let status = ForgeStatus {
        name: forge.name.clone(),
        kind: forge.kind,
        url: forge.url.clone(),
        webhooks: forge.webhooks,
        last_webhook: records.jobs.values().filter_map(|job| job.heard_at).max().max(ledger.last_webhook),
        faults: status::faults(input, &scan),
        notices: status::notices(input),
        scan: scan.value,
        allowance: records.allowance.tightest(input.now).copied(),
        pools: pools.collect(),
    };
    Ok((status, input.spent_today(ledger)))
}
