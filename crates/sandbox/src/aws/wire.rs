//! This module builds replies in AWS's JSON protocols.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub const JSON_1_0: &str = "application/x-amz-json-1.0";
pub const JSON_1_1: &str = "application/x-amz-json-1.1";

pub type ApiResult<T = Value> = Result<T, ApiError>;

#[derive(Debug, thiserror::Error)]
#[error("{body}")]
pub struct ApiError {
    pub status: StatusCode,
    pub body: Value,
}

impl ApiError {
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_REQUEST, body: json!({ "__type": code, "message": message.into() }) }
    }

    pub fn unknown_operation(operation: &str) -> Self {
        Self::new("UnknownOperationException", format!("The sandbox does not implement {operation}."))
    }

    pub fn into_response(self) -> Response<Bytes> {
        response(self.status, JSON_1_1, self.body.to_string())
    }
}

pub fn parse<T: DeserializeOwned>(input: &Value) -> ApiResult<T> {
    T::deserialize(input).map_err(|error| ApiError::new("ValidationException", error.to_string()))
}

pub fn response(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
