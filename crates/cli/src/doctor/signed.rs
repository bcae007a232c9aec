//! Read-only calls to the AWS services that only the doctor needs. Their SDK crates would double the build.

use std::time::SystemTime;

use anyhow::{Context, Result};
use aws_config::SdkConfig;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4;
use bytes::Bytes;
use muster_core::time::seconds;
use muster_engine::error::{CallError, Failure};
use muster_engine::ports::transport::{Network, Transport};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::OnceCell;

pub struct Service {
    /// The service's name in signatures and IAM actions.
    name: &'static str,
    host: &'static str,
    /// The start of `X-Amz-Target`.
    target: &'static str,
}

pub const QUOTAS: Service =
    Service { name: "servicequotas", host: "servicequotas", target: "ServiceQuotasV20190624" };
pub const LOGS: Service = Service { name: "logs", host: "logs", target: "Logs_20140328" };
pub const ECR: Service =
    Service { name: "ecr", host: "api.ecr", target: "AmazonEC2ContainerRegistry_V20150921" };
const EC2: Service = Service { name: "ec2", host: "ec2", target: "" };

pub struct Signed<'a> {
    sdk: &'a SdkConfig,
    network: Network,
    /// The credentials are cached here, because the provider does not cache them and may run a program or call SSO.
    credentials: OnceCell<aws_credential_types::Credentials>,
}

impl<'a> Signed<'a> {
    pub fn new(sdk: &'a SdkConfig) -> Self {
        Self { sdk, network: Network::default(), credentials: OnceCell::new() }
    }

    pub fn region(&self) -> &str {
        self.sdk.region().map_or("", AsRef::as_ref)
    }

    pub async fn json(&self, service: &Service, action: &str, input: &Value) -> Result<Value> {
        let target = format!("{}.{action}", service.target);
        let headers = [("content-type", "application/x-amz-json-1.1"), ("x-amz-target", &target)];
        let reply = self.post(service, action, &headers, input.to_string()).await?;
        serde_json::from_slice(&reply).with_context(|| format!("cannot read the reply to {action}"))
    }

    pub async fn ec2<T: DeserializeOwned>(&self, action: &str, parameters: &[(String, String)]) -> Result<T> {
        let form = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("Action", action), ("Version", "2016-11-15")])
            .extend_pairs(parameters)
            .finish();
        let reply =
            self.post(&EC2, action, &[("content-type", "application/x-www-form-urlencoded")], form).await?;
        quick_xml::de::from_reader(&*reply).with_context(|| format!("cannot read the reply to {action}"))
    }

    async fn post(
        &self,
        service: &Service,
        action: &str,
        headers: &[(&str, &str)],
        body: String,
    ) -> Result<Bytes> {
        let domain = if self.region().starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let usual = format!("https://{}.{}.{domain}/", service.host, self.region());
        let url = self.sdk.endpoint_url().unwrap_or(&usual);

        let provider = self.sdk.credentials_provider().context("found no AWS credentials")?;
        let identity =
            self.credentials.get_or_try_init(|| provider.provide_credentials()).await?.clone().into();
        let signing = v4::SigningParams::builder()
            .identity(&identity)
            .region(self.region())
            .name(service.name)
            .time(SystemTime::now())
            .settings(SigningSettings::default())
            .build()?;
        let signable =
            SignableRequest::new("POST", url, headers.iter().copied(), SignableBody::Bytes(body.as_bytes()))?;
        let (signature, _) = sign(signable, &signing.into())?.into_parts();
        let all_headers = headers.iter().copied().chain(signature.headers());
        let request =
            all_headers.fold(http::Request::post(url), |request, (name, value)| request.header(name, value));

        let failed =
            |why: &str| CallError::new(Failure::Unknown, format!("{}:{action}", service.name), url, why);
        let sent = tokio::time::timeout(seconds(20), self.network.send(request.body(body.into())?)).await;
        let reply = sent.map_err(|_| failed("no answer in 20s"))?.map_err(|why| failed(&why.to_string()))?;
        if reply.status().is_success() {
            return Ok(reply.into_body());
        }
        let request_id = reply.headers().get("x-amzn-requestid").and_then(|id| id.to_str().ok());
        let text = String::from_utf8_lossy(reply.body());
        // EC2's XML opens with more boilerplate than an error has room for.
        let text = text.split_once("<Error>").map_or(&*text, |(_, error)| error);
        Err(failed(text).answered(reply.status().as_u16(), request_id).into())
    }
}
