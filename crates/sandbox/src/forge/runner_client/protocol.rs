//! A runner's calls to its forge, in Gitea's Connect protocol or in the GitHub stand-in's own protocol.

use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::forge::{Conclusion, Credential, Kind};

pub struct Session {
    client: reqwest::Client,
    credential: Credential,
}

#[derive(Clone)]
pub struct Task {
    pub id: String,
    pub name: String,
    pub repository: String,
}

pub enum CallError {
    Gone,
    Failed(String),
}

impl<E: std::error::Error + Send + Sync + 'static> From<E> for CallError {
    fn from(error: E) -> Self {
        Self::Failed(format!("{:#}", anyhow::Error::new(error)))
    }
}

impl Session {
    pub async fn connect(credential: Credential) -> Result<Self, CallError> {
        // Loopback needs no proxy and no certificates, which are slow to load.
        let client =
            reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(Duration::from_secs(30));
        let session = Self { client: client.build()?, credential };
        let declaration = json!({ "version": "stand-in", "labels": session.credential.label_names() });
        match session.kind() {
            Kind::GitHub => session.call("heartbeat", Value::Null).await?,
            Kind::Gitea => session.call("Declare", declaration).await?,
        };
        Ok(session)
    }

    pub fn kind(&self) -> Kind {
        self.credential.kind
    }

    pub async fn fetch(&self) -> Result<Option<Task>, CallError> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        Ok(match self.kind() {
            Kind::GitHub => {
                let reply = self.call("fetch", Value::Null).await?;
                reply.get("job").filter(|job| job.is_object()).map(|job| Task {
                    id: job["id"].to_string(),
                    name: text(&job["name"]),
                    repository: text(&job["repository"]),
                })
            }
            Kind::Gitea => {
                // Version 0 makes the server search its queue every time.
                let reply = self.call("FetchTask", json!({ "tasksVersion": "0" })).await?;
                reply.get("task").map(|task| Task {
                    id: text(&task["id"]),
                    name: text(&task["context"]["job"]),
                    repository: text(&task["context"]["repository"]),
                })
            }
        })
    }

    pub async fn heartbeat(&self, task: &Task) -> Result<(), CallError> {
        match self.kind() {
            Kind::GitHub => self.call("heartbeat", Value::Null).await.map(drop),
            Kind::Gitea => self.call("UpdateTask", json!({ "state": { "id": task.id } })).await.map(drop),
        }
    }

    pub async fn finish(&self, task: &Task, conclusion: Conclusion) -> Result<(), CallError> {
        if self.kind() == Kind::GitHub {
            return self.call(conclusion.as_str(), Value::Null).await.map(drop);
        }
        // The log is closed first, because reporting the result deletes an ephemeral runner. The forge
        // refuses to close a log twice, so an error is ignored and the result is still sent.
        let now = Timestamp::now();
        let rows = [json!({ "time": now, "content": "The stand-in runner runs no steps." })];
        let log = json!({ "taskId": task.id, "index": "0", "rows": rows, "noMore": true });
        let _ = self.call("UpdateLog", log).await;
        let result = format!("RESULT_{}", conclusion.as_str().to_ascii_uppercase());
        let state = json!({ "id": task.id, "result": result, "stoppedAt": now });
        self.call("UpdateTask", json!({ "state": state })).await.map(drop)
    }

    async fn call(&self, method: &str, body: Value) -> Result<Value, CallError> {
        let Credential { address, uuid, token, .. } = &self.credential;
        let service = match self.kind() {
            Kind::GitHub => "_runner",
            Kind::Gitea => "api/actions/runner.v1.RunnerService",
        };
        let url = format!("{}/{service}/{method}", address.trim_end_matches('/'));
        let request = self.client.post(&url).header("x-runner-uuid", uuid).header("x-runner-token", token);
        let response = request.json(&body).send().await?;
        let status = response.status();
        let text = response.text().await?;
        if status.is_success() {
            Ok(serde_json::from_str(&text)?)
        } else if status == StatusCode::GONE || text.contains("unregistered runner") {
            Err(CallError::Gone)
        } else {
            Err(CallError::Failed(format!("POST {url} answered {status}: {text:.200}")))
        }
    }
}
