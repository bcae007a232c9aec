//! Removing our own registrations that no runner record accounts for.

use std::collections::BTreeSet;

use muster_core::config::ScopeLevel;
use muster_core::repo::Scope;
use muster_core::time::Time;

use super::Scan;
use super::attempt::Attempt;
use super::rotation::Work;
use crate::dispatcher::Dispatcher;
use crate::error::Result;
use crate::forge::{Gap, Registered};
use crate::record::log_listing;

impl Dispatcher {
    /// Those of `listed` that are ours, offline and not under way. The list must be older than this call,
    /// since a runner is reserved before it is registered. One cleaned up since `asked_at` is gone already.
    pub async fn leftovers(&self, mut listed: Vec<Registered>, asked_at: Time) -> Result<Vec<Registered>> {
        listed.retain(|runner| runner.is_offline() && self.namer.owns(&runner.name));
        if !listed.is_empty() {
            let picture = self.picture().await?;
            let reserved =
                |name: &String| picture.ledger.reservations.iter().any(|runner| runner.name == *name);
            listed.retain(|runner| {
                picture.facts().runners.get(&runner.name).map_or_else(
                    || !reserved(&runner.name),
                    |record| record.progress.cleaned && record.written_at < asked_at,
                )
            });
        }
        Ok(listed)
    }

    /// The scopes wider than a repository at which the pools register runners for `repos`.
    pub fn wide_scopes<'a>(
        &self,
        repos: impl Iterator<Item = &'a muster_core::repo::Repo>,
    ) -> BTreeSet<Scope> {
        let wide = || self.config.pools_of(self.forge()).filter(|pool| pool.scope != ScopeLevel::Repository);
        repos.flat_map(|repo| wide().map(|pool| pool.scope_for(repo))).collect()
    }

    pub fn registers_at_repos(&self) -> bool {
        self.config.pools_of(self.forge()).any(|pool| pool.scope == ScopeLevel::Repository)
    }
}

impl Scan<'_> {
    /// One for each scope at which the pools register runners. A token for an organisation's runners may have no
    /// right to a repository's.
    pub(super) fn runner_lists(&self) -> Vec<Work> {
        let memory = self.memory();
        let repos = memory.inventory.repos.iter().filter(|(_, repo)| repo.is_listed());
        let wide = self.dispatcher.wide_scopes(repos.clone().map(|(_, repo)| &repo.name));
        let narrow =
            repos.filter(|_| self.dispatcher.registers_at_repos()).map(|(key, _)| Work::Runners(*key));
        wide.into_iter().map(Work::WideRunners).chain(narrow).collect()
    }
}

impl Attempt<'_> {
    pub(super) async fn remove_leftovers(&self, scope: &Scope) -> Result<(), Gap> {
        let (api, budget) = (&self.dispatcher.api, Some(&self.budget));
        let asked_at = self.now();
        let listing = api.runners(scope, budget).await;
        log_listing("runners", scope, None, &listing, None);
        for runner in self.dispatcher.leftovers(listing.items, asked_at).await? {
            api.deregister(scope, runner.id, &runner.name, budget).await?;
            tracing::info!(runner = runner.name, %scope, "removed a leftover registration");
        }
        // Runners come and go while a list is read; what slipped through is there next time.
        listing.gap.filter(|gap| !matches!(gap, Gap::Shifted)).map_or(Ok(()), Err)
    }
}
