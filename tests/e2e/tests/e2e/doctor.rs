//! Each of `muster doctor`'s checks, passing and failing. `connect_gitea` has those that need a real Gitea.

use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use muster_core::model::runner::RunnerNames;
use muster_e2e::account::{Contents, Route};
use muster_e2e::deployed::Deployed;
use muster_e2e::github_site::GithubSite;
use muster_e2e::stack::RECONCILER;
use muster_e2e::world::{AppKey, eventually};
use muster_engine::ports::clock::Clock;
use muster_sandbox::aws::ecs::Status;
use muster_sandbox::aws::lambda::Failure;
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{RunSpec, TOKEN};
use serde_json::json;

use crate::connect_github::{connect_app, deploy};

const REPO: &str = "acme/widgets";
const REPOS: &str = "repos = ['acme/widgets']";
const IMAGE: &str = "123456789012.dkr.ecr.us-east-1.amazonaws.com/ci/runner:1";

pub async fn connected_by_token(pool: &str) -> (GithubSite, Deployed) {
    let github = GithubSite::with_repos(&[REPO]);
    let stack = deploy(&github, REPOS, pool);
    stack.connect_with_token("github", TOKEN).await.expect(0, &[]);
    (github, stack)
}

async fn connected_by_app() -> (GithubSite, Deployed) {
    let github = GithubSite::with_repos(&[REPO]);
    let stack = deploy(&github, REPOS, "");
    github.add_app("acme", &stack.webhook_url("github"));
    connect_app(&stack, "").await.expect(0, &[]);
    (github, stack)
}

/// Queues a job, delivers its webhook, and waits until its task runs.
async fn start_a_job(github: &GithubSite, stack: &Deployed) {
    let secret = stack.secrets("github").webhook_secrets[0].expose().to_owned();
    let delivery = github.forge.with(|forge, now| {
        forge.settings.webhook.as_mut().unwrap().secret = Some(secret);
        forge.push(REPO, RunSpec::matrix(1, &["fargate"]), now);
        forge.take_deliveries().remove(0)
    });
    stack.functions.deliver("/webhook/github".into(), delivery.headers, delivery.body).await.unwrap();
    let running =
        eventually(async || stack.aws.ecs().tasks().pop().filter(|task| task.status == Status::Running));
    running.await.expect("a task runs");
}

fn log(contents: &mut Contents, stream: &str, line: &str) {
    contents
        .logs
        .values_mut()
        .next()
        .unwrap()
        .push((stream.into(), vec![line.into(), "Listening for Jobs".into()]));
}

#[tokio::test]
async fn every_check_passes_once_a_job_has_run_and_none_that_needs_one_before() {
    let github = GithubSite::with_repos(&[REPO]);
    let stack = deploy(&github, REPOS, &format!("image = '{IMAGE}'"));
    stack.connect_with_token("github", TOKEN).await.expect(1, &["ECR has no image"]);
    stack.account.edit(|account| account.pushed.insert("ci/runner:1".into(), "sha256:aaa".into()));
    assert_eq!(stack.doctor().await.with_outcome("unchecked"), ["deliveries", "scan", "image", "runner"]);

    start_a_job(&github, &stack).await;
    stack.scan().await;
    stack.account.edit(|account| {
        account.pulled.insert(IMAGE.into(), "sha256:aaa".into());
        log(account, "linux/runner/b", "muster: Runner.Listener version 2.330.0");
        log(account, "linux/runner/a", "muster: Runner.Listener version 2.336.0");
        log(account, "linux/runner/c", "muster: could not start");
        (0..60).for_each(|task| {
            log(account, &format!("other/runner/{task}"), "muster: Runner.Listener version 2.1.0")
        });
    });
    let ran = stack.run("doctor").await;
    ran.expect(
        0,
        &["18 passed, 0 warnings, 0 failed.", "version 2.336.0", "the expected sha256:aaa", "Server 3.17.0"],
    );
    assert!(ran.text.lines().all(|line| line.len() <= 80 && !line.contains('\x1b')), "{}", ran.text);
    assert_eq!(github.forge.with(|forge, _| forge.runners().count()), 1, "probing registers no runner");

    let days = |count: i64| Timestamp::now() + SignedDuration::from_hours(24 * count);
    github.edit(|settings| settings.runner_ends.insert("2.336.0".into(), days(3)));
    stack.account.edit(|account| account.pushed.insert("ci/runner:1".into(), "sha256:bbb".into()));
    let checks = stack.doctor().await;
    checks.expect("runner", "warn", &["will refuse version 2.336.0"]);
    checks.expect("image", "warn", &["ran sha256:aaa", "is now sha256:bbb"]);

    github.edit(|settings| settings.runner_ends.insert("2.336.0".into(), days(-1)));
    stack.edit_config("runner:1", "runner:2");
    let checks = stack.doctor().await;
    checks.expect("runner", "fail", &["has refused version 2.336.0", "rebuild"]);
    checks.expect("image", "fail", &["launches", "runner:1", "runner:2", "muster deploy"]);
    checks.expect("config", "fail", &["muster deploy"]);
}

