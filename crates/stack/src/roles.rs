//! The IAM roles of the functions and the tasks.

use std::collections::BTreeSet;

use muster_core::backend::Backend;
use muster_core::config::{Config, Pool};
use serde_json::{Value, json};

use crate::cfn::{Template, arn, reference, sub};
use crate::storage::{CACHE, CREDENTIALS, INDEX, objects};
use crate::{Error, task};

const INLINE_POLICY_LIMIT: usize = 10_240;

const EXECUTION_ROLE: &str = "ExecutionRole";
const INSTANCE_EXECUTION_ROLE: &str = "InstanceExecutionRole";

/// The logical id of the role with which ECS starts a pool's tasks.
///
/// A privileged job can take the credentials of every task on its instance. Pools on instances therefore have a
/// role apart, which cannot read the secrets of the pools on Fargate.
pub fn execution_role(pool: &Pool) -> &'static str {
    if pool.backend == Backend::Instances { INSTANCE_EXECUTION_ROLE } else { EXECUTION_ROLE }
}

/// The logical ids of the stack's execution roles.
pub fn execution_roles(config: &Config) -> Vec<&'static str> {
    let ids: BTreeSet<_> = config.pools.values().map(execution_role).chain([EXECUTION_ROLE]).collect();
    ids.into_iter().collect()
}

/// The ARN of every role that job code can hold.
pub fn task_roles(config: &Config) -> Vec<Value> {
    let own: BTreeSet<_> = config.pools.values().filter_map(|pool| pool.task_role.as_deref()).collect();
    [arn("TaskRole")].into_iter().chain(own.into_iter().map(Value::from)).collect()
}

pub fn add(stack: &mut Template, config: &Config) -> Result<(), Error> {
    let lambda = json!({
        "Effect": "Allow",
        "Principal": {"Service": "lambda.amazonaws.com"},
        "Action": "sts:AssumeRole",
    });
    let tasks = json!({
        "Effect": "Allow",
        "Principal": {"Service": "ecs-tasks.amazonaws.com"},
        "Action": "sts:AssumeRole",
        "Condition": {"StringEquals": {"aws:SourceAccount": reference("AWS::AccountId")}},
    });

    let mut reconciler = function(config, "ReconcilerLogs");
    reconciler
        .extend([in_cluster(allow(&["ecs:ListTasks"], "*")), allow(&["s3:DeleteObject"], objects(CACHE))]);

    // The tasks' roles are shared, so that they outlive a pool that is removed while it has tasks.
    let mut roles = vec![
        ("WebhookRole", &lambda, function(config, "WebhookLogs")),
        ("ReconcilerRole", &lambda, reconciler),
        ("TaskRole", &tasks, Vec::new()),
        // This role serves every pool, so that a task which is starting survives its pool's move to or from
        // instances.
        (EXECUTION_ROLE, &tasks, execution(&Vec::from_iter(config.pools.values()))),
    ];
    let on_instances: Vec<_> =
        config.pools.values().filter(|pool| execution_role(pool) == INSTANCE_EXECUTION_ROLE).collect();
    if !on_instances.is_empty() {
        roles.push((INSTANCE_EXECUTION_ROLE, &tasks, execution(&on_instances)));
    }
    for (id, trust, statements) in roles {
        let empty = statements.is_empty();
        let policy = json!({"Version": "2012-10-17", "Statement": statements});
        const ROOM_FOR_ARNS: usize = 1536;
        Error::unless_within(
            INLINE_POLICY_LIMIT,
            policy.to_string().len() + ROOM_FOR_ARNS,
            &format!("the policy of {id}"),
            "keep several values in one JSON secret, or move some pools to a second stack",
        )?;
        let role = json!({
            "AssumeRolePolicyDocument": {"Version": "2012-10-17", "Statement": [trust]},
            "Policies": (!empty).then(|| json!([{"PolicyName": "muster", "PolicyDocument": policy}])),
        });
        stack.add(id, "AWS::IAM::Role", role);
    }
    Ok(())
}

fn allow(actions: &[&str], resources: impl Into<Value>) -> Value {
    json!({"Effect": "Allow", "Action": actions, "Resource": resources.into()})
}

fn when(mut statement: Value, condition: Value) -> Value {
    statement["Condition"] = condition;
    statement
}

fn in_cluster(statement: Value) -> Value {
    when(statement, json!({"ArnEquals": {"ecs:cluster": arn("RunnerCluster")}}))
}

fn write_logs(group: &str) -> Value {
    allow(&["logs:CreateLogStream", "logs:PutLogEvents"], arn(group))
}

