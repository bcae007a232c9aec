//! Compares the account's quotas on Fargate's vCPUs and on MicroVMs' memory with the pools' caps.

use anyhow::Context;
use muster_core::backend::Backend;
use muster_core::config::Pool;
use muster_core::model::size::Size;
use serde_json::json;

use super::check::{Check, Finding};
use super::signed::{QUOTAS, Signed};
use crate::site::Site;
use crate::terminal::count;

struct Quota {
    name: &'static str,
    service: &'static str,
    code: &'static str,
    unit: &'static str,
    applies_to: fn(&Pool) -> bool,
    /// How much of the quota a runner of this size takes.
    share: fn(Size) -> f64,
}

const ON_DEMAND: Quota = Quota {
    name: "Fargate On-Demand",
    service: "fargate",
    code: "L-3032A538",
    unit: "vCPUs",
    applies_to: |pool| pool.backend == Backend::Fargate && !pool.spot,
    share: Size::vcpus,
};
const SPOT: Quota =
    Quota { name: "Fargate Spot", code: "L-36FBB829", applies_to: |pool| pool.spot, ..ON_DEMAND };
const MICROVMS: Quota = Quota {
    name: "Lambda",
    service: "lambda",
    code: "L-CD1C0CC4",
    unit: "GB of MicroVMs",
    applies_to: Pool::is_microvm,
    share: Size::memory_gib,
};

pub async fn examine(site: &Site, aws: &Signed<'_>) -> Vec<Check> {
    let mut checks = Vec::new();
    for quota in [ON_DEMAND, SPOT, MICROVMS] {
        let pools: Vec<_> = site.config.pools.values().filter(|pool| (quota.applies_to)(pool)).collect();
        if pools.is_empty() {
            continue;
        }
        let request = json!({"ServiceCode": quota.service, "QuotaCode": quota.code});
        let reply = aws.json(&QUOTAS, "GetServiceQuota", &request).await;
        let value =
            reply.and_then(|reply| reply["Quota"]["Value"].as_f64().context("the quota has no value"));
        let finding =
            value.map_or_else(Finding::unchecked, |value| judge(&quota, value, aws.region(), &pools));
        checks.push(finding.of("stack", "quota"));
    }
    checks
}

fn judge(quota: &Quota, value: f64, region: &str, pools: &[&Pool]) -> Finding {
    let Quota { name, service, code, unit, share, .. } = quota;
    let largest = |pool: &Pool| share(pool.max_size.unwrap_or(pool.size));
    let needed: f64 = pools.iter().map(|pool| f64::from(pool.max_runners) * largest(pool)).sum();
    let raise = format!(
        "run `aws service-quotas request-service-quota-increase --region {region} --service-code {service} \
         --quota-code {code} --desired-value {}`",
        needed.ceil()
    );
    let allows = format!("{name} allows {value} {unit}");
    match pools.iter().max_by(|one, other| largest(one).total_cmp(&largest(other))) {
        Some(pool) if largest(pool) > value => Finding::fail(
            format!("{allows}, and one runner of pool {} can need {}", pool.name, largest(pool)),
            format!("make its runners smaller, or {raise}"),
        ),
        Some(pool) if needed > value => {
            let fit = count((value / largest(pool)) as usize, "runner");
            let detail = format!(
                "{allows}, which is {fit} of pool {}; the caps need {needed}, so jobs will wait",
                pool.name
            );
            Finding::warn(detail, format!("lower max_runners, or {raise}"))
        }
        _ => Finding::pass(format!("{allows}, and the caps need {needed}")),
    }
}
