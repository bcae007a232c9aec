//! Pools of MicroVMs, from the build of an image to a job on the real guest program, and the stack's deletion.

mod guest;

use std::fs;
use std::io::Write;
use std::process::{Command, Output, Stdio};
use std::sync::Arc;

use async_trait::async_trait;
use axum::Router;
use muster_e2e::guest::GuestHost;
use muster_e2e::policy::{accesses, assert_allowed};
use muster_e2e::real_runner::Proxy;
use muster_e2e::tools;
use muster_e2e::world::{Builder, LABEL, REPO, Tally, World};
use muster_sandbox::aws::microvms::{Guest, Recipe, VmHost, VmState, capacity_failure};
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{JobSpec, RunSpec};
use muster_sandbox::serve::Server;
use serde_json::{Value, json};

/// A host on which only the images of 2 GB fail to build, and whose VMs never start a runner.
pub struct FailsSmallImages;

#[async_trait]
impl VmHost for FailsSmallImages {
    async fn build(&self, recipe: Arc<Recipe>) -> Result<(), String> {
        if recipe.memory_mib == 2048 { Err("apt-get found no such package".into()) } else { Ok(()) }
    }

    async fn run(&self, guest: Guest) -> Result<(), String> {
        guest.termination.received().await;
        Ok(())
    }
}

/// A pool whose image [`FailsSmallImages`] does not build.
pub const BROKEN_POOL: &str = "[pools.broken]\nlabels = 'broken'\ncompute = 'microvm'\ncpu = 1";

async fn with_image(builder: Builder, host: &Arc<GuestHost>) -> World {
    let world = builder.start();
    world.aws.microvms().set_host(host.clone());
    world.build_images(1).await;
    assert_eq!(world.logged("an image's build failed"), [Value::Null; 0]);
    world
}

/// Runs a script of this directory with the botocore that ministack brings, which has the service's model.
fn python(script: &str, arguments: &[&str], input: &Value) -> Output {
    let mut child = Command::new(tools::root().join(".tools/ministack/bin/python"))
        .arg(tools::root().join("tests/e2e/tests/e2e/microvms").join(script))
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.to_string().as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output
}