#[tokio::test]
async fn a_stack_that_is_missing_or_not_connected_fails_with_the_next_command() {
    let github = GithubSite::with_repos(&[REPO]);
    let stack = deploy(&github, REPOS, "");
    stack.run("doctor --stack other").await.expect(1, &["there is no stack other", "muster deploy"]);

    let checks = stack.doctor().await;
    checks.expect("credentials", "fail", &["no credentials", "muster connect github"]);
    checks.expect("endpoint", "fail", &["no webhook secret"]).expect("webhook", "unchecked", &[]);

    stack.edit_secrets("github", |secrets| {
        (secrets.token, secrets.webhook_secrets) = (Some(TOKEN.into()), vec!["s".into()])
    });
    stack
        .account
        .edit(|account| account.stacks.get_mut("muster").unwrap().get_mut("WebhookUrl").unwrap().push('s'));
    let checks = stack.doctor().await;
    checks.expect("webhook", "fail", &["acme/widgets has no hook to"]).expect(
        "endpoint",
        "fail",
        &["got 404"],
    );

    github.forge.with(|forge, _| forge.revoke_token(TOKEN));
    stack.doctor().await.expect("credentials", "fail", &["401", "make a token with repo at"]);
}

#[tokio::test]
async fn an_apps_settings_and_installation_are_checked() {
    let (github, stack) = connected_by_app().await;
    let enough = json!({"actions": "write", "administration": "write", "metadata": "read"});
    let too_little = json!({"actions": "read", "administration": "read", "metadata": "read"});

    github.edit(|settings| settings.app = json!({"permissions": too_little, "events": ["workflow_run"]}));
    let checks = stack.doctor().await;
    checks.expect(
        "permissions",
        "fail",
        &["the App lacks administration: write", "/settings/apps/sandbox/permissions"],
    );
    checks.expect(
        "webhook",
        "fail",
        &["not subscribed to workflow_job (workflow_run", "Subscribe to events"],
    );

    github.edit(|settings| {
        settings.app = json!({"permissions": enough});
        settings.installation = json!({"permissions": too_little});
        settings.deliveries =
            vec![json!({"event": "workflow_job", "status": "timed out\x1b[2J", "delivered_at": "noon"})];
    });
    let ran = stack.run("doctor").await;
    ran.expect(
        1,
        &["acme has not accepted administration: write", "/settings/installations/", "failed: timed out"],
    );
    assert!(!ran.text.contains('\x1b'));

    github.edit(|settings| {
        (settings.installation, settings.app_hook) = (json!({"suspended_at": "2026-01-01T00:00:00Z"}), None)
    });
    stack.doctor().await.expect("permissions", "fail", &["suspended"]).expect(
        "webhook",
        "fail",
        &["tick Active"],
    );

    github.forge.with(|forge, _| forge.uninstall_app("acme"));
    stack.doctor().await.expect("permissions", "fail", &["not installed on acme", "/installations/new"]);

    stack.edit_secrets("github", |secrets| secrets.app.as_mut().unwrap().id = AppKey::APP_ID + 1);
    stack.doctor().await.expect("credentials", "fail", &["401", "--key-file"]);
}

#[tokio::test]
async fn the_quota_is_held_against_the_caps() {
    let (_github, stack) =
        connected_by_token("[pools.cheap]\nlabels = ['cheap']\nspot = true\nmax_runners = 20").await;
    let checks = stack.doctor().await;
    checks.expect("quota", "pass", &["On-Demand allows 6 vCPUs, and the caps need 6"]);
    checks.expect(
        "quota",
        "warn",
        &["3 runners of pool cheap", "--quota-code L-36FBB829 --desired-value 40"],
    );

    stack.account.edit(|account| account.quotas = [("L-3032A538".into(), 1.0)].into());
    let checks = stack.doctor().await;
    checks.expect("quota", "fail", &["one runner of pool linux can need 2"]);
    checks.expect("quota", "unchecked", &["NoSuchResourceException"]);
}

