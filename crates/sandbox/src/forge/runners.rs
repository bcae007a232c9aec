//! These methods of the forge register runners, and let runners connect, take jobs and report results.

use jiff::{SignedDuration, Timestamp};

use super::model::{Presence, next};
use super::{Conclusion, Credential, Forge, Job, JobId, Kind, Runner, RunnerId, Scope, digest, uuid};

/// A forge waits this long for a silent runner before it fails the job.
const RUNNER_TIMEOUT: SignedDuration = SignedDuration::from_mins(10);

/// The registration was deleted, or never existed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gone;

impl Forge {
    /// Registers an ephemeral runner without the API, to stand for a foreign or leftover runner. It is
    /// offline until [`Forge::bring_online`] is called. `scope` is a name that [`Forge::scope`] accepts.
    pub fn add_runner(&mut self, scope: &str, name: &str, labels: &[&str]) -> RunnerId {
        let labels = labels.iter().map(|&label| label.to_owned()).collect();
        self.register(self.scope(scope), name.to_owned(), labels, true)
    }

    /// Returns what a runner needs to connect as this registration.
    pub fn credential_of(&self, id: RunnerId) -> Credential {
        let runner = &self.runners[&id];
        Credential {
            kind: self.kind,
            id,
            name: runner.name.clone(),
            address: self.settings.base_url.clone(),
            uuid: uuid(id),
            token: runner_token(id),
            labels: runner.labels.clone(),
            ephemeral: runner.ephemeral,
        }
    }

    /// Connects a runner with the credential that the API gave out. It stays online until [`Forge::vanish`].
    pub fn connect(&mut self, credential: &Credential) -> Result<RunnerId, Gone> {
        let id = self.identify(&credential.uuid, &credential.token)?;
        self.bring_online(id).map(|()| id)
    }

    pub fn bring_online(&mut self, id: RunnerId) -> Result<(), Gone> {
        let runner = self.runner_mut(id)?;
        runner.presence = Presence::Connected;
        runner.stalled_at = None;
        Ok(())
    }

    /// Gives the runner the longest-waiting job in its scope for which it has all the labels.
    pub fn fetch(&mut self, id: RunnerId, now: Timestamp) -> Result<Option<JobId>, Gone> {
        let runner = self.runners.get(&id).ok_or(Gone)?;
        let index = &self.scopes[&runner.scope];
        if runner.job.is_some() || runner.stalled_at == Some(index.queue_version) {
            return Ok(None);
        }
        let mut on_offer = index.queue.iter().map(|&(_, job)| job);
        let Some(job) = on_offer.find(|job| self.covers(runner, &self.jobs[job])) else { return Ok(None) };

        let scope = runner.scope;
        let name = runner.name.clone();
        let version = index.queue_version;
        let raced = index.last_claim.is_some_and(|claim| now.duration_since(claim).as_secs() < 1);
        if raced && self.settings.lost_wake_up {
            self.runner_mut(id)?.stalled_at = Some(version);
            return Ok(None);
        }
        self.index(scope).last_claim = Some(now);
        self.runner_mut(id)?.job = Some(job);
        self.start_job(job, id, name, now);
        Ok(Some(job))
    }

    /// Reports the runner's job as over, which removes an ephemeral runner. Returns [`Gone`] if the job was
    /// cancelled, or if Gitea was told to delete the runner.
    pub fn finish(&mut self, id: RunnerId, conclusion: Conclusion, now: Timestamp) -> Result<(), Gone> {
        if let Some(job) = self.runner_mut(id)?.job {
            self.finish_job(job, conclusion, now);
        }
        Ok(())
    }

    /// Ends the runner's process without telling the forge. The runner shows as offline a minute later, and
    /// its job, if any, fails after ten minutes.
    pub fn vanish(&mut self, id: RunnerId, now: Timestamp) {
        let Ok(runner) = self.runner_mut(id) else { return };
        if let Presence::Connected = runner.presence {
            runner.presence = Presence::LastSeen(now);
        }
        if let Some(job) = runner.job {
            self.orphaned_jobs.insert((now + RUNNER_TIMEOUT, job, id));
        }
    }

