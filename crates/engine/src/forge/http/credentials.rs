//! Chooses the credential that a call carries, and the one that it is tried with again after a refusal.

use std::time::Duration;

use muster_core::model::allowance::ANY_ACCOUNT;
use muster_core::model::repo::Scope;
use muster_core::time::seconds;

use super::app::{AppTokens, Token, app_jwt};
use super::client::Call;
use super::limits::Payer;
use super::{As, Client, Reply};
use crate::error::{CallError, Failure, Rejection, Result};
use crate::ports::secrets::{ForgeSecrets, RECHECK_AFTER, Secret, TRUST_FOR};

/// How long a call waits for a new installation token to become valid.
const NEW_TOKEN_PAUSE: Duration = seconds(2);

pub(in crate::forge) struct Credential<'a> {
    pub secret: Secret,
    pub payer: Option<Payer<'a>>,
    /// The scope and the token, if the secret is an App's installation token.
    installation: Option<(&'a Scope, Token)>,
}

impl<'a> Credential<'a> {
    fn of_installation(scope: &'a Scope, token: Token) -> Self {
        // All of an installation's tokens share its limits.
        let payer = Payer::new(scope.owner(), &format!("installation {}", token.installation));
        Self { secret: token.token.clone(), payer: Some(payer), installation: Some((scope, token)) }
    }
}

impl Client {
    pub async fn uses_app(&self) -> Result<bool> {
        Ok(self.stored_secrets(TRUST_FOR).await?.app.is_some())
    }

    async fn stored_secrets(&self, max_age: Duration) -> Result<ForgeSecrets> {
        let mut secrets = self.secrets.of(&self.forge.name, max_age).await?;
        secrets.app = secrets.app.filter(|_| self.forge.capabilities().has_apps);
        Ok(secrets)
    }

