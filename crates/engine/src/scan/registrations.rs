//! Removes our own registrations that no runner record accounts for.

use muster_core::model::repo::Scope;

use super::Scan;
use super::attempt::Attempt;
use super::rotation::Work;
use crate::error::Result;
use crate::forge::{Gap, log_listing};

/// Returns one piece of work for each scope at which the pools register runners. No other scope is listed, because a
/// token for an organisation's runners may have no right to a repository's.
pub(super) fn runner_lists(scan: &Scan<'_>) -> Vec<Work> {
    let memory = scan.memory();
    let repos = memory.inventory.repos.iter().filter(|(_, repo)| repo.is_listed());
    let wide = scan.scanner.context.wide_scopes(repos.clone().map(|(_, repo)| &repo.name));
    let narrow =
        repos.filter(|_| scan.scanner.context.registers_at_repos()).map(|(key, _)| Work::Runners(*key));
    wide.into_iter().map(Work::WideRunners).chain(narrow).collect()
}

pub(super) async fn remove_leftovers(attempt: &Attempt<'_>, scope: &Scope) -> Result<(), Gap> {
    let api = &attempt.scanner.api;
    let budget = Some(&attempt.budget);
    let asked_at = attempt.now();
    let listing = api.runners(scope, budget).await;
    log_listing("runners", scope, None, &listing, None);
    for runner in attempt.scanner.janitor.leftovers(listing.items, asked_at).await? {
        api.deregister(scope, runner.id, &runner.name, budget).await?;
        tracing::info!(runner = runner.name, %scope, "removed a leftover registration");
    }
    // Runners come and go while a list is read, so a shifted list is no failure. The next listing finds any that were
    // missed.
    listing.gap.filter(|gap| !matches!(gap, Gap::Shifted)).map_or(Ok(()), Err)
}
