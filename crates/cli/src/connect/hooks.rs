//! Repository, organisation and system webhooks: where they belong, and what is wrong with one.

use std::collections::BTreeSet;

use muster_core::model::repo::Scope;
use muster_core::text::fingerprint;
use muster_engine::error::{CallError, Rejection};
use muster_engine::forge::{Api, As, Gap, Listed};
use muster_engine::ports::secrets::Secret;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::needs;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Hook {
    #[serde(skip_serializing)]
    pub id: u64,
    pub active: bool,
    /// The events that the hook sends. This is optional because Gitea writes an empty list as `null`.
    pub events: Option<Vec<String>>,
    pub config: Map<String, Value>,
    /// The hook's remaining settings, such as Gitea's branch filter and authorization header.
    #[serde(flatten)]
    pub other_settings: Map<String, Value>,
}

impl Listed for Hook {
    type Id = u64;

    fn id(&self) -> u64 {
        self.id
    }
}

impl Hook {
    pub fn url(&self) -> &str {
        self.config.get("url").and_then(Value::as_str).unwrap_or_default()
    }

    pub fn events(&self) -> &[String] {
        self.events.as_deref().unwrap_or_default()
    }

    /// Returns what keeps the hook from sending `events`, each as the end of a sentence about the hook.
    pub fn faults(&self, events: &[&str]) -> Vec<String> {
        let inactive = (!self.active).then(|| "is not active".into());
        inactive.into_iter().chain(subscription_fault(self.events(), events)).collect()
    }

    /// Whether the hook's address says that the hook was made with `secret`.
    pub fn is_marked_with(&self, secret: &Secret) -> bool {
        self.url() == marked(address(self.url()), secret)
    }

    pub fn is_marked(&self) -> bool {
        self.url().contains(MARK)
    }
}

const MARK: &str = "?key=";

/// Adds the secret's fingerprint to a hook's address, because Gitea neither shows nor changes a hook's secret.
pub fn marked(url: &str, secret: &Secret) -> String {
    format!("{url}{MARK}{}", fingerprint(secret.expose(), 4))
}

/// Returns the URL without its query, in which other people's hooks may carry a token.
pub fn address(url: &str) -> &str {
    url.split(['?', '#']).next().unwrap_or_default()
}

pub fn same_address(one: &str, other: &str) -> bool {
    address(one).trim_end_matches('/').eq_ignore_ascii_case(address(other).trim_end_matches('/'))
}

pub fn missing_events<'a>(subscribed: &[String], wanted: &[&'a str]) -> Vec<&'a str> {
    let sent = |wanted: &str| subscribed.iter().any(|event| event == wanted || event == "*");
    wanted.iter().copied().filter(|wanted| !sent(wanted)).collect()
}

pub fn subscription_fault(subscribed: &[String], wanted: &[&str]) -> Option<String> {
    let missing = missing_events(subscribed, wanted);
    let mistaken =
        missing.contains(&"workflow_job") && subscribed.iter().any(|event| event == "workflow_run");
    let hint = if mistaken { " (workflow_run is another event, which starts no runner)" } else { "" };
    (!missing.is_empty()).then(|| format!("is not subscribed to {}{hint}", missing.join(", ")))
}

/// Returns the fewest scopes whose hooks cover the config's `repos`, including repositories that are added later.
pub async fn places(api: &Api) -> Result<BTreeSet<Scope>, Gap> {
    let forge = api.forge();
    if forge.capabilities().has_instance_scope && needs::spans_owners(forge) {
        return Ok([Scope::Instance].into());
    }
    let mut places = BTreeSet::new();
    let mut must_discover = needs::spans_owners(forge);
    for owner in needs::owners(forge) {
        if forge
            .repos
            .iter()
            .any(|pattern| pattern.starts_with(&format!("{owner}/")) && pattern.contains('*'))
        {
            let organisation = Scope::Org(owner.into());
            match api.client.get::<IgnoredAny>(&organisation.path(), As::Owner(&organisation)).await {
                Ok(_) => drop(places.insert(organisation)),
                // A person's repositories each get a hook of their own.
                Err(error) if error.is(Rejection::NotFound) => must_discover = true,
                Err(error) => return Err(error.into()),
            }
        }
    }
    let (mut repos, mut gaps) =
        if must_discover { api.discover(None).await } else { (forge.named_repos().collect(), Vec::new()) };
    repos.retain(|repo| !places.iter().any(|place| place.contains(repo)));
    places.extend(repos.into_iter().map(Scope::Repo));
    gaps.pop().map_or(Ok(places), Err)
}

pub fn path(place: &Scope) -> String {
    format!("{}/hooks", place.path())
}

pub async fn list(api: &Api, place: &Scope) -> Result<Vec<Hook>, Gap> {
    api.client.list(&path(place), As::Owner(place), None).await.complete()
}

/// What to tell whoever is about to repair a hook on a forge that hides its authorization header.
pub const AUTHORIZATION_IS_LOST: &str = "Gitea 1.27 and later hide a hook's authorization header, so the \
    repair drops it; if the hook has one, enter it again on the hook's page afterwards";

/// Returns the error with `secret` redacted, because a refusal may quote the secret that its call carried.
pub fn without(secret: &Secret, error: &CallError) -> anyhow::Error {
    anyhow::Error::msg(error.to_string().replace(secret.expose(), "[secret]"))
}
