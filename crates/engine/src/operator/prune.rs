//! Finds and removes offline runners at an operator's request.

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt};
use muster_core::model::allowance::{Allowance, WRITE_POINTS};
use muster_core::model::repo::{Repo, Scope};
use muster_core::planner::stop::Removal;
use muster_core::text::span;
use muster_core::time::{Time, minutes};
use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::Unanswered;
use crate::Engine;
use crate::error::{CallError, Failure, Rejection};
use crate::forge::{As, Gap, Listing, Registered};
use crate::services::ForgeServices;

const CALLS_AT_ONCE: usize = 8;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunnerList {
    pub forge: String,
    pub scope: Scope,
    /// Whether Muster registers runners in this scope, and so must be able to read the list.
    pub used: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunnerLists {
    /// The lists of each forge, with the narrowest scope first.
    pub lists: Vec<RunnerList>,
    /// What kept the search for repositories from being complete.
    pub problems: Vec<String>,
}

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
    /// The errors of lists that could not be read, and that may hold more leftovers.
    pub problems: Vec<String>,
    /// The scopes that Muster's credentials may not read, and in which it registers no runners.
    pub forbidden: Vec<Scope>,
    /// The reason for each list that has to wait for the forge's rate limit.
    pub postponed: Vec<String>,
    /// How long to wait before asking for more, so that launches keep their share of the rate limit.
    pub pause_seconds: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Removals {
    /// One entry for each runner in the request, in order: why it was not removed, or `None` if it was.
    pub failures: Vec<Option<String>>,
    /// How long to wait before asking for more, so that launches keep their share of the rate limit.
    pub pause_seconds: f64,
}

pub(super) async fn runner_lists(engine: &Engine, forge: Option<&str>, anyones: bool) -> RunnerLists {
    let mut found = RunnerLists::default();
    for services in engine.forges.values().filter(|one| forge.is_none_or(|name| name == one.context.name())) {
        let (repos, gaps) = services.api.discover(None).await;
        found.problems.extend(gaps.iter().map(ToString::to_string));
        found.lists.extend(lists_of(services, &repos, anyones));
    }
    found
}

pub(super) async fn find_leftovers(
    engine: &Engine,
    lists: &[RunnerList],
    pattern: Option<&str>,
) -> Result<Leftovers, Unanswered> {
    let pattern = pattern.map(WildMatch::new_case_insensitive);
    let searches = lists.iter().map(async |list| {
        Ok::<_, Unanswered>((
            list,
            search(services_of(engine, &list.forge)?, &list.scope, pattern.as_ref()).await?,
        ))
    });
    let mut searches = futures::stream::iter(searches.collect::<Vec<_>>()).buffered(CALLS_AT_ONCE);
    let mut found = Leftovers::default();
    while let Some((list, (runners, gap))) = searches.try_next().await? {
        found.runners.extend(runners);
        match gap {
            Some(gap) if gap.is_postponement() => {
                found.postponed.push(gap.to_string());
                continue;
            }
            // The owner is a person, and has no such list.
            Some(gap) if !list.used && matches!(list.scope, Scope::Org(_)) && gap.is(Rejection::NotFound) => {
            }
            Some(gap) if !list.used && gap.is_any(&[Rejection::Forbidden, Rejection::NotFound]) => {
                found.forbidden.push(list.scope.clone())
            }
            gap => found.problems.extend(gap.map(|gap| gap.to_string())),
        }
        found.pause_seconds += pause_after(engine, &list.forge, 1);
    }
    Ok(found)
}

pub(super) async fn remove_leftovers(engine: &Engine, runners: &[Leftover]) -> Removals {
    let removals = runners.iter().map(async |runner| {
        let removed = async { remove_leftover(services_of(engine, &runner.forge)?, runner).await };
        removed.await.err().map(|Unanswered(why)| why)
    });
    let failures =
        futures::stream::iter(removals.collect::<Vec<_>>()).buffered(CALLS_AT_ONCE).collect().await;
    let pause_seconds =
        runners.iter().map(|runner| pause_after(engine, &runner.forge, WRITE_POINTS + 1)).sum();
    Removals { failures, pause_seconds }
}

fn services_of<'a>(engine: &'a Engine, forge: &str) -> Result<&'a ForgeServices, Unanswered> {
    engine.forges.get(forge).ok_or_else(|| Unanswered("its forge is no longer in the config".into()))
}

