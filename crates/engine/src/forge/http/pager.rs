//! Reads a paged list, and either proves that it has every row or says why it may not.
//!
//! Rows can join or leave a list while it is read, so that one slips between two pages. A listing counts as complete
//! only if the forge's total stayed the same on every page and no row came twice. For example, if page 1 says that
//! there are 53 jobs and page 2 says 52, the list is read again, and after three tries it is reported as
//! [`Gap::Shifted`]. A caller may use the rows of an incomplete listing, but not the absence of one.

use std::collections::BTreeMap;
use std::fmt;

use muster_core::text::truncated;
use muster_core::time::Time;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::etags::Fetched;
use super::{As, Client, Reply, ScanBudget};
use crate::error::{CallError, Failure, Rejection, Result};
use crate::forge::wire::nullable;

/// This limit and `MAX_LISTING_BYTES` stop a listing whose pages never end. A scan holds up to two dozen listings at
/// once in a function of 256 MB, and a listing of 10,000 jobs fits the limits.
const MAX_PAGES: u32 = 2000;
const MAX_LISTING_BYTES: usize = 6 << 20;
const MAX_TRIES: u32 = 3;

/// The page size to fall back to when the forge fails to send a large page of a list, however often it is asked.
const SMALL_PAGE: usize = 25;

/// GitHub returns at most this many results from a filtered list of runs.
const RESULT_CAP: usize = 1000;

/// How a forge splits a list into pages, with the number of rows to ask for.
#[derive(Clone, Copy)]
pub(in crate::forge) enum Paging {
    /// Each page links to the next, and has as many rows as were asked for unless it is the last.
    Linked { page_size: usize },
    /// Pages are asked for by number. The server may send fewer rows than were asked for, without saying so.
    Numbered { page_size: usize },
}

pub trait Listed: DeserializeOwned + Serialize + Send {
    type Id: Ord + Send;

    fn id(&self) -> Self::Id;
}

#[derive(Debug)]
pub struct Listing<T> {
    /// The rows, each once and in order of id. They are worth using even if the listing is incomplete.
    pub items: Vec<T>,
    /// The total number of rows, if the forge states one.
    pub total: Option<usize>,
    pub pages: u32,
    pub request_ids: Vec<String>,
    /// No row is older than this. A listing that was resumed began in an earlier scan.
    pub asked_at: Time,
    /// Why the listing is incomplete, or `None` if it is complete.
    pub gap: Option<Gap>,
}

#[derive(Clone, Debug)]
pub enum Gap {
    Failed {
        page: u32,
        error: CallError,
    },
    /// The count changed between pages or a row came twice, so a row may have slipped between them.
    Shifted,
    Capped,
    /// GitHub left out the organisations whose single sign-on the token has not passed. The text is the header in
    /// which it said so.
    Withheld(String),
    Endless,
}

impl Gap {
    /// Whether a page was refused for one of these reasons.
    pub fn is_any(&self, rejections: &[Rejection]) -> bool {
        matches!(self, Self::Failed { error, .. } if error.is_any(rejections))
    }

    pub fn is(&self, rejection: Rejection) -> bool {
        self.is_any(&[rejection])
    }

    /// Converts the gap into an error, for a caller that cannot use an incomplete list of `what`.
    pub fn into_error(self, what: &str) -> CallError {
        match self {
            Self::Failed { error, .. } => error,
            gap => CallError::new(Failure::Unknown, "list", what, &gap.to_string()),
        }
    }

    /// Whether nothing is wrong, and the rest of the list only has to wait for the rate limit or a later scan.
    pub fn is_postponement(&self) -> bool {
        let Self::Failed { error, .. } = self else { return false };
        matches!(error.failure, Failure::Yielded | Failure::RateLimited(_))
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
            Self::Withheld(header) => write!(
                f,
                "GitHub left out organisations that enforce SAML single sign-on (X-GitHub-SSO: {header}); \
                 authorise the token for them"
            ),
            Self::Endless => {
                write!(f, "the list goes on past {MAX_PAGES} pages or {} MiB", MAX_LISTING_BYTES >> 20)
            }
        }
    }
}

impl<T> Listing<T> {
    pub fn complete(self) -> Result<Vec<T>, Gap> {
        self.gap.map_or(Ok(self.items), Err)
    }

    pub fn filter_map<U>(self, convert: impl FnMut(T) -> Option<U>) -> Listing<U> {
        let Self { items, total, pages, request_ids, asked_at, gap } = self;
        let items = items.into_iter().filter_map(convert).collect();
        Listing { items, total, pages, request_ids, asked_at, gap }
    }
}

/// One page of a list. The key that holds the rows is required, so that other JSON is never read as an empty page.
#[derive(Serialize, Deserialize)]
#[serde(bound = "T: Listed")]
pub(in crate::forge) struct Page<T> {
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    withheld: Option<String>,
}

