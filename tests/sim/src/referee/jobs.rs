//! A log of the jobs that are queued or recently were, and of what Muster has been told about them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_core::time::{Time, hours};
use muster_sandbox::forge::{Change, Delivery, Event, JobId, JobState, Kind, RepoId, RunStatus, Scope};

use super::retries;
use crate::world::State;
use crate::{HOSTED, figures};

/// How long a job that has left the queue can still account for a runner. It covers an outage and the scan's
/// slowest rotation after it.
const REMEMBERED_FOR: Duration = hours(1);

/// The site, the repository and the job.
pub(super) type JobKey = (usize, RepoId, JobId);

pub(super) struct LoggedJob {
    pub labels: Arc<[String]>,
    pub queued_at: Time,
    /// When the forge offered the job to runners, which is after `queued_at` if it held the job back.
    pub offered_at: Time,
    /// Whether Muster has acknowledged the `queued` webhook.
    pub announced: bool,
    pub left_at: Option<Time>,
    /// When Muster acknowledged a webhook which says that the job has left the queue.
    pub leaving_heard_at: Option<Time>,
    /// How long the job has waited with room in its pool and no excuse.
    pub neglected: Duration,
    pub excused: bool,
}

#[derive(Default)]
pub(super) struct JobLog(BTreeMap<JobKey, LoggedJob>);

impl JobLog {
    pub fn queued(&self) -> impl Iterator<Item = (JobKey, &LoggedJob)> {
        self.0.iter().filter(|(_, job)| job.left_at.is_none()).map(|(key, job)| (*key, job))
    }

    pub fn get_mut(&mut self, key: JobKey) -> Option<&mut LoggedJob> {
        self.0.get_mut(&key)
    }
}

pub fn excuse(state: &mut State, site: usize, job: JobId) {
    if let Some(job) = logged_job(state, site, job) {
        job.excused = true;
    }
}

fn logged_job(state: &mut State, site: usize, job: JobId) -> Option<&mut LoggedJob> {
    let repo = state.sites[site].forge.job(job)?.repo;
    state.referee.jobs.get_mut((site, repo, job))
}

/// Returns the logged jobs that a runner registered at `scope` can reach.
pub(super) fn logged_jobs_in(state: &State, site: usize, scope: Scope) -> impl Iterator<Item = &LoggedJob> {
    let keys = match scope {
        Scope::Repo(repo) => (site, repo, 0)..=(site, repo, JobId::MAX),
        Scope::Owner(_) | Scope::Instance => (site, 0, 0)..=(site, RepoId::MAX, JobId::MAX),
    };
    let forge = &state.sites[site].forge;
    let jobs = state.referee.jobs.0.range(keys);
    jobs.filter(move |((_, repo, _), _)| forge.repo(*repo).scopes().contains(&scope)).map(|(_, job)| job)
}

pub(super) fn log_event(state: &mut State, site: usize, event: &Event) {
    let forge = &state.sites[site].forge;
    let Some(job) = forge.job(event.job) else { return };
    if job.spec.labels.iter().any(|label| label == HOSTED) {
        return;
    }
    let key = (site, job.repo, job.id);
    let at = Time::from(event.at);
    let now = state.clock.now();
    let fresh = LoggedJob {
        labels: job.spec.labels.clone(),
        queued_at: at,
        offered_at: at,
        announced: false,
        left_at: None,
        leaving_heard_at: None,
        neglected: Duration::ZERO,
        excused: false,
    };
    match event.change {
        Change::Queued => log_job(state, key, fresh),
        // GitHub announces a gated job as queued before it notices the gate.
        Change::Waiting if forge.kind() == Kind::GitHub => {
            log_job(state, key, LoggedJob { left_at: Some(now), ..fresh });
        }
        Change::Waiting => {}
        Change::Offered => {
            if let Some(logged) = state.referee.jobs.get_mut(key) {
                logged.offered_at = logged.offered_at.max(at);
            }
        }
        Change::Started { .. } | Change::Finished(_) => {
            let is_eligible = is_owed_a_runner(state, site, job.id);
            let Some(logged) = state.referee.jobs.get_mut(key).filter(|job| job.left_at.is_none()) else {
                return;
            };
            logged.left_at = Some(now);
            let wait = at.since(logged.offered_at);
            if is_eligible {
                figures::note_left_queue(state, site, event, wait);
            }
        }
    }
}

fn log_job(state: &mut State, key: JobKey, job: LoggedJob) {
    if state.referee.jobs.0.insert(key, job).is_some() {
        retries::pay_job_allowance(state, key);
    }
}

/// Whether the job is queued and some pool should serve it.
pub fn is_owed_a_runner(state: &State, site: usize, job: JobId) -> bool {
    let forge = &state.sites[site].forge;
    forge.job(job).is_some_and(|job| {
        let logged = state.referee.jobs.0.get(&(site, job.repo, job.id));
        logged.is_some_and(|logged| logged.left_at.is_none() && !logged.excused)
            && state.referee.rules.pool_for(site, forge.repo(job.repo), &job.spec.labels).is_some()
    })
}

/// Records that the webhook function has answered this delivery with a success.
pub fn note_acknowledged(state: &mut State, site: usize, delivery: &Delivery) {
    let now = state.clock.now();
    let Some(job_state) = state.sites[site].forge.job(delivery.job).map(|job| job.state) else { return };
    let Some(job) = logged_job(state, site, delivery.job) else { return };
    if delivery.action == JobState::Queued.status() {
        // A gated job's first `queued`, if it comes after its `waiting`, looks just like its approval.
        if job_state == JobState::Waiting && !job.announced {
            job.leaving_heard_at = None;
        }
        job.announced = true;
    } else if delivery.action == job_state.status() && job.left_at.is_some() {
        job.leaving_heard_at.get_or_insert(now);
    }
}

pub(super) fn expire(state: &mut State) {
    let now = state.clock.now();
    let mut forgotten = Vec::new();
    state.referee.jobs.0.retain(|&key @ (site, _, id), job| {
        let forge = &state.sites[site].forge;
        let run = || forge.job(id).and_then(|job| forge.run(job.run));
        // A run that fails at startup ends without any event about its jobs.
        if job.left_at.is_none() && run().is_none_or(|run| run.status == RunStatus::Completed) {
            job.left_at = Some(now);
        }
        let is_recent = job.left_at.is_none_or(|at| now < at + REMEMBERED_FOR);
        if !is_recent {
            forgotten.push(key);
        }
        is_recent
    });
    forgotten.into_iter().for_each(|key| retries::pay_job_allowance(state, key));
}
