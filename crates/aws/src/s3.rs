//! The bucket on S3.

use std::sync::OnceLock;

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_s3::Client;
use bytes::Bytes;
use muster_core::time::seconds;
use muster_engine::error::{CallError, Failure, Result, with_causes};
use muster_engine::ports::bucket::Bucket;

use crate::sdk::{call_error, timeouts};

pub struct S3 {
    sdk: SdkConfig,
    /// The client is built on first use, because answering a webhook does not need it.
    client: OnceLock<Client>,
    bucket: String,
}

impl S3 {
    pub fn new(sdk: &SdkConfig, bucket: &str) -> Self {
        Self { sdk: sdk.clone(), client: OnceLock::new(), bucket: bucket.into() }
    }

    fn client(&self) -> &Client {
        self.client.get_or_init(|| {
            Client::from_conf(
                aws_sdk_s3::config::Builder::from(&self.sdk)
                    .timeout_config(timeouts(seconds(3), seconds(8)))
                    .build(),
            )
        })
    }

    fn url(&self, key: &str) -> String {
        format!("s3://{}/{key}", self.bucket)
    }
}

#[async_trait]
impl Bucket for S3 {
    async fn put(&self, key: &str, body: Bytes) -> Result<()> {
        let request = self.client().put_object().bucket(&self.bucket).key(key).body(body.into());
        request.send().await.map(drop).map_err(|error| call_error("s3:PutObject", &self.url(key), &error))
    }

    async fn get_up_to(&self, key: &str, max_bytes: usize) -> Result<Option<Bytes>> {
        let body = match self.client().get_object().bucket(&self.bucket).key(key).send().await {
            Ok(output) if output.content_length.is_some_and(|bytes| bytes as usize > max_bytes) => {
                let why = format!("the object has over {max_bytes} bytes");
                return Err(CallError::new(Failure::TooLarge, "s3:GetObject", &self.url(key), &why));
            }
            Ok(output) => output.body.collect().await,
            Err(error) if error.as_service_error().is_some_and(|error| error.is_no_such_key()) => {
                return Ok(None);
            }
            Err(error) => return Err(call_error("s3:GetObject", &self.url(key), &error)),
        };
        body.map(|body| Some(body.into_bytes())).map_err(|error| {
            CallError::new(Failure::Unknown, "s3:GetObject", &self.url(key), &with_causes(&error))
        })
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let request = self.client().delete_object().bucket(&self.bucket).key(key);
        request.send().await.map(drop).map_err(|error| call_error("s3:DeleteObject", &self.url(key), &error))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let request = self.client().list_objects_v2().bucket(&self.bucket).prefix(prefix);
        let pages = request
            .into_paginator()
            .send()
            .try_collect()
            .await
            .map_err(|error| call_error("s3:ListObjectsV2", &self.url(prefix), &error))?;
        Ok(pages
            .into_iter()
            .flat_map(|page| page.contents.unwrap_or_default())
            .filter_map(|object| object.key)
            .collect())
    }
}
