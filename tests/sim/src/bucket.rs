//! An in-memory model of the S3 bucket.

use async_trait::async_trait;
use bytes::Bytes;
use muster_engine::error::{CallError, Failure, Result};
use muster_engine::ports::bucket::Bucket;

use crate::link::{Link, Service};

#[async_trait]
impl Bucket for Link {
    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        self.aws(Service::S3, "s3:PutObject", key, |state| drop(state.bucket.insert(key.into(), body))).await
    }

    async fn get_up_to(&self, key: &str, max_bytes: usize) -> Result<Option<Bytes>> {
        match self.aws(Service::S3, "s3:GetObject", key, |state| state.bucket.get(key).cloned()).await? {
            Some(body) if body.len() > max_bytes => {
                Err(CallError::new(Failure::TooLarge, "s3:GetObject", key, ""))
            }
            body => Ok(body),
        }
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.aws(Service::S3, "s3:DeleteObject", key, |state| drop(state.bucket.remove(key))).await
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.aws(Service::S3, "s3:ListObjectsV2", prefix, |state| {
            let from = state.bucket.range(prefix.to_owned()..).map(|(key, _)| key);
            from.take_while(|key| key.starts_with(prefix)).cloned().collect()
        })
        .await
    }
}
