//! Finding and removing offline runners on an operator's word.

use std::collections::BTreeSet;

use futures::StreamExt;
use muster_core::allowance::WRITE_POINTS;
use muster_core::config::ForgeKind;
use muster_core::repo::Scope;
use muster_core::time::{Time, minutes};
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::Unanswered;
use crate::Engine;
use crate::dispatcher::Dispatcher;
use crate::forge::{As, Registered, Removal};

const CALLS_AT_ONCE: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leftover {
    pub forge: String,
    pub scope: Scope,
    pub id: u64,
    pub name: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Leftovers {
    pub runners: Vec<Leftover>,
    /// Lists that could not be read, so that there may be more.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Removals {
    /// For each runner asked about, in order: why it is still there, if it is.
    pub failures: Vec<Option<String>>,
    /// How long to wait before asking for more, so that launches keep their share of the rate limit.
    pub pause_seconds: f64,
}

impl Engine {
    pub(super) async fn find_leftovers(&self, pattern: Option<&str>) -> Result<Leftovers, Unanswered> {
        let pattern = pattern.map(WildMatch::new_case_insensitive);
        let mut found = Leftovers::default();
        for dispatcher in self.dispatchers.values() {
            dispatcher.find_leftovers(pattern.as_ref(), &mut found).await?;
        }
        Ok(found)
    }

    pub(super) async fn remove_leftovers(&self, runners: &[Leftover]) -> Removals {
        let removals = runners.iter().map(|runner| async move {
            let Some(dispatcher) = self.dispatchers.get(&runner.forge) else {
                return Some("its forge is no longer in the config".into());
            };
            dispatcher.remove_leftover(runner).await.err().map(|Unanswered(why)| why)
        });
        let failures =
            futures::stream::iter(removals.collect::<Vec<_>>()).buffered(CALLS_AT_ONCE).collect().await;
        let limits =
            runners.iter().filter_map(|runner| self.config.forges.get(&runner.forge)?.points_per_minute);
        Removals {
            failures,
            pause_seconds: limits
                .map(|per_minute| (minutes(1) * (WRITE_POINTS + 1) / (per_minute / 3)).as_secs_f64())
                .sum(),
        }
    }
}

impl Dispatcher {
    async fn find_leftovers(
        &self,
        pattern: Option<&WildMatch>,
        found: &mut Leftovers,
    ) -> Result<(), Unanswered> {
        let (repos, gaps) = self.api.discover(None).await;
        found.problems.extend(gaps.iter().map(ToString::to_string));
        let in_use = self.wide_scopes(repos.iter());
        let mut scopes: BTreeSet<_> =
            repos.iter().cloned().map(Scope::Repo).chain(in_use.iter().cloned()).collect();
        if pattern.is_some() {
            // An earlier set-up may have registered more widely than Muster does.
            scopes.extend(repos.iter().map(|repo| Scope::Org(repo.owner().into())));
            scopes.extend((self.forge().kind == ForgeKind::Gitea).then_some(Scope::Instance));
        }

        let asked_at = self.now();
        let listings = scopes.iter().map(|scope| async move { (scope, self.api.runners(scope, None).await) });
        let mut listings = futures::stream::iter(listings.collect::<Vec<_>>()).buffered(CALLS_AT_ONCE);
        // Gitea's instance list repeats the narrower ones.
        let mut seen = BTreeSet::new();
        while let Some((scope, mut listing)) = listings.next().await {
            let needed =
                in_use.contains(scope) || (matches!(scope, Scope::Repo(_)) && self.registers_at_repos());
            found.problems.extend(
                listing.gap.filter(|gap| needed || !gap.has_status(&[403, 404])).map(|gap| gap.to_string()),
            );
            listing.items.retain(|runner| {
                pattern.map_or_else(|| self.namer.owns(&runner.name), |pattern| pattern.matches(&runner.name))
            });
            let removable = self
                .removable(listing.items, asked_at)
                .await?
                .into_iter()
                .filter(|runner| seen.insert((runner.id, runner.name.clone())));
            found.runners.extend(removable.map(|runner| Leftover {
                forge: self.name().into(),
                scope: scope.clone(),
                id: runner.id,
                name: runner.name,
            }));
        }
        Ok(())
    }

    /// Offline, and not one of ours that is still booting.
    async fn removable(
        &self,
        runners: Vec<Registered>,
        asked_at: Time,
    ) -> Result<Vec<Registered>, Unanswered> {
        let (ours, others): (Vec<_>, Vec<_>) =
            runners.into_iter().partition(|runner| self.namer.owns(&runner.name));
        Ok(self
            .leftovers(ours, asked_at)
            .await?
            .into_iter()
            .chain(others.into_iter().filter(Registered::is_offline))
            .collect())
    }

    /// Looks again first: the operator may have taken a while to agree.
    async fn remove_leftover(&self, runner: &Leftover) -> Result<(), Unanswered> {
        let path = format!("{}/actions/runners/{}", runner.scope.path(), runner.id);
        match self.api.get::<Registered>(&path, As::Owner(&runner.scope)).await {
            Ok(current) if current.name != runner.name => {
                return Err(Unanswered("its id belongs to another runner now".into()));
            }
            Ok(current) if self.removable(vec![current.clone()], self.now()).await?.is_empty() => {
                return Err(Unanswered("it has come online".into()));
            }
            Err(error) if !error.has_status(&[404]) => return Err(error.into()),
            _ => {}
        }
        match self.api.deregister(&runner.scope, runner.id, &runner.name, None).await? {
            Removal::Gone => Ok(()),
            Removal::Busy => Err(Unanswered("the forge says that it is running a job".into())),
        }
    }
}
