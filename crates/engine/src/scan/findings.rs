//! Records what a scan's listings show.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::{StreamExt, stream};
use muster_core::model::job::{Job, JobObservation, JobState, LEFT_BEHIND};
use muster_core::model::repo::{Repo, RepoInfo, Scope};
use muster_core::route::route;
use muster_core::time::{Time, hours};

use super::attempt::{Attempt, CALLS_PER_STEP};
use super::inventory::key_of;
use crate::error::Result;
use crate::forge::{Gap, Listing, ScanBudget, log_listing};

/// A repository is visited in every pass for this long after a job that no webhook announced.
const ACTIVE_AFTER_LOST_WEBHOOK: Duration = hours(1);
const REPOS_AT_ONCE: usize = 4;
const WRITES_AT_ONCE: usize = 16;
const READS_AT_ONCE: usize = 4;

/// What a scan counts as it goes.
#[derive(Default)]
pub(super) struct Findings {
    /// The number of queued jobs that the scan saw before any webhook announced them.
    pub found_jobs: u32,
    /// The number of turns that repositories have had in the rotation.
    pub rotated: usize,
    pub calls: u32,
}

/// The result of recording a complete listing.
pub(super) struct Intake {
    /// The listed jobs that the table has.
    pub recorded: BTreeSet<u64>,
    /// Why a job could not be read or recorded.
    pub failure: Option<Gap>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RunState {
    MayBeLive,
    Over,
}

impl RunState {
    pub fn leaves_behind(self, job: &JobObservation) -> bool {
        self == Self::Over && job.state <= JobState::Queued
    }
}

impl Attempt<'_> {
    /// Records a listing of `scope`'s jobs, or of one run's, even if it is incomplete. `expected` are the table's
    /// jobs that it should show. The error is the listing's gap.
    pub(super) async fn take_in(
        &self,
        scope: &Scope,
        run_id: Option<u64>,
        listing: Listing<JobObservation>,
        mut expected: Vec<&Job>,
        run: RunState,
    ) -> Result<Intake, Gap> {
        let wanting = listing.items.iter().filter(|job| self.scanner.context.wants_runner(job)).count();
        log_listing("jobs", scope, run_id, &listing, Some(wanting));
        let shown: BTreeSet<_> = listing.items.iter().map(|job| job.id).collect();
        let shows_absence = match (&listing.gap, scope) {
            (None | Some(Gap::Shifted), _) => true,
            (Some(gap), Scope::Repo(repo)) => self.is_out_of_sight(repo, gap),
            (Some(_), _) => false,
        };
        expected.retain(|job| shows_absence && !shown.contains(&job.id));

        let mut by_repo: BTreeMap<Repo, Vec<_>> = BTreeMap::new();
        for job in listing.items {
            by_repo.entry(job.repo.clone()).or_default().push(job);
        }
        // The futures are collected first, as a stream that holds the closure is not provably `Send`.
        let writes =
            Vec::from_iter(by_repo.into_values().map(|jobs| self.record_all(jobs, run, listing.asked_at)));
        let written: Vec<_> = stream::iter(writes).buffer_unordered(REPOS_AT_ONCE).collect().await;
        // A job that a listing no longer shows is read singly, never taken for finished.
        let budget = self.budget.with_overdraft(CALLS_PER_STEP);
        let reads = Vec::from_iter(expected.into_iter().map(|job| self.reread(job, run, &budget)));
        let read: Vec<_> = stream::iter(reads).buffer_unordered(READS_AT_ONCE).collect().await;

        listing.gap.map_or(Ok(()), Err)?;
        let errors = written.iter().filter_map(|written| written.as_ref().err().cloned());
        let failure = errors.chain(read.into_iter().filter_map(Result::err)).map(Gap::from).next();
        Ok(Intake { recorded: written.into_iter().flatten().flatten().collect(), failure })
    }

