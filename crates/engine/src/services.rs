//! Builds the parts that serve one forge, and gives each of them only what it uses.

use std::sync::Arc;

use muster_core::config::{Config, Forge};
use muster_core::model::runner::RunnerNames;

use crate::backends::Backends;
use crate::context::ForgeContext;
use crate::control::{AccessChecker, Auditor, ControlLoop, Executor, Janitor, Launcher, TaskTracker};
use crate::forge::Api;
use crate::microvm::{ImageKeeper, ImageNames, StrayFinder, Upkeep, VmCompute};
use crate::ports::secrets::SecretCache;
use crate::ports::store::Table;
use crate::records::RecordStore;
use crate::scan::Scanner;
use crate::scheduled::ScheduledRun;
use crate::webhook::Intake;
use crate::{Deployment, Ports};

/// The parts that the handlers and the operator commands call.
pub(crate) struct ForgeServices {
    pub context: Arc<ForgeContext>,
    pub api: Arc<Api>,
    pub records: Arc<RecordStore>,
    pub tasks: Arc<TaskTracker>,
    pub janitor: Arc<Janitor>,
    pub upkeep: Arc<Upkeep>,
    pub intake: Intake,
    pub control_loop: ControlLoop,
    pub scheduled_run: ScheduledRun,
}

impl ForgeServices {
    pub fn new(
        config: &Arc<Config>,
        forge: &Forge,
        deployment: &Deployment,
        ports: &Ports,
        secrets: &Arc<SecretCache>,
    ) -> Self {
        let Ports { store, compute, microvms, image_builder, bucket, transport, clock, .. } = ports.clone();
        let runner_names = RunnerNames::new(&deployment.id, &forge.name);
        let context =
            Arc::new(ForgeContext { config: config.clone(), forge: forge.clone(), runner_names, clock });
        let timeout = deployment.forge_timeout;
        let api = Arc::new(Api::new(
            forge.clone(),
            transport,
            secrets.clone(),
            Some(bucket.clone()),
            clock,
            timeout,
        ));
        let table = Table { store, forge: forge.name.clone(), clock };
        let records = Arc::new(RecordStore::new(context.clone(), api.clone(), table));

        let access = Arc::new(AccessChecker::new(context.clone(), api.clone(), records.clone()));
        let backends = Arc::new(Backends::new(
            context.clone(),
            bucket.clone(),
            compute,
            VmCompute::new(&forge.name, ports),
        ));
        let tasks = Arc::new(TaskTracker::new(context.clone(), records.clone(), backends.clone()));
        let janitor = Arc::new(Janitor::new(
            context.clone(),
            api.clone(),
            records.clone(),
            access.clone(),
            tasks.clone(),
            backends.clone(),
            bucket.clone(),
        ));
        let launcher = Launcher::new(
            context.clone(),
            api.clone(),
            records.clone(),
            access.clone(),
            janitor.clone(),
            backends.clone(),
        );
        let auditor = Auditor::new(context.clone(), api.clone(), records.clone(), access.clone());
        let executor = Executor::new(
            context.clone(),
            records.clone(),
            access,
            tasks.clone(),
            janitor.clone(),
            launcher,
            auditor,
        );
        let image_names = ImageNames::new(deployment, config, &forge.name);
        let upkeep = Arc::new(Upkeep::new(
            context.clone(),
            tasks.clone(),
            ImageKeeper::new(context.clone(), records.clone(), image_builder, bucket.clone(), image_names),
            StrayFinder::new(context.clone(), records.clone(), backends, microvms, bucket.clone()),
        ));
        let scanner = Scanner::new(context.clone(), api.clone(), records.clone(), janitor.clone(), bucket);
        Self {
            intake: Intake::new(context.clone(), records.clone()),
            control_loop: ControlLoop::new(context.clone(), records.clone(), executor),
            scheduled_run: ScheduledRun::new(
                context.clone(),
                records.clone(),
                tasks.clone(),
                janitor.clone(),
                upkeep.clone(),
                scanner,
            ),
            context,
            api,
            records,
            tasks,
            janitor,
            upkeep,
        }
    }
}
