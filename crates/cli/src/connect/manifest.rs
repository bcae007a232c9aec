//! Creates a GitHub App from a manifest. A page on loopback posts the manifest to GitHub, and GitHub sends the
//! browser back with a code that can be exchanged once for the App's key.

use std::io::Write;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use axum::Router;
use axum::extract::{Query, State};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::routing::get;
use http::{Method, StatusCode};
use muster_core::config::{Config, Forge};
use muster_core::text::span;
use muster_core::time::seconds;
use muster_engine::forge::As;
use muster_engine::ports::secrets::{App, ForgeSecrets, Secret};
use quick_xml::escape::escape;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

use super::{Args, app, needs, random_secret, say};
use crate::next_step::quoted;
use crate::site::Site;
use crate::terminal::{can_ask, tell};

struct Pages {
    /// A random value that shows that a request comes from the browser that was given our address.
    state: Secret,
    form: String,
    /// The channel for each code that arrives, with a sender for the reply to the browser that brought it.
    codes: mpsc::Sender<(Secret, oneshot::Sender<Response>)>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Visit {
    state: String,
    code: String,
}

#[derive(Deserialize)]
struct Created {
    id: u64,
    pem: Secret,
    #[serde(default)]
    html_url: String,
}

/// Creates an App in the browser and stores its key. If the App is `replacing` stored credentials, those stay in use
/// until it is installed.
pub async fn create_app(site: &Site, forge: &Forge, args: &Args, replacing: bool) -> Result<ForgeSecrets> {
    // GitHub shows the key only once, so find out first that it can be stored.
    site.store(forge, |_| {}).await?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, args.port.unwrap_or(0))).await;
    let listener = listener.context("cannot listen on loopback; choose another port with --port")?;
    let here = format!("http://{}", listener.local_addr()?);
    let state = random_secret()?;
    let name = format!("{:.27}-{:.6}", site.stack.name, random_secret()?.expose());
    let manifest =
        manifest(&site.config, forge, &name, &site.webhook_url(forge)?, &format!("{here}/created"));

    let start = format!("{here}/?state={}", state.expose());
    let (codes, mut arrivals) = mpsc::channel(1);
    let pages = Arc::new(Pages { form: form(forge, &manifest, &state), state, codes });
    let router = Router::new().route("/", get(show_form)).route("/created", get(take_code)).with_state(pages);
    let (stop, stopped) = oneshot::channel::<()>();
    let server = axum::serve(listener, router).with_graceful_shutdown(async { drop(stopped.await) });
    let server = tokio::spawn(server.into_future());
    tell(&format!("To create the GitHub App, open this page:\n  {start}"));
    open_browser(&start);

    let Ok(Some((code, browser))) = tokio::time::timeout(args.wait, arrivals.recv()).await else {
        bail!("no App was created in {}; run the command again", span(args.wait));
    };
    let outcome = async {
        let (app, page) = redeem(site, forge, &code).await?;
        let stored = if replacing { None } else { Some(keep(site, forge, &app).await?) };
        anyhow::Ok((app, page, stored))
    }
    .await;
    let _ = browser.send(match &outcome {
        Ok((_, page, _)) => Redirect::to(page).into_response(),
        Err(_) => (StatusCode::BAD_GATEWAY, "That did not work. The terminal says why.").into_response(),
    });
    drop((stop, arrivals));
    // The server gets just long enough to send its answer, because a browser may hold a spare connection open for
    // ever.
    let _ = tokio::time::timeout(seconds(1), server).await;
    match outcome? {
        (.., Some(stored)) => Ok(stored),
        (created, ..) => {
            say(&format!(
                "Created App {0}. The stack keeps its old credentials until that is installed. If you stop \
                 here, generate a key on the App's settings page later, and use --app-id {0} with \
                 --key-file.",
                created.id
            ));
            let api =
                site.api(forge, &ForgeSecrets { app: Some(created.clone()), ..ForgeSecrets::default() });
            let installed = app::await_installation(&api, args.wait).await;
            installed.with_context(|| rescue(site, forge, &created))?;
            keep(site, forge, &created).await
        }
    }
}

fn manifest(config: &Config, forge: &Forge, name: &str, webhook_url: &str, redirect_url: &str) -> Value {
    let mut manifest = json!({
        "name": name,
        "description": "Starts a fresh runner on ECS for each queued job.",
        "url": forge.url,
        "redirect_url": redirect_url,
        // Only a public App can be installed on a second account. With a wildcard owner, that would give
        // runners to any stranger who installs it.
        "public": needs::owners(forge).len() > 1 && !needs::spans_owners(forge),
        "default_permissions": needs::app_permissions(config, forge),
    });
    if forge.webhooks {
        manifest["hook_attributes"] = json!({"url": webhook_url, "active": true});
        manifest["default_events"] = json!(needs::events(config, forge));
    }
    manifest
}

