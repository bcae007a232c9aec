//! Everything that concerns one forge. Its methods are in the modules named for what they do.

use std::sync::Arc;

use muster_core::config::{Config, Forge};
use muster_core::runner::Namer;
use muster_core::time::Time;
use tokio::sync::Mutex;

use crate::access::AccessAnswers;
use crate::bucket::Bucket;
use crate::clock::Clock;
use crate::compute::Compute;
use crate::forge::Api;
use crate::scan::Memory;
use crate::secrets::SecretCache;
use crate::store::Table;
use crate::view::View;
use crate::{Deployment, Parts};

pub(crate) struct Dispatcher {
    pub config: Arc<Config>,
    pub api: Api,
    pub namer: Namer,
    pub table: Table,
    pub compute: Arc<dyn Compute>,
    pub bucket: Arc<dyn Bucket>,
    pub clock: Clock,
    pub access: AccessAnswers,
    pub view: Mutex<View>,
    /// Held by whoever is reading the table into the view.
    pub refreshing: Mutex<()>,
    /// As this instance's last scan left it.
    pub scan_memory: std::sync::Mutex<Option<Memory>>,
}

impl Dispatcher {
    pub fn new(
        config: &Arc<Config>,
        forge: &Forge,
        deployment: &Deployment,
        parts: &Parts,
        secrets: &Arc<SecretCache>,
    ) -> Self {
        Self {
            config: config.clone(),
            api: Api::new(
                forge.clone(),
                parts.transport.clone(),
                secrets.clone(),
                Some(parts.bucket.clone()),
                parts.clock,
                deployment.forge_timeout,
            ),
            namer: Namer::new(&deployment.id, &forge.name),
            table: Table { store: parts.store.clone(), forge: forge.name.clone(), clock: parts.clock },
            compute: parts.compute.clone(),
            bucket: parts.bucket.clone(),
            clock: parts.clock,
            access: AccessAnswers::default(),
            view: Mutex::default(),
            refreshing: Mutex::default(),
            scan_memory: std::sync::Mutex::default(),
        }
    }

    pub fn forge(&self) -> &Forge {
        &self.api.forge
    }

    pub fn name(&self) -> &str {
        &self.api.forge.name
    }

    pub fn now(&self) -> Time {
        self.clock.now()
    }
}
