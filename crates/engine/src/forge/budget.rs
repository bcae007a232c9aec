//! What a scan may spend.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use muster_core::allowance::Account;
use muster_core::time::Time;

use super::EtagCache;
use crate::lock;

/// One piece of work's handle on the calls, time and ETags that all of a scan's work shares.
pub struct ScanBudget {
    shared: Arc<Shared>,
    overdraft: AtomicU32,
    retries: bool,
}

struct Shared {
    limit: AtomicU32,
    spent: AtomicU32,
    /// Each will need a registration, which scanning must leave room for.
    queued_jobs: AtomicU32,
    until: Time,
    etags: Mutex<EtagCache>,
}

impl ScanBudget {
    /// It has no points until it is refilled.
    pub fn new(until: Time, etags: EtagCache) -> Self {
        let shared = Shared {
            limit: AtomicU32::new(0),
            spent: AtomicU32::new(0),
            queued_jobs: AtomicU32::new(0),
            until,
            etags: Mutex::new(etags),
        };
        Self { shared: Arc::new(shared), overdraft: AtomicU32::new(0), retries: true }
    }

    pub fn refill(&self, points: u32, queued_jobs: u32) {
        self.shared.limit.store(points, Relaxed);
        self.shared.queued_jobs.store(queued_jobs, Relaxed);
    }

    /// A handle that may make this many more `calls` when the budget is spent. Work that has paid for its first
    /// step can then finish one that lasts, however short the calls run.
    pub fn with_overdraft(&self, calls: u32) -> Self {
        Self { shared: self.shared.clone(), overdraft: AtomicU32::new(calls), retries: self.retries }
    }

    /// A handle for what is known to fail, whose reads are worth one try each unless it `retries`.
    pub fn with_retries(&self, retries: bool) -> Self {
        Self { retries, ..self.with_overdraft(0) }
    }

    /// The points spent since this was last called.
    pub fn take_spent(&self) -> u32 {
        let spent = self.shared.spent.swap(0, Relaxed);
        let limit = self.shared.limit.load(Relaxed);
        self.shared.limit.store(limit.saturating_sub(spent), Relaxed);
        spent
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

    pub(super) fn retries(&self) -> bool {
        self.retries
    }

    pub(super) fn queued_jobs(&self) -> u32 {
        self.shared.queued_jobs.load(Relaxed)
    }

    /// Pays for a call on `account`, if the scan may make it.
    pub(super) fn take(&self, points: u32, account: &Account, now: Time) -> bool {
        let affordable = self.left(now) >= points && account.lets_scan(self.queued_jobs(), now);
        let overdraw = || self.overdraft.fetch_update(Relaxed, Relaxed, |calls| calls.checked_sub(1)).is_ok();
        let allowed = affordable || (now < self.until() && overdraw());
        if allowed {
            self.shared.spent.fetch_add(points, Relaxed);
        }
        allowed
    }
}
