//! These handlers serve the six calls with which GitHub's real runner takes a job and reports its result.
//!
//! The calls are undocumented, so they follow the runner's source. Logs, artifacts and actions are left out.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use http::StatusCode;
use jiff::SignedDuration;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::forge::credential::broker_url;
use crate::forge::model::Presence;
use crate::forge::runners::runner_token;
use crate::forge::wire::{self, Answer, Incoming, Refusal, Reply};
use crate::forge::{Conclusion, Forge, Job, JobId, JobState, RunnerId, uuid};

const JOB_LOCK: SignedDuration = SignedDuration::from_mins(10);

/// The state of a connected runner. It outlives the registration, which a cancellation removes at once.
#[derive(Clone, Copy)]
pub(super) enum Session {
    Listening,
    Offered(JobId),
    Working(JobId),
    /// The runner has reported its job's result, or has been told that the job is cancelled.
    Spent,
}

#[derive(Deserialize)]
struct Completion {
    conclusion: String,
}

pub(super) fn serve(forge: &mut Forge, request: &Incoming, runner: RunnerId, call: &str) -> Answer {
    let token = match call {
        "renewjob" | "completejob" => job_token(runner),
        _ => runner_token(runner),
    };
    if request.token() != Some(&token) {
        return Err(Refusal::plain(StatusCode::UNAUTHORIZED));
    }
    if let Ok(registration) = forge.runner_mut(runner) {
        registration.presence = Presence::LastSeen(request.now);
    }
    let session = forge.github.sessions.get(&runner).copied();
    match (request.method(), call, session) {
        ("POST", "session", _) => Ok(open_session(forge, runner)),
        ("DELETE", "session", _) => {
            forge.github.sessions.remove(&runner);
            Ok(wire::ok(&json!({})))
        }
        ("GET", "message", Some(session)) => Ok(next_message(forge, request, runner, session)),
        ("POST", "acquirejob", Some(Session::Offered(job))) => Ok(acquire_job(forge, runner, job)),
        ("POST", "renewjob", _) => Ok(wire::ok(&json!({ "lockedUntil": request.now + JOB_LOCK }))),
        ("POST", "completejob", _) => complete_job(forge, request, runner),
        _ => Err(Refusal::not_found()),
    }
}

fn open_session(forge: &mut Forge, runner: RunnerId) -> Reply {
    if forge.runner(runner).is_none() {
        return runner_not_found();
    }
    forge.github.sessions.insert(runner, Session::Listening);
    wire::ok(&json!({ "sessionId": uuid(runner) }))
}

/// Answers with the runner's next message, or with 202 if there is none.
fn next_message(forge: &mut Forge, request: &Incoming, runner: RunnerId, session: Session) -> Reply {
    let (next, number, kind, body) = match session {
        Session::Listening => match forge.fetch(runner, request.now) {
            Err(_) => return runner_not_found(),
            Ok(None) => return wire::empty(StatusCode::ACCEPTED),
            Ok(Some(job)) => {
                let url = broker_url(&forge.settings.base_url, runner);
                let offer =
                    json!({ "id": job.to_string(), "runner_request_id": uuid(job), "run_service_url": url });
                (Session::Offered(job), 1, "RunnerJobRequest", offer)
            }
        },
        Session::Working(job) if running_job(forge, job).is_none() => {
            (Session::Spent, 2, "JobCancellation", json!({ "jobId": uuid(job), "timeout": "00:05:00" }))
        }
        _ => return wire::empty(StatusCode::ACCEPTED),
    };
    forge.github.sessions.insert(runner, next);
    wire::ok(&json!({ "messageId": number, "messageType": kind, "body": body.to_string() }))
}

fn acquire_job(forge: &mut Forge, runner: RunnerId, job: JobId) -> Reply {
    let Some(request) = running_job(forge, job).map(|job| job_request(forge, job, runner)) else {
        forge.github.sessions.insert(runner, Session::Listening);
        let error =
            json!({ "source": "actions-run-service", "statusCode": 404, "errorMessage": "The job is over." });
        return wire::json(StatusCode::NOT_FOUND, &error);
    };
    forge.github.sessions.insert(runner, Session::Working(job));
    wire::ok(&request)
}