/// Returns how the exchanges break botocore's model, and the names of their operations.
fn check_against_model(exchanges: &Value) -> [String; 2] {
    let output = python("check_model.py", &[], exchanges);
    [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn one_line_of_config_runs_a_job_on_githubs_real_runner_and_leaves_only_the_image() {
    let proxy = Proxy::start();
    let out = tempfile::tempdir().unwrap();
    let host = GuestHost::with_real_runner(proxy.environment());
    let pool = format!(
        "docker = true\nenvironment = {{ OUT = '{}', TEXT = \"it's $A\\nb\" }}",
        out.path().display()
    );
    let world = with_image(World::github().pool(&pool).built_functions(), &host).await;
    assert!(host.log().contains("muster: the image passed its check"));
    assert!(host.fake_calls().contains("docker run --rm --network muster-check"));

    let step = "docker info && printf %s \"$TEXT\" >$OUT/text && env >$OUT/environment && \
        grep -lsF FAKE_CALLS=$FAKE_CALLS /proc/[0-9]*/environ | sed s/environ/comm/ | xargs grep -hs . >$OUT/processes || true";
    world.push(REPO, RunSpec::new([JobSpec::new("build", &[LABEL]).steps(&[step])]));
    assert_eq!(world.finished().await, Tally::clean(1));
    assert_eq!(fs::read_to_string(out.path().join("text")).unwrap(), "it's $A\nb");
    let processes = fs::read_to_string(out.path().join("processes")).unwrap();
    assert!(
        processes.contains("muster-hooks")
            && processes.contains("muster-task")
            && !processes.contains("node"),
        "{processes}"
    );
    assert_eq!(host.log().matches("muster: ran a job").count(), 1);
    assert_eq!(world.logged("task stopped")[0]["cause"], "RanJob");
    assert!(world.objects().iter().all(|key| key.starts_with("cache/")), "{:?}", world.objects());
    assert_eq!(proxy.refused(), [""; 0]);

    let launch = world.aws.microvms().vms().remove(0).launch;
    assert!(launch.ingress_network_connectors[0].ends_with(":NO_INGRESS"));
    let payload: Value = serde_json::from_str(&launch.run_hook_payload.unwrap()).unwrap();
    let (_, secret) = payload["report"].as_str().unwrap().split_once('~').unwrap();
    let environment = fs::read_to_string(out.path().join("environment")).unwrap();
    for text in [world.log(), host.log(), json!(world.items()).to_string(), environment] {
        assert!(secret.len() == 32 && !text.contains(secret));
    }

    let calls = world.aws.calls();
    assert_allowed(&world.stack, &calls);
    let by_guest = accesses("muster-PoolSmallMicrovmRole", &calls);
    assert!(by_guest.len() >= 3);
    assert!(by_guest.iter().all(|access| world.stack.bucket_allows("PoolSmallMicrovmRole", access)));
    assert_eq!(check_against_model(&json!(world.aws.microvms().exchanges()))[0], "");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_docker_pool_on_gitea_copies_its_files_into_a_job_image_once_at_the_build() {
    let host = GuestHost::new();
    let world = with_image(World::gitea().pool("docker = true\nenvironment.COLOUR = 'blue'"), &host).await;
    world.push_matrix(2);
    assert_eq!(world.finished().await, Tally::clean(2));

    let calls = host.fake_calls();
    assert_eq!(calls.matches("docker import - muster/root").count(), 1);
    assert_eq!(calls.matches("dockerd --dns 127.0.0.53 --pidfile").count(), 3, "the check and two jobs");
    assert_eq!(calls.matches("--env COLOUR ").count(), 2);
    assert!(calls.contains("mount -t cgroup2") && !calls.contains("--env MUSTER_"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_image_that_cannot_start_a_container_fails_its_build() {
    let host = GuestHost::new();
    host.break_docker();
    let world = World::github().pool("docker = true").start();
    world.aws.microvms().set_host(host.clone());
    world.push_job();
    world.build_images(1).await;

    assert!(world.logged("an image's build failed")[0]["error"].as_str().unwrap().contains("validate"));
    assert!(host.log().ends_with("muster: the image failed its check\n"));
    assert_eq!(world.tally().tasks, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_in_a_vpc_gets_one_vm_for_each_job_through_throttling_shortages_and_lost_replies() {
    let host = GuestHost::new();
    let vpc =
        "[stack]\nvpc = 'vpc-0123456789abcdef0'\nsubnets = 'subnet-0123456789abcdef0'\npublic_ip = false";
    let world = with_image(World::github().pool("compute = 'microvm'").config(vpc), &host).await;
    world.aws.microvms().configure(|microvms| microvms.launches_per_second = 1);
    world.aws.faults().inject("lambda:RunMicrovm", 1, Fault::LoseReply);
    world.aws.faults().inject("lambda:RunMicrovm", 1, capacity_failure());
    world.push_matrix(3);

    assert_eq!(world.finished().await, Tally::clean(3));
    let exchanges = world.aws.microvms().exchanges();
    assert!(exchanges.iter().any(|exchange| exchange.error_type == Some("ThrottlingException")));
    assert_eq!(check_against_model(&json!(exchanges))[0], "");
    let connector = world.stack.value("MicrovmConnector.Arn");
    assert!(world.aws.microvms().vms().iter().all(|vm| vm.launch.egress_network_connectors == [connector]));
    assert_eq!(Vec::from_iter(host.fake_calls().lines().map(|call| &call[..9])), ["ip6tables"; 3]);
}

/// Sends the built reconciler CloudFormation's request, and returns the response that it uploads.
async fn custom_resource(world: &World, request_type: &str) -> Value {
    let (responses, mut received) = tokio::sync::mpsc::unbounded_channel();
    let server =
        Server::start(Router::new().fallback(async move |body: String| responses.send(body).unwrap()));
    let request = json!({
        "RequestType": request_type,
        "ResponseURL": format!("{}/response?signature=1", server.url()),
        "StackId": world.resources.deployment.id,
        "RequestId": "request-1",
        "LogicalResourceId": "MicrovmImages",
        "ResourceType": "Custom::MicrovmImages",
    });
    world.functions.lambdas().1.invoke(&request).await.result.unwrap();
    serde_json::from_str(&received.try_recv().unwrap()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn deleting_the_stack_waits_for_its_vms_and_leaves_no_image() {
    let world = World::github()
        .pool("docker = true\nboot_timeout = '4s'")
        .config(BROKEN_POOL)
        .built_functions()
        .start();
    let microvms = world.aws.microvms();
    microvms.set_host(Arc::new(FailsSmallImages));
    let created = custom_resource(&world, "Create").await;
    assert_eq!([&created["Status"], &created["RequestId"]], ["SUCCESS", "request-1"]);
    world.build_images(2).await;
    assert!(world.log().contains(r#""FailedImageBuilds":1"#));
    world.push_job();
    world.until("a VM runs", |_| microvms.vms().iter().any(|vm| vm.state == VmState::Running)).await;

    let refused = custom_resource(&world, "Delete").await;
    assert!(refused["Status"] == "FAILED" && refused["Reason"].as_str().unwrap().contains("muster drain"));
    world.keep_scanning(std::time::Duration::from_secs(1));
    world
        .until("the stack is drained", |world| world.tally().live_tasks == 0 && world.objects().is_empty())
        .await;
    let deleted = custom_resource(&world, "Delete").await;
    assert_eq!(
        [&deleted["Status"], &deleted["PhysicalResourceId"]],
        [&json!("SUCCESS"), &created["PhysicalResourceId"]]
    );
    world.until("no image is left", |_| microvms.images().is_empty()).await;

    assert_allowed(&world.stack, &world.aws.calls());
    let mut exchanges = json!(microvms.exchanges());
    let every_operation = "CreateMicrovmImage DeleteMicrovmImage GetMicrovm GetMicrovmImage ListMicrovmImageBuilds \
        ListMicrovmImages ListMicrovms RunMicrovm TerminateMicrovm";
    assert_eq!(check_against_model(&exchanges), ["", every_operation]);
    let create =
        exchanges.as_array_mut().unwrap().iter_mut().find(|exchange| exchange["method"] == "POST").unwrap();
    create["request"]["hooks"]["microvmHooks"]["runTimeoutInSeconds"] = 61.into();
    assert!(check_against_model(&exchanges)[0].ends_with("runTimeoutInSeconds is out of range"));
}
