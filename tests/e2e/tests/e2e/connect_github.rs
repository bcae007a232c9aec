//! `muster connect` against the GitHub stand-in.

use http::StatusCode;
use muster_e2e::deployed::{Deployed, Ran};
use muster_e2e::github_site::GithubSite;
use muster_e2e::tools;
use muster_e2e::world::AppKey;
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{RepoSpec, RunSpec, TOKEN};
use serde_json::json;
use tokio::process::Command;

const START_PAGE: &str = "/?state=";

/// Deploys a stack for `github`. `forge` and `pool` are further lines for those sections of the config.
pub fn deploy(github: &GithubSite, forge: &str, pool: &str) -> Deployed {
    let url = github.forge.url();
    Deployed::new(&format!(
        "[forges.github]\nkind = 'github'\nurl = '{url}'\n{forge}\n\
         [pools.linux]\nlabels = ['fargate']\nmax_runners = 3\n{pool}"
    ))
}

pub async fn connect_app(stack: &Deployed, flags: &str) -> Ran {
    let arguments = format!("connect --app-id {} --key-file -{flags}", AppKey::APP_ID);
    Ran::from(&mut stack.command(&arguments), &AppKey::shared().pkcs1()).await
}

/// Creates the App as a browser would, and returns the last page that `muster` redirects to.
async fn create_app_without_a_browser(github: &GithubSite, start: &str) -> reqwest::Response {
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let page = http.get(start).send().await.unwrap().text().await.unwrap();
    let manifest = page.split("value=\"").nth(1).unwrap().split('"').next().unwrap().replace("&quot;", "\"");
    let url = github.forge.url();
    let state = start.split_once('?').unwrap().1;
    let review = http.post(format!("{url}/organizations/acme/settings/apps/new?{state}"));
    review.form(&[("manifest", manifest)]).send().await.unwrap().error_for_status().unwrap();
    http.post(format!("{url}/settings/apps?{state}")).send().await.unwrap()
}

#[tokio::test]
async fn an_app_is_created_and_installed_in_a_real_browser() {
    let github = GithubSite::with_repos(&["acme/widgets"]);
    let stack = deploy(&github, "repos = ['acme/*']", "");
    // The reconciler has been running since the deployment, with no credentials to read.
    stack.scan().await;
    let mut connect = stack.start("connect --new-app");

    let mut browser = Command::new(tools::path("node"));
    browser
        .arg(tools::root().join("tests/browser/click-through.cjs"))
        .arg(connect.line_with(START_PAGE).await);
    browser.args(["Create in organization acme", "Create GitHub App", "Install"]);
    let browsed = browser.env("NODE_PATH", tools::node_module("")).output().await.unwrap();
    assert_eq!(browsed.stdout, b"Installed\n", "{}", String::from_utf8_lossy(&browsed.stderr));

    let ran = connect.end().await;
    ran.expect(0, &["stored its key", "The App is installed.", "0 failed", ".github/workflows/muster.yml"]);
    assert!(!ran.text.contains("PRIVATE KEY"));
    let (manifest, owner) = github.edit(|settings| settings.manifest.clone().unwrap());
    assert_eq!((owner.as_deref(), &manifest["public"]), (Some("acme"), &json!(false)));
    assert_eq!(manifest["default_events"], json!(["workflow_job"]));
    assert_eq!(
        manifest["default_permissions"],
        json!({"actions": "read", "administration": "write", "metadata": "read"})
    );
    let secret = &stack.secrets("github").webhook_secrets[0];
    let hook = json!({"url": stack.webhook_url("github"), "content_type": "json", "secret": secret});
    assert_eq!(github.edit(|settings| settings.app_hook.clone()), Some(hook));

    stack.run("connect").await.expect(0, &["Keeping the credentials"]);
    github.forge.with(|forge, now| forge.push("acme/widgets", RunSpec::matrix(1, &["fargate"]), now));
    stack.scan_until_launch().await;
}

