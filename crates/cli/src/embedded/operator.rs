//! The operator endpoint. It can pause everything and delete runners, and has no login, so it stays on this machine.

use std::net::{IpAddr, SocketAddr};

use axum::Json;
use axum::extract::{ConnectInfo, State};
use axum::response::{IntoResponse, Response};
use http::uri::Authority;
use http::{HeaderMap, StatusCode, header};
use muster_engine::operator;
use serde_json::Value;
use tokio::sync::oneshot;

use super::Embedded;

impl Embedded {
    /// Answers an operator's request. Returns `None` if the invocation died before it answered.
    pub async fn operate(&self, request: Value) -> Option<operator::Response> {
        let (reply, answer) = oneshot::channel();
        self.invoke(|engine, _| async move { drop(reply.send(engine.operate(&request).await)) });
        answer.await.ok()
    }
}

/// Handles `POST /operator`. The `Json` extractor requires the JSON content type, which a form on a web page cannot
/// send.
pub(super) async fn handle(
    State(muster): State<Embedded>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
    Json(request): Json<Value>,
) -> Response {
    if !is_from_this_machine(peer.ip(), &headers) {
        return (
            StatusCode::FORBIDDEN,
            "operator commands are taken only from this machine, at a loopback address\n",
        )
            .into_response();
    }
    muster
        .operate(request)
        .await
        .map_or(StatusCode::BAD_GATEWAY.into_response(), |answer| Json(answer).into_response())
}

/// Whether the request comes directly from the local machine. A tunnel or proxy that brings webhooks in is a loopback
/// peer too, so it is recognised by its headers.
fn is_from_this_machine(peer: IpAddr, headers: &HeaderMap) -> bool {
    let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let named_locally = host.is_some_and(|host| {
        let address = host.host().trim_matches(['[', ']']).parse::<IpAddr>();
        address
            .map_or(host.host() == "localhost", |address| address.is_loopback() || address.is_unspecified())
    });
    let relayed =
        ["forwarded", "x-forwarded-for", "x-real-ip", "via"].iter().any(|name| headers.contains_key(*name));
    peer.to_canonical().is_loopback() && named_locally && !relayed
}
