//! This module serves DynamoDB, ECS, Lambda MicroVMs, S3 and Secrets Manager on one loopback port, and hosts Lambda
//! functions.
//!
//! Only the operations that Muster needs exist; the rest are refused. Requests must be signed, but signatures
//! are not verified and IAM is not enforced: [`Aws::calls`] says what a policy must allow.

mod calls;
pub mod dynamodb;
pub mod ecs;
mod endpoint;
pub mod host;
pub mod lambda;
pub mod microvms;
pub mod process;
pub mod s3;
pub mod secrets;
mod wire;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use self::calls::{Access, Call};
use self::dynamodb::DynamoDb;
use self::ecs::Ecs;
use self::endpoint::Endpoint;
pub use self::endpoint::Service;
use self::host::TaskHost;
use self::microvms::Microvms;
use self::s3::S3;
use self::secrets::Secrets;
use crate::faults::Faults;
use crate::lock;
use crate::serve::Server;

pub const REGION: &str = "us-east-1";
pub const ACCOUNT: &str = "123456789012";

/// A stand-in for one account in one Region. Dropping it closes the endpoint and kills every task.
pub struct Aws {
    endpoint: Arc<Endpoint>,
    server: Server,
}

impl Aws {
    /// Starts an account on a free loopback port, with `host` running its tasks. It needs a Tokio runtime.
    pub fn start(host: impl TaskHost) -> Self {
        Self::serve(Endpoint::new(Arc::new(host), None))
    }

    /// Starts an account that holds real credentials. Any process on the machine can reach a loopback port,
    /// so this one answers only requests that are signed with `access_key_id`.
    pub fn start_private(host: impl TaskHost, access_key_id: &str) -> Self {
        Self::serve(Endpoint::new(Arc::new(host), Some(access_key_id.to_owned())))
    }

    fn serve(endpoint: Endpoint) -> Self {
        let endpoint = Arc::new(endpoint);
        Self { server: Server::start(endpoint.clone().router()), endpoint }
    }

    /// Returns the only access key id that a private account accepts.
    pub fn private_key_id(&self) -> Option<&str> {
        self.endpoint.private_key_id.as_deref()
    }

    pub fn url(&self) -> String {
        self.server.url()
    }

    /// Returns the variables that point an AWS SDK here. `caller` is the access key id that [`Call`] reports.
    pub fn environment(&self, caller: &str) -> BTreeMap<String, String> {
        variables([
            ("AWS_ENDPOINT_URL", &self.url()),
            ("AWS_REGION", REGION),
            ("AWS_ACCESS_KEY_ID", caller),
            ("AWS_SECRET_ACCESS_KEY", "sandbox"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ])
    }

    pub fn dynamodb(&self) -> &DynamoDb {
        &self.endpoint.dynamodb
    }

    pub fn ecs(&self) -> &Ecs {
        &self.endpoint.ecs
    }

    pub fn microvms(&self) -> &Microvms {
        &self.endpoint.microvms
    }

    pub fn s3(&self) -> &S3 {
        &self.endpoint.s3
    }

    pub fn secrets(&self) -> &Secrets {
        &self.endpoint.secrets
    }

    /// Returns the faults to inject. They match descriptions such as `ecs:RunTask`, `s3:PutObject KEY`,
    /// `dynamodb:PutItem PARTITION_KEY SORT_KEY` and `secretsmanager:GetSecretValue SECRET_ID`.
    pub fn faults(&self) -> &Faults {
        &self.endpoint.faults
    }

    pub fn set_latency(&self, service: Service, latency: Duration) {
        lock(&self.endpoint.latency).insert(service, latency);
    }

    /// Starts recording every signed call, and keeps stopped tasks for longer than ECS's one hour.
    pub fn record_calls(&self) {
        lock(&self.endpoint.calls).get_or_insert_default();
        self.ecs().keep_stopped_tasks();
    }

    /// Returns the calls that have arrived, including those that were refused or met a fault.
    ///
    /// # Panics
    /// Panics unless [`record_calls`](Self::record_calls) came first, so that no test trusts an empty log.
    pub fn calls(&self) -> Vec<Call> {
        lock(&self.endpoint.calls).clone().expect("calls are not being recorded: call record_calls first")
    }

    /// Kills every task, as dropping the account does, and waits until the tasks are gone.
    pub async fn shutdown(&self) {
        for mut lives in [self.ecs().close(), self.microvms().close()].into_iter().flatten() {
            lives.shutdown().await;
        }
    }
}

impl Drop for Aws {
    fn drop(&mut self) {
        self.ecs().close();
        self.microvms().close();
    }
}

fn variables<const N: usize>(pairs: [(&str, &str); N]) -> BTreeMap<String, String> {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

fn arn(service: &str, resource: &str) -> String {
    format!("arn:aws:{service}:{REGION}:{ACCOUNT}:{resource}")
}

/// Returns a random id in the shape of a UUID.
fn unique_id() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

/// Writes a time as the JSON APIs do.
fn epoch_seconds(time: jiff::Timestamp) -> serde_json::Value {
    (time.as_millisecond() as f64 / 1000.0).into()
}
