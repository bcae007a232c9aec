//! `muster connect` and `muster doctor` against a real Gitea.

use std::collections::BTreeSet;

use muster_e2e::deployed::{Deployed, Ran};
use muster_e2e::gitea::{Gitea, Visibility};
use muster_e2e::world::eventually;
use muster_sandbox::serve::Server;
use reqwest::Method;
use serde_json::{Value, json};

const REPO: &str = "acme/widgets";
const PLACE: &str = "repos/acme/widgets";

async fn gitea() -> Gitea {
    let gitea = Gitea::start().await;
    gitea.create_org("acme").await;
    gitea.create_repo(REPO, Visibility::Private).await;
    gitea
}

fn deploy(gitea: &Gitea, repos: &str, scope: &str) -> Deployed {
    let url = gitea.url();
    Deployed::new(&format!(
        "[forges.gitea]\nkind = 'gitea'\nurl = '{url}'\nrepos = ['{repos}']\n\
         [pools.small]\nlabels = ['ecs-small']\nmax_runners = 3\nscope = '{scope}'"
    ))
}

async fn only_hook(gitea: &Gitea, place: &str) -> Value {
    let [hook] = gitea.hooks(place).await.try_into().expect("exactly one hook");
    hook
}

/// Returns the settings of a hook that a user may have chosen.
fn settings(hook: &Value) -> (BTreeSet<&str>, [&Value; 4]) {
    let events = hook["events"].as_array().unwrap().iter().map(|event| event.as_str().unwrap());
    (
        events.collect(),
        [
            &hook["active"],
            &hook["branch_filter"],
            &hook["authorization_header"],
            &hook["config"]["content_type"],
        ],
    )
}

async fn edit_hook(gitea: &Gitea, id: &Value, events: &[&str], active: bool) -> Value {
    let edit = json!({"events": events, "active": active, "branch_filter": "main", "authorization_header": "Basic abc"});
    let edited = gitea.api(Method::PATCH, &format!("{PLACE}/hooks/{id}")).json(&edit).send().await.unwrap();
    edited.error_for_status().unwrap().json().await.unwrap()
}

#[tokio::test]
async fn doctor_catches_an_unticked_event_and_connect_repairs_it_keeping_the_other_settings() {
    let gitea = gitea().await;
    let stack = deploy(&gitea, REPO, "repository");
    let token = gitea.create_token(&["write:repository"]).await;
    stack.edit_secrets("other", |other| other.token = Some("kept".into()));

    let ran = stack.connect_with_token("gitea", &format!("{token}\n")).await;
    ran.expect(
        0,
        &["webhook of acme/widgets is installed", "Gitea 1.25", "0 failed", "runs-on: [\"ecs-small\"]"],
    );
    let secret = stack.secrets("gitea").webhook_secrets.remove(0);
    assert!(!ran.text.contains(&token) && !ran.text.contains(secret.expose()));
    assert_eq!(stack.secrets("other").token.unwrap().expose(), "kept");

    let id = &only_hook(&gitea, PLACE).await["id"];
    let chosen = ["workflow_run", "issues_only", "pull_request_only", "workflow_job"];
    let intended = edit_hook(&gitea, id, &chosen, true).await;
    edit_hook(&gitea, id, &chosen[..3], false).await;
    let fault =
        ["is not active and is not subscribed to workflow_job", "workflow_run", "run `muster connect gitea`"];
    stack.doctor().await.expect("webhook", "fail", &fault);

    let repair = stack.run("connect").await;
    repair.expect(0, &["is repaired"]);
    assert!(!repair.text.contains("authorization"), "{}", repair.text);
    let repaired = only_hook(&gitea, PLACE).await;
    assert_eq!((&repaired["id"], settings(&repaired)), (id, settings(&intended)));
    stack.run("connect").await.expect(0, &["is in order"]);
    let again = only_hook(&gitea, PLACE).await;
    assert_eq!((&again["id"], settings(&again)), (id, settings(&intended)));
    assert_eq!(stack.secrets("gitea").webhook_secrets[0].expose(), secret.expose());

    // The workflow that `connect` printed gets a runner through the webhook, without a scan.
    gitea.push_workflow(REPO, &ran.text[ran.text.find("on: push").unwrap()..]).await;
    eventually(async || stack.aws.ecs().tasks().pop()).await.expect("a task starts");
}

