//! `sam deploy` on ministack, an emulator that shares nothing with the sandbox, and launches there.

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use muster_e2e::stack::with_layer_at;
use muster_e2e::tools;
use muster_e2e::world::{FORGE, LABEL, REPO, binaries, eventually, token_secrets};
use muster_engine::ports::secrets::Secrets;
use muster_sandbox::aws::lambda::{self, Encoding, Function, Gateway};
use muster_sandbox::forge::{Forge, ForgeServer, RunSpec};
use muster_stack::Bundle;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

struct Ministack {
    url: String,
    http: reqwest::Client,
    _process: Child,
}

impl Ministack {
    async fn start(scratch: &Path) -> Self {
        // ministack applies the SAM transform with AWS's own library, which is installed with the SAM CLI.
        let script = "import sysconfig; print(sysconfig.get_path('purelib'), end='')";
        let libraries = succeed(Command::new(tools::path("python")).args(["-c", script])).await;
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
        let process = Command::new(tools::path("ministack"))
            .env_clear()
            .envs([("BIND_HOST", "127.0.0.1"), ("GATEWAY_PORT", &port), ("PYTHONPATH", &libraries)])
            .envs([("SFTP_ENABLED", "0"), ("IOT_MTLS_ENABLED", "0"), ("AWS_EC2_METADATA_DISABLED", "true")])
            // ministack finds no Docker daemon here, so its tasks are only records and nothing is pulled.
            .env("DOCKER_HOST", format!("unix://{}/no-docker", scratch.display()))
            .env("TMPDIR", scratch)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let url = format!("http://127.0.0.1:{port}");
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let healthy = async || http.get(format!("{url}/_ministack/health")).send().await.ok();
        eventually(healthy).await.expect("ministack starts");
        Self { url, http, _process: process }
    }

