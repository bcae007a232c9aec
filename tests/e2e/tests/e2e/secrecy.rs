//! No secret appears anywhere but where it belongs, even when the forge sends it back.

use std::collections::BTreeSet;

use http::{Request, StatusCode};
use muster_e2e::world::{AppKey, Builder, FORGE, REPO, Tally, Webhooks, World};
use muster_engine::operator::{self, Response, RunnerLists};
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{Credential, Kind, TOKEN, WEBHOOK_SECRET};
use serde_json::{Value, json};

/// The forge sends this credential in a registration reply that cannot be parsed.
const UNREAD_CREDENTIAL: &str = "marker-credential-in-broken-json";
const REFUSAL: &str = "refused, with these headers";

#[tokio::test]
async fn a_github_token_stays_secret() {
    keeps_its_secrets(World::github()).await;
}

#[tokio::test]
async fn a_github_apps_key_and_tokens_stay_secret() {
    keeps_its_secrets(World::github().app()).await;
}

#[tokio::test]
async fn giteas_api_token_and_registration_token_stay_secret() {
    keeps_its_secrets(World::gitea()).await;
}

async fn keeps_its_secrets(builder: Builder) {
    let world = builder.start();
    world.push_job();
    assert_eq!(world.finished().await, Tally::clean(1));
    let mut answers = misbehave(&world).await;
    assert_eq!(world.finished().await, Tally::clean(2));
    let healthy = ask_everything(&world).await;
    // The Gitea stand-in has no list of runs, in which `why` and `jobs` would look for the address.
    let lists_runs = world.forge.with(|forge, _| forge.kind() == Kind::GitHub);
    let answered = healthy.each_ref().map(|answer| matches!(answer, Response::Answer(_)));
    assert_eq!(answered, [true, lists_runs, lists_runs, true], "{healthy:?}");
    answers += &json!(healthy).to_string();
    let log = world.log();
    let table = json!(world.items()).to_string();
    for text in [&log, &table, &answers] {
        assert!(text.contains(REFUSAL), "the forge's errors are reported");
    }

    let calls = world.aws.calls();
    let (objects, others): (Vec<_>, Vec<_>) =
        calls.iter().partition(|call| call.access.action == "s3:PutObject");
    let mut places = vec![
        ("the log", log),
        ("the table", table),
        ("an answer", answers),
        ("a call to AWS", others.iter().map(|call| String::from_utf8_lossy(&call.body)).collect()),
        ("the name of an AWS resource", calls.iter().map(|call| call.access.resource.as_str()).collect()),
        ("a URL of the forge", world.forge.requests().into_iter().map(|request| request.path).collect()),
    ];
    let mut secrets = lasting_secrets(&world);
    for task in world.tasks() {
        let mut environment = task.environment.clone();
        let encoded = environment.remove("MUSTER_CREDENTIAL").unwrap();
        let credential = decode(&world, &encoded);
        assert!(task.launch.group.ends_with(&credential.name), "a task gets its own credential");
        assert_absent(
            &lasting_secrets(&world),
            "a task's credential",
            &format!("{} {encoded}", credential.token),
        );
        secrets.extend([encoded, credential.token]);
        places.push(("a task's environment", json!(environment).to_string()));
    }
    for (place, text) in places {
        assert_absent(&secrets, place, &text);
    }

    // Installation tokens are shared under `cache/`, which only the functions can read.
    let mut unshared = lasting_secrets(&world);
    unshared.retain(|secret| !secret.starts_with("ghs_"));
    for object in objects {
        let shared = object.access.resource.contains(&format!("/cache/{FORGE}/token-"));
        let secrets = if shared { &unshared } else { &lasting_secrets(&world) };
        assert_absent(secrets, &object.access.resource, &String::from_utf8_lossy(&object.body));
    }
}