/// Returns how many seconds an operator must wait after spending `points`, to use no more than a third of the forge's
/// points a minute.
fn pause_after(engine: &Engine, forge: &str, points: u32) -> f64 {
    let limit = engine.config.forges.get(forge).and_then(|forge| forge.points_per_minute);
    limit.map_or(0.0, |per_minute| (minutes(1) * points / (per_minute / 3)).as_secs_f64())
}

fn lists_of(services: &ForgeServices, repos: &BTreeSet<Repo>, anyones: bool) -> Vec<RunnerList> {
    let narrow = || repos.iter().cloned().map(Scope::Repo);
    let mut used = services.context.wide_scopes(repos.iter());
    used.extend(narrow().filter(|_| services.context.registers_at_repos()));
    let mut scopes = used.clone();
    if anyones {
        scopes.extend(narrow().chain(repos.iter().map(|repo| Scope::Org(repo.owner().into()))));
        scopes.extend((services.context.forge.capabilities().has_instance_scope).then_some(Scope::Instance));
    }
    let list =
        |scope| RunnerList { forge: services.context.name().into(), used: used.contains(&scope), scope };
    scopes.into_iter().map(list).collect()
}

async fn search(
    services: &ForgeServices,
    scope: &Scope,
    pattern: Option<&WildMatch>,
) -> Result<(Vec<Leftover>, Option<Gap>), Unanswered> {
    let asked_at = services.context.now();
    let allowance = services.api.client.allowance_with(&Allowance::default());
    if let Some(account) =
        allowance.account_of(scope.owner(), asked_at).filter(|account| account.remaining < account.limit / 5)
    {
        let wait = span(account.resets_at.since(asked_at));
        let why = format!("the last fifth of the hour's calls is kept for launches; try again in {wait}");
        return Ok((
            Vec::new(),
            Some(CallError::new(Failure::Yielded, "list", &scope.to_string(), &why).into()),
        ));
    }
    let Listing { mut items, gap, .. } = services.api.runners(scope, None).await;
    items.retain(|runner| {
        pattern.map_or_else(
            || services.context.runner_names.owns(&runner.name),
            |pattern| pattern.matches(&runner.name),
        )
    });
    let leftover = |Registered { id, name, .. }| Leftover {
        forge: services.context.name().into(),
        scope: scope.clone(),
        id,
        name,
    };
    Ok((removable(services, items, asked_at).await?.into_iter().map(leftover).collect(), gap))
}

/// Returns the runners that are offline, except for any of ours that are still booting.
async fn removable(
    services: &ForgeServices,
    runners: Vec<Registered>,
    asked_at: Time,
) -> Result<Vec<Registered>, Unanswered> {
    let (ours, others): (Vec<_>, Vec<_>) =
        runners.into_iter().partition(|runner| services.context.runner_names.owns(&runner.name));
    Ok(services
        .janitor
        .leftovers(ours, asked_at)
        .await?
        .into_iter()
        .chain(others.into_iter().filter(Registered::is_offline))
        .collect())
}

/// Reads the runner again before removing it, because the operator may have taken a while to agree.
async fn remove_leftover(services: &ForgeServices, runner: &Leftover) -> Result<(), Unanswered> {
    let path = format!("{}/actions/runners/{}", runner.scope.path(), runner.id);
    match services.api.client.get::<Registered>(&path, As::Owner(&runner.scope)).await {
        Ok(current) if current.name != runner.name => {
            return Err(Unanswered("its id belongs to another runner now".into()));
        }
        Ok(current)
            if removable(services, vec![current.clone()], services.context.now()).await?.is_empty() =>
        {
            return Err(Unanswered("it has come online".into()));
        }
        Err(error) if !error.is(Rejection::NotFound) => return Err(error.into()),
        _ => {}
    }
    match services.api.deregister(&runner.scope, runner.id, &runner.name, None).await? {
        Removal::Gone => Ok(()),
        Removal::Busy => Err(Unanswered("the forge says that it is running a job".into())),
    }
}
