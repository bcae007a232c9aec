//! The stack's resources in the sandbox, and engines that use them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use aws_config::retry::RetryConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::SharedCredentialsProvider;
use muster_aws::Resources;
use muster_core::config::Config;
use muster_engine::ports::bucket::credentials_prefix;
use muster_engine::ports::secrets::Secrets;
use muster_engine::ports::transport::Network;
use muster_engine::{Deployment, Engine, Ports};
use muster_sandbox::aws::{Aws, REGION, ecs};

use super::{Embedded, forward_task_events};

/// The table and the bucket both have this name.
const NAME: &str = "muster";

/// Creates the stack in `aws` and starts one engine on it, which follows its tasks.
pub fn deploy(
    aws: &Aws,
    config: &Arc<Config>,
    certificates: Option<&str>,
    deployment: Deployment,
    secrets: Secrets,
    network: Network,
) -> Result<(Embedded, Resources)> {
    let resources = create_stack(aws, config, certificates, deployment)?;
    // The secrets never change during a run, so they need no store.
    let ports = Ports { secrets: Arc::new(secrets), ..resources.ports(config, &sdk(aws), network) };
    let muster = Embedded::new([Engine::new(config.clone(), resources.deployment.clone(), ports)]);
    let target = muster.clone();
    tokio::spawn(forward_task_events(aws.ecs().subscribe(), move |event| target.task_changed(event)));
    Ok((muster, resources))
}

/// Creates the resources that deploying `config` would create, and those that it expects the account to have.
fn create_stack(
    aws: &Aws,
    config: &Config,
    certificates: Option<&str>,
    deployment: Deployment,
) -> Result<Resources> {
    aws.dynamodb().create_table(&muster_stack::create_table_request(NAME))?;
    aws.s3().create_bucket(NAME);

    let mut account = ecs::Settings::default();
    if !config.stack.subnets.is_empty() {
        account.subnets.clone_from(&config.stack.subnets);
    }
    account.security_groups.extend(config.stack.security_groups.iter().cloned());
    account
        .capacity_providers
        .extend(config.pools.values().filter_map(|pool| pool.capacity_provider.clone()));
    aws.ecs().configure(|settings| settings.clone_from(&account));

    let task_definitions = config.pools.values().filter(|pool| !pool.is_microvm()).map(|pool| {
        let request = muster_stack::task_definition_request(config, pool, certificates);
        Ok((pool.name.clone(), aws.ecs().register_task_definition(&request)?))
    });
    Ok(Resources {
        deployment,
        table: NAME.into(),
        bucket: NAME.into(),
        secret: String::new(),
        cluster: account.cluster,
        subnets: account.subnets,
        security_groups: account.security_groups,
        task_definitions: task_definitions.collect::<Result<_>>()?,
        microvm_roles: BTreeMap::new(),
        build_role: None,
        network_connector: None,
        runner_log_group: None,
        bundle: PathBuf::new(),
    })
}

/// Returns the engine of one function instance, for a stack that exists already and has its secret.
pub fn engine(aws: &Aws, config: &Arc<Config>, resources: &Resources, network: Network) -> Engine {
    Engine::new(config.clone(), resources.deployment.clone(), resources.ports(config, &sdk(aws), network))
}

/// Returns an SDK config for the sandbox. It takes nothing from the user's AWS or proxy settings, so no call can
/// leave the local machine.
pub fn sdk(aws: &Aws) -> SdkConfig {
    let key_id = aws.private_key_id().unwrap_or("embedded");
    let credentials = Credentials::new(key_id, "sandbox", None, None, "sandbox");
    SdkConfig::builder()
        .behavior_version(BehaviorVersion::latest())
        .region(Region::new(REGION))
        .endpoint_url(aws.url())
        .credentials_provider(SharedCredentialsProvider::new(credentials))
        .retry_config(RetryConfig::standard())
        .http_client(aws_smithy_http_client::Builder::new().build_http())
        .build()
}

/// The keys of the one-job credentials that are in the bucket.
pub fn credentials(aws: &Aws, resources: &Resources, forge: &str) -> Result<Vec<String>> {
    let keys = aws.s3().objects(&resources.bucket)?.into_keys();
    Ok(keys.filter(|key| key.starts_with(&credentials_prefix(forge))).collect())
}
