//! A stack just after `muster deploy`, and a user who runs `muster` against it.

use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use axum::middleware::map_response;
use axum::response::Response;
use muster::embedded::{self, Embedded};
use muster_aws::Resources;
use muster_engine::ports::secrets::{ForgeSecrets, Secrets};
use muster_engine::ports::transport::Network;
use muster_sandbox::aws::{Aws, host};
use muster_sandbox::serve::Server;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::account::{AwsAccount, Route, Subnet};
use crate::stack::{RECONCILER, Stack, WEBHOOK};
use crate::tools;
use crate::world::{binaries, eventually};

pub struct Deployed {
    pub aws: Aws,
    pub account: AwsAccount,
    pub resources: Resources,
    pub functions: Embedded,
    /// The status of each answer that the webhook function has given.
    answers: Arc<Mutex<Vec<u16>>>,
    gateway: Server,
    directory: TempDir,
    /// The stack holds the files that ship with the functions.
    _stack: Stack,
}

impl Deployed {
    /// Creates a stack whose secret is empty, whose subnets are public, and whose tasks start and do nothing.
    pub fn new(config: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let aws = Aws::start(host::idle());
        let stack = Stack::from_config(config, directory.path(), &aws);
        let variables = stack.environment(WEBHOOK);
        let resources = stack.resources();
        let config = stack.config.clone();
        let functions = Embedded::new([embedded::engine(&aws, &config, &resources, Network::default())]);

        let answers = Arc::<Mutex<Vec<u16>>>::default();
        let seen = answers.clone();
        let gateway = Server::start(functions.router().layer(map_response(move |response: Response| {
            seen.lock().unwrap().push(response.status().as_u16());
            async { response }
        })));

        let account = AwsAccount::in_front_of(&aws);
        let outputs = [
            ("WebhookUrl", &*format!("{}/webhook", gateway.url())),
            ("SecretArn", &resources.secret),
            ("Cluster", &resources.cluster),
            (WEBHOOK, WEBHOOK),
            (RECONCILER, RECONCILER),
        ];
        account.add_stack(&config.stack.name, outputs);
        account.add_function(WEBHOOK, variables.clone(), async |_| panic!("only the gateway invokes this"));
        let reconciler = functions.clone();
        account.add_function(RECONCILER, variables, move |payload| {
            let reconciler = reconciler.clone();
            async move { Ok(json!(reconciler.operate(payload["operator"].clone()).await)) }
        });
        account.edit(|contents| {
            contents.main_route = Route::to("igw-1");
            let subnets = resources.subnets.iter().chain(&config.stack.function_subnets);
            contents
                .subnets
                .extend(subnets.map(|id| (id.clone(), Subnet { free_addresses: 4091, route: None })));
            contents
                .security_groups
                .extend(resources.security_groups.iter().map(|id| (id.clone(), vec![("-1", 0, 0)])));
            for (pool, arn) in &resources.task_definitions {
                let definition = muster_stack::task_definition_request(&config, &config.pools[pool], None);
                contents.task_definitions.insert(arn.clone(), definition);
            }
            contents.logs.insert(stack.value("RunnerLogs").into(), Vec::new());
        });
        Self { aws, account, resources, functions, answers, gateway, directory, _stack: stack }
    }

    /// Returns the user's working directory, which holds `muster.toml`.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn edit_config(&self, from: &str, to: &str) {
        let path = self.directory().join("muster.toml");
        std::fs::write(&path, std::fs::read_to_string(&path).unwrap().replace(from, to)).unwrap();
    }

    pub fn webhook_url(&self, forge: &str) -> String {
        format!("{}/webhook/{forge}", self.gateway.url())
    }

    pub fn answers(&self) -> Vec<u16> {
        self.answers.lock().unwrap().clone()
    }

    pub fn secrets(&self, forge: &str) -> ForgeSecrets {
        self.all_secrets().forges.remove(forge).unwrap_or_default()
    }

    pub fn edit_secrets(&self, forge: &str, change: impl FnOnce(&mut ForgeSecrets)) {
        let mut secrets = self.all_secrets();
        change(secrets.forges.entry(forge.into()).or_default());
        self.aws.secrets().create(&self.resources.deployment.stack, json!(secrets).to_string().as_str());
    }

    fn all_secrets(&self) -> Secrets {
        Secrets::parse(&self.aws.secrets().value(&self.resources.secret).unwrap()).unwrap()
    }

    pub async fn scan(&self) {
        self.functions.scan().await.expect("the scan reports");
    }

    /// Scans again and again, as the schedule would, until a task has been launched.
    pub async fn scan_until_launch(&self) {
        let launched = eventually(async || {
            self.scan().await;
            self.aws.ecs().tasks().pop()
        });
        launched.await.expect("a task is launched");
    }

    /// Returns a command that runs `muster` with `arguments`, which are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = muster_in(self.directory(), arguments);
        command.envs(self.account.environment());
        command
    }

    pub async fn run(&self, arguments: &str) -> Ran {
        Ran::from(&mut self.command(arguments), "").await
    }

    pub async fn connect_with_token(&self, forge: &str, token: &str) -> Ran {
        Ran::from(&mut self.command(&format!("connect {forge} --token-file -")), token).await
    }

    pub fn start(&self, arguments: &str) -> Running {
        let mut child = self.command(arguments).spawn().unwrap();
        Running { lines: BufReader::new(child.stdout.take().unwrap()).lines(), read: String::new(), child }
    }

    pub async fn doctor(&self) -> Checks {
        let ran = self.run("doctor --json").await;
        let report: Value = serde_json::from_str(&ran.text).unwrap_or_else(|_| panic!("{}", ran.text));
        let checks = Checks(report["checks"].as_array().unwrap().clone());
        let ok = checks.with_outcome("fail").is_empty();
        assert_eq!((ran.code, &report["ok"]), (i32::from(!ok), &json!(ok)), "{report:#}");
        checks
    }
}

