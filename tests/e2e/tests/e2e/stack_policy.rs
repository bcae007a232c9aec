//! The template's policies allow every call that the built functions make, and nothing that they do not need.

use std::sync::Arc;
use std::time::Duration;

use muster_e2e::policy::{accesses, assert_allowed};
use muster_e2e::stack::{RECONCILER, WEBHOOK};
use muster_e2e::world::{REPO, Tally, Webhooks, World};
use muster_engine::operator::{Position, Request};
use muster_engine::ports::bucket::Bucket;
use muster_sandbox::aws::Call;
use muster_sandbox::aws::ecs::faults::capacity_failure;
use muster_sandbox::forge::RunSpec;
use serde_json::json;

use crate::microvms::{BROKEN_POOL, FailsSmallImages};

const VM_LABEL: &str = "vm";

/// Returns a world with a pool on each back end, in which a launch is refused and then no task ever starts. The
/// function that launches must therefore also inspect, stop and clean up. A third pool's image fails to build.
async fn world_where_launches_fail(webhooks: Webhooks) -> World {
    let on_microvms =
        format!("[pools.vm]\nlabels = '{VM_LABEL}'\ndocker = true\nboot_timeout = '4s'\n{BROKEN_POOL}");
    let world = World::github().app().pool("boot_timeout = '4s'").config(&on_microvms);
    let world = world.webhooks(webhooks).built_functions().start();
    world.aws.ecs().configure(|ecs| ecs.boot_time = Duration::from_secs(3600));
    world.aws.faults().inject("ecs:RunTask", 1, capacity_failure());
    world.aws.microvms().set_host(Arc::new(FailsSmallImages));
    world.set_task_events(false);
    world.build_images(2).await;
    world
}

fn push_a_job_for_each_pool(world: &World) {
    world.push_job();
    world.push(REPO, RunSpec::matrix(1, &[VM_LABEL]));
}

async fn until_tasks_are_stopped(world: &World) {
    let is_report_deleted =
        |call: &Call| call.access.action == "s3:DeleteObject" && call.access.resource.contains("/reports/");
    let are_stopped =
        |world: &World| world.calls_of("ecs:StopTask") > 0 && world.aws.calls().iter().any(is_report_deleted);
    world.until("a task and a VM that never started are stopped", are_stopped).await;
}

fn unused(world: &World, function: &str) -> Vec<String> {
    world.stack.policy_of(function).unused(&accesses(function, &world.aws.calls()))
}

#[tokio::test]
async fn the_webhook_function_needs_every_permission_it_has_and_no_other() {
    let world = world_where_launches_fail(Webhooks::Deliver).await;
    // The reconciler has left a token in the bucket, which the webhook function must be able to write too.
    world.crash();
    let bucket = muster_aws::S3::new(&muster::embedded::sdk(&world.aws), &world.resources.bucket);
    for key in world.objects() {
        bucket.delete(&key).await.unwrap();
    }
    // Only a delivery wakes this function once an invocation's time is up.
    let keep_pushing = async {
        loop {
            push_a_job_for_each_pool(&world);
            world.settled().await;
        }
    };
    tokio::select! { () = keep_pushing => {}, () = until_tasks_are_stopped(&world) => {} }

    assert_allowed(&world.stack, &world.aws.calls());
    assert_eq!(unused(&world, WEBHOOK), [""; 0]);
}

#[tokio::test]
async fn the_reconciler_needs_every_permission_it_has_and_no_other() {
    let world = world_where_launches_fail(Webhooks::Drop).await;
    push_a_job_for_each_pool(&world);
    world.keep_scanning(Duration::from_secs(1));
    until_tasks_are_stopped(&world).await;

    let drain = json!({"operator": Request::Switch { pool: None, to: Position::Draining }});
    world.functions.lambdas().1.invoke(&drain).await.result.unwrap();
    let is_drained = |world: &World| world.tally().live_tasks == 0 && world.objects().is_empty();
    world.until("nothing blocks the stack's deletion", is_drained).await;

    assert_allowed(&world.stack, &world.aws.calls());
    assert_eq!(unused(&world, RECONCILER), [""; 0]);
}

#[tokio::test]
async fn jobs_run_on_either_forge_within_the_policies() {
    for builder in [World::github(), World::gitea()] {
        let world = builder
            .pool("spot = true\ntask_role = 'arn:aws:iam::123456789012:role/deploy'")
            .built_functions()
            .start();
        world.push_matrix(2);
        let done = |world: &World| world.tally() == Tally::clean(2);
        world.until("both jobs have run and are cleaned up", done).await;
        world.scan().await;
        assert_allowed(&world.stack, &world.aws.calls());
    }
}
