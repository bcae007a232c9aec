//! The one path by which a request goes to a forge: credentials, time limit, redirects, rate limits and errors.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use http::{HeaderMap, Method, Request, Response, StatusCode, header};
use muster_core::allowance::{ANY_ACCOUNT, Account, Allowance, WRITE_POINTS};
use muster_core::config::{Forge, ForgeKind};
use muster_core::repo::Scope;
use muster_core::time::{Time, hours, minutes, seconds};
use serde::de::DeserializeOwned;

use super::ScanBudget;
use super::app::{Installations, app_jwt};
use super::runners::RegistrationTokens;
use crate::bucket::Bucket;
use crate::clock::Clock;
use crate::error::{CallError, Failure, Result};
use crate::lock;
use crate::secrets::{ForgeSecrets, RECHECK_AFTER, Secret, SecretCache, TRUST_FOR};
use crate::transport::Transport;

/// A longer wait that the forge asks for is not slept through; it is shared with the other functions.
const LONGEST_RETRY_WAIT: Duration = seconds(5);

/// Whose credentials a call carries.
#[derive(Clone, Copy)]
pub enum As<'a> {
    /// The token, or the App's installation for this scope.
    Owner(&'a Scope),
    /// The GitHub App itself.
    App,
    /// The body carries this secret, and the headers none.
    Bearer(&'a Secret),
}

pub struct Api {
    pub forge: Forge,
    pub(super) clock: Clock,
    pub(super) installations: Installations,
    pub(super) registration_tokens: RegistrationTokens,
    transport: Arc<dyn Transport>,
    secrets: Arc<SecretCache>,
    timeout: Duration,
    /// What this instance has seen of the rate limits.
    allowance: Mutex<Allowance>,
}

#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub method: &'a Method,
    pub url: &'a str,
    pub caller: As<'a>,
    pub body: Option<&'a serde_json::Value>,
    pub etag: Option<&'a str>,
    pub budget: Option<&'a ScanBudget>,
}

