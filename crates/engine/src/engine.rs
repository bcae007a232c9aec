//! The engine of one function instance. Its handlers are in `handlers`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_core::config::Config;
use muster_core::timing::FORGE_CALL_TIMEOUT;

use crate::Ports;
use crate::ports::clock::Clock;
use crate::ports::compute::TaskLogs;
use crate::ports::secrets::SecretCache;
use crate::services::ForgeServices;

#[derive(Clone, Debug)]
pub struct Deployment {
    /// The id is unique to one stack, and marks the runners and tasks that are ours.
    pub id: String,
    pub stack: String,
    pub runner_logs: Option<Arc<dyn TaskLogs>>,
    /// The time limit for one try of a call to a forge.
    pub forge_timeout: Duration,
}

impl Deployment {
    pub fn new(id: impl Into<String>, stack: impl Into<String>) -> Self {
        Self { id: id.into(), stack: stack.into(), runner_logs: None, forge_timeout: FORGE_CALL_TIMEOUT }
    }
}

/// One function instance. It holds only caches: any number can run at once, and any can die at any point.
pub struct Engine {
    pub config: Arc<Config>,
    pub deployment: Deployment,
    clock: Clock,
    pub(crate) secrets: Arc<SecretCache>,
    pub(crate) forges: BTreeMap<String, ForgeServices>,
}

impl Engine {
    pub fn new(config: Arc<Config>, deployment: Deployment, ports: Ports) -> Self {
        let secrets = Arc::new(SecretCache::new(ports.secrets.clone(), ports.clock));
        let forges = config
            .forges
            .iter()
            .map(|(name, forge)| {
                (name.clone(), ForgeServices::new(&config, forge, &deployment, &ports, &secrets))
            })
            .collect();
        Self { config, deployment, clock: ports.clock, secrets, forges }
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }
}
