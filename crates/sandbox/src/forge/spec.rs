//! A spec describes a repository, run or job for the forge to create.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::SignedDuration;

use super::RunStatus;

/// A repository to create, by default private and owned by an organisation. A full name converts into one.
#[derive(Clone, Debug)]
pub struct RepoSpec {
    pub(super) full_name: String,
    pub(super) private: bool,
    pub(super) personal: bool,
}

impl RepoSpec {
    pub fn new(full_name: &str) -> Self {
        Self { full_name: full_name.to_owned(), private: true, personal: false }
    }

    pub fn public(self) -> Self {
        Self { private: false, ..self }
    }

    /// Makes the owner a user instead of an organisation, if the owner is new.
    pub fn personal(self) -> Self {
        Self { personal: true, ..self }
    }
}

impl From<&str> for RepoSpec {
    fn from(full_name: &str) -> Self {
        Self::new(full_name)
    }
}

#[derive(Clone, Debug)]
pub struct JobSpec {
    pub name: String,
    pub labels: Arc<[String]>,
    pub(super) needs: Vec<usize>,
    pub(super) gated: bool,
    pub(super) finished: bool,
    pub(super) withheld: bool,
    pub(super) steps: Vec<String>,
    pub(super) vars: BTreeMap<String, String>,
}

impl JobSpec {
    pub fn new(name: impl Into<String>, labels: &[&str]) -> Self {
        Self {
            name: name.into(),
            labels: labels.iter().map(|&label| label.to_owned()).collect(),
            needs: Vec::new(),
            gated: false,
            finished: false,
            withheld: false,
            steps: Vec::new(),
            vars: BTreeMap::new(),
        }
    }

    /// Sets the job's shell scripts, which only GitHub's real runner runs.
    pub fn steps(self, scripts: &[&str]) -> Self {
        Self { steps: scripts.iter().map(|&script| script.to_owned()).collect(), ..self }
    }

    /// Adds an entry to the `vars` context.
    pub fn var(mut self, name: &str, value: &str) -> Self {
        self.vars.insert(name.to_owned(), value.to_owned());
        self
    }

    /// Makes the job wait for the jobs at these positions in the run.
    pub fn needs(self, positions: impl IntoIterator<Item = usize>) -> Self {
        Self { needs: positions.into_iter().collect(), ..self }
    }

    /// Makes the job wait for [`Forge::approve`](super::Forge::approve).
    pub fn gated(self) -> Self {
        Self { gated: true, ..self }
    }

    /// Marks the job as having succeeded before the run appears, so it causes no delivery and no event.
    pub fn finished(self) -> Self {
        Self { finished: true, ..self }
    }

    /// Keeps the job from every runner, although it is listed as queued.
    pub fn withheld(self) -> Self {
        Self { withheld: true, ..self }
    }
}

#[derive(Clone, Debug, Default)]
pub struct RunSpec {
    pub(super) jobs: Vec<JobSpec>,
    pub(super) age: SignedDuration,
    pub(super) listed_as: Option<RunStatus>,
    pub(super) max_parallel: Option<usize>,
    pub(super) concurrency: Option<String>,
}

impl RunSpec {
    pub fn new(jobs: impl IntoIterator<Item = JobSpec>) -> Self {
        Self { jobs: jobs.into_iter().collect(), ..Self::default() }
    }

    pub fn matrix(size: usize, labels: &[&str]) -> Self {
        let shard = JobSpec::new("", labels);
        Self::new((1..=size).map(|number| JobSpec { name: format!("shard ({number})"), ..shard.clone() }))
    }

    /// Describes a run with no jobs, which stays queued for ever and cannot be cancelled.
    pub fn ghost() -> Self {
        Self::default()
    }

    pub fn job(mut self, job: JobSpec) -> Self {
        self.jobs.push(job);
        self
    }

    /// Marks the first `count` jobs as having already succeeded.
    pub fn first_finished(mut self, count: usize) -> Self {
        self.jobs.iter_mut().take(count).for_each(|job| job.finished = true);
        self
    }

    /// Makes the run look as if it was pushed `age` ago.
    pub fn backdated(self, age: SignedDuration) -> Self {
        Self { age, ..self }
    }

    /// Makes GitHub hand out at most `n` jobs at a time, though all show as queued. Gitea ignores the limit.
    pub fn max_parallel(self, n: usize) -> Self {
        Self { max_parallel: Some(n), ..self }
    }

    /// Makes GitHub hold back the run's jobs, though they show as queued, until the repository's earlier runs
    /// in `group` have ended. Gitea 1.25 ignores the group.
    pub fn concurrency(self, group: &str) -> Self {
        Self { concurrency: Some(group.to_owned()), ..self }
    }

    /// Makes the run show `status` until it completes, whatever its jobs are doing.
    pub fn listed_as(self, status: RunStatus) -> Self {
        Self { listed_as: Some(status), ..self }
    }
}
