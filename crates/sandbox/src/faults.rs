//! Faults that a stand-in plays in place of, or after, its normal behaviour.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};

use crate::lock;

#[derive(Clone, Debug)]
pub enum Fault {
    /// Answer with this, and do nothing.
    Reply(Response<Bytes>),
    /// Do the work, then close the connection without answering.
    LoseReply,
    /// Do nothing and never answer.
    Hang,
    /// Wait, then behave normally.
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

struct Rule {
    needle: String,
    remaining: usize,
    fault: Fault,
}

/// The faults that are armed. Clones share them.
#[derive(Clone, Default)]
pub struct Faults(Arc<Mutex<Vec<Rule>>>);

impl Faults {
    /// Play `fault` on the next `times` calls whose description contains `needle`.
    pub fn inject(&self, needle: impl Into<String>, times: usize, fault: Fault) {
        lock(&self.0).push(Rule { needle: needle.into(), remaining: times, fault });
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }

    /// The fault to play on a call, described as `ecs:RunTask` or `GET /path?query`.
    pub fn take(&self, call: &str) -> Option<Fault> {
        let mut rules = lock(&self.0);
        let rule = rules.iter_mut().find(|rule| rule.remaining > 0 && call.contains(&rule.needle))?;
        rule.remaining -= 1;
        Some(rule.fault.clone())
    }
}
