//! The calls that start, describe, list and stop tasks.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_config::retry::RetryConfig;
use aws_sdk_ecs::Client;
use aws_sdk_ecs::error::BuildError;
use aws_sdk_ecs::operation::run_task::RunTaskError;
use aws_sdk_ecs::operation::run_task::builders::RunTaskFluentBuilder;
use aws_sdk_ecs::types::{
    AssignPublicIp, AwsVpcConfiguration, CapacityProviderStrategyItem, ContainerOverride, EnvironmentFile,
    EnvironmentFileType, EphemeralStorage, NetworkConfiguration, TaskOverride,
};
use muster_core::config::{Config, Pool};
use muster_core::model::runner::{Cause, Runner};
use muster_core::model::size::INCLUDED_DISK_GIB;
use muster_core::time::seconds;
use muster_engine::error::{CallError, Failure, Result};
use muster_engine::ports::bucket::credential_key;
use muster_engine::ports::clock::Clock;
use muster_engine::ports::compute::{Compute, Launch, Task};

use super::{CONTAINER, Container, EcsTask, group, shortage, started_by};
use crate::Resources;
use crate::sdk::{call_error, timeouts};

const MAX_PER_DESCRIBE: usize = 100;

pub struct Ecs {
    sdk: SdkConfig,
    /// The client is built on first use, because answering a webhook does not need it.
    client: OnceLock<Client>,
    config: Arc<Config>,
    resources: Resources,
}

impl Ecs {
    pub fn new(sdk: &SdkConfig, config: Arc<Config>, resources: Resources) -> Self {
        Self { sdk: sdk.clone(), client: OnceLock::new(), config, resources }
    }

    fn client(&self) -> &Client {
        self.client.get_or_init(|| {
            Client::from_conf(
                aws_sdk_ecs::config::Builder::from(&self.sdk)
                    .timeout_config(timeouts(seconds(5), seconds(12)))
                    .build(),
            )
        })
    }

    /// Builds the RunTask request from the runner's record and the deployment alone, so that a retry is the same
    /// request.
    fn request(
        &self,
        forge: &str,
        runner: &Runner,
        pool: &Pool,
        task_definition: &str,
    ) -> Result<RunTaskFluentBuilder, BuildError> {
        let resources = &self.resources;
        let partition = task_definition.split(':').nth(1).unwrap_or("aws");
        let credential = format!(
            "arn:{partition}:s3:::{}/{}",
            resources.bucket,
            credential_key(forge, &runner.pool, &runner.name)
        );
        let credential =
            EnvironmentFile::builder().r#type(EnvironmentFileType::S3).value(credential).build()?;
        let mut overrides = TaskOverride::builder().container_overrides(
            ContainerOverride::builder().name(CONTAINER).environment_files(credential).build(),
        );
        if runner.size != pool.size {
            overrides = overrides.cpu(runner.size.cpu.to_string()).memory(runner.size.memory_mib.to_string());
            if runner.size.disk_gib > INCLUDED_DISK_GIB {
                overrides = overrides.ephemeral_storage(
                    EphemeralStorage::builder().size_in_gib(runner.size.disk_gib as i32).build(),
                );
            }
        }

        let fargate = if runner.spot { "FARGATE_SPOT" } else { "FARGATE" };
        let provider = CapacityProviderStrategyItem::builder()
            .capacity_provider(pool.capacity_provider.as_deref().unwrap_or(fargate))
            .weight(1);
        let public = self.config.gives_public_ip(pool);
        let network = AwsVpcConfiguration::builder()
            .set_subnets(Some(resources.subnets.clone()))
            .set_security_groups(Some(resources.security_groups.clone()))
            .assign_public_ip(if public { AssignPublicIp::Enabled } else { AssignPublicIp::Disabled });
        Ok(self
            .client()
            .run_task()
            .cluster(&resources.cluster)
            .task_definition(task_definition)
            .client_token(&runner.name)
            .started_by(started_by(&resources.deployment.id))
            .group(group(forge, runner))
            .capacity_provider_strategy(provider.build()?)
            .network_configuration(
                NetworkConfiguration::builder().awsvpc_configuration(network.build()?).build(),
            )
            .overrides(overrides.build()))
    }
}