/// Returns a command that runs `muster` with no terminal and none of this machine's settings.
pub fn muster_in(directory: &Path, arguments: &str) -> Command {
    let mut command = Command::new(binaries::muster());
    command.args(arguments.split(' ')).current_dir(directory).env_clear();
    command.env("HOME", directory).env("TMPDIR", directory).env("AWS_EC2_METADATA_DISABLED", "true");
    // Parsing the system's root certificates would be most of each run's work.
    command.env("SSL_CERT_FILE", tools::root().join("tests/fixtures/stack/private-ca.pem"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

/// A command that has ended.
pub struct Ran {
    pub code: i32,
    /// Standard output, and then standard error.
    pub text: String,
}

impl Ran {
    pub async fn from(command: &mut Command, input: &str) -> Self {
        let mut child = command.spawn().unwrap();
        // The write fails if the command has ended without reading, and the command's output then says why.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes()).await;
        Self::end_of(child, String::new()).await
    }

    async fn end_of(child: Child, mut text: String) -> Self {
        let output = child.wait_with_output().await.unwrap();
        text += &String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        Self { code: output.status.code().expect("no signal ends the command"), text }
    }

    /// Expects this exit code, and each of `phrases` however the lines are wrapped.
    #[track_caller]
    pub fn expect(&self, code: i32, phrases: &[&str]) -> &Self {
        let unwrapped = self.text.split_whitespace().collect::<Vec<_>>().join(" ");
        let missing: Vec<_> = phrases.iter().filter(|phrase| !unwrapped.contains(**phrase)).collect();
        assert!(
            self.code == code && missing.is_empty(),
            "exit {}, without {missing:?}:\n{}",
            self.code,
            self.text
        );
        self
    }
}

/// A command that is still running. Dropping it kills the command.
pub struct Running {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    read: String,
}

impl Running {
    /// Returns the next line of output that contains `needle`.
    pub async fn line_with(&mut self, needle: &str) -> String {
        while let Some(line) = self.lines.next_line().await.unwrap() {
            self.read += &format!("{line}\n");
            if line.contains(needle) {
                return line.trim().into();
            }
        }
        let errors = BufReader::new(self.child.stderr.take().unwrap()).lines().next_line().await.unwrap();
        panic!("the command ended without {needle:?}:\n{}{}", self.read, errors.unwrap_or_default());
    }

    pub fn is_over(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub async fn end(mut self) -> Ran {
        eventually(async || self.is_over().then_some(())).await.expect("the command ends");
        while let Some(line) = self.lines.next_line().await.unwrap() {
            self.read += &format!("{line}\n");
        }
        Ran::end_of(self.child, self.read).await
    }
}

/// What `muster doctor --json` reported.
pub struct Checks(Vec<Value>);

impl Checks {
    /// Expects a check of this name and outcome, with each of `phrases` in its detail or its fix. A check
    /// that could not be made has the outcome `unchecked`.
    #[track_caller]
    pub fn expect(&self, name: &str, outcome: &str, phrases: &[&str]) -> &Self {
        let says = |check: &Value| {
            let text = format!(
                "{} {}",
                check["detail"].as_str().unwrap(),
                check["fix"].as_str().unwrap_or_default()
            );
            phrases.iter().all(|phrase| text.contains(phrase))
        };
        let found =
            self.0.iter().any(|check| check["name"] == name && outcome_of(check) == outcome && says(check));
        assert!(found, "no {name} check is {outcome} with {phrases:?}: {:#}", json!(self.0));
        self
    }

    /// Returns the names of the checks with this outcome.
    pub fn with_outcome(&self, outcome: &str) -> Vec<&str> {
        self.0
            .iter()
            .filter(|check| outcome_of(check) == outcome)
            .map(|check| check["name"].as_str().unwrap())
            .collect()
    }
}

fn outcome_of(check: &Value) -> &str {
    match check["outcome"].as_str().unwrap() {
        "warn" if check["checked"] == false => "unchecked",
        outcome => outcome,
    }
}
