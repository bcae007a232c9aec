//! What the forge's replies say of its rate limits and its clock.

use std::sync::Mutex;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::StatusCode;
use muster_core::model::allowance::{ANY_ACCOUNT, Account, Allowance, MAX_BLOCK};
use muster_core::time::{Time, minutes, seconds};
use sha2::{Digest, Sha256};

use super::Reply;
use crate::lock;

/// GitHub asks for a wait of at least this long after a refusal that names no time.
const DEFAULT_BLOCK: Duration = minutes(1);
const MINUTE_MILLIS: i64 = 60_000;

/// The account that a call is charged to, and the credential that it is made with.
#[derive(Clone, Copy)]
pub(in crate::forge) struct Payer<'a> {
    account: &'a str,
    credential: u32,
}

impl<'a> Payer<'a> {
    /// Identifies the credential by a fingerprint of `identity`. The fingerprint is stored, and is too short to give
    /// away a token.
    pub fn new(account: &'a str, identity: &str) -> Self {
        let digest = Sha256::digest(identity);
        Self { account, credential: u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]]).max(1) }
    }
}

/// The rate limits and the forge's clock, as this function instance has seen them. Calls that the App makes as itself
/// have no payer, and are charged to no account.
#[derive(Default)]
pub(in crate::forge) struct RateLimits {
    allowance: Mutex<Allowance>,
    /// How far the forge's clock is ahead of ours. It is rounded to whole minutes, so that all instances arrive at
    /// the same value.
    clock_offset_millis: AtomicI64,
}

fn number<T: std::str::FromStr>(reply: &Reply, header: &str) -> Option<T> {
    reply.header(header)?.trim().parse().ok()
}

impl RateLimits {
    pub fn merged_with(&self, shared: &Allowance, now: Time) -> Allowance {
        let mut shared = shared.clone();
        shared.forget_old(now);
        let mut known = lock(&self.allowance);
        known.forget_old(now);
        known.merge_accounts(&shared);
        Allowance { accounts: known.accounts.clone(), scan_points: shared.scan_points }
    }

    /// Switches every account to a personal token. Such a token pays for every owner, so no limit of another
    /// credential applies any more.
    pub fn use_token(&self, payer: Payer<'_>) {
        let mut known = lock(&self.allowance);
        known.accounts.entry(ANY_ACCOUNT.into()).or_default();
        known.accounts.values_mut().for_each(|account| account.adopt(payer.credential));
    }

    /// Switches to an App, after which the limits and pauses of an earlier personal token no longer apply.
    pub fn use_app(&self, app: u64) {
        if let Some(account) = lock(&self.allowance).accounts.get_mut(ANY_ACCOUNT) {
            account.adopt(Payer::new(ANY_ACCOUNT, &format!("app {app}")).credential);
        }
    }

    /// Returns the payer's account, which is reset first if it belonged to another credential.
    pub fn account(&self, payer: Option<Payer<'_>>) -> Account {
        let Some(payer) = payer else { return Account::default() };
        let mut known = lock(&self.allowance);
        let account = known.accounts.entry(payer.account.into()).or_default();
        account.adopt(payer.credential);
        *account
    }

    /// Edits the payer's account, unless its credential has been replaced. A reply to a call with the old credential
    /// says nothing of the new one.
    fn edit(&self, payer: Option<Payer<'_>>, edit: impl FnOnce(&mut Account)) {
        if let Some(payer) = payer
            && let Some(account) = lock(&self.allowance).accounts.get_mut(payer.account)
            && account.credential == payer.credential
        {
            edit(account);
        }
    }

    pub fn block(&self, payer: Option<Payer<'_>>, wait: Duration, now: Time) {
        self.edit(payer, |account| account.block(wait, now));
    }

    pub fn has_slack(&self, owner: &str, queued_jobs: u32, now: Time) -> bool {
        let known = lock(&self.allowance);
        known.account_of(owner, now).is_none_or(|account| account.has_slack(queued_jobs, now))
    }

    pub fn by_forge_clock(&self, ours: Time) -> Time {
        Time(ours.0.saturating_add(self.clock_offset_millis.load(Relaxed)))
    }

    pub fn by_our_clock(&self, theirs: Time) -> Time {
        Time(theirs.0.saturating_sub(self.clock_offset_millis.load(Relaxed)))
    }

    fn note_date(&self, reply: &Reply, now: Time) {
        let parser = jiff::fmt::rfc2822::DateTimeParser::new();
        let Some(date) = reply.header("date").and_then(|date| parser.parse_timestamp(date).ok()) else {
            return;
        };
        let offset = Time::from(date).0 - now.0;
        // The margin keeps an offset of about half a minute from flipping with each reply.
        if (offset - self.clock_offset_millis.load(Relaxed)).abs() > MINUTE_MILLIS * 3 / 4 {
            let whole_minutes = (offset + MINUTE_MILLIS / 2).div_euclid(MINUTE_MILLIS);
            self.clock_offset_millis.store(whole_minutes * MINUTE_MILLIS, Relaxed);
        }
    }

    fn reset_time(&self, reply: &Reply) -> Option<Time> {
        number(reply, "x-ratelimit-reset").map(|at| self.by_our_clock(Time::from_epoch_seconds(at)))
    }

    pub fn meter(&self, payer: Option<Payer<'_>>, reply: &Reply, scanning: bool, now: Time) {
        self.note_date(reply, now);
        if reply.header("x-ratelimit-resource").is_some_and(|resource| resource != "core") {
            return;
        }
        let Some(limit) = number(reply, "x-ratelimit-limit") else { return };
        let Some(remaining) = number(reply, "x-ratelimit-remaining") else { return };
        let Some(resets_at) = self.reset_time(reply).map(|at| at.min(now + MAX_BLOCK * 2)) else { return };
        self.edit(payer, |account| {
            account.merge(&Account { limit, remaining, resets_at, ..Account::default() });
            account.scan_spent += u32::from(scanning && reply.response.status() != StatusCode::NOT_MODIFIED);
            if remaining == 0 {
                account.block(resets_at.since(now), now);
            }
        });
    }

    /// Returns how long the forge asks Muster to wait, if the reply is a refusal because of a rate limit.
    pub fn wait_asked_by(&self, reply: &Reply, body: &str, now: Time) -> Option<Duration> {
        let exhausted = number(reply, "x-ratelimit-remaining") == Some(0_u32);
        let limited = match reply.response.status() {
            StatusCode::TOO_MANY_REQUESTS => true,
            StatusCode::FORBIDDEN => {
                exhausted
                    || reply.header("retry-after").is_some()
                    || body.to_lowercase().contains("rate limit")
            }
            _ => false,
        };
        let until_reset = self.reset_time(reply).filter(|_| exhausted).map(|at| at.since(now));
        let wait = number(reply, "retry-after").map(seconds).or(until_reset).unwrap_or(DEFAULT_BLOCK);
        limited.then(|| wait.clamp(seconds(1), MAX_BLOCK))
    }
}
