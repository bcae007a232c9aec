//! The engine of a deployed function, built from the variables that the stack's template sets.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aws_config::SdkConfig;
use muster_core::config::Config;
use muster_engine::ports::clock::Clock;
use muster_engine::ports::transport::{Network, Transport};
use muster_engine::{Deployment, Engine, Ports};

use crate::cloudwatch::LogGroup;
use crate::microvms::LambdaMicrovms;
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
    /// The ARN of the role of each MicroVM pool's VMs, by pool name.
    pub microvm_roles: BTreeMap<String, String>,
    pub build_role: Option<String>,
    /// The ARN of the connector that routes MicroVMs through the user's VPC, if they are.
    pub network_connector: Option<String>,
    pub runner_log_group: Option<String>,
    /// The directory of the files that ship with the functions.
    pub bundle: PathBuf,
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
        // The template leaves out a variable that would list no pool.
        let by_pool = |name: &str| {
            let pairs = list(name).unwrap_or_default();
            pairs
                .iter()
                .filter_map(|pair| pair.split_once('='))
                .map(|(pool, arn)| (pool.into(), arn.into()))
                .collect()
        };
        let stack_id = required("MUSTER_DEPLOYMENT")?;
        let region = stack_id.split(':').nth(3).unwrap_or_default().to_owned();
        let runner_log_group = variable("MUSTER_RUNNER_LOGS");
        Ok(Self {
            deployment: Deployment {
                runner_logs: runner_log_group.clone().map(|name| Arc::new(LogGroup { name, region }) as _),
                ..Deployment::new(stack_id, required("MUSTER_STACK")?)
            },
            table: required("MUSTER_TABLE")?,
            bucket: required("MUSTER_BUCKET")?,
            secret: required("MUSTER_SECRET")?,
            cluster: required("MUSTER_CLUSTER")?,
            subnets: list("MUSTER_SUBNETS")?,
            security_groups: list("MUSTER_SECURITY_GROUPS")?,
            task_definitions: by_pool("MUSTER_TASK_DEFINITIONS"),
            microvm_roles: by_pool("MUSTER_MICROVM_ROLES"),
            build_role: variable("MUSTER_BUILD_ROLE"),
            network_connector: variable("MUSTER_NETWORK_CONNECTOR"),
            runner_log_group,
            bundle: Path::new(&config_path(&variable)).with_file_name(""),
        })
    }

    pub fn ports(&self, config: &Arc<Config>, sdk: &SdkConfig, network: Network) -> Ports {
        let microvms = Arc::new(LambdaMicrovms::new(sdk, self.clone()));
        Ports {
            store: Arc::new(Dynamo::new(sdk, &self.table)),
            compute: Arc::new(Ecs::new(sdk, config.clone(), self.clone())),
            microvms: microvms.clone(),
            image_builder: microvms,
            bucket: Arc::new(S3::new(sdk, &self.bucket)),
            secrets: Arc::new(SecretsManager::new(sdk, &self.secret)),
            transport: Arc::new(network),
            clock: Clock::System,
        }
    }
}

fn config_path(variable: impl Fn(&str) -> Option<String>) -> String {
    variable("MUSTER_CONFIG").unwrap_or_else(|| "/opt/muster.toml".into())
}

/// One instance of a Lambda function.
pub struct Function {
    pub engine: Engine,
    pub transport: Arc<dyn Transport>,
}

/// Builds a function instance from its environment variables and its bundled config.
pub async fn function_from_env() -> Result<Function, String> {
    build_function().await.inspect_err(|error| tracing::error!(error, "could not start"))
}

async fn build_function() -> Result<Function, String> {
    let variable = |name: &str| std::env::var(name).ok();
    let path = config_path(variable);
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
    Ok(Function {
        transport: ports.transport.clone(),
        engine: Engine::new(config, resources.deployment, ports),
    })
}
