//! The error of a call to an outside service. It carries the call, so that any report of it can name the call.

use std::fmt;
use std::time::Duration;

use muster_core::text::truncated;

use crate::ports::bucket::SECRET_MARK;

pub type Result<T, E = CallError> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// There was no answer, or a server error. If the call was sent, it may have taken effect.
    Unknown,
    /// The reply is not what the API describes, so the call may have taken effect.
    Malformed,
    /// The reply is larger than Muster reads. A smaller page may fit.
    TooLarge,
    /// Other writers kept changing the record that the call was to update.
    Contended,
    /// The service said no, or the call cannot be made as things are set up. Trying again will not help.
    Refused,
    RateLimited(Duration),
    /// A scan left the call unmade, to stay within its share of the allowance or its time.
    Yielded,
}

/// Why a service refused a call, with the HTTP status that says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    BadRequest = 400,
    Unauthorized = 401,
    Forbidden = 403,
    /// The forges also answer this for what the credential may not see.
    NotFound = 404,
    Conflict = 409,
    Gone = 410,
    Unprocessable = 422,
}

#[derive(Clone, Debug, thiserror::Error)]
pub struct CallError(Box<Details>);

#[derive(Clone, Debug)]
pub struct Details {
    pub failure: Failure,
    /// The HTTP method, or an AWS action such as `ecs:RunTask`.
    pub method: String,
    /// The URL, or the AWS resource.
    pub url: String,
    pub status: Option<u16>,
    pub request_id: Option<String>,
    pub body: String,
    /// False if the call certainly had no effect, as when the credential for it could not be had.
    pub sent: bool,
}

impl CallError {
    pub fn new(failure: Failure, method: impl fmt::Display, url: &str, body: &str) -> Self {
        let body = truncated(&without_key_secrets(body.trim()), 300);
        Self(Box::new(Details {
            failure,
            method: method.to_string(),
            url: without_key_secrets(url),
            status: None,
            request_id: None,
            body,
            sent: true,
        }))
    }

    pub fn answered(mut self, status: u16, request_id: Option<&str>) -> Self {
        self.0.status = Some(status);
        self.0.request_id = request_id.map(|id| truncated(id, 100));
        self
    }

    pub fn reclassified(mut self, failure: Failure) -> Self {
        self.0.failure = failure;
        self
    }

    /// Marks a call that never left the function, or that the service turned away before looking at it.
    pub fn unsent(mut self) -> Self {
        self.0.sent = false;
        self
    }

    /// Converts this error into the error of another call, which could not be made without `what`. The result keeps
    /// the kind of failure, so that an outage is not taken for a refusal. It drops the status, which is not the
    /// answer to that other call.
    pub fn while_getting(&self, what: &str) -> Self {
        Self::new(self.failure, "get", what, &self.to_string()).unsent()
    }

    /// Whether the service refused the call for one of these reasons.
    pub fn is_any(&self, rejections: &[Rejection]) -> bool {
        let has_status = |rejection: &Rejection| self.status == Some(*rejection as u16);
        self.failure == Failure::Refused && rejections.iter().any(has_status)
    }

    pub fn is(&self, rejection: Rejection) -> bool {
        self.is_any(&[rejection])
    }
}

/// Removes the secret from each key of a MicroVM's object in `text`, since errors are logged and stored.
fn without_key_secrets(text: &str) -> String {
    let is_secret = |part: &str| part.bytes().take_while(u8::is_ascii_hexdigit).count() >= 32;
    let parts = text.split(SECRET_MARK).enumerate().map(|(position, part)| match position {
        1.. if is_secret(part) => part.trim_start_matches(|c: char| c.is_ascii_hexdigit()),
        _ => part,
    });
    Vec::from_iter(parts).join(&SECRET_MARK.to_string())
}

impl std::ops::Deref for CallError {
    type Target = Details;

    fn deref(&self) -> &Details {
        &self.0
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.method, self.url)?;
        if let Some(status) = self.status {
            write!(f, " answered {status}")?;
        }
        if let Some(id) = &self.request_id {
            write!(f, " (request {id})")?;
        }
        write!(f, ": {}", self.body)
    }
}

/// Formats an error and its causes on one line.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}
