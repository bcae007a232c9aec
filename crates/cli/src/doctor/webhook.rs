//! Checks whether the forge sends the right events to the stack, and whether the stack accepts them.

use aws_lc_rs::hmac;
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::StatusCode;
use muster_core::config::Forge;
use muster_core::model::repo::Scope;
use muster_core::text::truncated;
use muster_core::time::seconds;
use muster_engine::forge::{Api, As};
use muster_engine::ports::secrets::{RECHECK_AFTER, Secret};
use muster_engine::ports::transport::Transport;
use serde::Deserialize;

use super::access::{CALLS_AT_ONCE, Reached};
use super::check::{Finding, Outcome, unless_troubled};
use crate::connect::app::{self, Settings};
use crate::connect::hooks::{self, Hook};
use crate::connect::needs;
use crate::forge::setup;
use crate::site::Site;
use crate::terminal::some_of;

struct Expected<'a> {
    forge: &'a Forge,
    url: String,
    events: Vec<&'static str>,
    secrets: &'a [Secret],
    /// The command that repairs a hook.
    connect: String,
    /// A warning of what an existing hook loses when `connect` repairs it, written to follow the end of a sentence.
    repair_caveat: String,
}

#[derive(Deserialize)]
struct Delivery {
    event: String,
    status: String,
    delivered_at: String,
}

pub async fn examine(site: &Site, Reached { api, app, .. }: &Reached, secrets: &[Secret]) -> Vec<Finding> {
    let forge = api.forge();
    let url = match site.webhook_url(forge) {
        Ok(url) => url,
        Err(error) => return vec![Finding::unchecked(error)],
    };
    let connect = site.command(&format!("connect {}", forge.name));
    let repair_caveat = if setup(forge.kind).hides_authorization(api).await {
        format!(". {}", hooks::AUTHORIZATION_IS_LOST)
    } else {
        String::new()
    };
    let events = needs::events(&site.config, forge);
    let expected = Expected { forge, url, events, secrets, connect, repair_caveat };
    let sends = format!("sends {} to {}", expected.events.join(", "), expected.url);
    if let Some(app) = app {
        let finding = match app::webhook_url(api).await {
            Ok(url) => expected.judge_app(app, url.as_deref()),
            Err(error) => Finding::unchecked(error),
        };
        let last = expected.last_delivery(api, "/app/hook", As::App).await;
        return unless_troubled([finding, last], format!("the App {sends}"));
    }
    let places = match hooks::places(api).await {
        Ok(places) if places.is_empty() => return vec![Finding::unchecked("no repository matches `repos`")],
        Ok(places) => places,
        Err(gap) => return vec![Finding::unchecked(gap)],
    };
    let findings =
        stream::iter(&places).map(|place| expected.examine_place(api, place)).buffered(CALLS_AT_ONCE);
    unless_troubled(findings.collect::<Vec<_>>().await, format!("the hook of {} {sends}", some_of(&places)))
}

