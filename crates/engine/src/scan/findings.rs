//! Recording what a scan's listings show, and summing the scan up.

use std::collections::{BTreeMap, BTreeSet};

use futures::StreamExt;
use muster_core::config::Forge;
use muster_core::job::{Job, JobState, Sighting};
use muster_core::notes::ScanReport;
use muster_core::repo::{Repo, RepoInfo, Scope};
use muster_core::route::route;
use muster_core::text::bounded;
use muster_core::time::{Time, hours};

use super::{Memory, Scan};
use crate::error::Result;
use crate::forge::{Gap, Listing};
use crate::lock;
use crate::record::log_listing;

const MOST_PROBLEMS_KEPT: usize = 5;
const WRITES_AT_ONCE: usize = 16;
const READS_AT_ONCE: usize = 4;

#[derive(Default)]
pub(super) struct Findings {
    public: BTreeMap<Repo, Result<bool>>,
    unannounced: BTreeMap<Repo, u32>,
    incomplete: u32,
    pub failed_cleanups: u32,
    problems: Vec<String>,
}

impl Findings {
    pub fn note_problem(&mut self, subject: &str, problem: &dyn std::fmt::Display) {
        if self.problems.len() < MOST_PROBLEMS_KEPT {
            self.problems.push(bounded(&format!("{subject}: {problem}"), 400));
        }
    }

    pub fn report(
        &mut self,
        before: &ScanReport,
        memory: &mut Memory,
        forge: &Forge,
        calls: u32,
        started_at: Time,
    ) -> ScanReport {
        for repo in self.unannounced.keys() {
            // Where one webhook went missing, more may.
            memory.repos.entry(repo.clone()).or_default().active_until = started_at + hours(1);
        }
        let readable = || memory.repos.values().filter(|repo| !repo.failing);
        let swept_at = if memory.repos.is_empty() {
            Some(started_at)
        } else {
            readable().map(|repo| repo.swept_at).min().flatten()
        };
        let first_scan_at = before.first_scan_at.unwrap_or(started_at);
        let longest_unvisited = readable()
            .map(|repo| {
                started_at.since(repo.tried_at.max(swept_at.or(before.swept_at).unwrap_or(first_scan_at)))
            })
            .max();
        let passes = (memory.repos.len() as f64 / memory.pace.max(0.1)).ceil().max(1.0);
        let bound = forge.scan_interval().mul_f64(passes).max(longest_unvisited.unwrap_or_default())
            + forge.scan_interval();
        ScanReport {
            generation: memory.generation,
            claim: None,
            first_scan_at: Some(first_scan_at),
            last_scan_at: Some(started_at),
            swept_at: swept_at.filter(|_| !memory.discovery_fails).max(before.swept_at),
            bound_seconds: bound.as_secs(),
            repos: memory.repos.len(),
            active_repos: memory.repos.values().filter(|repo| repo.active_until > started_at).count(),
            calls,
            incomplete_listings: self.incomplete,
            unannounced_jobs: self.unannounced.values().sum(),
            last_unannounced_at: (!self.unannounced.is_empty())
                .then_some(started_at)
                .or(before.last_unannounced_at),
            failed_cleanups: self.failed_cleanups,
            problems: std::mem::take(&mut self.problems),
        }
    }
}

