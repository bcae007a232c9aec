//! Jobs that GitHub announces and lists as queued, but does not hand out yet: those beyond a matrix's
//! `max-parallel`, and those of a run that waits for its `concurrency` group. No webhook tells of their release.

use jiff::Timestamp;

use super::{Change, Event, Forge, JobId, JobState, RunId};

impl Forge {
    /// The run fails before it starts. It shows as completed, while its queued jobs stay queued for good and
    /// are given to nobody.
    pub fn fail_run_at_startup(&mut self, run: RunId, now: Timestamp) {
        self.run_mut(run).failed_at_startup = true;
        for job in self.jobs_in_state(run, |state| state == JobState::Queued) {
            self.unindex_job(job);
            self.job_mut(job).held = true;
            self.index_job(job);
        }
        self.refresh_run(run, now);
    }

    /// Offer as many of the run's held jobs as its limits allow.
    pub(super) fn offer_held_jobs(&mut self, id: RunId, now: Timestamp) {
        let run = &self.runs[&id];
        let line =
            run.concurrency.as_ref().and_then(|group| self.repos[&run.repo].concurrency_groups.get(group));
        if run.failed_at_startup || line.is_some_and(|line| line.first() != Some(&id)) {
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

    pub(super) fn join_concurrency_group(&mut self, id: RunId) {
        let run = &self.runs[&id];
        let Some(group) = run.concurrency.clone() else { return };
        self.repo_mut(run.repo).concurrency_groups.entry(group).or_default().push(id);
    }

    pub(super) fn leave_concurrency_group(&mut self, id: RunId, now: Timestamp) {
        let run = &self.runs[&id];
        let Some(group) = run.concurrency.clone() else { return };
        let line = self.repo_mut(run.repo).concurrency_groups.entry(group).or_default();
        line.retain(|waiting| *waiting != id);
        if let Some(&holder) = line.first() {
            self.offer_held_jobs(holder, now);
        }
    }
}