/// Returns the permissions that both functions need, since either may carry out any plan.
fn function(config: &Config, log_group: &str) -> Vec<Value> {
    let ecs = |resource: &str| {
        sub(format!("arn:${{AWS::Partition}}:ecs:${{AWS::Region}}:${{AWS::AccountId}}:{resource}"))
    };
    // Any revision is allowed, because during an update the old functions run under the new policy.
    let definitions = (config.pools.values())
        .map(|pool| ecs(&format!("task-definition/{}:*", task::family("${AWS::StackName}", pool))));
    let task_roles: BTreeSet<_> = config.pools.values().map(|pool| pool.task_role.as_deref()).collect();
    let passed = task_roles.into_iter().map(|own| own.map_or_else(|| arn("TaskRole"), Value::from));

    let mut statements = vec![
        write_logs(log_group),
        allow(&["secretsmanager:GetSecretValue"], reference("Secret")),
        allow(&["dynamodb:GetItem", "dynamodb:PutItem", "dynamodb:UpdateItem"], arn("Table")),
        allow(&["dynamodb:Query"], sub(format!("${{Table.Arn}}/index/{INDEX}"))),
        allow(&["s3:PutObject", "s3:DeleteObject"], objects(CREDENTIALS)),
        allow(&["s3:GetObject", "s3:PutObject"], objects(CACHE)),
        // Without this permission, S3 answers 403 for a key that is merely missing.
        allow(&["s3:ListBucket"], arn("Bucket")),
        in_cluster(allow(&["ecs:RunTask"], Value::from_iter(definitions))),
        allow(&["ecs:DescribeTasks", "ecs:StopTask"], ecs("task/${RunnerCluster}/*")),
        when(
            allow(
                &["iam:PassRole"],
                Value::from_iter(passed.chain(execution_roles(config).into_iter().map(arn))),
            ),
            json!({"StringEquals": {"iam:PassedToService": "ecs-tasks.amazonaws.com"}}),
        ),
    ];
    if !config.stack.function_subnets.is_empty() {
        statements.extend(network_interfaces());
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

/// The actions that pull an image. The last three are for a pull-through cache, which creates its repository on the
/// first pull, with the tags of any creation template. An image's name does not tell whether it comes through such a
/// cache.
const PULL_IMAGE: [&str; 6] = [
    "ecr:BatchCheckLayerAvailability",
    "ecr:BatchGetImage",
    "ecr:GetDownloadUrlForLayer",
    "ecr:BatchImportUpstreamImage",
    "ecr:CreateRepository",
    "ecr:TagResource",
];

/// Returns the permissions that ECS needs to start a task. Containers cannot use the execution role.
fn execution(pools: &[&Pool]) -> Vec<Value> {
    let secrets = || pools.iter().flat_map(|pool| pool.secrets.values());
    let of = |service| move |arn: &&String| arn.split(':').nth(2) == Some(service);
    let images = pools.iter().flat_map(|pool| [&pool.image, &pool.runner_image]).flatten();
    let repositories: BTreeSet<_> = images.filter_map(|image| ecr_repository(image)).collect();
    let login = repositories.iter().map(|_| "*".to_owned()).collect();

    let as_needed: [(&[&str], BTreeSet<String>); 4] = [
        (
            &["secretsmanager:GetSecretValue"],
            secrets().filter(of("secretsmanager")).flat_map(|arn| secret_arns(arn)).collect(),
        ),
        (&["ssm:GetParameters"], secrets().filter(of("ssm")).map(|arn| leading_fields(arn, 6)).collect()),
        (&["ecr:GetAuthorizationToken"], login),
        (&PULL_IMAGE, repositories),
    ];
    let always = [
        write_logs("RunnerLogs"),
        allow(&["s3:GetObject"], objects(CREDENTIALS)),
        allow(&["s3:GetBucketLocation"], arn("Bucket")),
    ];
    let needed = as_needed.into_iter().filter(|(_, resources)| !resources.is_empty());
    always
        .into_iter()
        .chain(needed.map(|(actions, resources)| allow(actions, Value::from_iter(resources))))
        .collect()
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

/// The ARN of the private ECR repository that holds `image`, if one does.
fn ecr_repository(image: &str) -> Option<String> {
    let (host, path) = image.split_once('/')?;
    let name = path.split([':', '@']).next()?;
    let ([account, "dkr", "ecr" | "ecr-fips", region, "amazonaws", ..]
    | [account, "dkr-ecr" | "dkr-ecr-fips", region, "on", ..]) = host.split('.').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let partition = match region {
        _ if region.starts_with("cn-") => "aws-cn",
        _ if region.starts_with("us-gov-") => "aws-us-gov",
        _ => "aws",
    };
    Some(format!("arn:{partition}:ecr:{region}:{account}:repository/{name}"))
}
