//! These methods of the forge create runs and jobs, and move them from state to state.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::model::next;
use super::webhooks::{announce, announce_as};
use super::wire::whole_seconds;
use super::{
    Change, Conclusion, Event, Forge, Job, JobId, JobSpec, JobState, Kind, Run, RunId, RunSpec, RunStatus,
    RunnerId,
};

impl Forge {
    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values()
    }

    pub fn run(&self, id: RunId) -> Option<&Run> {
        self.runs.get(&id)
    }

    /// Starts a run. Its jobs' ids are in [`Run::jobs`].
    pub fn push(&mut self, repo: &str, spec: RunSpec, now: Timestamp) -> RunId {
        let at = now - spec.age;
        let id = next(&mut self.ids.run);
        let created_at = whole_seconds(at);
        let status = spec.listed_as.unwrap_or(RunStatus::Queued);
        let obeys_limits = self.kind == Kind::GitHub;
        let repo = self.repo_id(repo);
        let repo = &mut self.repos[&repo];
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

    /// Approves every job of the run that is waiting at a gate.
    pub fn approve(&mut self, run: RunId, now: Timestamp) {
        for job in self.jobs_in_state(run, |state| state == JobState::Waiting) {
            self.job_mut(job).shown_waiting_until = Some(now + self.settings.approval_lag);
            self.move_job(job, JobState::Queued, now);
            announce(self, job);
        }
    }

    /// Cancels a run's live jobs. A completed run cannot be cancelled, whatever state its jobs are in.
    pub fn cancel(&mut self, run: RunId, now: Timestamp) {
        if self.run(run).is_some_and(|run| run.status == RunStatus::Completed) {
            return;
        }
        for job in self.jobs_in_state(run, |state| state.conclusion().is_none()) {
            let silent = self.kind == Kind::Gitea && self.jobs[&job].state == JobState::Running;
            self.move_job(job, JobState::Done(Conclusion::Cancelled), now);
            if !silent {
                announce(self, job);
            }
        }
    }

    /// Runs every job again, under new ids on GitHub and the same ids on Gitea. Returns false, and does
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

    /// Fails the run before it starts. The run shows as completed, while its queued jobs stay queued for ever
    /// and no runner gets them.
    pub fn fail_run_at_startup(&mut self, run: RunId, now: Timestamp) {
        self.run_mut(run).failed_at_startup = true;
        for job in self.jobs_in_state(run, |state| state == JobState::Queued) {
            self.unindex_job(job);
            self.job_mut(job).held = true;
            self.index_job(job);
        }
        self.refresh_run(run, now);
    }

    /// Starts a queued job on one of the forge's own runners. Returns false if it is not queued.
    pub fn start_hosted(&mut self, job: JobId, now: Timestamp) -> bool {
        let queued = self.job(job).is_some_and(|job| job.state == JobState::Queued);
        if queued {
            let runner = next(&mut self.ids.runner);
            self.start_job(job, runner, format!("Hosted Agent {runner}"), now);
        }
        queued
    }

    /// Ends a running job, whoever runs it. Returns false if it is not running.
    pub fn finish_job(&mut self, id: JobId, conclusion: Conclusion, now: Timestamp) -> bool {
        let Some(job) = self.job(id).filter(|job| job.state == JobState::Running) else { return false };
        let run = job.run;
        self.move_job(id, JobState::Done(conclusion), now);
        announce(self, id);
        self.release_ready_jobs(run, now);
        true
    }

    /// Drops the runs that completed before `cutoff`, with their jobs, to bound a long simulation's memory.
    pub fn forget_finished(&mut self, cutoff: Timestamp) {
        let kept = self.finished_runs.split_off(&(cutoff, 0));
        for (_, id) in std::mem::replace(&mut self.finished_runs, kept) {
            let run = self.runs.remove(&id).expect("a finished run is forgotten once");
            for &job in run.earlier_jobs.iter().chain(&run.jobs) {
                self.unindex_job(job);
                self.jobs.remove(&job);
            }
            let repo = &mut self.repos[&run.repo];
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
                announce(self, job);
            }
        }
    }

    /// Releases or skips the blocked jobs whose `needs` have ended. Skipping a job can unblock another.
    fn release_ready_jobs(&mut self, run: RunId, now: Timestamp) {
        let mut look_again = self.runs[&run].tally.contains_key(&JobState::Blocked);
        while std::mem::take(&mut look_again) {
            for job in self.jobs_in_state(run, |state| state == JobState::Blocked) {
                match self.needs_succeeded(&self.jobs[&job]) {
                    Some(true) => self.release(job, now),
                    Some(false) => {
                        self.move_job(job, JobState::Done(Conclusion::Skipped), now);
                        announce(self, job);
                        look_again = true;
                    }
                    None => {}
                }
            }
        }
    }

    /// Returns whether all of the job's `needs` succeeded, or returns `None` while one has not ended.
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
            announce_as(self, job, JobState::Queued);
        }
        announce(self, job);
    }
}

