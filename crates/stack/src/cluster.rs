//! The cluster, and a task definition for each pool on ECS.

use std::collections::BTreeSet;

use muster_core::config::Config;
use serde_json::json;

use crate::cfn::{Template, arn, pool_id, reference, sub};
use crate::roles::PoolRole;
use crate::task::{self, Wiring};
use crate::{Bundle, Error};

const TASK_DEFINITION_LIMIT: usize = 64 * 1024;

pub fn add(stack: &mut Template, bundle: &Bundle) -> Result<(), Error> {
    let config = &bundle.config;
    add_cluster(stack, config);
    stack.add_log_group("RunnerLogs", "runners", config.stack.log_retention_days);
    for pool in config.pools.values().filter(|pool| !pool.is_microvm()) {
        let wiring = Wiring {
            family: sub(task::family("${AWS::StackName}", pool)),
            execution_role: arn(&PoolRole::Execution.id(pool)),
            task_role: arn("TaskRole"),
            log_group: reference("RunnerLogs"),
            region: reference("AWS::Region"),
            certificates: bundle.certificates.as_deref(),
        };
        let definition = task::definition(config, pool, &wiring);
        const ROOM_FOR_ARNS: usize = 1024;
        Error::unless_within(
            TASK_DEFINITION_LIMIT,
            definition.to_string().len() + ROOM_FOR_ARNS,
            &format!("the task definition of pool {}", pool.name),
            "move long values from `environment` to `secrets`, or shorten stack.ca_file",
        )?;
        stack.add(&pool_id(pool, "Task"), "AWS::ECS::TaskDefinition", definition);
    }
    Ok(())
}

fn add_cluster(stack: &mut Template, config: &Config) {
    // ECS refuses to attach a Managed Instances provider: that kind is created inside its cluster.
    let attachable = config.pools.values().filter(|pool| !pool.managed_instances);
    let providers: BTreeSet<_> = attachable
        .filter_map(|pool| pool.capacity_provider.as_deref())
        .chain(["FARGATE", "FARGATE_SPOT"])
        .collect();
    // The cluster has a fixed name, because the instances of a capacity provider are told which cluster to join.
    let cluster = json!({"ClusterName": reference("AWS::StackName"), "CapacityProviders": providers});
    stack.add("RunnerCluster", "AWS::ECS::Cluster", cluster)["DependsOn"] = json!(["TaskRole"]);
    stack.output("Cluster", "The runners' cluster", arn("RunnerCluster"));

    // Attaching providers needs ECS's service-linked role, which an account's first cluster creates
    // and which no template may create twice. So an empty cluster goes first, and the making of a
    // role between the two gives IAM time.
    stack.add("EmptyCluster", "AWS::ECS::Cluster", json!({}));
    stack.resources["TaskRole"]["DependsOn"] = json!(["EmptyCluster"]);
}
