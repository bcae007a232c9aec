//! This module serves a [`Forge`] on a loopback port, in real time.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::Router;
use bytes::Bytes;
use http::request::Parts;
use http::{Method, Request, Response, StatusCode};
use jiff::Timestamp;

use super::{Forge, Kind};
use crate::faults::{Fault, Faults};
use crate::serve::{Server, play, taking};

const MAX_POLL_TIME: Duration = Duration::from_secs(50);

/// A forge that is served over HTTP. Dropping the server closes its port.
pub struct ForgeServer {
    url: String,
    shared: Shared,
    _server: Server,
}

#[derive(Clone, Debug)]
pub struct LoggedRequest {
    /// The request arrived at this time.
    pub at: Timestamp,
    pub method: Method,
    /// The path includes the query.
    pub path: String,
    pub authorization: Option<String>,
    /// The status is `None` if no answer has been given: the request hangs, or its reply was lost.
    pub status: Option<StatusCode>,
}

type Hook = Box<dyn FnOnce(&mut Forge, Timestamp) + Send>;

struct State {
    forge: Forge,
    registration_latency: Duration,
    log: Option<Vec<LoggedRequest>>,
    hooks: Vec<(String, Hook)>,
}

#[derive(Clone)]
struct Shared {
    state: Arc<Mutex<State>>,
    faults: Faults,
}

impl ForgeServer {
    pub fn start(forge: Forge) -> Self {
        Self::start_with(forge, Router::new())
    }

    /// Serves the forge together with `routes`. The forge's base URL moves to the new port and keeps its
    /// path. GitHub answers below `/api/v3`, as Enterprise Server does.
    pub fn start_with(forge: Forge, routes: Router) -> Self {
        let root_path = forge.settings.base_path().trim_end_matches("/api/v3").to_owned();
        let api_path = if forge.kind() == Kind::GitHub { "/api/v3" } else { "" };
        let state = State { forge, registration_latency: Duration::ZERO, log: None, hooks: Vec::new() };
        let shared = Shared { state: Arc::new(Mutex::new(state)), faults: Faults::default() };
        let server = Server::start_with(|address| {
            shared.lock().forge.settings.base_url = format!("http://{address}{root_path}{api_path}");
            let shared = shared.clone();
            routes.fallback(move |parts: Parts, body: Bytes| shared.serve(Request::from_parts(parts, body)))
        });
        Self { url: server.url() + &root_path, shared, _server: server }
    }

    /// Returns the forge's URL as its users know it, without `/api/v3` or `/api/v1`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Returns the faults to inject. They match descriptions of the form `GET /path?query`.
    pub fn faults(&self) -> &Faults {
        &self.shared.faults
    }

    /// Runs `action` on the forge, passing it the current time.
    pub fn with<T>(&self, action: impl FnOnce(&mut Forge, Timestamp) -> T) -> T {
        action(&mut self.shared.lock().forge, Timestamp::now())
    }

    /// Runs `action` once, just before the next call whose description contains `needle`.
    pub fn before(
        &self,
        needle: impl Into<String>,
        action: impl FnOnce(&mut Forge, Timestamp) + Send + 'static,
    ) {
        self.shared.lock().hooks.push((needle.into(), Box::new(action)));
    }

    /// Makes `generate-jitconfig` and `Register` take this long.
    pub fn set_registration_latency(&self, latency: Duration) {
        self.shared.lock().registration_latency = latency;
    }

    /// Keeps a log of requests from now on.
    pub fn log_requests(&self) {
        self.shared.lock().log.get_or_insert_default();
    }

    /// # Panics
    /// Panics unless [`log_requests`](Self::log_requests) came first, so that no test trusts an empty log.
    pub fn requests(&self) -> Vec<LoggedRequest> {
        self.shared.lock().log.clone().expect("call log_requests before reading the log")
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.state)
    }

    async fn serve(self, request: Request<Bytes>) -> axum::response::Response {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let description = format!("{} {path}", request.method());
        let entry = self.lock().log.as_mut().map(|log| {
            let authorization = request.headers().get("authorization").and_then(|value| value.to_str().ok());
            log.push(LoggedRequest {
                at: Timestamp::now(),
                method: request.method().clone(),
                path: path.to_owned(),
                authorization: authorization.map(str::to_owned),
                status: None,
            });
            log.len() - 1
        });
        let fault = self.faults.take(&description);
        let lost = matches!(fault, Some(Fault::LoseReply));
        let registers = description.ends_with("/generate-jitconfig") || description.ends_with("/Register");
        let latency = if registers { self.lock().registration_latency } else { Duration::ZERO };
        let response = play(fault, taking(latency, self.answer_in_time(&description, &request))).await;
        if let (Some(entry), Some(log), false) = (entry, self.lock().log.as_mut(), lost) {
            log[entry].status = Some(response.status());
        }
        response
    }

    /// Answers a request. An empty poll is held open, as on GitHub, or the runner would ask again at once.
    async fn answer_in_time(&self, description: &str, request: &Request<Bytes>) -> Response<Bytes> {
        let is_poll = request.uri().path().ends_with("/message");
        let deadline = Instant::now() + MAX_POLL_TIME;
        loop {
            let response = self.answer(description, request);
            if !is_poll || response.status() != StatusCode::ACCEPTED || Instant::now() >= deadline {
                return response;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    fn answer(&self, description: &str, request: &Request<Bytes>) -> Response<Bytes> {
        let State { forge, hooks, .. } = &mut *self.lock();
        let now = Timestamp::now();
        for (_, hook) in hooks.extract_if(.., |(needle, _)| description.contains(needle.as_str())) {
            hook(forge, now);
        }
        forge.handle(request, now)
    }
}