    fn credentials(&self) -> BTreeMap<String, String> {
        let variables = [
            ("AWS_ENDPOINT_URL", self.url.as_str()),
            ("AWS_REGION", "us-east-1"),
            ("AWS_DEFAULT_REGION", "us-east-1"),
            ("AWS_ACCESS_KEY_ID", "test"),
            ("AWS_SECRET_ACCESS_KEY", "test"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("SAM_CLI_TELEMETRY", "0"),
        ];
        variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
    }

    async fn get(&self, path: &str) -> String {
        let reply = self.http.get(format!("{}/{path}", self.url)).send().await.unwrap();
        reply.error_for_status().unwrap().text().await.unwrap()
    }

    async fn call(&self, target: &str, input: Value) -> Value {
        let request = self.http.post(&self.url).header("x-amz-target", target).json(&input);
        request.send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
    }

    async fn ecs(&self, operation: &str, input: Value) -> Value {
        self.call(&format!("AmazonEC2ContainerServiceV20141113.{operation}"), input).await
    }

    /// Returns the variables of the deployed function whose name contains `logical_id`.
    async fn environment(&self, logical_id: &str) -> BTreeMap<String, String> {
        let listed: Value = serde_json::from_str(&self.get("2015-03-31/functions").await).unwrap();
        let named = |function: &&Value| function["FunctionName"].as_str().unwrap().contains(logical_id);
        let function = listed["Functions"].as_array().unwrap().iter().find(named).expect("it was deployed");
        serde_json::from_value(function["Environment"]["Variables"].clone()).unwrap()
    }

    /// Returns the first MicroVM, if it is in this state.
    async fn microvm(&self, state: &str) -> Option<Value> {
        let listed: Value = serde_json::from_str(&self.get("2025-09-09/microvms").await).unwrap();
        Some(listed["items"][0].clone()).filter(|vm| vm["state"] == state)
    }

    /// Waits until the cluster has `count` tasks, and describes them.
    async fn tasks(&self, cluster: &str, count: usize) -> Option<Vec<Value>> {
        let listed = eventually(async || {
            let arns = self.ecs("ListTasks", json!({"cluster": cluster})).await["taskArns"].take();
            (arns.as_array().unwrap().len() == count).then_some(arns)
        });
        let described = self.ecs("DescribeTasks", json!({"cluster": cluster, "tasks": listed.await?})).await;
        described["tasks"].as_array().cloned()
    }
}

async fn succeed(command: &mut Command) -> String {
    let output = command.kill_on_drop(true).output().await.unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{:?} failed:\n{stdout}{stderr}", command.as_std().get_program());
    stdout
}

/// The project has no built functions, so nothing on ministack could answer CloudFormation's request.
fn remove_custom_resource(path: &Path) {
    let mut template: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    template["Resources"].as_object_mut().unwrap().remove("MicrovmImages").unwrap();
    template["Resources"]["Schedule"].as_object_mut().unwrap().remove("DependsOn");
    fs::write(path, template.to_string()).unwrap();
}

/// Invokes the function again and again, until `look` finds something.
async fn invoke_until<T>(function: &Function, event: &Value, look: impl AsyncFnMut() -> Option<T>) -> T {
    let invoking = async {
        loop {
            // An invocation may sleep until its next plan is due, and the schedule would not wait for that.
            tokio::join!(
                timeout(Duration::from_secs(5), function.invoke(event)),
                sleep(Duration::from_millis(200))
            )
            .0
            .ok();
        }
    };
    let found = tokio::select! { () = invoking => None, found = eventually(look) => found };
    found.unwrap_or_else(|| panic!("{}", function.output()))
}

#[tokio::test]
async fn the_template_deploys_and_the_built_functions_launch_tasks_and_a_microvm_there() {
    let scratch = TempDir::new().unwrap();
    let project = TempDir::new().unwrap();
    let forge = ForgeServer::start(Forge::github());
    forge.with(|forge, _| forge.add_repo(REPO));
    let config = format!(
        "[forges.{FORGE}]\nkind = 'github'\nurl = '{}'\nrepos = ['{REPO}']\n[pools.linux]\nlabels = \
         ['{LABEL}']\n[pools.docker]\nlabels = ['docker']\ndocker = true\n",
        forge.url()
    );
    let bundle = Bundle::new(Path::new("muster.toml"), config).unwrap();
    muster_stack::write_sam_project(&bundle, tools::root(), project.path()).unwrap();
    remove_custom_resource(&project.path().join("template.json"));
    fs::create_dir(scratch.path().join("home")).unwrap();

    let aws = Ministack::start(scratch.path()).await;
    let mut sam = Command::new(tools::path("sam"));
    sam.env_clear().envs(aws.credentials()).env("HOME", scratch.path().join("home"));
    succeed(sam.env("SAM_CLI_POLL_DELAY", "0.2").arg("deploy").current_dir(project.path())).await;

    let stack = aws.environment("WebhookFunction").await;
    let secrets = json!(Secrets::new([(FORGE.into(), token_secrets())])).to_string();
    aws.call(
        "secretsmanager.PutSecretValue",
        json!({"SecretId": stack["MUSTER_SECRET"], "SecretString": secrets}),
    )
    .await;
    let start = async |logical_id, program| {
        let mut config = lambda::Config::new(logical_id, binaries::function(program));
        config.environment = with_layer_at(&project.path().join("bundle"), aws.environment(logical_id).await);
        config.environment.extend(aws.credentials());
        config.timeout *= 4;
        Function::new(config).unwrap()
    };
    let push = || {
        forge.with(|forge, now| {
            forge.push(REPO, RunSpec::matrix(1, &[LABEL]), now);
            forge.take_deliveries().remove(0)
        })
    };
    let cluster = &stack["MUSTER_CLUSTER"];

    let webhook = start("WebhookFunction", "muster-webhook").await;
    let delivery = push();
    let headers: Vec<_> =
        delivery.headers.iter().map(|(name, value)| (name, value.to_str().unwrap())).collect();
    let event =
        Gateway::HttpApi.post(&format!("/webhook/{FORGE}"), &headers, &delivery.body, Encoding::Plain);
    assert_eq!(webhook.invoke(&event).await.result.unwrap()["statusCode"], 202);
    let task = aws.tasks(cluster, 1).await.unwrap_or_else(|| panic!("{}", webhook.output())).remove(0);
    assert_eq!(
        format!("linux={}", task["taskDefinitionArn"].as_str().unwrap()),
        stack["MUSTER_TASK_DEFINITIONS"]
    );
    let file = task["overrides"]["containerOverrides"][0]["environmentFiles"][0]["value"].as_str().unwrap();
    assert!(aws.get(file.strip_prefix("arn:aws:s3:::").unwrap()).await.starts_with("MUSTER_CREDENTIAL="));

    let reconciler = start("ReconcilerFunction", "muster-reconciler").await;
    let _lost = push();
    let schedule = json!({"detail-type": "Scheduled Event"});
    let scan = async { (reconciler.invoke(&schedule).await, std::future::pending::<()>().await) };
    let tasks = tokio::select! { _ = scan => None, tasks = aws.tasks(cluster, 2) => tasks };
    assert!(tasks.is_some(), "{}", reconciler.output());
    assert_eq!(forge.with(|forge, _| forge.runners().count()), 2);

    // Without Docker, ministack builds and runs nothing, so the test writes the guest's report.
    forge.with(|forge, now| forge.push(REPO, RunSpec::matrix(1, &["docker"]), now));
    let vm = invoke_until(&reconciler, &schedule, async || aws.microvm("RUNNING").await).await;
    let bucket = &stack["MUSTER_BUCKET"];
    let listing = aws.get(&format!("{bucket}?list-type=2&prefix=reports/")).await;
    let key =
        listing.split(['<', '>']).find(|text| text.starts_with("reports/") && text.contains('~')).unwrap();
    let report = json!({"vm": vm["microvmId"], "exit_code": 0}).to_string();
    aws.http
        .put(format!("{}/{bucket}/{key}", aws.url))
        .body(report)
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap();
    let written = json!({"detail-type": "Object Created", "detail": {"object": {"key": key}}});
    invoke_until(&reconciler, &written, async || aws.microvm("TERMINATED").await).await;
}
