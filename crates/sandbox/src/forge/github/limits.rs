//! This module applies GitHub's primary limit (calls an hour) and secondary limit (points a minute).

use std::collections::VecDeque;

use http::{HeaderValue, StatusCode};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{Caller, GitHubState, refuse};
use crate::forge::wire::{self, Answer, Incoming, Refusal, Reply};
use crate::forge::{Call, Forge, Limits};

const MINUTE: SignedDuration = SignedDuration::from_mins(1);

#[derive(Default)]
pub(super) struct Allowance {
    used: u32,
    /// The end of the current hour, in seconds since the epoch. The first call after it starts a new hour.
    reset: i64,
    /// The time and points of each call in the last minute, oldest first.
    recent: VecDeque<(Timestamp, u32)>,
    points: u32,
}

impl Allowance {
    fn catch_up(&mut self, now: Timestamp) {
        if now.as_second() >= self.reset {
            self.used = 0;
            self.reset = now.as_second() + 3600;
        }
        while let Some((_, points)) = self.recent.pop_front_if(|(at, _)| now.duration_since(*at) >= MINUTE) {
            self.points -= points;
        }
    }

    /// Spends `points` if the secondary limit allows it, and returns whether it did.
    fn spend(&mut self, points: u32, limits: Limits, now: Timestamp) -> bool {
        let fits = self.points + points <= limits.points_per_minute;
        if fits {
            self.recent.push_back((now, points));
            self.points += points;
        }
        fits
    }

    fn remaining(&self, limits: Limits) -> u32 {
        limits.calls_per_hour.saturating_sub(self.used)
    }
}

impl GitHubState {
    /// Sets how many calls the personal tokens and every installation have used in their present hour.
    pub fn set_used(&mut self, used: u32, now: Timestamp) {
        let installations = self.installations.owners.values().map(|&owner| Caller::Installation(owner));
        for caller in installations.chain([Caller::User]).collect::<Vec<_>>() {
            self.allowance(caller, now).used = used;
        }
    }

    fn allowance(&mut self, caller: Caller, now: Timestamp) -> &mut Allowance {
        let allowance = self.allowances.entry(caller).or_default();
        allowance.catch_up(now);
        allowance
    }
}

/// Serves a call unless a limit refuses it, then counts it and adds the rate-limit headers.
pub(super) fn metered(
    forge: &mut Forge,
    request: &Incoming,
    caller: Caller,
    call: Call,
    serve: impl FnOnce(&mut Forge) -> Reply,
) -> Reply {
    let now = request.now;
    let limits = forge.settings.limits.filter(|_| caller != Caller::App);
    let refusal = limits.and_then(|limits| check_limits(forge, request, caller, call, limits));
    let mut paid = false;
    let mut response = refusal.map(refuse).unwrap_or_else(|| {
        let response = serve(forge);
        paid =
            response.status() != StatusCode::NOT_MODIFIED && call != Call::RateLimit && caller != Caller::App;
        let count = forge.usage.count(call);
        *(if paid { &mut count.paid } else { &mut count.free }) += 1;
        response
    });
    if let Some(limits) = limits {
        let allowance = forge.github.allowance(caller, now);
        allowance.used += u32::from(paid);
        let headers = response.headers_mut();
        headers.insert("x-ratelimit-limit", limits.calls_per_hour.into());
        headers.insert("x-ratelimit-remaining", allowance.remaining(limits).into());
        headers.insert("x-ratelimit-used", allowance.used.into());
        headers.insert("x-ratelimit-reset", allowance.reset.into());
        headers.insert("x-ratelimit-resource", HeaderValue::from_static("core"));
    }
    response
}

fn check_limits(
    forge: &mut Forge,
    request: &Incoming,
    caller: Caller,
    call: Call,
    limits: Limits,
) -> Option<Refusal> {
    let now = request.now;
    let allowance = forge.github.allowance(caller, now);
    if allowance.remaining(limits) == 0 && call != Call::RateLimit {
        forge.usage.count(call).refused_primary += 1;
        return Some(Refusal::new(StatusCode::FORBIDDEN, "API rate limit exceeded."));
    }
    if !allowance.spend(if request.method() == "GET" { 1 } else { 5 }, limits, now) {
        forge.usage.count(call).refused_secondary += 1;
        let refusal = Refusal::new(StatusCode::FORBIDDEN, "You have exceeded a secondary rate limit.");
        return Some(refusal.with_header("retry-after", MINUTE.as_secs().to_string()));
    }
    None
}

pub(super) fn get_rate_limit(forge: &mut Forge, caller: Caller, now: Timestamp) -> Answer {
    let disabled = || Refusal::new(StatusCode::NOT_FOUND, "Rate limiting is not enabled.");
    let limits = forge.settings.limits.ok_or_else(disabled)?;
    let allowance = forge.github.allowance(caller, now);
    let core = json!({
        "limit": limits.calls_per_hour, "remaining": allowance.remaining(limits),
        "used": allowance.used, "reset": allowance.reset,
    });
    let search = json!({ "limit": 30, "remaining": 30, "used": 0, "reset": now.as_second() + 60 });
    Ok(wire::ok(&json!({ "resources": { "core": core, "search": search }, "rate": core })))
}
