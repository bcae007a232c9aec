//! The one pager. A listing is proven complete, or says why it is not.

use std::collections::BTreeMap;
use std::fmt;

use http::{Method, StatusCode};
use muster_core::config::ForgeKind;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::budget::CachedPage;
use super::client::{Call, retrying};
use super::wire::nullable;
use super::{Api, As, Reply, ScanBudget};
use crate::error::{CallError, Failure, Result};

/// Stops a server whose pages never end.
const MOST_PAGES: u32 = 2000;
const TRIES_OF_A_LISTING: u32 = 3;

const LARGE_PAGES: &str = "per_page=100";
/// For a list of which GitHub cannot render a large page within its own time limit, however often it is asked.
const SMALL_PAGES: &str = "per_page=25";

/// GitHub returns no more than this of a filtered list of runs.
pub(super) const RESULT_CAP: usize = 1000;

pub trait Listed: DeserializeOwned + Serialize + Send {
    type Id: Ord + Send;

    fn id(&self) -> Self::Id;
}

#[derive(Debug)]
pub struct Listing<T> {
    /// Each once, in order of id. Worth using even if the listing is incomplete.
    pub items: Vec<T>,
    /// What the forge says there are, where it says.
    pub total: Option<usize>,
    pub pages: u32,
    pub request_ids: Vec<String>,
    /// `None` if the listing is complete.
    pub gap: Option<Gap>,
}

#[derive(Clone, Debug)]
pub enum Gap {
    Failed {
        page: u32,
        error: CallError,
    },
    /// The count changed between pages or was not reached, so a row may have slipped between them.
    Shifted,
    Capped,
    ForeignLink,
    Endless,
}

impl Gap {
    pub fn has_status(&self, statuses: &[u16]) -> bool {
        matches!(self, Self::Failed { error, .. } if error.has_status(statuses))
    }

    /// Nothing is wrong; the rest has to wait for allowance.
    pub fn is_postponement(&self) -> bool {
        matches!(self, Self::Failed { error, .. } if matches!(error.failure, Failure::Yielded | Failure::RateLimited(_)))
    }
}

impl From<CallError> for Gap {
    fn from(error: CallError) -> Self {
        Self::Failed { page: 1, error }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed { page: 1, error } => error.fmt(f),
            Self::Failed { page, error } => write!(f, "page {page}: {error}"),
            Self::Shifted => f.write_str("the list kept changing between pages"),
            Self::Capped => write!(f, "the forge returns only {RESULT_CAP} results"),
            Self::ForeignLink => f.write_str(
                "the next page is at another address, which gets no token; check the forge's `url`",
            ),
            Self::Endless => write!(f, "the list goes on past {MOST_PAGES} pages"),
        }
    }
}

impl<T> Listing<T> {
    pub fn complete(self) -> Result<Vec<T>, Gap> {
        self.gap.map_or(Ok(self.items), Err)
    }

    pub fn filter_map<U>(self, convert: impl FnMut(T) -> Option<U>) -> Listing<U> {
        let Self { items, total, pages, request_ids, gap } = self;
        Listing { items: items.into_iter().filter_map(convert).collect(), total, pages, request_ids, gap }
    }
}

/// The list's key is required, so that some other JSON is never read as an empty page.
#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Listed")]
pub(super) struct Page<T> {
    #[serde(
        deserialize_with = "nullable",
        alias = "jobs",
        alias = "workflow_runs",
        alias = "runners",
        alias = "repositories",
        alias = "data"
    )]
    pub items: Vec<T>,
    pub total_count: Option<usize>,
}

impl<T: Listed> Page<T> {
    pub fn of(reply: &Reply) -> Result<Self> {
        let bare = reply.response.body().trim_ascii_start().starts_with(b"[");
        let page = if bare { Self { items: reply.json()?, total_count: None } } else { reply.json()? };
        Ok(Self {
            total_count: page.total_count.or_else(|| reply.header("x-total-count")?.parse().ok()),
            ..page
        })
    }
}

