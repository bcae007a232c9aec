//! The calls that register, list and remove runners.

use std::collections::BTreeSet;

use http::Method;
use muster_core::forge::JobListing;
use muster_core::model::job::JobState;
use muster_core::model::repo::Scope;
use muster_core::model::runner::Runner;
use muster_core::planner::stop::Removal;

use super::http::{Call, retrying};
use super::{Api, As, Gap, Listing, Registered, Registration, ScanBudget};
use crate::error::{Rejection, Result};

/// Each run costs a call to search, so a repository with more live runs than this counts as one whose jobs cannot be
/// listed.
const MAX_RUNS_SEARCHED: usize = 30;

impl Api {
    /// Registers a runner. A caller must not repeat this after an unknown outcome, since that could make a second
    /// runner.
    pub async fn register(&self, runner: &Runner, group: Option<u64>) -> Result<Registration> {
        self.adapter.register(self, runner, group).await
    }

    pub async fn runners(&self, scope: &Scope, budget: Option<&ScanBudget>) -> Listing<Registered> {
        self.client.list(&format!("{}/actions/runners", scope.path()), As::Owner(scope), budget).await
    }

    /// Returns the names of the runners that the scope's running jobs are on, or `None` if those jobs cannot be
    /// listed. GitHub cannot list an organisation's jobs.
    pub async fn busy_runners(&self, scope: &Scope) -> Result<Option<BTreeSet<String>>> {
        let incomplete = |gap: Gap| gap.into_error("running jobs");
        let jobs = match (self.forge().capabilities().job_listing, scope.repo()) {
            (JobListing::ByScope, _) => self.live_jobs(scope, None).await.complete().map_err(incomplete)?,
            (JobListing::ByRun, None) => return Ok(None),
            (JobListing::ByRun, Some(repo)) => {
                // The filtered lists can be stale, and the unfiltered one has only the newest runs.
                let newest = self.newest_runs(repo, None).await?;
                let mut runs: BTreeSet<_> = newest.live.iter().map(|run| run.id).collect();
                for status in ["queued", "in_progress"].into_iter().filter(|_| newest.has_older) {
                    let listed = self.runs(repo, status, None, None).await.complete().map_err(incomplete)?;
                    runs.extend(listed.iter().map(|run| run.id));
                }
                if runs.len() > MAX_RUNS_SEARCHED {
                    return Ok(None);
                }
                let mut jobs = Vec::new();
                for run in runs {
                    jobs.extend(self.jobs_of_run(repo, run, None).await.complete().map_err(incomplete)?);
                }
                jobs
            }
        };
        Ok(Some(
            jobs.into_iter()
                .filter(|job| job.state == JobState::Running)
                .filter_map(|job| job.runner)
                .collect(),
        ))
    }

    /// Returns the runners that have this name. `id` is the id that the runner was registered under, if that is
    /// known.
    pub async fn find_runner(&self, scope: &Scope, name: &str, id: Option<u64>) -> Result<Vec<Registered>> {
        let path = format!("{}/actions/runners", scope.path());
        if let Some(id) = id {
            match self.client.get::<Registered>(&format!("{path}/{id}"), As::Owner(scope)).await {
                Ok(found) if found.name == name => return Ok(vec![found]),
                Err(error) if !error.is(Rejection::NotFound) => return Err(error),
                _ => {}
            }
        }
        // Gitea has no such filter, and ignores it.
        let filter: String = form_urlencoded::byte_serialize(name.as_bytes()).collect();
        let mut listing: Listing<Registered> =
            self.client.list(&format!("{path}?name={filter}"), As::Owner(scope), None).await;
        listing.items.retain(|runner| runner.name == name);
        listing
            .gap
            .filter(|_| listing.items.is_empty())
            .map_or(Ok(listing.items), |gap| Err(gap.into_error("runners")))
    }

    /// Removes a registration. A 404 also comes from a wrong path or a token that cannot see the scope, so it counts
    /// as a removal only if the list of runners no longer has this id.
    pub async fn deregister(
        &self,
        scope: &Scope,
        id: u64,
        name: &str,
        budget: Option<&ScanBudget>,
    ) -> Result<Removal> {
        let url = self.client.url(&format!("{}/actions/runners/{id}", scope.path()));
        let call = Call {
            method: &Method::DELETE,
            url: &url,
            caller: As::Owner(scope),
            body: None,
            etag: None,
            budget,
        };
        let Err(error) = retrying(|| self.client.call(call)).await else { return Ok(Removal::Gone) };
        if error.is(Rejection::Unprocessable) {
            return Ok(Removal::Busy);
        }
        if error.is(Rejection::NotFound)
            && self
                .find_runner(scope, name, None)
                .await
                .is_ok_and(|found| found.iter().all(|runner| runner.id != id))
        {
            return Ok(Removal::Gone);
        }
        Err(error)
    }
}