    /// Records the jobs that matter to Muster, and returns their ids. The jobs were listed under one name, which may
    /// have led to another repository. So before a job is first recorded, the forge is asked which repository that
    /// is.
    async fn record_all(&self, jobs: Vec<JobObservation>, run: RunState, asked_at: Time) -> Result<Vec<u64>> {
        let scanner = self.scanner;
        let mut current: Option<Result<RepoInfo>> = None;
        let mut writes = Vec::new();
        let mut recorded = Vec::new();
        for job in jobs {
            let known = scanner.records.known_job(job.id).await.filter(|known| known.run_id == job.run_id);
            let is_queued = job.state == JobState::Queued && !run.leaves_behind(&job);
            let is_ours = match &known {
                Some(known) => known.is_live() || !is_queued,
                None => scanner.records.explains_a_runner(&job).await,
            };
            let is_wanted = is_queued && scanner.context.wants_runner(&job);
            if !is_ours && !is_wanted {
                continue;
            }
            let repo = match known.filter(|known| is_ours && known.repo == job.repo) {
                Some(known) => known.repo_info(),
                None => {
                    if current.is_none() {
                        current = Some(self.identify(&job.repo, None).await);
                    }
                    let Some(Ok(repo)) = &current else { continue };
                    repo.clone()
                }
            };
            match route(&scanner.context.config, &scanner.context.forge, &repo.name, repo.public, &job.labels)
            {
                Err(refusal) if !is_ours => {
                    tracing::info!(job = job.id, repository = %repo.name, %refusal, "no runner");
                }
                _ => {
                    recorded.push(job.id);
                    writes.push(self.record(job, repo, run, asked_at));
                }
            }
        }
        let written: Vec<_> = stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).collect().await;
        written.into_iter().collect::<Result<()>>()?;
        current.transpose().map(|_| recorded)
    }

    async fn record(
        &self,
        mut job: JobObservation,
        repo: RepoInfo,
        run: RunState,
        asked_at: Time,
    ) -> Result<()> {
        let known = self.scanner.records.known_job(job.id).await;
        if run.leaves_behind(&job) {
            let ended_as = known.as_ref().and_then(|known| known.conclusion.clone());
            job.state = JobState::Done;
            job.conclusion = ended_as.or_else(|| Some(LEFT_BEHIND.into()));
        }
        let was_expected =
            known.as_ref().is_some_and(|job| job.state == JobState::Queued || job.needs_refresh.is_some());
        let Some(job) = self.scanner.records.record_answer(known, job, &repo, asked_at).await? else {
            return Ok(());
        };
        self.scan.waker.wake();
        if job.state == JobState::Queued && !was_expected {
            tracing::info!(
                job = job.id,
                repository = %job.repo,
                run_id = job.run_id,
                "found a job that no webhook announced"
            );
            self.scan.findings().found_jobs += 1;
            // Without webhooks every job is unannounced, and that is no news.
            if self.scan.forge().webhooks {
                self.scan.memory().unheard.add(job.id, self.now());
            }
            // Where one webhook went missing, more may.
            self.with_repo(key_of(repo.id, &repo.name), |repo| {
                repo.keep_active(self.now() + ACTIVE_AFTER_LOST_WEBHOOK)
            });
        }
        Ok(())
    }

    async fn reread(&self, job: &Job, run: RunState, budget: &ScanBudget) -> Result<()> {
        let asked_at = self.now();
        let job =
            self.scanner.records.known_job(job.id).await.map_or_else(|| job.clone(), |newer| newer.value);
        if job.state == JobState::Done {
            return Ok(());
        }
        let answer = match self.scanner.api.job(&job.repo, job.id, Some(budget)).await {
            Err(error) if self.is_out_of_sight(&job.repo, &error.clone().into()) => None,
            answer => answer?,
        };
        if answer.is_none() && self.has_moved(&job).await? {
            return Ok(());
        }
        self.record(answer.unwrap_or_else(|| job.as_vanished()), job.repo_info(), run, asked_at).await
    }

    /// Whether the job's repository has another name now. If so, the job is not gone, and its record gets the new
    /// name.
    async fn has_moved(&self, job: &Job) -> Result<bool> {
        if job.repo_id.is_none() {
            return Ok(false);
        }
        match self.identify(&job.repo, job.repo_id).await {
            Err(error) if self.is_out_of_sight(&job.repo, &error.clone().into()) => Ok(false),
            repo => Ok(repo?.name != job.repo),
        }
    }
}