    /// Removes a registration, even a busy one. Its job continues on GitHub, but cannot be reported on Gitea.
    pub fn delete_runner(&mut self, id: RunnerId, now: Timestamp) {
        let Some(mut runner) = self.runners.remove(&id) else { return };
        if !runner.deleted {
            let index = self.index(runner.scope);
            index.runners.remove(&id);
            index.runner_names.remove(&runner.name);
        }
        match (runner.job, self.kind) {
            (None, _) => {}
            (Some(job), Kind::Gitea) => _ = self.orphaned_jobs.insert((now + RUNNER_TIMEOUT, job, id)),
            (Some(_), Kind::GitHub) => {
                runner.deleted = true;
                self.runners.insert(id, runner);
            }
        }
    }

    /// Fails the jobs whose runners have been silent for too long. Every request does this first.
    pub fn advance(&mut self, now: Timestamp) {
        while let Some(&(due, job, runner)) = self.orphaned_jobs.first().filter(|&&(due, ..)| due <= now) {
            self.orphaned_jobs.pop_first();
            // A Gitea rerun may have given the same job id to another runner since.
            if self.job(job).and_then(Job::runner_id) == Some(runner) {
                self.finish_job(job, Conclusion::Failure, due);
            }
        }
    }

    pub fn runner(&self, id: RunnerId) -> Option<&Runner> {
        self.runners.get(&id).filter(|runner| !runner.deleted)
    }

    /// Returns every registration, in every scope.
    pub fn runners(&self) -> impl Iterator<Item = &Runner> {
        self.runners.values().filter(|runner| !runner.deleted)
    }

    pub(super) fn register(
        &mut self,
        scope: Scope,
        name: String,
        labels: Vec<String>,
        ephemeral: bool,
    ) -> RunnerId {
        let id = next(&mut self.ids.runner);
        self.index(scope).runners.insert(id);
        if self.kind == Kind::GitHub {
            self.index(scope).runner_names.insert(name.clone(), id);
        }
        let runner = Runner {
            id,
            name,
            scope,
            labels,
            ephemeral,
            job: None,
            presence: Presence::NeverSeen,
            deleted: false,
            stalled_at: None,
        };
        self.runners.insert(id, runner);
        id
    }

    /// Authenticates a runner that calls over HTTP, and notes that it was heard from.
    pub(super) fn hear_from(&mut self, request: &super::wire::Incoming) -> Result<RunnerId, Gone> {
        let header = |name| request.header(name).ok_or(Gone);
        let id = self.identify(header("x-runner-uuid")?, header("x-runner-token")?)?;
        self.runner_mut(id)?.presence = Presence::LastSeen(request.now);
        Ok(id)
    }

    pub(super) fn free_runner(&mut self, id: RunnerId, now: Timestamp) {
        let Ok(runner) = self.runner_mut(id) else { return };
        runner.job = None;
        if runner.ephemeral {
            self.delete_runner(id, now);
        }
    }

    pub(super) fn runner_mut(&mut self, id: RunnerId) -> Result<&mut Runner, Gone> {
        self.runners.get_mut(&id).ok_or(Gone)
    }

    fn identify(&self, uuid: &str, token: &str) -> Result<RunnerId, Gone> {
        let id = uuid.rsplit('-').next().and_then(|digits| u64::from_str_radix(digits, 16).ok());
        id.filter(|&id| self.runners.contains_key(&id) && token == runner_token(id)).ok_or(Gone)
    }

    fn covers(&self, runner: &Runner, job: &Job) -> bool {
        let same = |ours: &String, wanted: &String| match self.kind {
            Kind::GitHub => ours.eq_ignore_ascii_case(wanted),
            Kind::Gitea => ours == wanted,
        };
        let in_group = self.kind == Kind::GitHub && matches!(runner.scope, Scope::Owner(_));
        if in_group && !self.settings.group_admits_public && !self.repos[&job.repo].private {
            return false;
        }
        job.spec.labels.iter().all(|wanted| runner.labels.iter().any(|ours| same(ours, wanted)))
    }
}

pub(super) fn runner_token(id: RunnerId) -> String {
    digest("runner", id)
}
