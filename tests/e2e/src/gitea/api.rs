//! What a user does through the REST API.
//!
//! A `repo` is `OWNER/NAME`. A `scope` is `repos/OWNER/NAME`, `orgs/NAME` or `admin`.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Method, RequestBuilder};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{ADMIN, Gitea, PASSWORD, send};
use crate::world::eventually;

#[derive(Clone, Copy, PartialEq)]
pub enum Visibility {
    Private,
    Public,
}

#[derive(Debug, Deserialize)]
pub struct Job {
    pub id: u64,
    pub name: String,
    pub status: String,
    pub conclusion: Option<String>,
    pub runner_name: Option<String>,
    pub run_attempt: u32,
    pub html_url: String,
}

#[derive(Debug, Deserialize)]
pub struct Runner {
    pub id: u64,
    pub name: String,
    pub status: String,
    pub busy: bool,
}

impl Gitea {
    /// Returns the administrator's request to `/api/v1/{path}`, for calls that have no method here.
    pub fn api(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}/api/v1/{path}", self.url())).bearer_auth(self.token())
    }

    pub async fn get(&self, path: &str) -> Value {
        json_reply(self.api(Method::GET, path)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Value {
        json_reply(self.api(Method::POST, path).json(&body)).await
    }

    pub async fn create_org(&self, name: &str) {
        self.post("orgs", json!({"username": name})).await;
    }

    /// Creates a repository in an existing organisation.
    pub async fn create_repo(&self, repo: &str, visibility: Visibility) {
        let (org, name) = repo.split_once('/').expect("a repository is OWNER/NAME");
        let private = visibility == Visibility::Private;
        let body = json!({"name": name, "private": private, "auto_init": true});
        self.post(&format!("orgs/{org}/repos"), body).await;
    }

    /// Creates a token for the administrator, with scopes such as `read:repository`.
    pub async fn create_token(&self, scopes: &[&str]) -> String {
        let request = self
            .http
            .post(format!("{}/api/v1/users/{ADMIN}/tokens", self.url()))
            .basic_auth(ADMIN, Some(PASSWORD))
            .json(&json!({"name": unique_name(), "scopes": scopes}));
        text(&json_reply(request).await["sha1"])
    }

    /// Adds an active JSON webhook and returns its id.
    pub async fn add_hook(&self, scope: &str, url: &str, secret: &str, events: &[&str]) -> u64 {
        let mut config = json!({"url": url, "secret": secret, "content_type": "json"});
        if scope == "admin" {
            config["is_system_webhook"] = "true".into();
        }
        let body = json!({"type": "gitea", "active": true, "events": events, "config": config});
        self.post(&format!("{scope}/hooks"), body).await["id"].as_u64().unwrap()
    }

    pub async fn hooks(&self, scope: &str) -> Vec<Value> {
        self.list(&format!("{scope}/hooks"), "").await
    }

    /// Commits a new `on: push` workflow and returns the id of its run.
    ///
    /// Every workflow pushed earlier is triggered again, and Gitea cancels its unfinished run. Use one
    /// repository for each push, unless the test is about that behaviour.
    pub async fn push_workflow(&self, repo: &str, yaml: &str) -> u64 {
        let file = format!("{}.yml", unique_name());
        let body = json!({"content": BASE64_STANDARD.encode(yaml), "message": "Add a workflow"});
        let pushed = self.post(&format!("repos/{repo}/contents/.gitea/workflows/{file}"), body).await;
        let runs = format!("repos/{repo}/actions/runs?head_sha={}", text(&pushed["commit"]["sha"]));
        eventually(async || {
            let reply = self.get(&runs).await;
            let mut runs = reply["workflow_runs"].as_array()?.iter();
            runs.find(|run| text(&run["path"]).starts_with(&file))?["id"].as_u64()
        })
        .await
        .expect("the pushed workflow has a run")
    }

    /// Pushes a matrix of `jobs` jobs that ask for `labels`, and returns the id of its run.
    pub async fn push_matrix(&self, repo: &str, jobs: usize, labels: &[&str]) -> u64 {
        let shards: Vec<_> = (1..=jobs).collect();
        let yaml = format!(
            "on: push
jobs:
  shard:
    runs-on: {labels:?}
    strategy:
      matrix:
        index: {shards:?}
    steps:
      - run: echo ${{{{ matrix.index }}}}
"
        );
        self.push_workflow(repo, &yaml).await
    }

    /// Returns every job of a run, in the order of their ids.
    pub async fn jobs(&self, repo: &str, run: u64) -> Vec<Job> {
        let mut jobs: Vec<Job> = self.list(&format!("repos/{repo}/actions/runs/{run}/jobs"), "/jobs").await;
        jobs.sort_by_key(|job| job.id);
        jobs
    }

    /// Returns the runners of a scope. `admin` lists the runners of every scope.
    pub async fn runners(&self, scope: &str) -> Vec<Runner> {
        self.list(&format!("{scope}/actions/runners"), "/runners").await
    }

    /// Registers ephemeral runners that never connect.
    pub async fn register_offline_runners(
        &self,
        scope: &str,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) {
        let reply = self.post(&format!("{scope}/actions/runners/registration-token"), json!({})).await;
        let url = format!("{}/api/actions/runner.v1.RunnerService/Register", self.url());
        for name in names {
            let body = json!({"name": name.as_ref(), "token": reply["token"], "ephemeral": true, "labels": ["offline"]});
            send(self.http.post(&url).json(&body)).await;
        }
    }

    /// Reads pages until one is empty, or repeats, since `admin/hooks` ignores `page`.
    /// `pointer` locates the items in a page.
    async fn list<T: DeserializeOwned>(&self, path: &str, pointer: &str) -> Vec<T> {
        let mut all = Vec::new();
        let mut previous = Value::Null;
        for page in 1.. {
            let reply = self.get(&format!("{path}?page={page}&limit=50")).await;
            let list = reply.pointer(pointer).expect("a list");
            let items = Vec::<T>::deserialize(list).unwrap();
            // Pages are compared by id, because a hook's events come in a new order each time.
            if items.is_empty() || list[0]["id"] == previous {
                break;
            }
            all.extend(items);
            previous = list[0]["id"].clone();
        }
        all
    }
}

async fn json_reply(request: RequestBuilder) -> Value {
    send(request).await.json().await.expect("Gitea answers with JSON")
}

fn text(value: &Value) -> String {
    value.as_str().expect("a string").to_owned()
}

fn unique_name() -> String {
    format!("test-{:016x}", fastrand::u64(..))
}
