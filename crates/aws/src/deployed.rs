//! The engine of a deployed function, built from the variables that the stack's template sets.

use std::collections::BTreeMap;
use std::sync::Arc;

use aws_config::SdkConfig;
use muster_core::config::Config;
use muster_engine::ports::clock::Clock;
use muster_engine::ports::transport::Network;
use muster_engine::{Deployment, Engine, Ports};

use crate::cloudwatch::LogGroup;
use crate::{Dynamo, Ecs, S3, SecretsManager};

/// The stack's resources, which its template hands to the functions as variables.
#[derive(Clone, Debug)]
pub struct Resources {
    pub deployment: Deployment,
    pub table: String,
    pub bucket: String,
    pub secret: String,
    pub cluster: String,
    pub subnets: Vec<String>,
    pub security_groups: Vec<String>,
    /// The ARN of each pool's task definition, by pool name.
    pub task_definitions: BTreeMap<String, String>,
}

impl Resources {
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let required = |name: &str| {
            variable(name)
                .ok_or_else(|| format!("{name} is not set; deploy with the template from `muster synth`"))
        };
        let list = |name: &str| {
            required(name).map(|list| {
                list.split(',')
                    .map(str::trim)
                    .filter(|item| !item.is_empty())
                    .map(String::from)
                    .collect::<Vec<_>>()
            })
        };
        let pairs = list("MUSTER_TASK_DEFINITIONS")?;
        Ok(Self {
            deployment: Deployment {
                runner_logs: variable("MUSTER_RUNNER_LOGS").map(|name| Arc::new(LogGroup(name)) as _),
                ..Deployment::new(required("MUSTER_DEPLOYMENT")?, required("MUSTER_STACK")?)
            },
            table: required("MUSTER_TABLE")?,
            bucket: required("MUSTER_BUCKET")?,
            secret: required("MUSTER_SECRET")?,
            cluster: required("MUSTER_CLUSTER")?,
            subnets: list("MUSTER_SUBNETS")?,
            security_groups: list("MUSTER_SECURITY_GROUPS")?,
            task_definitions: pairs
                .iter()
                .filter_map(|pair| pair.split_once('='))
                .map(|(pool, arn)| (pool.into(), arn.into()))
                .collect(),
        })
    }

    pub fn ports(&self, config: &Arc<Config>, sdk: &SdkConfig, network: Network) -> Ports {
        Ports {
            store: Arc::new(Dynamo::new(sdk, &self.table)),
            compute: Arc::new(Ecs::new(sdk, config.clone(), self.clone())),
            bucket: Arc::new(S3::new(sdk, &self.bucket)),
            secrets: Arc::new(SecretsManager::new(sdk, &self.secret)),
            transport: Arc::new(network),
            clock: Clock::System,
        }
    }
}

/// Builds the engine of a Lambda function from its environment variables and its bundled config.
pub async fn engine_from_env() -> Result<Engine, String> {
    build_engine().await.inspect_err(|error| tracing::error!(error, "could not start"))
}

async fn build_engine() -> Result<Engine, String> {
    let variable = |name: &str| std::env::var(name).ok();
    let path = variable("MUSTER_CONFIG").unwrap_or_else(|| "/opt/muster.toml".into());
    let text =
        std::fs::read_to_string(&path).map_err(|error| format!("cannot read the config {path}: {error}"))?;
    let config = Arc::new(Config::parse(&path, &text).map_err(|error| error.to_string())?);
    if variable("MUSTER_CONFIG_DIGEST").is_some_and(|digest| digest != config.digest) {
        return Err(format!(
            "the template was rendered from another config than {path}; run `muster synth` and deploy again"
        ));
    }
    let network = match variable("MUSTER_CA_FILE") {
        Some(path) => std::fs::read(&path)
            .map_err(|error| error.to_string())
            .and_then(|pem| Network::trusting(&pem))
            .map_err(|why| format!("cannot use {path}: {why}"))?,
        None => Network::default(),
    };
    let resources = Resources::from_variables(variable)?;
    let ports = resources.ports(&config, &aws_config::load_from_env().await, network);
    Ok(Engine::new(config, resources.deployment, ports))
}
