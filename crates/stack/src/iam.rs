//! The few pieces of IAM's language that the stack uses.

use std::collections::BTreeSet;

use muster_core::config::EcrRepository;
use serde_json::{Value, json};

use crate::Error;
use crate::cfn::{Template, arn, sub};

const INLINE_POLICY_LIMIT: usize = 10_240;
const ROOM_FOR_ARNS: usize = 1536;

/// Adds a role that `trust` lets a service assume, and returns the resource.
pub fn add_role<'a>(
    stack: &'a mut Template,
    id: &str,
    trust: Value,
    statements: &[Value],
) -> Result<&'a mut Value, Error> {
    let policy = document(statements);
    Error::unless_within(
        INLINE_POLICY_LIMIT,
        policy.to_string().len() + ROOM_FOR_ARNS,
        &format!("the policy of {id}"),
        "keep several values in one JSON secret, or move some pools to a second stack",
    )?;
    let role = json!({
        "AssumeRolePolicyDocument": document(&[trust]),
        "Policies": (!statements.is_empty()).then(|| json!([{"PolicyName": "muster", "PolicyDocument": policy}])),
    });
    Ok(stack.add(id, "AWS::IAM::Role", role))
}

pub fn document(statements: &[Value]) -> Value {
    json!({"Version": "2012-10-17", "Statement": statements})
}

/// Returns the statement that lets an AWS service, such as `lambda`, assume a role.
pub fn trust(service: &str) -> Value {
    json!({"Effect": "Allow", "Principal": {"Service": format!("{service}.amazonaws.com")}, "Action": "sts:AssumeRole"})
}

pub fn allow(actions: &[&str], resources: impl Into<Value>) -> Value {
    json!({"Effect": "Allow", "Action": actions, "Resource": resources.into()})
}

pub fn when(mut statement: Value, condition: Value) -> Value {
    statement["Condition"] = condition;
    statement
}

/// Returns the ARN of a resource in the stack's own account and Region.
pub fn local_arn(service: &str, resource: &str) -> Value {
    sub(format!("arn:${{AWS::Partition}}:{service}:${{AWS::Region}}:${{AWS::AccountId}}:{resource}"))
}

pub fn write_logs(group: &str) -> Value {
    allow(&["logs:CreateLogStream", "logs:PutLogEvents"], arn(group))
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

/// Returns the statements that allow pulling those of `images` that are in a private ECR repository.
pub fn pull_from_ecr<'a>(images: impl IntoIterator<Item = &'a str>) -> Vec<Value> {
    let repositories: BTreeSet<_> =
        images.into_iter().filter_map(EcrRepository::of_image).map(ecr_arn).collect();
    if repositories.is_empty() {
        return Vec::new();
    }
    vec![allow(&["ecr:GetAuthorizationToken"], "*"), allow(&PULL_IMAGE, Value::from_iter(repositories))]
}

fn ecr_arn(EcrRepository { account, region, name }: EcrRepository<'_>) -> String {
    let partition = match region {
        _ if region.starts_with("cn-") => "aws-cn",
        _ if region.starts_with("us-gov-") => "aws-us-gov",
        _ => "aws",
    };
    format!("arn:{partition}:ecr:{region}:{account}:repository/{name}")
}
