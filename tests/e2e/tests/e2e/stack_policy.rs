//! The template's policies allow every call that the built functions make, and nothing that they do not need.

use std::time::Duration;

use muster_e2e::policy::{accesses, assert_allowed};
use muster_e2e::stack::{RECONCILER, WEBHOOK};
use muster_e2e::world::{Tally, Webhooks, World};
use muster_engine::operator::{Position, Request};
use muster_sandbox::aws::ecs::faults::capacity_failure;
use serde_json::json;

/// Returns a world in which a launch is refused and then a task never starts. The function that launches must
/// therefore also inspect, stop and clean up.
fn world_where_launches_fail(webhooks: Webhooks) -> World {
    let world =
        World::github().app().pool("boot_timeout = '4s'").webhooks(webhooks).built_functions().start();
    world.aws.ecs().configure(|ecs| ecs.boot_time = Duration::from_secs(3600));
    world.aws.faults().inject("ecs:RunTask", 1, capacity_failure());
    world.set_task_events(false);
    world
}

async fn until_a_task_is_stopped(world: &World) {
    world.until("a task that never started is stopped", |world| world.calls_of("ecs:StopTask") > 0).await;
}

fn unused(world: &World, function: &str) -> Vec<String> {
    world.stack.policy_of(function).unused(&accesses(function, &world.aws.calls()))
}

#[tokio::test]
async fn the_webhook_function_needs_every_permission_it_has_and_no_other() {
    let world = world_where_launches_fail(Webhooks::Deliver);
    // Only a delivery wakes this function once an invocation's time is up.
    let keep_pushing = async {
        loop {
            world.push_job();
            world.settled().await;
        }
    };
    tokio::select! { () = keep_pushing => {}, () = until_a_task_is_stopped(&world) => {} }

    assert_allowed(&world.stack, &world.aws.calls());
    // No call needs `s3:ListBucket`. The permission turns the 403 for a missing key into a 404.
    assert_eq!(unused(&world, WEBHOOK), [format!("s3:ListBucket on {}", world.stack.value("Bucket.Arn"))]);
}

#[tokio::test]
async fn the_reconciler_needs_every_permission_it_has_and_no_other() {
    let world = world_where_launches_fail(Webhooks::Drop);
    world.push_job();
    world.keep_scanning(Duration::from_secs(1));
    until_a_task_is_stopped(&world).await;

    let drain = json!({"operator": Request::Switch { pool: None, to: Position::Draining }});
    world.functions.lambdas().1.invoke(&drain).await.result.unwrap();
    let bucket = world.stack.value("Bucket");
    world
        .until("nothing blocks the stack's deletion", |world| {
            world.tally().live_tasks == 0 && world.aws.s3().objects(bucket).unwrap().is_empty()
        })
        .await;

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
