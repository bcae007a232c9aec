//! The builder that describes a [`World`] and starts it.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_core::timing::FORGE_CALL_TIMEOUT;
use muster_engine::ports::secrets::ForgeSecrets;
use muster_sandbox::aws::Aws;
use muster_sandbox::aws::host::TaskHost;
use muster_sandbox::aws::lambda::Slots;
use muster_sandbox::forge::{Forge, ForgeServer, Kind};
use tokio::task::JoinSet;

use super::runners::TaskRunner;
use super::task_events::TaskEvents;
use super::webhooks::WebhookSender;
use super::{
    AppKey, FORGE, Functions, LABEL, POOL, REPO, Runners, Webhooks, World, app_secrets, token_secrets,
};
use crate::stack::Stack;

pub struct Builder {
    forge: Forge,
    repos: Vec<String>,
    forge_keys: String,
    pool_keys: String,
    sections: String,
    secrets: ForgeSecrets,
    runners: Runners,
    webhooks: Webhooks,
    aws: Option<Aws>,
    /// How many engines run in this process. With `None`, the built binaries run instead.
    instances: Option<usize>,
    lambda_slots: Slots,
    forge_timeout: Duration,
}

impl Builder {
    pub(super) fn new(kind: Kind) -> Self {
        let mut forge = Forge::new(kind);
        forge.add_repo(REPO);
        Self {
            forge,
            repos: vec![REPO.into()],
            forge_keys: String::new(),
            pool_keys: String::new(),
            sections: String::new(),
            secrets: token_secrets(),
            runners: Runners::Work(Duration::ZERO),
            webhooks: Webhooks::Deliver,
            aws: None,
            instances: Some(1),
            lambda_slots: Slots::default(),
            forge_timeout: FORGE_CALL_TIMEOUT,
        }
    }

    /// Sets the config's `repos`, which is otherwise [`REPO`] alone.
    pub fn repos(self, patterns: &[&str]) -> Self {
        Self { repos: patterns.iter().map(|&pattern| pattern.into()).collect(), ..self }
    }

    /// Adds lines to the forge's section of the config.
    pub fn forge(self, keys: &str) -> Self {
        Self { forge_keys: format!("{}{keys}\n", self.forge_keys), ..self }
    }

    /// Adds lines to the section of [`POOL`].
    pub fn pool(self, keys: &str) -> Self {
        Self { pool_keys: format!("{}{keys}\n", self.pool_keys), ..self }
    }

    /// Adds sections to the config, such as another pool.
    pub fn config(self, sections: &str) -> Self {
        Self { sections: format!("{}{sections}\n", self.sections), ..self }
    }

    /// Prepares the stand-in: its settings, its repositories, and what has happened already.
    pub fn prepare(mut self, change: impl FnOnce(&mut Forge)) -> Self {
        change(&mut self.forge);
        self
    }

    /// Connects by a GitHub App that is installed on `acme`, in place of the token.
    pub fn app(mut self) -> Self {
        self.forge.settings.app = Some(AppKey::shared().public());
        self.forge.install_app("acme");
        Self { secrets: app_secrets(&AppKey::shared().pkcs1()), ..self }
    }

    pub fn secrets(self, secrets: ForgeSecrets) -> Self {
        Self { secrets, ..self }
    }

    pub fn runners(self, runners: Runners) -> Self {
        Self { runners, ..self }
    }

    pub fn webhooks(self, webhooks: Webhooks) -> Self {
        Self { webhooks, ..self }
    }

    /// Runs the tasks on `host`, in place of [`Runners`].
    pub fn host(self, host: impl TaskHost) -> Self {
        Self { aws: Some(Aws::start(host)), ..self }
    }

    /// Has this many engines take turns, each with its own caches.
    pub fn instances(self, count: usize) -> Self {
        Self { instances: Some(count), ..self }
    }

    /// Runs the built function binaries, through the Lambda Runtime API.
    pub fn built_functions(self) -> Self {
        Self { instances: None, ..self }
    }

    /// Sets how many concurrent executions the built functions share. The default is a new account's ten.
    pub fn lambda_slots(self, count: usize) -> Self {
        Self { lambda_slots: Slots::new(count), ..self }
    }

    /// Sets the timeout for one try of a call to the forge. The built functions keep their own timeout.
    pub fn forge_timeout(self, forge_timeout: Duration) -> Self {
        Self { forge_timeout, ..self }
    }

    /// Starts the world, which needs a Tokio runtime. Requests to the forge and calls to AWS are recorded.
    pub fn start(self) -> World {
        let kind = self.forge.kind();
        let forge = Arc::new(ForgeServer::start(self.forge));
        forge.log_requests();
        let task_runner = Arc::new(TaskRunner::new(forge.clone(), self.runners));
        let aws = Arc::new(self.aws.unwrap_or_else(|| Aws::start(task_runner.host())));
        aws.record_calls();

        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("muster.toml");
        let more = format!("{}\n{}", self.pool_keys, self.sections);
        let config = config(kind, forge.url(), &self.repos, &self.forge_keys, &more);
        let stack = Stack::from_config(&config, directory.path(), &aws);
        let mut resources = stack.resources();
        resources.deployment.forge_timeout = self.forge_timeout;

        let functions = Arc::new(match self.instances {
            Some(count) => Functions::in_process(&aws, &resources, &path, count),
            None => Functions::built(&aws, &stack, &self.lambda_slots),
        });
        let sender = Arc::new(WebhookSender::new(forge.clone(), self.webhooks));
        let mut background = JoinSet::new();
        background.spawn(sender.clone().deliver_to(functions.clone()));
        let task_events = Arc::new(TaskEvents::new(&aws, functions.clone()));
        background.spawn(task_events.clone().forward());

        if let Some(pattern) = stack.event_pattern("ReportEvents") {
            background.spawn(super::report_events::forward(aws.s3().subscribe(), pattern, functions.clone()));
        }

        let background = Mutex::new(background);
        let world = World {
            aws,
            forge,
            stack,
            resources,
            functions,
            task_runner,
            sender,
            task_events,
            background,
            directory,
        };
        world.set_secrets(self.secrets);
        world
    }
}

/// Returns a config with [`FORGE`] and [`POOL`]. `more` is appended to the pool's section.
pub(super) fn config(kind: Kind, url: &str, repos: &[impl Debug], forge_keys: &str, more: &str) -> String {
    let kind = format!("{kind:?}").to_lowercase();
    format!(
        "[forges.{FORGE}]\nkind = {kind:?}\nurl = {url:?}\nrepos = {repos:?}\n{forge_keys}\n\
         [pools.{POOL}]\nlabels = [{LABEL:?}]\n{more}\n"
    )
}
