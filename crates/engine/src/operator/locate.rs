//! Finds the run or job that an address from the browser leads to.

use muster_core::link::Link;
use muster_core::model::job::{JobObservation, JobState};
use muster_core::model::repo::Scope;

use super::Unanswered;
use crate::error::Rejection;
use crate::forge::wire::{LinkedJob, last_number};
use crate::forge::{As, Listing};
use crate::services::ForgeServices;

fn not_found(what: &str, link: &Link) -> Unanswered {
    Unanswered(format!(
        "the forge shows Muster no such {what} in {}; check the address, and that the token or App can read \
         the repository",
        link.repo
    ))
}

/// Lists the jobs of the linked run, each with the number at the end of its page's address.
pub(super) async fn locate_jobs(
    services: &ForgeServices,
    link: &Link,
) -> Result<Listing<(Option<u64>, JobObservation)>, Unanswered> {
    let run_id = match link.run {
        Some(number) => services.api.linked_run(link, number).await?.ok_or_else(|| not_found("run", link))?,
        None => job_by_id(services, link).await?.run_id,
    };
    let attempt = link.attempt.map(|attempt| format!("/attempts/{attempt}")).unwrap_or_default();
    let path = format!("/repos/{}/actions/runs/{run_id}{attempt}/jobs", link.repo);
    let listing: Listing<LinkedJob> =
        services.api.client.list(&path, As::Owner(&Scope::Repo(link.repo.clone())), None).await;
    match listing.gap {
        Some(gap) if listing.items.is_empty() => {
            Err(if gap.is(Rejection::NotFound) { not_found("run", link) } else { gap.into() })
        }
        _ => Ok(listing.filter_map(|linked| {
            Some((linked.html_url.as_deref().and_then(last_number), linked.job.observation(&link.repo)))
        })),
    }
}

/// Returns the linked job. For a link to a whole run, it returns the job that the user is most likely asking about.
pub(super) async fn locate_job(services: &ForgeServices, link: &Link) -> Result<JobObservation, Unanswered> {
    if let Some(job) = services.api.linked_job(link).await? {
        return Ok(job);
    }
    if link.job.is_some() && services.context.forge.capabilities().addresses.links_have_job_ids {
        return Err(not_found("job", link));
    }
    let listing = locate_jobs(services, link).await?;
    let candidates = listing
        .items
        .into_iter()
        .filter(|(number, _)| link.job.is_none() || *number == link.job)
        .map(|(_, job)| job);
    let found = candidates.min_by_key(|job| {
        (job.state != JobState::Queued, job.state, job.conclusion.as_deref() == Some("success"))
    });
    found.ok_or_else(|| listing.gap.map_or_else(|| not_found("job", link), Unanswered::from))
}

async fn job_by_id(services: &ForgeServices, link: &Link) -> Result<JobObservation, Unanswered> {
    let id = link.job.ok_or_else(|| not_found("job", link))?;
    services.api.job(&link.repo, id, None).await?.ok_or_else(|| not_found("job", link))
}
