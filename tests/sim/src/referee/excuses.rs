//! What cannot be done while something is down. An outage excuses only the duties that depend on it, so a
//! webhook outage and a shortage of Spot capacity excuse nothing.

use muster_sandbox::forge::RepoId;

use crate::conditions::Outage::{self, DynamoDb, Ecs, Forges, Lambda, Registry, S3};
use crate::world::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Duty {
    Launch,
    /// Stop a task that never started.
    StopPendingTask,
    /// Stop a task whose runner has been online. Only the forge can prove that it has no job.
    StopStartedTask,
    /// Remove the registration of a task that has stopped, which only ECS can tell.
    Deregister,
    /// Delete the credential of a task that has started or stopped, which only ECS can tell.
    DeleteCredential,
    /// Take the runners away from a repository that is no longer allowed.
    Revoke,
}

impl Duty {
    fn depends_on(self) -> &'static [Outage] {
        match self {
            Self::Launch => &[Lambda, DynamoDb, Forges, S3, Ecs, Registry],
            Self::StopPendingTask => &[Lambda, DynamoDb, Ecs],
            Self::StopStartedTask | Self::Deregister => &[Lambda, DynamoDb, Ecs, Forges],
            Self::DeleteCredential => &[Lambda, DynamoDb, Ecs, S3],
            Self::Revoke => &[Lambda, DynamoDb, Forges],
        }
    }
}

impl State {
    pub(super) fn outage_excuses(&self, duty: Duty) -> bool {
        duty.depends_on().iter().any(|part| self.conditions.is_down(*part))
    }

    /// Whether the forge lets Muster's credential see and manage the repository's runners.
    pub(super) fn can_manage_runners(&self, site: usize, repo: RepoId) -> bool {
        let site = &self.sites[site];
        !site.forge.repo(repo).is_broken() && (!site.uses_app || site.forge.app_manages_runners(repo))
    }

    /// Whether a lasting fault of the repository's own keeps every runner from taking its jobs.
    pub(super) fn fault_prevents_running(&self, site: usize, id: RepoId) -> bool {
        let repo = self.sites[site].forge.repo(id);
        let misbehaviour = self.cluster.lasting_misbehaviours.get(&repo.full_name);
        misbehaviour.is_some_and(|misbehaviour| !misbehaviour.can_take_a_job())
            || repo.refuses_runners
            || !self.can_manage_runners(site, id)
    }
}
