//! The calls that start, describe, list and terminate MicroVMs.

use async_trait::async_trait;
use aws_config::retry::RetryConfig;
use aws_sdk_lambdamicrovms::types::MicrovmState;
use aws_smithy_types::DateTime;
use muster_core::backend::MAX_MICROVM_LIFETIME;
use muster_core::model::runner::Cause;
use muster_core::time::Time;
use muster_engine::error::{CallError, Failure, Result};
use muster_engine::ports::compute::Launch;
use muster_engine::ports::microvms::{Microvms, Vm, VmLaunch, VmState};
use serde_json::json;

use super::{LambdaMicrovms, PAGE_SIZE, if_found, is_named};
use crate::cloudwatch::task_stream;
use crate::sdk::call_error;

#[async_trait]
impl Microvms for LambdaMicrovms {
    async fn run(&self, launch: VmLaunch<'_>) -> Launch {
        const ACTION: &str = "lambda:RunMicrovm";
        let runner = launch.runner;
        let image = self.image_arn(launch.image);
        let Some(role) = self.resources.microvm_roles.get(&runner.pool) else {
            let why = format!("pool {} has no role for MicroVMs in this deployment", runner.pool);
            return Launch::Refused(Cause::Config, CallError::new(Failure::Refused, ACTION, &image, &why));
        };
        let payload = json!({
            "region": self.stack_field(3),
            "credential": self.object_url(launch.credential_key),
            "report": self.object_url(launch.report_key),
        });
        let egress =
            self.resources.network_connector.clone().unwrap_or_else(|| self.connector("INTERNET_EGRESS"));
        // There is no idle policy, because it counts only inbound traffic and would suspend a VM in mid-job.
        let request = self
            .client()
            .run_microvm()
            .image_identifier(&image)
            .client_token(&runner.name)
            .execution_role_arn(role)
            .run_hook_payload(payload.to_string())
            .maximum_duration_in_seconds(
                runner.limits.longest_task().min(MAX_MICROVM_LIFETIME).as_secs() as i32
            )
            .ingress_network_connectors(self.connector("NO_INGRESS"))
            .egress_network_connectors(egress)
            .logging(self.logging(task_stream(&runner.pool, &runner.name)));
        // The SDK must not retry the call. The launcher does, because it has to know whether any try went unanswered.
        let once = aws_sdk_lambdamicrovms::config::Builder::new().retry_config(RetryConfig::disabled());
        match request.customize().config_override(once).send().await {
            Ok(output) => Launch::Started(output.microvm_id),
            Err(error) => not_started(call_error(ACTION, &image, &error)),
        }
    }

    async fn get(&self, id: &str) -> Result<Option<Vm>> {
        let output = self.client().get_microvm().microvm_identifier(id).send().await;
        let found = if_found(output.map_err(|error| call_error("lambda:GetMicrovm", id, &error)))?;
        Ok(found.map(|found| Vm {
            ended_at: found.terminated_at.as_ref().map(time),
            reason: found.state_reason,
            ..vm(found.microvm_id, &found.image_arn, &found.state, &found.started_at)
        }))
    }

    async fn list(&self, image: &str) -> Result<Vec<Vm>> {
        let image = self.image_arn(image);
        let request = self.client().list_microvms().image_identifier(&image).max_results(PAGE_SIZE);
        let mut items = request.into_paginator().items().send();
        let mut live = Vec::new();
        // The list has every VM that has ended too, so those are dropped as they come.
        while let Some(item) = items.next().await {
            let item = if_found(item.map_err(|error| call_error("lambda:ListMicrovms", &image, &error)))?;
            let found = item.map(|item| vm(item.microvm_id, &item.image_arn, &item.state, &item.started_at));
            live.extend(found.filter(|vm| vm.state == VmState::Live));
        }
        Ok(live)
    }

    async fn terminate(&self, id: &str) -> Result<()> {
        let output = self.client().terminate_microvm().microvm_identifier(id).send().await;
        if_found(output.map_err(|error| call_error("lambda:TerminateMicrovm", id, &error))).map(drop)
    }
}

impl LambdaMicrovms {
    /// Returns the address at which a guest reads or writes an object. No key has a character that needs escaping.
    fn object_url(&self, key: &str) -> String {
        let bucket = &self.resources.bucket;
        let domain = if self.stack_field(1) == "aws-cn" { "amazonaws.com.cn" } else { "amazonaws.com" };
        match self.sdk.endpoint_url() {
            Some(endpoint) => format!("{}/{bucket}/{key}", endpoint.trim_end_matches('/')),
            None => format!("https://{bucket}.s3.{}.{domain}/{key}", self.stack_field(3)),
        }
    }
}

fn not_started(error: CallError) -> Launch {
    const SHORTAGES: [(&str, Cause); 4] = [
        ("ThrottlingException", Cause::Throttled),
        ("TooManyRequestsException", Cause::Throttled),
        ("ServiceQuotaExceededException", Cause::Quota),
        ("InsufficientCapacityException", Cause::NoCapacity),
    ];
    match SHORTAGES.iter().find(|(name, _)| is_named(&error, name)) {
        Some((_, cause)) => Launch::Refused(*cause, error),
        // A conflict says that an earlier try, from before a deployment, got through. Its VM will write its report.
        None if error.failure != Failure::Refused || is_named(&error, "ConflictException") => {
            Launch::Unknown(error)
        }
        None => Launch::Refused(Cause::Config, error),
    }
}

fn vm(id: String, image_arn: &str, state: &MicrovmState, started_at: &DateTime) -> Vm {
    let state = match state {
        MicrovmState::Terminating => VmState::Terminating,
        MicrovmState::Terminated => VmState::Terminated,
        _ => VmState::Live,
    };
    let image = image_arn.rsplit([':', '/']).next().unwrap_or_default().into();
    Vm { id, image, state, launched_at: time(started_at), ended_at: None, reason: None }
}

fn time(time: &DateTime) -> Time {
    Time(time.to_millis().unwrap_or_default())
}
