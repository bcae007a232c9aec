//! Visits a repository on a forge that lists runs by repository and jobs by run, as GitHub does. Each step of a
//! visit is remembered as it ends, so a visit that is cut short goes on from there.

use muster_core::model::job::{Job, JobObservation, JobState};
use muster_core::model::repo::{Repo, Scope, ScopeId};

use super::attempt::{Attempt, CALLS_PER_STEP};
use super::findings::{Intake, RunState};
use super::rotation::{Depth, Work};
use super::runs::{OpenJob, Runs};
use crate::error::{CallError, Failure, Rejection};
use crate::forge::wire::parse_time;
use crate::forge::{Gap, NewestRuns, ScanBudget, log_listing};

struct Visit<'a> {
    attempt: &'a Attempt<'a>,
    key: ScopeId,
    name: &'a Repo,
    /// The table's live jobs in the repository.
    jobs: Vec<&'a Job>,
    /// The repository's newest runs. This is `None` if its runs are not listed, and only the table's jobs are
    /// followed.
    newest: Option<NewestRuns>,
}

pub(super) async fn visit(attempt: &Attempt<'_>, key: ScopeId, name: &Repo, depth: Depth) -> Result<(), Gap> {
    let mut visit = Visit { attempt, key, name, jobs: attempt.start.jobs.of(key, name), newest: None };
    let found = if attempt.scan.forge().lists(name) { visit.read_newest(depth).await } else { Ok(()) };
    // If the repository is gone, the runs of the table's jobs are still asked for, which closes those jobs.
    if found.as_ref().is_err_and(|gap| !gap.is(Rejection::NotFound)) {
        return found;
    }
    if visit.newest.is_none() {
        visit.with_runs(|runs| runs.keep_only_those_of(&visit.jobs));
    }
    visit.with_runs(|runs| runs.note_table(&visit.jobs, &attempt.start.jobs.watched, attempt.start.pass));
    let listed = visit.list_all_that_is_due().await;
    attempt.with_repo(key, |repo| repo.swept_at = repo.runs.complete_as_of().or(repo.swept_at));
    found.and(listed)
}

