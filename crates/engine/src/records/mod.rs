//! Reads and writes one forge's records.

mod cache;

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use muster_core::config::Pool;
use muster_core::model::allowance::Allowance;
use muster_core::model::job::{Job, JobObservation, JobState, Source};
use muster_core::model::records::{Stored, key};
use muster_core::model::repo::{Repo, RepoInfo, Scope};
use muster_core::model::runner::{Runner, RunnerEvent};
use muster_core::time::Time;
use tokio::sync::Mutex;

use self::cache::RecordCache;
use crate::context::ForgeContext;
use crate::error::Result;
use crate::forge::Api;
use crate::ports::store::Table;

const CONCURRENT_WRITES: usize = 10;

/// Whether a write changed a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Changed,
    Unchanged,
}

impl std::ops::BitOrAssign for Change {
    fn bitor_assign(&mut self, other: Self) {
        if other == Self::Changed {
            *self = other;
        }
    }
}

/// One forge's records in the table, with this function instance's copy of them.
pub(crate) struct RecordStore {
    context: Arc<ForgeContext>,
    api: Arc<Api>,
    pub table: Table,
    cache: Mutex<RecordCache>,
    /// Whoever is reading the table into the cache holds this.
    refreshing: Mutex<()>,
}

impl RecordStore {
    pub fn new(context: Arc<ForgeContext>, api: Arc<Api>, table: Table) -> Self {
        Self { context, api, table, cache: Default::default(), refreshing: Default::default() }
    }

    pub async fn known_job(&self, id: u64) -> Option<Stored<Job>> {
        self.cache.lock().await.records.jobs.get(&id).cloned()
    }

    /// Writes what the API answered, unless the record has changed since it was `asked_at`.
    /// Returns the record if that changed it.
    pub async fn record_answer(
        &self,
        known: Option<Stored<Job>>,
        answer: JobObservation,
        repo: &RepoInfo,
        asked_at: Time,
    ) -> Result<Option<Job>> {
        let kind = self.context.forge.kind;
        let now = self.context.now();
        let answer = Job::new(answer, repo, Source::Scan, now);
        let corrected = |record: Option<&Stored<Job>>| match record {
            Some(record) => record.predates(asked_at, now).then(|| record.corrected(&answer, kind, now)),
            None => Some(answer.clone()),
        };
        Ok(self.table.update(known, corrected).await?.map(|written| written.value))
    }

    /// Reads one job and records it. Returns what the API said, which is nothing if it does not know the job.
    pub async fn reread_job(&self, job: &Job) -> Result<Option<JobObservation>> {
        let asked_at = self.context.now();
        let answer = self.api.job(&job.repo, job.id, None).await?;
        let recorded = answer.clone().unwrap_or_else(|| job.as_vanished());
        self.record_answer(self.known_job(job.id).await, recorded, &job.repo_info(), asked_at).await?;
        Ok(answer)
    }

    /// Whether a job that the table does not have as live shows one of our runners to be used.
    pub async fn explains_a_runner(&self, observation: &JobObservation) -> bool {
        let Some(name) = observation.runner.as_ref().filter(|name| self.context.runner_names.owns(name))
        else {
            return false;
        };
        observation.state == JobState::Running
            || self
                .cache
                .lock()
                .await
                .records
                .runners
                .get(name)
                .is_some_and(|runner| !runner.progress.cleaned)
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

    /// Tells the other function instances if the forge has asked this instance to wait.
    pub async fn share_rate_limit(&self) {
        let now = self.context.now();
        let known = self.api.client.allowance_with(&Allowance::default());
        if known.accounts.values().all(|account| account.blocked_until <= now) {
            return;
        }
        if let Err(error) =
            self.table.edit(key::ALLOWANCE, |shared: &mut Allowance| shared.merge_accounts(&known)).await
        {
            tracing::warn!(%error, "could not share the forge's rate limit");
        }
    }

    /// Corrects the live jobs of `repo`, which is the forge's answer about this name and id.
    pub async fn update_jobs_of(
        &self,
        name: &Repo,
        id: Option<u64>,
        repo: &RepoInfo,
        asked_at: Time,
    ) -> Result<()> {
        let is_outdated = |job: &&Stored<Job>| {
            let is_own = job.repo_id.map_or(job.repo == *name && id.is_none(), |own| Some(own) == repo.id);
            job.is_live() && is_own && (job.repo != repo.name || job.public != repo.public)
        };
        let outdated: Vec<_> =
            self.cache.lock().await.records.jobs.values().filter(is_outdated).cloned().collect();
        let updates = outdated.into_iter().map(|job| self.move_job(job, repo, asked_at));
        stream::iter(Vec::from_iter(updates)).buffer_unordered(CONCURRENT_WRITES).try_collect().await
    }

    /// Gives a job its repository's current name and visibility. If the config does not list the new name, a job that
    /// has not started is closed instead, because no scan looks at that repository.
    async fn move_job(&self, job: Stored<Job>, repo: &RepoInfo, asked_at: Time) -> Result<()> {
        let now = self.context.now();
        let moved = |job: Option<&Stored<Job>>| {
            let job = job.filter(|job| job.predates(asked_at, now))?;
            Some(if job.state <= JobState::Queued && !self.context.forge.lists(&repo.name) {
                job.advanced(&Job::new(job.as_vanished(), repo, Source::Scan, now))
            } else {
                Job { repo: repo.name.clone(), repo_id: repo.id, public: repo.public, ..job.value.clone() }
            })
        };
        self.table.update(Some(job), moved).await.map(drop)
    }

    /// Applies the event to a runner's record, if it has one.
    pub async fn apply(&self, name: &str, event: RunnerEvent) -> Result<Change> {
        let known = self.table.get(&key::runner(name)).await?;
        self.edit_runner(known, |runner| runner.apply(event.clone())).await
    }

    /// Edits a runner's record, starting from what it is `known` to be. `edit` is called again after a conflict.
    pub async fn edit_runner(
        &self,
        known: Option<Stored<Runner>>,
        mut edit: impl FnMut(&mut Runner),
    ) -> Result<Change> {
        let edited = |record: Option<&Stored<Runner>>| {
            let mut runner = record?.value.clone();
            edit(&mut runner);
            Some(runner)
        };
        Ok(self.table.update(known, edited).await?.map_or(Change::Unchanged, |_| Change::Changed))
    }

    /// Whether the last check showed that a public repository may reach the pool's runners in this scope.
    pub async fn has_failed_check(&self, pool: &Pool, scope: &Scope) -> bool {
        self.cache.lock().await.records.scope_checks.failed(pool, scope).is_some()
    }
}
