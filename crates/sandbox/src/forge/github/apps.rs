//! A caller authenticates with a personal token, the App's JWT, or a token of one of the App's installations.

use std::collections::BTreeMap;

use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Caller, bulk, page, shapes, with_link_header};
use crate::forge::model::{OwnerId, next};
use crate::forge::wire::{self, Answer, Incoming, Refusal, Reply, whole_seconds};
use crate::forge::{Forge, Owner, Scope, digest};

#[derive(Clone, Debug)]
pub struct App {
    id: u64,
    key: DecodingKey,
}

impl App {
    /// Makes an App from a public key in PKCS#1 DER.
    pub fn from_der(id: u64, public_key: &[u8]) -> Self {
        Self { id, key: DecodingKey::from_rsa_der(public_key) }
    }

    fn verify(&self, jwt: &str, now: Timestamp) -> Result<(), &'static str> {
        #[derive(Deserialize)]
        struct Claims {
            iss: Value,
            iat: i64,
            exp: i64,
        }
        // The library would compare `exp` with the real clock, so expiry is checked against `now` below.
        let mut validation = Validation::new(Algorithm::RS256);
        validation.validate_exp = false;
        let decoded = jsonwebtoken::decode::<Claims>(jwt, &self.key, &validation);
        let Claims { iss, iat, exp } = decoded.map_err(|_| UNDECODABLE)?.claims;
        let now = now.as_second();
        if iss != json!(self.id) && iss != json!(self.id.to_string()) {
            Err("'Issuer' claim ('iss') does not name this App")
        } else if iat > now {
            Err("'Issued at' claim ('iat') is in the future")
        } else if exp <= now {
            Err("'Expiration time' claim ('exp') is in the past")
        } else if exp > now + 600 {
            Err("'Expiration time' claim ('exp') is too far in the future")
        } else {
            Ok(())
        }
    }
}

/// The access that an installation token gives. A token keeps the permissions that it was made with.
struct Grant {
    installation: u64,
    expires_at: Timestamp,
    manages_runners: bool,
}

/// The App's installations, and the tokens that they have been given.
#[derive(Default)]
pub(in crate::forge) struct Installations {
    last_id: u64,
    pub(super) owners: BTreeMap<u64, OwnerId>,
    tokens: BTreeMap<String, Grant>,
}

impl Installations {
    /// Installs the App, in place of any earlier installation on `owner`, and returns the new id.
    pub fn add(&mut self, owner: &mut Owner) -> u64 {
        self.remove(owner);
        let id = 50_000_000 + next(&mut self.last_id);
        self.owners.insert(id, owner.id);
        owner.installation = Some(id);
        id
    }

    pub fn remove(&mut self, owner: &mut Owner) {
        self.owners.retain(|_, installed_on| *installed_on != owner.id);
        owner.installation = None;
    }
}

const UNDECODABLE: &str = "A JSON web token could not be decoded";

/// Returns whether the request's token may manage runners. A personal token always may.
pub(super) fn token_manages_runners(forge: &Forge, request: &Incoming) -> bool {
    let grant = request.token().and_then(|token| forge.github.installations.tokens.get(token));
    grant.is_none_or(|grant| grant.manages_runners)
}

pub(super) fn authenticate(forge: &Forge, request: &Incoming, as_app: bool) -> Result<Caller, Refusal> {
    let refuse = |message| Refusal::new(StatusCode::UNAUTHORIZED, message);
    let token = request.token().ok_or_else(|| refuse("Requires authentication"))?;
    if as_app {
        let is_bearer = request.header("authorization").is_some_and(|value| value.starts_with(['B', 'b']));
        let app = forge.settings.app.as_ref().filter(|_| is_bearer).ok_or_else(|| refuse(UNDECODABLE))?;
        return app.verify(token, request.now).map(|()| Caller::App).map_err(refuse);
    }
    if forge.tokens.contains_key(token) {
        return Ok(Caller::User);
    }
    let grant = forge.github.installations.tokens.get(token).filter(|grant| request.now < grant.expires_at);
    let owner = grant.and_then(|grant| forge.github.installations.owners.get(&grant.installation));
    owner.map(|&owner| Caller::Installation(owner)).ok_or_else(|| refuse("Bad credentials"))
}

pub(super) fn create_access_token(forge: &mut Forge, installation: u64, now: Timestamp) -> Answer {
    let owner = forge.github.installations.owners.get(&installation).ok_or_else(Refusal::not_found)?;
    let manages_runners = forge.owners[owner].app_manages_runners;
    let token = format!("ghs_{}", digest("installation", forge.ids.request));
    let expires_at = whole_seconds(now) + SignedDuration::from_hours(1);
    let tokens = &mut forge.github.installations.tokens;
    tokens.retain(|_, grant| now < grant.expires_at);
    tokens.insert(token.clone(), Grant { installation, expires_at, manages_runners });
    let body = json!({
        "token": token, "expires_at": expires_at, "permissions": permissions(manages_runners),
        "repository_selection": "all",
    });
    Ok(wire::json(StatusCode::CREATED, &body))
}

pub(super) fn get_app(forge: &Forge) -> Answer {
    let app = forge.settings.app.as_ref().ok_or_else(Refusal::not_found)?;
    let page = format!("{}/apps/sandbox", shapes::web_url(forge));
    Ok(wire::ok(&json!({
        "id": app.id, "slug": "sandbox", "node_id": format!("A_{}", app.id), "name": "Sandbox",
        "owner": shapes::account(forge, &bulk::developer()), "description": null,
        "external_url": page, "html_url": page, "created_at": bulk::LONG_AGO, "updated_at": bulk::LONG_AGO,
        "permissions": permissions(true), "events": ["workflow_job"],
        "installations_count": forge.github.installations.owners.len(),
    })))
}

pub(super) fn list_installations(forge: &Forge, request: &Incoming) -> Reply {
    let all = &forge.github.installations.owners;
    let on_page = page(request).of(all.iter());
    let rows: Vec<_> = on_page.map(|(&id, owner)| installation(forge, id, &forge.owners[owner])).collect();
    with_link_header(forge, wire::ok(&rows), request, Scope::Instance, all.len())
}

pub(super) fn get_installation(forge: &Forge, owner: Option<OwnerId>) -> Answer {
    let owner = &forge.owners[&owner.ok_or_else(Refusal::not_found)?];
    Ok(wire::ok(&installation(forge, owner.installation.ok_or_else(Refusal::not_found)?, owner)))
}

fn installation(forge: &Forge, id: u64, owner: &Owner) -> Value {
    let api = &forge.settings.base_url;
    let account = shapes::account(forge, owner);
    json!({
        "id": id, "app_id": forge.settings.app.as_ref().map(|app| app.id), "app_slug": "sandbox",
        "target_id": owner.id, "target_type": account.kind, "account": account,
        "repository_selection": "all", "single_file_name": null,
        "access_tokens_url": format!("{api}/app/installations/{id}/access_tokens"),
        "repositories_url": format!("{api}/installation/repositories"),
        "html_url": format!("{}/settings/installations/{id}", shapes::web_url(forge)),
        "permissions": permissions(owner.app_manages_runners), "events": ["workflow_job"],
        "created_at": bulk::LONG_AGO, "updated_at": bulk::LONG_AGO,
        "suspended_by": null, "suspended_at": null,
    })
}

fn permissions(manages_runners: bool) -> Value {
    let mut permissions = json!({ "actions": "read", "metadata": "read" });
    if manages_runners {
        permissions["administration"] = "write".into();
        permissions["organization_self_hosted_runners"] = "write".into();
    }
    permissions
}
