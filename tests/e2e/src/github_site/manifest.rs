//! The pages and the one API call by which a manifest becomes an installed App.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Form, Path, Query, State};
use axum::response::{Html, Redirect};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use http::request::Parts;
use serde_json::{Value, json};

use super::{Answer, Site, not_found, refusal};
use crate::world::AppKey;

type Fields = BTreeMap<String, String>;

/// Each event, and the permission without which an App cannot subscribe to it.
const EVENTS: [(&str, &str); 3] = [("workflow_job", "actions"), ("push", "contents"), ("create", "contents")];

pub fn routes() -> Router<Arc<Site>> {
    let install_page = async || Html("<form method=post><button>Install</button></form>");
    Router::new()
        .route("/settings/apps/new", post(review))
        .route("/organizations/{org}/settings/apps/new", post(review))
        .route("/settings/apps", post(create))
        .route("/api/v3/app-manifests/{code}/conversions", post(convert))
        .route("/apps/sandbox/installations/new", get(install_page).post(install))
}

async fn review(
    State(site): State<Arc<Site>>,
    org: Option<Path<String>>,
    Query(query): Query<Fields>,
    Form(form): Form<Fields>,
) -> Answer<Html<String>> {
    let invalid = |why: &str| refusal(StatusCode::UNPROCESSABLE_ENTITY, why);
    let manifest: Value =
        serde_json::from_str(&form["manifest"]).map_err(|_| invalid("the manifest is not JSON"))?;
    let hook_lacks_url = manifest.get("hook_attributes").is_some_and(|hook| !hook["url"].is_string());
    if !manifest["url"].is_string()
        || hook_lacks_url
        || manifest["name"].as_str().is_some_and(|name| name.len() > 34)
    {
        return Err(invalid("a url is missing, or the name is too long"));
    }
    for event in manifest["default_events"].as_array().into_iter().flatten() {
        let needed = EVENTS.iter().find(|(name, _)| event == name).map(|(_, permission)| permission);
        needed
            .and_then(|name| manifest["default_permissions"].get(name))
            .ok_or_else(|| invalid("an event lacks its permission"))?;
    }
    site.settings().manifest = Some((manifest, org.map(|Path(org)| org)));
    let state: String = form_urlencoded::byte_serialize(query["state"].as_bytes()).collect();
    Ok(Html(format!(
        "<form method=post action='/settings/apps?state={state}'><button>Create GitHub App</button></form>"
    )))
}

async fn create(State(site): State<Arc<Site>>, Query(query): Query<Fields>) -> Redirect {
    site.forge().with(|forge, _| forge.settings.app = Some(AppKey::shared().public()));
    let mut settings = site.settings();
    let (manifest, _) = settings.manifest.clone().expect("a manifest was reviewed");
    let events = manifest.get("default_events").cloned().unwrap_or(json!([]));
    settings.app = json!({"permissions": manifest["default_permissions"], "events": events});
    settings.installation = settings.app.clone();
    settings.app_hook =
        manifest.get("hook_attributes").map(|hook| json!({"url": hook["url"], "secret": "made-by-github"}));
    let code = settings.code.insert(format!("{:032x}", fastrand::u128(..)));
    let answer = [("code", &*code), ("state", &query["state"])];
    Redirect::to(
        url::Url::parse_with_params(manifest["redirect_url"].as_str().unwrap(), answer).unwrap().as_str(),
    )
}

async fn convert(
    State(site): State<Arc<Site>>,
    Path(code): Path<String>,
    head: Parts,
) -> Answer<(StatusCode, Json<Value>)> {
    if head.headers.contains_key("authorization") {
        return Err(refusal(StatusCode::UNAUTHORIZED, "Bad credentials"));
    }
    let mut settings = site.settings();
    settings.code.take_if(|issued| *issued == code).ok_or_else(not_found)?;
    let app = json!({
        "id": AppKey::APP_ID,
        "html_url": format!("{}/apps/sandbox", site.forge().url()),
        "pem": AppKey::shared().pkcs1(),
        "webhook_secret": settings.app_hook.as_ref().map(|hook| &hook["secret"]),
        "client_id": "Iv1.sandbox",
        "client_secret": "unused",
    });
    Ok((StatusCode::CREATED, Json(app)))
}

async fn install(State(site): State<Arc<Site>>) -> Html<&'static str> {
    let owner = site.settings().manifest.as_ref().and_then(|(_, org)| org.clone());
    site.forge().with(|forge, _| forge.install_app(&owner.expect("the App belongs to an organisation")));
    Html("<h1>Installed</h1>")
}
