use std::time::Duration;

use aws_sdk_ecs::Client;
use aws_sdk_ecs::operation::run_task::RunTaskError;
use aws_sdk_ecs::operation::run_task::builders::RunTaskFluentBuilder;
use aws_sdk_ecs::types::builders::{ContainerOverrideBuilder, TaskOverrideBuilder};
use aws_sdk_ecs::types::{
    AwsVpcConfiguration, CapacityProviderStrategyItem, ContainerOverride, DesiredStatus, EphemeralStorage,
    LaunchType, NetworkConfiguration, Tag, TaskOverride,
};
use muster_e2e::world::eventually;
use muster_sandbox::aws::Aws;
use muster_sandbox::aws::ecs::{CLUSTER, SUBNETS, Status, Task, faults};
use muster_sandbox::aws::host::{self, TaskHost};
use muster_sandbox::faults::Fault;
use serde_json::json;

use super::{assert_refused, sdk};

pub struct Cluster {
    pub aws: Aws,
    pub client: Client,
}

impl Cluster {
    pub fn new(host: impl TaskHost) -> Self {
        let aws = Aws::start(host);
        let definition = json!({
            "family": "runner", "cpu": "1024", "memory": "2048", "networkMode": "awsvpc",
            "requiresCompatibilities": ["FARGATE"],
            "executionRoleArn": "arn:aws:iam::123456789012:role/execution",
            "containerDefinitions": [
                { "name": "init", "image": "init", "essential": false },
                {
                    "name": "runner", "image": "runner", "entryPoint": ["bash", "-c"], "stopTimeout": 2,
                    "environment": [{ "name": "FROM", "value": "definition" }],
                },
            ],
        });
        aws.ecs().register_task_definition(&definition).unwrap();
        Self { client: Client::new(&sdk(&aws)), aws }
    }

    pub fn run(&self) -> RunTaskFluentBuilder {
        let run = self.client.run_task().cluster(CLUSTER).task_definition("runner");
        run.launch_type(LaunchType::Fargate).network_configuration(network(SUBNETS[0]))
    }

    pub fn run_on(&self, provider: &str, weight: i32) -> RunTaskFluentBuilder {
        let item = CapacityProviderStrategyItem::builder().capacity_provider(provider).weight(weight);
        self.run().set_launch_type(None).capacity_provider_strategy(item.build().unwrap())
    }

    pub fn run_with(&self, container: ContainerOverrideBuilder) -> RunTaskFluentBuilder {
        self.run().overrides(TaskOverride::builder().container_overrides(container.build()).build())
    }

    pub async fn stop(&self, arn: &str) {
        self.client.stop_task().cluster(CLUSTER).task(arn).reason("done").send().await.unwrap();
    }

    pub async fn until(&self, arn: &str, status: Status) -> Task {
        let look =
            async || self.aws.ecs().tasks().into_iter().find(|task| task.arn == arn && task.status == status);
        eventually(look).await.unwrap_or_else(|| panic!("the task was never {status:?}"))
    }
}

pub fn runner() -> ContainerOverrideBuilder {
    ContainerOverride::builder().name("runner")
}

pub async fn start(run: RunTaskFluentBuilder) -> String {
    run.send().await.unwrap().tasks()[0].task_arn().unwrap().to_owned()
}

async fn failure(run: RunTaskFluentBuilder) -> String {
    let reply = run.send().await.unwrap();
    assert!(reply.tasks().is_empty());
    reply.failures()[0].reason().unwrap().to_owned()
}

fn network(subnet: &str) -> NetworkConfiguration {
    let vpc = AwsVpcConfiguration::builder().subnets(subnet).build().unwrap();
    NetworkConfiguration::builder().awsvpc_configuration(vpc).build()
}

fn tag(value: &str) -> Tag {
    Tag::builder().key("job").value(value).build()
}

#[tokio::test]
async fn run_task_refuses_what_ecs_refuses() {
    let ecs = Cluster::new(host::idle());
    let sized = |task: TaskOverrideBuilder| ecs.run().overrides(task.build());
    let task = TaskOverride::builder;
    for (run, expected) in [
        (ecs.run().cluster("other"), "ClusterNotFoundException"),
        (ecs.run().task_definition("runner:2"), "TaskDefinition not found"),
        (sized(task().cpu("4096")), "No Fargate configuration"),
        (sized(task().memory("2500")), "No Fargate configuration"),
        (sized(task().ephemeral_storage(EphemeralStorage::builder().size_in_gib(20).build())), "between 21"),
        (ecs.run_with(runner().command("x".repeat(8150))), "8192"),
        (ecs.run_with(runner().name("other")), "not a container"),
        (ecs.run().started_by("muster:prod"), "startedBy"),
        (ecs.run().group("service:runner"), "namespace for group"),
        (ecs.run().client_token("x".repeat(65)), "clientToken"),
        (ecs.run().tags(tag("build (1, 2)")), "invalid characters"),
        (ecs.run_on("FARGATE_SPOT", 1).launch_type(LaunchType::Fargate), "both"),
        (ecs.run_on("FARGATE_SPOT", 0), "weight"),
        (ecs.run_on("other", 1), "not associated"),
        (ecs.run().network_configuration(network("subnet-1")), "InvalidSubnetID.NotFound"),
        (ecs.run().set_network_configuration(None), "Network Configuration"),
    ] {
        assert_refused(run.send().await, expected);
    }
    assert!(ecs.aws.ecs().tasks().is_empty());
    start(sized(task().cpu("4 vCPU").memory("8GB"))).await;
}

