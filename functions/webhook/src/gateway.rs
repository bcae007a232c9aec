//! The events of an HTTP API, a REST API and a function URL, and a response that suits all three.

use std::collections::BTreeMap;

use aws_lambda_events::apigw::ApiGatewayProxyResponse;
use base64::Engine as _;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use muster_engine::webhook::delivery::Delivery;
use muster_engine::{Answer, Engine};
use serde::Deserialize;

/// The few fields that the three formats share.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    #[serde(alias = "rawPath")]
    path: String,
    headers: Option<BTreeMap<String, String>>,
    body: Option<String>,
    #[serde(default)]
    is_base64_encoded: bool,
}

impl Request {
    pub async fn deliver_to(self, engine: &Engine) -> Answer {
        let headers = self.headers.into_iter().flatten();
        let headers: HeaderMap = headers
            .filter_map(|(name, value)| Some((name.try_into().ok()?, value.try_into().ok()?)))
            .collect();
        let body = self.body.unwrap_or_default();
        let body = if self.is_base64_encoded {
            base64::engine::general_purpose::STANDARD.decode(body)
        } else {
            Ok(body.into_bytes())
        };
        match body {
            Ok(body) => engine.receive(&self.path, Delivery { headers: &headers, body: &body }).await,
            Err(_) => Answer::rejected(StatusCode::BAD_REQUEST, "the body is marked as base64 and is not"),
        }
    }
}

pub fn response(answer: &Answer) -> ApiGatewayProxyResponse {
    let mut response = ApiGatewayProxyResponse::default();
    response.status_code = answer.status.as_u16().into();
    response.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.body = Some(answer.body().into());
    response
}
