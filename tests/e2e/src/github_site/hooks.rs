//! The hooks of repositories, organisations and the App.

use std::sync::Arc;

use axum::extract::State;
use axum::routing::{get, patch};
use axum::{Json, Router};
use http::StatusCode;
use http::request::Parts;
use serde_json::{Value, json};

use super::{Answer, Site, not_found, overlaid, refusal};

pub fn routes() -> Router<Arc<Site>> {
    let of_app = Router::new()
        .route("/app/hook/config", get(app_config).patch(edit_app_config))
        .route("/app/hook/deliveries", get(app_deliveries));
    ["/repos/{owner}/{repo}", "/orgs/{org}"].into_iter().fold(of_app, |routes, place| {
        routes
            .route(&format!("{place}/hooks"), get(list).post(create))
            .route(&format!("{place}/hooks/{{id}}"), patch(edit))
            .route(&format!("{place}/hooks/{{id}}/deliveries"), get(deliveries))
    })
}

async fn list(State(site): State<Arc<Site>>, head: Parts) -> Answer {
    let place = site.place(&head)?;
    Ok(Json(site.settings().hooks.get(&place).into_iter().flatten().map(shown).collect()))
}

async fn create(
    State(site): State<Arc<Site>>,
    head: Parts,
    Json(body): Json<Value>,
) -> Answer<(StatusCode, Json<Value>)> {
    let place = site.place(&head)?;
    check(&body)?;
    let mut settings = site.settings();
    let hooks = settings.hooks.entry(place.clone()).or_default();
    let exists = hooks.iter().any(|hook| hook["config"]["url"] == body["config"]["url"]);
    if exists || (place.starts_with("orgs/") && body["name"] != "web") {
        return Err(refusal(StatusCode::UNPROCESSABLE_ENTITY, "Validation Failed"));
    }
    let mut hook = overlaid(json!({"id": hooks.len() + 1, "active": true, "events": ["push"]}), &body);
    hook["config"] = overlaid(json!({"content_type": "form"}), &body["config"]);
    hooks.push(hook.clone());
    Ok((StatusCode::CREATED, Json(shown(&hook))))
}

/// Edits a hook. A request that leaves out the secret removes the secret.
async fn edit(State(site): State<Arc<Site>>, head: Parts, Json(body): Json<Value>) -> Answer {
    let place = site.place(&head)?;
    check(&body)?;
    let id: u64 = head.uri.path().rsplit('/').next().unwrap().parse().map_err(|_| not_found())?;
    let mut settings = site.settings();
    let mut hooks = settings.hooks.get_mut(&place).into_iter().flatten();
    let hook = hooks.find(|hook| hook["id"] == id).ok_or_else(not_found)?;
    hook["config"].as_object_mut().unwrap().remove("secret");
    *hook = overlaid(hook.take(), &body);
    Ok(Json(shown(hook)))
}

async fn deliveries(State(site): State<Arc<Site>>, head: Parts) -> Answer {
    site.place(&head).map(|_| Json(json!(site.settings().deliveries)))
}

async fn app_deliveries(State(site): State<Arc<Site>>, head: Parts) -> Answer {
    site.read(&head, "app").map(|_| Json(json!(site.settings().deliveries)))
}

async fn app_config(State(site): State<Arc<Site>>, head: Parts) -> Answer {
    site.read(&head, "app")?;
    site.settings().app_hook.clone().map(|config| Json(masked(config))).ok_or_else(not_found)
}

async fn edit_app_config(State(site): State<Arc<Site>>, head: Parts, Json(body): Json<Value>) -> Answer {
    site.read(&head, "app")?;
    only(&body, &CONFIG_KEYS)?;
    let mut settings = site.settings();
    let config = settings.app_hook.as_mut().ok_or_else(not_found)?;
    *config = overlaid(config.take(), &body);
    Ok(Json(masked(config.clone())))
}

const CONFIG_KEYS: [&str; 4] = ["url", "content_type", "secret", "insecure_ssl"];

fn check(hook: &Value) -> Answer<()> {
    only(hook, &["name", "config", "events", "active"])?;
    only(&hook["config"], &CONFIG_KEYS)
}

fn only(object: &Value, keys: &[&str]) -> Answer<()> {
    match object.as_object().into_iter().flatten().find(|(key, _)| !keys.contains(&key.as_str())) {
        Some((key, _)) => {
            Err(refusal(StatusCode::UNPROCESSABLE_ENTITY, &format!("{key:?} is not a permitted key")))
        }
        None => Ok(()),
    }
}

fn shown(hook: &Value) -> Value {
    let read_only =
        json!({"type": "Repository", "deliveries_url": "", "config": masked(hook["config"].clone())});
    overlaid(hook.clone(), &read_only)
}

fn masked(mut config: Value) -> Value {
    if let Some(secret) = config.get_mut("secret") {
        *secret = "********".into();
    }
    config
}
