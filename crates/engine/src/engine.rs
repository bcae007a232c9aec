//! The engine, and what it is built from.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_core::config::Config;
use muster_core::time::seconds;

use crate::bucket::Bucket;
use crate::clock::Clock;
use crate::compute::Compute;
use crate::dispatcher::Dispatcher;
use crate::secrets::{SecretCache, SecretSource};
use crate::store::Store;
use crate::transport::Transport;

/// The outside world.
#[derive(Clone)]
pub struct Parts {
    pub store: Arc<dyn Store>,
    pub compute: Arc<dyn Compute>,
    pub bucket: Arc<dyn Bucket>,
    pub secrets: Arc<dyn SecretSource>,
    pub transport: Arc<dyn Transport>,
    pub clock: Clock,
}

/// Where the tasks' output goes.
#[derive(Clone, Debug)]
pub enum RunnerLogs {
    CloudWatch(String),
    /// One file for each task, named for its id.
    Directory(std::path::PathBuf),
}

#[derive(Clone, Debug)]
pub struct Deployment {
    /// Unique to one stack. It marks the runners and tasks that are ours.
    pub id: String,
    pub stack: String,
    pub runner_logs: Option<RunnerLogs>,
    /// For one try of a call to a forge.
    pub forge_timeout: Duration,
}

impl Deployment {
    /// GitHub gives up on a request after 10 seconds, and its answer then is worth having.
    pub const FORGE_TIMEOUT: Duration = seconds(12);

    pub fn new(id: impl Into<String>, stack: impl Into<String>) -> Self {
        Self { id: id.into(), stack: stack.into(), runner_logs: None, forge_timeout: Self::FORGE_TIMEOUT }
    }
}

/// One function instance. It holds only caches: any number can run at once, and any can die at any point.
pub struct Engine {
    pub config: Arc<Config>,
    pub deployment: Deployment,
    pub(crate) parts: Parts,
    pub(crate) secrets: Arc<SecretCache>,
    pub(crate) dispatchers: BTreeMap<String, Dispatcher>,
}

impl Engine {
    pub fn new(config: Arc<Config>, deployment: Deployment, parts: Parts) -> Self {
        let secrets = Arc::new(SecretCache::new(parts.secrets.clone(), parts.clock));
        let dispatchers = config
            .forges
            .iter()
            .map(|(name, forge)| {
                (name.clone(), Dispatcher::new(&config, forge, &deployment, &parts, &secrets))
            })
            .collect();
        Self { config, deployment, parts, secrets, dispatchers }
    }

    pub fn clock(&self) -> Clock {
        self.parts.clock
    }
}
