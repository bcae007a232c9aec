//! Compares Fargate's vCPU quotas with the pools' caps.

use anyhow::Context;
use muster_core::backend::Backend;
use muster_core::config::Pool;
use serde_json::json;

use super::check::{Check, Finding};
use super::signed::{QUOTAS, Signed};
use crate::site::Site;
use crate::terminal::count;

pub async fn examine(site: &Site, aws: &Signed<'_>) -> Vec<Check> {
    let mut checks = Vec::new();
    for (spot, kind, code) in [(false, "On-Demand", "L-3032A538"), (true, "Spot", "L-36FBB829")] {
        let on_quota = |pool: &&Pool| pool.backend == Backend::Fargate && pool.spot == spot;
        let pools: Vec<_> = site.config.pools.values().filter(on_quota).collect();
        if pools.is_empty() {
            continue;
        }
        let reply =
            aws.json(&QUOTAS, "GetServiceQuota", &json!({"ServiceCode": "fargate", "QuotaCode": code})).await;
        let quota =
            reply.and_then(|reply| reply["Quota"]["Value"].as_f64().context("the quota has no value"));
        let finding =
            quota.map_or_else(Finding::unchecked, |quota| judge(kind, code, aws.region(), quota, &pools));
        checks.push(finding.of("stack", "quota"));
    }
    checks
}

fn judge(kind: &str, code: &str, region: &str, quota: f64, pools: &[&Pool]) -> Finding {
    let largest = |pool: &Pool| pool.max_size.unwrap_or(pool.size).vcpus();
    let needed: f64 = pools.iter().map(|pool| f64::from(pool.max_runners) * largest(pool)).sum();
    let raise = format!(
        "run `aws service-quotas request-service-quota-increase --region {region} --service-code fargate \
         --quota-code {code} --desired-value {}`",
        needed.ceil()
    );
    let allows = format!("Fargate {kind} allows {quota} vCPUs");
    match pools.iter().max_by(|one, other| largest(one).total_cmp(&largest(other))) {
        Some(pool) if largest(pool) > quota => Finding::fail(
            format!("{allows}, and one runner of pool {} can need {}", pool.name, largest(pool)),
            format!("make its runners smaller, or {raise}"),
        ),
        Some(pool) if needed > quota => {
            let fit = count((quota / largest(pool)) as usize, "runner");
            let detail = format!(
                "{allows}, which is {fit} of pool {}; the caps need {needed}, so jobs will wait",
                pool.name
            );
            Finding::warn(detail, format!("lower max_runners, or {raise}"))
        }
        _ => Finding::pass(format!("{allows}, and the caps need {needed}")),
    }
}
