//! The table, the bucket and the secret.
//!
//! An update must never replace them. So their logical ids and the table's keys and index stay as they are, and the
//! config changes only whether the bucket sends events. Their policies are resources of their own.

use muster_core::config::Config;
use serde_json::{Value, json};

use crate::cfn::{Template, reference, sub};

pub const INDEX: &str = "shelf";
pub const CREDENTIALS: &str = "credentials/";
pub const CACHE: &str = "cache/";
pub const REPORTS: &str = "reports/";
pub const BUILD_CONTEXTS: &str = "images/";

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
    matching(&format!("{prefix}*"))
}

/// The ARN of every object whose key matches `pattern`.
pub fn matching(pattern: &str) -> Value {
    sub(format!("${{Bucket.Arn}}/{pattern}"))
}

pub fn add(stack: &mut Template, config: &Config) {
    let mut table = table_schema();
    table["TimeToLiveSpecification"] = json!({"AttributeName": "expires", "Enabled": true});
    stack.add("Table", "AWS::DynamoDB::Table", table);

    add_bucket(stack, config);

    let secret = json!({
        "Description": "Muster's forge credentials, written by `muster connect`",
        "SecretString": EMPTY_SECRET,
    });
    stack.add("Secret", "AWS::SecretsManager::Secret", secret);
    stack.output("SecretArn", "Holds the forges' credentials", reference("Secret"));
}

fn add_bucket(stack: &mut Template, config: &Config) {
    let expiry = [CREDENTIALS, CACHE, REPORTS, BUILD_CONTEXTS]
        .map(|prefix| json!({"Status": "Enabled", "Prefix": prefix, "ExpirationInDays": 1}));
    let events =
        config.has_microvms().then(|| json!({"EventBridgeConfiguration": {"EventBridgeEnabled": true}}));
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
            "NotificationConfiguration": events,
        }),
    );
}
