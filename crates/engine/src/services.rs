//! Builds the parts that serve one forge, and gives each of them only what it uses.

use std::sync::Arc;

use muster_core::config::{Config, Forge};
use muster_core::model::runner::RunnerNames;

use crate::context::ForgeContext;
use crate::control::{AccessChecker, Auditor, ControlLoop, Executor, Janitor, Launcher, TaskTracker};
use crate::forge::Api;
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
        let Ports { store, compute, bucket, transport, clock, .. } = ports.clone();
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
        let tasks =
            Arc::new(TaskTracker::new(context.clone(), records.clone(), compute.clone(), bucket.clone()));
        let janitor = Arc::new(Janitor::new(
            context.clone(),
            api.clone(),
            records.clone(),
            access.clone(),
            tasks.clone(),
            compute.clone(),
            bucket.clone(),
        ));
        let launcher = Launcher::new(
            context.clone(),
            api.clone(),
            records.clone(),
            access.clone(),
            janitor.clone(),
            compute,
            bucket.clone(),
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
        let scanner = Scanner::new(context.clone(), api.clone(), records.clone(), janitor.clone(), bucket);
        Self {
            intake: Intake::new(context.clone(), records.clone()),
            control_loop: ControlLoop::new(context.clone(), records.clone(), executor),
            scheduled_run: ScheduledRun::new(
                context.clone(),
                records.clone(),
                tasks.clone(),
                janitor.clone(),
                scanner,
            ),
            context,
            api,
            records,
            tasks,
            janitor,
        }
    }
}
