//! This module wraps an HTTP request in the event that each gateway hands to a function.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::aws::{ACCOUNT, REGION, unique_id};

const API_ID: &str = "a1b2c3d4e5";
const SOURCE_IP: &str = "192.0.2.1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gateway {
    /// An HTTP API sends payload format 2.0.
    HttpApi,
    /// A REST API sends payload format 1.0, here on the stage `prod`.
    RestApi,
    FunctionUrl,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// Bytes that are not UTF-8 are replaced, as a gateway does.
    Plain,
    Base64,
}

type Headers<'a> = BTreeMap<String, Vec<&'a str>>;

impl Gateway {
    pub const ALL: [Self; 3] = [Self::HttpApi, Self::RestApi, Self::FunctionUrl];

    /// Returns the event for a POST to `path`.
    pub fn post(
        self,
        path: &str,
        headers: &[(impl AsRef<str>, impl AsRef<str>)],
        body: &[u8],
        encoding: Encoding,
    ) -> Value {
        let mut grouped = Headers::new();
        for (name, value) in headers {
            let name =
                if self == Self::RestApi { name.as_ref().to_owned() } else { name.as_ref().to_lowercase() };
            grouped.entry(name).or_default().push(value.as_ref());
        }
        let mut event = match self {
            Self::RestApi => version_1(path, &grouped),
            Self::HttpApi => version_2(path, &grouped, &format!("POST {path}"), &api_domain()),
            Self::FunctionUrl => {
                version_2(path, &grouped, "$default", &format!("{API_ID}.lambda-url.{REGION}.on.aws"))
            }
        };
        event["isBase64Encoded"] = (encoding == Encoding::Base64).into();
        event["body"] = match encoding {
            Encoding::Plain => String::from_utf8_lossy(body).into(),
            Encoding::Base64 => STANDARD.encode(body).into(),
        };
        event
    }
}

fn version_1(path: &str, headers: &Headers) -> Value {
    let now = Timestamp::now();
    json!({
        "resource": path,
        "path": path,
        "httpMethod": "POST",
        "headers": headers.iter().map(|(name, values)| (name, values.last().copied())).collect::<Value>(),
        "multiValueHeaders": headers,
        "queryStringParameters": null,
        "multiValueQueryStringParameters": null,
        "pathParameters": null,
        "stageVariables": null,
        "requestContext": {
            "accountId": ACCOUNT,
            "apiId": API_ID,
            "domainName": api_domain(),
            "domainPrefix": API_ID,
            "httpMethod": "POST",
            "identity": { "sourceIp": SOURCE_IP },
            "path": format!("/prod{path}"),
            "protocol": "HTTP/1.1",
            "requestId": unique_id(),
            "requestTime": log_time(now),
            "requestTimeEpoch": now.as_millisecond(),
            "resourcePath": path,
            "stage": "prod",
        },
    })
}

fn version_2(path: &str, headers: &Headers, route: &str, domain: &str) -> Value {
    let now = Timestamp::now();
    let user_agent = headers.get("user-agent").map(|values| values.join(",")).unwrap_or_default();
    json!({
        "version": "2.0",
        "routeKey": route,
        "rawPath": path,
        "rawQueryString": "",
        "headers": headers.iter().map(|(name, values)| (name, values.join(","))).collect::<Value>(),
        "requestContext": {
            "accountId": ACCOUNT,
            "apiId": API_ID,
            "domainName": domain,
            "domainPrefix": API_ID,
            "http": {
                "method": "POST",
                "path": path,
                "protocol": "HTTP/1.1",
                "sourceIp": SOURCE_IP,
                "userAgent": user_agent,
            },
            "requestId": unique_id(),
            "routeKey": route,
            "stage": "$default",
            "time": log_time(now),
            "timeEpoch": now.as_millisecond(),
        },
    })
}

fn api_domain() -> String {
    format!("{API_ID}.execute-api.{REGION}.amazonaws.com")
}

fn log_time(time: Timestamp) -> String {
    time.strftime("%d/%b/%Y:%H:%M:%S +0000").to_string()
}