#[tokio::test]
async fn a_token_with_too_little_scope_is_refused_by_connect_and_caught_by_doctor() {
    let gitea = gitea().await;
    let stack = deploy(&gitea, REPO, "repository");
    let reader = gitea.create_token(&["read:repository"]).await;
    gitea.register_offline_runners(PLACE, ["someone-elses"]).await;

    stack.run("connect").await.expect(2, &["no terminal", "MUSTER_GITEA_TOKEN", "write:repository"]);
    stack.connect_with_token("gitea", "mistyped").await.expect(2, &["nothing was stored", "401"]);
    stack.connect_with_token("gitea", &reader).await.expect(2, &["nothing was stored", "may not register"]);
    assert!(stack.secrets("gitea").token.is_none());

    stack.edit_secrets("gitea", |secrets| secrets.token = Some(reader.into()));
    let fix = format!("make a token with write:repository at {}/user/settings/applications", gitea.url());
    let checks = stack.doctor().await;
    checks.expect("permissions", "pass", &["may read the jobs"]);
    checks.expect("permissions", "fail", &["may not register and remove the runners of acme/widgets", &fix]);

    // The functions have read the weak token, and take up its replacement without a restart.
    stack.scan().await;
    let writer = gitea.create_token(&["write:repository"]).await;
    let exported = Ran::from(stack.command("connect").env("MUSTER_GITEA_TOKEN", &writer), "").await;
    assert!(exported.text.contains("Keeping the credentials"), "{}", exported.text);
    stack.connect_with_token("gitea", &writer).await.expect(0, &["may register"]);
    assert_eq!(gitea.runners(PLACE).await.len(), 1, "probing adds and removes no runner");
    gitea.push_matrix(REPO, 1, &["ecs-small"]).await;
    stack.scan_until_launch().await;
}

#[tokio::test]
async fn the_hook_goes_where_it_covers_repos_and_replaces_one_made_by_hand() {
    let gitea = gitea().await;
    let theirs = gitea.add_hook("admin", "http://127.0.0.1:1/webhook/gitea", "theirs", &["release"]).await;
    for (repos, runners, scopes, place) in [
        ("acme/*", "organization", ["write:repository", "write:organization"].as_slice(), "orgs/acme"),
        ("*/*", "instance", &["write:repository", "read:organization", "write:admin"], "admin"),
    ] {
        let stack = deploy(&gitea, repos, runners);
        stack.run("connect").await.expect(2, &[&format!("make a token with {} at", scopes.join(", "))]);
        let by_hand = gitea.add_hook(place, &stack.webhook_url("gitea"), "forgotten", &["release"]).await;

        let token = gitea.create_token(scopes).await;
        stack.edit_secrets("gitea", |secrets| secrets.token = Some(token.as_str().into()));
        let events = json!({"events": ["release", "workflow_job"]});
        gitea.api(Method::PATCH, &format!("{place}/hooks/{by_hand}")).json(&events).send().await.unwrap();
        stack.doctor().await.expect("webhook", "warn", &["made by hand"]);

        stack.edit_secrets("gitea", |secrets| secrets.token = None);
        Ran::from(stack.command("connect").env("MUSTER_GITEA_TOKEN", token), "")
            .await
            .expect(0, &["made anew"]);
        let mut hooks = gitea.hooks(place).await;
        hooks.retain(|hook| hook["id"] != theirs);
        assert_eq!(hooks.len(), 1);
        assert_ne!(hooks[0]["id"], by_hand);
        assert_eq!(settings(&hooks[0]).0, ["release", "workflow_job"].into());

        stack.edit_secrets("gitea", |secrets| secrets.webhook_secrets.clear());
        stack.doctor().await.expect("webhook", "fail", &["a secret that the stack does not hold"]);
    }
    assert_eq!(gitea.hooks("admin").await.len(), 2, "another stack's hook stays");
    assert!(gitea.hooks(PLACE).await.is_empty());
}

