//! This stand-in for Lambda MicroVMs has images and VMs, which a [`VmHost`] builds and runs.
//!
//! Like the service, it sends no events, keeps no exit code, and lets a VM go on until it is terminated or reaches its
//! maximum duration.

mod api;
mod host;
mod images;
mod input;
mod vms;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::StatusCode;
use serde::Serialize;
use serde_json::Value;
use tokio::task::JoinSet;

pub(super) use self::api::{PATH_PREFIX, Request};
pub use self::host::{Guest, Recipe, VmHost};
pub use self::vms::{Vm, VmState};
use super::lock;
use super::s3::S3;
use crate::faults::Fault;
use crate::images::{Images, Status};

#[derive(Clone, Debug)]
pub struct Settings {
    /// A Region without the service answers every call with a 403 that has no message.
    pub is_served: bool,
    /// The limit on the baseline memory of all VMs that have not ended.
    pub memory_quota_mib: u64,
    pub launches_per_second: usize,
    /// A new VM is unknown to GetMicrovm and ListMicrovms for this long.
    pub visibility_delay: Duration,
    /// The ARNs of the account's own network connectors.
    pub connectors: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            is_served: true,
            memory_quota_mib: 400 * 1024,
            launches_per_second: 5,
            visibility_delay: Duration::ZERO,
            connectors: Vec::new(),
        }
    }
}

/// A request and its reply as they were on the wire, for a check against the service's published model.
#[derive(Clone, Debug, Serialize)]
pub struct Exchange {
    pub method: String,
    pub uri: String,
    pub request: Value,
    pub status: u16,
    pub error_type: Option<&'static str>,
    pub reply: Value,
}

#[derive(Clone)]
pub struct Microvms {
    state: Arc<Mutex<State>>,
    s3: Arc<S3>,
}

struct State {
    settings: Settings,
    host: Arc<dyn VmHost>,
    images: Images<Arc<Recipe>>,
    vms: Vec<Vm>,
    exchanges: Vec<Exchange>,
    /// The futures that drive the builds and the VMs. The field is `None` once the sandbox has ended.
    lives: Option<JoinSet<()>>,
}

impl State {
    fn spawn(&mut self, life: impl Future<Output = ()> + Send + 'static) {
        self.lives.as_mut().map(|lives| lives.spawn(life));
    }
}

impl Microvms {
    pub(super) fn new(s3: Arc<S3>) -> Self {
        let state = State {
            settings: Settings::default(),
            host: Arc::new(host::Idle),
            images: Images::default(),
            vms: Vec::new(),
            exchanges: Vec::new(),
            lives: Some(JoinSet::new()),
        };
        Self { state: Arc::new(Mutex::new(state)), s3 }
    }

    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut lock(&self.state).settings);
    }

    pub fn set_image_quota(&self, images: usize) {
        lock(&self.state).images.quota = images;
    }

    /// Sets what builds and runs from now on. At first every build succeeds, and VMs do nothing.
    pub fn set_host(&self, host: Arc<dyn VmHost>) {
        lock(&self.state).host = host;
    }

    /// Returns every VM, oldest first, including those that have ended.
    pub fn vms(&self) -> Vec<Vm> {
        lock(&self.state).vms.clone()
    }

    /// Returns the name and the status of each image.
    pub fn images(&self) -> Vec<(String, Status)> {
        lock(&self.state)
            .images
            .all
            .iter()
            .map(|(name, image)| (name.clone(), image.status.clone()))
            .collect()
    }

    pub fn exchanges(&self) -> Vec<Exchange> {
        lock(&self.state).exchanges.clone()
    }

    pub(super) fn close(&self) -> Option<JoinSet<()>> {
        lock(&self.state).lives.take()
    }
}

/// Returns the fault of a Region that has no room for a VM.
pub fn capacity_failure() -> Fault {
    let headers = [("x-amzn-errortype", "InsufficientCapacityException")];
    Fault::reply(StatusCode::INTERNAL_SERVER_ERROR, &headers, r#"{"message":"Insufficient capacity"}"#)
}
