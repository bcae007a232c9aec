//! The cluster, and a task definition for each pool.

use std::collections::BTreeSet;

use muster_core::config::{Config, Pool};
use serde_json::json;

use crate::cfn::{Template, arn, reference, sub};
use crate::task::{self, Wiring};
use crate::{Bundle, Error, roles};

const TASK_DEFINITION_LIMIT: usize = 64 * 1024;

/// The logical id of a pool's task definition.
pub fn task_definition_id(pool: &Pool) -> String {
    format!("Pool{}Task", pool.name[..1].to_ascii_uppercase() + &pool.name[1..].replace(['-', '_'], ""))
}

pub fn add(stack: &mut Template, bundle: &Bundle) -> Result<(), Error> {
    let config = &bundle.config;
    add_cluster(stack, config);
    stack.add_log_group("RunnerLogs", "runners", config.stack.log_retention_days);
    for pool in config.pools.values() {
        let wiring = Wiring {
            family: sub(task::family("${AWS::StackName}", pool)),
            execution_role: arn(roles::execution_role(pool)),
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
        stack.add(&task_definition_id(pool), "AWS::ECS::TaskDefinition", definition);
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
