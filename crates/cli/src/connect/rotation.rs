//! Brings the stack and the forge to the same webhook secret.
//!
//! The stack accepts every secret in its list. A new one joins the list before the forge hears of it, and an
//! old one leaves after the forge has stopped using it. So each state on the way accepts every delivery, and a
//! list of several secrets tells a later run that there is a rotation to finish.

use anyhow::{Context, Result, ensure};
use http::Method;
use muster_core::model::repo::Scope;
use muster_core::text::span;
use muster_core::time::seconds;
use muster_engine::forge::{Api, As};
use muster_engine::ports::secrets::{ForgeSecrets, RECHECK_AFTER, Secret};

use super::repair::{Wanted, repair};
use super::{Args, app, hooks, needs, random_secret, say};
use crate::site::Site;

pub async fn set_up_webhooks(site: &Site, api: &Api, mut secrets: ForgeSecrets, args: &Args) -> Result<()> {
    let forge = api.forge();
    if args.rotate_secret || secrets.webhook_secrets.is_empty() {
        let fresh = random_secret()?;
        secrets = site.store(forge, |entry| entry.webhook_secrets.insert(0, fresh)).await?;
    }
    let (current, old) = secrets.webhook_secrets.split_first().context("no webhook secret was stored")?;
    let again = site.command(&format!("connect {}", forge.name));
    if !old.is_empty() {
        say(&format!(
            "The stack accepts the new secret and the old. If this is cut short, `{again}` finishes it."
        ));
        // A function that has only just read the list does not read it again for a signature that it refuses.
        tokio::time::sleep(RECHECK_AFTER + seconds(2)).await;
    }

    let superseded = switch_forge(site, api, current, args).await?;
    if !old.is_empty() {
        say(&format!(
            "The forge has the new secret. Waiting {} for deliveries under way.",
            span(args.overlap)
        ));
        tokio::time::sleep(args.overlap).await;
    }
    // Superseded hooks are deleted only now, as Gitea drops the deliveries that a deleted hook has yet to send.
    for (place, path) in superseded {
        let deleted = api.client.send(Method::DELETE, &path, As::Owner(&place), None).await;
        deleted
            .with_context(|| format!("the superseded webhook of {place} is still there; run `{again}`"))?;
    }
    if !old.is_empty() {
        let is_old = |secret: &Secret| old.iter().any(|old| old.expose() == secret.expose());
        site.store(forge, |entry| entry.webhook_secrets.retain(|secret| !is_old(secret))).await?;
        say("The old secret is retired.");
    }
    Ok(())
}

/// Makes every hook sign with `secret`. Returns the hooks that have been superseded and should be deleted.
async fn switch_forge(site: &Site, api: &Api, secret: &Secret, args: &Args) -> Result<Vec<(Scope, String)>> {
    let forge = api.forge();
    let url = site.webhook_url(forge)?;
    if api.client.uses_app().await? {
        app::point_webhook(api, &url, secret, args.replace_webhook).await?;
        return Ok(Vec::new());
    }
    let wanted = Wanted { url: &url, events: &needs::events(&site.config, forge), secret };
    let places =
        hooks::places(api).await.map_err(anyhow::Error::msg).context("cannot tell where webhooks belong")?;
    let mut superseded = Vec::new();
    let mut failures = Vec::new();
    for place in places {
        match repair(api, &place, &wanted).await {
            Ok(paths) => superseded.extend(paths.into_iter().map(|path| (place.clone(), path))),
            Err(error) => failures.push(format!("cannot set the webhook of {place}: {error:#}")),
        }
    }
    ensure!(
        failures.is_empty(),
        "{}. The credentials are stored. Run this again from a machine that reaches the forge; if the token \
         is at fault, {}",
        failures.join("; "),
        needs::token_advice(&site.config, forge)
    );
    Ok(superseded)
}