#[tokio::test]
async fn each_subnet_needs_a_way_out_that_suits_what_starts_in_it() {
    let vpc = "[stack]\nvpc = 'vpc-1'\nsubnets = ['subnet-a', 'subnet-b']\nfunction_subnets = ['subnet-f']";
    let github = GithubSite::with_repos(&[REPO]);
    let stack = deploy(&github, REPOS, vpc);
    let route = |subnet: &str, route| {
        stack.account.edit(|account| account.subnets.get_mut(subnet).unwrap().route = route)
    };
    stack.doctor().await.expect("network", "fail", &["subnet-f, where functions start", "no public address"]);

    route("subnet-f", Route::to("nat-1"));
    stack.doctor().await.expect("network", "pass", &["subnet-a, subnet-b", "8182 free"]);

    route("subnet-a", Some(Route { target: "nat-2", blackhole: true }));
    stack.account.edit(|account| {
        account.main_route = None;
        account.subnets.values_mut().for_each(|subnet| subnet.free_addresses = 1);
        account
            .security_groups
            .values_mut()
            .for_each(|rules| *rules = vec![("tcp", 80, 80), ("udp", 0, 65535)]);
    });
    let checks = stack.doctor().await;
    checks.expect("network", "fail", &["subnet-a", "is gone"]).expect(
        "network",
        "fail",
        &["subnet-b", "no default route"],
    );
    checks.expect("network", "fail", &["lets TCP port 443 out"]).expect(
        "network",
        "warn",
        &["2 free addresses"],
    );

    let forge_port = github.forge.url().rsplit(':').next().unwrap();
    checks.expect("network", "fail", &[&format!("lets TCP port {forge_port} out")]);

    stack.account.edit(|account| account.subnets.remove("subnet-b"));
    stack.doctor().await.expect("network", "fail", &["InvalidSubnetID.NotFound", "subnet-b"]);
}

#[tokio::test]
async fn what_the_functions_report_shows_even_if_this_machine_cannot_reach_the_forge() {
    let (github, stack) = connected_by_token("").await;
    let ours = RunnerNames::new(&stack.resources.deployment.id, "github").name(9999, Clock::System.now());
    github.forge.with(|forge, now| forge.push(REPO, RunSpec::matrix(1, &["fargate"]), now));
    github.forge.faults().inject(
        "status=in_progress",
        usize::MAX,
        Fault::reply(StatusCode::FORBIDDEN, &[], "no"),
    );
    github.forge.faults().inject("DELETE", usize::MAX, Fault::reply(StatusCode::FORBIDDEN, &[], "no"));
    github.forge.with(|forge, _| forge.add_runner(REPO, &ours, &["offline"]));
    stack.scan().await;
    stack.edit_config(github.forge.url(), "http://127.0.0.1:1");

    let checks = stack.doctor().await;
    checks.expect("credentials", "unchecked", &["this machine cannot reach the forge"]);
    checks.expect("permissions", "unchecked", &[]).expect("endpoint", "pass", &[]);
    checks.expect("scan", "fail", &["answered 403"]);
    checks.expect("deliveries", "warn", &["that no webhook announced", "--rotate-secret"]);
    checks.expect("leftovers", "fail", &["1 offline runner", &ours, "muster prune"]);
}

#[tokio::test]
async fn launches_that_are_paused_or_keep_failing_are_reported() {
    let (github, stack) = connected_by_token("").await;
    stack.run("pause").await.expect(0, &[]);
    stack.doctor().await.expect("launches", "warn", &["paused: linux", "muster resume"]);

    stack.run("resume").await.expect(0, &[]);
    let refusal = r#"{"__type": "ClientException", "message": "ECS was unable to assume the role"}"#;
    stack.aws.faults().inject("ecs:RunTask", usize::MAX, Fault::reply(StatusCode::BAD_REQUEST, &[], refusal));
    github.forge.with(|forge, now| forge.push(REPO, RunSpec::matrix(3, &["fargate"]), now));
    stack.scan().await;
    let failing = eventually(async || {
        Some(stack.doctor().await).filter(|checks| !checks.with_outcome("fail").is_empty())
    });
    failing.await.expect("the breaker opens").expect("launches", "fail", &["unable to assume the role"]);
}

#[tokio::test]
async fn a_gitea_runner_without_one_job_mode_fails() {
    let stack = Deployed::new(
        "[forges.gitea]\nkind = 'gitea'\nurl = 'http://127.0.0.1:1'\nrepos = ['a/b']\nwebhooks = false\n\
         [pools.old]\nlabels = ['old']\nmax_runners = 1\n[pools.new]\nlabels = ['new']\nmax_runners = 1\n\
         [pools.unread]\nlabels = ['unread']\nmax_runners = 1",
    );
    stack.account.edit(|account| {
        log(account, "old/runner/a", "muster: act_runner version 0.2.11");
        log(account, "new/runner/b", "muster: gitea-runner version 3.3.0");
        log(account, "unread/runner/c", "muster: gitea-runner version 99.0.0");
    });
    // A token for a private forge is stored without being tried first.
    stack.connect_with_token("gitea", "token").await.expect(
        1,
        &[
            "Stored the token untried",
            "FAIL runner version 0.2.11 has no one-job mode",
            "pass runner version 3.3.0",
            "runner version 99.0.0 is newer than",
        ],
    );
}

