//! The faults in a runner's life whose handling depends on ECS's exact replies, tested through the real SDK.

use std::sync::Arc;
use std::time::Duration;

use muster::{config_file, embedded};
use muster_aws::{Ecs, Resources};
use muster_core::model::repo::Scope;
use muster_core::model::runner::{Progress, Purpose, Runner, RunnerNames};
use muster_e2e::world::{FORGE, LABEL, POOL, REPO, Runners, Tally, World};
use muster_engine::Deployment;
use muster_engine::ports::bucket::credential_key;
use muster_engine::ports::compute::{Compute, Launch};
use muster_sandbox::aws::ecs::{Status, faults};
use muster_sandbox::forge::{JobState, Kind, RunSpec};
use serde_json::json;

#[tokio::test]
async fn a_disguised_throttle_is_retried_and_only_a_wrong_subnet_is_a_config_error() {
    let world = World::github().config("[pools.other]\nlabels = ['other']").start();
    let causes = || Vec::from_iter(world.logged("launch failed").iter().map(|line| line["cause"].clone()));
    world.aws.faults().inject("ecs:RunTask", 11, faults::disguised_throttle());
    world.push_job();
    assert_eq!(world.finished().await, Tally::clean(1));
    assert_eq!((world.calls_of("ecs:RunTask"), causes()), (12, vec![json!("Throttled")]));

    let mut subnets = Vec::new();
    world.aws.ecs().configure(|ecs| subnets = std::mem::take(&mut ecs.subnets));
    world.push(REPO, RunSpec::matrix(1, &["other"]));
    world.until("the launch has failed twice", |_| causes().len() > 2).await;
    let status = world.embedded().operate(json!({ "command": "status" })).await;
    let status = json!(status).to_string();
    assert!(
        status.contains("launches in pool other: AWS refused") && status.contains(&subnets[0]),
        "{status}"
    );
    assert_eq!(causes()[1..3], ["Config"; 2]);

    world.aws.ecs().configure(|ecs| ecs.subnets = subnets);
    assert_eq!(world.finished().await, Tally::clean(2));
}

#[tokio::test]
async fn a_task_that_stops_for_lack_of_addresses_is_relaunched_though_its_event_is_lost() {
    for kind in [Kind::GitHub, Kind::Gitea] {
        let world = World::on(kind).pool("max_runners = 1").start();
        world.set_task_events(false);
        world.aws.ecs().fail_boots(1, "Unexpected EC2 error: InsufficientFreeAddressesInSubnet");
        world.push_matrix(1);
        world
            .until("it stops", |world| world.tasks().iter().any(|task| task.status == Status::Stopped))
            .await;
        world.settled().await;
        world.set_task_events(true);
        world.scan().await;

        assert_eq!(world.finished().await, Tally { tasks: 2, ..Tally::clean(1) });
        assert_eq!(world.logged("task stopped")[0]["cause"], "NoCapacity");
    }
}

#[tokio::test]
async fn our_orphans_are_removed_and_another_stacks_are_not() {
    let world = World::github().pool("boot_timeout = '4s'").runners(Runners::Hold).start();
    let job = world.push_job();
    world.until_job(job, JobState::Running).await;

    world.aws.ecs().configure(|ecs| ecs.boot_time = Duration::from_secs(3600));
    let ours = leave_an_orphan(&world, &world.resources.deployment.id).await;
    let theirs = leave_an_orphan(&world, "another stack").await;
    let credential = credential_key(FORGE, POOL, &ours);
    world.aws.s3().put(&world.resources.bucket, &credential, "stale", Duration::ZERO).unwrap();
    world.keep_scanning(Duration::from_millis(300));

    world
        .until("ours are gone", |world| {
            !world.registrations().contains(&ours) && world.tally().credentials == 0
        })
        .await;
    let task = |name: &str| world.tasks().into_iter().find(|task| task.launch.group.ends_with(name)).unwrap();
    assert_eq!(task(&ours).stop_task_reasons, ["Muster: the task did not start in time"]);
    assert!(task(&theirs).stop_cause.is_none() && world.registrations().contains(&theirs));
    assert_eq!(world.state_of(job), JobState::Running);
}

/// Creates a task of `deployment` and its registration, but no record of them. Returns the runner's name.
async fn leave_an_orphan(world: &World, deployment: &str) -> String {
    let config = Arc::new(config_file::read(&world.config_path()).unwrap());
    let now = jiff::Timestamp::now().into();
    let name = RunnerNames::new(deployment, FORGE).name(900, now);
    let pool = &config.pools[POOL];
    let runner = Runner {
        name: name.clone(),
        serial: 900,
        pool: POOL.into(),
        scope: Scope::Instance,
        repo_id: None,
        labels: Vec::new(),
        size: pool.size,
        spot: false,
        image: None,
        purpose: Purpose::Warm,
        limits: pool.limits,
        reserved_at: now,
        skipped_seconds: 0,
        progress: Progress::default().into(),
    };
    let resources =
        Resources { deployment: Deployment::new(deployment, "muster"), ..world.resources.clone() };
    let launch = Ecs::new(&embedded::sdk(&world.aws), config, resources).run(FORGE, &runner).await;
    assert!(matches!(launch, Launch::Started(_)), "{launch:?}");
    world.forge.with(|forge, _| forge.add_runner(REPO, &name, &[LABEL]));
    name
}