impl Visit<'_> {
    fn with_runs<T: Default>(&self, action: impl FnOnce(&mut Runs) -> T) -> T {
        self.attempt.with_repo(self.key, |repo| action(&mut repo.runs)).unwrap_or_default()
    }

    async fn read_newest(&mut self, depth: Depth) -> Result<(), Gap> {
        let attempt = self.attempt;
        let asked_at = attempt.now();
        let newest = attempt.scanner.api.newest_runs(self.name, Some(&attempt.budget)).await?;
        attempt.with_repo(self.key, |repo| {
            let reached = repo.runs.note_newest(&newest, depth, attempt.start.pass, asked_at);
            if depth.max(reached) >= Depth::Common {
                repo.rotated_at = asked_at;
            }
            if depth.max(reached) == Depth::Full {
                repo.fully_rotated_at = asked_at;
            }
        });
        attempt.scan.findings().rotated += usize::from(depth >= Depth::Common);
        self.newest = Some(newest);
        Ok(())
    }

    /// Lists the jobs of the runs that are due. Runs that are already known come before the lists of runs by status,
    /// which GitHub can be slow to answer.
    async fn list_all_that_is_due(&self) -> Result<(), Gap> {
        let attempt = self.attempt;
        let due = || self.with_runs(|runs| runs.due(attempt.start.pass, attempt.now()));
        let step = || attempt.budget.with_overdraft(CALLS_PER_STEP);
        let known = self.list_runs(&due().urgent, &step()).await;
        let swept = self.sweep().await;
        known?;
        let due = due();
        self.list_runs(&due.urgent, &step()).await?;
        swept?;
        if due.has_more_urgent {
            let why = "more runs than one visit takes";
            return Err(CallError::new(Failure::Yielded, "list", self.name.as_str(), why).into());
        }
        if !attempt.scanner.api.client.has_slack(self.name.owner(), &attempt.budget) {
            return Ok(());
        }
        match self.list_runs(&due.routine, &attempt.budget.with_overdraft(0)).await {
            Err(gap) if gap.is_postponement() => Ok(()),
            listed => listed,
        }
    }

    /// Reads the lists of runs by status. If one fails, only those lists back off, and the newest runs are still
    /// read.
    async fn sweep(&self) -> Result<(), Gap> {
        let Some(newest) = &self.newest else { return Ok(()) };
        let attempt = self.attempt;
        let is_retry = self.with_runs(|runs| runs.are_lists_failing());
        let budget = attempt.budget.with_overdraft(CALLS_PER_STEP).without_retries_if(is_retry);
        while let Some((status, created_by)) = self.with_runs(|runs| runs.next_list()) {
            let listing = attempt.scanner.api.runs(self.name, status, created_by, Some(&budget)).await;
            log_listing(&format!("{status} runs"), self.name, None, &listing, None);
            // A filtered list can be stale, so it is ignored for the runs that the unfiltered page shows.
            let older = listing.items.iter().filter(|run| newest.ids().all(|id| id != run.id));
            self.with_runs(|runs| older.for_each(|run| runs.note_run(run, attempt.now())));
            let oldest = listing.items.iter().filter_map(|run| parse_time(&run.created_at)).min();
            match listing.gap {
                None => self.with_runs(Runs::note_list_end),
                Some(Gap::Capped) if oldest.is_some() && (created_by.is_none() || oldest < created_by) => {
                    self.with_runs(|runs| runs.continue_list_from(oldest));
                }
                Some(gap) if gap.is_postponement() => return Err(gap),
                Some(gap) => {
                    let problem = attempt.describe(&Work::Jobs(self.key), &gap);
                    self.with_runs(|runs| runs.note_list_failure(&problem, attempt.start.pass));
                }
            }
        }
        Ok(())
    }

    /// Lists the jobs of these runs. A run that fails backs off by itself, and a second failure counts as a failure
    /// of the whole repository.
    async fn list_runs(&self, ids: &[u64], budget: &ScanBudget) -> Result<(), Gap> {
        let mut has_failed = false;
        for &id in ids {
            let is_retry = self.with_runs(|runs| runs.is_failing(id));
            let retry_budget = is_retry.then(|| budget.with_overdraft(0).without_retries_if(true));
            let Err(gap) = self.list_run(id, retry_budget.as_ref().unwrap_or(budget)).await else { continue };
            if gap.is_postponement() {
                return Err(gap);
            }
            let problem = self.attempt.describe(&Work::Jobs(self.key), &gap);
            self.with_runs(|runs| runs.note_listing_failure(id, &problem, self.attempt.start.pass));
            if std::mem::replace(&mut has_failed, true) {
                return Err(gap);
            }
        }
        Ok(())
    }

    async fn list_run(&self, id: u64, budget: &ScanBudget) -> Result<(), Gap> {
        let attempt = self.attempt;
        let listing = attempt.scanner.api.jobs_of_run(self.name, id, Some(budget)).await;
        let is_gone = listing.gap.as_ref().is_some_and(|gap| attempt.is_out_of_sight(self.name, gap));
        let expected: Vec<_> = self.jobs.iter().copied().filter(|job| job.run_id == id).collect();
        let state = match listing.gap {
            None | Some(Gap::Shifted) => self.state_of_run(id, &listing.items, &expected).await?,
            Some(_) if listing.items.is_empty() => RunState::MayBeLive,
            Some(_) => self.state_of_run(id, &listing.items, &[]).await?,
        };
        let is_on_our_runner = |job: &JobObservation| {
            job.runner.as_ref().is_some_and(|name| attempt.scanner.context.runner_names.owns(name))
        };
        let unfinished = listing.items.iter().filter(|job| job.state != JobState::Done);
        let mut open: Vec<_> = unfinished
            .filter(|job| !state.leaves_behind(job))
            .map(|job| {
                let is_watched = job.state == JobState::Queued || is_on_our_runner(job);
                OpenJob { id: job.id, state: job.state, is_watched }
            })
            .collect();

        match attempt.take_in(&Scope::Repo(self.name.clone()), Some(id), listing, expected, state).await {
            Ok(Intake { recorded, failure: None }) => {
                open.iter_mut().for_each(|job| job.is_watched &= recorded.contains(&job.id));
                self.with_runs(|runs| runs.note_listing(id, &open, attempt.now()));
            }
            Err(_) if is_gone => self.with_runs(|runs| runs.note_deleted(id, attempt.now())),
            Ok(Intake { failure: Some(gap), .. }) | Err(gap) => return Err(gap),
        }
        Ok(())
    }

    /// Returns whether the run is over, since GitHub can leave a job queued in such a run. The run is read after its
    /// jobs, or a rerun in between would make its new jobs seem left behind.
    async fn state_of_run(
        &self,
        id: u64,
        listed: &[JobObservation],
        expected: &[&Job],
    ) -> Result<RunState, Gap> {
        let attempt = self.attempt;
        let is_expected = |id| expected.iter().any(|job| job.id == id);
        let is_listed = |id| listed.iter().any(|job| job.id == id);
        let has_new_job =
            listed.iter().any(|job| attempt.scanner.context.wants_runner(job) && !is_expected(job.id));
        let has_known_job = listed.iter().any(|job| job.state <= JobState::Queued && is_expected(job.id))
            || expected.iter().any(|job| job.state <= JobState::Queued && !is_listed(job.id));
        let is_fresh = self.newest.as_ref().is_some_and(|newest| newest.live.iter().any(|run| run.id == id));
        // A filtered list can be stale, so the run is read again before a new job is recorded.
        let is_in_doubt = has_new_job || (has_known_job && !self.with_runs(|runs| runs.is_live(id)));
        if is_fresh || !is_in_doubt {
            return Ok(RunState::MayBeLive);
        }
        let budget = attempt.budget.with_overdraft(CALLS_PER_STEP);
        match attempt.scanner.api.run(self.name, id, Some(&budget)).await {
            Ok(run) if run.status == "completed" => Ok(RunState::Over),
            Err(error) if !error.is(Rejection::NotFound) => Err(error.into()),
            _ => Ok(RunState::MayBeLive),
        }
    }
}
