//! The forge's API as the rest of the engine sees it, and the calls that read runs and jobs.

use std::sync::Arc;
use std::time::Duration;

use muster_core::config::Forge;
use muster_core::link::Link;
use muster_core::model::job::JobObservation;
use muster_core::model::repo::{Repo, Scope};
use muster_core::time::Time;
use serde::{Deserialize, Serialize};

use super::adapter::Adapter;
use super::http::{Client, Page};
use super::wire::WireJob;
use super::{As, Gap, Listing, Reply, Run, ScanBudget};
use crate::error::{Rejection, Result};
use crate::ports::bucket::Bucket;
use crate::ports::clock::Clock;
use crate::ports::secrets::SecretCache;
use crate::ports::transport::Transport;

/// A run with any of these statuses can have a queued job. Nearly all queued jobs are in runs with the first two.
pub const LIVE_RUN_STATUSES: [&str; 5] = ["queued", "in_progress", "waiting", "pending", "requested"];

const NEWEST_RUNS: usize = 30;

/// A summary of a repository's newest runs. One is kept with its ETag for every repository, so it has to be small.
#[derive(Serialize, Deserialize)]
pub struct NewestRuns {
    pub live: Vec<Run>,
    pub completed: Vec<u64>,
    pub has_older: bool,
}

impl NewestRuns {
    fn of(reply: &Reply) -> Result<Self> {
        let page = Page::<Run>::of(reply)?;
        let has_older = page.items.len() >= NEWEST_RUNS || page.total_count > Some(page.items.len());
        let (completed, live): (Vec<_>, _) =
            page.items.into_iter().take(NEWEST_RUNS).partition(|run| run.status == "completed");
        Ok(Self { live, completed: completed.iter().map(|run| run.id).collect(), has_older })
    }

    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.live.iter().map(|run| run.id).chain(self.completed.iter().copied())
    }
}

pub struct Api {
    /// The HTTP client. It is public because the `muster` command makes its own calls with it to set a forge up.
    pub client: Client,
    pub(super) adapter: Box<dyn Adapter>,
}

impl Api {
    /// `shared` is where function instances share installation tokens. `timeout` applies to each try of a call.
    pub fn new(
        forge: Forge,
        transport: Arc<dyn Transport>,
        secrets: Arc<SecretCache>,
        shared: Option<Arc<dyn Bucket>>,
        clock: Clock,
        timeout: Duration,
    ) -> Self {
        let adapter = super::adapter_for(forge.kind);
        let client = Client::new(forge, adapter.dialect(), transport, secrets, shared, clock, timeout);
        Self { client, adapter }
    }

    pub fn forge(&self) -> &Forge {
        &self.client.forge
    }

    /// Returns the id of the run that has `number` in the address of its page.
    pub async fn linked_run(&self, link: &Link, number: u64) -> Result<Option<u64>> {
        self.adapter.linked_run(self, link, number).await
    }

    /// Returns the job whose page the link leads to, if it can be found without listing its run.
    pub async fn linked_job(&self, link: &Link) -> Result<Option<JobObservation>> {
        self.adapter.linked_job(self, link).await
    }

    /// Reads one job. Returns `None` if the forge answers 404 or 410.
    pub async fn job(
        &self,
        repo: &Repo,
        id: u64,
        budget: Option<&ScanBudget>,
    ) -> Result<Option<JobObservation>> {
        let scope = Scope::Repo(repo.clone());
        let url = self.client.url(&format!("/repos/{repo}/actions/jobs/{id}"));
        match self.client.fetch(&url, As::Owner(&scope), budget, Reply::json::<WireJob>).await {
            Ok(fetched) => Ok(Some(fetched.content.observation(repo))),
            Err(error) if error.is_any(&[Rejection::NotFound, Rejection::Gone]) => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn jobs_of_run(
        &self,
        repo: &Repo,
        run_id: u64,
        budget: Option<&ScanBudget>,
    ) -> Listing<JobObservation> {
        let path = format!("/repos/{repo}/actions/runs/{run_id}/jobs");
        let scope = Scope::Repo(repo.clone());
        let mut listing: Listing<WireJob> = self.client.list(&path, As::Owner(&scope), budget).await;
        // If the run is cancelled between two pages, the total stays the same but the earlier page is out of date.
        let cancelled = listing.items.iter().any(|job| job.conclusion.as_deref() == Some("cancelled"));
        let queued = listing.items.iter().any(|job| job.status == "queued");
        if listing.pages > 1 && cancelled && queued && !listing.gap.as_ref().is_some_and(Gap::is_postponement)
        {
            // The first listing has used its calls already, and would be wasted if the second were cut short.
            let budget = budget.map(|budget| budget.with_overdraft(listing.pages));
            listing = self.client.list(&path, As::Owner(&scope), budget.as_ref()).await;
        }
        listing.filter_map(|job| Some(job.observation(repo)))
    }

    /// Lists the scope's unfinished jobs, on a forge that lists jobs by scope. All live statuses are asked for in one
    /// list, so that a job that starts does not shift the pages.
    pub async fn live_jobs(&self, scope: &Scope, budget: Option<&ScanBudget>) -> Listing<JobObservation> {
        let path = format!("{}/actions/jobs?status=queued&status=in_progress&status=waiting", scope.path());
        self.client.list(&path, As::Owner(scope), budget).await.filter_map(|job: WireJob| match scope {
            Scope::Repo(repo) => Some(job.observation(repo)),
            _ => Some(job.observation(&job.repo_in_url()?)),
        })
    }

    /// Reads the newest runs without a filter, because filters go through a search index, which can be stale.
    pub async fn newest_runs(&self, repo: &Repo, budget: Option<&ScanBudget>) -> Result<NewestRuns> {
        let url = self
            .client
            .url(&format!("/repos/{repo}/actions/runs?exclude_pull_requests=true&per_page={NEWEST_RUNS}"));
        Ok(self
            .client
            .fetch(&url, As::Owner(&Scope::Repo(repo.clone())), budget, NewestRuns::of)
            .await?
            .content)
    }

    /// Lists the runs that have `status` and, if `created_by` is given, were created no later than that. To get past
    /// the forge's cap on results, the caller passes the creation time of the oldest run that it has seen.
    pub async fn runs(
        &self,
        repo: &Repo,
        status: &str,
        created_by: Option<Time>,
        budget: Option<&ScanBudget>,
    ) -> Listing<Run> {
        let mut path = format!("/repos/{repo}/actions/runs?status={status}&exclude_pull_requests=true");
        if let Some(time) = created_by {
            path.push_str("&created=");
            path.extend(form_urlencoded::byte_serialize(format!("<={time}").as_bytes()));
        }
        self.client.list(&path, As::Owner(&Scope::Repo(repo.clone())), budget).await
    }

    pub async fn run(&self, repo: &Repo, id: u64, budget: Option<&ScanBudget>) -> Result<Run> {
        let url = self.client.url(&format!("/repos/{repo}/actions/runs/{id}"));
        Ok(self.client.fetch(&url, As::Owner(&Scope::Repo(repo.clone())), budget, Reply::json).await?.content)
    }
}
