//! Finds the jobs that the forge withholds, and keeps their launches within their [`Holdback`].
//!
//! A job counts as withheld only after a runner that could have taken it was seen idle for long enough, and each such
//! runner is counted once. Jobs that are queued later are not held back. For example, if a runner is idle at 12:00:30
//! beside jobs that were queued by 12:00:00, those jobs share a few trial runners from then on, and a job that is
//! queued at 12:05 gets a runner of its own at once.
//!
//! Such an idle runner is called a miss. Each demand, which is a group of jobs that need the same kind of runner, has
//! its own holdback, and is known here by its position in the queue's list of demands.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::fleet::{Fleet, Role};
use super::queue::Queue;
use super::{Input, Plan, Wait};
use crate::model::holdback::Holdback;
use crate::model::job::{Job, JobState};
use crate::model::ledger::Ledger;
use crate::model::repo::Repo;
use crate::model::runner::Cause;
use crate::time::Time;

/// A holdback takes about 110 bytes.
const MAX_HOLDBACKS: usize = 500;
const MAX_COUNTED_MISSES: usize = 2000;

/// What one demand's withheld jobs may have in this pass.
pub(super) struct Limit {
    /// How many of the withheld jobs may have a runner set aside or launched.
    runners: usize,
    jobs: usize,
    wait: Wait,
}

/// Marks the withheld jobs in the queue, and returns their limits by the position of their demand.
pub(super) fn update_holdbacks(
    input: Input<'_>,
    fleet: &Fleet<'_>,
    queue: &mut Queue<'_>,
    ledger: &mut Ledger,
) -> HashMap<usize, Limit> {
    let mut known = std::mem::take(&mut ledger.holdbacks);
    let misses = find_misses(input, fleet, queue, &mut known, ledger);
    if known.is_empty() {
        return HashMap::default();
    }

    let activity = Activity::of(input, fleet);
    let mut holdbacks = Vec::new();
    for (position, demand) in queue.demands.iter().enumerate() {
        let key = demand.key();
        let Some(mut holdback) = known.remove(&key) else { continue };
        let jobs: Vec<_> = demand.jobs.iter().copied().filter(|job| holdback.covers(job.since)).collect();
        if jobs.is_empty() {
            continue;
        }
        let new_misses = misses.get(&position).copied().unwrap_or(0);
        let missed_at = if new_misses > 0 { input.now } else { holdback.missed_at() };
        let running_jobs = activity.running_beside(&jobs, &holdback, missed_at);
        let running = running_jobs.len() as u32;
        if new_misses > 0 {
            holdback.record_misses(new_misses, running, input.now);
        }
        if holdback.is_disproved_by(running) {
            continue;
        }
        holdback.advance(running, activity.last_end_beside(&jobs), input.now);
        let wait =
            Wait::Withheld { unservable: holdback.is_unservable(), retry_at: holdback.next_trial_at() };
        let allowed = holdback.limit().saturating_sub(running) as usize;
        let runners = allowed.min(worth_trying(&jobs, &running_jobs));
        holdbacks.push((position, key, holdback, Limit { runners, jobs: jobs.len(), wait }));
    }
    // If there are too many holdbacks, those that were tried longest ago are dropped, so their jobs are tried again.
    holdbacks.sort_by_key(|(_, _, holdback, _)| std::cmp::Reverse(holdback.missed_at()));
    holdbacks.truncate(MAX_HOLDBACKS);

    let by_demand: HashMap<_, _> =
        holdbacks.iter().map(|(position, _, holdback, _)| (*position, holdback)).collect();
    for entry in &mut queue.unpaired {
        entry.withheld =
            by_demand.get(&entry.demand).is_some_and(|holdback| holdback.covers(entry.job.since));
    }
    let mut limits = HashMap::default();
    for (position, key, holdback, limit) in holdbacks {
        ledger.holdbacks.insert(key, holdback);
        limits.insert(position, limit);
    }
    limits
}

/// How many of the withheld `jobs`, oldest first, may well be given a runner.
///
/// A concurrency group releases one run at a time. So until two runs are seen to run at once, that is the jobs of the
/// running run and one more, to find out whether another run can start. If none is running, it is the oldest run's jobs.
fn worth_trying(jobs: &[&Job], running: &[&Job]) -> usize {
    let run = running.first().unwrap_or(&jobs[0]).run_id;
    if running.iter().any(|job| job.run_id != run) {
        return jobs.len();
    }
    jobs.iter().filter(|job| job.run_id == run).count() + usize::from(!running.is_empty())
}

