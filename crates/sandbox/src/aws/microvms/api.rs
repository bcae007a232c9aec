//! This module routes the service's REST calls, and writes their replies, errors and pages.

use std::collections::HashMap;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderValue, Response, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{Exchange, Microvms};
use crate::aws::endpoint::Intent;
use crate::aws::{Access, arn, lock, wire};
use crate::images::Refusal;

pub const PATH_PREFIX: &str = "/2025-09-09/";

pub(super) type Outcome<T = Value> = Result<T, Error>;

/// An error's status, its `x-amzn-ErrorType` and its message.
pub(super) struct Error(pub StatusCode, pub &'static str, pub String);

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error(StatusCode::BAD_REQUEST, "ValidationException", message.into())
}

pub(super) fn require(holds: bool, message: &str) -> Outcome<()> {
    if holds { Ok(()) } else { Err(invalid(message)) }
}

pub(super) fn not_found(what: &str) -> Error {
    Error(StatusCode::NOT_FOUND, "ResourceNotFoundException", format!("{what} not found"))
}

pub(super) fn conflict(message: &str) -> Error {
    Error(StatusCode::CONFLICT, "ConflictException", message.into())
}

pub(super) fn over_quota(what: &str) -> Error {
    Error(
        StatusCode::PAYMENT_REQUIRED,
        "ServiceQuotaExceededException",
        format!("The quota on {what} is used up"),
    )
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NameTaken => conflict("An image has this name"),
            Refusal::Quota => over_quota("images"),
            Refusal::NotFound => not_found("Image"),
            Refusal::Building => invalid("Cannot delete MicroVM image in its current state"),
            Refusal::HasVms => invalid("Cannot delete microvm image with running microvms."),
        }
    }
}

pub(super) fn image_arn(name: &str) -> String {
    arn("lambda", &format!("microvm-image:{name}"))
}

pub(super) fn image_name(identifier: &str) -> Outcome<&str> {
    identifier.strip_prefix(&image_arn("")).ok_or_else(|| invalid("imageIdentifier must be an image's ARN"))
}

#[derive(Clone, Copy, Debug)]
enum Operation {
    RunMicrovm,
    GetMicrovm,
    TerminateMicrovm,
    ListMicrovms,
    CreateMicrovmImage,
    GetMicrovmImage,
    DeleteMicrovmImage,
    ListMicrovmImages,
    ListMicrovmImageBuilds,
    Unsupported,
}

pub struct Request {
    operation: Operation,
    method: String,
    uri: String,
    /// The VM's id or the image's ARN, if the path has one.
    identifier: String,
    query: HashMap<String, String>,
    body: Value,
}

impl Request {
    pub fn new(head: &Parts, body: &[u8]) -> Self {
        let segments: Vec<_> = head.uri.path().trim_start_matches(PATH_PREFIX).split('/').collect();
        let operation = match (head.method.as_str(), &segments[..]) {
            ("POST", ["microvms"]) => Operation::RunMicrovm,
            ("GET", ["microvms"]) => Operation::ListMicrovms,
            ("GET", ["microvms", _]) => Operation::GetMicrovm,
            ("DELETE", ["microvms", _]) => Operation::TerminateMicrovm,
            ("POST", ["microvm-images"]) => Operation::CreateMicrovmImage,
            ("GET", ["microvm-images"]) => Operation::ListMicrovmImages,
            ("GET", ["microvm-images", _]) => Operation::GetMicrovmImage,
            ("DELETE", ["microvm-images", _]) => Operation::DeleteMicrovmImage,
            ("GET", ["microvm-images", _, "versions", super::images::VERSION, "builds"]) => {
                Operation::ListMicrovmImageBuilds
            }
            _ => Operation::Unsupported,
        };
        Self {
            operation,
            method: head.method.to_string(),
            uri: head.uri.to_string(),
            identifier: percent_decode_str(segments.get(1).unwrap_or(&"")).decode_utf8_lossy().into(),
            query: form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
            body: serde_json::from_slice(body).unwrap_or_default(),
        }
    }

    fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    /// Returns the page that is asked for. Each page begins with the last item of the one before, as the service's
    /// can.
    fn page(&self, items: &[Value]) -> Outcome {
        let number = |name, default| self.parameter(name).map_or(Ok(default), str::parse::<usize>);
        let (Ok(start), Ok(size @ 1..=50)) = (number("nextToken", 0), number("maxResults", 50)) else {
            return Err(invalid("maxResults or nextToken is not valid"));
        };
        let mut page = json!({"items": Vec::from_iter(items.iter().skip(start).take(size))});
        if start + size < items.len() {
            page["nextToken"] = (start + (size - 1).max(1)).to_string().into();
        }
        Ok(page)
    }

    pub(in crate::aws) fn intent(&self, service: &Microvms) -> Intent {
        let Self { operation, identifier, body, .. } = self;
        let resource = match operation {
            Operation::RunMicrovm => body["imageIdentifier"].as_str().map(String::from),
            Operation::GetMicrovm | Operation::TerminateMicrovm => lock(&service.state)
                .vms
                .iter()
                .find(|vm| vm.id == *identifier)
                .map(|vm| vm.launch.image_identifier.clone()),
            _ => Some(identifier.clone()).filter(|arn| !arn.is_empty()),
        };
        let role = ["executionRoleArn", "buildRoleArn"].into_iter().find_map(|name| body[name].as_str());
        let passed = role.map(|role| Access::new("iam:PassRole", role));
        let connector = body.is_object().then(|| Access::new("lambda:PassNetworkConnector", "*"));
        let action = format!("lambda:{operation:?}");
        Intent {
            description: format!("{action} {identifier}"),
            access: Access::new(action, resource.unwrap_or("*".into())),
            implied: passed.into_iter().chain(connector).collect(),
        }
    }

    pub(in crate::aws) fn answer(self, service: &Microvms) -> Response<Bytes> {
        let (status, error_type, reply) = match (self.carry_out(service), self.operation) {
            (Ok(reply), Operation::CreateMicrovmImage) => (StatusCode::CREATED, None, reply),
            (Ok(reply), _) => (StatusCode::OK, None, reply),
            (Err(Error(status, name, message)), _) if message.is_empty() => (status, Some(name), json!({})),
            (Err(Error(status, name, message)), _) => (status, Some(name), json!({"message": message})),
        };
        let mut response = wire::response(status, "application/json", reply.to_string());
        if let Some(name) = error_type {
            response.headers_mut().insert("x-amzn-errortype", HeaderValue::from_static(name));
        }
        let Self { method, uri, body, .. } = self;
        let exchange = Exchange { method, uri, request: body, status: status.as_u16(), error_type, reply };
        lock(&service.state).exchanges.push(exchange);
        response
    }

    fn carry_out(&self, service: &Microvms) -> Outcome {
        if !lock(&service.state).settings.is_served {
            return Err(Error(StatusCode::FORBIDDEN, "AccessDeniedException", String::new()));
        }
        let Self { identifier, body, .. } = self;
        match self.operation {
            Operation::RunMicrovm => service.run_vm(body),
            Operation::GetMicrovm => service.get_vm(identifier),
            Operation::TerminateMicrovm => service.terminate_vm(identifier),
            Operation::ListMicrovms => self.page(&service.list_vms(self.parameter("imageIdentifier"))),
            Operation::CreateMicrovmImage => service.create_image(body),
            Operation::GetMicrovmImage => service.get_image(image_name(identifier)?),
            Operation::DeleteMicrovmImage => service.delete_image(image_name(identifier)?),
            Operation::ListMicrovmImages => self.page(&service.list_images(self.parameter("nameFilter"))),
            Operation::ListMicrovmImageBuilds => self.page(&[service.build_of(image_name(identifier)?)?]),
            Operation::Unsupported => Err(invalid("The sandbox does not implement this request")),
        }
    }
}