/// A 2xx or 304.
pub struct Reply {
    method: Method,
    url: String,
    pub response: Response<Bytes>,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        text(self.response.headers(), name)
    }

    pub fn request_id(&self) -> Option<&str> {
        self.header("x-github-request-id").or_else(|| self.header("x-request-id"))
    }

    /// The error quotes nothing of the reply, which may hold a credential.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(self.response.body()).map_err(|error| {
            let (size, line, column) = (self.response.body().len(), error.line(), error.column());
            self.error(
                Failure::Unknown,
                &format!("the reply's {size} bytes are not the JSON expected (line {line}, column {column})"),
            )
        })
    }

    pub(super) fn error(&self, failure: Failure, body: &str) -> CallError {
        CallError::new(failure, &self.method, &self.url, body)
            .answered(self.response.status().as_u16(), self.request_id())
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn number<T: std::str::FromStr>(headers: &HeaderMap, name: &str) -> Option<T> {
    text(headers, name)?.trim().parse().ok()
}

impl Api {
    /// `shared` is where instances share installation tokens. `timeout` applies to each try.
    pub fn new(
        forge: Forge,
        transport: Arc<dyn Transport>,
        secrets: Arc<SecretCache>,
        shared: Option<Arc<dyn Bucket>>,
        clock: Clock,
        timeout: Duration,
    ) -> Self {
        let (installations, registration_tokens, allowance) =
            (Installations::new(shared), RegistrationTokens::default(), Mutex::default());
        Self { forge, clock, installations, registration_tokens, transport, secrets, timeout, allowance }
    }

    /// One try of a call to `path` under the API's base.
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        caller: As<'_>,
        body: Option<&serde_json::Value>,
    ) -> Result<Reply> {
        self.call(Call { method: &method, url: &self.url(path), caller, body, etag: None, budget: None })
            .await
    }

    /// A read, tried again while its failure may pass.
    pub async fn get<T: DeserializeOwned>(&self, path: &str, caller: As<'_>) -> Result<T> {
        retrying(|| async { self.send(Method::GET, path, caller, None).await?.json() }).await
    }

    pub async fn uses_app(&self) -> Result<bool> {
        Ok(self.credentials(TRUST_FOR).await?.app.is_some())
    }

    /// Takes in what other instances have seen of the rate limits, and returns the sum.
    pub fn allowance_with(&self, shared: &Allowance) -> Allowance {
        let mut known = lock(&self.allowance);
        known.merge_accounts(shared);
        Allowance { accounts: known.accounts.clone(), scan_points: shared.scan_points.clone() }
    }

    pub(super) fn url(&self, path: &str) -> String {
        format!("{}{path}", self.forge.api_url)
    }

    /// Credentials go only to the configured API, whatever a `Link` or `Location` says.
    pub(super) fn own_url(&self, from: &str, target: &str) -> Option<String> {
        let url = String::from(url::Url::parse(from).ok()?.join(target).ok()?);
        url.strip_prefix(&self.forge.api_url)?.starts_with('/').then_some(url)
    }

    async fn credentials(&self, max_age: Duration) -> Result<ForgeSecrets> {
        let mut secrets = self.secrets.of(&self.forge.name, max_age).await?;
        secrets.app = secrets.app.filter(|_| self.forge.kind == ForgeKind::Github);
        Ok(secrets)
    }

    pub(super) async fn call(&self, call: Call<'_>) -> Result<Reply> {
        let (token, account) = self.authorize(call, None).await?;
        // A personal token with too little scope may have been replaced. An App's would only be minted again.
        let stale: &[u16] = if account == Some(ANY_ACCOUNT) { &[401, 403] } else { &[401] };
        match self.follow(call, &token, account).await {
            Err(refusal) if refusal.has_status(stale) => {
                let (fresh, account) = self.authorize(call, Some(&token)).await?;
                if fresh.expose() == token.expose() {
                    Err(refusal)
                } else {
                    self.follow(call, &fresh, account).await
                }
            }
            outcome => outcome,
        }
    }

    /// The secret for a call, other than one just `refused` if there is another, and the account that pays.
    async fn authorize<'a>(
        &self,
        call: Call<'a>,
        refused: Option<&Secret>,
    ) -> Result<(Secret, Option<&'a str>)> {
        let unsent = |why: &str| CallError::new(Failure::Refused, call.method, call.url, why);
        let secrets = self.credentials(if refused.is_some() { RECHECK_AFTER } else { TRUST_FOR }).await?;
        match (call.caller, secrets.app, secrets.token) {
            (As::Bearer(secret), ..) => Ok((secret.clone(), Some(ANY_ACCOUNT))),
            (As::App, Some(app), _) => {
                Ok((app_jwt(&app, self.clock.now()).map_err(|why| unsent(&why))?, None))
            }
            (As::Owner(scope), Some(app), _) => {
                Ok((self.installation_token(app.id, scope, refused).await?, Some(scope.owner())))
            }
            (As::Owner(_), None, Some(token)) => Ok((token, Some(ANY_ACCOUNT))),
            _ => Err(unsent(&format!(
                "forge {0} has no credentials; run `muster connect {0}`",
                self.forge.name
            ))),
        }
    }

    /// A renamed repository redirects.
    async fn follow(&self, call: Call<'_>, secret: &Secret, account: Option<&str>) -> Result<Reply> {
        let mut reply = self.exchange(call, secret, account).await?;
        for _ in 0..3 {
            let location = reply.header("location").filter(|_| reply.response.status().is_redirection());
            let Some(url) = location.and_then(|location| self.own_url(&reply.url, location)) else { break };
            reply = self.exchange(Call { url: &url, ..call }, secret, account).await?;
        }
        let status = reply.response.status();
        if status.is_success() || (status == StatusCode::NOT_MODIFIED && call.etag.is_some()) {
            return Ok(reply);
        }

        let mut body = String::from_utf8_lossy(reply.response.body()).replace(secret.expose(), "[secret]");
        let failure = match rate_limit_wait(&reply.response, &body, self.clock.now()) {
            Some(wait) => {
                let blocked = Account { blocked_until: self.clock.now() + wait, ..Account::default() };
                account.into_iter().for_each(|name| self.account(name, |account| account.merge(&blocked)));
                Failure::RateLimited(wait)
            }
            None if status.is_server_error() => Failure::Unknown,
            None => Failure::Refused,
        };
        if status.is_redirection() {
            body = format!(
                "redirected to {:?}, outside the API; check the forge's `url`",
                reply.header("location").unwrap_or_default()
            );
        } else if let Some(needed) =
            reply.header("x-accepted-github-permissions").filter(|_| status == StatusCode::FORBIDDEN)
        {
            body = format!("needs {needed}; {body}");
        }
        Err(reply.error(failure, &body))
    }

    async fn exchange(&self, call: Call<'_>, secret: &Secret, account: Option<&str>) -> Result<Reply> {
        let failed = |failure, why: &str| CallError::new(failure, call.method, call.url, why);
        self.check_allowance(call, account).map_err(|(failure, why)| failed(failure, why))?;
        let request = self.request(call, secret).map_err(|_| {
            failed(
                Failure::Refused,
                "the stored token has characters that no token has; run `muster connect`",
            )
        })?;
        let timeout = call.budget.map_or(self.timeout, |budget| {
            self.timeout.min(budget.until.since(self.clock.now()) + seconds(2))
        });
        let response = match tokio::time::timeout(timeout, self.transport.send(request)).await {
            Ok(sent) => sent.map_err(|why| failed(Failure::Unknown, &why))?,
            Err(_) => return Err(failed(Failure::Unknown, &format!("no answer in {timeout:.0?}"))),
        };
        if let Some(name) = account {
            self.meter(name, &response, call.budget.is_some());
        }
        Ok(Reply { method: call.method.clone(), url: call.url.into(), response })
    }

    fn request(&self, call: Call<'_>, secret: &Secret) -> http::Result<Request<Bytes>> {
        let mut request = Request::builder()
            .method(call.method)
            .uri(call.url)
            .header(header::USER_AGENT, concat!("muster/", env!("CARGO_PKG_VERSION")));
        if self.forge.kind == ForgeKind::Github {
            request = request
                .header(header::ACCEPT, "application/vnd.github+json")
                .header("x-github-api-version", "2022-11-28");
        }
        if !matches!(call.caller, As::Bearer(_)) {
            let mut authorization = http::HeaderValue::try_from(format!("Bearer {}", secret.expose()))?;
            authorization.set_sensitive(true);
            request = request.header(header::AUTHORIZATION, authorization);
        }
        if let Some(etag) = call.etag {
            request = request.header(header::IF_NONE_MATCH, etag);
        }
        match call.body {
            Some(json) => {
                request.header(header::CONTENT_TYPE, "application/json").body(json.to_string().into())
            }
            None => request.body(Bytes::new()),
        }
    }

    fn account<T>(&self, name: &str, with: impl FnOnce(&mut Account) -> T) -> T {
        with(lock(&self.allowance).accounts.entry(name.into()).or_default())
    }

    fn check_allowance(&self, call: Call<'_>, account: Option<&str>) -> Result<(), (Failure, &'static str)> {
        let now = self.clock.now();
        let account = account.map(|name| self.account(name, |account| *account)).unwrap_or_default();
        if account.blocked_until > now {
            return Err((
                Failure::RateLimited(account.blocked_until.since(now)),
                "not sent: the forge asked for a pause",
            ));
        }
        let points = if call.method == Method::GET { 1 } else { WRITE_POINTS };
        match call.budget {
            Some(budget) if !account.lets_scan(budget.queued_jobs, now) || !budget.take(points, now) => {
                Err((Failure::Yielded, "not sent: left for a later scan"))
            }
            _ => Ok(()),
        }
    }

    fn meter(&self, name: &str, response: &Response<Bytes>, scanning: bool) {
        let headers = response.headers();
        let core = text(headers, "x-ratelimit-resource").is_none_or(|resource| resource == "core");
        let (true, Some(limit), Some(remaining), Some(reset)) = (
            core,
            number(headers, "x-ratelimit-limit"),
            number(headers, "x-ratelimit-remaining"),
            number(headers, "x-ratelimit-reset"),
        ) else {
            return;
        };
        let resets_at = Time::from_epoch_seconds(reset).min(self.clock.now() + hours(2));
        let blocked_until = if remaining == 0 { resets_at } else { Time(0) };
        self.account(name, |account| {
            account.merge(&Account { limit, remaining, resets_at, scan_spent: 0, blocked_until });
            account.scan_spent += u32::from(scanning && response.status() != StatusCode::NOT_MODIFIED);
        });
    }
}

