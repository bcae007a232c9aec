//! The guest program by itself, on the sandbox's bucket.

use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use http::StatusCode;
use muster_e2e::guest::{GuestHost, Machine};
use muster_e2e::tools;
use muster_e2e::world::World;
use muster_sandbox::aws::microvms::{Guest, Recipe, VmHost};
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{JobId, JobState};
use serde_json::{Value, json};

/// A host that keeps the first launch for the test to carry out.
#[derive(Default)]
struct KeptLaunch(OnceLock<(Arc<Recipe>, String)>);

#[async_trait]
impl VmHost for KeptLaunch {
    async fn build(&self, _recipe: Arc<Recipe>) -> Result<(), String> {
        Ok(())
    }

    async fn run(&self, guest: Guest) -> Result<(), String> {
        self.0.get_or_init(|| (guest.recipe, guest.payload.unwrap()));
        std::future::pending().await
    }
}

/// One launch that Muster has prepared, and then takes no more part in.
struct Launch {
    world: World,
    job: JobId,
    host: Arc<GuestHost>,
    recipe: Arc<Recipe>,
    payload: String,
}

impl Launch {
    async fn new() -> Self {
        let kept = Arc::new(KeptLaunch::default());
        let world = World::github().pool("compute = 'microvm'").start();
        world.aws.microvms().set_host(kept.clone());
        world.build_images(1).await;
        let job = world.push_job();
        world.until("a VM is launched", |_| kept.0.get().is_some()).await;
        world.set_task_events(false);
        world.set_webhooks(muster_e2e::world::Webhooks::Drop);
        world.crash();
        let (recipe, payload) = kept.0.get().unwrap().clone();
        Self { world, job, host: GuestHost::new(), recipe, payload }
    }

    async fn run_as(&self, vm: &str) -> Machine {
        let machine = self.host.boot(&self.recipe, "guest").await;
        let status = machine.call("run", &json!({"microvmId": vm, "runHookPayload": self.payload})).await;
        assert_eq!(status, StatusCode::OK);
        machine
    }

    fn key(&self, prefix: &str) -> String {
        self.world.objects().into_iter().find(|key| key.starts_with(prefix)).unwrap()
    }

    fn report(&self) -> Value {
        let object = self.world.aws.s3().object(&self.world.resources.bucket, &self.key("reports/")).unwrap();
        serde_json::from_slice(&object.body).unwrap_or_default()
    }

    async fn until_report_is(&self, expected: Value) {
        self.world.until(&format!("the report is {expected}"), |_| self.report() == expected).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_vm_of_one_launch_starts_no_runner_and_powers_off_and_a_termination_reaches_the_first() {
    let launch = Launch::new().await;
    launch.host.set_job_seconds(600);
    let first = launch.run_as("first").await;
    launch.world.until_job(launch.job, JobState::Running).await;

    let second = launch.run_as("second").await;
    launch
        .world
        .until("the second gives up", |_| launch.host.log().contains("another VM has this launch"))
        .await;
    assert_eq!(second.call("terminate", &json!({})).await, StatusCode::OK);
    assert_eq!(launch.report(), json!({"vm": "first"}));
    assert_eq!(std::fs::read_to_string(launch.host.path("sysrq-trigger")).unwrap(), "o");
    assert_eq!(first.call("validate", &json!({})).await, StatusCode::CONFLICT);

    assert_eq!(first.call("terminate", &json!({})).await, StatusCode::OK);
    assert_eq!(launch.report(), json!({"vm": "first", "exit_code": 85}));
    assert!(launch.world.state_of(launch.job).conclusion().is_some());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_report_is_written_through_errors_and_lost_replies() {
    let launch = Launch::new().await;
    let faults = launch.world.aws.faults();
    let slow_down =
        || Fault::reply(StatusCode::SERVICE_UNAVAILABLE, &[], "<Error><Code>SlowDown</Code></Error>");
    faults.inject("s3:GetObject credentials/", 2, slow_down());
    faults.inject("s3:PutObject reports/", 1, Fault::LoseReply);
    faults.inject("s3:PutObject reports/", 3, slow_down());
    let _machine = launch.run_as("only").await;
    launch.until_report_is(json!({"vm": "only", "exit_code": 0})).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_vm_that_is_refused_its_credential_says_so_without_the_key() {
    let launch = Launch::new().await;
    let denied = Fault::reply(StatusCode::FORBIDDEN, &[], "<Error><Code>AccessDenied</Code></Error>");
    launch.world.aws.faults().inject("s3:GetObject credentials/", 1, denied);
    let _machine = launch.run_as("only").await;
    launch.until_report_is(json!({"exit_code": 81})).await;
    assert_eq!(launch.host.log(), "muster: could not start: S3 answered 403 AccessDenied to a GET\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_note_in_the_report_is_kept_when_the_exit_code_is_added() {
    let launch = Launch::new().await;
    launch.host.set_job_seconds(600);
    let machine = launch.run_as("only").await;
    launch.world.until_job(launch.job, JobState::Running).await;
    let noted = json!({"vm": "only", "stopped": "retired"}).to_string();
    launch
        .world
        .aws
        .s3()
        .put(&launch.world.resources.bucket, &launch.key("reports/"), noted, Duration::ZERO)
        .unwrap();
    machine.call("terminate", &json!({})).await;
    assert_eq!(launch.report(), json!({"vm": "only", "stopped": "retired", "exit_code": 85}));
    assert!(!launch.host.path("sysrq-trigger").exists());
}

#[test]
fn requests_are_signed_as_botocore_signs_them() {
    const URL: &str = "https://bucket.s3.eu-west-1.amazonaws.com/reports/github/my_pool/muster-1~0a";
    const BODY: &str = r#"{"vm":"é"}"#;
    let script = r#"
        const [module, url, body] = process.argv.slice(1);
        const request = { method: "PUT", url: new URL(url), headers: { "if-match": '"tag"' }, body };
        const keys = { AccessKeyId: "key", SecretAccessKey: "secret", Token: "token" };
        const time = new Date("2027-01-02T03:04:05.678Z");
        import(module).then(({ sign }) => console.log(sign(request, keys, "eu-west-1", time).authorization));"#;
    let module = tools::root().join("infra/runner/guest/s3.mjs");
    let ours = Command::new(tools::path("node"))
        .args(["-e", script])
        .arg(module)
        .args([URL, BODY])
        .output()
        .unwrap();
    let theirs = super::python("sign.py", &[URL, BODY], &Value::Null);
    assert_eq!(String::from_utf8(ours.stdout), String::from_utf8(theirs.stdout));
}