impl Scan<'_> {
    pub(super) fn note_gap(&self, subject: &str, gap: &Gap) {
        if !gap.is_postponement() {
            tracing::warn!(subject, %gap, "scan incomplete");
            let mut findings = lock(&self.findings);
            findings.incomplete += 1;
            findings.note_problem(subject, gap);
        }
    }

    /// Records a listing of `scope`'s jobs, or of one run's, even if it is incomplete.
    pub(super) async fn take_in(
        &self,
        scope: &Scope,
        run_id: Option<u64>,
        listing: Listing<Sighting>,
    ) -> Result<(), Gap> {
        let asked_at = listing.asked_at;
        let dispatcher = self.dispatcher;
        log_listing(
            "jobs",
            scope,
            run_id,
            &listing,
            Some(listing.items.iter().filter(|job| dispatcher.wants_runner(job)).count()),
        );
        let unseen = self.unseen_jobs(scope, run_id, &listing);

        let (mut writes, mut failure) = (Vec::new(), None);
        for sighting in listing.items {
            match self.weigh(&sighting).await {
                Ok(Some(public)) => writes.push(self.record(sighting, public, asked_at)),
                Ok(None) => {}
                Err(error) => failure = Some(error),
            }
        }
        let written: Vec<_> = futures::stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).collect().await;
        // A job that a listing no longer shows is read singly, never taken for finished.
        let reads: Vec<_> = unseen.into_iter().map(|job| self.reread(job)).collect();
        let read: Vec<_> = futures::stream::iter(reads).buffer_unordered(READS_AT_ONCE).collect().await;
        let failure = failure.or(written.into_iter().chain(read).find_map(Result::err));
        listing.gap.or(failure.map(Gap::from)).map_or(Ok(()), Err)
    }

    /// If the job is any of our business, whether its repository is public.
    async fn weigh(&self, sighting: &Sighting) -> Result<Option<bool>> {
        let dispatcher = self.dispatcher;
        if let Some(known) = dispatcher.known_job(sighting.id).await {
            return Ok(Some(known.public));
        }
        if !dispatcher.wants_runner(sighting) {
            return Ok(dispatcher.explains_a_runner(sighting).await.then_some(false));
        }
        let public = self.is_public(&sighting.repo).await?;
        let routed = route(&dispatcher.config, dispatcher.forge(), &sighting.repo, public, &sighting.labels);
        Ok(routed.inspect_err(|refusal| tracing::info!(job = sighting.id, repository = %sighting.repo, %refusal, "no runner")).ok().map(|_| public))
    }

    /// Asked afresh in each scan that finds a job, since a repository can be made public at any time.
    async fn is_public(&self, repo: &Repo) -> Result<bool> {
        if let Some(public) = lock(&self.findings).public.get(repo) {
            return public.clone();
        }
        // Outside the budget: a job has been found, and this is the first step of its launch.
        let public = self.dispatcher.api.repository(repo, None).await.map(|found| found.is_public());
        lock(&self.findings).public.insert(repo.clone(), public.clone());
        public
    }

    async fn record(&self, sighting: Sighting, public: bool, asked_at: Time) -> Result<()> {
        let known = self.dispatcher.known_job(sighting.id).await;
        let expected = known.as_ref().is_some_and(|job| job.state == JobState::Queued || job.doubt.is_some());
        let repo = RepoInfo { id: None, name: sighting.repo.clone(), public };
        if let Some(job) = self.dispatcher.record_answer(known, sighting, &repo, asked_at).await? {
            self.nudge.send();
            if job.state == JobState::Queued && !expected {
                tracing::info!(job = job.id, repository = %job.repo, run_id = job.run_id, "found a job that no webhook announced");
                *lock(&self.findings).unannounced.entry(job.repo).or_default() += 1;
            }
        }
        Ok(())
    }

    /// The tracked jobs that the listing should have shown, and did not.
    fn unseen_jobs(&self, scope: &Scope, run_id: Option<u64>, listing: &Listing<Sighting>) -> Vec<&Job> {
        let expected = match (scope, &listing.gap) {
            (Scope::Repo(repo), None | Some(Gap::Shifted)) => self.tracked.range(repo..=repo),
            (Scope::Repo(repo), Some(gap)) if gap.has_status(&[404]) => self.tracked.range(repo..=repo),
            (_, None | Some(Gap::Shifted)) => self.tracked.range::<Repo, _>(..),
            _ => return Vec::new(),
        };
        let shown: BTreeSet<_> = listing.items.iter().map(|job| job.id).collect();
        let expected = expected.filter(|(repo, _)| scope.contains(repo)).flat_map(|(_, jobs)| jobs);
        expected.filter(|job| run_id.is_none_or(|id| id == job.run_id) && !shown.contains(&job.id)).collect()
    }

    async fn reread(&self, job: &Job) -> Result<()> {
        self.dispatcher.reread_job(job, Some(&self.budget)).await.map(|_| self.nudge.send())
    }
}
