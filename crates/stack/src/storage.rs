//! The table, the bucket and the secret.
//!
//! An update must never replace them. So nothing in their definitions depends on the config, and their logical
//! ids and the table's keys and index stay as they are. Their policies are resources of their own.

use muster_core::config::Config;
use serde_json::{Value, json};

use crate::cfn::{Template, arn, reference, sub};
use crate::roles;

pub const INDEX: &str = "shelf";
pub const CREDENTIALS: &str = "credentials/";
pub const CACHE: &str = "cache/";

/// Changing this text would overwrite the secret of every deployed stack.
const EMPTY_SECRET: &str = r#"{"version":1,"forges":{}}"#;

/// The stack's table, as the body of a CreateTable request.
pub fn create_table_request(name: &str) -> Value {
    let mut request = table_schema();
    request["TableName"] = name.into();
    request
}

fn table_schema() -> Value {
    let keys = |range| {
        json!([
            {"AttributeName": "pk", "KeyType": "HASH"},
            {"AttributeName": range, "KeyType": "RANGE"},
        ])
    };
    let attributes = ["pk", "sk", INDEX].map(|name| json!({"AttributeName": name, "AttributeType": "S"}));
    json!({
        "BillingMode": "PAY_PER_REQUEST",
        "AttributeDefinitions": attributes,
        "KeySchema": keys("sk"),
        "LocalSecondaryIndexes": [
            {"IndexName": INDEX, "KeySchema": keys(INDEX), "Projection": {"ProjectionType": "ALL"}},
        ],
    })
}

/// The ARN of every object under `prefix`.
pub fn objects(prefix: &str) -> Value {
    sub(format!("${{Bucket.Arn}}/{prefix}*"))
}

pub fn add(stack: &mut Template, config: &Config) {
    let mut table = table_schema();
    table["TimeToLiveSpecification"] = json!({"AttributeName": "expires", "Enabled": true});
    stack.add("Table", "AWS::DynamoDB::Table", table);

    add_bucket(stack);
    add_bucket_policy(stack, config);

    let secret = json!({
        "Description": "Muster's forge credentials, written by `muster connect`",
        "SecretString": EMPTY_SECRET,
    });
    stack.add("Secret", "AWS::SecretsManager::Secret", secret);
    stack.output("SecretArn", "Holds the forges' credentials", reference("Secret"));
    // The stack's own task role is granted nothing, so only a pool's role could reach the secret.
    if config.pools.values().any(|pool| pool.task_role.is_some()) {
        add_secret_policy(stack, config);
    }
}

fn add_secret_policy(stack: &mut Template, config: &Config) {
    let statement = deny("secretsmanager:*", "*".into(), is_task_role(config));
    let policy = json!({
        "SecretId": reference("Secret"),
        "ResourcePolicy": {"Version": "2012-10-17", "Statement": [statement]},
    });
    stack.add("SecretPolicy", "AWS::SecretsManager::ResourcePolicy", policy);
}

fn add_bucket(stack: &mut Template) {
    let expiry = [CREDENTIALS, CACHE]
        .map(|prefix| json!({"Status": "Enabled", "Prefix": prefix, "ExpirationInDays": 1}));
    stack.add(
        "Bucket",
        "AWS::S3::Bucket",
        json!({
            "BucketEncryption": {
                "ServerSideEncryptionConfiguration": [
                    {"ServerSideEncryptionByDefault": {"SSEAlgorithm": "AES256"}},
                ],
            },
            "PublicAccessBlockConfiguration": {
                "BlockPublicAcls": true,
                "BlockPublicPolicy": true,
                "IgnorePublicAcls": true,
                "RestrictPublicBuckets": true,
            },
            "LifecycleConfiguration": {"Rules": expiry},
        }),
    );
}

/// An explicit denial holds even against a role with access to the whole account.
fn deny(action: &str, resource: Value, condition: Value) -> Value {
    json!({
        "Effect": "Deny",
        "Principal": "*",
        "Action": action,
        "Resource": resource,
        "Condition": condition,
    })
}

/// Returns the condition that matches the roles which jobs hold. A job must be denied every action, or it could
/// delete the policy that denies it the rest.
fn is_task_role(config: &Config) -> Value {
    json!({"ArnEquals": {"aws:PrincipalArn": roles::task_roles(config)}})
}

fn add_bucket_policy(stack: &mut Template, config: &Config) {
    let all_but = |roles: &[&str]| {
        json!({
            "ArnNotEquals": {"aws:PrincipalArn": Value::from_iter(roles.iter().copied().map(arn))},
        })
    };
    let functions = ["WebhookRole", "ReconcilerRole"];
    let everything = || json!([arn("Bucket"), objects("")]);
    let statements = [
        deny("s3:*", everything(), json!({"Bool": {"aws:SecureTransport": "false"}})),
        deny("s3:*", everything(), is_task_role(config)),
        deny("s3:GetObject*", objects(CREDENTIALS), all_but(&roles::execution_roles(config))),
        deny("s3:GetObject*", objects(CACHE), all_but(&functions)),
        deny("s3:PutObject", objects(""), all_but(&functions)),
    ];
    let policy = json!({
        "Bucket": reference("Bucket"),
        "PolicyDocument": {"Version": "2012-10-17", "Statement": statements},
    });
    stack.add("BucketPolicy", "AWS::S3::BucketPolicy", policy);
}
