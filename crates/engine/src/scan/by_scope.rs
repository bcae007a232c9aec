//! Reads the one list that has all the live jobs of a repository, an organisation or the instance, as Gitea offers.

use muster_core::model::job::Job;
use muster_core::model::repo::{Repo, Scope, ScopeId};
use muster_core::time::Time;

use super::attempt::Attempt;
use super::findings::RunState;
use super::rotation::Work;
use super::turn::WorkState;
use crate::error::Rejection;
use crate::forge::Gap;

pub(super) async fn visit(attempt: &Attempt<'_>, key: ScopeId, name: &Repo) -> Result<(), Gap> {
    let expected = attempt.start.jobs.of(key, name);
    let asked_at = list_live_jobs(attempt, &Work::Jobs(key), &Scope::Repo(name.clone()), expected).await?;
    attempt.with_repo(key, |repo| {
        repo.rotated_at = asked_at;
        repo.swept_at = Some(asked_at);
    });
    attempt.scan.findings().rotated += 1;
    Ok(())
}

/// Lists the live jobs of an organisation or the instance. While that list is denied or failing, each repository in
/// the scope is listed separately, so that one repository's failure hides no other's jobs.
pub(super) async fn list_wide_scope(attempt: &Attempt<'_>, scope: &Scope) -> Result<(), Gap> {
    let expected = attempt.start.jobs.all().filter(|job| scope.contains(&job.repo)).collect();
    let listed = list_live_jobs(attempt, &Work::WideJobs(scope.clone()), scope, expected).await;
    let mut memory = attempt.scan.memory();
    let is_denied =
        listed.as_ref().is_err_and(|gap| gap.is_any(&[Rejection::Forbidden, Rejection::NotFound]));
    memory.wide_scope(scope).is_denied = is_denied;
    if is_denied {
        memory.wide_scope(scope).jobs.note_flaw(None);
        return Ok(());
    }
    let asked_at = listed?;
    for repo in memory.inventory.repos.values_mut().filter(|repo| scope.contains(&repo.name)) {
        repo.jobs = WorkState::default();
        repo.rotated_at = asked_at;
        repo.swept_at = Some(asked_at);
        attempt.scan.findings().rotated += 1;
    }
    Ok(())
}

/// Returns the time that the listing is complete as of.
async fn list_live_jobs(
    attempt: &Attempt<'_>,
    work: &Work,
    scope: &Scope,
    expected: Vec<&Job>,
) -> Result<Time, Gap> {
    let listing = attempt.scanner.api.live_jobs(scope, Some(&attempt.budget)).await;
    let asked_at = listing.asked_at;
    let intake = attempt.take_in(scope, None, listing, expected, RunState::MayBeLive).await?;
    let flaw = match intake.failure {
        Some(gap) if gap.is_postponement() => return Err(gap),
        failure => failure.map(|gap| attempt.describe(work, &gap)),
    };
    if let Some(turn) = attempt.scan.memory().state_mut(work) {
        turn.note_flaw(flaw.as_deref());
    }
    Ok(asked_at)
}
