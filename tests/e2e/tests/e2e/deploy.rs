//! `muster deploy`, with programs on `PATH` that only record how they were called.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use muster_e2e::account::AwsAccount;
use muster_e2e::deployed::{Ran, muster_in};
use muster_e2e::tools;
use muster_sandbox::aws::{Aws, REGION, host};
use muster_sandbox::forge::RunSpec;
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tokio::process::Command;

use crate::doctor::connected_by_token;

const CONFIG: &str = "[stack]\nname = 'ci'\nregion = 'eu-west-1'\n\
    [forges.github]\nkind = 'github'\nrepos = ['acme/*']\n[pools.linux]\nlabels = ['fargate']";

struct Workstation {
    home: TempDir,
    account: AwsAccount,
    _aws: Aws,
}

impl Workstation {
    fn with(programs: &[&str]) -> Self {
        let aws = Aws::start(host::idle());
        let workstation =
            Self { home: tempfile::tempdir().unwrap(), account: AwsAccount::in_front_of(&aws), _aws: aws };
        fs::write(workstation.path("muster.toml"), CONFIG).unwrap();
        let recorder = tools::root().join("tests/e2e/tests/e2e/deploy/record.sh");
        programs.iter().for_each(|program| symlink(&recorder, workstation.path(program)).unwrap());
        workstation
    }

    fn equipped() -> Self {
        Self::with(&["sam", "cargo", "make"])
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = muster_in(self.home.path(), arguments);
        command
            .env("PATH", self.home.path())
            .env("AWS_ENDPOINT_URL", &self.account.environment()["AWS_ENDPOINT_URL"])
            .env("AWS_ACCESS_KEY_ID", "test")
            .env("AWS_SECRET_ACCESS_KEY", "test");
        command
    }

    async fn run(&self, arguments: &str) -> Ran {
        Ran::from(&mut self.command(arguments), "").await
    }

    /// Deploys over a stack that is in `state`.
    async fn deploy_over(&self, state: &'static str) -> Ran {
        self.account.add_stack("ci", []);
        self.account.edit(|account| account.stack_states.insert("ci".into(), state));
        self.run(&format!("deploy --region {REGION}")).await
    }

    fn has_stack(&self) -> bool {
        self.account.edit(|account| account.stacks.contains_key("ci"))
    }

    fn calls(&self) -> Vec<String> {
        fs::read_to_string(self.path("calls")).unwrap_or_default().lines().map(String::from).collect()
    }
}

#[tokio::test]
async fn it_builds_and_deploys_the_rendered_project_and_names_the_next_command() {
    let workstation = Workstation::equipped();
    workstation.run("deploy").await.expect(0, &["stack ci to eu-west-1", "Next: muster connect"]);

    assert_eq!(
        workstation.calls(),
        ["ci: sam build", "ci: sam deploy --no-confirm-changeset --region eu-west-1"]
    );
    let read = |name: &str| fs::read_to_string(workstation.path(&format!(".muster/ci/{name}"))).unwrap();
    assert_eq!(read("template.json"), workstation.run("synth").await.text);
    assert_eq!(read("checkout"), tools::root().canonicalize().unwrap().to_str().unwrap());
}

#[tokio::test]
async fn a_dry_run_prints_the_commands_and_runs_neither() {
    let workstation = Workstation::equipped();
    let ran = workstation.run("deploy --dry-run --region us-west-2").await;
    ran.expect(0, &["cd .muster/ci sam build sam deploy --no-confirm-changeset --region us-west-2"]);
    assert_eq!(workstation.calls(), [""; 0]);

    workstation.run("deploy --dry-run --stack other").await.expect(0, &["stack other", "cd .muster/other"]);
    workstation.run("deploy --dry-run --stack ../other").await.expect(2, &["--stack: a stack name is"]);
}

#[tokio::test]
async fn nothing_is_deployed_after_a_failed_build() {
    let workstation = Workstation::equipped();
    Ran::from(workstation.command("deploy").env("FAIL_AT", "build"), "")
        .await
        .expect(2, &["`sam build` failed"]);
    assert_eq!(workstation.calls(), ["ci: sam build"]);
}

#[tokio::test]
async fn whatever_is_missing_is_named_before_the_build() {
    let bare = Workstation::with(&["make"]);
    bare.run("deploy").await.expect(2, &["pipx install aws-sam-cli", "pip install cargo-lambda"]);

    let workstation = Workstation::equipped();
    workstation.run("deploy --source .").await.expect(2, &["clone Muster's repository"]);
    let mut anonymous = workstation.command("deploy");
    Ran::from(anonymous.env_remove("AWS_ACCESS_KEY_ID"), "").await.expect(2, &["no AWS credentials"]);
    fs::write(workstation.path("muster.toml"), CONFIG.replace("region = 'eu-west-1'", "")).unwrap();
    workstation.run("deploy").await.expect(2, &["no AWS region"]);
    fs::write(workstation.path("muster.toml"), CONFIG.replace("labels", "lables")).unwrap();
    workstation.run("deploy").await.expect(2, &["muster.toml:8", "lables"]);
    assert_eq!(workstation.calls(), [""; 0]);
}

