//! The IAM roles of the two functions.
//!
//! Only a stack with a pool of MicroVMs may start a VM or a build. Every stack may end and delete its own, because
//! they can outlast the last such pool.

use std::collections::BTreeSet;

use muster_core::config::Config;
use serde_json::{Value, json};

use crate::Error;
use crate::cfn::{Template, arn, reference, sub};
use crate::iam::{add_role, allow, local_arn, trust, when, write_logs};
use crate::microvms::BUILD_ROLE;
use crate::roles::{PoolRole, microvm_roles};
use crate::storage::{BUILD_CONTEXTS, CACHE, CREDENTIALS, INDEX, REPORTS, objects};

pub fn add(stack: &mut Template, config: &Config) -> Result<(), Error> {
    add_role(stack, "WebhookRole", trust("lambda"), &of_both(config, "WebhookLogs"))?;
    let reconciler = [of_both(config, "ReconcilerLogs"), of_reconciler(config)].concat();
    add_role(stack, "ReconcilerRole", trust("lambda"), &reconciler).map(drop)
}

fn in_cluster(statement: Value) -> Value {
    when(statement, json!({"ArnEquals": {"ecs:cluster": arn("RunnerCluster")}}))
}

/// Returns a pattern for the stack's images. No stack's name holds `_`, so it matches no other stack's.
fn images() -> Value {
    local_arn("lambda", "microvm-image:${AWS::StackName}_*")
}

/// Returns the permissions that both functions need, since either may carry out any plan.
fn of_both(config: &Config, log_group: &str) -> Vec<Value> {
    let on_ecs = config.pools.values().filter(|pool| !pool.is_microvm());
    let task_roles: BTreeSet<_> = on_ecs.map(|pool| pool.task_role.as_deref()).collect();
    let task_roles = task_roles.into_iter().map(|own| own.map_or_else(|| arn("TaskRole"), Value::from));

    let mut statements = vec![
        write_logs(log_group),
        allow(&["secretsmanager:GetSecretValue"], reference("Secret")),
        allow(&["dynamodb:GetItem", "dynamodb:PutItem", "dynamodb:UpdateItem"], arn("Table")),
        allow(&["dynamodb:Query"], sub(format!("${{Table.Arn}}/index/{INDEX}"))),
        allow(&["s3:PutObject", "s3:DeleteObject"], objects(CREDENTIALS)),
        allow(&["s3:GetObject", "s3:PutObject"], objects(CACHE)),
        allow(&["s3:GetObject", "s3:PutObject", "s3:DeleteObject"], objects(REPORTS)),
        allow(&["s3:ListBucket"], arn("Bucket")),
        // Any pool and revision is allowed, because during an update the old functions run under the new policy.
        in_cluster(allow(&["ecs:RunTask"], local_arn("ecs", "task-definition/${AWS::StackName}_*"))),
        allow(&["ecs:DescribeTasks", "ecs:StopTask"], local_arn("ecs", "task/${RunnerCluster}/*")),
        when(
            allow(&["iam:PassRole"], Value::from_iter(task_roles.chain([PoolRole::Execution.all()]))),
            json!({"StringEquals": {"iam:PassedToService": "ecs-tasks.amazonaws.com"}}),
        ),
        allow(&["lambda:GetMicrovm", "lambda:TerminateMicrovm"], images()),
    ];
    if config.has_microvms() {
        statements.extend([
            allow(&["lambda:RunMicrovm"], images()),
            allow(&["iam:PassRole"], microvm_roles(config)),
            // This action takes no resource.
            allow(&["lambda:PassNetworkConnector"], "*"),
        ]);
    }
    if !config.stack.function_subnets.is_empty() {
        statements.extend(network_interfaces());
    }
    statements
}

fn of_reconciler(config: &Config) -> Vec<Value> {
    let mut statements = vec![
        in_cluster(allow(&["ecs:ListTasks"], "*")),
        allow(&["s3:DeleteObject"], json!([objects(CACHE), objects(BUILD_CONTEXTS)])),
        allow(&["lambda:ListMicrovms", "lambda:ListMicrovmImages"], "*"),
        allow(&["lambda:DeleteMicrovmImage"], images()),
    ];
    if config.has_microvms() {
        statements.extend([
            allow(&["s3:PutObject"], objects(BUILD_CONTEXTS)),
            // This action takes no resource.
            allow(&["lambda:CreateMicrovmImage"], "*"),
            allow(&["lambda:GetMicrovmImage", "lambda:ListMicrovmImageBuilds"], images()),
            allow(&["iam:PassRole"], arn(BUILD_ROLE)),
        ]);
    }
    statements
}

/// Lambda attaches a function to a VPC with the function's role. These statements allow that, and deny the same
/// actions to the function's code.
fn network_interfaces() -> [Value; 2] {
    let actions = [
        "ec2:CreateNetworkInterface",
        "ec2:DeleteNetworkInterface",
        "ec2:DescribeNetworkInterfaces",
        "ec2:DescribeSubnets",
        "ec2:AssignPrivateIpAddresses",
        "ec2:UnassignPrivateIpAddresses",
    ];
    let from_code = json!({"Null": {"lambda:SourceFunctionArn": "false"}});
    [allow(&actions, "*"), when(json!({"Effect": "Deny", "Action": actions, "Resource": "*"}), from_code)]
}