pub(super) struct Fetched<T> {
    pub content: T,
    next: Option<String>,
    request_id: Option<String>,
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

impl Api {
    /// A read with retries. In a scan it is conditional, and a 304 gives what was read before.
    pub(super) async fn fetch<T: Serialize + DeserializeOwned>(
        &self,
        url: &str,
        caller: As<'_>,
        budget: Option<&ScanBudget>,
        read: fn(&Reply) -> Result<T>,
    ) -> Result<Fetched<T>> {
        retrying(|| async {
            let now = self.clock.now();
            let cached = budget.and_then(|budget| budget.recall(url, now));
            let cached = cached.and_then(|page| Some((serde_json::from_str(page.content.get()).ok()?, page)));
            let etag = cached.as_ref().map(|(_, page)| page.etag.as_str());
            let reply =
                self.call(Call { method: &Method::GET, url, caller, body: None, etag, budget }).await?;
            let request_id = reply.request_id().map(String::from);
            if let Some((content, page)) =
                cached.filter(|_| reply.response.status() == StatusCode::NOT_MODIFIED)
            {
                return Ok(Fetched { content, next: page.next, request_id });
            }
            let (content, next) = (read(&reply)?, reply.header("link").and_then(next_link).map(String::from));
            if let (Some(budget), Some(etag)) = (budget, reply.header("etag"))
                && let Ok(raw) = serde_json::value::to_raw_value(&content)
            {
                budget.remember(
                    url,
                    CachedPage { etag: etag.into(), content: raw, next: next.clone(), used_at: now },
                );
            }
            Ok(Fetched { content, next, request_id })
        })
        .await
    }

    /// Every page of `path`, which may have a query.
    pub async fn list<T: Listed>(
        &self,
        path: &str,
        caller: As<'_>,
        budget: Option<&ScanBudget>,
    ) -> Listing<T> {
        let mut size = match self.forge.kind {
            ForgeKind::Github => LARGE_PAGES,
            // The server lowers this to its own limit without saying so.
            ForgeKind::Gitea => "limit=500",
        };
        let mut listing =
            Listing { items: Vec::new(), total: None, pages: 0, request_ids: Vec::new(), gap: None };
        let mut items = BTreeMap::new();
        for _ in 0..TRIES_OF_A_LISTING {
            let first = format!("{}{}{size}", self.url(path), if path.contains('?') { '&' } else { '?' });
            let mut this_try = BTreeMap::new();
            listing.gap = self.read_pages(&first, caller, budget, &mut this_try, &mut listing).await.err();
            if listing.gap.is_none() {
                // Rows of an earlier try may have left the list since.
                items.clear();
            }
            items.extend(this_try);
            match &listing.gap {
                Some(Gap::Shifted) => {}
                Some(Gap::Failed { error, .. })
                    if size == LARGE_PAGES && matches!(error.status, Some(502 | 504)) =>
                {
                    size = SMALL_PAGES
                }
                _ => break,
            }
        }
        Listing { items: items.into_values().collect(), ..listing }
    }

    async fn read_pages<T: Listed>(
        &self,
        first: &str,
        caller: As<'_>,
        budget: Option<&ScanBudget>,
        items: &mut BTreeMap<T::Id, T>,
        listing: &mut Listing<T>,
    ) -> Result<(), Gap> {
        let numbered = |page: u32| format!("{first}&page={page}");
        let mut url = if self.forge.kind == ForgeKind::Gitea { numbered(1) } else { first.to_owned() };
        let mut steady = true;
        for page in 1..=MOST_PAGES {
            let fetched = self
                .fetch(&url, caller, budget, Page::<T>::of)
                .await
                .map_err(|error| Gap::Failed { page, error })?;
            let (total, known) = (fetched.content.total_count, items.len());
            steady &= page == 1 || total == listing.total;
            listing.total = total;
            listing.pages += 1;
            listing.request_ids.extend(fetched.request_id);
            items.extend(fetched.content.items.into_iter().map(|item| (item.id(), item)));

            let next = match self.forge.kind {
                ForgeKind::Github => {
                    fetched.next.map(|next| self.own_url(&url, &next).ok_or(Gap::ForeignLink)).transpose()?
                }
                // Gitea sends no `Link` here, and a short page proves nothing.
                ForgeKind::Gitea => (items.len() > known && total.is_none_or(|total| items.len() < total))
                    .then(|| numbered(page + 1)),
            };
            match (next, total) {
                (Some(next), _) => url = next,
                (None, Some(total))
                    if total > RESULT_CAP
                        && items.len() <= RESULT_CAP
                        && page as usize >= RESULT_CAP / 100 =>
                {
                    return Err(Gap::Capped);
                }
                (None, total) if !steady || total.is_some_and(|total| total != items.len()) => {
                    return Err(Gap::Shifted);
                }
                (None, _) => return Ok(()),
            }
        }
        Err(Gap::Endless)
    }
}
