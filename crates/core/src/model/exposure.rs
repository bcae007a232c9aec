//! Whether a public repository's job could reach the runners of an organisation or instance.
//!
//! The forge gives such a runner the jobs of every repository in its scope. So a pool that does not allow public
//! repositories checks before each launch there that none can reach them. Once a check has failed, and until one
//! passes, it registers each runner in its job's own repository.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::Pool;
use crate::model::repo::{Repo, Scope};
use crate::time::{Time, hours};

const KEPT_FOR: Duration = hours(1);
const MAX_CHECKS: usize = 300;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exposure {
    /// The scope has no public repository, or the forge keeps their jobs off the pool's runners.
    Private,
    Public(Repo),
    /// The forge refused to say. The string is the text of its refusal.
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScopeCheck {
    pub pool: String,
    pub scope: Scope,
    pub exposure: Exposure,
    pub at: Time,
}

/// The latest check of each organisation or instance for each pool. Only the checks that failed are kept.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ScopeChecks {
    /// The checks are in order of age, oldest first.
    failed: Vec<ScopeCheck>,
}

/// Whether the pool's runners in this scope could be given a job that the pool does not allow.
pub fn needs_check(pool: &Pool, scope: &Scope) -> bool {
    !pool.allow_public && scope.repo().is_none()
}

impl ScopeChecks {
    /// The check that keeps the pool from registering runners in this scope, if one does.
    pub fn failed(&self, pool: &Pool, scope: &Scope) -> Option<&ScopeCheck> {
        let mut checks = self.failed.iter().filter(|_| needs_check(pool, scope));
        checks.find(|check| check.pool == pool.name && check.scope == *scope)
    }

    pub fn all_failed(&self) -> &[ScopeCheck] {
        &self.failed
    }

    /// Where the pool registers a runner for a job of `repo`.
    pub fn scope_for(&self, pool: &Pool, repo: &Repo) -> Scope {
        let configured = pool.scope_for(repo);
        if self.failed(pool, &configured).is_some() { Scope::Repo(repo.clone()) } else { configured }
    }

    pub fn record(&mut self, check: ScopeCheck) {
        self.failed.retain(|old| {
            check.at < old.at + KEPT_FOR && (&old.pool, &old.scope) != (&check.pool, &check.scope)
        });
        if check.exposure != Exposure::Private {
            self.failed.push(check);
            self.failed.drain(..self.failed.len().saturating_sub(MAX_CHECKS));
        }
    }
}
