//! Checks the GitHub stand-in against GitHub's published schemas, and the stand-in runners on both forges.

use std::process::{Command, Stdio};
use std::time::Duration;

use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_SHA256};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use bytes::Bytes;
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use muster_e2e::gitea::{Gitea, Visibility};
use muster_e2e::tools;
use muster_sandbox::forge::{
    App, Conclusion, Credential, Ending, Forge, ForgeServer, JobSpec, JobState, Kind, Limits, RepoSpec,
    RunSpec, RunnerOptions, TOKEN, run_runner,
};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

const APP_ID: u64 = 7;
const REPO: &str = "acme/widgets";

/// Calls a forge by operation, and keeps each reply as a sample for the validator.
struct Tour {
    forge: Forge,
    key: KeyPair,
    now: Timestamp,
    token: String,
    parameters: Vec<(&'static str, String)>,
    samples: Vec<Value>,
}

impl Tour {
    fn new() -> Self {
        let key = KeyPair::generate(KeySize::Rsa2048).unwrap();
        let mut forge = Forge::github();
        forge.settings.app = Some(App::from_der(APP_ID, key.public_key().as_ref()));
        forge.settings.limits = Some(Limits::per_hour(5000));
        forge.add_repo(REPO);
        forge.add_repo(RepoSpec::new("octo/site").public().personal());
        forge.install_app("octo");
        let installation = forge.install_app("acme");
        let now = "2020-01-01T00:00:00Z".parse().unwrap();
        let mut tour =
            Self { forge, key, now, token: TOKEN.into(), parameters: Vec::new(), samples: Vec::new() };
        for (name, value) in
            [("{owner}", "acme"), ("{org}", "acme"), ("{repo}", "widgets"), ("{username}", "octo")]
        {
            tour.set(name, value);
        }
        tour.set("{installation_id}", installation);
        tour
    }

    fn set(&mut self, name: &'static str, value: impl ToString) {
        self.parameters.insert(0, (name, value.to_string()));
    }

    /// Signs a JWT. `issued` and `expires` are in seconds from now.
    fn jwt(&self, key: &KeyPair, issuer: u64, issued: i64, expires: i64) -> String {
        let now = self.now.as_second();
        let claims = json!({ "iss": issuer.to_string(), "iat": now + issued, "exp": now + expires });
        let parts = [json!({ "alg": "RS256", "typ": "JWT" }), claims];
        let message = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; key.public_modulus_len()];
        let random = aws_lc_rs::rand::SystemRandom::new();
        key.sign(&RSA_PKCS1_SHA256, &random, message.as_bytes(), &mut signature).unwrap();
        format!("{message}.{}", URL_SAFE_NO_PAD.encode(signature))
    }

    fn act_as_app(&mut self) {
        self.token = self.jwt(&self.key, APP_ID, -60, 540);
    }

    fn act_as_installation(&mut self) {
        self.act_as_app();
        let reply = self.expect(201, "POST /app/installations/{installation_id}/access_tokens");
        self.token = reply["token"].as_str().unwrap().into();
    }

    #[track_caller]
    fn expect(&mut self, status: u16, operation: &str) -> Value {
        self.send(status, operation, &Value::Null)
    }

    #[track_caller]
    fn send(&mut self, status: u16, operation: &str, body: &Value) -> Value {
        let (method, path) = operation.split_once(' ').unwrap();
        let path =
            self.parameters.iter().fold(path.to_owned(), |path, (name, value)| path.replace(name, value));
        let request = http::Request::builder().method(method).uri(path).header("user-agent", "test");
        let request = request.header("authorization", format!("Bearer {}", self.token));
        let response = self.forge.handle(&request.body(Bytes::from(body.to_string())).unwrap(), self.now);
        let body: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        assert_eq!(response.status(), status, "{operation}: {body}");
        self.samples.push(json!({ "operation": operation, "status": status, "body": body }));
        body
    }

