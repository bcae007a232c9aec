//! The one place where a job changes state, and the indexes and run status that follow from it.

use jiff::Timestamp;

use super::{Change, Conclusion, Event, Forge, Job, JobId, JobState, Kind, Run, RunId, RunStatus, RunnerId};

impl Forge {
    pub(super) fn move_job(&mut self, id: JobId, state: JobState, now: Timestamp) {
        self.unindex_job(id);
        let kind = self.kind;
        let may_be_held = self.runs[&self.jobs[&id].run].may_hold_jobs();
        let job = self.job_mut(id);
        job.held = may_be_held && state == JobState::Queued;
        let previous = std::mem::replace(&mut job.state, state);
        if previous == JobState::Blocked && kind == Kind::GitHub {
            job.created_at = now;
        }
        let (run, runner) = (job.run, job.runner.as_ref().map(|&(runner, _)| runner));
        let change = match state {
            JobState::Blocked => {
                (job.queued_at, job.started_at, job.completed_at, job.runner) = (None, None, None, None);
                None
            }
            JobState::Waiting => Some(Change::Waiting),
            JobState::Queued => {
                job.queued_at = Some(now);
                Some(Change::Queued)
            }
            JobState::Running => {
                job.started_at = Some(now);
                runner.map(|runner| Change::Started { runner })
            }
            JobState::Done(conclusion) => {
                job.completed_at = Some(now);
                Some(Change::Finished(conclusion))
            }
        };
        self.events.extend(change.map(|change| Event { at: now, job: id, change }));
        self.index_job(id);
        if let (JobState::Running, Some(runner)) = (previous, runner) {
            self.free_runner(runner, now);
        }

        let tally = &mut self.run_mut(run).tally;
        *tally.entry(state).or_default() += 1;
        tally.entry(previous).and_modify(|count| *count -= 1);
        tally.retain(|_, count| *count > 0);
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
        self.announce(id);
    }

    pub(super) fn refresh_run(&mut self, id: RunId, now: Timestamp) {
        let jobs_touch_run = self.settings.jobs_touch_run;
        let run = self.run_mut(id);
        let (previous, status) = (run.status, derive_status(run));
        if status == previous {
            if jobs_touch_run && status != RunStatus::Completed {
                run.updated_at = now;
            }
            return;
        }
        let previous_update = std::mem::replace(&mut run.updated_at, now);
        run.status = status;
        // Conclusions are ordered so that the worst one is the run's.
        let worst = run.tally.keys().filter_map(|state| state.conclusion()).max();
        let worst = if run.failed_at_startup { Some(Conclusion::Failure) } else { worst };
        run.conclusion = worst.filter(|_| status == RunStatus::Completed);

        let (repo, key) = (run.repo, (run.created_at, id));
        let by_status = &mut self.repo_mut(repo).runs_by_status;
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
            if let Some(place) = place_in_queue(job) {
                index.queue.insert(place);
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
            if let Some(place) = place_in_queue(job) {
                index.queue.remove(&place);
            }
            if let Some(jobs) = index.jobs.get_mut(&job.state) {
                jobs.remove(&id);
            }
        }
    }

    pub(super) fn job_mut(&mut self, id: JobId) -> &mut Job {
        self.jobs.get_mut(&id).expect("a live job is never forgotten")
    }

    pub(super) fn run_mut(&mut self, id: RunId) -> &mut Run {
        self.runs.get_mut(&id).expect("a live run is never forgotten")
    }
}

fn place_in_queue(job: &Job) -> Option<(Timestamp, JobId)> {
    job.queued_at.filter(|_| job.is_on_offer()).map(|queued_at| (queued_at, job.id))
}

/// GitHub documents no rule. This one hides queued jobs in waiting and in-progress runs, as GitHub can.
fn derive_status(run: &Run) -> RunStatus {
    let states = || run.tally.keys();
    let all_ended = !run.jobs.is_empty() && states().all(|state| state.conclusion().is_some());
    if all_ended || run.failed_at_startup {
        RunStatus::Completed
    } else if let Some(status) = run.listed_as {
        status
    } else if run.tally.contains_key(&JobState::Waiting) {
        RunStatus::Waiting
    } else if states().any(|&state| state >= JobState::Running) {
        RunStatus::InProgress
    } else {
        RunStatus::Queued
    }
}
