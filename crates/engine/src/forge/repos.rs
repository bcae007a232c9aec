//! Finding the repositories that the config's patterns stand for.

use std::collections::BTreeSet;

use muster_core::config::ForgeKind;
use muster_core::repo::{Repo, Scope};

use super::wire::Installation;
use super::{Api, As, Gap, Listing, Reply, Repository, ScanBudget};
use crate::error::Result;

impl Api {
    pub async fn repository(&self, repo: &Repo, budget: Option<&ScanBudget>) -> Result<Repository> {
        let scope = Scope::Repo(repo.clone());
        Ok(self.fetch(&self.url(&scope.path()), As::Owner(&scope), budget, Reply::json).await?.content)
    }

    /// The listed repositories that are not archived, and whatever kept the search from being complete.
    pub async fn discover(&self, budget: Option<&ScanBudget>) -> (BTreeSet<Repo>, Vec<Gap>) {
        let wildcards = self.forge.repos.iter().filter(|pattern| pattern.contains('*'));
        let owners: BTreeSet<&str> =
            wildcards.filter_map(|pattern| Some(pattern.split_once('/')?.0)).collect();
        let (mut listings, mut gaps) = (Vec::new(), Vec::new());
        match self.uses_app().await {
            _ if owners.is_empty() => {}
            Err(error) => gaps.push(error.into()),
            Ok(true) => {
                let installations = self.list::<Installation>("/app/installations", As::App, budget).await;
                gaps.extend(installations.gap);
                for installation in installations.items {
                    let owner = installation.account.login.to_ascii_lowercase();
                    if installation.suspended_at.is_none()
                        && Repo::new(&format!("{owner}/x")).is_ok()
                        && self.forge.lists_owner(&owner)
                    {
                        self.installations.learn(&owner, installation.id).await;
                        listings.push(
                            self.list("/installation/repositories", As::Owner(&Scope::Org(owner)), budget)
                                .await,
                        );
                    }
                }
            }
            Ok(false) => {
                for owner in owners {
                    listings.push(self.repositories_of(owner, budget).await);
                }
            }
        }

        // One that is named in full is scanned even if no list shows it, so that its errors are reported.
        let mut repos: BTreeSet<Repo> = self.forge.named_repos().collect();
        for listing in listings {
            gaps.extend(listing.gap);
            let active = listing.items.iter().filter(|found| !found.archived);
            repos.extend(
                active
                    .filter_map(|found| Repo::new(&found.full_name).ok())
                    .filter(|repo| self.forge.lists(repo)),
            );
        }
        (repos, gaps)
    }

    /// From the narrowest list that the token may read: the owner may be a user, or a pattern.
    async fn repositories_of(&self, owner: &str, budget: Option<&ScanBudget>) -> Listing<Repository> {
        let caller = As::Owner(&Scope::Instance);
        if !owner.contains('*') {
            let listing = self.list(&format!("/orgs/{owner}/repos"), caller, budget).await;
            if !listing.gap.as_ref().is_some_and(|gap| gap.has_status(&[403, 404])) {
                return listing;
            }
        }
        let all_visible = match self.forge.kind {
            ForgeKind::Github => "/user/repos",
            ForgeKind::Gitea => "/repos/search",
        };
        self.list(all_visible, caller, budget).await
    }
}
