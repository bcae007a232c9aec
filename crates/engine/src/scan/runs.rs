//! The GitHub runs of one repository that may still produce jobs, and when each is worth listing.
//!
//! A run gains a queued job only when another of its jobs ends or is approved. It is listed at once on any sign
//! of that, and otherwise on an interval that grows for as long as nothing happens in it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_core::model::job::{Job, JobState};
use muster_core::time::{Time, hours, minutes, seconds};
use muster_core::timing::{CLOCKS_DIFFER_BY, MAX_MOVING_RUN_INTERVAL};
use serde::{Deserialize, Serialize};

use super::rotation::{Depth, MAX_BACKOFF};
use super::turn::{Backoff, ScanPass};
use crate::forge::wire::parse_time;
use crate::forge::{LIVE_RUN_STATUSES, NewestRuns, Run};

/// A run that has no job is listed at least this often.
const MAX_EMPTY_INTERVAL: Duration = hours(6);
/// A run that has open jobs is listed at least this often.
const MAX_QUIET_INTERVAL: Duration = hours(1);
/// Beyond this many, a repository's oldest runs are not followed.
pub(super) const MAX_RUNS: usize = 5000;
/// The most jobs that are watched in one run. A matrix has at most 256 jobs.
const MAX_WATCHED_JOBS: usize = 300;
/// The most urgent runs that one visit lists. A repository with more gets another turn after the others have had
/// theirs.
const MAX_URGENT_PER_VISIT: usize = 30;
const MAX_ROUTINE_PER_VISIT: usize = 20;

/// A new run's jobs appear over a few seconds.
const RUN_FILLS_WITHIN: Duration = seconds(20);
/// However many runs a repository has waiting, they cost it one call in this time.
const INTERVAL_PER_WAITING_RUN: Duration = seconds(15);
const MIN_WATCHED_INTERVAL: Duration = seconds(270);
/// More time than this between two listings, beyond their interval, is an outage or a step of the clock.
const MAX_LATENESS: Duration = minutes(10);

const COMPLETED: &str = "completed";

/// What a run's last listing showed, as far as it decides when the next is due.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Activity {
    /// No job is open.
    #[default]
    Empty,
    /// The table will show when any of the run's open jobs ends.
    Watched,
    /// The run awaits an approval or somebody else's runner, and its status will change when that comes.
    Waiting,
    /// The run can gain a job with no sign in its status or in the table.
    Moving,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct RunMemory {
    /// The run's status as a list last showed it. It is empty if the lists do not show the run.
    status: String,
    attempt: u32,
    updated_at: Time,
    /// Whether a list has shown the run since the last sweep began.
    shown: bool,
    /// When the run's jobs were last listed, or `None` if they never were.
    listed_at: Option<Time>,
    changed: bool,
    /// For how long nothing had happened in the run when its jobs were last listed.
    quiet_seconds: u64,
    activity: Activity,
    /// The run's jobs that were queued for our runners, or running on them.
    watched: Vec<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    backoff: Option<Backoff>,
}

/// An unfinished job in a run's listing.
pub(super) struct OpenJob {
    pub id: u64,
    pub state: JobState,
    pub is_watched: bool,
}

/// The progress of a sweep, which reads the lists of runs by status to find live runs that are not among the newest.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct StatusListing {
    began_at: Time,
    /// The position in [`LIVE_RUN_STATUSES`] of the next status to list. The sweep stops before position `end`.
    next: usize,
    end: usize,
    /// The creation time from which the next list continues, if it has passed GitHub's cap on results.
    created_by: Option<Time>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Runs {
    by_id: BTreeMap<u64, RunMemory>,
    newest: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    sweep: Option<StatusListing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sweep_backoff: Option<Backoff>,
    /// When the last completed sweep began.
    swept_at: Option<Time>,
}

/// The runs that one visit lists, in order.
#[derive(Default)]
pub(super) struct DueRuns {
    /// The runs that may have a job that Muster does not know of.
    pub urgent: Vec<u64>,
    pub has_more_urgent: bool,
    /// The runs that can wait for spare calls. Those whose last listing failed come last.
    pub routine: Vec<u64>,
}

impl RunMemory {
    fn note_change(&mut self) {
        self.changed = true;
        self.quiet_seconds = 0;
    }

    fn is_live(&self) -> bool {
        !self.status.is_empty() && self.status != COMPLETED
    }

