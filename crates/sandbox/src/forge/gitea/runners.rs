//! These handlers serve Gitea's API for runners.

use std::cmp::Reverse;

use http::StatusCode;
use jiff::Timestamp;
use serde_json::json;

use super::{page_or_all, shapes};
use crate::forge::wire::{self, Answer, Counted, Incoming, Refusal, Reply};
use crate::forge::{Forge, Runner, RunnerId, Scope, digest};

/// Answers with the scope's registration token, which is the same on every call.
pub(super) fn registration_token(forge: &mut Forge, scope: Scope) -> Reply {
    let token = digest(&format!("{scope:?}"), 0);
    let response = wire::ok(&json!({ "token": token }));
    forge.registration_tokens.insert(token, scope);
    response
}

pub(super) fn list_runners(forge: &Forge, request: &Incoming, scope: Scope) -> Reply {
    let mut all: Vec<_> = match scope {
        Scope::Instance => forge.runners().collect(),
        _ => forge.scopes[&scope].runners.iter().map(|id| &forge.runners[id]).collect(),
    };
    // Online runners come first, so pages move as runners connect.
    all.sort_by_key(|runner| Reverse(runner.is_online(request.now)));
    let rows = page_or_all(request).of(all.iter()).map(|runner| shapes::runner(forge, runner, request.now));
    wire::ok(&Counted { key: "runners", total: all.len(), rows: rows.collect() })
}

pub(super) fn get_runner(forge: &Forge, scope: Scope, id: RunnerId, now: Timestamp) -> Answer {
    Ok(wire::ok(&shapes::runner(forge, runner_in(forge, scope, id)?, now)))
}

/// Deletes a runner even while it is busy, as Gitea does.
pub(super) fn delete_runner(forge: &mut Forge, scope: Scope, id: RunnerId, now: Timestamp) -> Answer {
    runner_in(forge, scope, id)?;
    forge.delete_runner(id, now);
    Ok(wire::empty(StatusCode::NO_CONTENT))
}

fn runner_in(forge: &Forge, scope: Scope, id: RunnerId) -> Result<&Runner, Refusal> {
    match forge.runner(id) {
        Some(runner) if scope == Scope::Instance || runner.scope == scope => Ok(runner),
        Some(_) => Err(Refusal::new(StatusCode::NOT_FOUND, "No permission to access this runner")),
        None => Err(Refusal::new(StatusCode::NOT_FOUND, "Runner not found")),
    }
}
