//! What one scan may spend, and the ETags that let it spend less.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use muster_core::time::{Time, minutes};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::lock;

/// Pages by URL, each cut down to what Muster reads.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct EtagCache(BTreeMap<String, CachedPage>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct CachedPage {
    pub etag: String,
    pub content: Box<RawValue>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
    pub used_at: Time,
}

pub struct ScanBudget {
    most_calls: u32,
    calls: AtomicU32,
    pub(super) until: Time,
    /// Each will need a registration, which scanning must leave room for.
    pub(super) queued_jobs: u32,
    pages: Mutex<EtagCache>,
}

impl ScanBudget {
    pub fn new(most_calls: u32, until: Time, queued_jobs: u32, pages: EtagCache) -> Self {
        Self { most_calls, calls: AtomicU32::new(0), until, queued_jobs, pages: Mutex::new(pages) }
    }

    pub fn calls(&self) -> u32 {
        self.calls.load(Ordering::Relaxed)
    }

    pub fn are_spent(&self, now: Time) -> bool {
        self.calls() >= self.most_calls || now >= self.until
    }

    /// The cache, without pages that have gone unused for longer than a rotation takes.
    pub fn take_pages(&self, now: Time) -> EtagCache {
        let mut pages = std::mem::take(&mut *lock(&self.pages));
        pages.0.retain(|_, page| page.used_at + minutes(40) > now);
        pages
    }

    pub(super) fn take(&self, points: u32, now: Time) -> bool {
        let within = |calls: u32| calls.checked_add(points).filter(|calls| *calls <= self.most_calls);
        now < self.until && self.calls.fetch_update(Ordering::Relaxed, Ordering::Relaxed, within).is_ok()
    }

    pub(super) fn recall(&self, url: &str, now: Time) -> Option<CachedPage> {
        let mut pages = lock(&self.pages);
        let page = pages.0.get_mut(url)?;
        page.used_at = now;
        Some(page.clone())
    }

    pub(super) fn remember(&self, url: &str, page: CachedPage) {
        lock(&self.pages).0.insert(url.into(), page);
    }
}