#[tokio::test]
async fn the_page_admits_only_its_own_state_and_asks_for_what_the_config_needs() {
    let github = GithubSite::with_repos(&["acme/widgets"]);
    let pool = "scope = 'organization'\nprewarm = { branches = ['main'], tags = ['v*'] }";
    let stack = deploy(&github, "repos = ['acme/*', 'octo/*']", pool);
    let mut connect = stack.start("connect --new-app");
    let start = connect.line_with(START_PAGE).await;

    let (here, state) = start.split_once(START_PAGE).unwrap();
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    for (path, status) in
        [("/", 403), ("/created?code=a&state=b", 403), (&format!("/created?code=../a&state={state}"), 400)]
    {
        assert_eq!(http.get(format!("{here}{path}")).send().await.unwrap().status(), status, "{path}");
    }
    assert!(create_app_without_a_browser(&github, &start).await.url().path().ends_with("/installations/new"));
    connect.line_with("install the App on acme, octo").await;

    let (manifest, _) = github.edit(|settings| settings.manifest.clone().unwrap());
    assert_eq!(manifest["default_events"], json!(["workflow_job", "push", "create"]));
    let permissions = json!({"actions": "read", "contents": "read", "metadata": "read", "organization_self_hosted_runners": "write"});
    assert_eq!((&manifest["default_permissions"], &manifest["public"]), (&permissions, &json!(true)));
    drop(connect);
    stack.run("connect --wait 0s").await.expect(2, &["not installed on acme, octo", "its key is stored"]);
}

