//! Deliveries that the real forges sent. The expectations were written from reading them.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use http::{HeaderMap, HeaderName};
use muster::embedded;
use muster_e2e::tools;
use muster_e2e::world::{Builder, Reply, World, token_secrets};
use muster_engine::Engine;
use muster_engine::ports::secrets::ForgeSecrets;
use muster_engine::ports::transport::Network;
use muster_engine::webhook::delivery::Delivery;
use muster_sandbox::forge;
use serde_json::Value;

/// An engine that answers deliveries and never follows them up, so that the table holds only what they said.
struct Doorman {
    engine: Engine,
    world: World,
}

impl Doorman {
    fn of(world: Builder) -> Self {
        let world = world.start();
        let config = Arc::new(muster::config_file::read(&world.config_path()).unwrap());
        Self { engine: embedded::engine(&world.aws, &config, &world.resources, Network::loopback()), world }
    }

    async fn answer(&self, headers: &HeaderMap, body: &[u8]) -> Reply {
        let answer = self.engine.receive("/webhook/forge", Delivery { headers, body }).await;
        Reply::new(answer.status.as_u16(), &answer.body())
    }

    async fn answer_example(&self, event: &str, payload: &Value) -> Reply {
        let delivery = forge::Delivery::signed(event, payload.to_string());
        self.answer(&delivery.headers, &delivery.body).await
    }

    fn recorded_states(&self) -> Vec<String> {
        self.world.items().iter().map(|item| item["state"]["S"].as_str().unwrap().into()).collect()
    }
}

/// Returns the examples in `@octokit/webhooks-examples` for one edition of GitHub, with their events' names.
fn examples(edition: &str) -> Vec<(String, Value)> {
    let file = tools::node_module(&format!("@octokit/webhooks-examples/{edition}/index.json"));
    let events: Vec<Value> = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    let of_event = |event: Value| {
        let name = event["name"].as_str().unwrap().to_owned();
        event["examples"].as_array().unwrap().clone().into_iter().map(move |example| (name.clone(), example))
    };
    events.into_iter().flat_map(of_event).collect()
}

fn job_examples() -> Vec<Value> {
    let editions = ["api.github.com", "ghes-31", "ghes-32", "ghes-33", "ghes-34", "ghes-35"];
    let all = editions.into_iter().flat_map(examples);
    let jobs: Vec<_> = all.filter(|(event, _)| event == "workflow_job").map(|(_, payload)| payload).collect();
    assert!(jobs.len() >= 8, "the package has lost examples");
    jobs
}

fn github_serving_every_example(allow_public: bool) -> Builder {
    World::github().repos(&["*/*"]).config(&format!(
        "[pools.all]\nlabels = ['ubuntu-latest', 'k8s', 'gpu', 'db-app', 'dc-03']\nallow_public = \
         {allow_public}"
    ))
}

#[tokio::test]
async fn every_workflow_job_example_of_github_gets_the_right_decision() {
    for payload in job_examples() {
        let action = payload["action"].as_str().unwrap();
        let job = &payload["workflow_job"];
        let (verdict, state) = match (action, job["status"].as_str().unwrap()) {
            ("queued", "queued") => ((202, "queued"), "queued"),
            // The job waits for an environment's approval, so a runner would only idle.
            ("queued" | "waiting", "waiting") => ((200, "recorded"), "waiting"),
            ("in_progress", "in_progress" | "queued") => ((200, "recorded"), "running"),
            ("completed", "completed") => ((200, "recorded"), "done"),
            unread => panic!("read the new example, {unread:?}, and say what it should get"),
        };
        let doorman = Doorman::of(github_serving_every_example(true));
        let reply = doorman.answer_example("workflow_job", &payload).await;
        assert_eq!((reply.verdict(), reply.job), (verdict, job["id"].as_u64()), "{job}");
        assert_eq!(doorman.recorded_states(), [state], "{job}");
        assert_eq!(doorman.answer_example("workflow_job", &payload).await.verdict(), (200, "duplicate"));
    }
}

#[tokio::test]
async fn the_examples_from_public_repositories_are_refused_by_default() {
    let doorman = Doorman::of(github_serving_every_example(false));
    for payload in job_examples() {
        let reply = doorman.answer_example("workflow_job", &payload).await;
        let refused = reply.decision == "ignored" && reply.reason.contains("is public");
        assert_eq!(refused, payload["repository"]["private"] == false, "{reply:?}");
    }
}

