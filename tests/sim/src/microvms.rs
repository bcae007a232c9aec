//! The calls that run, describe, list and terminate MicroVMs. The `task` module runs each VM's guest.

use async_trait::async_trait;
use muster_core::model::runner::Cause;
use muster_core::time::Time;
use muster_engine::error::Result;
use muster_engine::ports::compute::Launch;
use muster_engine::ports::microvms::{Microvms, Vm, VmLaunch, VmState};
use muster_sandbox::cluster::Receipt;
use serde_json::Value;

use crate::ecs::{SimTask, TaskId, is_throttled, request_stop, start_task};
use crate::link::{Fault, Link, Service};
use crate::referee;
use crate::world::State;

const LAUNCHES_PER_SECOND: usize = 5;
const RUN: &str = "lambda:RunMicrovm";

#[derive(Clone, Debug)]
pub(crate) struct VmDetails {
    pub image: String,
    pub credential_key: String,
    pub report_key: String,
    /// Whether the guest has written its exit code.
    pub has_reported_its_end: bool,
    /// Why the service has ended the VM by itself, if it has.
    pub failure: Option<&'static str>,
}

pub(crate) fn vm_id(id: TaskId) -> String {
    format!("microvm-{id}")
}

fn find<'a>(state: &'a State, vm_id: &str) -> Option<&'a SimTask> {
    state.cluster.tasks.get(&vm_id.strip_prefix("microvm-")?.parse().ok()?).filter(|task| task.vm.is_some())
}

pub(crate) fn live_vms_of<'a>(state: &'a State, image: &'a str) -> impl Iterator<Item = &'a SimTask> {
    state.cluster.live().filter(move |task| task.vm.as_ref().is_some_and(|vm| vm.image == image))
}

/// Returns the VM as the service describes it, which says nothing of its guest.
fn describe(state: &State, task: &SimTask) -> Option<Vm> {
    let vm = task.vm.as_ref().filter(|_| task.is_visible(state.clock.now().timestamp()))?;
    let state = if task.is_stopped() {
        VmState::Terminated
    } else if task.stop_reason.is_some() || vm.failure.is_some() {
        VmState::Terminating
    } else {
        VmState::Live
    };
    Some(Vm {
        id: vm_id(task.number),
        image: vm.image.clone(),
        state,
        launched_at: task.launched_at,
        ended_at: task.stopped_at.map(Time::from),
        reason: vm.failure.map(String::from),
    })
}

fn refused(cause: Cause, message: &'static str) -> Launch {
    Launch::Refused(cause, Fault::Refuse(message).into_error(RUN, "muster"))
}

fn run(state: &mut State, site: usize, launch: VmLaunch<'_>) -> Launch {
    let VmLaunch { runner, image, credential_key, report_key } = launch;
    if is_throttled(&mut state.run_vm_calls, LAUNCHES_PER_SECOND, state.clock.now()) {
        return refused(Cause::Throttled, "ThrottlingException: Rate exceeded");
    }
    if let Some(Ok(id)) = state.cluster.receipts.get(&runner.name).map(|receipt| receipt.outcomes[0]) {
        return Launch::Started(vm_id(id));
    }
    if state.images.runnable(image).is_err() {
        return refused(Cause::Config, "ResourceNotFoundException: Image not found");
    }
    if let Some(quota) = state.conditions.memory_quota_mib {
        let vms = state.cluster.live().filter(|task| task.vm.is_some());
        if vms.map(|task| task.runner.size.memory_mib).sum::<u32>() + runner.size.memory_mib > quota {
            return refused(Cause::Quota, "ServiceQuotaExceededException: The quota on memory is used up");
        }
    }
    let vm = VmDetails {
        image: image.into(),
        credential_key: credential_key.into(),
        report_key: report_key.into(),
        has_reported_its_end: false,
        failure: None,
    };
    let id = start_task(state, site, runner, Some(vm)).expect("Fargate's limits do not apply to a MicroVM");
    let receipt = Receipt { request: Value::Null, outcomes: vec![Ok(id)], at: state.clock.now().timestamp() };
    state.cluster.receipts.insert(runner.name.clone(), receipt);
    Launch::Started(vm_id(id))
}

#[async_trait]
impl Microvms for Link {
    async fn run(&self, launch: VmLaunch<'_>) -> Launch {
        let forge = launch.report_key.split('/').nth(1).expect("a report's key has its forge");
        let site = self.world.state().site_named(forge);
        let describe = || format!("{RUN} {}", launch.runner.pool);
        let outcome = match self.call(Service::Microvms, describe, |state| run(state, site, launch)).await {
            Ok(outcome) => outcome,
            Err(Fault::Refuse(message)) => refused(Cause::Config, message),
            Err(fault) => Launch::Unknown(fault.into_error(RUN, "muster")),
        };
        if let Launch::Refused(cause, _) = &outcome {
            referee::judge_refused_launch(
                &mut self.world.state(),
                site,
                launch.runner,
                *cause == Cause::Throttled,
            );
        }
        outcome
    }

    async fn get(&self, id: &str) -> Result<Option<Vm>> {
        self.aws(Service::Microvms, "lambda:GetMicrovm", id, |state| describe(state, find(state, id)?)).await
    }

    async fn list(&self, image: &str) -> Result<Vec<Vm>> {
        self.aws(Service::Microvms, "lambda:ListMicrovms", image, |state| {
            let vms = live_vms_of(state, image).filter_map(|task| describe(state, task));
            vms.filter(|vm| vm.state == VmState::Live).collect()
        })
        .await
    }

    async fn terminate(&self, id: &str) -> Result<()> {
        self.aws(Service::Microvms, "lambda:TerminateMicrovm", id, |state| {
            if let Some(number) = find(state, id).map(|task| task.number) {
                request_stop(state, number, "TerminateMicrovm");
            }
        })
        .await
    }
}