    /// Makes one try of a call, and a second if the first was refused and there is another credential to use.
    pub(in crate::forge) async fn call(&self, call: Call<'_>) -> Result<Reply> {
        let credential = self.authorize(call, TRUST_FOR).await?;
        let refusal = match self.call_once_valid(call, &credential).await {
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        let may_be_replaced = match &credential.installation {
            Some((scope, token)) if refusal.is(Rejection::NotFound) => {
                AppTokens(self).has_other_installation(scope, token).await
            }
            // Each JWT is new, so only one that was not accepted is worth replacing.
            _ if matches!(call.caller, As::App) => refusal.is(Rejection::Unauthorized),
            _ => {
                refusal.is_any(&[Rejection::Unauthorized, Rejection::Forbidden])
                    || matches!(refusal.failure, Failure::RateLimited(_))
            }
        };
        if !may_be_replaced {
            return Err(refusal);
        }
        match self.call_with_another(call, &credential, &refusal).await {
            Ok(Some(outcome)) => outcome,
            // After a 401 or 404, the failure to get another credential is the cause to report. Any other refusal is
            // reported as it is.
            Err(error) if refusal.is_any(&[Rejection::Unauthorized, Rejection::NotFound]) => Err(error),
            Ok(None) | Err(_) => Err(refusal),
        }
    }

    /// Repeats the call with another credential, and returns `None` if there is no other. The outer error is a
    /// failure to get the credential, and the inner result is the call's outcome.
    async fn call_with_another(
        &self,
        call: Call<'_>,
        refused: &Credential<'_>,
        refusal: &CallError,
    ) -> Result<Option<Result<Reply>>> {
        let current = self.authorize(call, RECHECK_AFTER).await?;
        if current.secret.expose() != refused.secret.expose() {
            return Ok(Some(self.call_once_valid(call, &current).await));
        }
        let Some((scope, token)) = refused
            .installation
            .as_ref()
            .filter(|_| refusal.is_any(&[Rejection::Unauthorized, Rejection::Forbidden]))
        else {
            return Ok(None);
        };
        let Some(spare) =
            AppTokens(self).spare_token(scope, token, call.url, refusal.is(Rejection::Unauthorized)).await?
        else {
            return Ok(None);
        };
        let outcome = self.call_once_valid(call, &Credential::of_installation(scope, spare.clone())).await;
        let did_better = outcome.as_ref().err().is_none_or(|error| {
            error.failure == Failure::Refused
                && error.status != refusal.status
                && !error.is(Rejection::Unauthorized)
        });
        if did_better {
            AppTokens(self).adopt_token(scope, spare).await;
        }
        Ok(Some(outcome))
    }

    /// Makes the call, and repeats it after a pause if an installation token that is only seconds old gets a 401.
    /// Such a 401 does not count as a refusal, because the token may not be valid yet.
    async fn call_once_valid(&self, call: Call<'_>, credential: &Credential<'_>) -> Result<Reply> {
        let is_too_early = |outcome: &Result<Reply>| {
            outcome.as_ref().is_err_and(|error| error.is(Rejection::Unauthorized))
                && credential.installation.as_ref().is_some_and(|(_, token)| token.is_new(self.clock.now()))
        };
        let mut outcome = self.call_with(call, credential).await;
        if is_too_early(&outcome) {
            tokio::time::sleep(NEW_TOKEN_PAUSE).await;
            outcome = self.call_with(call, credential).await;
        }
        if is_too_early(&outcome) {
            return outcome.map_err(|error| error.reclassified(Failure::Unknown).unsent());
        }
        outcome
    }

    /// Returns the credential for a call, from a secret that was read no longer than `max_age` ago.
    async fn authorize<'a>(&self, call: Call<'a>, max_age: Duration) -> Result<Credential<'a>> {
        let secrets = self.stored_secrets(max_age).await?;
        let app = secrets.app.as_ref().map(|app| app.id);
        let error = match self.credential(call, secrets).await {
            Ok(credential) => return Ok(credential),
            Err(error) => error,
        };
        // An App that gives no token may have been replaced.
        match self.stored_secrets(RECHECK_AFTER).await {
            Ok(secrets) if secrets.app.as_ref().map(|app| app.id) != app => {
                self.credential(call, secrets).await
            }
            _ => Err(error),
        }
    }

    async fn credential<'a>(&self, call: Call<'a>, secrets: ForgeSecrets) -> Result<Credential<'a>> {
        let unsent = |why: &str| CallError::new(Failure::Refused, call.method, call.url, why).unsent();
        match (call.caller, secrets.app, secrets.token) {
            (As::Bearer(secret), _, token) => {
                let payer = token.map(|token| Payer::new(ANY_ACCOUNT, token.expose()));
                Ok(Credential { secret: secret.clone(), payer, installation: None })
            }
            (As::App, Some(app), _) => {
                let now = self.limits.by_forge_clock(self.clock.now());
                let secret = app_jwt(&app, now).map_err(|why| unsent(&why))?;
                Ok(Credential { secret, payer: None, installation: None })
            }
            (As::Owner(scope), Some(app), _) => {
                self.limits.use_app(app.id);
                let token = AppTokens(self).installation_token(app.id, scope, call.budget.is_some()).await;
                let token = token.inspect_err(|error| self.note_no_token(app.id, scope, error))?;
                Ok(Credential::of_installation(scope, token))
            }
            (As::Owner(_), None, Some(token)) => {
                let payer = Payer::new(ANY_ACCOUNT, token.expose());
                self.limits.use_token(payer);
                Ok(Credential { secret: token, payer: Some(payer), installation: None })
            }
            _ => Err(unsent(&format!(
                "forge {0} has no credentials; run `muster connect {0}`",
                self.forge.name
            ))),
        }
    }

    /// While GitHub makes no token for an owner, launches for it wait as under any other rate limit.
    fn note_no_token(&self, app: u64, scope: &Scope, error: &CallError) {
        if let Failure::RateLimited(wait) = error.failure {
            let payer = Some(Payer::new(scope.owner(), &format!("app {app}")));
            let now = self.clock.now();
            if self.limits.account(payer).blocked_until(now).is_none() {
                self.limits.block(payer, wait, now);
            }
        }
    }
}