    fn visit_apps_and_repositories(&mut self) {
        self.act_as_app();
        for path in ["/app", "/app/installations"] {
            self.expect(200, &format!("GET {path}"));
        }
        for subject in ["/repos/{owner}/{repo}", "/orgs/{org}", "/users/{username}"] {
            self.expect(200, &format!("GET {subject}/installation"));
        }
        self.act_as_installation();
        self.expect(200, "GET /installation/repositories");
        self.expect(403, "GET /user/repos");
        self.token = TOKEN.into();
        for path in ["/orgs/{org}/repos", "/user/repos", "/users/{username}/repos", "/repos/{owner}/{repo}"] {
            assert_ne!(self.expect(200, &format!("GET {path}")), json!([]));
        }
        self.expect(200, "GET /rate_limit");
    }

    fn visit_runs_and_jobs(&mut self) {
        let spec = RunSpec::matrix(2, &["linux"]).job(JobSpec::new("deploy", &["linux"]).gated());
        let run = self.forge.push(REPO, spec, self.now);
        let job = self.forge.run(run).unwrap().jobs[0];
        self.set("{run_id}", run);
        self.set("{job_id}", job);
        type Stage<'a> = &'a dyn Fn(&mut Forge, Timestamp);
        let stages: [Stage; 4] = [
            &|_, _| {},
            &|forge, now| assert!(forge.start_hosted(job, now)),
            &|forge, now| assert!(forge.finish_job(job, Conclusion::Success, now)),
            &|forge, now| forge.cancel(run, now),
        ];
        for stage in stages {
            stage(&mut self.forge, self.now);
            for path in ["runs", "runs/{run_id}", "runs/{run_id}/jobs", "jobs/{job_id}"] {
                self.expect(200, &format!("GET /repos/{{owner}}/{{repo}}/actions/{path}"));
            }
        }
    }

    fn visit_runners(&mut self, scope: &str) {
        let runners = format!("{scope}/actions/runners");
        let register = format!("POST {runners}/generate-jitconfig");
        let runner = self.send(201, &register, &jit_request())["runner"]["id"].as_u64().unwrap();
        self.send(409, &register, &jit_request());
        self.send(422, &register, &json!({ "name": "b" }));
        self.set("{runner_id}", runner);
        self.forge.push(REPO, RunSpec::matrix(1, &["linux"]), self.now);
        self.forge.fetch(runner, self.now).unwrap();
        self.expect(200, &format!("GET {runners}"));
        self.expect(200, &format!("GET {runners}/{{runner_id}}"));
        for (hide_busy, status) in [(false, 422), (true, 204), (false, 404)] {
            self.forge.settings.hide_busy = hide_busy;
            self.expect(status, &format!("DELETE {runners}/{{runner_id}}"));
        }
    }

    fn visit_refusals(&mut self) {
        let repo = "GET /repos/{owner}/{repo}";
        for status in [403, 404, 500] {
            self.forge.break_repo(REPO, StatusCode::from_u16(status).ok());
            self.expect(status, repo);
        }
        self.forge.break_repo(REPO, None);
        self.forge.rename_repo(REPO, "gadgets");
        self.expect(301, repo);
        self.forge.set_remaining(0, self.now);
        self.expect(403, repo);
        self.token = "wrong".into();
        self.expect(401, repo);
    }
}

fn jit_request() -> Value {
    json!({ "name": "a", "runner_group_id": 1, "labels": ["linux"] })
}

fn schema_problems(samples: &[Value]) -> Vec<String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, json!(samples).to_string()).unwrap();
    let output = Command::new(tools::path("node"))
        .env("NODE_PATH", tools::node_module("ajv").parent().unwrap())
        .args([&tools::root().join("tests/openapi/validate.cjs"), file.path()])
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn replies_and_deliveries_match_githubs_schemas_and_broken_ones_do_not() {
    let mut tour = Tour::new();
    tour.visit_apps_and_repositories();
    tour.visit_runs_and_jobs();
    tour.visit_runners("/repos/{owner}/{repo}");
    tour.visit_runners("/orgs/{org}");
    tour.visit_refusals();
    let mut samples = tour.samples;
    samples.extend(tour.forge.take_deliveries().iter().map(|delivery| {
        let body: Value = serde_json::from_slice(&delivery.body).unwrap();
        json!({ "webhook": format!("workflow-job-{}", delivery.action.replace('_', "-")), "body": body })
    }));

    let jobs = "GET /repos/{owner}/{repo}/actions/runs/{run_id}/jobs";
    let mut reply = samples.iter().find(|sample| sample["operation"] == jobs).unwrap().clone();
    reply["body"]["jobs"][1]["status"] = json!("running");
    let mut delivery =
        samples.iter().find(|sample| sample["webhook"] == "workflow-job-waiting").unwrap().clone();
    delivery["body"]["repository"].as_object_mut().unwrap().remove("full_name");
    samples.extend([reply, delivery]);

    let only_the_broken_ones = [
        format!("{jobs} 200: data/jobs/1/status must be equal to one of the allowed values"),
        "workflow-job-waiting: data/repository must have required property 'full_name'".to_owned(),
    ];
    assert_eq!(schema_problems(&samples), only_the_broken_ones);
}

