//! A GitHub App's credentials: its own JWT, and the installation tokens that all instances share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::Engine as _;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::Method;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use muster_core::model::repo::Scope;
use muster_core::time::{Time, doubled, minutes, seconds};
use serde::{Deserialize, Serialize};

use super::client::retrying;
use super::{As, Client, Reply, ScanBudget};
use crate::error::{CallError, Failure, Rejection, Result};
use crate::forge::wire::Installation;
use crate::lock;
use crate::ports::bucket::{Bucket, cache_prefix};
use crate::ports::secrets::{App, Secret};

/// A token that expires sooner than this is replaced, so that it outlasts the invocation that uses it.
const MIN_TOKEN_LIFE: Duration = minutes(2);
/// A token younger than this is not replaced. This is also the first interval between spare tokens.
const NEW_FOR: Duration = seconds(5);
/// The longest interval between spare tokens. A permission that is granted after hours of refusals is therefore in
/// use within this time.
const MAX_SPARE_INTERVAL: Duration = minutes(4);
/// The longest interval between spare tokens after a 401. It is short, because no call may work until the token is
/// replaced.
const MAX_SPARE_INTERVAL_UNAUTHORIZED: Duration = seconds(30);
/// A 404 causes a new look-up of the owner's installation at most this often.
const LOOK_UP_EVERY: Duration = seconds(30);
/// After a failure to make a token, the wait before the next try starts at this and doubles up to `MAX_MINT_BACKOFF`.
const FIRST_MINT_BACKOFF: Duration = seconds(2);
const MAX_MINT_BACKOFF: Duration = seconds(45);
const MAX_SLOTS: usize = 2000;
const MAX_TRIED: usize = 1000;

