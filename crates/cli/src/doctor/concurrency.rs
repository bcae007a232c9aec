//! Lambda's limit on concurrent executions, beyond which a delivery is refused and lost.

use anyhow::{Context, Result};
use muster_aws::call_error;

use super::check::{Check, Finding};
use crate::site::Site;

/// Fewer concurrent executions than this get a warning, because a matrix sends a delivery for each of its jobs at
/// once.
const ENOUGH: i32 = 100;
/// Muster needs one execution for the reconciler, which may run for most of each minute, and one for anything else.
const LEAST: i32 = 2;

pub async fn examine(site: &Site, region: &str) -> Check {
    let takes_webhooks = site.config.forges.values().any(|forge| forge.webhooks);
    let finding =
        unreserved(site).await.map_or_else(Finding::unchecked, |slots| judge(slots, takes_webhooks, region));
    finding.of("stack", "concurrency")
}

/// Returns the account's unreserved concurrency. Muster's functions reserve nothing, so this is what they share.
async fn unreserved(site: &Site) -> Result<i32> {
    let settings = aws_sdk_lambda::Client::new(&site.stack.sdk).get_account_settings().send().await;
    let settings =
        settings.map_err(|error| call_error("lambda:GetAccountSettings", "the account", &error))?;
    let limit = settings.account_limit().context("Lambda did not state the account's limits")?;
    Ok(limit.unreserved_concurrent_executions().unwrap_or(limit.concurrent_executions()))
}

fn judge(slots: i32, takes_webhooks: bool, region: &str) -> Finding {
    let allows = format!("Lambda allows {slots} concurrent executions");
    let raise = format!(
        "run `aws service-quotas request-service-quota-increase --region {region} --service-code lambda \
         --quota-code L-B99A9384 --desired-value 1000`"
    );
    if slots < LEAST {
        Finding::fail(format!("{allows}, and the two functions need {LEAST}"), raise)
    } else if takes_webhooks && slots < ENOUGH {
        Finding::warn(
            format!("{allows} and refuses deliveries beyond that, whose jobs wait for a scan"),
            raise,
        )
    } else {
        Finding::pass(allows)
    }
}
