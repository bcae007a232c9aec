//! What people do to runs.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::model::next;
use super::wire::whole_seconds;
use super::{Conclusion, Forge, Job, JobId, JobSpec, JobState, Kind, Run, RunId, RunSpec, RunStatus};

impl Forge {
    /// Start a run. Its jobs' ids are in [`Run::jobs`].
    pub fn push(&mut self, repo: &str, spec: RunSpec, now: Timestamp) -> RunId {
        let at = now - spec.age;
        let (id, created_at) = (next(&mut self.ids.run), whole_seconds(at));
        let status = spec.listed_as.unwrap_or(RunStatus::Queued);
        let obeys_limits = self.kind == Kind::GitHub;
        let repo = self.repo_mut(self.repo_id(repo));
        repo.runs.insert((created_at, id));
        repo.runs_by_status.entry(status).or_default().insert((created_at, id));
        let run = Run {
            id,
            repo: repo.id,
            attempt: 1,
            status,
            conclusion: None,
            created_at,
            updated_at: at,
            jobs: Vec::new(),
            earlier_jobs: Vec::new(),
            number: next(&mut repo.last_run_number),
            listed_as: spec.listed_as,
            tally: BTreeMap::new(),
            max_parallel: spec.max_parallel.filter(|_| obeys_limits),
            concurrency: spec.concurrency.filter(|_| obeys_limits),
            failed_at_startup: false,
        };
        self.runs.insert(id, run);
        for job in spec.jobs {
            self.add_job(id, job, at);
        }
        self.begin_attempt(id, at);
        id
    }

    /// Approve every job of the run that is waiting at a gate.
    pub fn approve(&mut self, run: RunId, now: Timestamp) {
        for job in self.jobs_in_state(run, |state| state == JobState::Waiting) {
            self.job_mut(job).shown_waiting_until = Some(now + self.settings.approval_lag);
            self.move_job(job, JobState::Queued, now);
            self.announce(job);
        }
    }

    /// A run that has completed cannot be cancelled, whatever state its jobs are in.
    pub fn cancel(&mut self, run: RunId, now: Timestamp) {
        if self.run(run).is_some_and(|run| run.status == RunStatus::Completed) {
            return;
        }
        for job in self.jobs_in_state(run, |state| state.conclusion().is_none()) {
            let silent = self.kind == Kind::Gitea && self.jobs[&job].state == JobState::Running;
            self.move_job(job, JobState::Done(Conclusion::Cancelled), now);
            if !silent {
                self.announce(job);
            }
        }
    }

    /// Run every job again: under new ids on GitHub, under the same on Gitea. Returns false, and does
    /// nothing, if the run is still live or is gone.
    pub fn rerun(&mut self, id: RunId, now: Timestamp) -> bool {
        let Some(run) = self.runs.get_mut(&id) else { return false };
        if run.status != RunStatus::Completed || self.repos[&run.repo].removed {
            return false;
        }
        run.attempt += 1;
        run.failed_at_startup = false;
        let jobs = run.jobs.clone();
        match self.kind {
            Kind::GitHub => {
                run.earlier_jobs.append(&mut run.jobs);
                run.tally.clear();
                for job in jobs {
                    self.add_job(id, JobSpec { finished: false, ..self.jobs[&job].spec.clone() }, now);
                }
            }
            Kind::Gitea => jobs.into_iter().for_each(|job| self.move_job(job, JobState::Blocked, now)),
        }
        self.begin_attempt(id, now);
        true
    }

    /// Start a queued job on one of the forge's own runners. Returns false if it is not queued.
    pub fn start_hosted(&mut self, job: JobId, now: Timestamp) -> bool {
        let queued = self.job(job).is_some_and(|job| job.state == JobState::Queued);
        if queued {
            let runner = next(&mut self.ids.runner);
            self.start_job(job, runner, format!("Hosted Agent {runner}"), now);
        }
        queued
    }

