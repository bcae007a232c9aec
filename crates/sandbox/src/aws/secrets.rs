//! This stand-in for Secrets Manager has string values only, and keeps only the current version.

use std::sync::Mutex;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::endpoint::{Intent, JsonApi};
use super::wire::{ApiError, ApiResult, parse};
use super::{Access, arn, epoch_seconds, lock, unique_id};

const MAX_BYTES: usize = 65_536;

#[derive(Default)]
pub struct Secrets(Mutex<Vec<Secret>>);

struct Secret {
    name: String,
    arn: String,
    value: Option<String>,
    version: String,
    written_at: Timestamp,
}

impl Secret {
    fn is(&self, id: &str) -> bool {
        self.name == id || self.arn == id
    }

    fn summary(&self) -> Value {
        let stages = ["AWSCURRENT"];
        json!({ "ARN": self.arn, "Name": self.name, "VersionId": self.version, "VersionStages": stages })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct Get {
    secret_id: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct Put {
    secret_id: String,
    secret_string: String,
    client_request_token: String,
}

impl Secrets {
    /// Creates or replaces a secret, and returns its ARN. `None` creates a secret that has no value yet.
    pub fn create<'a>(&self, name: &str, value: impl Into<Option<&'a str>>) -> String {
        // Real ARNs end in six random characters, which a policy has to allow for.
        let arn = arn("secretsmanager", &format!("secret:{name}-Ab12Cd"));
        let value = value.into().map(str::to_owned);
        let mut secrets = lock(&self.0);
        secrets.retain(|secret| secret.name != name);
        let written_at = Timestamp::now();
        let name = name.to_owned();
        secrets.push(Secret { name, arn: arn.clone(), value, version: unique_id(), written_at });
        arn
    }

    /// Returns the value of the secret with this name or ARN.
    pub fn value(&self, id: &str) -> Option<String> {
        find(&mut lock(&self.0), id).ok()?.value.clone()
    }

    fn get(&self, request: Get) -> ApiResult {
        let mut secrets = lock(&self.0);
        let secret = find(&mut secrets, &request.secret_id)?;
        let value =
            secret.value.as_deref().ok_or_else(|| not_found("secret value for staging label: AWSCURRENT"))?;
        let mut output = secret.summary();
        output["SecretString"] = value.into();
        output["CreatedDate"] = epoch_seconds(secret.written_at);
        Ok(output)
    }

    fn put(&self, request: Put) -> ApiResult {
        if !(1..=MAX_BYTES).contains(&request.secret_string.len()) {
            let message = format!("Value at 'secretString' must have length between 1 and {MAX_BYTES}");
            return Err(ApiError::new("ValidationException", message));
        }
        let mut secrets = lock(&self.0);
        let secret = find(&mut secrets, &request.secret_id)?;
        let value = Some(request.secret_string);
        if secret.version == request.client_request_token && secret.value != value {
            return Err(ApiError::new("ResourceExistsException", "An existing version cannot be modified."));
        }
        secret.value = value;
        secret.version = request.client_request_token;
        secret.written_at = Timestamp::now();
        Ok(secret.summary())
    }
}

impl JsonApi for Secrets {
    fn intent(&self, operation: &str, input: &Value) -> Intent {
        let action = format!("secretsmanager:{operation}");
        let id = input["SecretId"].as_str().unwrap_or_default();
        let resource =
            find(&mut lock(&self.0), id).map_or_else(|_| id.to_owned(), |secret| secret.arn.clone());
        let description = format!("{action} {id}");
        Intent { description, access: Access::new(action, resource), implied: Vec::new() }
    }

    fn call(&self, operation: &str, input: Value) -> ApiResult {
        match operation {
            "GetSecretValue" => self.get(parse(&input)?),
            "PutSecretValue" => self.put(parse(&input)?),
            _ => Err(ApiError::unknown_operation(operation)),
        }
    }
}

fn find<'a>(secrets: &'a mut [Secret], id: &str) -> ApiResult<&'a mut Secret> {
    secrets.iter_mut().find(|secret| secret.is(id)).ok_or_else(|| not_found("secret"))
}

fn not_found(what: &str) -> ApiError {
    ApiError::new("ResourceNotFoundException", format!("Secrets Manager can't find the specified {what}."))
}
