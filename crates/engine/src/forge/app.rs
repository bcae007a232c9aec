//! A GitHub App's credentials: its own JWT, and the installation tokens that all instances share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use base64::Engine as _;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::Method;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use muster_core::repo::Scope;
use muster_core::time::{Time, minutes};
use serde::{Deserialize, Serialize};

use super::client::retrying;
use super::wire::Installation;
use super::{Api, As};
use crate::bucket::{Bucket, cache_prefix};
use crate::error::{CallError, Failure, Result};
use crate::lock;
use crate::secrets::{App, Secret};

/// The error quotes nothing of the key.
pub fn app_jwt(app: &App, now: Time) -> Result<Secret, String> {
    let claims = serde_json::json!({
        // GitHub's clock may be behind ours.
        "iat": (now - minutes(1)).epoch_seconds(),
        "exp": (now + minutes(8)).epoch_seconds(),
        "iss": app.id.to_string(),
    });
    let pem = as_pem(app.private_key.expose());
    EncodingKey::from_rsa_pem(pem.as_bytes()).and_then(|key| jsonwebtoken::encode(&Header::new(Algorithm::RS256), &claims, &key)).map(Secret::from).map_err(|_| {
        let found = if pem.contains("OPENSSH") { "an OpenSSH key" } else { "not an unencrypted RSA key in PEM form" };
        format!("the App's private key is {found}; generate a key on the App's settings page, and give that .pem file to `muster connect`")
    })
}

/// Undoes what people do to fit a key into a variable: base64, or `\n` for line ends.
fn as_pem(key: &str) -> String {
    let decoded =
        base64::engine::general_purpose::STANDARD.decode(key.split_whitespace().collect::<String>());
    let pem = decoded.ok().and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_else(|| key.into());
    pem.replace("\\r", "").replace("\\n", "\n")
}

#[derive(Clone, Serialize, Deserialize)]
struct Token {
    app: u64,
    token: Secret,
    expires_at: Time,
}

#[derive(Default)]
struct Slot {
    installation: Option<u64>,
    token: Option<Token>,
}

/// By owner. ETags are good only with the token that got them, so a token is kept as long as it lasts.
pub(super) struct Installations {
    slots: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<Slot>>>>,
    shared: Option<Arc<dyn Bucket>>,
}

impl Installations {
    pub fn new(shared: Option<Arc<dyn Bucket>>) -> Self {
        Self { slots: Mutex::default(), shared }
    }

    fn slot(&self, owner: &str) -> Arc<tokio::sync::Mutex<Slot>> {
        lock(&self.slots).entry(owner.into()).or_default().clone()
    }

    pub async fn learn(&self, owner: &str, installation: u64) {
        self.slot(owner).lock().await.installation = Some(installation);
    }

    async fn load(&self, key: &str) -> Option<Token> {
        let stored = self
            .shared
            .as_ref()?
            .get(key)
            .await
            .inspect_err(|error| tracing::warn!(%error, "no shared token"));
        serde_json::from_slice(&stored.ok()??).ok()
    }

    async fn share(&self, key: &str, token: &Token) {
        if let (Some(bucket), Ok(json)) = (&self.shared, serde_json::to_vec(token))
            && let Err(error) = bucket.put(key, json.into()).await
        {
            tracing::warn!(%error, "could not share a token");
        }
    }
}

impl Api {
    /// Boxed, because getting a token is itself a call.
    pub(super) fn installation_token<'a>(
        &'a self,
        app: u64,
        scope: &'a Scope,
        refused: Option<&'a Secret>,
    ) -> BoxFuture<'a, Result<Secret>> {
        async move {
            let usable = |token: &Token| {
                token.app == app
                    && token.expires_at > self.clock.now() + minutes(2)
                    && refused.is_none_or(|refused| refused.expose() != token.token.expose())
            };
            let slot = self.installations.slot(scope.owner());
            let mut slot = slot.lock().await;
            if let Some(token) = slot.token.as_ref().filter(|token| usable(token)) {
                return Ok(token.token.clone());
            }
            let key = format!("{}token-{}", cache_prefix(&self.forge.name), scope.owner());
            let token = match self.installations.load(&key).await.filter(usable) {
                Some(shared) => shared,
                None => {
                    // Forgotten on failure, in case the App was installed afresh.
                    let (installation, token) =
                        self.mint(app, scope, slot.installation.take()).await.map_err(no_token)?;
                    self.installations.share(&key, &token).await;
                    slot.installation = Some(installation);
                    token
                }
            };
            Ok(slot.token.insert(token).token.clone())
        }
        .boxed()
    }

    /// The installation is looked up and never taken from a delivery, where it can be missing or 0.
    async fn mint(&self, app: u64, scope: &Scope, known: Option<u64>) -> Result<(u64, Token)> {
        #[derive(Deserialize)]
        struct Minted {
            token: Secret,
            expires_at: jiff::Timestamp,
        }
        let installation = match known {
            Some(id) => id,
            None => self.get::<Installation>(&format!("{}/installation", scope.path()), As::App).await?.id,
        };
        let path = format!("/app/installations/{installation}/access_tokens");
        let minted: Minted =
            retrying(|| async { self.send(Method::POST, &path, As::App, None).await?.json() }).await?;
        Ok((installation, Token { app, token: minted.token, expires_at: minted.expires_at.into() }))
    }
}

/// Drops the status, so that a 404 on the way to a token is not read as the answer to the call that needed it.
fn no_token(error: CallError) -> CallError {
    let advice = if error.has_status(&[404]) { "is the App installed there? " } else { "" };
    let failure = if error.failure == Failure::Unknown { Failure::Unknown } else { Failure::Refused };
    CallError::new(failure, "get", "an installation token", &format!("{advice}{error}"))
}