/// Returns the page that posts the manifest. The config does not say whether an owner is an organisation or a person,
/// so the page lets the user choose.
fn form(forge: &Forge, manifest: &Value, state: &Secret) -> String {
    let button = |path: String, label: String| {
        let action = format!("{}{path}/settings/apps/new?state={}", forge.url, state.expose());
        format!(r#"<p><button formaction="{}">{}</button>"#, escape(action), escape(label))
    };
    let organisations = needs::owners(forge).into_iter();
    let buttons: String = organisations
        .map(|owner| button(format!("/organizations/{owner}"), format!("Create in organization {owner}")))
        .chain([button(String::new(), "Create in my personal account".into())])
        .collect();
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="color-scheme" content="light dark">
<title>Create Muster's GitHub App</title>
<style>body {{ font: 1rem/1.5 system-ui; max-width: 42rem; margin: 3rem auto }} button {{ font: inherit }}</style>
<h1>Create Muster's GitHub App</h1>
<p>Choose the account that owns {repos}. GitHub asks you to confirm, and then to install the App.
Its key goes into your stack's secret.
<form method="post"><input type="hidden" name="manifest" value="{manifest}">{buttons}</form>
<h2>What it asks for</h2>
<pre>{manifest}</pre>
"#,
        repos = escape(forge.repos.join(", ")),
        manifest = escape(format!("{manifest:#}")),
    )
}

impl Pages {
    fn admit(&self, visit: &Visit) -> Result<(), (StatusCode, &'static str)> {
        aws_lc_rs::constant_time::verify_slices_are_equal(
            visit.state.as_bytes(),
            self.state.expose().as_bytes(),
        )
        .map_err(|_| (StatusCode::FORBIDDEN, "Start from the address that `muster connect` printed."))
    }
}

async fn show_form(State(pages): State<Arc<Pages>>, Query(visit): Query<Visit>) -> impl IntoResponse {
    pages.admit(&visit).map(|()| Html(pages.form.clone()))
}

async fn take_code(
    State(pages): State<Arc<Pages>>,
    Query(visit): Query<Visit>,
) -> Result<Response, (StatusCode, &'static str)> {
    pages.admit(&visit)?;
    if visit.code.is_empty() || !visit.code.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
        return Err((StatusCode::BAD_REQUEST, "GitHub sent no usable code."));
    }
    let (answer, answered) = oneshot::channel();
    let _ = pages.codes.send((visit.code.into(), answer)).await;
    answered.await.map_err(|_| (StatusCode::GONE, "`muster connect` has moved on; see the terminal."))
}

/// Trades the code for the key. Also returns the page that installs the App.
async fn redeem(site: &Site, forge: &Forge, code: &Secret) -> Result<(App, String)> {
    let api = site.api(forge, &ForgeSecrets::default());
    let path = format!("/app-manifests/{}/conversions", code.expose());
    let reply = api.client.send(Method::POST, &path, As::Bearer(code), None).await;
    let Created { id, pem, html_url } = reply.and_then(|reply| reply.json()).map_err(|error| {
        anyhow!(
            "{}; if GitHub shows the new App, generate a key on its settings page, and use --app-id and \
             --key-file",
            error.to_string().replace(code.expose(), "[code]")
        )
    })?;
    Ok((App { id, private_key: pem }, app::installation_page(forge, &html_url)))
}

async fn keep(site: &Site, forge: &Forge, app: &App) -> Result<ForgeSecrets> {
    let stored = site.store(forge, |entry| (entry.token, entry.app) = (None, Some(app.clone()))).await;
    let stored = stored.with_context(|| rescue(site, forge, app))?;
    say(&format!("Created App {} and stored its key.", app.id));
    Ok(stored)
}

/// Saves a key that was not stored in a file that only this user can read, and says how to go on.
fn rescue(site: &Site, forge: &Forge, App { id, private_key }: &App) -> String {
    let save = || {
        let mut file = tempfile::Builder::new().prefix("muster-app-").suffix(".pem").tempfile()?;
        file.write_all(private_key.expose().as_bytes())?;
        std::io::Result::Ok(quoted(&file.keep()?.1))
    };
    match save() {
        Ok(file) => format!(
            "the new App's key is in {file}: run `{}`, and delete the file. It was not stored",
            site.command(&format!("connect {} --app-id {id} --key-file {file}", forge.name))
        ),
        Err(why) => {
            format!("generate a new key for App {id}, as this one could be neither saved ({why}) nor stored")
        }
    }
}

/// Tries to open the URL in a browser. A failure is ignored, because the address has been printed.
fn open_browser(url: &str) {
    if can_ask() {
        let opener = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
        let _ = Command::new(opener)
            .arg(url)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
    }
}
