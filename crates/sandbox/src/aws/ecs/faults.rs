//! The ways in which RunTask fails, as faults that a test can inject.
//!
//! An injected reply is not stored under its `clientToken`. To get a failure that a retry sees again, use the
//! quota or the Spot shortage in [`Settings`](super::Settings).

use http::StatusCode;
use serde_json::{Value, json};

use super::invalid;
use crate::aws::wire::{self, ApiError};
use crate::cluster::{NO_CAPACITY, OVER_QUOTA};
use crate::faults::Fault;

pub fn throttle() -> Fault {
    Fault::Reply(throttled().into_response())
}

/// Returns EC2's throttling error, which ECS passes on as if the request were invalid.
pub fn disguised_throttle() -> Fault {
    let message = "Error retrieving security group information: Request limit exceeded. \
        (Service: AmazonEC2; Status Code: 503; Error Code: RequestLimitExceeded)";
    Fault::Reply(invalid(message).into_response())
}

pub fn server_error() -> Fault {
    let mut error = ApiError::new("ServerException", "Service Unavailable. Please try again later.");
    error.status = StatusCode::INTERNAL_SERVER_ERROR;
    Fault::Reply(error.into_response())
}

/// Returns a 200 reply that has no task and reports a lack of capacity.
pub fn capacity_failure() -> Fault {
    no_task(NO_CAPACITY)
}

/// Returns a 200 reply that has no task and reports that the vCPU quota is used up.
pub fn quota_failure() -> Fault {
    no_task(OVER_QUOTA)
}

pub fn quota_exception() -> Fault {
    Fault::Reply(over_quota().into_response())
}

fn no_task(reason: &str) -> Fault {
    let body = json!({ "tasks": [], "failures": [failure(reason)] });
    Fault::Reply(wire::response(StatusCode::OK, wire::JSON_1_1, body.to_string()))
}

pub(super) fn failure(reason: &str) -> Value {
    json!({ "reason": reason })
}

pub(super) fn throttled() -> ApiError {
    ApiError::new("ThrottlingException", "Rate exceeded")
}

pub(super) fn over_quota() -> ApiError {
    ApiError::new("ClientException", OVER_QUOTA)
}
