//! Removing our own registrations that no runner record accounts for.

use std::collections::BTreeSet;

use muster_core::config::ScopeLevel;
use muster_core::repo::Scope;
use muster_core::time::Time;

use super::rotation::{FEW, FULL_ROTATION};
use super::{Memory, Scan};
use crate::dispatcher::Dispatcher;
use crate::error::Result;
use crate::forge::{Gap, Registered};
use crate::lock;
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
    /// Gives the time, if a sweep was due and is done.
    pub(super) fn sweep_wide_scopes(&self, memory: &Memory) -> impl Future<Output = Option<Time>> + use<'_> {
        let due = memory.repos.len() <= FEW || self.now() >= memory.wide_scopes_swept_at + FULL_ROTATION;
        let scopes = due.then(|| self.dispatcher.wide_scopes(memory.repos.keys()));
        async move {
            let mut all_swept = true;
            for scope in scopes? {
                all_swept &= self.sweep_registrations(&scope).await;
            }
            all_swept.then(|| self.now())
        }
    }

    /// Returns false if some of it had to wait for allowance.
    pub(super) async fn sweep_registrations(&self, scope: &Scope) -> bool {
        // A token for organisation runners may have no right to a repository's.
        if matches!(scope, Scope::Repo(_)) && !self.dispatcher.registers_at_repos() {
            return true;
        }
        let Err(gap) = self.remove_leftovers(scope).await else { return true };
        if !gap.is_postponement() {
            tracing::warn!(%scope, %gap, "could not clean up registrations");
            let mut findings = lock(&self.findings);
            findings.failed_cleanups += 1;
            findings.note_problem(&format!("runners of {scope}"), &gap);
        }
        !gap.is_postponement()
    }

    async fn remove_leftovers(&self, scope: &Scope) -> Result<(), Gap> {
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