impl<T: Listed> Page<T> {
    pub fn of(reply: &Reply) -> Result<Self> {
        let bare = reply.response.body().trim_ascii_start().starts_with(b"[");
        let page = if bare {
            Self { items: reply.json()?, total_count: None, withheld: None }
        } else {
            reply.json()?
        };
        let partial = reply.header("x-github-sso").filter(|header| header.starts_with("partial-results"));
        Ok(Self {
            items: page.items,
            total_count: page.total_count.or_else(|| reply.header("x-total-count")?.parse().ok()),
            withheld: partial.map(|header| truncated(header, 100)),
        })
    }

    pub fn empty() -> Self {
        Self { items: Vec::new(), total_count: Some(0), withheld: None }
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty() && self.total_count.unwrap_or(0) == 0 && self.withheld.is_none()
    }
}

/// How far one try at reading a list has come. When a scan runs out of calls or time, the cursor is kept so that the
/// next scan can continue from it.
#[derive(Default, Serialize, Deserialize)]
struct Cursor {
    asked_at: Time,
    page_size: usize,
    pages_read: u32,
    /// GitHub's link to the next page. Without one, pages are asked for by number.
    link: Option<String>,
    /// The number of distinct rows read so far.
    rows: usize,
    total: Option<usize>,
    shifted: bool,
    withheld: Option<String>,
}

enum Progress {
    More,
    Ended(Option<Gap>),
}

impl Cursor {
    /// Takes in a page of `rows`, of which `new` had not been seen, and says whether the list goes on.
    fn advance(&mut self, paging: Paging, rows: usize, new: usize, total: Option<usize>) -> Progress {
        // If the forge gives no total, a page that has only repeated rows marks the end of a list that is not paged.
        let repeats = new < rows && (new > 0 || total.is_some());
        self.shifted |= self.pages_read > 0 && (total != self.total || repeats);
        self.pages_read += 1;
        self.rows += new;
        self.total = total;
        let short_of_total = total.is_some_and(|total| self.rows < total);
        let more = match paging {
            Paging::Linked { .. } if self.link.is_some() => true,
            Paging::Linked { .. }
                if short_of_total && self.pages_read as usize * self.page_size == RESULT_CAP =>
            {
                return Progress::Ended(Some(Gap::Capped));
            }
            // If the link is missing after a full page, a proxy may have dropped it. If it is missing after a short
            // page, the total is wrong, as that of a filtered list can be.
            Paging::Linked { .. } => short_of_total && new > 0 && rows >= self.page_size,
            // With numbered pages, a short page does not prove that the list has ended.
            Paging::Numbered { .. } => (short_of_total || total.is_none()) && new > 0,
        };
        if more {
            return Progress::More;
        }
        if self.shifted {
            return Progress::Ended(Some(Gap::Shifted));
        }
        Progress::Ended(self.withheld.take().map(Gap::Withheld))
    }
}

/// The rows of all tries, each with the last try that showed it.
struct Rows<T: Listed> {
    by_id: BTreeMap<T::Id, (u32, T)>,
    this_try: u32,
    bytes: usize,
}

impl<T: Listed> Rows<T> {
    /// Adds the rows, and returns how many of them the current try had not seen yet.
    fn extend(&mut self, rows: Vec<T>) -> Result<usize, Gap> {
        let mut new = 0;
        for row in rows {
            let bytes = bytes_of(&row);
            if self.bytes + bytes > MAX_LISTING_BYTES {
                return Err(Gap::Endless);
            }
            self.bytes += bytes;
            let earlier = self.by_id.insert(row.id(), (self.this_try, row));
            self.bytes -= earlier.as_ref().map_or(0, |(_, earlier)| bytes_of(earlier));
            new += usize::from(earlier.is_none_or(|(shown_by, _)| shown_by != self.this_try));
        }
        Ok(new)
    }

    fn of_this_try(&self) -> Vec<&T> {
        self.by_id.values().filter(|(shown_by, _)| *shown_by == self.this_try).map(|(_, row)| row).collect()
    }
}

/// About how much memory a row takes: its text, and a header for each value in it.
fn bytes_of(row: &impl Serialize) -> usize {
    let json = serde_json::to_vec(row).unwrap_or_default();
    json.len() + size_of::<String>() * (1 + json.iter().filter(|byte| **byte == b',').count())
}

/// Whether the failure may have been caused by the size of the page.
fn wants_smaller_pages(error: &CallError) -> bool {
    matches!(error.status, Some(502 | 504)) || error.failure == Failure::TooLarge
}

/// One reading of one list.
#[derive(Clone, Copy)]
pub(super) struct Pager<'a> {
    pub client: &'a Client,
    pub path: &'a str,
    pub caller: As<'a>,
    pub budget: Option<&'a ScanBudget>,
}

