//! GitHub's and Gitea's APIs. They share their paths and most shapes, so one client serves both.

mod app;
mod budget;
mod client;
mod credentials;
mod etags;
mod jobs;
mod limits;
mod pager;
mod repos;
mod runners;
mod visibility;
pub(crate) mod wire;

pub use self::app::app_jwt;
pub use self::budget::ScanBudget;
pub use self::client::{Api, As, Reply};
pub use self::etags::EtagCache;
pub use self::jobs::{LIVE_RUN_STATUSES, NewestRuns};
pub use self::pager::{Gap, Listed, Listing};
pub use self::repos::{Found, Source};
pub use self::runners::Registration;
pub use self::wire::{Registered, Repository, Run};
