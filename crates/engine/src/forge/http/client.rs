//! The one path by which a request goes to a forge: its time limit, redirects and errors.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use muster_core::config::Forge;
use muster_core::model::allowance::{Allowance, WRITE_POINTS};
use muster_core::model::repo::Scope;
use muster_core::time::seconds;
use serde::de::DeserializeOwned;
use url::{Position, Url};

use super::app::Installations;
use super::credentials::Credential;
use super::limits::RateLimits;
use super::pager::{Pager, Paging};
use super::{EtagCache, Listed, Listing, ScanBudget};
use crate::error::{CallError, Failure, Rejection, Result};
use crate::ports::bucket::Bucket;
use crate::ports::clock::Clock;
use crate::ports::secrets::{Secret, SecretCache};
use crate::ports::transport::{SendError, Transport};

/// If the forge asks for a longer wait than this, the call is not retried, and the wait is shared with the other
/// functions.
const MAX_RETRY_WAIT: Duration = seconds(5);

/// The most JSON values that a reply may have, since a tiny value takes many times its size once it is parsed. A page
/// of a hundred runs has about 30,000.
const MAX_JSON_VALUES: usize = 250_000;
/// Only this much of an error's body is copied, since the error's text is cut far shorter anyway.
const MAX_ERROR_BYTES: usize = 64 << 10;
/// How long a call may outlast the scan that made it.
const SCAN_OVERRUN: Duration = seconds(2);

/// Whose credentials a call carries.
#[derive(Clone, Copy)]
pub enum As<'a> {
    /// The call carries the forge's token, or the token of the App's installation for this scope.
    Owner(&'a Scope),
    /// The call is made as the GitHub App itself.
    App,
    /// The call carries this secret in its body or path, and has no authorization header.
    Bearer(&'a Secret),
}

/// How one forge's HTTP differs from another's.
pub(in crate::forge) struct Dialect {
    /// The headers that every request carries.
    pub headers: &'static [(&'static str, &'static str)],
    pub paging: Paging,
    /// The path that lists every repository that a token can see.
    pub visible_repos_path: &'static str,
    /// If an organisation's list of repositories is refused in one of these ways, the owner's repositories may still
    /// be listed at `visible_repos_path`.
    pub hidden_organization: &'static [Rejection],
}

pub struct Client {
    pub(in crate::forge) forge: Forge,
    pub(in crate::forge) dialect: &'static Dialect,
    pub(in crate::forge) clock: Clock,
    pub(in crate::forge) installations: Installations,
    transport: Arc<dyn Transport>,
    pub(in crate::forge) secrets: Arc<SecretCache>,
    timeout: Duration,
    pub(in crate::forge) limits: RateLimits,
    /// The cache for single reads outside a scan, such as the check of a repository before each launch.
    pub(in crate::forge) etags: Mutex<EtagCache>,
}

#[derive(Clone, Copy)]
pub(in crate::forge) struct Call<'a> {
    pub method: &'a Method,
    pub url: &'a str,
    pub caller: As<'a>,
    pub body: Option<&'a serde_json::Value>,
    pub etag: Option<&'a str>,
    pub budget: Option<&'a ScanBudget>,
}

/// A forge's reply. Callers get one only for a 2xx or a 304.
pub struct Reply {
    method: Method,
    url: String,
    pub response: Response<Bytes>,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub fn request_id(&self) -> Option<&str> {
        self.header("x-github-request-id").or_else(|| self.header("x-request-id"))
    }

    /// Parses the body as JSON. The error quotes nothing of the reply, which may hold a credential.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        if self.response.body().iter().filter(|byte| **byte == b',').count() > MAX_JSON_VALUES {
            return Err(
                self.error(Failure::TooLarge, &format!("the reply is larger than {MAX_JSON_VALUES} values"))
            );
        }
        serde_json::from_slice(self.response.body()).map_err(|error| {
            let size = self.response.body().len();
            let line = error.line();
            let column = error.column();
            self.error(
                Failure::Malformed,
                &format!("the reply's {size} bytes are not the JSON expected (line {line}, column {column})"),
            )
        })
    }

    pub(in crate::forge) fn error(&self, failure: Failure, body: &str) -> CallError {
        CallError::new(failure, &self.method, &self.url, body)
            .answered(self.response.status().as_u16(), self.request_id())
    }
}

