//! Refuses a deployment after which Muster would no longer track some running tasks.
//!
//! A forge's name keys its records. If it is renamed or removed while it has runners, nothing counts them toward a
//! cap or removes their registrations.

use anyhow::{Result, ensure};
use muster_core::config::Config;
use muster_engine::operator::{Request, Status};

use crate::stack::Stack;

pub async fn ensure_drained(config: &Config, region: &str) -> Result<()> {
    let status =
        async { Stack::open(&config.stack.name, Some(region)).await?.ask::<Status>(&Request::Status).await };
    // A stack that is new or broken cannot answer, and a deployment is what mends it.
    let Ok(status) = status.await else { return Ok(()) };
    for forge in status.forges.iter().filter(|forge| !config.forges.contains_key(&forge.name)) {
        let in_use = forge.pools.iter().filter(|pool| !pool.tally.is_empty());
        let drains: Vec<_> = in_use.map(|pool| format!("`muster drain {}`", pool.name)).collect();
        ensure!(
            drains.is_empty(),
            "forge {} is no longer in the config, but still has runners, which nothing would clean up; \
             run {}, and deploy again",
            forge.name,
            drains.join(" and ")
        );
    }
    Ok(())
}
