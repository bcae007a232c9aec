//! The private bucket: one-job credentials on their way to a task, and what function instances share.

use async_trait::async_trait;
use bytes::Bytes;

use crate::error::Result;

#[async_trait]
pub trait Bucket: Send + Sync {
    async fn put(&self, key: &str, body: Bytes) -> Result<()>;
    async fn get(&self, key: &str) -> Result<Option<Bytes>>;
    /// Deletes the object. This also succeeds if there is no such object.
    async fn delete(&self, key: &str) -> Result<()>;
    /// Returns every key under the prefix, or an error. It never returns a partial list.
    async fn list(&self, prefix: &str) -> Result<Vec<String>>;
}

/// Returns the prefix of a forge's credentials, which are all that the task execution role can read.
pub fn credentials_prefix(forge: &str) -> String {
    format!("credentials/{forge}/")
}

pub fn credential_key(forge: &str, runner: &str) -> String {
    format!("{}{runner}.env", credentials_prefix(forge))
}

pub fn cache_prefix(forge: &str) -> String {
    format!("cache/{forge}/")
}