#[tokio::test]
async fn a_rotation_refuses_no_delivery_even_when_it_is_interrupted() {
    let gitea = gitea().await;
    let stack = deploy(&gitea, REPO, "repository");
    stack.connect_with_token("gitea", gitea.token()).await.expect(0, &[]);
    let before =
        edit_hook(&gitea, &only_hook(&gitea, PLACE).await["id"], &["workflow_job", "issues"], true).await;
    let old = stack.secrets("gitea").webhook_secrets.remove(0);

    let deliver = async || {
        let answered = stack.answers().len();
        gitea.post(&format!("{PLACE}/issues"), json!({"title": "Send a delivery"})).await;
        eventually(async || (stack.answers().len() > answered).then_some(()))
            .await
            .expect("a delivery arrives");
    };
    let mut rotation = stack.start("connect --rotate-secret --overlap 1h");
    while gitea.hooks(PLACE).await.len() < 2 {
        deliver().await;
    }
    rotation.line_with("The forge has the new secret").await;
    drop(rotation);
    stack.doctor().await.expect(
        "endpoint",
        "warn",
        &["rotation is unfinished", "run `muster connect gitea`"],
    );

    let mut rest = stack.start("connect --overlap 1s");
    while !rest.is_over() {
        deliver().await;
    }
    rest.end().await.expect(0, &["The old secret is retired"]);
    deliver().await;

    assert!(stack.answers().iter().all(|status| *status == 200), "{:?}", stack.answers());
    assert_eq!(settings(&only_hook(&gitea, PLACE).await), settings(&before));
    let [new] = stack.secrets("gitea").webhook_secrets.try_into().expect("one secret");
    assert_ne!(new.expose(), old.expose());
}

/// Starts a proxy for the real Gitea that reports its version as 1.27.0.
fn as_version_1_27(gitea: &Gitea) -> Server {
    let url = gitea.url().to_owned();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let forward = async move |head: http::request::Parts, body: bytes::Bytes| {
        let request = client.request(head.method, format!("{url}{}", head.uri)).headers(head.headers);
        let reply = request.body(body).send().await.unwrap();
        (reply.status(), reply.headers().clone(), reply.bytes().await.unwrap())
    };
    let version = axum::routing::get(async || axum::Json(json!({"version": "1.27.0"})));
    Server::start(axum::Router::new().route("/api/v1/version", version).fallback(move |head, body| {
        let forward = forward.clone();
        async move { forward(head, body).await }
    }))
}

#[tokio::test]
async fn where_a_repair_drops_the_authorization_header_that_is_said_beforehand() {
    let gitea = gitea().await;
    let newer = as_version_1_27(&gitea);
    let stack = Deployed::new(&format!(
        "[forges.gitea]\nkind = 'gitea'\nurl = '{}'\nrepos = ['{REPO}']\n[pools.small]\nlabels = \
         ['ecs-small']",
        newer.url()
    ));
    let mentions = |ran: &Ran| ran.text.find("authorization");
    let installed = stack.connect_with_token("gitea", &gitea.create_token(&["write:repository"]).await).await;
    installed.expect(0, &["is installed"]);
    assert_eq!(mentions(&installed), None);
    assert_eq!(mentions(&stack.run("connect").await), None, "a hook that is in order is left alone");

    edit_hook(&gitea, &only_hook(&gitea, PLACE).await["id"], &["push"], true).await;
    stack.doctor().await.expect("webhook", "fail", &["authorization header"]);
    let repaired = stack.run("connect").await;
    assert!(mentions(&repaired).unwrap() < repaired.text.find("is repaired").unwrap(), "{}", repaired.text);
}