/// These methods change a job's state, and keep everything that depends on it in step.
impl Forge {
    /// Changes a job's state, and updates the indexes, the runner and the run. All state changes go here.
    fn move_job(&mut self, id: JobId, state: JobState, now: Timestamp) {
        self.unindex_job(id);
        let kind = self.kind;
        let run = self.jobs[&id].run;
        let may_be_held = self.runs[&run].may_hold_jobs();
        let job = self.job_mut(id);
        let previous = job.state;
        let runner = job.runner_id();
        job.held = may_be_held && state == JobState::Queued;
        if previous == JobState::Blocked && kind == Kind::GitHub {
            job.created_at = now;
        }
        if let Some(change) = job.enter(state, now) {
            self.events.push(Event { at: now, job: id, change });
        }
        self.index_job(id);
        if let (JobState::Running, Some(runner)) = (previous, runner) {
            self.free_runner(runner, now);
        }
        self.run_mut(run).recount(previous, state);
        self.refresh_run(run, now);
        if may_be_held {
            self.offer_held_jobs(run, now);
        }
    }

    pub(super) fn start_job(&mut self, id: JobId, runner: RunnerId, runner_name: String, now: Timestamp) {
        let counts_pick_ups = self.kind == Kind::Gitea;
        let job = self.job_mut(id);
        job.runner = Some((runner, runner_name));
        job.attempt += u32::from(counts_pick_ups);
        self.move_job(id, JobState::Running, now);
        announce(self, id);
    }

    fn refresh_run(&mut self, id: RunId, now: Timestamp) {
        let run = self.run_mut(id);
        let previous = run.status;
        let status = run.derive_status();
        if status == previous {
            // GitHub may not change `updated_at` when a job changes, so here only a new run status does.
            return;
        }
        let previous_update = std::mem::replace(&mut run.updated_at, now);
        run.status = status;
        run.conclusion = run.derive_conclusion().filter(|_| status == RunStatus::Completed);

        let repo = run.repo;
        let key = (run.created_at, id);
        let by_status = &mut self.repos[&repo].runs_by_status;
        by_status.entry(previous).or_default().remove(&key);
        by_status.entry(status).or_default().insert(key);
        self.finished_runs.remove(&(previous_update, id));
        if status == RunStatus::Completed {
            self.finished_runs.insert((now, id));
            self.leave_concurrency_group(id, now);
        }
    }

    pub(super) fn index_job(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        for scope in self.repos[&job.repo].scopes() {
            let index = self.scopes.entry(scope).or_default();
            if let Some(key) = job.queue_key() {
                index.queue.insert(key);
                index.queue_version += 1;
            }
            if self.kind == Kind::Gitea {
                index.jobs.entry(job.state).or_default().insert(id);
            }
        }
    }

    pub(super) fn unindex_job(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        for scope in self.repos[&job.repo].scopes() {
            let index = self.scopes.entry(scope).or_default();
            if let Some(key) = job.queue_key() {
                index.queue.remove(&key);
            }
            if let Some(jobs) = index.jobs.get_mut(&job.state) {
                jobs.remove(&id);
            }
        }
    }

    fn jobs_in_state(&self, run: RunId, wanted: impl Fn(JobState) -> bool) -> Vec<JobId> {
        let jobs = self.runs.get(&run).map_or(&[][..], |run| &run.jobs);
        jobs.iter().copied().filter(|job| wanted(self.jobs[job].state)).collect()
    }

    fn job_mut(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("a live job is never forgotten")
    }

    fn run_mut(&mut self, id: RunId) -> &mut Run {
        self.runs.get_mut(&id).expect("a live run is never forgotten")
    }
}

/// GitHub announces and lists some jobs as queued, but holds them back: those beyond a matrix's
/// `max-parallel`, and those of a run that waits for its `concurrency` group. A release sends no webhook.
impl Forge {
    /// Offers as many of the run's held jobs as its limits allow.
    fn offer_held_jobs(&mut self, id: RunId, now: Timestamp) {
        let run = &self.runs[&id];
        let members =
            run.concurrency.as_ref().and_then(|group| self.repos[&run.repo].concurrency_groups.get(group));
        if run.failed_at_startup || members.is_some_and(|members| members.first() != Some(&id)) {
            return;
        }
        let jobs = || run.jobs.iter().map(|job| &self.jobs[job]);
        let active = jobs().filter(|job| job.is_on_offer() || job.state == JobState::Running).count();
        let room = run.max_parallel.map_or(usize::MAX, |limit| limit.saturating_sub(active));
        let released: Vec<JobId> = jobs().filter(|job| job.held).take(room).map(|job| job.id).collect();
        for job in released {
            self.job_mut(job).held = false;
            self.index_job(job);
            self.note_offer(job, now);
        }
    }

    pub(super) fn note_offer(&mut self, job: JobId, now: Timestamp) {
        if self.jobs[&job].is_on_offer() {
            self.events.push(Event { at: now, job, change: Change::Offered });
        }
    }

    fn join_concurrency_group(&mut self, id: RunId) {
        let run = &self.runs[&id];
        let Some(group) = run.concurrency.clone() else { return };
        self.repos[&run.repo].concurrency_groups.entry(group).or_default().push(id);
    }

    fn leave_concurrency_group(&mut self, id: RunId, now: Timestamp) {
        let run = &self.runs[&id];
        let Some(group) = run.concurrency.clone() else { return };
        let members = self.repos[&run.repo].concurrency_groups.entry(group).or_default();
        members.retain(|waiting| *waiting != id);
        if let Some(&holder) = members.first() {
            self.offer_held_jobs(holder, now);
        }
    }
}
