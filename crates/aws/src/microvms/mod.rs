//! Lambda MicroVMs: the client that the calls about VMs and about images share.

mod images;
mod vms;

use std::sync::OnceLock;

use aws_config::SdkConfig;
use aws_sdk_lambdamicrovms::Client;
use aws_sdk_lambdamicrovms::types::{CloudWatchLogging, Logging};
use muster_core::time::seconds;
use muster_engine::error::CallError;

use crate::Resources;
use crate::sdk::timeouts;

const PAGE_SIZE: i32 = 50;

pub struct LambdaMicrovms {
    sdk: SdkConfig,
    /// The client is built on first use, because answering a webhook does not need it.
    client: OnceLock<Client>,
    resources: Resources,
}

impl LambdaMicrovms {
    pub fn new(sdk: &SdkConfig, resources: Resources) -> Self {
        Self { sdk: sdk.clone(), client: OnceLock::new(), resources }
    }

    fn client(&self) -> &Client {
        self.client.get_or_init(|| {
            Client::from_conf(
                aws_sdk_lambdamicrovms::config::Builder::from(&self.sdk)
                    .timeout_config(timeouts(seconds(5), seconds(12)))
                    .build(),
            )
        })
    }

    /// Returns a field of the stack's own ARN, which has the partition at 1, the Region at 3 and the account at 4.
    fn stack_field(&self, position: usize) -> &str {
        self.resources.deployment.id.split(':').nth(position).unwrap_or_default()
    }

    fn arn(&self, account: &str, resource: &str) -> String {
        format!("arn:{}:lambda:{}:{account}:{resource}", self.stack_field(1), self.stack_field(3))
    }

    fn image_arn(&self, name: &str) -> String {
        self.arn(self.stack_field(4), &format!("microvm-image:{name}"))
    }

    /// Returns the ARN of one of AWS's own network connectors.
    fn connector(&self, name: &str) -> String {
        self.arn("aws", &format!("network-connector:aws-network-connector:{name}"))
    }

    fn logging(&self, stream: String) -> Logging {
        let group = self.resources.runner_log_group.clone();
        Logging::CloudWatch(CloudWatchLogging::builder().set_log_group(group).log_stream(stream).build())
    }
}

/// Whether AWS gave the error this name. The name counts and not the status, since throttling has come as a 400.
fn is_named(error: &CallError, name: &str) -> bool {
    error.body.strip_prefix(name).is_some_and(|rest| rest.starts_with(':'))
}

/// Turns the answer that there is no such VM or image into `None`.
fn if_found<T>(outcome: Result<T, CallError>) -> Result<Option<T>, CallError> {
    match outcome {
        Err(error) if is_named(&error, "ResourceNotFoundException") => Ok(None),
        outcome => outcome.map(Some),
    }
}
