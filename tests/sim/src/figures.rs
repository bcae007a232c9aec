//! Measurements for the report. The referee's verdict does not depend on them.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Response, StatusCode};
use muster_core::model::records::{Record, key};
use muster_core::time::{Time, minutes};
use muster_engine::metrics::Metrics;
use muster_sandbox::forge::{Change, Delivery, Event, JobId, Kind, RepoId};

use crate::ecs::{SimTask, billed_time};
use crate::forges::Site;
use crate::referee;
use crate::world::State;

/// A repository is active if a webhook about one of our jobs came from it this recently.
const ACTIVE_FOR: Duration = minutes(10);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Samples(Vec<u32>);

impl Samples {
    pub(crate) fn add(&mut self, time: Duration) {
        self.0.push(time.as_millis().try_into().unwrap_or(u32::MAX));
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Returns the least time that `share` of the samples stay within, or zero if there are no samples.
    pub fn within(&self, share: f64) -> Duration {
        let Some(rank) = ((self.0.len() as f64 * share).ceil() as usize).checked_sub(1) else {
            return Duration::ZERO;
        };
        Duration::from_millis((*self.0.clone().select_nth_unstable(rank).1).into())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Figures {
    /// The time from queueing to start, for each job that Muster owed a runner.
    pub waits: Samples,
    /// The waits in the repositories that never have a lasting fault.
    pub healthy_waits: Samples,
    /// Boot times are the waits under an ideal dispatcher, which launches the moment that a job is queued.
    pub boots: Samples,
    pub longest_neglect: Duration,
    pub tasks: u64,
    /// What Fargate bills for the tasks that have stopped.
    pub billed_time: Duration,
    pub launches_to_the_cap: u64,
    /// The tasks that ran no job, by how they ended.
    pub unused_tasks: BTreeMap<String, u64>,

    pub invocations: u64,
    pub deaths: u64,
    pub timeouts: u64,
    pub function_time: Duration,
    /// Writes that DynamoDB refused because their partition had used its units for that second.
    pub throttled_writes: u64,

    /// The time until a GitHub job whose webhook was dropped reaches the table or starts.
    pub found_in_active_repos: Samples,
    pub found_in_any_repo: Samples,
    /// The largest bound that any scan reported on the time that it takes to find a job.
    pub reported_bound: Duration,
    /// The most reads that counted against GitHub's allowance between two of its resets.
    pub most_paid_reads_in_an_hour: u64,
    /// Calls that GitHub refused for a rate limit.
    pub refused_reads: u64,
    pub refused_writes: u64,
    /// The largest size that the scan's memory has reached in the bucket.
    pub scan_memory_bytes: usize,
}

impl Figures {
    pub fn runners_per_job(&self) -> f64 {
        self.tasks as f64 / self.waits.count() as f64
    }

    pub(crate) fn note_stopped(&mut self, task: &SimTask) {
        self.billed_time += billed_time(task).unwrap_or_default();
        if task.job.is_none() {
            let code = task.exit_code.map(|code| format!("exit {code}"));
            *self.unused_tasks.entry(code.unwrap_or_else(|| "never started".into())).or_default() += 1;
        }
    }
}

/// The measurements that have begun and are not yet in [`Figures`].
#[derive(Default)]
pub(crate) struct Measurements {
    /// For each job whose webhook was lost, when that was and whether its repository was active then.
    unannounced: HashMap<(usize, JobId), (Time, bool)>,
    last_heard_from: HashMap<(usize, RepoId), Time>,
    /// Paid reads are counted by their rate limit's reset time, which tells hours and installations apart.
    paid_reads: HashMap<http::HeaderValue, u64>,
}

pub fn note_webhook(state: &mut State, site: usize, delivery: &Delivery, arrives: bool) {
    let forge = &state.sites[site].forge;
    let Some(job) = forge.job(delivery.job).filter(|_| forge.kind() == Kind::GitHub) else { return };
    let now = state.clock.now();
    let repo = (site, job.repo);
    let owed = referee::is_owed_a_runner(state, site, job.id);
    let on_our_runner = job.runner.as_ref().is_some_and(|(_, name)| state.sites[site].is_ours(name));
    if arrives && (owed || on_our_runner) {
        state.measurements.last_heard_from.insert(repo, now);
    } else if !arrives && owed && state.conditions.is_healthy() {
        let active = state.measurements.last_heard_from.get(&repo).is_some_and(|at| now < *at + ACTIVE_FOR);
        state.measurements.unannounced.insert((site, job.id), (now, active));
    }
}

pub fn note_found(state: &mut State, site: usize, job: JobId) {
    if let Some((since, active)) = state.measurements.unannounced.remove(&(site, job)) {
        let time = state.clock.now().since(since);
        state.figures.found_in_any_repo.add(time);
        if active {
            state.figures.found_in_active_repos.add(time);
        }
    }
}

pub fn note_left_queue(state: &mut State, site: usize, event: &Event, wait: Duration) {
    if matches!(event.change, Change::Started { .. }) {
        state.figures.waits.add(wait);
        let Site { forge, faulty_repos, .. } = &state.sites[site];
        if forge.job(event.job).is_some_and(|job| !faulty_repos.contains(&job.repo)) {
            state.figures.healthy_waits.add(wait);
        }
        note_found(state, site, event.job);
    }
    state.measurements.unannounced.remove(&(site, event.job));
}

pub fn note_call(state: &mut State, method: &Method, response: &Response<Bytes>) {
    let headers = response.headers();
    let Some(reset) = headers.get("x-ratelimit-reset") else { return };
    let is_used_up = headers.get("x-ratelimit-remaining").is_some_and(|left| left == "0");
    let is_limited =
        response.status() == StatusCode::FORBIDDEN && (is_used_up || headers.contains_key("retry-after"));
    let figures = &mut state.figures;
    match (is_limited, method == Method::GET) {
        (true, true) => figures.refused_reads += 1,
        (true, false) => figures.refused_writes += 1,
        (false, true) if response.status() != StatusCode::NOT_MODIFIED => {
            let paid = state.measurements.paid_reads.entry(reset.clone()).or_default();
            *paid += 1;
            figures.most_paid_reads_in_an_hour = figures.most_paid_reads_in_an_hour.max(*paid);
        }
        (false, _) => {}
    }
}

pub fn note_metrics(state: &mut State, metrics: Metrics) {
    state.metrics = Some(metrics);
    let figures = &mut state.figures;
    for partition in state.table.values() {
        if let Some(Record::ScanReport(report)) = partition.get(key::SCAN).map(|item| &item.value) {
            figures.reported_bound = figures.reported_bound.max(Duration::from_secs(report.bound_seconds));
        }
    }
    let cached = state.bucket.iter().filter(|(key, _)| key.starts_with("cache/"));
    figures.scan_memory_bytes = figures.scan_memory_bytes.max(cached.map(|(_, body)| body.len()).sum());
}
