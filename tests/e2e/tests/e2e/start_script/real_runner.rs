//! The script with GitHub's real runner, which talks to a minimal broker on loopback.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Method, StatusCode};
use muster_e2e::tools;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::task::{IDLE_TIMEOUT, Kind, Setup, Task, play};

#[derive(Default)]
struct Broker {
    refuses_version: bool,
    requests: Mutex<Vec<String>>,
}

async fn answer(State(broker): State<Arc<Broker>>, request: Request) -> Response {
    let (method, uri) = (request.method(), request.uri());
    // Only a request meant for another host, sent here as to a proxy, names its host.
    broker.requests.lock().unwrap().push(format!("{method} {}{}", uri.host().unwrap_or(""), uri.path()));
    match (method, uri.path()) {
        (&Method::POST, "/session") => {
            Json(json!({"sessionId": "5b1c6c0e-7f0a-4d5e-9c53-0d6f1f0a2b3c"})).into_response()
        }
        (&Method::DELETE, "/session") => StatusCode::OK.into_response(),
        (_, "/message") if broker.refuses_version => {
            let refusal = json!({
                "source": "actions-broker-listener",
                "errorKind": "RunnerVersionTooOld",
                "errorMessage": "Runner version v2.324.0 is deprecated and cannot receive messages.",
            });
            (StatusCode::FORBIDDEN, Json(refusal)).into_response()
        }
        (_, "/message") => {
            tokio::time::sleep(Duration::from_secs(50)).await;
            StatusCode::ACCEPTED.into_response()
        }
        _ => StatusCode::NOT_FOUND.into_response(),
    }
}

fn jit_config(url: &str) -> String {
    let encode = |file: Value| BASE64_STANDARD.encode(file.to_string());
    encode(json!({
        ".runner": encode(json!({
            "AgentId": 1, "AgentName": "muster-test", "Ephemeral": true, "DisableUpdate": true,
            "ServerUrl": url, "ServerUrlV2": url, "UseV2Flow": true, "GitHubUrl": url, "WorkFolder": "_work",
        })),
        ".credentials": encode(json!({"Scheme": "OAuthAccessToken", "Data": {"token": "test"}})),
    }))
}

fn start(setup: Setup, runtime: &Runtime, broker: &Arc<Broker>) -> Task {
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    runtime.spawn(
        axum::serve(listener, Router::new().fallback(answer).with_state(broker.clone())).into_future(),
    );

    let program = setup.bin().join("Runner.Listener");
    fs::remove_file(&program).unwrap();
    symlink(tools::path("Runner.Listener"), program).unwrap();
    setup
        .env("MUSTER_CREDENTIAL", &jit_config(&url))
        .env("http_proxy", &url)
        .env("https_proxy", &url)
        .env("no_proxy", "127.0.0.1")
        .env("DOTNET_SYSTEM_GLOBALIZATION_INVARIANT", "1")
        .env("ACTIONS_RUNNER_PRINT_LOG_TO_STDOUT", "1") // As in GitHub's image.
        .start("")
}

#[test]
fn the_real_runner_comes_online_in_a_private_root_and_retires() {
    let runtime = Runtime::new().unwrap();
    play(&[Kind::GitHub], |setup| {
        let broker = Arc::default();
        let mut task = start(setup, &runtime, &broker);
        task.until("a poll for jobs", || broker.requests.lock().unwrap().len() >= 2);
        task.pass(IDLE_TIMEOUT);
        task.pass(1);
        let output = task.ends(80, "no job came");
        assert!(output.starts_with("muster: Runner.Listener version 2.324.0\n"), "{output}");
        assert_eq!(*broker.requests.lock().unwrap(), ["POST /session", "GET /message", "DELETE /session"]);
    });
    assert!(!tools::path("Runner.Listener").with_file_name("../.credentials").exists());
}

#[test]
fn the_real_runner_refused_as_deprecated_is_too_old() {
    let runtime = Runtime::new().unwrap();
    play(&[Kind::GitHub], |setup| {
        let broker = Arc::new(Broker { refuses_version: true, ..Broker::default() });
        start(setup, &runtime, &broker).ends(82, "GitHub refuses version 2.324.0");
    });
}