    fn is_over(&self) -> bool {
        let has_no_jobs = self.activity == Activity::Empty && !self.needs_listing();
        self.status == COMPLETED || (self.status.is_empty() && has_no_jobs)
    }

    fn needs_listing(&self) -> bool {
        self.changed || self.listed_at.is_none()
    }

    fn interval(&self, waiting_runs: usize) -> Duration {
        let quiet = seconds(self.quiet_seconds);
        match self.activity {
            Activity::Moving => (quiet / 4).min(MAX_MOVING_RUN_INTERVAL),
            Activity::Waiting => {
                let longest = INTERVAL_PER_WAITING_RUN * waiting_runs as u32;
                quiet.min(longest.clamp(MAX_MOVING_RUN_INTERVAL, MAX_QUIET_INTERVAL))
            }
            Activity::Watched => (quiet / 2).clamp(MIN_WATCHED_INTERVAL, MAX_QUIET_INTERVAL),
            // The run is about to get its jobs, or it is stuck and will never have one.
            Activity::Empty => (quiet / 4).min(MAX_EMPTY_INTERVAL),
        }
    }

    fn activity_with(&self, open: &[OpenJob], now: Time) -> Activity {
        let unwatched = || open.iter().filter(|job| !job.is_watched);
        let is_filling = self.listed_at.is_none() && now < self.updated_at + RUN_FILLS_WITHIN;
        // After an approval, the jobs' states can lag behind the run's status.
        let can_move = |job: &OpenJob| match job.state {
            JobState::Waiting => self.status != "waiting",
            JobState::Queued => matches!(&*self.status, "in_progress" | "waiting"),
            JobState::Running | JobState::Done => true,
        };
        let is_between_stages = open.is_empty() && self.status == "in_progress";
        let is_winding_up = !open.is_empty() && self.status == COMPLETED;
        if is_filling
            || is_between_stages
            || is_winding_up
            || unwatched().any(can_move)
            || open.len() > MAX_WATCHED_JOBS
        {
            Activity::Moving
        } else if unwatched().next().is_some() {
            Activity::Waiting
        } else if open.is_empty() {
            Activity::Empty
        } else {
            Activity::Watched
        }
    }
}

impl Runs {
    /// Takes in the unfiltered page, and begins a sweep if `depth` or that page asks for one.
    /// Returns the depth that the repository is now being read to.
    pub fn note_newest(&mut self, newest: &NewestRuns, mut depth: Depth, pass: ScanPass, now: Time) -> Depth {
        if newest.ids().all(|id| id > self.newest) {
            // More may have happened than one page shows.
            depth = depth.max(Depth::Common);
        }
        if !newest.has_older {
            // That page holds every run there is, so filters can add nothing.
            self.begin_sweep(Depth::Full, now);
            depth = Depth::Full;
        } else if let Some(backoff) = &self.sweep_backoff {
            depth = if backoff.is_over(pass, MAX_BACKOFF) { Depth::Full } else { Depth::Newest };
        }
        if self.sweep.is_none() && depth > Depth::Newest {
            self.begin_sweep(depth, now);
        } else if let Some(sweep) = &mut self.sweep {
            sweep.end = sweep.end.max(depth.statuses());
        }

        self.newest = newest.ids().max().unwrap_or(0);
        newest.live.iter().for_each(|run| self.note_run(run, now));
        for id in &newest.completed {
            if let Some(run) = self.by_id.get_mut(id).filter(|run| run.status != COMPLETED) {
                run.status = COMPLETED.into();
                run.note_change();
            }
        }
        if !newest.has_older {
            self.end_sweep();
        }
        depth
    }

    pub fn note_run(&mut self, run: &Run, now: Time) {
        let updated_at = parse_time(&run.updated_at).unwrap_or_default();
        // The forge's clock can differ from ours, so it is relied on only for what happened before the first sweep.
        let quiet_seconds = if self.swept_at.is_none() { now.since(updated_at).as_secs() } else { 0 };
        let known =
            self.by_id.entry(run.id).or_insert_with(|| RunMemory { quiet_seconds, ..RunMemory::default() });
        let changed = match known.activity {
            // The start of a run's first job adds no other.
            Activity::Watched => {
                known.status != run.status && (&*known.status, &*run.status) != ("queued", "in_progress")
            }
            _ => known.status != run.status || known.updated_at != updated_at,
        };
        if known.listed_at.is_some() && (changed || known.attempt != run.run_attempt) {
            known.note_change();
        }
        // Only the known statuses are compared with, and a forge could send any text.
        known.status = muster_core::text::truncated(&run.status, 20);
        known.attempt = run.run_attempt;
        known.updated_at = updated_at;
        known.shown = true;
    }