#[tokio::test]
async fn every_other_example_of_github_is_ignored() {
    let doorman = Doorman::of(github_serving_every_example(true));
    let others: Vec<_> =
        examples("api.github.com").into_iter().filter(|(event, _)| event != "workflow_job").collect();
    assert!(others.iter().any(|(event, _)| event == "push"));
    for (event, payload) in others {
        assert_eq!(doorman.answer_example(&event, &payload).await.verdict(), (200, "ignored"), "{event}");
    }
    assert!(doorman.recorded_states().is_empty());
}

/// Returns the headers and the body of each captured Gitea delivery, by name.
fn gitea_captures() -> BTreeMap<String, (HeaderMap, Vec<u8>)> {
    let files =
        fs::read_dir(tools::root().join("tests/fixtures/gitea")).unwrap().map(|file| file.unwrap().path());
    let read = |body: std::path::PathBuf| {
        let headers = fs::read_to_string(body.with_extension("headers")).unwrap();
        let headers = headers.lines().filter_map(|line| line.split_once(':'));
        let headers =
            headers.map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.trim().parse().unwrap()));
        (body.file_stem().unwrap().to_str().unwrap().into(), (headers.collect(), fs::read(&body).unwrap()))
    };
    files.filter(|path| path.extension().is_some_and(|extension| extension == "body")).map(read).collect()
}

fn gitea_serving_every_capture() -> Doorman {
    let secrets = ForgeSecrets { webhook_secrets: vec!["test-webhook-secret".into()], ..token_secrets() };
    let world = World::gitea().repos(&["*/*"]).secrets(secrets);
    Doorman::of(world.config("[pools.rest]\nlabels = ['other', 'nobody', 'p', 'z']"))
}

#[tokio::test]
async fn every_captured_delivery_of_gitea_gets_the_right_decision_as_the_first_of_its_job() {
    let captures = gitea_captures();
    assert_eq!(captures.len(), 52);
    for (name, (headers, body)) in captures {
        let (verdict, states): (_, &[&str]) = match name.split('.').collect::<Vec<_>>()[..] {
            [.., "nosecret"] => ((401, "rejected"), &[]),
            [_, "workflow_job", "queued", ..] => ((202, "queued"), &["queued"]),
            [_, "workflow_job", "waiting", ..] => ((200, "recorded"), &["waiting"]),
            [_, "workflow_job", "in_progress", ..] => ((200, "recorded"), &["running"]),
            [_, "workflow_job", "completed", ..] | ["abandoned-cancelled" | "zombie-failure"] => {
                ((200, "recorded"), &["done"])
            }
            // These two deliveries are from a public repository.
            ["fork-pr-approved" | "fork-pr-unapproved"] => ((200, "ignored"), &[]),
            [_, "push" | "create" | "workflow_run", ..] => ((200, "ignored"), &[]),
            _ => panic!("read the new capture, {name}, and say what it should get"),
        };
        let doorman = gitea_serving_every_capture();
        assert_eq!(doorman.answer(&headers, &body).await.verdict(), verdict, "{name}");
        assert_eq!(doorman.recorded_states(), states, "{name}");
    }
}

#[tokio::test]
async fn giteas_reruns_and_replays_look_alike_so_both_are_checked_with_its_api() {
    let captures = gitea_captures();
    let doorman = gitea_serving_every_capture();
    for (name, decision) in [
        ("01-push.workflow_job.queued.build", "queued"),
        ("01-push.workflow_job.waiting.deploy", "recorded"),
        ("02-pickup.workflow_job.in_progress.build", "recorded"),
        ("03-success.workflow_job.completed.build.success", "recorded"),
        ("03-success.workflow_job.queued.deploy", "queued"),
        ("05-rerun.workflow_job.queued.build", "checking"),
        ("16-replay.workflow_job.queued.build", "checking"),
        ("08-second-push.workflow_job.queued.build", "queued"),
        ("09-cancel-before-start.workflow_job.completed.build.cancelled", "recorded"),
        ("10-rerun-after-cancel.workflow_job.queued.build", "checking"),
        ("18-variants.workflow_job.queued.build.form", "queued"),
        ("18-variants.workflow_job.queued.build.org", "duplicate"),
    ] {
        let (headers, body) = &captures[name];
        assert_eq!(doorman.answer(headers, body).await.decision, decision, "{name}");
    }
}
