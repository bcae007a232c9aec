//! One budget for a forge's API, shared by scans and launches. Launches come first.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::{Time, hours, seconds};

/// What GitHub's secondary limit charges for a write. A read costs 1.
pub const WRITE_POINTS: u32 = 5;

/// A minute, and time for a call that was counted when it was planned to be made.
const POINTS_WINDOW: Duration = seconds(62);

/// The account that stands for all, where one token serves the whole forge.
pub const ANY_ACCOUNT: &str = "*";

/// Points spent over the last minute, by the second.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Points(Vec<(Time, u32)>);

impl Points {
    pub fn spend(&mut self, points: u32, at: Time) {
        match self.0.last_mut() {
            Some((last, sum)) if last.epoch_seconds() == at.epoch_seconds() => {
                (*last, *sum) = (at.max(*last), *sum + points)
            }
            _ if points > 0 => self.0.push((at, points)),
            _ => {}
        }
    }

    /// Takes back what was set aside for `at`.
    pub fn release(&mut self, at: Time) {
        self.0.retain(|(when, _)| *when != at);
    }

    pub fn forget_old(&mut self, now: Time) {
        self.0.retain(|(at, _)| *at + POINTS_WINDOW > now);
    }

    pub fn recent(&self, now: Time) -> u32 {
        self.0.iter().filter(|(at, _)| *at + POINTS_WINDOW > now).map(|(_, points)| points).sum()
    }

    /// When some of them next stop counting.
    pub fn next_relief(&self, now: Time) -> Option<Time> {
        self.0.iter().map(|(at, _)| *at + POINTS_WINDOW).filter(|relief| *relief > now).min()
    }
}

/// The part of a secondary limit that is planned with. The rest covers calls that nobody counts ahead.
pub fn plannable(points_per_minute: u32) -> u32 {
    points_per_minute - points_per_minute / 20
}

/// The hourly limit of one installation or token, as its response headers last gave it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    /// Zero if the forge has never named one.
    pub limit: u32,
    pub remaining: u32,
    pub resets_at: Time,
    /// What scans have paid since the last reset.
    pub scan_spent: u32,
    /// The forge asked for no calls until then.
    pub blocked_until: Time,
}

impl Account {
    /// Within one hour's window the allowance only shrinks, so the order of reports does not matter.
    pub fn merge(&mut self, other: &Self) {
        let blocked_until = self.blocked_until.max(other.blocked_until);
        if other.resets_at > self.resets_at {
            *self = *other;
        } else if other.resets_at == self.resets_at {
            self.remaining = self.remaining.min(other.remaining);
            self.scan_spent = self.scan_spent.max(other.scan_spent);
        }
        self.blocked_until = blocked_until;
    }

    /// Scans get under half of the hour's allowance, spread over the hour, and none of its last tenth.
    pub fn lets_scan(&self, queued_jobs: u32, now: Time) -> bool {
        if self.limit == 0 || now >= self.resets_at {
            return true;
        }
        let elapsed = 1.0 - self.resets_at.since(now).div_duration_f64(hours(1)).min(1.0);
        let share = f64::from(self.limit) * 0.45 * (0.25 + 0.75 * elapsed);
        let reserve = (self.limit / 10 + queued_jobs).min(self.limit / 2);
        f64::from(self.scan_spent) < share && self.remaining > reserve
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allowance {
    /// By the owner that an App is installed on, or under [`ANY_ACCOUNT`].
    pub accounts: BTreeMap<String, Account>,
    pub scan_points: Points,
}

impl Allowance {
    pub fn merge_accounts(&mut self, other: &Self) {
        for (name, account) in &other.accounts {
            self.accounts.entry(name.clone()).or_default().merge(account);
        }
    }

    /// Until when no call about `owner` may be made, if that is still ahead.
    pub fn blocked_until(&self, owner: &str, now: Time) -> Option<Time> {
        [owner, ANY_ACCOUNT]
            .iter()
            .filter_map(|name| Some(self.accounts.get(*name)?.blocked_until))
            .max()
            .filter(|until| *until > now)
    }

    /// The account that pays for calls about `owner`, if its hour is known and not over.
    pub fn account_of(&self, owner: &str, now: Time) -> Option<&Account> {
        [owner, ANY_ACCOUNT]
            .iter()
            .filter_map(|name| self.accounts.get(*name))
            .find(|account| account.resets_at > now)
    }

    /// The account that is closest to its limit.
    pub fn tightest(&self, now: Time) -> Option<&Account> {
        self.accounts
            .values()
            .filter(|account| account.limit > 0 && account.resets_at > now)
            .min_by_key(|account| account.remaining)
    }

    /// The calls that one of a minute's `passes` scans may make, after what launches have used and still want.
    pub fn points_for_scan(
        &self,
        per_minute: u32,
        passes: u32,
        launch_points: u32,
        waiting_launches: u32,
        now: Time,
    ) -> u32 {
        let free = plannable(per_minute).saturating_sub(launch_points + self.scan_points.recent(now));
        // Even a long burst leaves enough to keep an eye on active repositories.
        let least = per_minute / 15 / passes;
        let most = per_minute * 2 / 5 / passes;
        free.saturating_sub(waiting_launches * WRITE_POINTS).clamp(least, most).min(free)
    }
}