/// How long the forge wants to be left alone, if this reply says that it does.
fn rate_limit_wait(response: &Response<Bytes>, body: &str, now: Time) -> Option<Duration> {
    let (status, headers) = (response.status().as_u16(), response.headers());
    let exhausted = number(headers, "x-ratelimit-remaining") == Some(0_u32);
    let limited = status == 429
        || (status == 403
            && (exhausted
                || headers.contains_key("retry-after")
                || body.to_lowercase().contains("rate limit")));
    let reset = || {
        number(headers, "x-ratelimit-reset")
            .filter(|_| exhausted)
            .map(|at| Time::from_epoch_seconds(at).since(now))
    };
    limited.then(|| {
        number(headers, "retry-after")
            .map(seconds)
            .or_else(reset)
            .unwrap_or(minutes(1))
            .clamp(seconds(1), hours(1))
    })
}

/// Three tries of a call that is safe to repeat.
pub(super) async fn retrying<T, F: Future<Output = Result<T>>>(call: impl FnMut() -> F) -> Result<T> {
    call.retry(
        ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(200))
            .with_factor(4.0)
            .with_max_times(2),
    )
    .adjust(|error: &CallError, backoff| match error.failure {
        Failure::Unknown => backoff,
        Failure::RateLimited(wait) if wait <= LONGEST_RETRY_WAIT => backoff.map(|backoff| wait + backoff / 4),
        _ => None,
    })
    .await
}
