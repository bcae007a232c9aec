//! An instance is one process of a function, with the Runtime API that it talks to.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{self, DefaultBodyLimit, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bytes::Bytes;
use http::StatusCode;
use jiff::Timestamp;
use nix::sys::signal::Signal;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::{Config, Failure, MAX_PAYLOAD};
use crate::aws::process::Process;
use crate::aws::{REGION, arn, unique_id, variables};
use crate::serve::Server;

const INIT_LIMIT: Duration = Duration::from_secs(10);

/// A channel for a result and the time it was given, since the receiver may be scheduled much later.
pub type Answer = oneshot::Sender<(Result<Value, Failure>, Instant)>;

/// A message that the process sends to the Runtime API.
enum Message {
    Next(oneshot::Sender<Response>),
    Result { request_id: String, result: Result<Value, Failure>, at: Instant },
    InitError(Value),
}

pub struct Instance {
    process: Process,
    messages: mpsc::UnboundedReceiver<Message>,
    /// The channel that answers the process's open request for the next event.
    waiting: Option<oneshot::Sender<Response>>,
    _api: Server,
}

impl Instance {
    pub fn start(config: &Config, directory: &Path, log: &File) -> io::Result<Self> {
        let (sender, messages) = mpsc::unbounded_channel();
        let api = Server::start(runtime_api(sender));
        let mut environment = config.environment.clone();
        environment.extend(variables([
            ("AWS_LAMBDA_RUNTIME_API", &api.addr().to_string()),
            ("AWS_LAMBDA_FUNCTION_NAME", &config.name),
            ("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST"),
            ("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", &config.memory_mb.to_string()),
            ("AWS_LAMBDA_INITIALIZATION_TYPE", "on-demand"),
            ("AWS_LAMBDA_LOG_GROUP_NAME", &format!("/aws/lambda/{}", config.name)),
            ("AWS_LAMBDA_LOG_STREAM_NAME", &unique_id()),
            ("AWS_REGION", REGION),
            ("AWS_DEFAULT_REGION", REGION),
        ]));
        let process = Process::spawn(&config.program, &config.arguments, &environment, directory, log)?;
        Ok(Self { process, messages, waiting: None, _api: api })
    }

    pub fn peak_rss(&self) -> Option<u64> {
        self.process.peak_rss()
    }

    /// Runs one invocation, until the process asks for the next. An instance that fails cannot be reused.
    pub async fn serve(
        &mut self,
        config: &Config,
        payload: Bytes,
        answer: &mut Option<Answer>,
    ) -> Result<(), Failure> {
        let waiting = match self.waiting.take() {
            Some(waiting) => waiting,
            None => self.until_next(INIT_LIMIT, "", &mut None).await?,
        };
        let request_id = unique_id();
        let headers = [
            ("content-type", "application/json".to_owned()),
            ("lambda-runtime-aws-request-id", request_id.clone()),
            ("lambda-runtime-deadline-ms", (Timestamp::now() + config.timeout).as_millisecond().to_string()),
            ("lambda-runtime-invoked-function-arn", arn("lambda", &format!("function:{}", config.name))),
        ];
        self.process.signal(Signal::SIGCONT);
        // The send fails only if the process has died, which the wait below reports.
        let _ = waiting.send((headers, payload).into_response());
        self.waiting = Some(self.until_next(config.timeout, &request_id, answer).await?);
        if answer.is_some() {
            return Err(Failure::Refused("the function asked for the next event without answering".into()));
        }
        // Lambda freezes an instance between events, so work left in the background stalls.
        self.process.signal(Signal::SIGSTOP);
        Ok(())
    }

    async fn until_next(
        &mut self,
        limit: Duration,
        current: &str,
        answer: &mut Option<Answer>,
    ) -> Result<oneshot::Sender<Response>, Failure> {
        let next = async {
            loop {
                let message = tokio::select! {
                    biased;
                    Some(message) = self.messages.recv() => message,
                    code = self.process.wait() => {
                        let code = code.map_err(|error| Failure::Refused(error.to_string()))?;
                        return Err(Failure::Exited(code));
                    }
                };
                match message {
                    Message::Next(waiting) => return Ok(waiting),
                    Message::InitError(error) => return Err(Failure::Error(error)),
                    Message::Result { request_id, result, at } => {
                        let answer = answer.take_if(|_| request_id == current).ok_or_else(|| {
                            Failure::Refused(format!("the function answered {request_id}, which is not open"))
                        })?;
                        // The caller may have stopped waiting.
                        let _ = answer.send((result, at));
                    }
                }
            }
        };
        timeout(limit, next).await.unwrap_or(Err(Failure::TimedOut))
    }
}

type Messages = State<mpsc::UnboundedSender<Message>>;
type RequestId = extract::Path<String>;

fn runtime_api(messages: mpsc::UnboundedSender<Message>) -> Router {
    let accept_result = |messages: Messages, id: RequestId, result| {
        accept(&messages, Message::Result { request_id: id.0, at: Instant::now(), result })
    };
    let response = async move |messages, id, body: Bytes| accept_result(messages, id, Ok(document(&body)));
    let error = async move |messages, id, body: Bytes| {
        accept_result(messages, id, Err(Failure::Error(document(&body))))
    };
    let init_error =
        async |messages: Messages, body: Bytes| accept(&messages, Message::InitError(document(&body)));
    Router::new()
        .route("/2018-06-01/runtime/invocation/next", get(next))
        .route("/2018-06-01/runtime/invocation/{id}/response", post(response))
        .route("/2018-06-01/runtime/invocation/{id}/error", post(error))
        .route("/2018-06-01/runtime/init/error", post(init_error))
        .layer(DefaultBodyLimit::max(MAX_PAYLOAD))
        .with_state(messages)
}

async fn next(messages: Messages) -> Response {
    let (waiting, event) = oneshot::channel();
    accept(&messages, Message::Next(waiting));
    event.await.unwrap_or_else(|_| StatusCode::GONE.into_response())
}

fn accept(messages: &Messages, message: Message) -> StatusCode {
    messages.send(message).map_or(StatusCode::GONE, |()| StatusCode::ACCEPTED)
}

/// Parses a body as JSON. Lambda passes on any bytes, so a body that is not JSON becomes a string.
fn document(body: &[u8]) -> Value {
    serde_json::from_slice(body).unwrap_or_else(|_| String::from_utf8_lossy(body).into())
}