impl Client {
    /// `shared` is where instances share installation tokens. `timeout` applies to each try.
    pub(in crate::forge) fn new(
        forge: Forge,
        dialect: &'static Dialect,
        transport: Arc<dyn Transport>,
        secrets: Arc<SecretCache>,
        shared: Option<Arc<dyn Bucket>>,
        clock: Clock,
        timeout: Duration,
    ) -> Self {
        Self {
            forge,
            dialect,
            clock,
            installations: Installations::new(shared),
            transport,
            secrets,
            timeout,
            limits: RateLimits::default(),
            etags: Mutex::default(),
        }
    }

    /// Makes one try of a call to `path`, which is relative to the API's base.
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

    /// Reads JSON from `path`, and retries failures that may be temporary.
    pub async fn get<T: DeserializeOwned>(&self, path: &str, caller: As<'_>) -> Result<T> {
        retrying(|| async { self.send(Method::GET, path, caller, None).await?.json() }).await
    }

    /// Reads every page of `path`, which may have a query.
    pub async fn list<T: Listed>(
        &self,
        path: &str,
        caller: As<'_>,
        budget: Option<&ScanBudget>,
    ) -> Listing<T> {
        Pager { client: self, path, caller, budget }.read_all().await
    }

    /// Merges in what other function instances have seen of the rate limits, and returns the combined allowance.
    pub fn allowance_with(&self, shared: &Allowance) -> Allowance {
        self.limits.merged_with(shared, self.clock.now())
    }

    /// Whether `owner`'s rate limit has enough to spare for scan work that is not urgent.
    pub fn has_slack(&self, owner: &str, budget: &ScanBudget) -> bool {
        self.limits.has_slack(owner, budget.queued_jobs(), self.clock.now())
    }

    pub(in crate::forge) fn url(&self, path: &str) -> String {
        format!("{}{path}", self.forge.api_url)
    }

    /// Returns the path and query of `target`, relative to the API's base. The host is dropped, because a forge
    /// behind a proxy names itself by another address, and credentials go only to the configured one, whatever a
    /// `Link` or `Location` says.
    pub(in crate::forge) fn path_of(&self, from: &str, target: &str) -> Option<String> {
        let target = Url::parse(from).ok()?.join(target).ok()?;
        let base = Url::parse(&self.forge.api_url).ok()?;
        let path = &target[Position::BeforePath..Position::AfterQuery];
        let below_base = path.strip_prefix(base.path().trim_end_matches('/'));
        Some(below_base.filter(|rest| rest.starts_with('/')).unwrap_or(path).into())
    }

    /// Returns the URL to follow, if the reply is a redirect that should be followed. A redirect to another address
    /// usually means that the forge's `url` is wrong, unless it is GitHub's redirect for a moved repository.
    fn redirect_target(&self, reply: &Reply) -> Option<String> {
        let location = reply.header("location").filter(|_| reply.response.status().is_redirection())?;
        let path = self.path_of(&reply.url, location)?;
        let url = self.url(&path);
        let is_ours = Url::parse(&reply.url).ok()?.join(location).ok()?.as_str() == url;
        (is_ours || (path.starts_with("/repositories/") && url != reply.url)).then_some(url)
    }

