//! Gitea lists all the live jobs of a repository, an organisation or the instance in one go.

use std::collections::BTreeMap;

use muster_core::repo::Scope;
use muster_core::time::minutes;

use super::rotation::Outcome;
use super::{Memory, Scan};
use crate::forge::Gap;

impl Scan<'_> {
    pub(super) async fn list_gitea_jobs(&self, scope: &Scope) -> Result<(), Gap> {
        let listing = self.dispatcher.api.live_jobs(scope, Some(&self.budget)).await;
        self.take_in(scope, None, listing).await
    }

    /// Uses the widest lists that the token may read and that save calls. Returns what they covered.
    pub(super) async fn list_wide_scopes(&self, memory: &mut Memory) -> Vec<(Scope, Outcome)> {
        memory.denied.retain(|_, until| *until > self.now());
        let mut repos_of: BTreeMap<String, usize> = BTreeMap::new();
        memory.repos.keys().for_each(|repo| *repos_of.entry(repo.owner().into()).or_default() += 1);
        let instance = (repos_of.len() > 1).then_some(Scope::Instance);
        let orgs = repos_of.into_iter().filter(|(_, repos)| *repos > 1).map(|(owner, _)| Scope::Org(owner));

        let mut covered = Vec::new();
        for scope in instance.into_iter().chain(orgs) {
            if memory.denied.contains_key(&scope.path()) {
                continue;
            }
            match self.list_gitea_jobs(&scope).await {
                Err(gap) if gap.has_status(&[403, 404]) => {
                    memory.denied.insert(scope.path(), self.now() + minutes(30));
                }
                // Its repositories get their own lists, so that one bad repository does not hide the others.
                Err(gap @ Gap::Failed { .. }) => self.note_gap(&scope.to_string(), &gap),
                listed => {
                    covered.push((scope.clone(), self.outcome(&scope, listed)));
                    if scope == Scope::Instance {
                        break;
                    }
                }
            }
        }
        covered
    }
}
