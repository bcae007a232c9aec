//! The endpoint routes each request to its service. It also checks signing, adds delays and faults, and logs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::response::Response;
use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use jiff::Timestamp;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::dynamodb::DynamoDb;
use super::ecs::Ecs;
use super::host::TaskHost;
use super::microvms::{self, Microvms};
use super::s3::{self, S3};
use super::secrets::Secrets;
use super::wire::{self, ApiError, ApiResult};
use super::{Access, Call, lock, unique_id};
use crate::faults::{Fault, Faults};
use crate::serve::{play, taking};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Service {
    DynamoDb,
    Ecs,
    Microvms,
    S3,
    SecretsManager,
}

/// A service that speaks one of AWS's JSON protocols.
pub(super) trait JsonApi: Send + Sync {
    fn intent(&self, operation: &str, input: &Value) -> Intent;
    fn call(&self, operation: &str, input: Value) -> ApiResult;
}

/// A summary of a call, which is known before the call is carried out.
pub(super) struct Intent {
    /// Faults are matched against this text.
    pub description: String,
    pub access: Access,
    pub implied: Vec<Access>,
}

struct Routed {
    service: Service,
    intent: Intent,
    work: Box<dyn FnOnce() -> http::Response<Bytes> + Send>,
}

pub(super) struct Endpoint {
    pub dynamodb: Arc<DynamoDb>,
    pub ecs: Arc<Ecs>,
    pub microvms: Microvms,
    pub s3: Arc<S3>,
    pub secrets: Arc<Secrets>,
    pub faults: Faults,
    pub latency: Mutex<HashMap<Service, Duration>>,
    pub calls: Mutex<Option<Vec<Call>>>,
    /// The only access key id that is accepted. With `None`, every caller is accepted.
    pub private_key_id: Option<String>,
}

impl Endpoint {
    pub fn new(host: Arc<dyn TaskHost>, private_key_id: Option<String>) -> Self {
        let s3 = Arc::<S3>::default();
        Self {
            dynamodb: Arc::new(DynamoDb::new()),
            ecs: Arc::new(Ecs::new(host, s3.clone())),
            microvms: Microvms::new(s3.clone()),
            s3,
            secrets: Arc::default(),
            faults: Faults::default(),
            latency: Mutex::default(),
            calls: Mutex::default(),
            private_key_id,
        }
    }

    pub fn router(self: Arc<Self>) -> Router {
        Router::new().fallback(handle).layer(DefaultBodyLimit::max(16 << 20)).with_state(self)
    }

    async fn answer(&self, head: Parts, body: Bytes, request_id: &str) -> Response {
        let target = header(&head, "x-amz-target");
        let Some(caller) = caller(&head) else { return unsigned(target.is_some()).map(Into::into) };
        // Digests are compared, so that the time taken reveals nothing about the key.
        if self.private_key_id.as_ref().is_some_and(|key| Sha256::digest(key) != Sha256::digest(caller)) {
            return unknown_caller(target.is_some()).map(Into::into);
        }
        let routed = match target {
            Some(target) => self.route_json(target, &body),
            None if head.uri.path().starts_with(microvms::PATH_PREFIX) => {
                Ok(self.route_microvms(&head, &body))
            }
            None => Ok(self.route_s3(&head, body.clone())),
        };
        let Routed { service, intent, work } = match routed {
            Ok(routed) => routed,
            Err(error) => return error.into_response().map(Into::into),
        };
        let Intent { description, access, implied } = intent;
        if let Some(calls) = lock(&self.calls).as_mut() {
            let caller = caller.to_owned();
            let request_id = request_id.to_owned();
            calls.push(Call { at: Timestamp::now(), caller, request_id, access, implied, body });
        }

        let latency = lock(&self.latency).get(&service).copied().unwrap_or_default();
        let fault = self.faults.take(&description);
        let hangs = matches!(fault, Some(Fault::Hang));
        let reply = taking(latency, play(fault, async { work() }));
        if hangs {
            return reply.await;
        }
        // AWS carries out a slow call even if its caller has given up or died.
        tokio::spawn(reply).await.unwrap_or_else(|error| {
            wire::response(StatusCode::INTERNAL_SERVER_ERROR, "text/plain", error.to_string()).map(Into::into)
        })
    }

    fn route_json(&self, target: &str, body: &[u8]) -> ApiResult<Routed> {
        let (prefix, operation) = target.split_once('.').unwrap_or_default();
        let (service, api, content_type): (_, Arc<dyn JsonApi>, _) = match prefix {
            "DynamoDB_20120810" => (Service::DynamoDb, self.dynamodb.clone(), wire::JSON_1_0),
            "AmazonEC2ContainerServiceV20141113" => (Service::Ecs, self.ecs.clone(), wire::JSON_1_1),
            "secretsmanager" => (Service::SecretsManager, self.secrets.clone(), wire::JSON_1_1),
            _ => return Err(ApiError::unknown_operation(target)),
        };
        let input = serde_json::from_slice(body)
            .map(Value::Object)
            .map_err(|error| ApiError::new("SerializationException", error.to_string()))?;
        let operation = operation.to_owned();
        let intent = api.intent(&operation, &input);
        let work = move || match api.call(&operation, input) {
            Ok(output) => wire::response(StatusCode::OK, content_type, output.to_string()),
            Err(error) => wire::response(error.status, content_type, error.body.to_string()),
        };
        Ok(Routed { service, intent, work: Box::new(work) })
    }

    fn route_microvms(&self, head: &Parts, body: &[u8]) -> Routed {
        let request = microvms::Request::new(head, body);
        let service = self.microvms.clone();
        Routed {
            service: Service::Microvms,
            intent: request.intent(&service),
            work: Box::new(move || request.answer(&service)),
        }
    }

    fn route_s3(&self, head: &Parts, body: Bytes) -> Routed {
        let request = s3::Request::new(head, body);
        let s3 = self.s3.clone();
        Routed { service: Service::S3, intent: request.intent(), work: Box::new(move || s3.call(request)) }
    }
}

async fn handle(State(endpoint): State<Arc<Endpoint>>, head: Parts, body: Bytes) -> Response {
    let name =
        if head.headers.contains_key("x-amz-target") { "x-amzn-requestid" } else { "x-amz-request-id" };
    let request_id = unique_id();
    let mut response = endpoint.answer(head, body, &request_id).await;
    response.headers_mut().insert(name, HeaderValue::try_from(request_id).expect("an id is ASCII"));
    response
}

pub(super) fn header<'a>(head: &'a Parts, name: &str) -> Option<&'a str> {
    head.headers.get(name)?.to_str().ok()
}

/// Returns the access key id of a request that carries a Signature Version 4.
fn caller(head: &Parts) -> Option<&str> {
    let credential = header(head, "authorization")?.strip_prefix("AWS4-HMAC-SHA256 Credential=")?;
    let (access_key_id, rest) = credential.split_once('/')?;
    rest.contains("Signature=").then_some(access_key_id)
}

fn unsigned(json: bool) -> http::Response<Bytes> {
    if json {
        ApiError::new("MissingAuthenticationTokenException", "Missing Authentication Token").into_response()
    } else {
        s3::error(StatusCode::FORBIDDEN, "AccessDenied", "Access Denied")
    }
}

fn unknown_caller(json: bool) -> http::Response<Bytes> {
    if json {
        ApiError::new("UnrecognizedClientException", "The security token included in the request is invalid.")
            .into_response()
    } else {
        let message = "The access key id does not exist in our records.";
        s3::error(StatusCode::FORBIDDEN, "InvalidAccessKeyId", message)
    }
}
