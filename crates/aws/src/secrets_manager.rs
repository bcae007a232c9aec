//! The stack's secret in Secrets Manager.

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_secretsmanager::Client;
use aws_sdk_secretsmanager::error::ProvideErrorMetadata;
use muster_core::time::seconds;
use muster_engine::error::{CallError, Failure, Result};
use muster_engine::ports::secrets::{SecretSource, Secrets};

use crate::sdk::{call_error, timeouts};

pub struct SecretsManager {
    client: Client,
    arn: String,
}

impl SecretsManager {
    pub fn new(sdk: &SdkConfig, arn: &str) -> Self {
        let config = aws_sdk_secretsmanager::config::Builder::from(sdk)
            .timeout_config(timeouts(seconds(2), seconds(4)));
        Self { client: Client::from_conf(config.build()), arn: arn.into() }
    }
}

#[async_trait]
impl SecretSource for SecretsManager {
    async fn read(&self) -> Result<Secrets> {
        const ACTION: &str = "secretsmanager:GetSecretValue";
        let output = self.client.get_secret_value().secret_id(&self.arn).send().await.map_err(|error| {
            let failed = call_error(ACTION, &self.arn, &error);
            // Throttling has the same HTTP status as a missing permission, but it is temporary.
            let throttled = error.code() == Some("ThrottlingException");
            if throttled { failed.reclassified(Failure::Unknown) } else { failed }
        })?;
        Secrets::parse(output.secret_string().unwrap_or_default())
            .map_err(|why| CallError::new(Failure::Refused, ACTION, &self.arn, &why))
    }
}
