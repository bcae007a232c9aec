//! What GitHub's real runner needs in order to run here and talk to loopback only.

use std::sync::{Arc, Mutex};

use axum::Router;
use http::{Method, StatusCode, Uri};
use muster_sandbox::serve::Server;

/// The runner's proxy for every host but `127.0.0.1`. It forwards nothing.
pub struct Proxy {
    server: Server,
    refused: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    /// Starts the proxy, which needs a Tokio runtime.
    pub fn start() -> Self {
        let refused = Arc::new(Mutex::new(Vec::new()));
        let log = refused.clone();
        let server = Server::start(Router::new().fallback(async move |method: Method, uri: Uri| {
            log.lock().unwrap().push(format!("{method} {uri}"));
            StatusCode::FORBIDDEN
        }));
        Self { server, refused }
    }

    /// Returns the variables to start the runner with, in place of those that GitHub's image sets.
    pub fn environment(&self) -> [(&'static str, String); 5] {
        [
            ("http_proxy", self.server.url()),
            ("https_proxy", self.server.url()),
            ("no_proxy", "127.0.0.1".into()),
            ("DOTNET_SYSTEM_GLOBALIZATION_INVARIANT", "1".into()),
            // GitHub's image sets this too.
            ("ACTIONS_RUNNER_PRINT_LOG_TO_STDOUT", "1".into()),
        ]
    }

    /// Returns the requests that were meant for other hosts.
    pub fn refused(&self) -> Vec<String> {
        self.refused.lock().unwrap().clone()
    }
}
