//! The HTTP client that every forge shares: credentials, retries, rate limits, conditional reads and paging.

mod app;
mod budget;
mod client;
mod credentials;
mod etags;
mod limits;
mod pager;

pub use self::app::app_jwt;
pub(super) use self::app::{AppTokens, no_token};
pub use self::budget::ScanBudget;
pub use self::client::{As, Client, Reply};
pub(super) use self::client::{Call, Dialect, retrying};
pub use self::etags::EtagCache;
pub(crate) use self::pager::log_listing;
pub use self::pager::{Gap, Listed, Listing};
pub(super) use self::pager::{Page, Paging};