impl Expected<'_> {
    async fn examine_place(&self, api: &Api, place: &Scope) -> Finding {
        let hooks = match hooks::list(api, place).await {
            Ok(hooks) => hooks,
            Err(gap) => return Finding::unchecked(gap),
        };
        let ours = hooks.iter().filter(|hook| hooks::same_address(hook.url(), &self.url));
        match ours.map(|hook| (hook, self.judge_hook(place, hook))).min_by_key(|(_, finding)| finding.outcome)
        {
            None => self.judge_absence(place, &hooks),
            Some((hook, Finding { outcome: Outcome::Pass, .. }))
                if setup(self.forge.kind).conventions().lists_deliveries =>
            {
                self.last_delivery(api, &format!("{}/{}", hooks::path(place), hook.id), As::Owner(place))
                    .await
            }
            Some((_, finding)) => finding,
        }
    }

    fn judge_absence(&self, place: &Scope, hooks: &[Hook]) -> Finding {
        let route = format!("/webhook/{}", self.forge.name);
        let alike = hooks.iter().map(|hook| hooks::address(hook.url())).find(|url| url.ends_with(&route));
        let hint = alike.map(|url| format!(", only one to {url}")).unwrap_or_default();
        Finding::fail(format!("{place} has no hook to {}{hint}", self.url), format!("run `{}`", self.connect))
    }

    fn judge_hook(&self, place: &Scope, hook: &Hook) -> Finding {
        let mut faults = hook.faults(&self.events);
        if hook.is_marked() && !self.secrets.iter().any(|secret| hook.is_marked_with(secret)) {
            faults.push("was made with a secret that the stack does not hold".into());
        }
        let needs_mark = !setup(self.forge.kind).conventions().can_change_hook_secret;
        if faults.is_empty() && needs_mark && !hook.is_marked() {
            let detail = format!("the hook of {place} was made by hand, and Gitea does not show its secret");
            return Finding::warn(
                detail,
                format!("run `{}` to make it anew with the stack's{}", self.connect, self.repair_caveat),
            );
        }
        if faults.is_empty() {
            return Finding::pass("");
        }
        Finding::fail(
            format!("the hook of {place} {}", faults.join(" and ")),
            format!("run `{}`{}", self.connect, self.repair_caveat),
        )
    }

    fn judge_app(&self, app: &Settings, url: Option<&str>) -> Finding {
        let page = app.page(self.forge);
        let connect = &self.connect;
        match (url, hooks::subscription_fault(&app.grant.events, &self.events)) {
            (None, _) => Finding::fail(
                "the App's webhook is off",
                format!("at {page} tick Active and enter {} as its URL, then run `{connect}`", self.url),
            ),
            (Some(url), _) if !hooks::same_address(url, &self.url) => Finding::fail(
                format!("the App's webhook points at {}", hooks::address(url)),
                format!("run `{connect} --replace-webhook`"),
            ),
            (_, Some(fault)) => Finding::fail(
                format!("the App {fault}"),
                format!("tick it under \"Subscribe to events\" at {page}/permissions"),
            ),
            _ => Finding::pass(""),
        }
    }

    /// Judges the hook's last `workflow_job` delivery. A failed delivery is only a warning, because the cause may
    /// have been mended since.
    async fn last_delivery(&self, api: &Api, hook: &str, caller: As<'_>) -> Finding {
        let newest_first = api.client.get::<Vec<Delivery>>(&format!("{hook}/deliveries"), caller).await;
        match newest_first.map(|all| all.into_iter().find(|delivery| delivery.event == "workflow_job")) {
            Err(error) => Finding::unchecked(error),
            Ok(Some(Delivery { status, delivered_at, .. })) if status != "OK" => Finding::warn(
                format!("GitHub's last workflow_job delivery, at {delivered_at}, failed: {status}"),
                format!("the hook's Recent Deliveries page has the reply; for a 401, run `{}`", self.connect),
            ),
            Ok(_) => Finding::pass(""),
        }
    }
}

/// Sends a signed `ping`, which passes through the gateway, the function and the secret, and records nothing.
pub async fn ping(site: &Site, forge: &Forge, secrets: &[Secret]) -> Finding {
    let connect = site.command(&format!("connect {}", forge.name));
    let Some(secret) = secrets.first() else {
        return Finding::fail("the stack has no webhook secret for this forge", format!("run `{connect}`"));
    };
    let mut answer = send_ping(site, forge, secret).await;
    if answer.as_ref().is_ok_and(|reply| reply.status() == StatusCode::UNAUTHORIZED) {
        // The function may have read the secret just before it was written.
        tokio::time::sleep(RECHECK_AFTER).await;
        answer = send_ping(site, forge, secret).await;
    }
    let reply = match answer {
        Ok(reply) => reply,
        Err(error) => return Finding::unchecked(error.context("no answer to a ping")),
    };
    if !reply.status().is_success() {
        let body = truncated(&String::from_utf8_lossy(reply.body()), 300);
        let deploy = site.command("deploy");
        let stack = &site.stack.name;
        return Finding::fail(
            format!("a signed ping got {}: {body}", reply.status()),
            format!(
                "if the forge is new in the config, run `{deploy}`; otherwise see the log \
                 /muster/{stack}/webhook"
            ),
        );
    }
    match secrets {
        [_] => Finding::pass("the stack accepts a signed ping"),
        _ => Finding::warn(
            "a rotation is unfinished, so an old secret is still accepted",
            format!("run `{connect}`"),
        ),
    }
}

async fn send_ping(site: &Site, forge: &Forge, secret: &Secret) -> anyhow::Result<http::Response<Bytes>> {
    const BODY: &[u8] = b"{}";
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.expose().as_bytes()), BODY);
    let request = http::Request::post(site.webhook_url(forge)?)
        .header("content-type", "application/json")
        .header("x-github-event", "ping")
        .header("x-hub-signature-256", format!("sha256={}", hex::encode(signature)))
        .body(Bytes::from(BODY))?;
    tokio::time::timeout(seconds(35), site.network().send(request)).await?.map_err(anyhow::Error::msg)
}
