//! GitHub lists runs by repository and jobs by run, so the work is in not listing what cannot have changed.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_core::job::JobState;
use muster_core::repo::{Repo, Scope};
use muster_core::time::{Time, hours, minutes, seconds};

use super::Scan;
use super::memory::{RepoMemory, RunMemory};
use super::rotation::Depth;
use crate::error::{CallError, Failure};
use crate::forge::wire::parse_time;
use crate::forge::{Gap, LIVE_RUN_STATUSES, Run};
use crate::record::log_listing;

/// A run that seems unchanged is listed again all the same: after this, or after half its age.
const RELIST_AFTER: Duration = seconds(270);
/// A new run's jobs appear over a few seconds.
const RUN_FILLS_WITHIN: Duration = seconds(20);
/// Keeps a repository with very many runs from taking a whole pass.
const MOST_RUNS_PER_VISIT: usize = 100;

impl Scan<'_> {
    pub(super) async fn visit_github_repo(
        &self,
        repo: &Repo,
        depth: Depth,
        memory: &mut RepoMemory,
    ) -> Result<(), Gap> {
        let mut live = BTreeSet::new();
        let found = self.find_live_runs(repo, depth, memory, &mut live).await;
        for job in self.tracked.get(repo).into_iter().flatten() {
            let run = memory.runs.entry(job.run_id).or_default();
            if !run.open.contains(&job.id) && run.due_at > self.now() + RELIST_AFTER {
                run.due_at = Time(0);
            }
        }

        let mut due: Vec<_> = memory
            .runs
            .iter()
            .filter(|(_, run)| self.is_due(run))
            .map(|(id, run)| (run.due_at, std::cmp::Reverse(*id)))
            .collect();
        due.sort();
        let too_many = due.len() > MOST_RUNS_PER_VISIT;
        let mut listed = Ok(());
        for (_, std::cmp::Reverse(id)) in due.into_iter().take(MOST_RUNS_PER_VISIT) {
            let outcome = self.list_run(repo, id, memory.runs.entry(id).or_default()).await;
            let postponed = outcome.as_ref().is_err_and(Gap::is_postponement);
            listed = listed.and(outcome);
            if postponed {
                break;
            }
        }
        if too_many {
            listed = listed.and(Err(CallError::new(
                Failure::Yielded,
                "list",
                repo.as_str(),
                "more runs than one visit takes",
            )
            .into()));
        }

        // A run is let go once its jobs are over and it is finished or has dropped out of the lists.
        let now = self.now();
        let lists_are_whole = found.is_ok() && depth == Depth::Full;
        memory.runs.retain(|id, run| {
            let quiet = run.open.is_empty() && run.due_at > Time(0);
            !(quiet
                && !live.contains(id)
                && (lists_are_whole
                    || !LIVE_RUN_STATUSES.contains(&run.stage.0.as_str())
                    || run.updated_at + hours(1) > now))
        });
        found.and(listed)
    }

    async fn find_live_runs(
        &self,
        repo: &Repo,
        mut depth: Depth,
        memory: &mut RepoMemory,
        live: &mut BTreeSet<u64>,
    ) -> Result<(), Gap> {
        let (api, budget) = (&self.dispatcher.api, Some(&self.budget));
        let newest = api.newest_runs(repo, budget).await?;
        memory.glanced_at = self.now();
        if newest.ids().all(|id| id > memory.newest_run) {
            // More may have happened than one page shows.
            depth = depth.max(Depth::Common);
        }
        newest.live.iter().for_each(|run| memory.note_run(run, live));
        // One whose jobs the table still has as live is listed once more, as a run that is new to the memory.
        memory.runs.retain(|id, _| !newest.completed.contains(id));

        let statuses = match depth {
            Depth::Newest => &[],
            Depth::Common => &LIVE_RUN_STATUSES[..2],
            Depth::Full => &LIVE_RUN_STATUSES[..],
        };
        // If that page holds every run there is, filters can add nothing.
        let mut found = Ok(());
        for status in statuses.iter().filter(|_| newest.has_older) {
            let mut created_by = None;
            let gap = loop {
                let listing = api.runs(repo, status, created_by, budget).await;
                log_listing(&format!("{status} runs"), repo, None, &listing, None);
                for run in listing.items.iter().filter(|run| newest.ids().all(|id| id != run.id)) {
                    memory.note_run(run, live);
                }
                let oldest = listing.items.iter().filter_map(|run| parse_time(&run.created_at)).min();
                if !matches!(listing.gap, Some(Gap::Capped)) || oldest == created_by {
                    break listing.gap;
                }
                created_by = oldest;
            };
            found = found.and(gap.map_or(Ok(()), Err));
        }
        if found.is_ok() {
            memory.newest_run = newest.ids().max().unwrap_or(0);
        }
        found
    }

    /// A run gains a queued job only when another of its jobs ends or is approved. While the table watches all
    /// of them, that cannot have happened.
    fn is_due(&self, run: &RunMemory) -> bool {
        run.due_at <= self.now() || run.open.iter().any(|job| !self.watched.contains(job))
    }

    async fn list_run(&self, repo: &Repo, id: u64, run: &mut RunMemory) -> Result<(), Gap> {
        let asked_at = self.now();
        let listing = self.dispatcher.api.jobs_of_run(repo, id, Some(&self.budget)).await;
        let deleted = listing.gap.as_ref().is_some_and(|gap| gap.has_status(&[404]));
        let open: Vec<_> =
            listing.items.iter().filter(|job| job.state != JobState::Done).map(|job| job.id).collect();
        let recorded = self.take_in(&Scope::Repo(repo.clone()), Some(id), listing).await;
        if recorded.is_err() && !deleted {
            return recorded;
        }
        let age = asked_at.since(run.updated_at);
        run.due_at = match (open.is_empty(), age < RUN_FILLS_WITHIN && run.open.is_empty()) {
            (_, true) => asked_at,
            // Between two stages, or a ghost that will never have a job: the longer it lasts, the rarer the look.
            (true, _) => asked_at + (age.saturating_sub(minutes(2)) / 4).min(hours(6)),
            // A long backlog must not spend the calls that finding new jobs needs.
            (false, _) => asked_at + (age / 2).clamp(RELIST_AFTER, hours(1)),
        };
        run.open = open;
        Ok(())
    }
}

impl RepoMemory {
    fn note_run(&mut self, run: &Run, live: &mut BTreeSet<u64>) {
        live.insert(run.id);
        let remembered = self.runs.entry(run.id).or_default();
        let (stage, updated_at) =
            ((run.status.clone(), run.run_attempt), parse_time(&run.updated_at).unwrap_or_default());
        // The start of a run's first job adds no other.
        let just_started =
            remembered.stage == ("queued".into(), run.run_attempt) && run.status == "in_progress";
        let changed = match remembered.open[..] {
            // A run without jobs to watch has only its own time to show that something has happened.
            [] => stage != remembered.stage || updated_at > remembered.updated_at,
            _ => stage != remembered.stage && !just_started,
        };
        if changed {
            remembered.due_at = Time(0);
        }
        (remembered.stage, remembered.updated_at) = (stage, updated_at);
    }
}
