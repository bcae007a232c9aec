//! The settings and the clock that all the work on one forge shares.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_core::config::{Config, Forge, ScopeLevel};
use muster_core::model::job::{JobObservation, JobState};
use muster_core::model::repo::{Repo, Scope};
use muster_core::model::runner::RunnerNames;
use muster_core::route::route;
use muster_core::time::Time;

use crate::ports::clock::Clock;

pub(crate) struct ForgeContext {
    pub config: Arc<Config>,
    pub forge: Forge,
    pub runner_names: RunnerNames,
    pub clock: Clock,
}

impl ForgeContext {
    /// The forge's name in the config.
    pub fn name(&self) -> &str {
        &self.forge.name
    }

    pub fn now(&self) -> Time {
        self.clock.now()
    }

    /// Whether a job from a listing would want one of our runners, assuming that its repository is private.
    pub fn wants_runner(&self, job: &JobObservation) -> bool {
        job.state == JobState::Queued
            && route(&self.config, &self.forge, &job.repo, false, &job.labels).is_ok()
    }

    /// The scopes wider than a repository at which the pools register runners for `repos`.
    pub fn wide_scopes<'a>(&self, repos: impl Iterator<Item = &'a Repo>) -> BTreeSet<Scope> {
        let wide = || self.config.pools_of(&self.forge).filter(|pool| pool.scope != ScopeLevel::Repository);
        repos.flat_map(|repo| wide().map(|pool| pool.scope_for(repo))).collect()
    }

    pub fn registers_at_repos(&self) -> bool {
        self.config.pools_of(&self.forge).any(|pool| pool.scope == ScopeLevel::Repository)
    }
}