#[tokio::test]
async fn a_check_that_cannot_be_made_never_passes() {
    let (_github, stack) = connected_by_token("").await;
    let answer = |result: Result<_, Failure>| {
        stack.account.add_function(RECONCILER, [].into(), move |_| std::future::ready(result.clone()));
    };
    let status = json!({"stack": "muster", "version": "0.0.1", "config_digest": "", "now": 0, "forges": []});
    answer(Ok(json!({"answer": status})));
    stack.doctor().await.expect("version", "fail", &["run Muster 0.0.1"]).expect(
        "scan",
        "unchecked",
        &["no such forge"],
    );

    answer(Err(Failure::Exited(1)));
    let denied = [
        "servicequotas:GetServiceQuota",
        "ec2:DescribeRouteTables",
        "ecs:DescribeTaskDefinition",
        "logs:DescribeLogStreams",
        "lambda:GetAccountSettings",
    ];
    stack.account.edit(|account| account.denied = denied.into());
    let no_secret = Fault::reply(StatusCode::BAD_REQUEST, &[], r#"{"__type": "AccessDeniedException"}"#);
    stack.aws.faults().inject("GetSecretValue", usize::MAX, no_secret);
    let checks = stack.doctor().await;
    assert_eq!(checks.with_outcome("pass"), [""; 0]);
    checks.expect("version", "fail", &["the reconciler failed", "/muster/muster/reconciler"]);
    for (name, action) in ["quota", "network", "image", "runner", "concurrency"].into_iter().zip(denied) {
        checks.expect(name, "unchecked", &[action]);
    }
}

#[tokio::test]
async fn webhooks_that_never_come_stay_a_warning_after_a_scan_that_finds_nothing_new() {
    let (github, stack) = connected_by_token("").await;
    github.forge.with(|forge, now| forge.push(REPO, RunSpec::matrix(1, &["fargate"]), now));
    stack.scan_until_launch().await;
    stack.scan().await;
    stack.doctor().await.expect("deliveries", "warn", &["none has come since"]);
}

#[tokio::test]
async fn an_account_with_few_lambda_slots_is_told_what_that_costs_and_how_to_get_more() {
    let (_github, stack) = connected_by_token("").await;
    for (slots, outcome, says) in
        [(10, "warn", "wait for a scan"), (0, "fail", "L-B99A9384"), (100, "pass", "100")]
    {
        stack.account.edit(|account| account.lambda_slots = slots);
        stack.doctor().await.expect("concurrency", outcome, &[says]);
    }
}

#[tokio::test]
async fn an_app_needs_to_administer_repositories_only_where_its_runner_group_admits_public_ones() {
    let github = GithubSite::with_repos(&[REPO]);
    let stack = deploy(&github, "repos = ['acme/*']", "scope = 'organization'");
    github.add_app("acme", &stack.webhook_url("github"));
    let mut permissions =
        json!({"actions": "read", "metadata": "read", "organization_self_hosted_runners": "write"});
    let grant = |permissions: &serde_json::Value| {
        github.edit(|settings| {
            settings.app = json!({"permissions": permissions});
            settings.installation = json!({"permissions": permissions});
        });
    };
    grant(&permissions);
    github.forge.with(|forge, _| forge.settings.group_admits_public = false);
    connect_app(&stack, "").await.expect(0, &[]);
    assert!(!stack.doctor().await.with_outcome("warn").contains(&"permissions"));

    github.forge.with(|forge, _| forge.settings.group_admits_public = true);
    stack.doctor().await.expect("permissions", "warn", &["admits public", "administration: write"]);
    permissions["administration"] = json!("write");
    grant(&permissions);
    assert!(!stack.doctor().await.with_outcome("warn").contains(&"permissions"));
}

#[tokio::test]
async fn a_pool_of_microvms_is_checked_for_its_image_and_its_memory_quota() {
    let (_github, stack) = connected_by_token("docker = true").await;
    stack.account.edit(|account| account.quotas.insert("L-CD1C0CC4".into(), 8.0));
    let checks = stack.doctor().await;
    checks.expect("image", "warn", &["has yet to be built"]);
    checks.expect("quota", "warn", &["8 GB of MicroVMs, which is 2 runners", "--service-code lambda"]);

    stack.aws.microvms().configure(|microvms| microvms.is_served = false);
    stack.scan().await;
    stack.doctor().await.expect(
        "image",
        "fail",
        &["AWS denies the build", "the Region has no Lambda MicroVMs"],
    );

    stack.aws.microvms().configure(|microvms| microvms.is_served = true);
    stack.run("resume linux").await.expect(0, &[]);
    stack.scan().await;
    stack.scan().await;
    stack.doctor().await.expect("image", "pass", &["the image is ready"]);
    stack.run("status").await.expect(0, &["pool linux: muster_"]);
}