/// Runs one more job, for which the forge echoes secrets in its errors and garbles a registration. Returns
/// Muster's answers.
async fn misbehave(world: &World) -> String {
    let is_gitea = world.forge.with(|forge, _| forge.kind() == Kind::Gitea);
    let token = world.forge.requests().into_iter().rev().find_map(|request| request.authorization).unwrap();
    let echo = |status, secret: &str| Fault::reply(status, &[], format!("{REFUSAL}: {secret}"));
    let (register, secret) = if is_gitea {
        ("/Register", registration_token(world))
    } else {
        ("/generate-jitconfig", token.clone())
    };
    let broken = format!(r#"{{"encoded_jit_config":"{UNREAD_CREDENTIAL}","runner":"{UNREAD_CREDENTIAL}"#);

    let faults = world.forge.faults();
    faults.inject("GET ", usize::MAX, echo(StatusCode::FORBIDDEN, &token));
    world.scan().await;
    let answers = ask_everything(world).await.map(|answer| json!(answer).to_string());
    for answer in &answers {
        assert!(answer.contains(REFUSAL), "it does not quote the forge, and so could leak nothing: {answer}");
    }
    let mut answers = answers.concat();
    faults.clear();

    faults.inject(register, 1, Fault::reply(StatusCode::OK, &[], broken));
    faults.inject(register, 1, echo(StatusCode::INTERNAL_SERVER_ERROR, &secret));
    world.set_webhooks(Webhooks::Hold);
    world.push_job();
    let genuine = world.held_webhooks().remove(0);
    world.set_webhooks(Webhooks::Deliver);
    let altered = muster_sandbox::forge::Delivery { body: "{}".into(), ..genuine.clone() };
    for delivery in [altered, genuine] {
        answers += &format!("{:?}", world.deliver(&delivery).await);
    }
    answers
}

/// Returns the answers to the requests that read the table or the forge: status, why, jobs and leftovers.
async fn ask_everything(world: &World) -> [Response; 4] {
    let (run, job) = world.forge.with(|forge, _| forge.jobs().last().map(|job| (job.run, job.id)).unwrap());
    let url = format!("{}/{REPO}/actions/runs/{run}/job/{job}", world.forge.url());
    let ask = async |request| world.embedded().operate(json!(request)).await.unwrap();
    let lists = operator::Request::RunnerLists { forge: None, anyones: true };
    let RunnerLists { lists, .. } = world.embedded().ask(&lists).await.unwrap();
    [
        ask(operator::Request::Status).await,
        ask(operator::Request::Why { url: url.clone() }).await,
        ask(operator::Request::Jobs { url }).await,
        ask(operator::Request::Leftovers { lists, pattern: None }).await,
    ]
}

/// Returns the secrets that are valid for more than one job.
fn lasting_secrets(world: &World) -> BTreeSet<String> {
    let key_line = AppKey::shared().pkcs1().lines().nth(10).unwrap().to_owned();
    let mut secrets = BTreeSet::from([TOKEN, WEBHOOK_SECRET, UNREAD_CREDENTIAL, &key_line].map(String::from));
    let sent = world.forge.requests().into_iter().filter_map(|request| request.authorization);
    secrets.extend(sent.map(|header| header.trim_start_matches("Bearer ").to_owned()));
    secrets
        .extend(world.forge.with(|forge, _| forge.kind() == Kind::Gitea).then(|| registration_token(world)));
    secrets
}

fn registration_token(world: &World) -> String {
    let request = Request::post(format!("/api/v1/repos/{REPO}/actions/runners/registration-token"));
    let request =
        request.header("authorization", format!("Bearer {TOKEN}")).body(Default::default()).unwrap();
    let reply = world.forge.with(|forge, now| forge.handle(&request, now));
    serde_json::from_slice::<Value>(reply.body()).unwrap()["token"].as_str().unwrap().to_owned()
}

fn decode(world: &World, encoded: &str) -> Credential {
    use base64::prelude::{BASE64_STANDARD, Engine};
    match world.forge.with(|forge, _| forge.kind()) {
        Kind::GitHub => Credential::from_jit_config(encoded),
        Kind::Gitea => {
            Credential::from_runner_file(str::from_utf8(&BASE64_STANDARD.decode(encoded).unwrap()).unwrap())
        }
    }
    .unwrap()
}

#[track_caller]
fn assert_absent(secrets: &BTreeSet<String>, place: &str, text: &str) {
    assert!(!text.is_empty(), "{place} is empty");
    for secret in secrets {
        assert!(!text.contains(secret), "{secret} is in {place}");
    }
}