/// Extends the holdbacks over the jobs that idle runners were not given. Returns, by the position of each demand,
/// how many such runners are new.
fn find_misses(
    input: Input<'_>,
    fleet: &Fleet<'_>,
    queue: &Queue<'_>,
    holdbacks: &mut BTreeMap<u64, Holdback>,
    ledger: &mut Ledger,
) -> HashMap<usize, u32> {
    let mut misses: HashMap<usize, u32> = HashMap::default();
    // `input.ledger` has the runners that earlier plans counted, and `ledger` gets those that this one still knows.
    ledger.counted_misses.clear();
    for member in fleet.members.iter().filter(|member| !member.runner.progress.cleaned) {
        let was_counted = input.ledger.counted_misses.contains(&member.id);
        let mut missed = was_counted;
        // `passed_over_through` leaves out the runners that took a job, so this one only exited as if it had.
        let claimed_a_job_falsely = member.runner.cause() == Some(Cause::RanJob);
        // A runner that was counted already extends the holdback only while it is idle, or if it exited with 0
        // although it had no job.
        let has_news = member.role == Role::Idle || claimed_a_job_falsely || !was_counted;
        let may_be_a_miss = has_news && member.passed_over_through().is_some();
        let demands = if may_be_a_miss { queue.demands.as_slice() } else { &[] };
        let demands = demands.iter().enumerate();
        for (position, demand) in demands.filter(|(_, demand)| demand.is_met_by(member, input.forge.kind)) {
            let Some(newest) =
                demand.jobs.iter().filter(|job| member.passed_over(job)).map(|job| job.since).max()
            else {
                continue;
            };
            missed = true;
            let is_new = !holdbacks.contains_key(&demand.key());
            // If a runner was counted and its holdback is gone, `muster resume` has cleared that on purpose.
            if is_new && was_counted {
                continue;
            }
            let holdback = holdbacks.entry(demand.key()).or_default();
            holdback.extend(newest, claimed_a_job_falsely);
            if was_counted {
                continue;
            }
            let count = misses.entry(position).or_default();
            if !input.capabilities().overlooks_idle_runners {
                *count += 1;
            } else if member.runner.reserved_at >= holdback.missed_at() {
                // This forge can overlook all its idle runners together, so only a runner that was launched since
                // the last miss counts, and only once.
                *count = 1;
            }
        }
        if missed && ledger.counted_misses.len() < MAX_COUNTED_MISSES {
            ledger.counted_misses.insert(member.id);
        }
    }
    misses
}

/// What the jobs around the withheld ones are doing.
struct Activity<'a> {
    running_by_repo: HashMap<&'a Repo, Vec<&'a Job>>,
    last_end_by_repo: HashMap<&'a Repo, Time>,
}

impl<'a> Activity<'a> {
    fn of(input: Input<'a>, fleet: &Fleet<'a>) -> Self {
        let mut activity = Self { running_by_repo: HashMap::default(), last_end_by_repo: HashMap::default() };
        let jobs = fleet.holding_places().filter_map(|member| member.job);
        for job in jobs.filter(|job| job.state == JobState::Running) {
            activity.running_by_repo.entry(&job.repo).or_default().push(job);
        }
        for job in input.records.jobs.values().filter(|job| job.state == JobState::Done) {
            let last_end = activity.last_end_by_repo.entry(&job.repo).or_default();
            *last_end = job.since.max(*last_end);
        }
        activity
    }

    /// The running jobs that are of the same runs as `jobs`, or that were withheld with them and have started since
    /// `missed_at`. Once a run's last job has started, no queued job has its run id, so time and labels count too.
    fn running_beside(&self, jobs: &[&Job], holdback: &Holdback, missed_at: Time) -> Vec<&'a Job> {
        let runs: HashSet<_> = jobs.iter().map(|job| job.run_id).collect();
        let repos: HashSet<_> = jobs.iter().map(|job| &job.repo).collect();
        let was_released = |job: &Job| {
            job.since > missed_at
                && job.queued_at.is_some_and(|at| holdback.covers(at))
                && job.labels == jobs[0].labels
        };
        let running = repos.into_iter().filter_map(|repo| self.running_by_repo.get(repo)).flatten();
        running.filter(|job| runs.contains(&job.run_id) || was_released(job)).copied().collect()
    }

    /// When a job of the same repositories as `jobs` last ended.
    fn last_end_beside(&self, jobs: &[&Job]) -> Option<Time> {
        jobs.iter().filter_map(|job| self.last_end_by_repo.get(&job.repo)).max().copied()
    }
}

/// Takes the withheld jobs that are beyond their limit out of the queue. Call this after pairing.
pub(super) fn hold_back(mut limits: HashMap<usize, Limit>, queue: &mut Queue<'_>, plan: &mut Plan) {
    if limits.is_empty() {
        return;
    }
    let mut unpaired: HashMap<usize, usize> = HashMap::default();
    for entry in queue.unpaired.iter().filter(|entry| entry.withheld) {
        *unpaired.entry(entry.demand).or_default() += 1;
    }
    for (position, limit) in &mut limits {
        let paired = limit.jobs - unpaired.get(position).unwrap_or(&0);
        limit.runners = limit.runners.saturating_sub(paired);
    }
    queue.unpaired.retain(|entry| {
        let Some(limit) = limits.get_mut(&entry.demand).filter(|_| entry.withheld) else { return true };
        if limit.runners > 0 {
            limit.runners -= 1;
            return true;
        }
        if let Wait::Withheld { retry_at: Some(at), .. } = limit.wait {
            plan.plan_again_at(at);
        }
        plan.waits.push((entry.job.id, limit.wait.clone()));
        false
    });
}
