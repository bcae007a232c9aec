//! The events, permissions and token scopes that a config needs of a forge, and no more.

use std::collections::{BTreeMap, BTreeSet};

use muster_core::config::{Config, Forge, ScopeLevel};
use serde::{Deserialize, Serialize};

use crate::forge::setup;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Read,
    Write,
    #[serde(other)]
    Admin,
}

pub fn events(config: &Config, forge: &Forge) -> Vec<&'static str> {
    let prewarms = || config.pools_of(forge).map(|pool| &pool.prewarm);
    let events = [
        ("workflow_job", true),
        ("push", prewarms().any(|prewarm| !prewarm.branches.is_empty())),
        ("create", prewarms().any(|prewarm| !prewarm.tags.is_empty())),
    ];
    events.into_iter().filter_map(|(event, wanted)| (wanted && forge.webhooks).then_some(event)).collect()
}

pub fn app_permissions(config: &Config, forge: &Forge) -> BTreeMap<&'static str, Access> {
    let mut permissions = BTreeMap::from([("actions", Access::Read), ("metadata", Access::Read)]);
    permissions.extend(config.pools_of(forge).map(|pool| match pool.scope {
        ScopeLevel::Repository => ("administration", Access::Write),
        _ => ("organization_self_hosted_runners", Access::Write),
    }));
    // GitHub sends `push` and `create` only to an App that may read the code.
    permissions.extend((events(config, forge).len() > 1).then_some(("contents", Access::Read)));
    permissions
}

/// Returns advice on where to make a token, and which scopes to give it.
pub fn token_advice(config: &Config, forge: &Forge) -> String {
    let setup = setup(forge.kind);
    let page = setup.conventions().token_page;
    let scopes = setup.token_scopes(config, forge);
    let scopes: Vec<_> = scopes.into_iter().filter_map(|(scope, wanted)| wanted.then_some(scope)).collect();
    format!(
        "as an owner of the repositories, make a token with {} at {}/{page}",
        scopes.join(", "),
        forge.url
    )
}

/// The owners that the patterns name in full.
pub fn owners(forge: &Forge) -> BTreeSet<&str> {
    forge.owner_patterns().filter(|owner| !owner.contains('*')).collect()
}

/// Whether some pattern has a wildcard for its owner.
pub fn spans_owners(forge: &Forge) -> bool {
    forge.owner_patterns().any(|owner| owner.contains('*'))
}

/// Whether some pattern stands for more than one repository.
pub fn has_wildcard(forge: &Forge) -> bool {
    forge.repos.iter().any(|pattern| pattern.contains('*'))
}

pub fn registers_at(config: &Config, forge: &Forge, level: ScopeLevel) -> bool {
    config.pools_of(forge).any(|pool| pool.scope == level)
}
