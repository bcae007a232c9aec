//! The runners API.

use std::cmp::Reverse;

use bytes::Bytes;
use http::{Response, StatusCode};
use jiff::Timestamp;
use serde_json::json;

use crate::forge::wire::{self, Answer, Counted, Incoming, Refusal};
use crate::forge::{Forge, Runner, RunnerId, Scope, digest};

impl Forge {
    /// One per scope, the same on every call.
    pub(super) fn registration_token(&mut self, scope: Scope) -> Response<Bytes> {
        let token = digest(&format!("{scope:?}"), 0);
        let response = wire::ok(&json!({ "token": token }));
        self.registration_tokens.insert(token, scope);
        response
    }

    pub(super) fn list_scope_runners(&self, request: &Incoming, scope: Scope) -> Response<Bytes> {
        let mut all: Vec<_> = match scope {
            Scope::Instance => self.runners().collect(),
            _ => self.scopes[&scope].runners.iter().map(|id| &self.runners[id]).collect(),
        };
        // Online runners come first, so pages move as runners connect.
        all.sort_by_key(|runner| Reverse(runner.is_online(request.now)));
        let rows =
            self.page_or_all(request).of(all.iter()).map(|runner| self.gitea_runner(runner, request.now));
        wire::ok(&Counted { key: "runners", total: all.len(), rows: rows.collect() })
    }

    pub(super) fn show_runner(&self, scope: Scope, id: RunnerId, now: Timestamp) -> Answer {
        Ok(wire::ok(&self.gitea_runner(self.runner_within(scope, id)?, now)))
    }

    /// Busy runners go too.
    pub(super) fn deregister(&mut self, scope: Scope, id: RunnerId, now: Timestamp) -> Answer {
        self.runner_within(scope, id)?;
        self.delete_runner(id, now);
        Ok(wire::empty(StatusCode::NO_CONTENT))
    }

    fn runner_within(&self, scope: Scope, id: RunnerId) -> Result<&Runner, Refusal> {
        match self.runner(id) {
            Some(runner) if scope == Scope::Instance || runner.scope == scope => Ok(runner),
            Some(_) => Err(Refusal::new(StatusCode::NOT_FOUND, "No permission to access this runner")),
            None => Err(Refusal::new(StatusCode::NOT_FOUND, "Runner not found")),
        }
    }
}
