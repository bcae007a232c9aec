//! The calls about VMs, and the life of each.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::api::{Error, Outcome, conflict, image_name, not_found, over_quota};
use super::images::VERSION;
use super::input::{self, RunMicrovm};
use super::{Guest, Microvms, State, VmHost};
use crate::aws::host::StopSignal;
use crate::aws::{epoch_seconds, lock, unique_id};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum VmState {
    Pending,
    Running,
    Terminating,
    Terminated,
}

#[derive(Clone, Debug)]
pub struct Vm {
    pub id: String,
    pub launch: RunMicrovm,
    pub state: VmState,
    pub reason: Option<String>,
    memory_mib: u64,
    started_at: Timestamp,
    visible_from: Timestamp,
    terminated_at: Option<Timestamp>,
    termination: watch::Sender<bool>,
}

impl Vm {
    fn is_visible(&self) -> bool {
        Timestamp::now() >= self.visible_from
    }

    fn summary(&self) -> Value {
        json!({
            "microvmId": self.id,
            "state": self.state,
            "imageArn": self.launch.image_identifier,
            "imageVersion": VERSION,
            "startedAt": epoch_seconds(self.started_at),
        })
    }

    fn description(&self) -> Value {
        let mut description = self.summary();
        description["endpoint"] = format!("{}.invalid", self.id).into();
        description["maximumDurationInSeconds"] = self.launch.maximum_duration_in_seconds.into();
        if let Some(reason) = &self.reason {
            description["stateReason"] = reason.as_str().into();
        }
        if let Some(at) = self.terminated_at {
            description["terminatedAt"] = epoch_seconds(at);
        }
        description
    }

    fn begin_terminating(&mut self, reason: &str) {
        if matches!(self.state, VmState::Pending | VmState::Running) {
            self.state = VmState::Terminating;
            self.reason = Some(reason.into());
            self.termination.send_replace(true);
        }
    }
}

impl State {
    pub(super) fn live_vms(&self) -> impl Iterator<Item = &Vm> {
        self.vms.iter().filter(|vm| vm.state != VmState::Terminated)
    }
}

impl Microvms {
    pub(super) fn run_vm(&self, body: &Value) -> Outcome {
        let launch: RunMicrovm = input::parse(body)?;
        let mut state = lock(&self.state);
        launch.check(&state.settings.connectors)?;
        if let Some(earlier) = state.vms.iter().find(|vm| vm.launch.client_token == launch.client_token) {
            let is_repeat = earlier.launch == launch;
            return if is_repeat {
                Ok(earlier.description())
            } else {
                Err(conflict("The token has been used"))
            };
        }
        let now = Timestamp::now();
        let recent = state.vms.iter().filter(|vm| now < vm.started_at + Duration::from_secs(1));
        if recent.count() >= state.settings.launches_per_second {
            return Err(Error(StatusCode::TOO_MANY_REQUESTS, "ThrottlingException", "Rate exceeded".into()));
        }
        let recipe = state.images.runnable(image_name(&launch.image_identifier)?)?.details.clone();
        if state.live_vms().map(|vm| vm.memory_mib).sum::<u64>() + recipe.memory_mib
            > state.settings.memory_quota_mib
        {
            return Err(over_quota("memory"));
        }
        let vm = Vm {
            id: format!("microvm-{}", unique_id()),
            launch,
            state: VmState::Pending,
            reason: None,
            memory_mib: recipe.memory_mib,
            started_at: now,
            visible_from: now + state.settings.visibility_delay,
            terminated_at: None,
            termination: watch::Sender::new(false),
        };
        let guest = Guest {
            vm_id: vm.id.clone(),
            recipe,
            role: vm.launch.execution_role_arn.clone(),
            payload: vm.launch.run_hook_payload.clone(),
            termination: StopSignal(vm.termination.subscribe()),
        };
        let description = vm.description();
        let life = self.clone().live(state.vms.len(), state.host.clone(), guest);
        state.vms.push(vm);
        state.spawn(life);
        Ok(description)
    }

    async fn live(self, position: usize, host: Arc<dyn VmHost>, guest: Guest) {
        let limit = {
            let vm = &mut lock(&self.state).vms[position];
            if vm.state == VmState::Pending {
                vm.state = VmState::Running;
            }
            Duration::from_secs(vm.launch.maximum_duration_in_seconds)
        };
        let outcome = tokio::time::timeout(limit, host.run(guest)).await;
        let vm = &mut lock(&self.state).vms[position];
        if let Err(reason) = outcome.unwrap_or_else(|_| Err("MicroVM exceeded maximum lifetime.".into())) {
            vm.begin_terminating(&reason);
        }
        vm.state = VmState::Terminated;
        vm.terminated_at = Some(Timestamp::now());
    }

    pub(super) fn get_vm(&self, id: &str) -> Outcome {
        let state = lock(&self.state);
        let vm = state.vms.iter().find(|vm| vm.id == id && vm.is_visible());
        vm.map(Vm::description).ok_or_else(|| not_found("MicroVM"))
    }

    pub(super) fn terminate_vm(&self, id: &str) -> Outcome {
        let mut state = lock(&self.state);
        let vm = state.vms.iter_mut().find(|vm| vm.id == id).ok_or_else(|| not_found("MicroVM"))?;
        vm.begin_terminating("Success.");
        Ok(json!({}))
    }

    /// The list has the VMs that have ended too.
    pub(super) fn list_vms(&self, image: Option<&str>) -> Vec<Value> {
        let is_listed =
            |vm: &&Vm| vm.is_visible() && image.is_none_or(|image| image == vm.launch.image_identifier);
        lock(&self.state).vms.iter().filter(is_listed).map(Vm::summary).collect()
    }
}