#[tokio::test]
async fn a_client_token_starts_one_task_even_if_it_cannot_be_seen_yet() {
    let ecs = Cluster::new(host::idle());
    ecs.aws.ecs().configure(|settings| settings.visibility_delay = Duration::from_secs(3600));
    ecs.aws.faults().inject("ecs:RunTask", 1, Fault::LoseReply);
    let run = ecs.run().client_token("a");

    assert_refused(run.clone().send().await, "no reply");
    let arn = start(run.clone()).await;
    let described = ecs.client.describe_tasks().cluster(CLUSTER).tasks(&arn).send().await.unwrap();
    assert_eq!(described.failures()[0].reason(), Some("MISSING"));
    match run.group("changed").send().await.unwrap_err().into_service_error() {
        RunTaskError::ConflictException(conflict) => assert_eq!(conflict.resource_ids(), [arn]),
        other => panic!("{other:?}"),
    }
    assert_eq!(ecs.aws.ecs().tasks().len(), 1);
}

#[tokio::test]
async fn a_client_token_replays_its_failure_after_the_shortage_has_passed() {
    let ecs = Cluster::new(host::idle());
    let spot = |token| ecs.run_on("FARGATE_SPOT", 1).client_token(token);
    ecs.aws.ecs().configure(|settings| settings.spot_shortage = true);
    assert!(failure(spot("a")).await.starts_with("Capacity is unavailable"));
    start(ecs.run()).await;

    ecs.aws.ecs().configure(|settings| settings.spot_shortage = false);
    assert!(failure(spot("a")).await.starts_with("Capacity is unavailable"));
    start(spot("b")).await;
}

#[tokio::test]
async fn the_vcpu_quota_holds_until_a_task_stops() {
    let ecs = Cluster::new(host::idle());
    ecs.aws.ecs().configure(|settings| settings.vcpu_quota = Some(1));
    let first = start(ecs.run()).await;
    assert!(failure(ecs.run()).await.contains("limit on the number of vCPUs"));
    ecs.aws.ecs().configure(|settings| settings.quota_is_exception = true);
    assert_refused(ecs.run().send().await, "limit on the number of vCPUs");

    ecs.stop(&first).await;
    ecs.until(&first, Status::Stopped).await;
    start(ecs.run()).await;
    assert_eq!(ecs.aws.ecs().peak_tasks(), 1);
    assert_eq!(ecs.aws.ecs().stop_task_calls(), [(first, "done".to_owned())]);
}

#[tokio::test]
async fn the_sdk_understands_the_rate_limit_and_each_ready_made_fault() {
    let ecs = Cluster::new(host::idle());
    ecs.aws.ecs().configure(|settings| (settings.run_task_burst, settings.run_task_per_second) = (1, 0));
    start(ecs.run()).await;
    assert_refused(ecs.run().send().await, "ThrottlingException");

    for (fault, expected) in [
        (faults::throttle(), "ThrottlingException"),
        (faults::disguised_throttle(), "RequestLimitExceeded"),
        (faults::server_error(), "ServerException"),
        (faults::quota_exception(), "vCPUs"),
    ] {
        ecs.aws.faults().inject("ecs:RunTask", 1, fault);
        assert_refused(ecs.run().send().await, expected);
    }
    for (fault, expected) in [(faults::capacity_failure(), "Capacity"), (faults::quota_failure(), "vCPUs")] {
        ecs.aws.faults().inject("ecs:RunTask", 1, fault);
        assert!(failure(ecs.run()).await.contains(expected));
    }
}

#[tokio::test]
async fn tasks_are_listed_and_described_a_hundred_at_a_time() {
    let ecs = Cluster::new(host::idle());
    for _ in 0..11 {
        start(ecs.run().started_by("ours").count(10)).await;
    }
    start(ecs.run().started_by("theirs")).await;
    let list = ecs.client.list_tasks().cluster(CLUSTER).started_by("ours");

    let pages = list.clone().into_paginator().send().try_collect().await.unwrap();
    assert_eq!(pages.iter().map(|page| page.task_arns().len()).collect::<Vec<_>>(), [100, 10]);
    assert_refused(list.desired_status(DesiredStatus::Stopped).send().await, "only filter");
    let describe = ecs.client.describe_tasks().cluster(CLUSTER).set_tasks(pages[0].task_arns.clone());
    assert_eq!(describe.clone().send().await.unwrap().tasks().len(), 100);
    assert_refused(describe.tasks(&pages[1].task_arns()[0]).send().await, "longer than 100");
}

#[tokio::test]
async fn the_call_log_says_what_a_policy_must_allow() {
    let ecs = Cluster::new(host::idle());
    ecs.aws.record_calls();
    start(ecs.run().tags(tag("marker"))).await;

    let [call] = &ecs.aws.calls()[..] else { panic!("expected one call") };
    let accesses: Vec<_> =
        call.accesses().map(|access| format!("{} {}", access.action, access.resource)).collect();
    let expected = [
        "ecs:RunTask arn:aws:ecs:us-east-1:123456789012:task-definition/runner:1",
        "iam:PassRole arn:aws:iam::123456789012:role/execution",
        "ecs:TagResource arn:aws:ecs:us-east-1:123456789012:task/muster/*",
    ];
    assert_eq!(accesses, expected);
    assert_eq!(call.access.conditions["ecs:cluster"], ecs.aws.ecs().cluster_arn());
    assert_eq!(call.caller, "embedded");
    assert!(String::from_utf8_lossy(&call.body).contains("marker"));
}
