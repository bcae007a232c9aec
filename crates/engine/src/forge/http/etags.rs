//! Conditional reads, and the cache of what they read before. A 304 does not count toward GitHub's hourly limit.

use std::collections::BTreeMap;
use std::time::Duration;

use http::{Method, StatusCode};
use muster_core::model::repo::Repo;
use muster_core::text::truncated;
use muster_core::time::{Time, minutes};
use muster_core::timing::{CLOCKS_DIFFER_BY, ETAG_LIFETIME};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::client::{Call, retrying};
use super::pager::Page;
use super::{As, Client, Listed, Reply, ScanBudget};
use crate::error::Result;
use crate::lock;

/// The cache is held in memory and written to the bucket. 3,000 repositories take a third of this.
const MAX_CACHE_BYTES: usize = 12 << 20;
/// The size limit for one entry, which keeps a single page from evicting most of the others.
const MAX_ENTRY_BYTES: usize = MAX_CACHE_BYTES / 3;
/// The bytes that an entry takes in addition to its text.
const ENTRY_OVERHEAD_BYTES: usize = 100;
const RESUME_WITHIN: Duration = minutes(10);
/// A shorter ETag could be a version number, which means nothing at another address.
const MIN_DIGEST_CHARS: usize = 16;

/// A cache of pages by owner and URL, each cut down to what Muster reads. It also holds the state of listings that
/// were cut short.
#[derive(Debug, Default, Deserialize)]
#[serde(from = "BTreeMap<String, Entry>")]
pub struct EtagCache {
    entries: BTreeMap<String, Entry>,
    bytes: usize,
}

impl Serialize for EtagCache {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.entries.serialize(serializer)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    etag: String,
    content: Box<RawValue>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    next: Option<String>,
    used_at: Time,
}

impl Entry {
    fn new(etag: &str, content: &impl Serialize, next: Option<String>, now: Time) -> Option<Self> {
        Some(Self { etag: etag.into(), content: to_raw_value(content).ok()?, next, used_at: now })
    }

    /// Whether the entry was used in the last `time`. A time of use in the future was written before the clock was
    /// set back, so it does not count.
    fn was_used_within(&self, time: Duration, now: Time) -> bool {
        (now - time..now + CLOCKS_DIFFER_BY).contains(&self.used_at)
    }

    fn bytes(&self, key: &str) -> usize {
        let next = self.next.as_ref().map_or(0, String::len);
        key.len() + self.etag.len() + self.content.get().len() + next + ENTRY_OVERHEAD_BYTES
    }
}

impl From<BTreeMap<String, Entry>> for EtagCache {
    fn from(entries: BTreeMap<String, Entry>) -> Self {
        Self { bytes: entries.iter().map(|(key, entry)| entry.bytes(key)).sum(), entries }
    }
}

/// The last empty list of one kind that the forge sent.
#[derive(Serialize, Deserialize)]
struct EmptyList {
    url: String,
    /// Whether an empty list at another address had the same ETag.
    shared: bool,
}

/// Content that was read before, and that is still valid if the forge answers 304 to this ETag.
struct Cached<T> {
    etag: String,
    content: T,
    next: Option<String>,
}

impl EtagCache {
    pub fn forget_unused(&mut self, now: Time) {
        self.retain(|_, entry| entry.was_used_within(ETAG_LIFETIME, now));
    }

    /// Drops the pages cached under a repository's name. This is needed when another repository has taken the name.
    pub fn forget_repo(&mut self, repo: &Repo) {
        let path = format!("/repos/{repo}");
        let below = format!("{path}/");
        self.retain(|key, _| !key.ends_with(&path) && !key.contains(&below));
    }

    fn retain(&mut self, keep: impl Fn(&str, &Entry) -> bool) {
        let mut entries = std::mem::take(&mut self.entries);
        entries.retain(|key, entry| keep(key, entry));
        *self = entries.into();
    }

    fn remove(&mut self, key: &str) -> Option<Entry> {
        let entry = self.entries.remove(key)?;
        self.bytes -= entry.bytes(key);
        Some(entry)
    }

    fn put(&mut self, key: &str, entry: Option<Entry>) {
        self.remove(key);
        let Some(entry) = entry.filter(|entry| entry.bytes(key) <= MAX_ENTRY_BYTES) else { return };
        if self.bytes + entry.bytes(key) > MAX_CACHE_BYTES {
            self.shrink_to(MAX_CACHE_BYTES - MAX_ENTRY_BYTES);
        }
        self.bytes += entry.bytes(key);
        self.entries.insert(key.into(), entry);
    }

    /// Evicts entries until the cache fits in `bytes`. The largest go first, because each entry saves one call,
    /// whatever its size.
    fn shrink_to(&mut self, bytes: usize) {
        let mut sizes: Vec<_> =
            self.entries.iter().map(|(key, entry)| (entry.bytes(key), key.clone())).collect();
        sizes.sort();
        while self.bytes > bytes
            && let Some((_, key)) = sizes.pop()
        {
            self.remove(&key);
        }
    }

    fn get<T: DeserializeOwned>(&mut self, key: &str, now: Time) -> Option<Cached<T>> {
        let entry = self.entries.get_mut(key)?;
        entry.used_at = now;
        let content = serde_json::from_str(entry.content.get()).ok()?;
        Some(Cached { etag: entry.etag.clone(), content, next: entry.next.clone() })
    }

    /// Keeps the state of a listing that was cut short.
    pub(in crate::forge) fn suspend(&mut self, key: &str, state: &impl Serialize, now: Time) {
        self.put(&format!("suspended {key}"), Entry::new("", state, None, now));
    }