#[tokio::test]
async fn a_new_key_that_cannot_be_stored_is_saved_for_another_try() {
    let github = GithubSite::with_repos(&["acme/widgets"]);
    let stack = deploy(&github, "repos = ['acme/*', 'octo/*', '*/site']\nwebhooks = false", "");
    let mut connect = stack.start("connect --new-app");
    let start = connect.line_with(START_PAGE).await;
    let denied = Fault::reply(StatusCode::BAD_REQUEST, &[], r#"{"__type": "AccessDeniedException"}"#);
    stack.aws.faults().inject("secretsmanager:PutSecretValue", 1, denied);

    assert_eq!(create_app_without_a_browser(&github, &start).await.status(), 502);
    let (manifest, _) = github.edit(|settings| settings.manifest.clone().unwrap());
    assert_eq!((manifest.get("hook_attributes"), &manifest["public"]), (None, &json!(false)));
    let ran = connect.end().await;
    let advice = ran.expect(2, &["AccessDeniedException"]).text.split('`').nth(1).unwrap();
    github.forge.with(|forge, _| ["acme", "octo"].map(|owner| forge.install_app(owner)));
    stack
        .run(advice.strip_prefix("muster ").unwrap())
        .await
        .expect(0, &["Stored the App's key", "needs no webhook"]);
}

#[tokio::test]
async fn an_existing_apps_webhook_is_taken_over_only_when_asked() {
    let github = GithubSite::with_repos(&["acme/widgets"]);
    let stack = deploy(&github, "repos = ['acme/widgets']", "");
    github.add_app("acme", "https://elsewhere.example.com/hook?token=theirs");

    Ran::from(&mut stack.command("connect --app-id 1 --key-file -"), "no key")
        .await
        .expect(2, &["not an unencrypted RSA key"]);
    let refused = connect_app(&stack, "").await;
    assert!(!refused.expect(2, &["elsewhere.example.com/hook", "--replace-webhook"]).text.contains("theirs"));
    stack.doctor().await.expect("webhook", "fail", &["points at https://elsewhere", "--replace-webhook"]);

    let mut command = stack.command("connect --replace-webhook");
    Ran::from(command.env("MUSTER_GITHUB_TOKEN", TOKEN), "").await.expect(0, &["Keeping the credentials"]);
    assert_eq!(
        github.edit(|settings| settings.app_hook.clone()).unwrap()["url"],
        stack.webhook_url("github")
    );
}

#[tokio::test]
async fn a_token_gets_one_hook_for_an_organisation_and_one_for_each_other_repository() {
    let github = GithubSite::with_repos(&["acme/widgets", "acme/gears", "beta/app", "beta/unlisted"]);
    github.forge.with(|forge, _| forge.add_repo(RepoSpec::new("octo/site").personal()));
    let stack = deploy(&github, "repos = ['acme/*', 'acme/widgets', 'beta/app', 'octo/*']", "");
    let url = stack.webhook_url("github");
    let config = json!({"url": url, "content_type": "form", "insecure_ssl": "0", "secret": "forgotten"});
    let by_hand = json!({"id": 7, "name": "web", "active": false, "events": ["release"], "config": config});
    github.edit(|settings| settings.hooks.insert("repos/beta/app".into(), vec![by_hand.clone()]));

    stack
        .connect_with_token("github", TOKEN)
        .await
        .expect(0, &["acme/* is installed", "beta/app is repaired"]);
    let first = stack.secrets("github").webhook_secrets.remove(0);
    stack.run("connect --rotate-secret --overlap 0s").await.expect(0, &["The old secret is retired"]);

    let [secret] = stack.secrets("github").webhook_secrets.try_into().expect("one secret");
    assert_ne!(secret.expose(), first.expose());
    let hooks = github.edit(|settings| settings.hooks.clone());
    assert_eq!(Vec::from_iter(hooks.keys()), ["orgs/acme", "repos/beta/app", "repos/octo/site"]);
    assert!(hooks.values().all(|hooks| hooks.len() == 1 && hooks[0]["config"]["secret"] == secret.expose()));
    let mut repaired = by_hand;
    repaired["active"] = true.into();
    repaired["events"] = json!(["release", "workflow_job"]);
    repaired["config"]["secret"] = json!(secret);
    assert_eq!(hooks["repos/beta/app"], [repaired]);
}

#[tokio::test]
async fn a_stale_read_of_the_secret_loses_nothing_that_was_just_stored() {
    let github = GithubSite::with_repos(&["acme/widgets"]);
    let stack = deploy(&github, "repos = ['acme/widgets']", "");
    let empty = json!({"VersionId": "first", "SecretString": r#"{"version": 1, "forges": {}}"#});
    // The third read comes after the token is written, and before the webhook secret is.
    stack.aws.faults().inject("GetSecretValue", 3, Fault::reply(StatusCode::OK, &[], empty.to_string()));

    stack.connect_with_token("github", TOKEN).await.expect(0, &[]);
    let stored = stack.secrets("github");
    assert_eq!((stored.token.unwrap().expose(), stored.webhook_secrets.len()), (TOKEN, 1));
}

#[tokio::test]
async fn a_token_typed_in_place_of_a_name_is_not_repeated() {
    let github = GithubSite::with_repos(&[]);
    let stack = deploy(&github, "repos = ['acme/*']", "");
    for arguments in ["connect ghp_abc123", "connect --token-file ghp_abc123"] {
        assert!(!stack.run(arguments).await.expect(2, &[]).text.contains("ghp_"));
    }
}

#[tokio::test]
async fn a_token_that_works_stays_until_the_app_that_replaces_it_is_installed() {
    let github = GithubSite::with_repos(&["acme/widgets"]);
    let stack = deploy(&github, "repos = ['acme/widgets']", "");
    stack.connect_with_token("github", TOKEN).await.expect(0, &[]);
    let mut connect = stack.start("connect --new-app");
    create_app_without_a_browser(&github, &connect.line_with(START_PAGE).await).await;
    connect.line_with("install the App on acme").await;
    connect_app(&stack, "").await.expect(2, &["nothing was stored", "not installed on acme"]);
    github.edit(|settings| settings.meta_is_down = true);
    stack.connect_with_token("github", "mistyped").await.expect(2, &["nothing was stored", "502"]);
    github.edit(|settings| settings.meta_is_down = false);
    assert_eq!(stack.secrets("github").token.unwrap().expose(), TOKEN);

    github.forge.with(|forge, _| forge.install_app("acme"));
    connect.end().await.expect(0, &["stored its key"]);
    assert!(stack.secrets("github").token.is_none());

    // A new key for the same App is stored even if something else is wrong with the App.
    github.edit(|settings| settings.installation = json!({"suspended_at": "2026-01-01T00:00:00Z"}));
    connect_app(&stack, "").await.expect(1, &["Stored the App's key", "suspended"]);
}
