//! These handlers serve GitHub's API for runners, and the small protocol of the stand-in runner.

use http::StatusCode;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::shapes::RunnerShape;
use super::{conditional, page, shapes, with_link_header};
use crate::forge::wire::{self, Answer, Counted, Incoming, Refusal, Reply};
use crate::forge::{Conclusion, Forge, Gone, OwnerId, Runner, RunnerId, Scope};

const DEFAULT_GROUP: u64 = 1;

#[derive(Deserialize)]
struct JitRequest {
    name: String,
    runner_group_id: u64,
    labels: Vec<String>,
}

#[derive(Serialize)]
struct JitReply<'a> {
    runner: RunnerShape<'a>,
    encoded_jit_config: String,
}

pub(super) fn generate_jit_config(forge: &mut Forge, request: &Incoming, scope: Scope) -> Answer {
    let invalid =
        |why: &str| Refusal::new(StatusCode::UNPROCESSABLE_ENTITY, format!("Invalid request. {why}"));
    let JitRequest { name, runner_group_id, labels } =
        serde_json::from_slice(request.http.body()).map_err(|error| invalid(&error.to_string()))?;
    if !(1..=64).contains(&name.chars().count()) {
        return Err(invalid("A runner's name has 1 to 64 characters."));
    }
    if !(1..=100).contains(&labels.len()) {
        return Err(invalid("A runner has 1 to 100 labels."));
    }
    if runner_group_id == 0 {
        return Err(Refusal::not_found());
    }
    if forge.scopes[&scope].runner_names.contains_key(&name) {
        let message = format!("Already exists - A runner with the name {name} already exists.");
        return Err(Refusal::new(StatusCode::CONFLICT, message));
    }
    let id = forge.register(scope, name, labels, true);
    let runner = shapes::runner(forge, &forge.runners[&id], request.now);
    let encoded_jit_config = forge.credential_of(id).encoded();
    Ok(wire::json(StatusCode::CREATED, &JitReply { runner, encoded_jit_config }))
}

pub(super) fn list_runners(forge: &Forge, request: &Incoming, scope: Scope) -> Reply {
    let index = &forge.scopes[&scope];
    let (total, ids): (_, Vec<_>) = match request.param("name").map(|name| index.runner_names.get(name)) {
        Some(named) => (named.iter().len(), page(request).of(named.into_iter()).collect()),
        None => (index.runners.len(), page(request).of(index.runners.iter()).collect()),
    };
    let rows: Vec<_> = ids.iter().map(|id| shapes::runner(forge, &forge.runners[id], request.now)).collect();
    let content: Vec<_> = rows.iter().map(RunnerShape::content).collect();
    let response = conditional(request, (total, content), || Counted { key: "runners", total, rows });
    with_link_header(forge, response, request, scope, total)
}

pub(super) fn get_runner(forge: &Forge, request: &Incoming, scope: Scope, id: RunnerId) -> Answer {
    let runner = shapes::runner(forge, runner_in(forge, scope, id)?, request.now);
    Ok(conditional(request, runner.content(), || runner))
}

pub(super) fn delete_runner(forge: &mut Forge, scope: Scope, id: RunnerId, now: Timestamp) -> Answer {
    let runner = runner_in(forge, scope, id)?;
    if shows_busy(forge, runner) {
        let message = format!("Bad request - Runner \"{}\" is still running a job", runner.name);
        return Err(Refusal::new(StatusCode::UNPROCESSABLE_ENTITY, message));
    }
    forge.delete_runner(id, now);
    Ok(wire::empty(StatusCode::NO_CONTENT))
}

/// Answers with a runner group. Every id from 1 up names a group, and all groups have the same settings.
pub(super) fn get_runner_group(forge: &Forge, request: &Incoming, org: OwnerId, id: u64) -> Answer {
    let name = match id {
        0 => return Err(Refusal::not_found()),
        DEFAULT_GROUP => "Default".to_owned(),
        _ => format!("Group {id}"),
    };
    let login = &forge.owners[&org].login;
    let url = format!("{}/orgs/{login}/actions/runner-groups/{id}", forge.settings.base_url);
    let admits_public = forge.settings.group_admits_public;
    Ok(conditional(request, (id, admits_public), || {
        json!({
            "id": id, "name": name, "visibility": "all", "default": id == DEFAULT_GROUP, "inherited": false,
            "runners_url": format!("{url}/runners"), "allows_public_repositories": admits_public,
        })
    }))
}

pub(super) fn shows_busy(forge: &Forge, runner: &Runner) -> bool {
    runner.job.is_some() && !forge.settings.hide_busy
}

fn runner_in(forge: &Forge, scope: Scope, id: RunnerId) -> Result<&Runner, Refusal> {
    forge.runner(id).filter(|runner| runner.scope == scope).ok_or_else(Refusal::not_found)
}

/// Serves `POST /_runner/ACTION`, which only this stand-in has. A 410 means that the registration is gone.
pub(super) fn serve_stand_in_runner(forge: &mut Forge, request: &Incoming, action: &str) -> Answer {
    let gone = |Gone| Refusal::new(StatusCode::GONE, "The runner registration has been deleted");
    let id = forge.hear_from(request).map_err(gone)?;
    let mut taken = None;
    match action {
        "heartbeat" => {}
        "fetch" => taken = forge.fetch(id, request.now).map_err(gone)?,
        _ => {
            let conclusion = Conclusion::ALL.into_iter().find(|conclusion| conclusion.as_str() == action);
            forge.finish(id, conclusion.ok_or_else(Refusal::not_found)?, request.now).map_err(gone)?;
        }
    }
    let job = taken.map(|id| &forge.jobs[&id]).map(|job| {
        let repository = &forge.repos[&job.repo].full_name;
        json!({ "id": job.id, "name": job.spec.name, "repository": repository })
    });
    Ok(wire::ok(&json!({ "job": job })))
}