    pub(in crate::forge) fn resume<T: DeserializeOwned>(&mut self, key: &str, now: Time) -> Option<T> {
        let entry = self.remove(&format!("suspended {key}"))?;
        serde_json::from_str(entry.content.get()).ok().filter(|_| entry.was_used_within(RESUME_WITHIN, now))
    }

    /// Returns the ETag that all empty lists of this kind share. GitHub's ETag is a digest of the token and the body,
    /// so a new token costs one counted read of such lists and not one for each repository. As GitHub does not
    /// promise this, it is relied on only after two addresses have answered with the same ETag.
    fn etag_of_empty(&mut self, kind: &str, now: Time) -> Option<String> {
        self.get::<EmptyList>(kind, now).filter(|last| last.content.shared).map(|last| last.etag)
    }

    fn note_empty(&mut self, kind: &str, url: &str, etag: &str, now: Time) {
        let same = self.get::<EmptyList>(kind, now).filter(|last| last.etag == etag);
        let shared = etag.len() >= MIN_DIGEST_CHARS
            && same.is_some_and(|last| last.content.shared || last.content.url != url);
        self.put(kind, Entry::new(etag, &EmptyList { url: url.into(), shared }, None, now));
    }
}

pub(in crate::forge) struct Fetched<T> {
    pub content: T,
    pub next: Option<String>,
    pub request_id: Option<String>,
}

impl As<'_> {
    /// Returns the cache key for an address. The key includes the owner, because at some addresses each installation
    /// gets its own answer.
    pub(in crate::forge) fn cache_key(self, address: &str) -> String {
        match self {
            As::Owner(scope) => format!("{} {address}", scope.owner()),
            As::App | As::Bearer(_) => address.into(),
        }
    }
}

fn next_link(header: &str) -> Option<&str> {
    header.split('<').skip(1).find_map(|link| {
        let (url, parameters) = link.split_once('>')?;
        parameters
            .split([';', ','])
            .any(|parameter| matches!(parameter.trim(), "rel=\"next\"" | "rel=next"))
            .then_some(url)
    })
}

impl Client {
    /// Makes a conditional read, with retries.
    pub(in crate::forge) async fn fetch<T: Serialize + DeserializeOwned>(
        &self,
        url: &str,
        caller: As<'_>,
        budget: Option<&ScanBudget>,
        read: fn(&Reply) -> Result<T>,
    ) -> Result<Fetched<T>> {
        let cache = || budget.map_or_else(|| lock(&self.etags), ScanBudget::etags);
        let key = caller.cache_key(url);
        let cached = cache().get(&key, self.clock.now());
        let (fetched, etag) = self.fetch_if_changed(url, caller, budget, cached, read).await?;
        if let Some(etag) = etag {
            cache().put(&key, Entry::new(&etag, &fetched.content, None, self.clock.now()));
        }
        Ok(fetched)
    }

    /// Makes a conditional read of a page of up to `size` rows. Pages are cached only during a scan.
    pub(in crate::forge) async fn fetch_page<T: Listed>(
        &self,
        url: &str,
        caller: As<'_>,
        budget: Option<&ScanBudget>,
        size: usize,
    ) -> Result<Fetched<Page<T>>> {
        let Some(scan) = budget else {
            return Ok(self.fetch_if_changed(url, caller, None, None, Page::of).await?.0);
        };
        let key = caller.cache_key(url);
        let name = url.split('?').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
        let kind = caller.cache_key(&format!("empty {name}"));
        let now = self.clock.now();
        let mut cached = scan.etags().get::<Page<T>>(&key, now);
        if cached.as_ref().is_none_or(|cached| cached.content.is_empty())
            && let Some(etag) = scan.etags().etag_of_empty(&kind, now)
        {
            cached = Some(Cached { etag, content: Page::empty(), next: None });
        }

        let (fetched, etag) = self.fetch_if_changed(url, caller, budget, cached, Page::of).await?;
        let Some(etag) = etag else { return Ok(fetched) };
        // The ETag covers the body alone, so a full last page keeps it when a page is added after it.
        let may_gain_link = fetched.next.is_none() && fetched.content.items.len() >= size;
        let entry = Entry::new(&etag, &fetched.content, fetched.next.clone(), now);
        scan.etags().put(&key, entry.filter(|_| !may_gain_link));
        if fetched.content.is_empty() && fetched.next.is_none() {
            scan.etags().note_empty(&kind, url, &etag, now);
        }
        Ok(fetched)
    }

    /// Reads `url`, and returns `cached` if the forge answers 304. Also returns the new ETag, if the forge sent new
    /// content with one.
    async fn fetch_if_changed<T>(
        &self,
        url: &str,
        caller: As<'_>,
        budget: Option<&ScanBudget>,
        cached: Option<Cached<T>>,
        read: fn(&Reply) -> Result<T>,
    ) -> Result<(Fetched<T>, Option<String>)> {
        let etag = cached.as_ref().map(|cached| cached.etag.as_str());
        let call = Call { method: &Method::GET, url, caller, body: None, etag, budget };
        let once = || async {
            let reply = self.call(call).await?;
            let unchanged = reply.response.status() == StatusCode::NOT_MODIFIED;
            Ok((if unchanged { None } else { Some(read(&reply)?) }, reply))
        };
        let retries = budget.is_none_or(ScanBudget::retries);
        let (content, reply) = if retries { retrying(once).await? } else { once().await? };
        let request_id = reply.request_id().map(|id| truncated(id, 100));
        if content.is_none()
            && let Some(Cached { content, next, .. }) = cached
        {
            return Ok((Fetched { content, next, request_id }, None));
        }
        let content = content.map_or_else(|| read(&reply), Ok)?;
        let next = reply.header("link").and_then(next_link).map(String::from);
        Ok((Fetched { content, next, request_id }, reply.header("etag").map(String::from)))
    }
}
