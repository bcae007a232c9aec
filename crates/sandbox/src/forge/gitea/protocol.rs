//! Gitea's runners speak Connect with JSON, in which 64-bit integers are strings and every failure is a 500.

use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::forge::runners::runner_token;
use crate::forge::wire::{self, Incoming, Reply};
use crate::forge::{Call, Conclusion, Forge, Gone, RunnerId, Scope, uuid};

/// The fields of all five requests, combined in one type.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Message {
    name: String,
    token: String,
    version: String,
    labels: Vec<String>,
    ephemeral: bool,
    tasks_version: Value,
    state: TaskState,
    rows: Vec<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TaskState {
    id: Value,
    result: Option<String>,
}

struct Failure(&'static str);

impl From<Gone> for Failure {
    fn from(Gone: Gone) -> Self {
        Self("rpc error: code = Unauthenticated desc = unregistered runner")
    }
}

pub(super) fn serve(forge: &mut Forge, request: &Incoming, method: &str) -> Reply {
    let error =
        |status, code, message: &str| wire::json(status, &json!({ "code": code, "message": message }));
    if request.method() != "POST" {
        return wire::empty(StatusCode::METHOD_NOT_ALLOWED);
    }
    if !request.header("content-type").is_some_and(|value| value.starts_with("application/json")) {
        return wire::empty(StatusCode::UNSUPPORTED_MEDIA_TYPE);
    }
    let message: Message = match serde_json::from_slice(request.http.body()) {
        Ok(message) => message,
        Err(cause) => return error(StatusCode::BAD_REQUEST, "invalid_argument", &cause.to_string()),
    };
    let reply = match method {
        "Register" => register_runner(forge, message),
        "Declare" => declare(forge, request, message),
        "FetchTask" => fetch_task(forge, request, &message),
        "UpdateLog" => update_log(forge, request, &message),
        "UpdateTask" => update_task(forge, request, message.state),
        _ => return wire::empty(StatusCode::NOT_FOUND),
    };
    match reply {
        Ok(body) => wire::ok(&body),
        Err(Failure(message)) => error(StatusCode::INTERNAL_SERVER_ERROR, "unknown", message),
    }
}

fn register_runner(forge: &mut Forge, message: Message) -> Result<Value, Failure> {
    forge.usage.count(Call::Register).paid += 1;
    if message.token.is_empty() || message.name.is_empty() {
        return Err(Failure("missing runner token, name"));
    }
    let scope = forge.registration_tokens.get(&message.token).copied();
    let is_closed = |id| forge.repos[&id].removed || forge.repos[&id].refuses_runners;
    let scope = scope.filter(|scope| !matches!(scope, Scope::Repo(id) if is_closed(*id)));
    let scope = scope.ok_or(Failure("runner registration token not found"))?;
    let id = forge.register(scope, message.name, message.labels, message.ephemeral);
    let mut runner = describe_runner(forge, id);
    runner["token"] = runner_token(id).into();
    if message.ephemeral {
        runner["ephemeral"] = true.into();
    }
    Ok(json!({ "runner": runner }))
}

fn declare(forge: &mut Forge, request: &Incoming, message: Message) -> Result<Value, Failure> {
    let id = forge.hear_from(request)?;
    let runner = forge.runner_mut(id)?;
    runner.labels = message.labels;
    runner.stalled_at = None;
    let mut runner = describe_runner(forge, id);
    runner["version"] = message.version.into();
    Ok(json!({ "runner": runner }))
}

fn fetch_task(forge: &mut Forge, request: &Incoming, message: &Message) -> Result<Value, Failure> {
    let id = forge.hear_from(request)?;
    let version = (forge.scopes[&forge.runners[&id].scope].queue_version + 1).to_string();
    let mut reply = json!({ "tasksVersion": version });
    // Gitea does not search the queue for a runner that has already seen the queue's current version.
    if message.tasks_version != version
        && let Some(job) = forge.fetch(id, request.now)?
    {
        let job = &forge.jobs[&job];
        let repository = &forge.repos[&job.repo].full_name;
        let context =
            json!({ "job": job.spec.name, "repository": repository, "run_id": job.run.to_string() });
        // A task's id differs from its job's id on Gitea, so the runner's id serves as the task's.
        reply["task"] = json!({ "id": id.to_string(), "context": context });
    }
    Ok(reply)
}

fn update_log(forge: &mut Forge, request: &Incoming, message: &Message) -> Result<Value, Failure> {
    forge.hear_from(request)?;
    Ok(json!({ "ackIndex": message.rows.len().to_string() }))
}

fn update_task(forge: &mut Forge, request: &Incoming, state: TaskState) -> Result<Value, Failure> {
    let id = forge.hear_from(request)?;
    let conclusion = match state.result.as_deref() {
        Some("RESULT_SUCCESS") => Conclusion::Success,
        Some("RESULT_FAILURE") => Conclusion::Failure,
        Some("RESULT_CANCELLED") => Conclusion::Cancelled,
        Some("RESULT_SKIPPED") => Conclusion::Skipped,
        _ => return Ok(json!({ "state": { "id": state.id } })),
    };
    forge.finish(id, conclusion, request.now)?;
    Ok(json!({ "state": { "id": state.id, "result": state.result } }))
}

fn describe_runner(forge: &Forge, id: RunnerId) -> Value {
    let runner = &forge.runners[&id];
    json!({ "id": id.to_string(), "uuid": uuid(id), "name": runner.name, "labels": runner.labels })
}
