//! The adapters for AWS, and an engine built on them.

mod dynamo;
mod ecs;
mod item;
mod s3;
mod secrets_manager;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aws_config::SdkConfig;
use aws_config::timeout::TimeoutConfig;
use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use aws_smithy_runtime_api::client::result::SdkError;
use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use muster_core::config::Config;
use muster_core::time::{Time, hours, minutes, seconds};

pub use self::dynamo::Dynamo;
pub use self::ecs::Ecs;
pub use self::s3::S3;
pub use self::secrets_manager::SecretsManager;
use crate::clock::Clock;
use crate::error::{CallError, Failure, with_causes};
use crate::transport::Network;
use crate::{Deployment, Engine, Parts, RunnerLogs};

/// Time for the launches of the last pass to finish.
const WIND_DOWN: Duration = seconds(30);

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
    /// ARNs by pool.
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
                runner_logs: variable("MUSTER_RUNNER_LOGS").map(RunnerLogs::CloudWatch),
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

    pub fn parts(&self, config: &Arc<Config>, sdk: &SdkConfig, network: Network) -> Parts {
        Parts {
            store: Arc::new(Dynamo::new(sdk, &self.table)),
            compute: Arc::new(Ecs::new(sdk, config.clone(), self.clone())),
            bucket: Arc::new(S3::new(sdk, &self.bucket)),
            secrets: Arc::new(SecretsManager::new(sdk, &self.secret)),
            transport: Arc::new(network),
            clock: Clock::System,
        }
    }
}

/// The engine of a Lambda function, from its variables and its bundled config.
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
    let parts = resources.parts(&config, &aws_config::load_from_env().await, network);
    Ok(Engine::new(config, resources.deployment, parts))
}

/// When an invocation starts its last pass, from the deadline that Lambda gave it in epoch milliseconds.
pub fn last_pass_at(deadline: u64, now: Time) -> Time {
    // `cargo lambda watch` gives every invocation a deadline in 1970.
    let deadline = Some(Time(deadline.cast_signed())).filter(|at| *at > now - hours(24));
    deadline.unwrap_or(now + minutes(1)) - WIND_DOWN
}

/// The SDK sets no time limit of its own.
fn timeouts(attempt: Duration, in_all: Duration) -> TimeoutConfig {
    TimeoutConfig::builder()
        .connect_timeout(attempt.min(seconds(3)))
        .operation_attempt_timeout(attempt)
        .operation_timeout(in_all)
        .build()
}

/// Turns any SDK error into the engine's.
pub fn call_error<E: ProvideErrorMetadata + std::error::Error + 'static>(
    action: &str,
    resource: &str,
    error: &SdkError<E, HttpResponse>,
) -> CallError {
    let body = match (error.code(), error.message()) {
        (Some(code), message) => format!("{code}: {}", message.unwrap_or_default()),
        (None, _) => with_causes(error),
    };
    let Some(response) = error.raw_response() else {
        return CallError::new(Failure::Unknown, action, resource, &body);
    };
    let failure = if response.status().is_client_error() { Failure::Refused } else { Failure::Unknown };
    let request_id =
        ["x-amzn-requestid", "x-amz-request-id"].into_iter().find_map(|name| response.headers().get(name));
    CallError::new(failure, action, resource, &body).answered(response.status().as_u16(), request_id)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_deadline_that_cannot_be_real_is_replaced() {
        let now = Time(1_800_000_000_000);
        assert_eq!(last_pass_at(1_800_000_120_000, now), now + seconds(90));
        assert_eq!(last_pass_at(1_799_999_999_000, now), now - seconds(31));
        assert_eq!(last_pass_at(600_000, now), now + seconds(30));
    }
}
