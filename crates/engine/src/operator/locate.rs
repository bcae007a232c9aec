//! From a browser's address to the forge's ids.

use muster_core::config::ForgeKind;
use muster_core::job::{JobState, Sighting};
use muster_core::link::Link;
use muster_core::repo::Scope;
use serde::{Deserialize, Serialize};

use super::Unanswered;
use crate::dispatcher::Dispatcher;
use crate::forge::wire::{WireJob, nullable};
use crate::forge::{As, Listed, Listing};

/// How far back a Gitea run is looked for.
const MAX_RUN_PAGES: u32 = 100;

#[derive(Serialize, Deserialize)]
struct LinkedJob {
    #[serde(flatten)]
    job: WireJob,
    html_url: Option<String>,
}

impl Listed for LinkedJob {
    type Id = u64;

    fn id(&self) -> u64 {
        self.job.id
    }
}

#[derive(Deserialize)]
struct LinkedRun {
    id: u64,
    html_url: String,
}

#[derive(Deserialize)]
struct Runs {
    #[serde(deserialize_with = "nullable")]
    workflow_runs: Vec<LinkedRun>,
}

fn last_number(url: &str) -> Option<u64> {
    url.rsplit('/').next()?.parse().ok()
}

fn not_found(what: &str, link: &Link) -> Unanswered {
    Unanswered(format!(
        "the forge shows Muster no such {what} in {}; check the address, and that the token or App can read the repository",
        link.repo
    ))
}

impl Dispatcher {
    /// The run's jobs, each with the number in its own address.
    pub(super) async fn locate_jobs(
        &self,
        link: &Link,
    ) -> Result<Listing<(Option<u64>, Sighting)>, Unanswered> {
        let run_id = match (self.forge().kind, link.run) {
            (ForgeKind::Github, Some(id)) => id,
            (ForgeKind::Gitea, Some(number)) => self.gitea_run(link, number).await?,
            (_, None) => self.job_by_id(link).await?.run_id,
        };
        let attempt = link.attempt.map(|attempt| format!("/attempts/{attempt}")).unwrap_or_default();
        let path = format!("/repos/{}/actions/runs/{run_id}{attempt}/jobs", link.repo);
        let listing: Listing<LinkedJob> =
            self.api.list(&path, As::Owner(&Scope::Repo(link.repo.clone())), None).await;
        match listing.gap {
            Some(gap) if listing.items.is_empty() => {
                Err(if gap.has_status(&[404]) { not_found("run", link) } else { gap.into() })
            }
            _ => Ok(listing.filter_map(|linked| {
                Some((linked.html_url.as_deref().and_then(last_number), linked.job.sighting(&link.repo)))
            })),
        }
    }

    /// Of a whole run, the job that its owner is most likely asking about.
    pub(super) async fn locate_job(&self, link: &Link) -> Result<Sighting, Unanswered> {
        if self.forge().kind == ForgeKind::Github && link.job.is_some() {
            return self.job_by_id(link).await;
        }
        if let Some(job) = self.gitea_job_by_id(link).await? {
            return Ok(job);
        }
        let listing = self.locate_jobs(link).await?;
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

    async fn job_by_id(&self, link: &Link) -> Result<Sighting, Unanswered> {
        let id = link.job.ok_or_else(|| not_found("job", link))?;
        self.api.job(&link.repo, id, None).await?.ok_or_else(|| not_found("job", link))
    }

    /// Newer versions of Gitea put a job's id in its address, and 1.27 lists only a run's newest attempt. Older
    /// ones put its position there, so the job with that id counts only if it has the same address.
    async fn gitea_job_by_id(&self, link: &Link) -> Result<Option<Sighting>, Unanswered> {
        let (Some(run), Some(id)) = (link.run, link.job) else { return Ok(None) };
        let path = format!("/repos/{}/actions/jobs/{id}", link.repo);
        let linked: LinkedJob = match self.api.get(&path, As::Owner(&Scope::Repo(link.repo.clone()))).await {
            Err(error) if error.has_status(&[400, 404]) => return Ok(None),
            linked => linked?,
        };
        let is_linked =
            |url: String| url.contains(&format!("/actions/runs/{run}/")) && last_number(&url) == Some(id);
        Ok(linked.html_url.is_some_and(is_linked).then(|| linked.job.sighting(&link.repo)))
    }

    /// Which number an address holds depends on Gitea's version, so the runs' own addresses decide.
    async fn gitea_run(&self, link: &Link, number: u64) -> Result<u64, Unanswered> {
        let scope = Scope::Repo(link.repo.clone());
        for page in 1..=MAX_RUN_PAGES {
            let runs: Runs = match self
                .api
                .get(&format!("/repos/{}/actions/runs?limit=50&page={page}", link.repo), As::Owner(&scope))
                .await
            {
                Err(error) if error.has_status(&[404]) => return Err(not_found("run", link)),
                runs => runs?,
            };
            if let Some(run) =
                runs.workflow_runs.iter().find(|run| last_number(&run.html_url) == Some(number))
            {
                return Ok(run.id);
            }
            // Newest first.
            if runs.workflow_runs.iter().all(|run| last_number(&run.html_url) < Some(number)) {
                return Err(not_found("run", link));
            }
        }
        Err(Unanswered(format!(
            "the run is not among the newest {MAX_RUN_PAGES} pages of runs in {}, and Muster looks no further",
            link.repo
        )))
    }
}
