//! A config together with the stack that it describes, as `connect` and `doctor` work on them.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use muster_aws::call_error;
use muster_core::config::{Config, Forge};
use muster_core::time::Time;
use muster_core::timing::FORGE_CALL_TIMEOUT;
use muster_engine::forge::Api;
use muster_engine::ports::clock::Clock;
use muster_engine::ports::secrets::{ForgeSecrets, SecretCache, Secrets};
use muster_engine::ports::transport::Network;
use muster_stack::Bundle;
use tokio::sync::Mutex;

use crate::stack::Stack;
use crate::{config_file, next_step};

#[derive(Clone, clap::Args)]
pub struct Choice {
    /// The config file
    #[arg(long, value_name = "FILE", default_value = config_file::DEFAULT)]
    pub config: PathBuf,
    /// The stack's name [default: that in the config]
    #[arg(long)]
    pub stack: Option<String>,
    /// Its region [default: that in the config, or of your AWS profile]
    #[arg(long)]
    pub region: Option<String>,
}

impl Choice {
    /// Returns `muster WORDS`, with the flags that choose the same config, stack and region.
    pub fn command(&self, words: &str) -> String {
        next_step::command(words, &self.config)
            + &next_step::flag("stack", &self.stack)
            + &next_step::flag("region", &self.region)
    }
}

pub struct Site {
    pub config: Config,
    pub stack: Stack,
    choice: Choice,
    network: Arc<Network>,
    secrets_manager: aws_sdk_secretsmanager::Client,
    own_writes: Mutex<OwnWrites>,
}

/// What this process has written to the secret. A read just after a write may still give the version before it, and
/// to build on that version would lose a key.
#[derive(Default)]
struct OwnWrites {
    replaced_versions: Vec<String>,
    latest: Option<(Secrets, Time)>,
}

impl Site {
    pub async fn open(choice: &Choice, bundle: Bundle) -> Result<Self> {
        let network = config_file::network(&bundle)?;
        let config = bundle.config;
        let name = choice.stack.as_ref().unwrap_or(&config.stack.name);
        let stack = Stack::open(name, choice.region.as_deref().or(config.stack.region.as_deref())).await?;
        let secrets_manager = aws_sdk_secretsmanager::Client::new(&stack.sdk);
        Ok(Self {
            config,
            stack,
            choice: choice.clone(),
            network: Arc::new(network),
            secrets_manager,
            own_writes: Mutex::default(),
        })
    }

    /// Returns a command such as `muster connect github`, with the flags that choose this config and stack.
    pub fn command(&self, words: &str) -> String {
        self.choice.command(words)
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub fn webhook_url(&self, forge: &Forge) -> Result<String> {
        Ok(format!("{}/{}", self.stack.output("WebhookUrl")?, forge.name))
    }

    /// Returns a client that calls the forge's API directly, with `secrets`.
    pub fn api(&self, forge: &Forge, secrets: &ForgeSecrets) -> Api {
        let source = Arc::new(Secrets::new([(forge.name.clone(), secrets.clone())]));
        let secrets = Arc::new(SecretCache::new(source, Clock::System));
        Api::new(forge.clone(), self.network.clone(), secrets, None, Clock::System, FORGE_CALL_TIMEOUT)
    }

    /// The stack's secret, and when it was last written.
    pub async fn secrets(&self) -> Result<(Secrets, Option<Time>)> {
        self.read().await.map(|(secrets, written_at, _)| (secrets, written_at))
    }

    /// Changes one forge's entry. It reads afresh, so as to undo nothing that was stored meanwhile.
    pub async fn store(&self, forge: &Forge, change: impl FnOnce(&mut ForgeSecrets)) -> Result<ForgeSecrets> {
        let (mut secrets, _, version) = self.read().await?;
        let entry = secrets.forges.entry(forge.name.clone()).or_default();
        change(entry);
        let entry = entry.clone();
        let arn = self.stack.output("SecretArn")?;
        let put = self.secrets_manager.put_secret_value().secret_id(arn);
        let written = put.secret_string(serde_json::to_string(&secrets)?).send().await;
        written.map_err(|error| call_error("secretsmanager:PutSecretValue", arn, &error))?;
        let mut own_writes = self.own_writes.lock().await;
        own_writes.replaced_versions.push(version);
        own_writes.latest = Some((secrets, Clock::System.now()));
        Ok(entry)
    }

    /// Returns the stack's secret, the time at which it was written, and the id of its version.
    async fn read(&self) -> Result<(Secrets, Option<Time>, String)> {
        let arn = self.stack.output("SecretArn")?;
        let read = self.secrets_manager.get_secret_value().secret_id(arn).send().await;
        let read = read.map_err(|error| call_error("secretsmanager:GetSecretValue", arn, &error))?;
        let version = read.version_id().unwrap_or_default().to_owned();
        if let OwnWrites { replaced_versions, latest: Some((secrets, at)) } = &*self.own_writes.lock().await
            && replaced_versions.contains(&version)
        {
            return Ok((secrets.clone(), Some(*at), version));
        }
        let secrets = Secrets::parse(read.secret_string().unwrap_or_default());
        let written_at = read.created_date().and_then(|date| date.to_millis().ok()).map(Time);
        Ok((secrets.map_err(|why| anyhow!("cannot use {arn}: {why}"))?, written_at, version))
    }
}
