//! A deployed stack, reached with the operator's own AWS credentials.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{Region, SdkConfig};
use aws_sdk_lambda::error::ProvideErrorMetadata;
use muster_aws::call_error;
use muster_core::text::truncated;
use muster_core::time::seconds;
use muster_engine::operator::{Request, Response};
use serde::de::DeserializeOwned;
use serde_json::json;

pub struct Stack {
    pub name: String,
    pub sdk: SdkConfig,
    pub outputs: BTreeMap<String, String>,
    lambda: aws_sdk_lambda::Client,
}

impl Stack {
    pub async fn open(name: &str, region: Option<&str>) -> Result<Self> {
        let (sdk, region) = sdk_config(region).await?;
        let described = aws_sdk_cloudformation::Client::new(&sdk)
            .describe_stacks()
            .stack_name(name)
            .send()
            .await
            .map_err(|error| {
                if error.message().is_some_and(|message| message.contains("does not exist")) {
                    return anyhow!(
                        "there is no stack {name} in {region}; deploy it with `muster deploy`, or name \
                         another with --stack and --region"
                    );
                }
                anyhow!(
                    "{}; check your AWS credentials",
                    call_error("cloudformation:DescribeStacks", name, &error)
                )
            })?;
        let outputs = described.stacks().iter().flat_map(|stack| stack.outputs());
        let outputs = outputs
            .filter_map(|output| Some((output.output_key()?.into(), output.output_value()?.into())))
            .collect();
        Ok(Self { name: name.into(), outputs, lambda: aws_sdk_lambda::Client::new(&sdk), sdk })
    }

    pub fn output(&self, name: &str) -> Result<&str> {
        let value = self.outputs.get(name).map(String::as_str);
        value.with_context(|| {
            format!(
                "stack {} has no output {name}; it is not a Muster stack, or has not finished deploying",
                self.name
            )
        })
    }

    /// Sends the request to the reconciler, and returns its answer. `T` is the type that the request names.
    pub async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let function = self.output("ReconcilerFunction")?;
        let invocation = self
            .lambda
            .invoke()
            .function_name(function)
            .payload(json!({ "operator": request }).to_string().into_bytes().into());
        let output =
            invocation.send().await.map_err(|error| call_error("lambda:Invoke", function, &error))?;
        let payload = output.payload().map(AsRef::as_ref).unwrap_or_default();
        ensure!(
            output.function_error().is_none(),
            "the reconciler failed: {}",
            truncated(&String::from_utf8_lossy(payload), 500)
        );
        read_response(payload)
    }
}

/// Loads the AWS SDK's config. Without a `region`, it uses that of the AWS environment or profile.
pub async fn sdk_config(region: Option<&str>) -> Result<(SdkConfig, Region)> {
    // The reconciler may take its whole two minutes, and a new account's few Lambda slots may be busy.
    let loader = aws_config::from_env()
        .timeout_config(
            TimeoutConfig::builder()
                .connect_timeout(seconds(5))
                .operation_attempt_timeout(seconds(130))
                .build(),
        )
        .retry_config(RetryConfig::standard().with_max_attempts(4));
    let sdk = match region {
        Some(region) => loader.region(Region::new(region.to_owned())).load().await,
        None => loader.load().await,
    };
    let region = sdk
        .region()
        .context("no AWS region is set; give --region, or set stack.region in muster.toml or AWS_REGION")?
        .clone();
    Ok((sdk, region))
}

pub fn read_response<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    match serde_json::from_slice(json)
        .context("cannot read the answer; use the version of `muster` that is deployed")?
    {
        Response::Answer(answer) => Ok(answer),
        Response::Error(why) => bail!(why),
    }
}
