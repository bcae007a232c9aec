//! Checks whether an App with organisation scope can fall back to repository scope.
//!
//! Muster does so while a public repository exists and the runner group admits public repositories. Only an App can
//! lack the permission: the scopes that a token needs anyway include it.

use std::collections::BTreeSet;

use muster_core::config::ScopeLevel;
use muster_core::model::repo::Scope;
use muster_engine::forge::As;
use serde::Deserialize;

use super::access::Reached;
use super::check::Finding;
use crate::connect::app::{Installation, Settings};
use crate::connect::needs::Access;
use crate::site::Site;

#[derive(Deserialize)]
struct RunnerGroup {
    name: String,
    allows_public_repositories: bool,
}

/// Returns one finding for each runner group that may need the fallback, in an organisation that has not permitted
/// it.
pub async fn examine(
    site: &Site,
    reached: &Reached,
    app: &Settings,
    installations: &[Installation],
) -> Vec<Finding> {
    let api = &reached.api;
    let pools = site
        .config
        .pools_of(api.forge())
        .filter(|pool| pool.scope != ScopeLevel::Repository && !pool.allow_public);
    let mut findings = Vec::new();
    for installation in installations {
        if installation.grant.permissions.get("administration") >= Some(&Access::Write) {
            continue;
        }
        let org = Scope::Org(installation.owner().to_ascii_lowercase());
        let serving = pools
            .clone()
            .filter(|pool| reached.repos.iter().any(|repo| org.contains(repo) && pool.lists(repo)));
        for id in BTreeSet::from_iter(serving.map(|pool| pool.runner_group_id.unwrap_or(1))) {
            let path = format!("{}/actions/runner-groups/{id}", org.path());
            match api.client.get::<RunnerGroup>(&path, As::Owner(&org)).await {
                Ok(group) => findings.extend(judge(&group, org.owner(), &app.page(api.forge()))),
                Err(error) => findings.push(Finding::unchecked(error)),
            }
        }
    }
    findings
}

fn judge(group: &RunnerGroup, org: &str, app_page: &str) -> Option<Finding> {
    let detail = format!(
        "runner group {} of {org} admits public repositories, so while {org} has one, runners register at \
         repository scope, and the App lacks administration: write for that",
        group.name
    );
    let fix = format!(
        "untick \"Allow public repositories\" in the runner group, or add the permission at \
         {app_page}/permissions"
    );
    group.allows_public_repositories.then(|| Finding::warn(detail, fix))
}
