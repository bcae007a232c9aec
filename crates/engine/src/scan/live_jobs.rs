//! The table's unfinished jobs at the start of a pass.

use std::collections::{BTreeMap, BTreeSet};

use muster_core::model::job::{Job, JobState};
use muster_core::model::records::Records;
use muster_core::model::repo::{Repo, ScopeId};

use super::inventory::key_of;

#[derive(Default)]
pub(super) struct LiveJobs {
    by_repo: BTreeMap<ScopeId, Vec<Job>>,
    /// These are the jobs whose end is sure to be noticed without the scan.
    pub watched: BTreeSet<u64>,
}

impl LiveJobs {
    pub fn new(records: &Records) -> Self {
        let mut live = Self::default();
        for job in records.jobs.values().filter(|job| job.state != JobState::Done) {
            let runner = job.runner.as_ref().and_then(|name| records.runners.get(name));
            let is_on_live_runner = runner.is_some_and(|runner| runner.holds_place());
            if job.state == JobState::Queued || (job.state == JobState::Running && is_on_live_runner) {
                live.watched.insert(job.id);
            }
            live.by_repo.entry(key_of(job.repo_id, &job.repo)).or_default().push(job.value.clone());
        }
        live
    }

    /// Returns a repository's jobs. `name` is needed to find the records that have no repository id.
    pub fn of(&self, key: ScopeId, name: &Repo) -> Vec<&Job> {
        let keys = BTreeSet::from([key, key_of(None, name)]);
        keys.iter().filter_map(|key| self.by_repo.get(key)).flatten().collect()
    }

    pub fn all(&self) -> impl Iterator<Item = &Job> {
        self.by_repo.values().flatten()
    }
}