    /// Makes the call with this credential, through the redirects of a repository that has moved.
    pub(in crate::forge) async fn call_with(
        &self,
        call: Call<'_>,
        credential: &Credential<'_>,
    ) -> Result<Reply> {
        let mut reply = self.exchange(call, credential).await?;
        for _ in 0..3 {
            let Some(url) = self.redirect_target(&reply) else { break };
            reply = self.exchange(Call { url: &url, ..call }, credential).await?;
        }
        let status = reply.response.status();
        if status.is_success() || (status == StatusCode::NOT_MODIFIED && call.etag.is_some()) {
            return Ok(reply);
        }

        let body = reply.response.body();
        let mut body = String::from_utf8_lossy(&body[..body.len().min(MAX_ERROR_BYTES)])
            .replace(credential.secret.expose(), "[secret]");
        let failure = match self.limits.wait_asked_by(&reply, &body, self.clock.now()) {
            Some(wait) => {
                self.limits.block(credential.payer, wait, self.clock.now());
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

    async fn exchange(&self, call: Call<'_>, credential: &Credential<'_>) -> Result<Reply> {
        let failed = |failure, why: &str| CallError::new(failure, call.method, call.url, why);
        self.check_allowance(call, credential)?;
        let request = self.request(call, &credential.secret).map_err(|_| {
            let why = "the stored token has characters that no token has; run `muster connect`";
            failed(Failure::Refused, why).unsent()
        })?;
        let timeout = match call.budget {
            Some(budget) => self.timeout.min(budget.until().since(self.clock.now()) + SCAN_OVERRUN),
            None => self.timeout,
        };
        let response = match tokio::time::timeout(timeout, self.transport.send(request)).await {
            Ok(Ok(response)) => response,
            Ok(Err(error @ SendError::TooLarge)) => {
                return Err(failed(Failure::TooLarge, &error.to_string()));
            }
            Ok(Err(SendError::NoReply(why))) => return Err(failed(Failure::Unknown, &why)),
            // The forge was not given its full time, so this timeout does not count as its failure.
            Err(_) if timeout < self.timeout => {
                return Err(failed(Failure::Yielded, "no answer before the scan's end"));
            }
            Err(_) => return Err(failed(Failure::Unknown, &format!("no answer in {timeout:.0?}"))),
        };
        let reply = Reply { method: call.method.clone(), url: call.url.into(), response };
        self.limits.meter(credential.payer, &reply, call.budget.is_some(), self.clock.now());
        Ok(reply)
    }

    fn check_allowance(&self, call: Call<'_>, credential: &Credential<'_>) -> Result<()> {
        let unsent = |failure, why| Err(CallError::new(failure, call.method, call.url, why).unsent());
        let now = self.clock.now();
        let account = self.limits.account(credential.payer);
        if let Some(until) = account.blocked_until(now) {
            return unsent(Failure::RateLimited(until.since(now)), "not sent: the forge asked for a pause");
        }
        let points = if call.method == Method::GET { 1 } else { WRITE_POINTS };
        match call.budget {
            Some(budget) if !budget.take(points, &account, now) => {
                unsent(Failure::Yielded, "not sent: left for a later scan")
            }
            _ => Ok(()),
        }
    }

    fn request(&self, call: Call<'_>, secret: &Secret) -> http::Result<Request<Bytes>> {
        let mut request = Request::builder()
            .method(call.method)
            .uri(call.url)
            .header(header::USER_AGENT, concat!("muster/", env!("CARGO_PKG_VERSION")));
        for (name, value) in self.dialect.headers {
            request = request.header(*name, *value);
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
}

/// Makes up to three tries of a call that is safe to repeat. If a scan has no calls or time left for another try, the
/// last try's failure is returned. Otherwise a call that always hangs would seem merely postponed.
pub(in crate::forge) async fn retrying<T, F: Future<Output = Result<T>>>(
    call: impl FnMut() -> F,
) -> Result<T> {
    let mut last_failure = None;
    let outcome = call
        .retry(
            ExponentialBuilder::new()
                .with_min_delay(Duration::from_millis(200))
                .with_factor(4.0)
                .with_max_times(2),
        )
        .adjust(|error: &CallError, backoff| match error.failure {
            Failure::Unknown | Failure::Malformed => backoff,
            Failure::RateLimited(wait) if wait <= MAX_RETRY_WAIT => backoff.map(|backoff| wait + backoff / 4),
            _ => None,
        })
        .notify(|error, _| last_failure = Some(error.clone()))
        .await;
    outcome.map_err(|error| last_failure.filter(|_| error.failure == Failure::Yielded).unwrap_or(error))
}