#[tokio::test]
async fn the_checkout_around_the_working_directory_comes_first_and_must_be_of_this_version() {
    let workstation = Workstation::equipped();
    fs::create_dir_all(workstation.path("functions/webhook")).unwrap();
    fs::write(workstation.path("functions/webhook/Cargo.toml"), "package.name = 'muster-webhook'").unwrap();
    fs::write(workstation.path("Cargo.toml"), "workspace.package.version = '0.0.1'").unwrap();

    let mut command = workstation.command("deploy --config ../muster.toml");
    Ran::from(command.current_dir(workstation.path("functions")), "")
        .await
        .expect(2, &["holds Muster 0.0.1"]);
}

#[tokio::test]
async fn the_session_that_aws_login_leaves_serves_as_credentials() {
    const SESSION: &str = "arn:aws:iam::123456789012:user/operator";
    let workstation = Workstation::equipped();
    let cache = workstation.path(".aws/login/cache");
    fs::create_dir_all(&cache).unwrap();
    fs::write(workstation.path(".aws/config"), format!("[default]\nlogin_session = {SESSION}\n")).unwrap();
    let deploy = async || {
        let mut command = workstation.command(&format!("deploy --region {REGION}"));
        Ran::from(command.env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY"), "").await
    };
    deploy().await.expect(2, &["no AWS credentials", "aws login"]);

    let token = json!({
        "accessToken": {
            "accessKeyId": "operator",
            "secretAccessKey": "test",
            "sessionToken": "test",
            "accountId": "123456789012",
            "expiresAt": "2100-01-01T00:00:00Z",
        },
        "clientId": "arn:aws:signin:::devtools/same-device",
        "refreshToken": "unused until the credentials expire",
        "dpopKey": "unused until the credentials expire",
    });
    fs::write(cache.join(format!("{}.json", hex::encode(Sha256::digest(SESSION)))), token.to_string())
        .unwrap();
    deploy().await.expect(0, &["is deployed"]);
}

#[tokio::test]
async fn a_stack_whose_first_deployment_failed_is_deleted_and_no_other() {
    for (state, is_kept) in [
        ("ROLLBACK_COMPLETE", false),
        ("ROLLBACK_FAILED", false),
        ("CREATE_COMPLETE", true),
        ("UPDATE_ROLLBACK_COMPLETE", true),
        ("UPDATE_ROLLBACK_FAILED", true),
        ("DELETE_FAILED", true),
    ] {
        let workstation = Workstation::equipped();
        workstation.deploy_over(state).await.expect(0, &[]);
        assert_eq!((workstation.has_stack(), workstation.calls().len()), (is_kept, 2), "{state}");
    }
}

#[tokio::test]
async fn what_a_failed_first_deployment_cannot_delete_is_named_and_does_not_block_the_next() {
    let workstation = Workstation::equipped();
    workstation.account.edit(|account| account.undeletable = Some("Bucket"));
    workstation.deploy_over("ROLLBACK_FAILED").await.expect(0, &["[Bucket]", "is deployed"]);
    assert!(!workstation.has_stack());
}

#[tokio::test]
async fn a_failed_stack_that_may_not_be_deleted_stops_the_deployment() {
    let workstation = Workstation::equipped();
    workstation.account.edit(|account| account.denied.insert("cloudformation:DeleteStack"));
    workstation.deploy_over("ROLLBACK_COMPLETE").await.expect(2, &["cloudformation:DeleteStack"]);
    assert_eq!(workstation.calls(), ["ci: sam build"]);
}

#[tokio::test]
async fn a_time_too_long_for_a_clock_is_refused_by_every_flag() {
    let workstation = Workstation::equipped();
    for flag in
        ["connect --wait", "connect --overlap", "drain --timeout", "report --since", "local --scan-interval"]
    {
        for time in ["18446744073709551615s1000ms", "18446744073709551615s", "400d"] {
            workstation.run(&format!("{flag} {time}")).await.expect(2, &["give a time"]);
        }
    }
}

#[tokio::test]
async fn a_forge_that_still_has_runners_is_not_renamed() {
    let (github, stack) = connected_by_token("").await;
    let recorder = tools::root().join("tests/e2e/tests/e2e/deploy/record.sh");
    for program in ["sam", "cargo", "make"] {
        symlink(&recorder, stack.directory().join(program)).unwrap();
    }
    let deploy = async || Ran::from(stack.command("deploy").env("PATH", stack.directory()), "").await;
    stack.edit_config("forges.github", "forges.renamed");
    deploy().await.expect(0, &["is deployed"]);

    // Nothing was really deployed, so the forge still runs under its old name.
    github.forge.with(|forge, now| forge.push("acme/widgets", RunSpec::matrix(1, &["fargate"]), now));
    stack.scan_until_launch().await;
    deploy().await.expect(2, &["forge github", "still has runners", "muster drain linux"]);
    let calls = fs::read_to_string(stack.directory().join("calls")).unwrap();
    assert_eq!(calls.matches("sam deploy").count(), 1);
}
