//! One budget for a forge's API, shared by scans and launches. Launches come first, but leave the scan a minimum.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::{Time, hours, seconds};

/// The points that GitHub's secondary limit charges for a write. A read costs 1.
pub const WRITE_POINTS: u32 = 5;

/// Points count for a minute, plus a margin because a call is counted when it is planned and is made a little later.
const POINTS_WINDOW: Duration = seconds(62);

/// A scan sets points aside less far ahead than this, and machines' clocks differ by less. A stored time that
/// lies further ahead shows that the clock was set back.
const MAX_AHEAD: Duration = seconds(60);

/// The longest pause that a forge is granted at a time, and the length of its rate-limit window.
pub const MAX_BLOCK: Duration = hours(1);

/// An App can have thousands of installations, and their accounts share one stored item.
const MAX_ACCOUNTS: usize = 200;

/// The name of the account that stands for every owner, where one token serves the whole forge.
pub const ANY_ACCOUNT: &str = "*";

/// The points that were spent over the last minute, summed for each second.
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

    /// Takes back the points that were set aside for the time `at`.
    pub fn release(&mut self, at: Time) {
        self.0.retain(|(when, _)| *when != at);
    }

    pub fn forget_old(&mut self, now: Time) {
        self.0.retain(|(at, _)| counts(*at, now));
    }

    pub fn recent(&self, now: Time) -> u32 {
        self.0.iter().filter(|(at, _)| counts(*at, now)).map(|(_, points)| points).sum()
    }

    /// Returns the next time at which some of the points stop counting.
    pub fn next_relief(&self, now: Time) -> Option<Time> {
        self.0.iter().filter(|(at, _)| counts(*at, now)).map(|(at, _)| *at + POINTS_WINDOW).min()
    }
}

fn counts(spent_at: Time, now: Time) -> bool {
    spent_at + POINTS_WINDOW > now && spent_at <= now + MAX_AHEAD
}

/// Returns the part of a secondary limit that plans may use. The rest covers calls that are not counted in advance.
fn plannable(points_per_minute: u32) -> u32 {
    points_per_minute - points_per_minute / 20
}

/// Returns the points that scans are sure of each minute. On github.com they pay for one call about each of 240
/// repositories in every rotation.
fn min_scan_points(points_per_minute: u32) -> u32 {
    points_per_minute / 15
}

/// What one pass of a scan may spend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanShare {
    pub points: u32,
    /// How many of the points go first to the repositories that are overdue. This is zero unless launches have left
    /// too few for the usual visits.
    pub for_overdue: u32,
}

/// The hourly limit of one installation or token, as its response headers last gave it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    /// The limit is zero if the forge has never reported one.
    pub limit: u32,
    pub remaining: u32,
    pub resets_at: Time,
    /// How much of the limit scans have used since the last reset.
    pub scan_spent: u32,
    /// The forge has asked for no calls until this time.
    pub blocked_until: Time,
    /// When the forge asked for that pause.
    pub blocked_at: Time,
    /// A fingerprint of the token or installation that these limits apply to. It is zero if that is not known.
    pub credential: u32,
    /// How often the credential has changed, so that the newer of two accounts is known without a clock.
    pub generation: u32,
}

impl Account {
    /// Records the credential in use, and resets the account if its limits belong to a different credential.
    pub fn adopt(&mut self, credential: u32) {
        if self.credential != 0 && self.credential != credential {
            *self = Self { generation: self.generation.saturating_add(1), ..Self::default() };
        }
        self.credential = credential;
    }

    pub fn block(&mut self, wait: Duration, now: Time) {
        self.forget_future(now);
        let until = now + wait.min(MAX_BLOCK);
        if until > self.blocked_until {
            self.blocked_until = until;
            self.blocked_at = now;
        }
    }

    /// Returns the time until which no call may be made, if that is still ahead.
    pub fn blocked_until(mut self, now: Time) -> Option<Time> {
        self.forget_future(now);
        Some(self.blocked_until).filter(|until| *until > now)
    }

    /// Drops times that were written before the clock was set back. They would otherwise last longer by as much as
    /// the clock moved.
    fn forget_future(&mut self, now: Time) {
        if self.blocked_at > now + MAX_AHEAD || self.blocked_until > now + MAX_BLOCK + MAX_AHEAD {
            self.blocked_until = Time(0);
            self.blocked_at = Time(0);
        }
        if self.resets_at > now + MAX_BLOCK * 2 + MAX_AHEAD {
            self.resets_at = Time(0);
        }
    }

