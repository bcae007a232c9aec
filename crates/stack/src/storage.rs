//! The table, the bucket and the secret.

use serde_json::{Value, json};

use crate::cfn::{Template, arn, reference, sub};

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

pub fn add(stack: &mut Template) {
    let mut table = table_schema();
    table["TimeToLiveSpecification"] = json!({"AttributeName": "expires", "Enabled": true});
    stack.add("Table", "AWS::DynamoDB::Table", table);

    add_bucket(stack);

    let secret = json!({
        "Description": "Muster's forge credentials, written by `muster connect`",
        "SecretString": EMPTY_SECRET,
    });
    stack.add("Secret", "AWS::SecretsManager::Secret", secret);
    stack.output("SecretArn", "Holds the forges' credentials", reference("Secret"));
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

    // These hold even against a pool's own task role with S3 access to the whole account.
    let deny = |action: &str, resource: Value, condition: Value| {
        json!({
            "Effect": "Deny",
            "Principal": "*",
            "Action": action,
            "Resource": resource,
            "Condition": condition,
        })
    };
    let all_but = |roles: &[&str]| {
        json!({
            "ArnNotEquals": {"aws:PrincipalArn": Value::from_iter(roles.iter().copied().map(arn))},
        })
    };
    let functions = ["WebhookRole", "ReconcilerRole"];
    let statements = [
        deny("s3:*", json!([arn("Bucket"), objects("")]), json!({"Bool": {"aws:SecureTransport": "false"}})),
        deny("s3:GetObject*", objects(CREDENTIALS), all_but(&["ExecutionRole"])),
        deny("s3:GetObject*", objects(CACHE), all_but(&functions)),
        deny("s3:PutObject", objects(""), all_but(&functions)),
    ];
    let policy = json!({
        "Bucket": reference("Bucket"),
        "PolicyDocument": {"Version": "2012-10-17", "Statement": statements},
    });
    stack.add("BucketPolicy", "AWS::S3::BucketPolicy", policy);
}
