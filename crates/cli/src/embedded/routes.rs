//! The HTTP routes, in API Gateway's place.

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bytes::Bytes;
use http::{HeaderMap, StatusCode, Uri, header};
use muster_engine::webhook::delivery::MAX_BODY_BYTES;

use super::Embedded;

impl Embedded {
    /// Returns the router. It must be served with `ConnectInfo<SocketAddr>`, or `/operator` refuses everybody.
    pub fn router(&self) -> Router {
        Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/operator", post(super::operator::handle))
            // Every other POST goes to the engine, whose refusal of a wrong path says what the right one is.
            .fallback(post(webhook))
            .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
            .with_state(self.clone())
    }
}

async fn webhook(State(muster): State<Embedded>, uri: Uri, headers: HeaderMap, body: Bytes) -> Response {
    match muster.deliver(uri.path().into(), headers, body).await {
        Some(answer) => {
            (answer.status, [(header::CONTENT_TYPE, "application/json")], answer.body()).into_response()
        }
        None => StatusCode::BAD_GATEWAY.into_response(),
    }
}
