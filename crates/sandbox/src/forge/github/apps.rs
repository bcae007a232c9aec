//! Who is calling: personal tokens, the App's JWTs, and its installations' tokens.

use bytes::Bytes;
use http::{Response, StatusCode};
use jiff::{SignedDuration, Timestamp};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Caller, bulk, page};
use crate::forge::model::{Owner, OwnerId, next};
use crate::forge::wire::{self, Answer, Incoming, Refusal, whole_seconds};
use crate::forge::{Forge, RepoId, Scope, digest};

#[derive(Clone, Debug)]
pub struct App {
    id: u64,
    key: DecodingKey,
}

impl App {
    /// From a public key in PKCS#1 DER.
    pub fn from_der(id: u64, public_key: &[u8]) -> Self {
        Self { id, key: DecodingKey::from_rsa_der(public_key) }
    }

    pub fn from_pem(id: u64, public_key: &str) -> anyhow::Result<Self> {
        Ok(Self { id, key: DecodingKey::from_rsa_pem(public_key.as_bytes())? })
    }

    fn verify(&self, jwt: &str, now: Timestamp) -> Result<(), &'static str> {
        #[derive(Deserialize)]
        struct Claims {
            iss: Value,
            iat: i64,
            exp: i64,
        }
        // The library would compare `exp` with the real clock.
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

/// What an installation token stands for. It keeps the permissions that it was made with.
pub(super) struct Grant {
    installation: u64,
    expires_at: Timestamp,
    manages_runners: bool,
}

const UNDECODABLE: &str = "A JSON web token could not be decoded";

impl Forge {
    /// Install the App on all of an owner's repositories, and return the installation's id. An owner that
    /// is new becomes an organisation.
    pub fn install_app(&mut self, owner: &str) -> u64 {
        let owner = self.ensure_owner(owner, false);
        let id = 50_000_000 + next(&mut self.github.last_installation);
        self.set_installation(owner, Some(id));
        id
    }

    /// Its tokens stop working at once.
    pub fn uninstall_app(&mut self, owner: &str) {
        self.set_installation(self.owner_of(self.scope(owner)), None);
    }

    /// Take the permissions for runners from the App's installation on `owner`, or give them back. Tokens that
    /// exist keep what they have.
    pub fn set_app_manages_runners(&mut self, owner: &str, granted: bool) {
        let owner = self.owner_of(self.scope(owner));
        self.owners.entry(owner).and_modify(|owner| owner.app_manages_runners = granted);
    }

    /// Whether a new token of the App could manage the repository's runners.
    pub fn app_manages_runners(&self, repo: RepoId) -> bool {
        let owner = &self.owners[&self.repos[&repo].owner];
        owner.installation.is_some() && owner.app_manages_runners
    }

    /// Personal tokens always may.
    pub(super) fn token_manages_runners(&self, request: &Incoming) -> bool {
        let grant = request.token().and_then(|token| self.github.installation_tokens.get(token));
        grant.is_none_or(|grant| grant.manages_runners)
    }

    fn set_installation(&mut self, owner: OwnerId, installation: Option<u64>) {
        self.github.installations.retain(|_, installed_on| *installed_on != owner);
        self.github.installations.extend(installation.map(|id| (id, owner)));
        self.owners.entry(owner).and_modify(|owner| owner.installation = installation);
    }

    pub(super) fn authenticate(&self, request: &Incoming, as_app: bool) -> Result<Caller, Refusal> {
        let refuse = |message| Refusal::new(StatusCode::UNAUTHORIZED, message);
        let token = request.token().ok_or_else(|| refuse("Requires authentication"))?;
        if as_app {
            let is_bearer =
                request.header("authorization").is_some_and(|value| value.starts_with(['B', 'b']));
            let app = self.settings.app.as_ref().filter(|_| is_bearer).ok_or_else(|| refuse(UNDECODABLE))?;
            return app.verify(token, request.now).map(|()| Caller::App).map_err(refuse);
        }
        if self.tokens.contains_key(token) {
            return Ok(Caller::User);
        }
        let grant = self.github.installation_tokens.get(token).filter(|grant| request.now < grant.expires_at);
        let owner = grant.and_then(|grant| self.github.installations.get(&grant.installation));
        owner.map(|&owner| Caller::Installation(owner)).ok_or_else(|| refuse("Bad credentials"))
    }

    pub(super) fn create_access_token(&mut self, installation: u64, now: Timestamp) -> Answer {
        let owner = self.github.installations.get(&installation).ok_or_else(Refusal::not_found)?;
        let manages_runners = self.owners[owner].app_manages_runners;
        let token = format!("ghs_{}", digest("installation", self.ids.request));
        let expires_at = whole_seconds(now) + SignedDuration::from_hours(1);
        self.github.installation_tokens.retain(|_, grant| now < grant.expires_at);
        self.github
            .installation_tokens
            .insert(token.clone(), Grant { installation, expires_at, manages_runners });
        let body = json!({
            "token": token, "expires_at": expires_at, "permissions": permissions(manages_runners),
            "repository_selection": "all",
        });
        Ok(wire::json(StatusCode::CREATED, &body))
    }

    pub(super) fn get_app(&self) -> Answer {
        let app = self.settings.app.as_ref().ok_or_else(Refusal::not_found)?;
        let page = format!("{}/apps/sandbox", self.web_url());
        Ok(wire::ok(&json!({
            "id": app.id, "slug": "sandbox", "node_id": format!("A_{}", app.id), "name": "Sandbox",
            "owner": self.github_account(&bulk::developer()), "description": null,
            "external_url": page, "html_url": page, "created_at": bulk::LONG_AGO, "updated_at": bulk::LONG_AGO,
            "permissions": permissions(true), "events": ["workflow_job"],
            "installations_count": self.github.installations.len(),
        })))
    }

    pub(super) fn list_installations(&self, request: &Incoming) -> Response<Bytes> {
        let all = &self.github.installations;
        let rows: Vec<_> = page(request)
            .of(all.iter())
            .map(|(&id, owner)| self.installation(id, &self.owners[owner]))
            .collect();
        self.linked(wire::ok(&rows), request, Scope::Instance, all.len())
    }

    pub(super) fn get_installation(&self, owner: Option<OwnerId>) -> Answer {
        let owner = &self.owners[&owner.ok_or_else(Refusal::not_found)?];
        Ok(wire::ok(&self.installation(owner.installation.ok_or_else(Refusal::not_found)?, owner)))
    }

    fn installation(&self, id: u64, owner: &Owner) -> Value {
        let api = &self.settings.base_url;
        let account = self.github_account(owner);
        json!({
            "id": id, "app_id": self.settings.app.as_ref().map(|app| app.id), "app_slug": "sandbox",
            "target_id": owner.id, "target_type": account.kind, "account": account,
            "repository_selection": "all", "single_file_name": null,
            "access_tokens_url": format!("{api}/app/installations/{id}/access_tokens"),
            "repositories_url": format!("{api}/installation/repositories"),
            "html_url": format!("{}/settings/installations/{id}", self.web_url()),
            "permissions": permissions(owner.app_manages_runners), "events": ["workflow_job"],
            "created_at": bulk::LONG_AGO, "updated_at": bulk::LONG_AGO, "suspended_by": null, "suspended_at": null,
        })
    }
}

fn permissions(manages_runners: bool) -> Value {
    let mut permissions = json!({ "actions": "read", "metadata": "read" });
    if manages_runners {
        permissions["administration"] = "write".into();
        permissions["organization_self_hosted_runners"] = "write".into();
    }
    permissions
}
