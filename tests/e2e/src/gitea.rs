//! A real, throw-away Gitea on loopback, driven as its users would drive it.
//!
//! Every action panics with the server's reply when it is refused.

mod api;
mod server;
mod web;

pub use api::{Job, Runner, Visibility};
pub use server::{Gitea, Options};

/// The site administrator, who owns everything the harness creates.
pub const ADMIN: &str = "ci-admin";
const PASSWORD: &str = "test-password-1";

async fn send(request: reqwest::RequestBuilder) -> reqwest::Response {
    let response = request.send().await.expect("Gitea answers");
    let status = response.status();
    let url = response.url().clone();
    if status.is_client_error() || status.is_server_error() {
        panic!("{url} answered {status}: {}", response.text().await.unwrap_or_default());
    }
    response
}
