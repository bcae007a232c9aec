//! A queued job gets exactly one task, whatever fails on the way.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use muster::embedded;
use muster_core::config::Config;
use muster_e2e::world::{AppKey, KINDS, LABEL, REPO, Runners, Tally, Webhooks, World, app_secrets};
use muster_engine::ports::transport::{Network, SendError, Transport};
use muster_engine::{Engine, Ports, operator};
use muster_sandbox::aws::ecs::faults;
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{JobState, RunSpec, Scope, TOKEN};
use serde_json::Value;

#[tokio::test]
async fn a_job_queued_beside_a_busy_runner_gets_its_own() {
    for kind in KINDS {
        let world = World::on(kind).runners(Runners::Hold).start();
        let first = world.push_job();
        world.until_job(first, JobState::Running).await;

        let second = world.push_job();
        world.until_job(second, JobState::Running).await;
        assert_eq!(world.state_of(first), JobState::Running);

        world.release();
        assert_eq!(world.finished().await, Tally::clean(2));
    }
}

#[tokio::test]
async fn a_failed_run_task_is_retried_without_waiting_for_a_scan() {
    for fault in [faults::server_error(), faults::throttle(), faults::quota_exception()] {
        let world = World::github().start();
        world.aws.faults().inject("ecs:RunTask", 1, fault);
        world.push_job();
        assert_eq!(world.finished().await, Tally::clean(1));
        assert_eq!(world.calls_of("ecs:RunTask"), 2);
    }
}

#[tokio::test]
async fn a_task_whose_reply_is_lost_and_that_ecs_does_not_show_yet_is_started_once() {
    let world = World::github().runners(Runners::Idle).start();
    world.aws.ecs().configure(|ecs| ecs.visibility_delay = std::time::Duration::from_secs(600));
    world.set_task_events(false);
    world.aws.faults().inject("ecs:RunTask", 1, Fault::LoseReply);

    world.push_job();
    world.until("the launch is repeated", |world| world.logged("launched").len() == 1).await;
    world.scan().await;
    world.settled().await;
    assert_eq!((world.calls_of("ecs:RunTask"), world.tasks().len()), (2, 1));

    world.set_task_events(true);
    world.release();
    assert_eq!(world.finished().await, Tally::clean(1));
}

#[tokio::test]
async fn a_launch_with_no_task_frees_its_place_backs_off_and_shows_the_reason() {
    let shortages =
        [(faults::quota_failure(), "number of vCPUs"), (faults::capacity_failure(), "Capacity is")];
    for (fault, reason) in shortages {
        let world = World::github().pool("max_runners = 1").start();
        world.aws.faults().inject("ecs:RunTask", usize::MAX, fault);
        world.push_job();
        world.until("a launch fails", |world| !world.logged("launch failed").is_empty()).await;
        // The world would never settle if Muster retried without a pause.
        world.settled().await;
        let status: Value = world.embedded().ask(&operator::Request::Status).await.unwrap();
        assert!(status.to_string().contains(reason), "{status}");
        assert!(world.logged("launch failed")[0]["error"].as_str().unwrap().contains(reason));

        world.aws.faults().clear();
        assert_eq!(world.finished().await, Tally::clean(1));
    }
}

#[tokio::test]
async fn an_organisations_runners_serve_all_its_repositories() {
    for kind in KINDS {
        let world = World::on(kind).repos(&["acme/*"]).pool("scope = 'organization'");
        let world = world.runners(Runners::Idle).start();
        world.forge.with(|forge, _| forge.add_repo("acme/gadgets"));
        world.push_matrix(2);
        world.set_webhooks(Webhooks::Drop);
        world.push("acme/gadgets", RunSpec::matrix(2, &[LABEL]));
        world.set_webhooks(Webhooks::Deliver);
        world.scan().await;

        world.until("four tasks start", |world| world.tasks().len() == 4).await;
        let scopes: Vec<_> =
            world.forge.with(|forge, _| forge.runners().map(|runner| runner.scope).collect());
        assert!(matches!(scopes[..], [Scope::Owner(_), Scope::Owner(_), Scope::Owner(_), Scope::Owner(_)]));
        world.release();
        assert_eq!(world.finished().await, Tally::clean(4));
    }
}