#[test]
fn a_jwt_must_be_the_apps_own_and_current() {
    let mut tour = Tour::new();
    let stranger = KeyPair::generate(KeySize::Rsa2048).unwrap();
    for token in [
        tour.jwt(&stranger, APP_ID, -60, 540),
        tour.jwt(&tour.key, APP_ID + 1, -60, 540),
        tour.jwt(&tour.key, APP_ID, 5, 540),
        tour.jwt(&tour.key, APP_ID, -60, 0),
        tour.jwt(&tour.key, APP_ID, -60, 601),
        TOKEN.to_owned(),
    ] {
        tour.token = token;
        tour.expect(401, "GET /app");
    }
}

#[test]
fn an_installation_token_reaches_one_owner_for_one_hour() {
    let mut tour = Tour::new();
    tour.forge.add_repo("rival/secrets");
    tour.act_as_installation();
    tour.expect(404, "GET /repos/rival/secrets");
    tour.expect(403, "GET /repos/octo/site/actions/runners");
    tour.now += SignedDuration::from_secs(3599);
    tour.expect(200, "GET /repos/acme/widgets");
    tour.now += SignedDuration::from_secs(1);
    tour.expect(401, "GET /repos/acme/widgets");
}

fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().user_agent("test").build().unwrap()
}

/// Returns the `.runner` file for Gitea's reply to `Register`.
fn runner_file(reply: &Value, address: &str) -> String {
    let mut file = reply["runner"].clone();
    file["id"] = json!(1);
    file["address"] = json!(address);
    file["labels"] = json!(["linux:host"]);
    file.to_string()
}

/// The stand-in runner as a process, registered through the API of a forge that has one queued job.
struct RunnerProcess {
    server: ForgeServer,
    child: tokio::process::Child,
    _directory: tempfile::TempDir,
}

impl RunnerProcess {
    async fn start(kind: Kind, work_seconds: &str) -> Self {
        let mut forge = Forge::new(kind);
        forge.add_repo(REPO);
        let server = ForgeServer::start(forge);
        server.with(|forge, now| forge.push(REPO, RunSpec::matrix(1, &["linux"]), now));
        let post = async |path: &str, body: Value| -> Value {
            let request =
                client().post(format!("{}/api/{path}", server.url())).bearer_auth(TOKEN).json(&body);
            request.send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
        };

        let directory = tempfile::tempdir().unwrap();
        let link =
            directory.path().join(if kind == Kind::GitHub { "Runner.Listener" } else { "gitea-runner" });
        std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_stand-in-runner"), &link).unwrap();
        std::fs::write(link.with_file_name("work-seconds"), work_seconds).unwrap();
        let mut command = tokio::process::Command::new(&link);
        if kind == Kind::GitHub {
            let reply = post("v3/repos/acme/widgets/actions/runners/generate-jitconfig", jit_request()).await;
            command
                .arg("run")
                .env("ACTIONS_RUNNER_INPUT_JITCONFIG", reply["encoded_jit_config"].as_str().unwrap());
        } else {
            let reply = post("v1/repos/acme/widgets/actions/runners/registration-token", json!({})).await;
            let request =
                json!({ "name": "a", "token": reply["token"], "labels": ["linux"], "ephemeral": true });
            let reply = post("actions/runner.v1.RunnerService/Register", request).await;
            std::fs::write(link.with_file_name(".runner"), runner_file(&reply, server.url())).unwrap();
            command.arg("daemon");
        }
        let child =
            command.current_dir(&directory).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        Self { server, child, _directory: directory }
    }

