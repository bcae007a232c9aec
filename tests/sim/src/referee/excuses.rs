//! Decides which of Muster's duties an outage excuses. It excuses only those that depend on the part that is
//! down, so a webhook outage and a shortage of Spot capacity excuse nothing.

use muster_sandbox::forge::RepoId;

use crate::conditions::Conditions;
use crate::conditions::Outage::{self, DynamoDb, Ecs, Forges, Lambda, Registry, S3};
use crate::world::State;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Duty {
    Launch,
    /// Muster must stop a task that never started.
    StopPendingTask,
    /// Muster must stop a task whose runner has been online. Only the forge can prove that it has no job.
    StopStartedTask,
    /// Muster must remove a stopped task's registration. Only ECS can tell that the task has stopped.
    Deregister,
    /// Muster must delete a task's credential once ECS reports that the task has started or stopped.
    DeleteCredential,
    /// Muster must terminate a MicroVM. Only its report in the bucket tells whether it has started a runner.
    TerminateVm,
    /// Muster must delete a MicroVM's report once the VM has ended and its registration is gone.
    DeleteReport,
    DeleteImage,
    /// Muster must take the runners away from a repository that is no longer allowed.
    Revoke,
}

impl Duty {
    fn depends_on(self) -> &'static [Outage] {
        match self {
            Self::Launch => &[Lambda, DynamoDb, Forges, S3, Ecs, Registry],
            Self::StopPendingTask => &[Lambda, DynamoDb, Ecs],
            Self::StopStartedTask | Self::Deregister => &[Lambda, DynamoDb, Ecs, Forges],
            Self::DeleteCredential => &[Lambda, DynamoDb, Ecs, S3],
            Self::TerminateVm | Self::DeleteReport => &[Lambda, DynamoDb, Ecs, Forges, S3],
            Self::DeleteImage => &[Lambda, DynamoDb, Ecs],
            Self::Revoke => &[Lambda, DynamoDb, Forges],
        }
    }

    pub fn is_excused(self, conditions: &Conditions) -> bool {
        self.depends_on().iter().any(|part| conditions.is_down(*part))
    }
}

/// Whether a lasting fault of the repository's own keeps every runner from taking its jobs.
pub(super) fn fault_prevents_running(state: &State, site: usize, id: RepoId) -> bool {
    let repo = state.sites[site].forge.repo(id);
    let misbehaviour = state.misbehaviours.lasting.get(&repo.full_name);
    misbehaviour.is_some_and(|misbehaviour| !misbehaviour.can_take_a_job())
        || repo.refuses_runners
        || !state.sites[site].can_manage_runners(id)
}
