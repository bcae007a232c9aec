//! Finding out why runners have taken none of the jobs that the table has as queued.

use std::collections::BTreeSet;

use muster_core::job::{Job, JobState, Sighting};
use muster_core::plan::{Audit, MAX_RUNS_PER_AUDIT, RunJobs};
use muster_core::runner::{Presence, Runner};
use muster_core::time::Time;

use crate::dispatcher::Dispatcher;
use crate::error::Result;
use crate::forge::Registered;
use crate::record::log_listing;

/// If a run's jobs cannot be listed, this many of them are read one by one, oldest first.
const MAX_JOBS_READ_WITHOUT_A_LIST: usize = 10;

impl Dispatcher {
    pub async fn audit(&self, Audit { runners, runs }: &Audit) -> Result<()> {
        let asked_at = self.now();
        // The runners come first, so that the jobs will show what any busy one has taken.
        let registered = self.registrations_of(runners).await;
        let mut last_is_used_up = false;
        for run in runs {
            last_is_used_up = !self.audit_run(run, asked_at).await?;
        }
        // Jobs are handed out oldest first, so the runners may have got further than the runs that were read.
        if runs.len() == MAX_RUNS_PER_AUDIT && last_is_used_up {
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
            self.edit_runner(&runner.name, |runner| {
                runner.progress.audited_at = Some(asked_at);
                if runner.holds_place() {
                    runner.progress.presence = Some(presence);
                    runner.progress.found_busy |= found.is_some_and(|found| found.busy);
                }
            })
            .await?;
        }
        Ok(())
    }

    /// A list that has every one of these runners that is still running and registered.
    async fn registrations_of(&self, runners: &[Runner]) -> Result<Vec<Registered>> {
        let running: Vec<_> = runners.iter().filter(|runner| runner.holds_place()).collect();
        let Some(newest) = running.last() else { return Ok(Vec::new()) };
        let listing = self.api.runners(&self.current_scope(newest).await?, None).await;
        let has_all =
            running.iter().all(|runner| listing.items.iter().any(|found| found.name == runner.name));
        listing.gap.filter(|_| !has_all).map_or(Ok(listing.items), |gap| Err(gap.into_error("runners")))
    }

    /// Records what has become of the run's jobs. Returns whether any is still queued.
    async fn audit_run(&self, run: &RunJobs, asked_at: Time) -> Result<bool> {
        let seen = self.reread_run(run, asked_at).await?;
        let has_queued_jobs = !still_queued(run, &seen).is_empty();
        let may_be_over = self.forge().kind.capabilities().leaves_jobs_behind
            && has_queued_jobs
            && seen.iter().all(|job| job.state != JobState::Running);
        if !may_be_over || self.api.run(&run.repo, run.run_id, None).await?.status != "completed" {
            return Ok(has_queued_jobs);
        }
        // The jobs may have run since they were read. Only one that is queued after the run's end was left behind.
        let seen = self.reread_run(run, self.now()).await?;
        let asked_at = self.now();
        for job in still_queued(run, &seen) {
            let known = self.known_job(job.id).await;
            self.record_answer(known, job.as_left_behind(), &job.repo_info(), asked_at).await?;
        }
        Ok(false)
    }

    /// Reads and records the run's jobs, and returns what the API said.
    async fn reread_run(&self, run: &RunJobs, asked_at: Time) -> Result<Vec<Sighting>> {
        let mut seen: Vec<Sighting> = Vec::new();
        let mut failure = None;
        if run.queued.len() > 1 {
            let repo = run.queued[0].repo_info();
            let listing = self.api.jobs_of_run(&run.repo, run.run_id, None).await;
            let wanting = listing.items.iter().filter(|job| self.wants_runner(job)).count();
            log_listing("jobs", &run.repo, Some(run.run_id), &listing, Some(wanting));
            for sighting in &listing.items {
                let known = self.known_job(sighting.id).await;
                if known.is_some() || self.explains_a_runner(sighting).await {
                    self.record_answer(known, sighting.clone(), &repo, asked_at).await?;
                }
            }
            match listing.gap {
                Some(gap) if gap.is_postponement() => return Err(gap.into_error("jobs")),
                gap => failure = gap.filter(|gap| !gap.has_status(&[404])),
            }
            seen = listing.items;
        }
        let listed: BTreeSet<_> = seen.iter().map(|job| job.id).collect();
        let unlisted = run.queued.iter().filter(|job| !listed.contains(&job.id));
        // A list can fail for hours. A job whose end was not announced would get a runner after each that idles out.
        for (count, job) in unlisted.enumerate() {
            if let Some(gap) = failure.take_if(|_| count == MAX_JOBS_READ_WITHOUT_A_LIST) {
                return Err(gap.into_error("jobs"));
            }
            seen.extend(self.reread_job(job).await?);
        }
        Ok(seen)
    }
}

fn still_queued<'a>(run: &'a RunJobs, seen: &[Sighting]) -> Vec<&'a Job> {
    let is_queued = |job: &&Job| seen.iter().any(|seen| seen.id == job.id && seen.state == JobState::Queued);
    run.queued.iter().filter(is_queued).collect()
}
