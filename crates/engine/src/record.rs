//! Writing down what the forge and ECS say.

use muster_core::allowance::Allowance;
use muster_core::facts::{Stored, key};
use muster_core::job::{Job, JobState, Sighting, Source};
use muster_core::repo::RepoInfo;
use muster_core::runner::Runner;
use muster_core::time::Time;

use crate::bucket::credential_key;
use crate::compute::Task;
use crate::dispatcher::Dispatcher;
use crate::error::Result;
use crate::forge::Listing;

impl Dispatcher {
    pub async fn known_job(&self, id: u64) -> Option<Stored<Job>> {
        self.view.lock().await.facts.jobs.get(&id).cloned()
    }

    /// Writes what the API answered, unless the record has changed since it was `asked_at`.
    /// Returns the record if that changed it.
    pub async fn record_answer(
        &self,
        known: Option<Stored<Job>>,
        answer: Sighting,
        repo: &RepoInfo,
        asked_at: Time,
    ) -> Result<Option<Job>> {
        let (kind, now) = (self.forge().kind, self.now());
        let answer = Job::new(answer, repo, Source::Scan, now);
        let corrected = |record: Option<&Stored<Job>>| match record {
            Some(record) => record.predates(asked_at, now).then(|| record.corrected(&answer, kind, now)),
            None => Some(answer.clone()),
        };
        Ok(self.table.update(known, corrected).await?.map(|written| written.value))
    }

    /// Reads one job and records it. Returns what the API said, which is nothing if it does not know the job.
    pub async fn reread_job(&self, job: &Job) -> Result<Option<Sighting>> {
        let asked_at = self.now();
        let answer = self.api.job(&job.repo, job.id, None).await?;
        let recorded = answer.clone().unwrap_or_else(|| job.as_vanished());
        self.record_answer(self.known_job(job.id).await, recorded, &job.repo_info(), asked_at).await?;
        Ok(answer)
    }

    /// Whether a job that the table does not have as live shows one of our runners to be used.
    pub async fn explains_a_runner(&self, sighting: &Sighting) -> bool {
        let Some(name) = sighting.runner.as_ref().filter(|name| self.namer.owns(name)) else { return false };
        sighting.state == JobState::Running
            || self.view.lock().await.facts.runners.get(name).is_some_and(|runner| !runner.progress.cleaned)
    }

    /// Edits a job's record, if it has one.
    pub async fn edit_job(&self, id: u64, mut edit: impl FnMut(&mut Job)) -> Result<()> {
        let edited = |record: Option<&Stored<Job>>| {
            let mut job = record?.value.clone();
            edit(&mut job);
            Some(job)
        };
        self.table.update(self.table.get(&key::job(id)).await?, edited).await.map(drop)
    }

    /// Edits a runner's record, if it has one. Returns whether that changed it.
    pub async fn edit_runner(&self, name: &str, edit: impl FnMut(&mut Runner)) -> Result<bool> {
        self.edit_known_runner(self.table.get(&key::runner(name)).await?, edit).await
    }

    pub async fn edit_known_runner(
        &self,
        known: Option<Stored<Runner>>,
        mut edit: impl FnMut(&mut Runner),
    ) -> Result<bool> {
        let edited = |record: Option<&Stored<Runner>>| {
            let mut runner = record?.value.clone();
            edit(&mut runner);
            Some(runner)
        };
        Ok(self.table.update(known, edited).await?.is_some())
    }

    /// Returns whether it was news. A task that has started or stopped has no more use for its credential.
    pub async fn record_task(&self, known: Stored<Runner>, task: &Task) -> Result<bool> {
        let (sighting, now) = (task.sighting(self.now()), self.now());
        let mut deleted = false;
        if (sighting.started_at.is_some() || sighting.end.is_some()) && !known.progress.credential_deleted {
            let deletion = self.bucket.delete(&credential_key(self.name(), &known.name)).await;
            deleted =
                deletion.inspect_err(|error| tracing::warn!(%error, "could not delete a credential")).is_ok();
        }
        // An event and a sweep can both bring the news, and only the one whose write wins tells it.
        let (name, pool, mut held_place) = (known.name.clone(), known.pool.clone(), false);
        let changed = self
            .edit_known_runner(Some(known), |runner| {
                held_place = runner.holds_place();
                runner.observe(&sighting, now);
                runner.progress.credential_deleted |= deleted;
            })
            .await?;
        if let Some(end) = sighting.end.filter(|_| held_place) {
            tracing::info!(runner = name, pool, task = sighting.arn, cause = ?end.cause, detail = end.detail, "task stopped");
        }
        Ok(changed)
    }

    /// Tells the other instances if the forge has asked this one to wait.
    pub async fn share_any_pause(&self) {
        let (now, known) = (self.now(), self.api.allowance_with(&Allowance::default()));
        if known.accounts.values().all(|account| account.blocked_until <= now) {
            return;
        }
        if let Err(error) =
            self.table.edit(key::ALLOWANCE, |shared: &mut Allowance| shared.merge_accounts(&known)).await
        {
            tracing::warn!(%error, "could not share the forge's rate limit");
        }
    }
}

/// The line that says whether a listing can be trusted. `queued_matching` counts jobs that want one of our runners.
pub(crate) fn log_listing<T>(
    what: &str,
    repository: &dyn std::fmt::Display,
    run_id: Option<u64>,
    listing: &Listing<T>,
    queued_matching: Option<usize>,
) {
    macro_rules! log {
        ($level:ident, $($more:tt)*) => {
            tracing::$level!(
                what, %repository, run_id, total_count = listing.total, returned_count = listing.items.len(), page_count = listing.pages,
                queued_matching, request_ids = listing.request_ids.join(" "), complete = listing.gap.is_none(), $($more)*
            )
        };
    }
    match &listing.gap {
        Some(gap) if gap.is_postponement() => log!(info, %gap, "listing postponed"),
        Some(gap) => log!(warn, %gap, "listing incomplete"),
        // Most lists of a large organisation are empty, and logs are paid for by the byte.
        None if listing.items.is_empty() && run_id.is_none() => log!(debug, "listing"),
        None => log!(info, "listing"),
    }
}
