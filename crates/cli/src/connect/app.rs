//! A GitHub App: its settings, its one webhook, and its installations.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use http::Method;
use muster_core::config::Forge;
use muster_core::text::span;
use muster_core::time::seconds;
use muster_engine::error::{Rejection, Result};
use muster_engine::forge::{Api, As, Gap, Listed};
use muster_engine::ports::secrets::Secret;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::needs::{self, Access};
use super::{hooks, say};
use crate::terminal::tell;

const HOOK_CONFIG: &str = "/app/hook/config";

/// What an App asks for, or what one installation has agreed to.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Grant {
    pub permissions: BTreeMap<String, Access>,
    pub events: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    /// The account's name, which is empty for an enterprise.
    pub login: String,
    r#type: String,
}

#[derive(Deserialize)]
pub struct Settings {
    pub slug: String,
    html_url: String,
    owner: Option<Account>,
    #[serde(flatten)]
    pub grant: Grant,
}

#[derive(Serialize, Deserialize)]
pub struct Installation {
    id: u64,
    account: Option<Account>,
    pub html_url: String,
    pub suspended_at: Option<String>,
    #[serde(flatten)]
    pub grant: Grant,
}

impl Listed for Installation {
    type Id = u64;

    fn id(&self) -> u64 {
        self.id
    }
}

impl Installation {
    pub fn owner(&self) -> &str {
        self.account.as_ref().map_or("", |account| &account.login)
    }
}

impl Settings {
    pub async fn read(api: &Api) -> Result<Self> {
        api.client.send(Method::GET, "/app", As::App, None).await?.json()
    }

    pub fn page(&self, forge: &Forge) -> String {
        let organisation = self.owner.as_ref().filter(|owner| owner.r#type == "Organization");
        let owner = organisation.map(|owner| format!("/organizations/{}", owner.login)).unwrap_or_default();
        format!("{}{owner}/settings/apps/{}", forge.url, self.slug)
    }

    pub fn installation_page(&self, forge: &Forge) -> String {
        installation_page(forge, &self.html_url)
    }
}

/// Returns the page that installs the App. Only the path of `html_url` is used, so the page is always on the forge.
pub fn installation_page(forge: &Forge, html_url: &str) -> String {
    let path = url::Url::parse(html_url).map(|url| url.path().to_owned()).unwrap_or_default();
    format!("{}/{}/installations/new", forge.url, path.trim_matches('/'))
}

/// Returns the installations on the config's owners, and the owners and repositories that have none.
pub async fn installations(api: &Api) -> Result<(Vec<Installation>, Vec<String>), Gap> {
    let forge = api.forge();
    let mut found: Vec<Installation> =
        api.client.list("/app/installations", As::App, None).await.complete()?;
    found.retain(|installation| forge.lists_owner(installation.owner()));
    let installed_on = |owner: &str| found.iter().any(|found| found.owner().eq_ignore_ascii_case(owner));
    let owners = needs::owners(forge).into_iter();
    let mut missing: Vec<_> = owners.filter(|owner| !installed_on(owner)).map(String::from).collect();
    if found.is_empty() && missing.is_empty() {
        missing.clone_from(&forge.repos);
    }
    // An installation may cover only some of its owner's repositories.
    for repo in forge.named_repos().filter(|repo| installed_on(repo.owner())) {
        match api.client.get::<Installation>(&format!("/repos/{repo}/installation"), As::App).await {
            Err(error) if error.is(Rejection::NotFound) => missing.push(repo.to_string()),
            other => drop(other?),
        }
    }
    Ok((found, missing))
}

pub async fn await_installation(api: &Api, patience: Duration) -> anyhow::Result<()> {
    let deadline = tokio::time::Instant::now() + patience;
    let mut announced = Vec::new();
    loop {
        let (_, missing) = installations(api).await.map_err(anyhow::Error::msg)?;
        if missing.is_empty() {
            say("The App is installed.");
            return Ok(());
        }
        if missing != announced {
            let page = Settings::read(api).await?.installation_page(api.forge());
            say(&format!("Waiting for you to install the App on {}:", missing.join(", ")));
            tell(&format!("  {page}"));
            announced = missing;
        }
        ensure!(
            tokio::time::Instant::now() < deadline,
            "the App was not installed on {} in {}",
            announced.join(", "),
            span(patience)
        );
        tokio::time::sleep(seconds(2)).await;
    }
}

/// Returns the URL of the App's webhook, or `None` if the webhook is switched off.
pub async fn webhook_url(api: &Api) -> Result<Option<String>> {
    match api.client.get::<serde_json::Value>(HOOK_CONFIG, As::App).await {
        Ok(config) => Ok(config["url"].as_str().filter(|url| !url.is_empty()).map(String::from)),
        Err(error) if error.is(Rejection::NotFound) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Sets the URL and the secret of the App's webhook. Its events, and whether it is active, can be changed only on the
/// App's settings page.
pub async fn point_webhook(api: &Api, url: &str, secret: &Secret, take_over: bool) -> anyhow::Result<()> {
    match webhook_url(api).await? {
        None => {
            let page = Settings::read(api).await?.page(api.forge());
            bail!(
                "the App's webhook is off; at {page} tick Active and enter {url} as its URL, then run this \
                 again"
            )
        }
        Some(other) if !hooks::same_address(&other, url) && !take_over => bail!(
            "the App's webhook points at {}, and an App has only one; if nothing there needs it, \
             run this again with --replace-webhook",
            hooks::address(&other)
        ),
        Some(_) => {}
    }
    let config = json!({"url": url, "content_type": "json", "secret": secret});
    let patched = api.client.send(Method::PATCH, HOOK_CONFIG, As::App, Some(&config)).await;
    patched.map_err(|error| hooks::without(secret, &error)).context("cannot set the App's webhook")?;
    say(&format!("The App's webhook points at {url}"));
    Ok(())
}
