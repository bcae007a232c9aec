//! The private bucket: one-job credentials on their way to a task, what MicroVMs report and are built from, and what
//! function instances share.

use async_trait::async_trait;
use bytes::Bytes;

use crate::error::Result;

#[async_trait]
pub trait Bucket: Send + Sync {
    async fn put(&self, key: &str, body: Bytes) -> Result<()>;
    /// Fails with [`Failure::TooLarge`](crate::error::Failure::TooLarge), without reading it, if the object has more
    /// than `max_bytes`.
    async fn get_up_to(&self, key: &str, max_bytes: usize) -> Result<Option<Bytes>>;
    /// Deletes the object. This also succeeds if there is no such object.
    async fn delete(&self, key: &str) -> Result<()>;
    /// Returns every key under the prefix, or an error. It never returns a partial list.
    async fn list(&self, prefix: &str) -> Result<Vec<String>>;

    async fn get(&self, key: &str) -> Result<Option<Bytes>> {
        self.get_up_to(key, usize::MAX).await
    }
}

/// In the key of a MicroVM's object, this comes before the part that other jobs must not learn.
pub const SECRET_MARK: char = '~';

pub fn credentials_prefix(forge: &str) -> String {
    format!("credentials/{forge}/")
}

/// Returns the key of a container's credential. It is under the pool's name, as each pool has its own role to read it.
pub fn credential_key(forge: &str, pool: &str, runner: &str) -> String {
    format!("{}{pool}/{runner}.env", credentials_prefix(forge))
}

pub fn reports_prefix(forge: &str) -> String {
    format!("reports/{forge}/")
}

/// Returns the name of the runner that a credential or a report belongs to.
pub fn runner_of(key: &str) -> &str {
    let file = key.rsplit('/').next().unwrap_or(key);
    file.split(['.', SECRET_MARK]).next().unwrap_or(file)
}

pub fn build_contexts_prefix(forge: &str) -> String {
    format!("images/{forge}/")
}

pub fn cache_prefix(forge: &str) -> String {
    format!("cache/{forge}/")
}