    fn begin_sweep(&mut self, depth: Depth, now: Time) {
        self.by_id.values_mut().for_each(|run| run.shown = false);
        self.sweep = Some(StatusListing { began_at: now, next: 0, end: depth.statuses(), created_by: None });
    }

    /// Returns the status to list next and, if that list is being continued, the latest creation time to ask for.
    pub fn next_list(&self) -> Option<(&'static str, Option<Time>)> {
        let sweep = self.sweep.as_ref()?;
        Some((LIVE_RUN_STATUSES.get(sweep.next)?, sweep.created_by))
    }

    pub fn continue_list_from(&mut self, created_by: Option<Time>) {
        if let Some(sweep) = &mut self.sweep {
            sweep.created_by = created_by;
        }
    }

    pub fn note_list_end(&mut self) {
        let Some(sweep) = &mut self.sweep else { return };
        sweep.created_by = None;
        sweep.next += 1;
        if sweep.next >= sweep.end {
            self.end_sweep();
        }
    }

    pub fn note_list_failure(&mut self, problem: &str, pass: ScanPass) {
        self.sweep = None;
        self.sweep_backoff = Some(Backoff::after(self.sweep_backoff.as_ref(), problem, pass));
    }

    /// Ends the sweep, and marks each run that has left its list as changed. Such a run has another status or has
    /// ended, which its jobs will show.
    fn end_sweep(&mut self) {
        let Some(sweep) = self.sweep.take() else { return };
        let was_listed = |status: &str| LIVE_RUN_STATUSES.iter().take(sweep.end).any(|own| *own == status);
        for run in self.by_id.values_mut().filter(|run| !run.shown && was_listed(&run.status)) {
            run.status.clear();
            run.note_change();
        }
        self.swept_at = Some(sweep.began_at);
        self.sweep_backoff = None;
    }

    /// Compares the runs with the repository's live `jobs` as the table had them when the pass began. `watched` are
    /// the jobs whose end the table is sure to learn of. A run that is over is forgotten once the table has no live
    /// job in it.
    pub fn note_table(&mut self, jobs: &[&Job], watched: &BTreeSet<u64>, pass: ScanPass) {
        let is_older = |run: &RunMemory| run.listed_at.is_some_and(|at| at < pass.began_at);
        for job in jobs {
            let run = self.by_id.entry(job.run_id).or_default();
            let heard_at = job.queued_at.unwrap_or(job.first_seen);
            // A time that lies ahead was written before the clock was set back.
            let is_news = Some(heard_at) > run.listed_at && heard_at <= pass.began_at + CLOCKS_DIFFER_BY;
            if is_older(run) && is_news && !run.watched.contains(&job.id) {
                run.note_change();
            }
        }
        let with_jobs: BTreeSet<_> = jobs.iter().map(|job| job.run_id).collect();
        self.by_id.retain(|id, run| !run.is_over() || with_jobs.contains(id));
        for run in self.by_id.values_mut() {
            if is_older(run) && run.watched.iter().any(|job| !watched.contains(job)) {
                run.note_change();
            }
        }
    }

    /// Forgets every run that has none of `jobs`. This is for a repository whose runs cannot or must not be listed.
    /// Should that change, a sweep finds the runs again.
    pub fn keep_only_those_of(&mut self, jobs: &[&Job]) {
        let with_jobs: BTreeSet<_> = jobs.iter().map(|job| job.run_id).collect();
        self.by_id.retain(|id, _| with_jobs.contains(id));
        self.newest = 0;
    }

    /// Has the runs with unwatched jobs listed again, because jobs that were refused may be wanted now.
    pub fn reconsider(&mut self) {
        let unwatched = |run: &&mut RunMemory| matches!(run.activity, Activity::Waiting | Activity::Moving);
        self.by_id.values_mut().filter(unwatched).for_each(|run| run.changed = true);
    }

