//! The script with GitHub's real runner and no job. The runner talks to the GitHub stand-in.

use std::fs;
use std::os::unix::fs::symlink;

use http::{Request, StatusCode};
use muster_e2e::real_runner::Proxy;
use muster_e2e::tools;
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{Forge, ForgeServer, TOKEN};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::task::{IDLE_TIMEOUT, Kind, Setup, Task, play};

fn jit_config(github: &ForgeServer) -> String {
    let body = json!({ "name": "muster-test", "runner_group_id": 1, "labels": ["small"] });
    let request = Request::post("/api/v3/repos/acme/widgets/actions/runners/generate-jitconfig")
        .header("authorization", format!("Bearer {TOKEN}"))
        .header("user-agent", "test")
        .body(body.to_string().into())
        .unwrap();
    let reply = github.with(|forge, now| forge.handle(&request, now));
    serde_json::from_slice::<Value>(reply.body()).unwrap()["encoded_jit_config"].as_str().unwrap().into()
}

/// Runs `story` with a setup that starts the real runner, which is registered at a stand-in of its own.
fn play_real(story: impl Fn(Setup, &ForgeServer) + Sync) {
    let runtime = Runtime::new().unwrap();
    play(&[Kind::GitHub], |setup| {
        let _context = runtime.enter();
        let mut forge = Forge::github();
        forge.add_repo("acme/widgets");
        let github = ForgeServer::start(forge);
        let proxy = Proxy::start();
        github.log_requests();

        let program = setup.bin().join("Runner.Listener");
        fs::remove_file(&program).unwrap();
        symlink(tools::path("Runner.Listener"), program).unwrap();
        let setup = proxy.environment().iter().fold(setup, |setup, (name, value)| setup.env(name, value));
        story(setup.env("MUSTER_CREDENTIAL", &jit_config(&github)), &github);
        assert_eq!(proxy.refused(), [""; 0]);
    });
}

/// Returns the method and the last path segment of each request, such as `GET message`.
fn calls(github: &ForgeServer) -> Vec<String> {
    let name = |path: &str| path.split('?').next().unwrap().rsplit('/').next().unwrap().to_owned();
    github.requests().iter().map(|request| format!("{} {}", request.method, name(&request.path))).collect()
}

fn start_polling(setup: Setup, github: &ForgeServer) -> Task {
    let task = setup.start("");
    task.until("a poll for jobs", || calls(github).len() >= 2);
    task
}

#[test]
fn the_real_runner_comes_online_in_a_private_root_and_retires() {
    play_real(|setup, github| {
        let mut task = start_polling(setup, github);
        assert!(github.with(|forge, now| forge.runners().any(|runner| runner.is_online(now))));
        task.pass(IDLE_TIMEOUT);
        task.pass(1);
        let output = task.ends(80, "no job came");
        assert!(output.starts_with("muster: Runner.Listener version 2.324.0\n"), "{output}");
        assert_eq!(calls(github), ["POST session", "GET message", "DELETE session"]);
    });
    assert!(!tools::path("Runner.Listener").with_file_name("../.credentials").exists());
}

#[test]
fn the_real_runner_that_is_deregistered_was_idle() {
    play_real(|setup, github| {
        let mut task = start_polling(setup, github);
        github.with(|forge, now| {
            let id = forge.runners().next().unwrap().id;
            forge.delete_runner(id, now);
        });
        task.ends(80, "deregistered");
    });
}

#[test]
fn the_real_runner_refused_as_deprecated_is_too_old() {
    let refusal = json!({
        "source": "actions-broker-listener",
        "errorKind": "RunnerVersionTooOld",
        "errorMessage": "Runner version v2.324.0 is deprecated and cannot receive messages.",
    });
    play_real(|setup, github| {
        let json = [("content-type", "application/json")];
        github.faults().inject(
            "/message",
            usize::MAX,
            Fault::reply(StatusCode::FORBIDDEN, &json, refusal.to_string()),
        );
        setup.start("").ends(82, "GitHub refuses version 2.324.0");
    });
}
