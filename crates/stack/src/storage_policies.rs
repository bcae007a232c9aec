//! The policies that keep jobs out of the bucket and the secret.
//!
//! They deny, because an explicit denial holds even against a role with access to the whole account. A job is denied
//! every action that it does not need, or it could delete the policy that denies it the rest.

use muster_core::config::Config;
use serde_json::{Value, json};

use crate::cfn::{Template, arn, reference};
use crate::iam::document;
use crate::roles::{PoolRole, container_roles, microvm_objects, microvm_roles};
use crate::storage::{BUILD_CONTEXTS, CACHE, CREDENTIALS, REPORTS, matching, objects};

pub fn add(stack: &mut Template, config: &Config) {
    let statements = [denials(config), grants_to_own_roles(config)].concat();
    let policy = json!({"Bucket": reference("Bucket"), "PolicyDocument": document(&statements)});
    stack.add("BucketPolicy", "AWS::S3::BucketPolicy", policy);

    // The stack's own roles for jobs are granted no secret, so only a pool's `task_role` could reach this one.
    if config.pools.values().any(|pool| pool.task_role.is_some()) {
        let of_jobs = [container_roles(config), microvm_roles(config)].concat();
        let statement = deny("secretsmanager:*", "*".into(), among(&of_jobs));
        let policy = json!({"SecretId": reference("Secret"), "ResourcePolicy": document(&[statement])});
        stack.add("SecretPolicy", "AWS::SecretsManager::ResourcePolicy", policy);
    }
}

fn denials(config: &Config) -> Vec<Value> {
    let functions = ["WebhookRole", "ReconcilerRole"].map(arn);
    let microvms = microvm_roles(config);
    let reporters = [&functions[..], &microvms].concat();
    let everything = || json!([arn("Bucket"), objects("")]);
    // A write with If-Match can only replace an object, so a job can leave nothing in the bucket.
    let mut creating = among(&microvms);
    creating["Null"] = json!({"s3:if-match": "true"});
    vec![
        deny("s3:*", everything(), json!({"Bool": {"aws:SecureTransport": "false"}})),
        deny("s3:*", everything(), among(&container_roles(config))),
        inverted("Action", deny(["s3:GetObject", "s3:PutObject"].as_slice(), everything(), among(&microvms))),
        deny(
            "s3:GetObject*",
            matching(&format!("{CREDENTIALS}*.env")),
            all_but(&[PoolRole::Execution.all()]),
        ),
        deny("s3:GetObject*", matching(&format!("{CREDENTIALS}*.json")), all_but(&microvms)),
        deny("s3:GetObject*", objects(CACHE), all_but(&functions)),
        deny("s3:GetObject*", objects(BUILD_CONTEXTS), among(&microvms)),
        inverted("Resource", deny("s3:PutObject", objects(REPORTS), all_but(&functions))),
        deny("s3:PutObject", objects(REPORTS), all_but(&reporters)),
        deny("s3:PutObject", objects(REPORTS), creating),
    ]
}

/// A MicroVM has only one role, so a pool's `task_role` must also serve the guest program.
fn grants_to_own_roles(config: &Config) -> Vec<Value> {
    let mut grants = Vec::new();
    for pool in config.pools.values().filter(|pool| pool.is_microvm()) {
        let Some(role) = &pool.task_role else { continue };
        for mut statement in microvm_objects(pool) {
            statement["Principal"] = json!({"AWS": role});
            grants.push(statement);
        }
    }
    grants
}

fn deny(action: impl Into<Value>, resource: Value, condition: Value) -> Value {
    json!({"Effect": "Deny", "Principal": "*", "Action": action.into(), "Resource": resource, "Condition": condition})
}

/// Makes a statement apply to everything but its `Action`, or its `Resource`.
fn inverted(element: &str, mut statement: Value) -> Value {
    statement[format!("Not{element}")] = statement[element].take();
    statement
}

fn among(roles: &[Value]) -> Value {
    json!({"ArnEquals": {"aws:PrincipalArn": roles}})
}

fn all_but(roles: &[Value]) -> Value {
    json!({"ArnNotEquals": {"aws:PrincipalArn": roles}})
}
