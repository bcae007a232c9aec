//! The budget of calls and time that a scan may spend.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard};

use muster_core::model::allowance::Account;
use muster_core::time::Time;

use super::EtagCache;
use crate::lock;

/// A handle through which one piece of a scan's work uses the calls, time and ETags that the whole scan shares.
pub struct ScanBudget {
    shared: Arc<Shared>,
    /// Whether the work has paid for a call.
    begun: Arc<AtomicBool>,
    overdraft: AtomicU32,
    retries: bool,
}

pub struct Spent {
    pub points: u32,
    /// How many of `points` went beyond the budget.
    pub overdrawn: u32,
}

struct Shared {
    limit: AtomicU32,
    spent: AtomicU32,
    /// The number of queued jobs. Each will need a registration, for which the scan must leave room in the rate
    /// limit.
    queued_jobs: AtomicU32,
    until: Time,
    etags: Mutex<EtagCache>,
}

impl ScanBudget {
    /// Creates a budget that has no points until it is refilled.
    pub fn new(until: Time, etags: EtagCache) -> Self {
        let shared = Shared {
            limit: AtomicU32::new(0),
            spent: AtomicU32::new(0),
            queued_jobs: AtomicU32::new(0),
            until,
            etags: Mutex::new(etags),
        };
        Self { shared: Arc::new(shared), begun: Arc::default(), overdraft: AtomicU32::new(0), retries: true }
    }

    pub fn refill(&self, points: u32, queued_jobs: u32) {
        self.shared.limit.store(points, Relaxed);
        self.shared.queued_jobs.store(queued_jobs, Relaxed);
    }

    /// Returns a handle for a new piece of work. Unless `retries` is set, each of its reads gets only one try.
    pub fn for_work(&self, retries: bool) -> Self {
        Self { begun: Arc::default(), retries, ..self.with_overdraft(0) }
    }

    /// Returns a handle that may make `calls` more calls after the budget is spent, provided that the work has
    /// already paid for its first call.
    pub fn with_overdraft(&self, calls: u32) -> Self {
        Self {
            shared: self.shared.clone(),
            begun: self.begun.clone(),
            overdraft: AtomicU32::new(calls),
            retries: self.retries,
        }
    }

    pub fn without_retries_if(self, is_failing: bool) -> Self {
        Self { retries: self.retries && !is_failing, ..self }
    }

    pub fn has_begun(&self) -> bool {
        self.begun.load(Relaxed)
    }

    /// Returns what has been spent since the last call of this method.
    pub fn take_spent(&self) -> Spent {
        let points = self.shared.spent.swap(0, Relaxed);
        let limit = self.shared.limit.load(Relaxed);
        self.shared.limit.store(limit.saturating_sub(points), Relaxed);
        Spent { points, overdrawn: points.saturating_sub(limit) }
    }

    pub fn left(&self, now: Time) -> u32 {
        if now >= self.until() {
            return 0;
        }
        self.shared.limit.load(Relaxed).saturating_sub(self.shared.spent.load(Relaxed))
    }

    pub fn until(&self) -> Time {
        self.shared.until
    }

    pub fn etags(&self) -> MutexGuard<'_, EtagCache> {
        lock(&self.shared.etags)
    }

    pub(in crate::forge) fn retries(&self) -> bool {
        self.retries
    }

    pub(in crate::forge) fn queued_jobs(&self) -> u32 {
        self.shared.queued_jobs.load(Relaxed)
    }

    /// Pays for a call on `account`, if the scan may make it.
    pub(in crate::forge) fn take(&self, points: u32, account: &Account, now: Time) -> bool {
        let affordable = self.left(now) >= points && account.lets_scan(self.queued_jobs(), now);
        let overdraw = || self.overdraft.try_update(Relaxed, Relaxed, |calls| calls.checked_sub(1)).is_ok();
        let allowed = affordable || (self.has_begun() && now < self.until() && overdraw());
        if allowed {
            self.shared.spent.fetch_add(points, Relaxed);
            self.begun.store(true, Relaxed);
        }
        allowed
    }
}
