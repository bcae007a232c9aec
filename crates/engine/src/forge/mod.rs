//! The forges' APIs.
//!
//! GitHub and Gitea share their paths and most shapes, so [`Api`] makes most calls for both, through the one client
//! in `http`. The calls that differ are behind `Adapter`, which has one file for each kind of forge.

mod adapter;
mod api;
mod gitea;
mod github;
mod http;
mod repos;
mod runners;
pub(crate) mod wire;

use muster_core::forge::ForgeKind;

use self::adapter::Adapter;
pub use self::adapter::Registration;
pub use self::api::{Api, LIVE_RUN_STATUSES, NewestRuns};
pub(crate) use self::http::log_listing;
pub use self::http::{As, Client, EtagCache, Gap, Listed, Listing, Reply, ScanBudget, app_jwt};
pub use self::repos::{Found, Source};
pub use self::wire::{Registered, Repository, Run};

fn adapter_for(kind: ForgeKind) -> Box<dyn Adapter> {
    match kind {
        ForgeKind::Github => Box::new(github::Github),
        ForgeKind::Gitea => Box::new(gitea::Gitea::default()),
    }
}
