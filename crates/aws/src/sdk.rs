//! What all the SDK clients share: their time limits, and how their errors are read.

use std::time::Duration;

use aws_config::timeout::TimeoutConfig;
use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use aws_smithy_runtime_api::client::result::SdkError;
use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use muster_core::time::seconds;
use muster_engine::error::{CallError, Failure, with_causes};

/// Returns the time limits for a client. The SDK sets none of its own.
pub(crate) fn timeouts(attempt: Duration, in_all: Duration) -> TimeoutConfig {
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
