//! Makes the hook of one scope send the right events with the right secret, and changes nothing else about it.

use anyhow::{Result, ensure};
use http::Method;
use muster_core::model::repo::Scope;
use muster_engine::forge::{Api, As};
use muster_engine::ports::secrets::Secret;
use serde_json::{Value, json};

use super::hooks::{self, Hook};
use super::say;
use crate::forge::{Setup, setup};

pub struct Wanted<'a> {
    pub url: &'a str,
    pub events: &'a [&'a str],
    pub secret: &'a Secret,
}

/// Installs or repairs the scope's hook. Returns the paths of the hooks that the repaired one supersedes.
pub async fn repair(api: &Api, place: &Scope, wanted: &Wanted<'_>) -> Result<Vec<String>> {
    let setup = setup(api.forge().kind);
    let can_change_secret = setup.conventions().can_change_hook_secret;
    let mut ours = hooks::list(api, place).await.map_err(anyhow::Error::msg)?;
    ours.retain(|hook| hooks::same_address(hook.url(), wanted.url));
    let editable = |hook: &Hook| can_change_secret || hook.is_marked_with(wanted.secret);
    ours.sort_by_key(|hook| (editable(hook), hook.faults(wanted.events).is_empty()));
    let path_of = |hook: &Hook| format!("{}/{}", hooks::path(place), hook.id);
    let request = request(setup, place, ours.last().cloned().unwrap_or_default(), wanted);
    let has_hook = !ours.is_empty();
    let send = async |method, path: String| {
        if has_hook && setup.hides_authorization(api).await {
            say(&format!(
                "The webhook of {place} is about to be repaired. {}.",
                hooks::AUTHORIZATION_IS_LOST
            ));
        }
        let reply = api.client.send(method, &path, As::Owner(place), Some(&request)).await;
        let saved: Hook = reply.map_err(|error| hooks::without(wanted.secret, &error))?.json()?;
        // Gitea drops an event that it does not know.
        let faults = saved.faults(wanted.events).join(" and ");
        ensure!(faults.is_empty(), "the forge saved a hook that {faults}; it may be too old for Muster");
        Ok(())
    };

    let outcome = match ours.pop_if(|hook| editable(hook)) {
        Some(hook) => {
            let faults = hook.faults(wanted.events);
            // GitHub hides which secret a hook has, so the secret is always sent again.
            if can_change_secret || !faults.is_empty() {
                send(Method::PATCH, path_of(&hook)).await?;
            }
            if faults.is_empty() { "is in order" } else { "is repaired" }
        }
        None => {
            send(Method::POST, hooks::path(place)).await?;
            if ours.is_empty() { "is installed" } else { "is made anew with the current secret" }
        }
    };
    say(&format!("The webhook of {place} {outcome}."));
    Ok(ours.iter().map(path_of).collect())
}

/// Returns a request that has all of `hook`'s settings and the wanted ones, since both forges reset what a request
/// leaves out.
fn request(setup: &dyn Setup, place: &Scope, mut hook: Hook, wanted: &Wanted<'_>) -> Value {
    let added = hooks::missing_events(hook.events(), wanted.events);
    hook.events = Some(hook.events().iter().map(String::as_str).chain(added).map(String::from).collect());
    hook.active = true;
    hook.config.entry("content_type").or_insert("json".into());
    hook.config.insert("secret".into(), json!(wanted.secret));
    setup.complete_hook(&mut hook, wanted.url, wanted.secret);
    if *place == Scope::Instance {
        // Without this setting, the hook is only a template for new repositories.
        hook.config.insert("is_system_webhook".into(), "true".into());
    }
    json!(hook)
}
