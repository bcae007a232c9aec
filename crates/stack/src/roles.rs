//! The IAM roles of the tasks. Each pool has its own, because a privileged job can take the roles of its task.

use std::collections::BTreeSet;

use muster_core::config::{Config, Pool};
use serde_json::{Value, json};

use crate::Error;
use crate::cfn::{Template, arn, pool_id, reference, sub};
use crate::iam::{add_role, allow, local_arn, pull_from_ecr, trust, when, write_logs};
use crate::storage::{CREDENTIALS, REPORTS, matching};

/// A kind of role that the stack makes for each pool. The roles of one kind share a path, so that a policy can name
/// them all without growing with the pools.
#[derive(Clone, Copy)]
pub enum PoolRole {
    /// ECS starts the pool's tasks with it.
    Execution,
    /// The pool's MicroVMs, and so their jobs, hold it.
    Microvm,
}

impl PoolRole {
    fn name(self) -> &'static str {
        match self {
            Self::Execution => "ExecutionRole",
            Self::Microvm => "MicrovmRole",
        }
    }

    pub fn id(self, pool: &Pool) -> String {
        pool_id(pool, self.name())
    }

    /// Roles are not regional, and stacks in two Regions may have one name.
    fn path(self) -> String {
        format!("/muster/${{AWS::StackName}}/${{AWS::Region}}/{}/", self.name())
    }

    /// Returns a pattern that matches the ARN of each of the stack's roles of this kind.
    pub fn all(self) -> Value {
        sub(format!("arn:${{AWS::Partition}}:iam::${{AWS::AccountId}}:role{}*", self.path()))
    }

    fn add(self, stack: &mut Template, pool: &Pool, trust: Value, statements: &[Value]) -> Result<(), Error> {
        let role = add_role(stack, &self.id(pool), trust, statements)?;
        role["Properties"]["Path"] = sub(self.path());
        // The CDK construct finds a pool's role by this.
        role["Metadata"] = json!({self.name(): format!("pools.{}", pool.name)});
        Ok(())
    }
}

fn own_roles(config: &Config, of_microvms: bool) -> BTreeSet<&str> {
    let pools = config.pools.values().filter(|pool| pool.is_microvm() == of_microvms);
    pools.filter_map(|pool| pool.task_role.as_deref()).collect()
}

/// The ARN of every role that job code can hold in a container and in no MicroVM.
pub fn container_roles(config: &Config) -> Vec<Value> {
    let own = &own_roles(config, false) - &own_roles(config, true);
    [arn("TaskRole")].into_iter().chain(own.into_iter().map(Value::from)).collect()
}

/// The ARN, or a pattern for it, of every role that a MicroVM can hold.
pub fn microvm_roles(config: &Config) -> Vec<Value> {
    [PoolRole::Microvm.all()]
        .into_iter()
        .chain(own_roles(config, true).into_iter().map(Value::from))
        .collect()
}

pub fn add(stack: &mut Template, config: &Config) -> Result<(), Error> {
    let ecs =
        when(trust("ecs-tasks"), json!({"StringEquals": {"aws:SourceAccount": reference("AWS::AccountId")}}));
    // This role is granted nothing, so the pools on ECS can share it.
    add_role(stack, "TaskRole", ecs.clone(), &[])?;
    for pool in config.pools.values() {
        if !pool.is_microvm() {
            PoolRole::Execution.add(stack, pool, ecs.clone(), &execution(pool))?;
        } else if pool.task_role.is_none() {
            let statements = [microvm_objects(pool).as_slice(), &microvm_logs(&pool.name)].concat();
            PoolRole::Microvm.add(stack, pool, microvm_trust(), &statements)?;
        }
    }
    Ok(())
}

pub fn microvm_trust() -> Value {
    let mut statement = trust("lambda");
    statement["Action"] = json!(["sts:AssumeRole", "sts:TagSession"]);
    statement
}

/// Returns the permissions with which a guest program reads its credential and writes its report. They cover the
/// whole pool, but each key holds a secret that only its own VM is told.
pub fn microvm_objects(pool: &Pool) -> [Value; 2] {
    let Pool { forge, name, .. } = pool;
    [
        allow(&["s3:GetObject"], matching(&format!("{CREDENTIALS}{forge}/{name}/*.json"))),
        allow(&["s3:GetObject", "s3:PutObject"], matching(&format!("{REPORTS}{forge}/{name}/*"))),
    ]
}

/// Returns the permissions to write the runners' log streams under `prefix`. AWS lists the first for a MicroVM's
/// roles, though the group exists.
pub fn microvm_logs(prefix: &str) -> [Value; 2] {
    let streams = local_arn("logs", &format!("log-group:${{RunnerLogs}}:log-stream:{prefix}/*"));
    [
        allow(&["logs:CreateLogGroup"], arn("RunnerLogs")),
        allow(&["logs:CreateLogStream", "logs:PutLogEvents"], streams),
    ]
}

/// Returns the permissions that ECS needs to start one of the pool's tasks.
fn execution(pool: &Pool) -> Vec<Value> {
    let Pool { forge, name, .. } = pool;
    let secrets_in = |service| {
        let secrets = pool.secrets.values().chain(&pool.image_credentials);
        secrets.filter(move |arn| arn.split(':').nth(2) == Some(service))
    };
    let as_needed: [(&str, BTreeSet<String>); 2] = [
        (
            "secretsmanager:GetSecretValue",
            secrets_in("secretsmanager").flat_map(|arn| secret_arns(arn)).collect(),
        ),
        ("ssm:GetParameters", secrets_in("ssm").map(|arn| leading_fields(arn, 6)).collect()),
    ];
    let mut statements = vec![
        write_logs("RunnerLogs"),
        allow(&["s3:GetObject"], matching(&format!("{CREDENTIALS}{forge}/{name}/*.env"))),
        allow(&["s3:GetBucketLocation"], arn("Bucket")),
    ];
    for (action, resources) in as_needed.into_iter().filter(|(_, resources)| !resources.is_empty()) {
        statements.push(allow(&[action], Value::from_iter(resources)));
    }
    statements
        .extend(pull_from_ecr([&pool.image, &pool.runner_image].into_iter().flatten().map(String::as_str)));
    statements
}

/// Returns the first `count` fields of an ARN. ECS accepts a JSON key and a version after an ARN, and IAM does not.
fn leading_fields(arn: &str, count: usize) -> String {
    arn.split(':').take(count).collect::<Vec<_>>().join(":")
}

/// Returns a secret's ARN with and without a wildcard suffix. IAM compares the whole ARN, and people often leave out
/// its six random characters.
fn secret_arns(reference: &str) -> [String; 2] {
    let arn = leading_fields(reference, 7);
    [format!("{arn}-??????"), arn]
}
