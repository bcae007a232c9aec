//! Finds out why runners have taken none of the jobs that the table has as queued.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_core::model::job::{Job, JobObservation, JobState};
use muster_core::model::runner::{Presence, Runner, RunnerEvent};
use muster_core::planner::{Audit, MAX_RUNS_PER_AUDIT, RunJobs};
use muster_core::time::Time;

use crate::context::ForgeContext;
use crate::control::AccessChecker;
use crate::error::{Rejection, Result};
use crate::forge::{Api, Gap, Registered, log_listing};
use crate::records::RecordStore;

/// If a run's jobs cannot be listed, this many of them are read one by one, oldest first.
const MAX_JOBS_READ_WITHOUT_A_LIST: usize = 10;

pub(crate) struct Auditor {
    context: Arc<ForgeContext>,
    api: Arc<Api>,
    records: Arc<RecordStore>,
    access: Arc<AccessChecker>,
}

impl Auditor {
    pub fn new(
        context: Arc<ForgeContext>,
        api: Arc<Api>,
        records: Arc<RecordStore>,
        access: Arc<AccessChecker>,
    ) -> Self {
        Self { context, api, records, access }
    }

    pub async fn audit(&self, Audit { runners, runs }: &Audit) -> Result<()> {
        let asked_at = self.context.now();
        // The runners are listed before the jobs, so that the jobs will show what any busy runner has taken.
        let registered = self.registrations_of(runners).await;
        let mut last_run_has_no_queued_jobs = false;
        for run in runs {
            last_run_has_no_queued_jobs = !self.audit_run(run, asked_at).await?;
        }
        // Jobs are handed out oldest first, so the runners may have got further than the runs that were read.
        if runs.len() == MAX_RUNS_PER_AUDIT && last_run_has_no_queued_jobs {
            return Ok(());
        }
        let registered = registered?;
        for runner in runners {
            let found = registered.iter().find(|found| found.name == runner.name);
            let presence = match found {
                Some(found) if found.is_offline() => Presence::Offline,
                Some(_) => Presence::Online,
                None => Presence::Absent,
            };
            let busy = found.is_some_and(|found| found.busy);
            self.records.apply(&runner.name, RunnerEvent::Audited { at: asked_at, presence, busy }).await?;
        }
        Ok(())
    }

    /// Returns a list of registrations that includes each of `runners` that is still running and registered.
    async fn registrations_of(&self, runners: &[Runner]) -> Result<Vec<Registered>> {
        let running: Vec<_> = runners.iter().filter(|runner| runner.holds_place()).collect();
        let Some(newest) = running.last() else { return Ok(Vec::new()) };
        let listing = self.api.runners(&self.access.current_scope(newest).await?, None).await;
        let has_all =
            running.iter().all(|runner| listing.items.iter().any(|found| found.name == runner.name));
        listing.gap.filter(|_| !has_all).map_or(Ok(listing.items), |gap| Err(gap.into_error("runners")))
    }

    /// Records what has become of the run's jobs. Returns whether any is still queued.
    async fn audit_run(&self, run: &RunJobs, asked_at: Time) -> Result<bool> {
        let seen = self.reread_run(run, asked_at).await?;
        let has_queued_jobs = !still_queued(run, &seen).is_empty();
        let may_be_over = self.context.forge.capabilities().leaves_jobs_behind
            && has_queued_jobs
            && seen.iter().all(|job| job.state != JobState::Running);
        if !may_be_over || self.api.run(&run.repo, run.run_id, None).await?.status != "completed" {
            return Ok(has_queued_jobs);
        }
        // The jobs may have run since they were read. Only one that is queued after the run's end was left behind.
        let seen = self.reread_run(run, self.context.now()).await?;
        let asked_at = self.context.now();
        for job in still_queued(run, &seen) {
            let known = self.records.known_job(job.id).await;
            self.records.record_answer(known, job.as_left_behind(), &job.repo_info(), asked_at).await?;
        }
        Ok(false)
    }

    /// Reads and records the run's jobs, and returns what the API said.
    async fn reread_run(&self, run: &RunJobs, asked_at: Time) -> Result<Vec<JobObservation>> {
        let (mut seen, failure) = match run.queued.len() {
            0 | 1 => (Vec::new(), None),
            _ => self.relist_run(run, asked_at).await?,
        };
        let listed: BTreeSet<_> = seen.iter().map(|job| job.id).collect();
        let unlisted: Vec<_> = run.queued.iter().filter(|job| !listed.contains(&job.id)).collect();
        // A list can fail for hours. Unless its jobs are then read one by one, a job that ended without a webhook
        // keeps getting runners.
        let most_reads = if failure.is_some() { MAX_JOBS_READ_WITHOUT_A_LIST } else { usize::MAX };
        for job in unlisted.iter().take(most_reads) {
            seen.extend(self.records.reread_job(job).await?);
        }
        match failure {
            Some(gap) if unlisted.len() > most_reads => Err(gap.into_error("jobs")),
            _ => Ok(seen),
        }
    }

    /// Lists and records the run's jobs. Returns them, and the failure that cut the list short, if one did.
    async fn relist_run(&self, run: &RunJobs, asked_at: Time) -> Result<(Vec<JobObservation>, Option<Gap>)> {
        let repo = run.queued[0].repo_info();
        let listing = self.api.jobs_of_run(&run.repo, run.run_id, None).await;
        let wanting = listing.items.iter().filter(|job| self.context.wants_runner(job)).count();
        log_listing("jobs", &run.repo, Some(run.run_id), &listing, Some(wanting));
        for observation in &listing.items {
            let known = self.records.known_job(observation.id).await;
            if known.is_some() || self.records.explains_a_runner(observation).await {
                self.records.record_answer(known, observation.clone(), &repo, asked_at).await?;
            }
        }
        match listing.gap {
            Some(gap) if gap.is_postponement() => Err(gap.into_error("jobs")),
            gap => Ok((listing.items, gap.filter(|gap| !gap.is(Rejection::NotFound)))),
        }
    }
}

fn still_queued<'a>(run: &'a RunJobs, seen: &[JobObservation]) -> Vec<&'a Job> {
    let is_queued = |job: &&Job| seen.iter().any(|seen| seen.id == job.id && seen.state == JobState::Queued);
    run.queued.iter().filter(is_queued).collect()
}