    /// End a running job, whoever runs it. Returns false if it is not running.
    pub fn finish_job(&mut self, id: JobId, conclusion: Conclusion, now: Timestamp) -> bool {
        let Some(job) = self.job(id).filter(|job| job.state == JobState::Running) else { return false };
        let run = job.run;
        self.move_job(id, JobState::Done(conclusion), now);
        self.announce(id);
        self.release_ready_jobs(run, now);
        true
    }

    /// Drop the runs that completed before `cutoff`, with their jobs, to bound a long simulation's memory.
    pub fn forget_finished(&mut self, cutoff: Timestamp) {
        let kept = self.finished_runs.split_off(&(cutoff, 0));
        for (_, id) in std::mem::replace(&mut self.finished_runs, kept) {
            let run = self.runs.remove(&id).expect("a finished run is forgotten once");
            for &job in run.earlier_jobs.iter().chain(&run.jobs) {
                self.unindex_job(job);
                self.jobs.remove(&job);
            }
            let repo = self.repo_mut(run.repo);
            repo.runs.remove(&(run.created_at, id));
            repo.runs_by_status.entry(run.status).or_default().remove(&(run.created_at, id));
        }
    }

    fn add_job(&mut self, run: RunId, spec: JobSpec, now: Timestamp) {
        let id = next(&mut self.ids.job);
        let run = self.runs.get_mut(&run).expect("jobs are added to a known run");
        let state = if spec.finished { JobState::Done(Conclusion::Success) } else { JobState::Blocked };
        let finished_at = spec.finished.then_some(now);
        let job = Job {
            id,
            run: run.id,
            repo: run.repo,
            state,
            attempt: if self.kind == Kind::GitHub { run.attempt } else { spec.finished.into() },
            spec,
            created_at: now,
            queued_at: finished_at,
            started_at: finished_at,
            completed_at: finished_at,
            runner: None,
            position: run.jobs.len(),
            shown_waiting_until: None,
            held: false,
        };
        run.jobs.push(id);
        *run.tally.entry(state).or_default() += 1;
        self.jobs.insert(id, job);
        self.index_job(id);
    }

    fn begin_attempt(&mut self, run: RunId, now: Timestamp) {
        self.join_concurrency_group(run);
        self.refresh_run(run, now);
        self.release_ready_jobs(run, now);
        if self.kind == Kind::Gitea {
            for job in self.jobs_in_state(run, |state| state == JobState::Blocked) {
                self.announce(job);
            }
        }
    }

    /// Release or skip the blocked jobs whose `needs` have ended. A skip can end another job's `needs`.
    fn release_ready_jobs(&mut self, run: RunId, now: Timestamp) {
        let mut look_again = self.runs[&run].tally.contains_key(&JobState::Blocked);
        while std::mem::take(&mut look_again) {
            for job in self.jobs_in_state(run, |state| state == JobState::Blocked) {
                match self.needs_succeeded(&self.jobs[&job]) {
                    Some(true) => self.release(job, now),
                    Some(false) => {
                        self.move_job(job, JobState::Done(Conclusion::Skipped), now);
                        self.announce(job);
                        look_again = true;
                    }
                    None => {}
                }
            }
        }
    }

    /// `None` until all of them have ended.
    fn needs_succeeded(&self, job: &Job) -> Option<bool> {
        let siblings = &self.runs[&job.run].jobs;
        job.spec.needs.iter().try_fold(true, |so_far, &position| {
            let conclusion = self.jobs[&siblings[position]].state.conclusion()?;
            Some(so_far && conclusion == Conclusion::Success)
        })
    }

    fn release(&mut self, job: JobId, now: Timestamp) {
        let gated = self.jobs[&job].spec.gated;
        self.move_job(job, if gated { JobState::Waiting } else { JobState::Queued }, now);
        if gated && self.kind == Kind::GitHub {
            // GitHub announces a gated job as queued before it notices the gate.
            self.announce_as(job, JobState::Queued);
        }
        self.announce(job);
    }

    pub(super) fn jobs_in_state(&self, run: RunId, wanted: impl Fn(JobState) -> bool) -> Vec<JobId> {
        let jobs = self.runs.get(&run).map_or(&[][..], |run| &run.jobs);
        jobs.iter().copied().filter(|job| wanted(self.jobs[job].state)).collect()
    }
}