    pub fn due(&self, pass: ScanPass, now: Time) -> DueRuns {
        let waiting_runs = self.by_id.values().filter(|run| run.activity == Activity::Waiting).count();
        let mut urgent = Vec::new();
        let mut routine = Vec::new();
        for (&id, run) in &self.by_id {
            let age = now.since(run.listed_at.unwrap_or_default());
            let interval = run.interval(waiting_runs);
            if let Some(backoff) = &run.backoff {
                routine.extend(backoff.is_over(pass, MAX_BACKOFF).then_some((Reverse(0), id)));
            } else if run.needs_listing() {
                urgent.push((false, run.listed_at, Reverse(id)));
            } else if age < interval || run.listed_at >= Some(pass.began_at) {
                continue;
            } else if run.activity == Activity::Moving {
                urgent.push((true, run.listed_at, Reverse(id)));
            } else {
                // Runs are ordered by how many times their interval has passed, so that a young run comes before many
                // old ones.
                routine.push((Reverse(1 + age.as_millis() / u128::from(interval.as_secs() + 1)), id));
            }
        }
        urgent.sort();
        routine.sort();
        DueRuns {
            has_more_urgent: urgent.len() > MAX_URGENT_PER_VISIT,
            urgent: urgent.into_iter().take(MAX_URGENT_PER_VISIT).map(|(.., Reverse(id))| id).collect(),
            routine: routine.into_iter().take(MAX_ROUTINE_PER_VISIT).map(|(_, id)| id).collect(),
        }
    }

    pub fn note_listing(&mut self, id: u64, open: &[OpenJob], now: Time) {
        let Some(run) = self.by_id.get_mut(&id) else { return };
        if let Some(earlier) = run.listed_at.filter(|_| !run.changed) {
            let elapsed = now.since(earlier).min(run.interval(MAX_RUNS) + MAX_LATENESS);
            run.quiet_seconds = run.quiet_seconds.saturating_add(elapsed.as_secs_f64().round() as u64);
        }
        run.activity = run.activity_with(open, now);
        run.watched = open.iter().filter(|job| job.is_watched).map(|job| job.id).collect();
        run.watched.truncate(MAX_WATCHED_JOBS);
        run.listed_at = Some(now);
        run.changed = false;
        run.backoff = None;
    }

    pub fn note_listing_failure(&mut self, id: u64, problem: &str, pass: ScanPass) {
        if let Some(run) = self.by_id.get_mut(&id) {
            run.backoff = Some(Backoff::after(run.backoff.as_ref(), problem, pass));
        }
    }

    pub fn note_deleted(&mut self, id: u64, now: Time) {
        self.by_id.entry(id).and_modify(|run| run.status.clear());
        self.note_listing(id, &[], now);
    }

    pub fn is_live(&self, id: u64) -> bool {
        self.by_id.get(&id).is_some_and(RunMemory::is_live)
    }

    pub fn is_failing(&self, id: u64) -> bool {
        self.by_id.get(&id).is_some_and(|run| run.backoff.is_some())
    }

    pub fn are_lists_failing(&self) -> bool {
        self.sweep_backoff.is_some()
    }

    /// Returns a time before which every queued job has been seen, if there is one.
    pub fn complete_as_of(&self) -> Option<Time> {
        self.swept_at.filter(|_| !self.by_id.values().any(RunMemory::needs_listing))
    }

    pub fn backoffs(&self) -> impl Iterator<Item = &Backoff> {
        self.sweep_backoff.iter().chain(self.by_id.values().filter_map(|run| run.backoff.as_ref()))
    }

    pub fn backoffs_mut(&mut self) -> impl Iterator<Item = &mut Backoff> {
        self.sweep_backoff.iter_mut().chain(self.by_id.values_mut().filter_map(|run| run.backoff.as_mut()))
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    /// Keeps the newest `limit` runs.
    pub fn truncate(&mut self, limit: usize) {
        while self.by_id.len() > limit {
            self.by_id.pop_first();
        }
    }

    /// Returns the times that come from Muster's clock, and not from the forge's.
    pub fn times_mut(&mut self) -> impl Iterator<Item = &mut Time> {
        let of_runs = self.by_id.values_mut().filter_map(|run| run.listed_at.as_mut());
        of_runs.chain(&mut self.swept_at).chain(self.sweep.as_mut().map(|sweep| &mut sweep.began_at))
    }
}