#[async_trait]
impl Compute for Ecs {
    async fn run(&self, forge: &str, runner: &Runner) -> Launch {
        let cluster = &self.resources.cluster;
        let unsent = |why: &str| {
            Launch::Refused(Cause::Config, CallError::new(Failure::Refused, "ecs:RunTask", cluster, why))
        };
        let (Some(pool), Some(task_definition)) =
            (self.config.pools.get(&runner.pool), self.resources.task_definitions.get(&runner.pool))
        else {
            return unsent(&format!("pool {} has no task definition in this deployment", runner.pool));
        };
        let request = match self.request(forge, runner, pool, task_definition) {
            Ok(request) => request,
            Err(error) => return unsent(&error.to_string()),
        };
        // The SDK must not retry the call. The launcher does, because it has to know whether any try went unanswered.
        let once = aws_sdk_ecs::config::Builder::new().retry_config(RetryConfig::disabled());
        match request.customize().config_override(once).send().await {
            Ok(output) => {
                match (output.tasks().iter().find_map(|task| task.task_arn()), output.failures().first()) {
                    (Some(arn), _) => Launch::Started(arn.into()),
                    (None, failure) => {
                        let reason = failure.map_or("RunTask returned no task".into(), |failure| {
                            [failure.reason(), failure.detail()]
                                .into_iter()
                                .flatten()
                                .collect::<Vec<_>>()
                                .join(": ")
                        });
                        Launch::Declined(shortage(&reason).unwrap_or(Cause::Transient), reason)
                    }
                }
            }
            Err(error) => {
                // After a deploy, a retry can differ from the first request. ECS then reports a conflict and names
                // the task that the first request started.
                if let Some(RunTaskError::ConflictException(conflict)) = error.as_service_error()
                    && let Some(arn) = conflict.resource_ids().first()
                {
                    return Launch::Started(arn.clone());
                }
                let error = call_error("ecs:RunTask", cluster, &error);
                match error.failure {
                    Failure::Refused => {
                        Launch::Refused(shortage(&error.body).unwrap_or(Cause::Config), error)
                    }
                    _ => Launch::Unknown(error),
                }
            }
        }
    }

    async fn describe(&self, arns: &[String]) -> Result<Vec<Task>> {
        let cluster = &self.resources.cluster;
        let mut tasks = Vec::new();
        for batch in arns.chunks(MAX_PER_DESCRIBE) {
            let output =
                self.client().describe_tasks().cluster(cluster).set_tasks(Some(batch.to_vec())).send().await;
            tasks.extend(
                output
                    .map_err(|error| call_error("ecs:DescribeTasks", cluster, &error))?
                    .tasks
                    .into_iter()
                    .flatten()
                    .map(task),
            );
        }
        Ok(tasks)
    }

    async fn list(&self) -> Result<Vec<String>> {
        let cluster = &self.resources.cluster;
        let request =
            self.client().list_tasks().cluster(cluster).started_by(started_by(&self.resources.deployment.id));
        request
            .into_paginator()
            .items()
            .send()
            .try_collect()
            .await
            .map_err(|error| call_error("ecs:ListTasks", cluster, &error))
    }

    async fn stop(&self, arn: &str, reason: &str) -> Result<()> {
        let request = self.client().stop_task().cluster(&self.resources.cluster).task(arn).reason(reason);
        request.send().await.map(drop).map_err(|error| call_error("ecs:StopTask", arn, &error))
    }
}

fn task(task: aws_sdk_ecs::types::Task) -> Task {
    let time = |time: Option<aws_smithy_types::DateTime>| {
        jiff::Timestamp::from_millisecond(time?.to_millis().ok()?).ok()
    };
    let containers = task.containers.into_iter().flatten();
    EcsTask {
        task_arn: task.task_arn.unwrap_or_default(),
        group: task.group.unwrap_or_default(),
        last_status: task.last_status.unwrap_or_default(),
        created_at: time(task.created_at),
        started_at: time(task.started_at),
        stopping_at: time(task.stopping_at),
        stopped_at: time(task.stopped_at),
        stop_code: task.stop_code.map(|code| code.as_str().into()),
        stopped_reason: task.stopped_reason,
        containers: containers
            .map(|container| Container {
                name: container.name.unwrap_or_default(),
                exit_code: container.exit_code,
                reason: container.reason,
            })
            .collect(),
    }
    .to_task(Clock::System.now())
}