#[tokio::test]
async fn the_app_key_works_however_it_was_pasted() {
    let key = AppKey::shared();
    let pem = key.pkcs1();
    for text in [
        pem.clone(),
        key.pkcs8(),
        BASE64_STANDARD.encode(&pem),
        pem.replace('\n', "\r\n"),
        pem.replace('\n', "\\n"),
    ] {
        let world = World::github().app().secrets(app_secrets(&text)).start();
        world.push_job();
        assert_eq!(world.finished().await, Tally::clean(1));
    }
}

#[tokio::test]
async fn an_openssh_key_fails_with_advice_and_is_not_printed() {
    let key =
        AppKey::pem("OPENSSH PRIVATE KEY", b"openssh-key-v1\0 and then the bytes that must stay private");
    let world = World::github().app().secrets(app_secrets(&key)).start();
    world.push_job();

    let error = first_launch_error(&world).await;
    assert!(error.contains("an OpenSSH key; generate a key on the App's settings page"), "{error}");
    let written = world.log() + &Value::from(world.items()).to_string();
    assert!(!written.contains(&key.lines().nth(1).unwrap()[..24]));
    assert!(world.tasks().is_empty());
}

#[tokio::test]
async fn a_failed_call_to_the_forge_is_reported_with_method_url_status_request_id_and_a_bounded_body() {
    let world = World::github().start();
    let body = format!("no runners for {TOKEN} today{}", "!".repeat(100_000));
    let refusal = Fault::reply(StatusCode::FORBIDDEN, &[("x-github-request-id", "AB12:34CD")], body);
    world.forge.faults().inject("generate-jitconfig", 1, refusal);
    world.push_job();

    let error = first_launch_error(&world).await;
    let url = format!("{}/api/v3/repos/{REPO}/actions/runners/generate-jitconfig", world.forge.url());
    let expected = format!("POST {url} answered 403 (request AB12:34CD): no runners for [secret] today!");
    assert!(error.starts_with(&expected) && error.len() < 1000, "{error}");
}

#[tokio::test]
async fn a_failed_call_to_aws_is_reported_with_action_resource_status_request_id_and_message() {
    let world = World::github().start();
    world.aws.ecs().configure(|ecs| ecs.subnets.clear());
    world.push_job();

    let error = first_launch_error(&world).await;
    let call = world.aws.calls().into_iter().find(|call| call.access.action == "ecs:RunTask").unwrap();
    let cluster = &world.resources.cluster;
    let id = call.request_id;
    let expected = format!("ecs:RunTask {cluster} answered 400 (request {id}): InvalidParameterException: ");
    assert!(error.starts_with(&expected) && error.contains(&world.resources.subnets[0]), "{error}");
}

async fn first_launch_error(world: &World) -> String {
    world.until("a launch fails", |world| !world.logged("launch failed").is_empty()).await;
    world.logged("launch failed")[0]["error"].as_str().unwrap().into()
}

/// A transport that records where each request was meant to go, and sends none.
#[derive(Default)]
struct Unplugged(Mutex<Vec<String>>);

#[async_trait]
impl Transport for Unplugged {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, SendError> {
        self.0.lock().unwrap().push(request.uri().to_string());
        Ok(Response::builder().status(StatusCode::NOT_FOUND).body(Bytes::new()).unwrap())
    }
}

#[tokio::test]
async fn each_kind_of_address_is_called_at_its_own_api_base() {
    for (kind, url, api) in [
        ("github", "https://github.com", "https://api.github.com"),
        ("github", "https://acme.ghe.com", "https://api.acme.ghe.com"),
        ("github", "https://fooghe.com", "https://fooghe.com/api/v3"),
        ("github", "https://ghe.example.com:8443/", "https://ghe.example.com:8443/api/v3"),
        ("gitea", "https://example.com/git/", "https://example.com/git/api/v1"),
    ] {
        let world = World::github().start();
        let text = format!(
            "[forges.forge]\nkind = {kind:?}\nurl = {url:?}\nrepos = [{REPO:?}]\n[pools.p]\nlabels = ['p']"
        );
        let config = Arc::new(Config::parse("muster.toml", &text).unwrap());
        let transport = Arc::new(Unplugged::default());
        let ports = world.resources.ports(&config, &embedded::sdk(&world.aws), Network::loopback());
        let ports = Ports { transport: transport.clone(), ..ports };
        let muster =
            embedded::Embedded::new([Engine::new(config, world.resources.deployment.clone(), ports)]);
        muster.scan().await.unwrap();

        let called = transport.0.lock().unwrap();
        let base = format!("{api}/repos/{REPO}");
        assert!(!called.is_empty() && called.iter().all(|url| url.starts_with(&base)), "{url}: {called:?}");
    }
}