fn complete_job(forge: &mut Forge, request: &Incoming, runner: RunnerId) -> Answer {
    let invalid = || Refusal::new(StatusCode::BAD_REQUEST, "The job has no known conclusion.");
    let completion: Completion = serde_json::from_slice(request.http.body()).map_err(|_| invalid())?;
    let conclusion = match completion.conclusion.as_str() {
        "succeeded" | "succeededWithIssues" => Conclusion::Success,
        "failed" | "abandoned" => Conclusion::Failure,
        "canceled" => Conclusion::Cancelled,
        "skipped" => Conclusion::Skipped,
        _ => return Err(invalid()),
    };
    forge.github.sessions.entry(runner).and_modify(|session| *session = Session::Spent);
    // A cancelled job has lost its runner's registration already, and its report changes nothing.
    forge.finish(runner, conclusion, request.now).ok();
    Ok(wire::ok(&json!({})))
}

fn running_job(forge: &Forge, job: JobId) -> Option<&Job> {
    forge.job(job).filter(|job| job.state == JobState::Running)
}

fn job_request(forge: &Forge, job: &Job, runner: RunnerId) -> Value {
    let url = broker_url(&forge.settings.base_url, runner);
    let message = format!("The commit of run {}", job.run);
    let github = json!({
        "repository": forge.repos[&job.repo].full_name,
        "run_id": job.run.to_string(),
        "workflow": "ci",
        "server_url": forge.settings.base_url.trim_end_matches("/api/v3"),
        "event_name": "push",
        "event": { "ref": "refs/heads/main", "head_commit": { "message": message } },
    });
    json!({
        "messageType": "RunnerJobRequest",
        "plan": { "planId": uuid(job.run), "planType": "actions", "version": 0 },
        "timeline": { "id": uuid(job.run) },
        "jobId": uuid(job.id),
        "jobDisplayName": job.spec.name,
        "jobName": "__default",
        "requestId": 0,
        "resources": { "endpoints": [{
            "name": "SystemVssConnection",
            "url": url,
            "authorization": { "scheme": "OAuth", "parameters": { "AccessToken": job_token(runner) } },
            "data": {},
        }] },
        "variables": { "system.github.token": { "value": format!("ghs_job{}", job.id), "isSecret": true } },
        "contextData": { "github": context(&github), "vars": context(&json!(job.spec.vars)) },
        "steps": (1..).zip(&job.spec.steps).map(|(number, script)| step(number, script)).collect::<Value>(),
    })
}

fn runner_not_found() -> Reply {
    let error = json!({
        "source": "actions-broker-listener",
        "errorKind": "RunnerNotFound",
        "errorMessage": "The runner registration has been deleted.",
    });
    wire::json(StatusCode::NOT_FOUND, &error)
}

/// Returns a job's token as a JWT, because the runner reads its claims. The signature is never checked.
fn job_token(runner: RunnerId) -> String {
    let header = json!({ "typ": "JWT", "alg": "HS256" });
    let claims = json!({ "iss": "stand-in", "aud": "stand-in", "nbf": 1, "exp": 4_000_000_000_u32 });
    [header.to_string(), claims.to_string(), runner_token(runner)]
        .map(|part| URL_SAFE_NO_PAD.encode(part))
        .join(".")
}

/// Describes a `run` step. The runner's templates tag a literal with 0 and a mapping with 2.
fn step(number: u64, script: &str) -> Value {
    let literal = |text| json!({ "type": 0, "lit": text });
    let name = format!("__run_{number}");
    json!({
        "type": "action",
        "id": uuid(number),
        "name": name,
        "contextName": name,
        "condition": "success()",
        "reference": { "type": "script" },
        "inputs": { "type": 2, "map": [{ "Key": literal("script"), "Value": literal(script) }] },
    })
}

/// Encodes objects and strings as the runner's expression contexts hold them.
fn context(value: &Value) -> Value {
    let entries = |fields: &Map<_, _>| -> Value {
        fields.iter().map(|(key, value)| json!({ "k": key, "v": context(value) })).collect()
    };
    value.as_object().map_or_else(|| value.clone(), |fields| json!({ "t": 2, "d": entries(fields) }))
}
