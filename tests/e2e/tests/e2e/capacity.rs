//! What RunTask is asked for, through the real SDK.

use muster_aws::ecs::started_by;
use muster_e2e::policy::assert_allowed;
use muster_e2e::world::{FORGE, POOL, REPO, Runners, Tally, World};
use muster_sandbox::forge::{JobState, RunSpec};
use serde_json::{Value, json};

fn providers_asked(world: &World) -> Vec<Value> {
    let calls = world.aws.calls().into_iter().filter(|call| call.access.action == "ecs:RunTask");
    let requests = calls.map(|call| serde_json::from_slice::<Value>(&call.body).unwrap());
    requests.map(|request| request["capacityProviderStrategy"][0]["capacityProvider"].clone()).collect()
}

#[tokio::test]
async fn run_task_names_the_pool_the_network_and_the_credentials_object_and_nothing_else() {
    let world = World::github().runners(Runners::Hold).start();
    world.until_job(world.push_job(), JobState::Running).await;

    let resources = &world.resources;
    let name = &world.registrations()[0];
    let credential = format!("arn:aws:s3:::{}/credentials/{FORGE}/small/{name}.env", resources.bucket);
    assert_eq!(
        world.tasks()[0].launch.request,
        json!({
            "cluster": resources.cluster,
            "taskDefinition": resources.task_definitions[POOL],
            "clientToken": name,
            "startedBy": started_by(&resources.deployment.id),
            "group": format!("muster/{FORGE}/{POOL}/{name}"),
            "capacityProviderStrategy": [{ "capacityProvider": "FARGATE", "weight": 1, "base": 0 }],
            "networkConfiguration": { "awsvpcConfiguration": {
                "subnets": resources.subnets,
                "securityGroups": resources.security_groups,
                "assignPublicIp": "ENABLED",
            } },
            "overrides": { "containerOverrides": [
                { "name": "runner", "environmentFiles": [{ "type": "s3", "value": credential }] },
            ] },
        })
    );
}

#[tokio::test]
async fn a_spot_pool_falls_back_to_on_demand_when_spot_has_no_capacity() {
    let world = World::github().pool("spot = true").start();
    world.push_job();
    assert_eq!(world.finished().await, Tally::clean(1));

    world.aws.ecs().configure(|ecs| ecs.spot_shortage = true);
    for jobs in [2, 3] {
        world.push_job();
        assert_eq!(world.finished().await, Tally::clean(jobs));
    }
    assert_eq!(providers_asked(&world), ["FARGATE_SPOT", "FARGATE_SPOT", "FARGATE", "FARGATE"]);
}

#[tokio::test]
async fn a_docker_pool_launches_on_its_capacity_provider_within_the_functions_rights() {
    let stack = "[stack]\nvpc = 'vpc-0123456789abcdef0'\nsubnets = ['subnet-0123456789abcdef0']";
    let pool = "[pools.docker]\nlabels = ['docker']\ncapacity_provider = 'ci-instances'\ndocker = true\n\
                image = 'runner-docker:1'\ncpu = 2\nmemory = '7GB'";
    let world = World::github().config(stack).config(pool).built_functions().start();
    world.push(REPO, RunSpec::matrix(1, &["docker"]));
    assert_eq!(world.finished().await, Tally::clean(1));

    let task = &world.tasks()[0];
    assert_eq!((task.capacity_provider.as_str(), task.launch.size.memory_mib), ("ci-instances", 7 * 1024));
    assert_eq!(
        task.launch.request["networkConfiguration"]["awsvpcConfiguration"]["assignPublicIp"],
        "DISABLED"
    );
    assert_eq!(task.environment["MUSTER_DOCKER"], "1");
    assert_allowed(&world.stack, &world.aws.calls());
}
