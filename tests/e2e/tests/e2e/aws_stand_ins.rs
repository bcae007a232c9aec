//! Checks what the AWS stand-ins do and refuse, through the real SDK clients.

mod dynamodb;
mod ecs;
mod lambda;
mod storage;
mod tasks;

use aws_config::SdkConfig;
use aws_config::retry::RetryConfig;
use aws_sdk_ecs::error::ProvideErrorMetadata;
use muster_e2e::world::eventually;
use muster_sandbox::aws::Aws;
use serde_json::Value;

pub fn sdk(aws: &Aws) -> SdkConfig {
    muster::embedded::sdk(aws).into_builder().retry_config(RetryConfig::disabled()).build()
}

/// Sends a request that is given as its JSON body, for which the SDK has no way.
pub async fn call_raw(aws: &Aws, service: &str, target: &str, request: &Value) -> Value {
    let credential = format!("raw/20270102/us-east-1/{service}/aws4_request");
    let call = reqwest::Client::new()
        .post(aws.url())
        .header("x-amz-target", target)
        .header("content-type", "application/x-amz-json-1.0")
        .header(
            "authorization",
            format!("AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders=host, Signature=0"),
        )
        .body(request.to_string());
    call.send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
}

/// Returns the code and message of a call that must have been refused.
#[track_caller]
fn refusal<T: std::fmt::Debug>(result: Result<T, impl ProvideErrorMetadata>) -> String {
    let error = result.unwrap_err();
    format!("{}: {}", error.code().unwrap_or("no reply"), error.message().unwrap_or_default())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, impl ProvideErrorMetadata>, expected: &str) {
    let refusal = refusal(result);
    assert!(refusal.contains(expected), "expected {expected:?} in {refusal:?}");
}

/// Waits until a process is gone, or is a zombie.
async fn until_dead(pid: &str) {
    let alive =
        || std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "));
    eventually(async || (!alive()).then_some(())).await.expect("the process ends");
}