    /// Merges in another report of this account. Within one hour's window the allowance only shrinks, so the order of
    /// reports does not matter.
    pub fn merge(&mut self, other: &Self) {
        if self.credential != other.credential && self.credential != 0 && other.credential != 0 {
            if (other.generation, other.credential) > (self.generation, self.credential) {
                *self = *other;
            }
            return;
        }
        self.credential = self.credential.max(other.credential);
        self.generation = self.generation.max(other.generation);
        if other.blocked_until > self.blocked_until {
            self.blocked_until = other.blocked_until;
            self.blocked_at = other.blocked_at;
        }
        if other.resets_at > self.resets_at {
            self.limit = other.limit;
            self.remaining = other.remaining;
            self.resets_at = other.resets_at;
            self.scan_spent = other.scan_spent;
        } else if other.resets_at == self.resets_at {
            self.remaining = self.remaining.min(other.remaining);
            self.scan_spent = self.scan_spent.max(other.scan_spent);
        }
    }

    /// How many more calls scans may pay for now. They get under half of the hour's allowance, spread over the
    /// hour, and none of its last tenth.
    pub fn left_for_scans(&self, queued_jobs: u32, now: Time) -> u32 {
        if self.limit == 0 || now >= self.resets_at {
            return u32::MAX;
        }
        let elapsed = 1.0 - self.resets_at.since(now).div_duration_f64(hours(1)).min(1.0);
        let share = (f64::from(self.limit) * 0.45 * (0.25 + 0.75 * elapsed)).ceil() as u32;
        let reserve = (self.limit / 10).saturating_add(queued_jobs).min(self.limit / 2);
        share.saturating_sub(self.scan_spent).min(self.remaining.saturating_sub(reserve))
    }

    pub fn lets_scan(&self, queued_jobs: u32, now: Time) -> bool {
        self.left_for_scans(queued_jobs, now) > 0
    }

    /// Whether scans have enough calls left to spend some on work that can wait.
    pub fn has_slack(&self, queued_jobs: u32, now: Time) -> bool {
        self.left_for_scans(queued_jobs, now) > self.limit / 25
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Allowance {
    /// Each account is under the name of the owner that an App is installed on, or under [`ANY_ACCOUNT`].
    pub accounts: BTreeMap<String, Account>,
    pub scan_points: Points,
}

impl Allowance {
    /// Merges in the accounts of `other`. If there are then too many, it keeps the accounts that are blocked or that
    /// have spent most in the latest hour.
    pub fn merge_accounts(&mut self, other: &Self) {
        for (name, account) in &other.accounts {
            self.accounts.entry(name.clone()).or_default().merge(account);
        }
        if self.accounts.len() > MAX_ACCOUNTS {
            let latest_reset = self.accounts.values().map(|account| account.resets_at).max();
            let hour_began = latest_reset.unwrap_or_default() - hours(1);
            let mut accounts: Vec<_> = std::mem::take(&mut self.accounts).into_iter().collect();
            accounts.sort_by_key(|(_, account)| {
                let spent = account.limit.saturating_sub(account.remaining);
                Reverse((account.blocked_until > hour_began, account.resets_at > hour_began, spent))
            });
            self.accounts = accounts.into_iter().take(MAX_ACCOUNTS).collect();
        }
    }

    /// Drops points that no longer count, and whatever was written before the clock was set back.
    pub fn forget_old(&mut self, now: Time) {
        self.scan_points.forget_old(now);
        self.accounts.values_mut().for_each(|account| account.forget_future(now));
    }

    /// Returns the time until which no call about `owner` may be made, if that is still ahead.
    pub fn blocked_until(&self, owner: &str, now: Time) -> Option<Time> {
        [owner, ANY_ACCOUNT].iter().filter_map(|name| self.accounts.get(*name)?.blocked_until(now)).max()
    }

    /// Returns the account that pays for calls about `owner`, if its hourly window is known and not over.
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

    /// Returns how many points launches and clean-ups may have spent in the last minute. Two scans' minimum is kept
    /// from them, because the last scan's points still count when the next scan begins.
    pub fn points_for_launches(&self, per_minute: u32, now: Time) -> u32 {
        plannable(per_minute)
            .saturating_sub(self.scan_points.recent(now).max(2 * min_scan_points(per_minute)))
    }

    /// Returns the share of one pass if there are `passes` a minute, after the points that launches have used and
    /// still need.
    pub fn scan_share(
        &self,
        per_minute: u32,
        passes: u32,
        launch_points: u32,
        waiting_launches: u32,
        now: Time,
    ) -> ScanShare {
        let free = plannable(per_minute).saturating_sub(launch_points + self.scan_points.recent(now));
        let least = min_scan_points(per_minute) / passes;
        let most = per_minute / 5 * 2 / passes;
        let spare = free.saturating_sub(waiting_launches.saturating_mul(WRITE_POINTS));
        let points = spare.clamp(least, most).min(free);
        ScanShare { points, for_overdue: if points < most * 3 / 4 { least } else { 0 } }
    }
}
