//! The GitHub stand-in, extended for Muster's set-up with hooks, an App's settings and the manifest flow.

mod hooks;
mod manifest;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use bytes::Bytes;
use http::request::Parts;
use http::{Request, StatusCode};
use muster_sandbox::forge::{Forge, ForgeServer};
use serde_json::{Value, json};

use crate::world::AppKey;

type Answer<T = Json<Value>> = Result<T, (StatusCode, Json<Value>)>;

/// What people have set, in the API's shapes. Tests change it through [`GithubSite::edit`].
#[derive(Default)]
pub struct Settings {
    /// The hooks of each `repos/OWNER/NAME` or `orgs/NAME`, with their secrets in clear.
    pub hooks: BTreeMap<String, Vec<Value>>,
    /// The App's webhook, or `None` while it is off.
    pub app_hook: Option<Value>,
    /// Fields of the App and of its installations that differ from the sandbox's.
    pub app: Value,
    pub installation: Value,
    /// The deliveries that are listed for any hook, newest first.
    pub deliveries: Vec<Value>,
    /// When each runner version can no longer register.
    pub runner_ends: BTreeMap<String, jiff::Timestamp>,
    /// The last manifest that was posted, and the organisation that it was posted to.
    pub manifest: Option<(Value, Option<String>)>,
    /// Whether `/meta` answers 502.
    pub meta_is_down: bool,
    /// The code that can be exchanged, once, for the new App's key.
    code: Option<String>,
}

pub struct GithubSite {
    pub forge: Arc<ForgeServer>,
    site: Arc<Site>,
}

#[derive(Default)]
struct Site {
    forge: OnceLock<Weak<ForgeServer>>,
    settings: Mutex<Settings>,
}

impl GithubSite {
    pub fn with_repos(repos: &[&str]) -> Self {
        let site = Arc::<Site>::default();
        let api = Router::new()
            .route("/meta", get(meta))
            .route("/app", get(app))
            .route("/app/installations", get(installations))
            .route("/orgs/{org}", get(organisation))
            .route("/orgs/{org}/actions/runners/deprecations/{version}", get(deprecation))
            .route("/repos/{owner}/{repo}/actions/runners/deprecations/{version}", get(deprecation))
            .merge(hooks::routes());
        let routes = Router::new().nest("/api/v3", api).merge(manifest::routes()).with_state(site.clone());
        let mut forge = Forge::github();
        repos.iter().for_each(|&repo| _ = forge.add_repo(repo));
        let forge = Arc::new(ForgeServer::start_with(forge, routes));
        site.forge.set(Arc::downgrade(&forge)).unwrap();
        Self { forge, site }
    }

    pub fn edit<T>(&self, change: impl FnOnce(&mut Settings) -> T) -> T {
        change(&mut self.site.settings.lock().unwrap())
    }

    /// Adds an App as if made by hand, with the key [`AppKey::shared`], and installs it on `owner`.
    pub fn add_app(&self, owner: &str, webhook_url: &str) {
        self.edit(|settings| settings.app_hook = Some(json!({"url": webhook_url, "content_type": "form"})));
        self.forge.with(|forge, _| {
            forge.settings.app = Some(AppKey::shared().public());
            forge.install_app(owner);
        });
    }
}

impl Site {
    fn forge(&self) -> Arc<ForgeServer> {
        self.forge.get().unwrap().upgrade().expect("the server is running")
    }

    fn settings(&self) -> std::sync::MutexGuard<'_, Settings> {
        self.settings.lock().unwrap()
    }

    /// Returns the sandbox's answer to a GET of `path` with the credentials in `head`, which checks them.
    fn read(&self, head: &Parts, path: &str) -> Answer<Value> {
        let mut request = Request::get(format!("/api/v3/{path}")).body(Bytes::new()).unwrap();
        *request.headers_mut() = head.headers.clone();
        let reply = self.forge().with(|forge, now| forge.handle(&request, now));
        let body = serde_json::from_slice(reply.body()).unwrap();
        if reply.status().is_success() { Ok(body) } else { Err((reply.status(), Json(body))) }
    }

    /// Returns the repository or organisation that the path starts with, if the caller administers it.
    fn place(&self, head: &Parts) -> Answer<String> {
        let parts: Vec<_> = head.uri.path().split('/').skip(1).collect();
        let place = parts[..if parts[0] == "repos" { 3 } else { 2 }].join("/");
        self.read(head, &format!("{place}/actions/runners")).map(|_| place)
    }
}

async fn meta(State(site): State<Arc<Site>>, head: Parts) -> Answer {
    match site.read(&head, "meta") {
        _ if site.settings().meta_is_down => Err(refusal(StatusCode::BAD_GATEWAY, "Server Error")),
        Err(refused @ (StatusCode::UNAUTHORIZED, _)) => Err(refused),
        _ => Ok(Json(json!({"installed_version": "3.17.0"}))),
    }
}

async fn app(State(site): State<Arc<Site>>, head: Parts) -> Answer {
    Ok(Json(overlaid(site.read(&head, "app")?, &site.settings().app)))
}

async fn installations(State(site): State<Arc<Site>>, head: Parts) -> Answer {
    let listed = site.read(&head, "app/installations")?;
    let changes = &site.settings().installation;
    Ok(Json(listed.as_array().unwrap().iter().map(|one| overlaid(one.clone(), changes)).collect()))
}

async fn organisation(State(site): State<Arc<Site>>, Path(org): Path<String>, head: Parts) -> Answer {
    site.read(&head, &format!("orgs/{org}/repos")).map(|_| Json(json!({"login": org})))
}

async fn deprecation(State(site): State<Arc<Site>>, head: Parts) -> Answer {
    site.place(&head)?;
    let version = head.uri.path().rsplit('/').next().unwrap();
    let end = site.settings().runner_ends.get(version).copied();
    Ok(Json(json!({"runner_version": version, "registration_deprecates_at": end})))
}

fn overlaid(mut object: Value, changes: &Value) -> Value {
    object.as_object_mut().unwrap().extend(changes.as_object().cloned().unwrap_or_default());
    object
}

fn refusal(status: StatusCode, message: &str) -> (StatusCode, Json<Value>) {
    (status, Json(json!({"message": message})))
}

fn not_found() -> (StatusCode, Json<Value>) {
    refusal(StatusCode::NOT_FOUND, "Not Found")
}
