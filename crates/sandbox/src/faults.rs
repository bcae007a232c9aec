//! Faults that a test can inject into a stand-in, to replace or delay its normal behaviour.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};

use crate::lock;

#[derive(Clone, Debug)]
pub enum Fault {
    /// The stand-in sends this reply without doing the work.
    Reply(Response<Bytes>),
    /// The stand-in does the work, then closes the connection without answering.
    LoseReply,
    /// The stand-in does nothing and never answers.
    Hang,
    /// The stand-in waits, then behaves normally.
    Delay(Duration),
}

impl Fault {
    pub fn reply(
        status: StatusCode,
        headers: &[(&'static str, &'static str)],
        body: impl Into<Bytes>,
    ) -> Self {
        let mut response = Response::new(body.into());
        *response.status_mut() = status;
        for &(name, value) in headers {
            response.headers_mut().insert(name, http::HeaderValue::from_static(value));
        }
        Self::Reply(response)
    }
}

struct Rule<F> {
    needle: String,
    remaining: usize,
    fault: F,
}

/// The faults that are waiting for a matching call. Clones share the same list.
#[derive(Clone)]
pub struct Faults<F = Fault>(Arc<Mutex<Vec<Rule<F>>>>);

impl<F> Default for Faults<F> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<F: Clone> Faults<F> {
    /// Applies `fault` to the next `times` calls whose description contains `needle`.
    pub fn inject(&self, needle: impl Into<String>, times: usize, fault: F) {
        lock(&self.0).push(Rule { needle: needle.into(), remaining: times, fault });
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).is_empty()
    }

    /// Takes the fault to apply to a call, given a description such as `ecs:RunTask` or `GET /path?query`.
    pub fn take(&self, call: &str) -> Option<F> {
        let mut rules = lock(&self.0);
        let rule = rules.iter_mut().find(|rule| rule.remaining > 0 && call.contains(&rule.needle))?;
        rule.remaining -= 1;
        Some(rule.fault.clone())
    }
}