/// Signs a JWT with which the App authenticates as itself. The error quotes nothing of the key.
pub fn app_jwt(app: &App, now: Time) -> Result<Secret, String> {
    let claims = serde_json::json!({
        // GitHub's clock may be behind ours.
        "iat": (now - minutes(1)).epoch_seconds(),
        "exp": (now + minutes(8)).epoch_seconds(),
        "iss": app.id.to_string(),
    });
    let pem = as_pem(app.private_key.expose());
    EncodingKey::from_rsa_pem(pem.as_bytes())
        .and_then(|key| jsonwebtoken::encode(&Header::new(Algorithm::RS256), &claims, &key))
        .map(Secret::from)
        .map_err(|_| {
            let found = if pem.contains("OPENSSH") {
                "an OpenSSH key"
            } else {
                "not an unencrypted RSA key in PEM form"
            };
            format!(
                "the App's private key is {found}; generate a key on the App's settings page, and give that \
                 .pem file to `muster connect`"
            )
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
pub(in crate::forge) struct Token {
    app: u64,
    #[serde(default)]
    pub installation: u64,
    pub token: Secret,
    #[serde(default)]
    minted_at: Time,
    expires_at: Time,
    /// How many spare tokens in a row, including this token, have been made without any getting past a refusal.
    #[serde(default)]
    spares: u32,
}

impl Token {
    /// Whether the token was made only seconds ago. A new token can take a moment to become valid.
    pub fn is_new(&self, now: Time) -> bool {
        distance(self.minted_at, now) < NEW_FOR
    }

    pub fn is(&self, other: &Self) -> bool {
        self.token.expose() == other.token.expose()
    }
}

/// Returns the absolute time between two instants, so that a clock that was set back makes nothing look recent.
fn distance(one: Time, other: Time) -> Duration {
    one.since(other).max(other.since(one))
}

/// What is known of the installation on one owner.
#[derive(Default)]
struct Slot {
    /// The installation's id, as the forge last gave it. A token of any other installation belongs to an earlier
    /// owner of the name.
    installation: Option<u64>,
    looked_up_at: Time,
    token: Option<Token>,
    /// A newer token, which replaces `token` only if it gets a better answer to a call that was refused.
    spare: Option<Token>,
    seek_spare_at: Time,
    /// The addresses that the spare has been tried on.
    tried: BTreeSet<String>,
    failure: Option<MintFailure>,
}

impl Slot {
    fn can_use(&self, token: &Token, app: u64, now: Time) -> bool {
        token.app == app
            && token.expires_at > now + MIN_TOKEN_LIFE
            && self.installation.is_none_or(|id| id == token.installation)
    }

    fn put(&mut self, token: Token) -> Token {
        self.spare = None;
        self.failure = None;
        self.token.insert(Token { spares: 0, ..token }).clone()
    }

    fn record_failure(&mut self, error: CallError, now: Time) {
        let earlier_failures =
            self.failure.as_ref().map_or(0, |last| last.earlier_failures.saturating_add(1));
        self.failure = Some(MintFailure { at: now, error, earlier_failures });
    }

    /// Returns the last failure to make a token, if it is too soon to try again. Without this, each call that needs
    /// the token would ask for one again, and so would each retry of that call.
    fn recent_failure(&self, scanning: bool, now: Time) -> Option<CallError> {
        let MintFailure { at, error, earlier_failures } = self.failure.as_ref()?;
        let stands_for = match error.failure {
            Failure::RateLimited(wait) => wait,
            // A breaker spaces such launches minutes apart, so each has to see whether the cause has been fixed.
            Failure::Refused if !scanning => Duration::ZERO,
            _ => doubled(FIRST_MINT_BACKOFF, *earlier_failures, MAX_MINT_BACKOFF),
        };
        (distance(*at, now) < stands_for).then(|| error.clone())
    }
}

struct MintFailure {
    at: Time,
    error: CallError,
    /// How many failures in a row came before this one.
    earlier_failures: u32,
}

/// The installation tokens, by owner. An ETag is valid only with the token that got it, so a token is kept for as
/// long as it works.
pub(in crate::forge) struct Installations {
    slots: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<Slot>>>>,
    shared: Option<Arc<dyn Bucket>>,
}

impl Installations {
    pub fn new(shared: Option<Arc<dyn Bucket>>) -> Self {
        Self { slots: Mutex::default(), shared }
    }

    fn slot(&self, owner: &str) -> Arc<tokio::sync::Mutex<Slot>> {
        let mut slots = lock(&self.slots);
        if slots.len() >= MAX_SLOTS && !slots.contains_key(owner) {
            // Slots that are not in use can be dropped, because the bucket has their tokens.
            slots.retain(|_, slot| Arc::strong_count(slot) > 1);
        }
        slots.entry(owner.into()).or_default().clone()
    }

    pub async fn learn(&self, owner: &str, installation: u64, now: Time) {
        let slot = self.slot(owner);
        let mut slot = slot.lock().await;
        if slot.installation != Some(installation) {
            slot.failure = None;
        }
        slot.installation = Some(installation);
        slot.looked_up_at = now;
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

/// The App's installation tokens, as one client gets and replaces them.
#[derive(Clone, Copy)]
pub(in crate::forge) struct AppTokens<'c>(pub &'c Client);

impl<'c> AppTokens<'c> {
    fn token_key(self, scope: &Scope) -> String {
        format!("{}token-{}", cache_prefix(&self.0.forge.name), scope.owner())
    }

    fn spare_key(self, scope: &Scope) -> String {
        format!("{}spare-{}", cache_prefix(&self.0.forge.name), scope.owner())
    }

    pub(in crate::forge) async fn installation_token(
        self,
        app: u64,
        scope: &Scope,
        scanning: bool,
    ) -> Result<Token> {
        let slot = self.0.installations.slot(scope.owner());
        let mut slot = slot.lock().await;
        let now = self.0.clock.now();
        if let Some(token) = slot.token.as_ref().filter(|token| slot.can_use(token, app, now)) {
            return Ok(token.clone());
        }
        if let Some(error) = slot.recent_failure(scanning, now) {
            return Err(error);
        }
        let key = self.token_key(scope);
        if let Some(shared) = self.0.installations.load(&key).await
            && slot.can_use(&shared, app, now)
        {
            return Ok(slot.put(shared));
        }
        match self.mint(app, scope, &mut slot).await {
            Ok(token) => {
                self.0.installations.share(&key, &token).await;
                Ok(slot.put(token))
            }
            Err(error) => {
                slot.record_failure(error.clone(), self.0.clock.now());
                Err(error)
            }
        }
    }

    /// Returns a spare token to try after a call to `url` with `refused` got a 401 or 403. A token keeps the
    /// permissions that it was made with, so a new one may succeed. Some calls are always refused, though, so spares
    /// are made at growing intervals, and each is tried only once on an address.
    pub(in crate::forge) async fn spare_token(
        self,
        scope: &Scope,
        refused: &Token,
        url: &str,
        unauthorized: bool,
    ) -> Result<Option<Token>> {
        let slot = self.0.installations.slot(scope.owner());
        let mut slot = slot.lock().await;
        let now = self.0.clock.now();
        let longest = if unauthorized { MAX_SPARE_INTERVAL_UNAUTHORIZED } else { MAX_SPARE_INTERVAL };
        let is_due = |slot: &Slot| {
            let newest = slot.spare.as_ref().unwrap_or(refused);
            distance(newest.minted_at, now) >= doubled(NEW_FOR, newest.spares, longest)
        };
        // A time too far ahead was set before the clock went back.
        let may_seek = now >= slot.seek_spare_at || slot.seek_spare_at > now + MAX_SPARE_INTERVAL;
        if may_seek && is_due(&slot) {
            slot.seek_spare_at = now + NEW_FOR;
            // Another instance may have replaced the token, or made a spare.
            for key in [self.token_key(scope), self.spare_key(scope)] {
                let newest = slot.spare.as_ref().unwrap_or(refused).minted_at;
                if let Some(shared) = self.0.installations.load(&key).await
                    && shared.minted_at > newest
                    && slot.can_use(&shared, refused.app, now)
                {
                    slot.spare = Some(shared);
                    slot.tried.clear();
                }
            }
            if is_due(&slot) {
                let spares = slot.spare.as_ref().map_or(1, |spare| spare.spares.saturating_add(1));
                let minted = self.mint(refused.app, scope, &mut slot).await.inspect_err(|error| {
                    slot.seek_spare_at = match error.failure {
                        Failure::RateLimited(wait) => now + wait.min(MAX_SPARE_INTERVAL),
                        _ => now + MAX_MINT_BACKOFF,
                    };
                });
                let spare = Token { spares, ..minted? };
                self.0.installations.share(&self.spare_key(scope), &spare).await;
                slot.spare = Some(spare);
                slot.tried.clear();
            }
        }
        let untried = slot.spare.is_some() && slot.tried.len() < MAX_TRIED && slot.tried.insert(url.into());
        Ok(slot.spare.clone().filter(|_| untried))
    }

    /// Makes a spare token that got past a refusal the current token, and shares it with every function instance.
    pub(in crate::forge) async fn adopt_token(self, scope: &Scope, spare: Token) {
        let slot = self.0.installations.slot(scope.owner());
        let mut slot = slot.lock().await;
        if slot.token.as_ref().is_none_or(|token| !token.is(&spare)) {
            slot.installation = Some(spare.installation);
            let token = slot.put(spare);
            self.0.installations.share(&self.token_key(scope), &token).await;
        }
    }

    /// Whether the owner's name now belongs to another installation than `token`'s. If so, `token` can see none of
    /// that owner's repositories.
    pub(in crate::forge) async fn has_other_installation(self, scope: &Scope, token: &Token) -> bool {
        let slot = self.0.installations.slot(scope.owner());
        let now = self.0.clock.now();
        let mut known = slot.lock().await;
        if distance(known.looked_up_at, now) < LOOK_UP_EVERY {
            return known.installation.is_some_and(|id| id != token.installation);
        }
        known.looked_up_at = now;
        drop(known);
        let Ok(found) = self.installation_on(scope.owner(), None).await else { return false };
        self.0.installations.learn(scope.owner(), found.id, now).await;
        found.id != token.installation
    }

    /// Looks up the App's installation by the owner's name. The id in a delivery can be missing or 0, and a look-up
    /// by a repository that has moved would give its new owner's installation. The future is boxed, because the calls
    /// that it makes can lead back to this function.
    pub(in crate::forge) fn installation_on<'a>(
        self,
        owner: &'a str,
        budget: Option<&'a ScanBudget>,
    ) -> BoxFuture<'a, Result<Installation>>
    where
        'c: 'a,
    {
        let ask = move |kind: &str| {
            let url = self.0.url(&format!("/{kind}/{owner}/installation"));
            async move { Ok::<_, CallError>(self.0.fetch(&url, As::App, budget, Reply::json).await?.content) }
        };
        async move {
            match ask("orgs").await {
                Err(error) if error.is(Rejection::NotFound) => ask("users").await,
                answer => answer,
            }
        }
        .boxed()
    }

    fn mint<'a>(self, app: u64, scope: &'a Scope, slot: &'a mut Slot) -> BoxFuture<'a, Result<Token>>
    where
        'c: 'a,
    {
        #[derive(Deserialize)]
        struct Minted {
            token: Secret,
            expires_at: jiff::Timestamp,
        }
        async move {
            let installation = match slot.installation {
                Some(id) if distance(slot.looked_up_at, self.0.clock.now()) < NEW_FOR => id,
                _ => self.installation_on(scope.owner(), None).await.map_err(|error| no_token(&error))?.id,
            };
            slot.installation = Some(installation);
            slot.looked_up_at = self.0.clock.now();
            let path = format!("/app/installations/{installation}/access_tokens");
            let minted = retrying(|| async { self.0.send(Method::POST, &path, As::App, None).await?.json() });
            let Minted { token, expires_at } = minted.await.map_err(|error| no_token(&error))?;
            let expires_at = self.0.limits.by_our_clock(expires_at.into());
            Ok(Token { app, installation, token, minted_at: self.0.clock.now(), expires_at, spares: 0 })
        }
        .boxed()
    }
}

pub(in crate::forge) fn no_token(error: &CallError) -> CallError {
    let advice = if error.is(Rejection::NotFound) { " (is the App installed there?)" } else { "" };
    error.while_getting(&format!("an installation token{advice}"))
}