    /// Sends SIGTERM on seeing `marker`, and returns how the job ended.
    async fn terminate_at(mut self, marker: &str) -> JobState {
        let mut lines = BufReader::new(self.child.stdout.take().unwrap()).lines();
        while !lines.next_line().await.unwrap().expect("the runner never printed the marker").contains(marker)
        {
        }
        kill(Pid::from_raw(self.child.id().unwrap().cast_signed()), Signal::SIGTERM).unwrap();
        assert!(self.child.wait().await.unwrap().success());
        assert_eq!(self.server.with(|forge, _| forge.runners().count()), 0);
        self.server.with(|forge, _| forge.jobs().next().unwrap().state)
    }
}

#[tokio::test]
async fn githubs_runner_runs_one_job_and_exits() {
    let runner = RunnerProcess::start(Kind::GitHub, "0").await;
    let output = runner.child.wait_with_output().await.unwrap();
    assert!(output.status.success());
    assert!(
        String::from_utf8_lossy(&output.stdout).contains("Job shard (1) completed with result: Succeeded")
    );
    let state = runner.server.with(|forge, _| forge.jobs().next().unwrap().state);
    assert_eq!(state, JobState::Done(Conclusion::Success));
}

#[tokio::test]
async fn a_signal_cancels_the_job_of_githubs_runner() {
    let runner = RunnerProcess::start(Kind::GitHub, "600").await;
    assert_eq!(runner.terminate_at("Running job: shard (1)").await, JobState::Done(Conclusion::Cancelled));
}

#[tokio::test]
async fn a_signal_lets_giteas_runner_finish_its_job() {
    let runner = RunnerProcess::start(Kind::Gitea, "1").await;
    assert_eq!(runner.terminate_at("task 1 repo is acme/widgets").await, JobState::Done(Conclusion::Success));
}

#[tokio::test]
async fn a_hook_changes_the_forge_between_two_pages_and_both_are_logged() {
    let mut forge = Forge::github();
    forge.add_repo(REPO);
    let run = forge.push(REPO, RunSpec::matrix(31, &["linux"]), Timestamp::now());
    let server = ForgeServer::start(forge);
    server.log_requests();
    server.before("page=2", move |forge, now| forge.cancel(run, now));

    for (page, status) in [(1, "queued"), (2, "completed")] {
        let url = format!("{}/api/v3/repos/{REPO}/actions/runs/{run}/jobs?page={page}", server.url());
        let reply: Value = client().get(url).bearer_auth(TOKEN).send().await.unwrap().json().await.unwrap();
        assert_eq!(reply["jobs"][0]["status"], status);
    }
    let statuses: Vec<_> = server.requests().iter().map(|request| request.status).collect();
    assert_eq!(statuses, [Some(StatusCode::OK); 2]);
}

#[tokio::test]
async fn the_stand_in_runner_completes_a_job_on_a_real_gitea() {
    let gitea = Gitea::start().await;
    gitea.create_org("acme").await;
    gitea.create_repo(REPO, Visibility::Private).await;
    let run = gitea.push_matrix(REPO, 1, &["linux"]).await;
    let token = gitea.post(&format!("repos/{REPO}/actions/runners/registration-token"), json!({})).await;
    let request = json!({ "name": "a", "token": token["token"], "labels": ["linux"], "ephemeral": true });
    let url = format!("{}/api/actions/runner.v1.RunnerService/Register", gitea.url());
    let reply: Value = client().post(url).json(&request).send().await.unwrap().json().await.unwrap();
    let credential = Credential::from_runner_file(&runner_file(&reply, gitea.url())).unwrap();

    let work = Duration::from_millis(100);
    let idle_timeout = Some(Duration::from_secs(60));
    let options = RunnerOptions { work, idle_timeout, ..RunnerOptions::default() };
    assert_eq!(run_runner(credential.clone(), options).await, Ending::RanJob);
    assert_eq!(gitea.jobs(REPO, run).await[0].conclusion.as_deref(), Some("success"));
    let second_start = RunnerOptions { idle_timeout, ..RunnerOptions::default() };
    assert_eq!(run_runner(credential, second_start).await, Ending::RegistrationGone);
}