impl Pager<'_> {
    pub async fn read_all<T: Listed>(self) -> Listing<T> {
        let Self { client, path, caller, budget } = self;
        let key = caller.cache_key(path);
        let (Paging::Linked { page_size } | Paging::Numbered { page_size }) = client.dialect.paging;
        let afresh = |page_size| Cursor { asked_at: client.clock.now(), page_size, ..Cursor::default() };
        let resumed = budget.and_then(|budget| budget.etags().resume(&key, client.clock.now()));
        let (mut cursor, earlier_rows) = resumed.unwrap_or_else(|| (afresh(page_size), Vec::new()));

        let mut rows = Rows { by_id: BTreeMap::new(), this_try: 1, bytes: 0 };
        let mut listing = Listing {
            items: Vec::new(),
            total: None,
            pages: 0,
            request_ids: Vec::new(),
            asked_at: cursor.asked_at,
            gap: rows.extend(earlier_rows).err(),
        };
        loop {
            listing.gap = self.read_pages(&mut cursor, &mut rows, &mut listing).await;
            listing.total = cursor.total.or(listing.total);
            cursor = match &listing.gap {
                _ if rows.this_try == MAX_TRIES => break,
                // A list that takes several scans to read is bound to shift again.
                Some(Gap::Shifted) if listing.pages >= cursor.pages_read => afresh(cursor.page_size),
                Some(Gap::Failed { error, .. })
                    if cursor.page_size > SMALL_PAGE && wants_smaller_pages(error) =>
                {
                    afresh(SMALL_PAGE)
                }
                _ => break,
            };
            rows.this_try += 1;
        }

        if let Some(budget) = budget
            && cursor.pages_read > 0
            && listing.gap.as_ref().is_some_and(Gap::is_postponement)
        {
            budget.etags().suspend(&key, &(&cursor, rows.of_this_try()), client.clock.now());
        }
        // Rows of an earlier try may have left the list since.
        let counts = |shown_by| listing.gap.is_some() || shown_by == rows.this_try;
        let items = rows.by_id.into_values().filter(|(shown_by, _)| counts(*shown_by));
        Listing { items: items.map(|(_, row)| row).collect(), ..listing }
    }

    /// Reads from the cursor to the end of the list, or to what keeps it from being complete.
    async fn read_pages<T: Listed>(
        self,
        cursor: &mut Cursor,
        rows: &mut Rows<T>,
        listing: &mut Listing<T>,
    ) -> Option<Gap> {
        let Self { client, caller, budget, .. } = self;
        while cursor.pages_read < MAX_PAGES {
            let url = self.page_url(cursor);
            let Fetched { content: page, next, request_id } =
                match client.fetch_page::<T>(&url, caller, budget, cursor.page_size).await {
                    Ok(fetched) => fetched,
                    Err(error) => return Some(Gap::Failed { page: cursor.pages_read + 1, error }),
                };
            listing.pages += 1;
            listing.request_ids.extend(request_id);
            let count = page.items.len();
            let new = match rows.extend(page.items) {
                Ok(new) => new,
                Err(gap) => return Some(gap),
            };
            cursor.withheld = page.withheld.or(cursor.withheld.take());
            cursor.link = next.and_then(|next| client.path_of(&url, &next));
            if let Progress::Ended(gap) = cursor.advance(client.dialect.paging, count, new, page.total_count)
            {
                return gap;
            }
        }
        Some(Gap::Endless)
    }

    fn page_url(self, cursor: &Cursor) -> String {
        let Self { client, path, .. } = self;
        let start = format!("{}{}", client.url(path), if path.contains('?') { '&' } else { '?' });
        let size = cursor.page_size;
        match (client.dialect.paging, &cursor.link, cursor.pages_read + 1) {
            (Paging::Linked { .. }, Some(link), _) => client.url(link),
            (Paging::Linked { .. }, None, 1) => format!("{start}per_page={size}"),
            (Paging::Linked { .. }, None, page) => format!("{start}per_page={size}&page={page}"),
            (Paging::Numbered { .. }, _, page) => format!("{start}limit={size}&page={page}"),
        }
    }
}

/// Logs the line that says whether a listing can be trusted. `queued_matching` counts jobs that want one of our
/// runners.
pub(crate) fn log_listing<T>(
    what: &str,
    repository: &dyn std::fmt::Display,
    run_id: Option<u64>,
    listing: &Listing<T>,
    queued_matching: Option<usize>,
) {
    macro_rules! log {
        ($level:ident, $($more:tt)*) => {
            tracing::$level!(
                what,
                %repository,
                run_id,
                total_count = listing.total,
                returned_count = listing.items.len(),
                page_count = listing.pages,
                queued_matching,
                request_ids = listing.request_ids.join(" "),
                complete = listing.gap.is_none(),
                $($more)*
            )
        };
    }
    match &listing.gap {
        Some(gap) if gap.is_postponement() => log!(info, %gap, "listing postponed"),
        Some(gap) => log!(warn, %gap, "listing incomplete"),
        // Most lists of a large organisation are empty, and logs are paid for by the byte.
        None if listing.items.is_empty() && run_id.is_none() => log!(debug, "listing"),
        None => log!(info, "listing"),
    }
}
