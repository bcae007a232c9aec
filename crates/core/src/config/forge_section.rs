//! A `[forges.NAME]` section as it is written, and how it becomes a [`Forge`].

use std::time::Duration;

use serde::Deserialize;
use url::Url;

use super::error::{Problem, require};
use super::repos::{Pattern, RepoList};
use super::{Forge, check, values};
use crate::forge::{Capabilities, ForgeKind, HostedService};
use crate::time::seconds;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ForgeSection {
    #[serde(deserialize_with = "values::word")]
    kind: ForgeKind,
    #[serde(default)]
    url: String,
    #[serde(deserialize_with = "values::list")]
    repos: Vec<String>,
    #[serde(default = "yes", deserialize_with = "values::flag")]
    webhooks: bool,
    #[serde(default, deserialize_with = "values::duration")]
    scan_interval: Option<Duration>,
    #[serde(default, deserialize_with = "values::some_number")]
    points_per_minute: Option<u32>,
}

fn yes() -> bool {
    true
}

/// The settings that are derived from a forge's `url`.
struct Location {
    url: String,
    api_url: String,
    /// A hosted service has a known limit, and a server of one's own has none unless the section gives one.
    points_per_minute: Option<u32>,
}

impl ForgeSection {
    pub fn resolve(self, name: &str) -> Result<Forge, Problem> {
        let name = check::name(name)?;
        let Location { url, api_url, points_per_minute } = self.location()?;
        let list = RepoList::parse(&self.repos)?;
        let repos: Vec<_> = list.in_effect().map(Pattern::to_string).collect();
        require(
            !repos.is_empty(),
            "repos",
            "list at least one repository that no `!` entry excludes, such as \"acme/widgets\" or \"acme/*\"",
        )?;
        let Self { kind, webhooks, .. } = self;
        let scan_interval = self.scan_interval.unwrap_or(seconds(if webhooks { 60 } else { 15 }));
        require(
            (seconds(2)..=seconds(60)).contains(&scan_interval),
            "scan_interval",
            "must be from 2s to 60s",
        )?;
        let points_per_minute = self.points_per_minute.or(points_per_minute);
        require(
            points_per_minute.is_none_or(|points| (100..=1_000_000).contains(&points)),
            "points_per_minute",
            "must be at least 100 and at most 1000000",
        )?;
        Ok(Forge { name, kind, url, api_url, repos, webhooks, scan_interval, points_per_minute, list })
    }

    fn location(&self) -> Result<Location, Problem> {
        let Capabilities { title, addresses, .. } = self.kind.capabilities();
        let text = match (self.url.trim(), &addresses.hosted) {
            ("", Some(service)) => format!("https://{}", service.domain),
            ("", None) => {
                let message = format!("give {title}'s address, such as \"https://git.example.com\"");
                return Err(Problem::at("url", message));
            }
            (text, _) => text.to_owned(),
        };
        let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| {
            Problem::at("url", "write a whole address, such as \"https://git.example.com\"")
        })?;
        let bare = url.username().is_empty()
            && url.password().is_none()
            && url.query().is_none()
            && url.fragment().is_none();
        require(bare, "url", "give the forge's address alone, with no login, query or fragment")?;

        let host = url.host_str().unwrap_or_default();
        let site = host.strip_prefix("api.").or(host.strip_prefix("www.")).unwrap_or(host);
        let api_path = addresses.api_path;
        let path = url.path().trim_end_matches('/').trim_end_matches(api_path);
        require(
            addresses.allows_sub_path || path.is_empty(),
            "url",
            format!("give {title}'s address with no path; organisations go in `repos`"),
        )?;
        let has_site =
            |service: &&HostedService| site == service.domain || site.ends_with(service.tenant_suffix);
        if let Some(service) = addresses.hosted.as_ref().filter(has_site) {
            return Ok(Location {
                url: format!("https://{site}"),
                api_url: format!("https://api.{site}"),
                points_per_minute: Some(service.points_per_minute),
            });
        }
        let url = format!("{}{path}", url.origin().ascii_serialization());
        Ok(Location { api_url: format!("{url}{api_path}"), url, points_per_minute: None })
    }
}
