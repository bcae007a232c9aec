//! A `[forges.NAME]` section.

use std::time::Duration;

use serde::Deserialize;
use url::Url;

use super::error::{Problem, require};
use super::repos::{Pattern, RepoList};
use super::{check, values};
use crate::forge::{Capabilities, ForgeKind, HostedService};
use crate::model::repo::Repo;
use crate::time::seconds;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Forge {
    #[serde(skip)]
    pub name: String,
    #[serde(deserialize_with = "values::word")]
    pub kind: ForgeKind,
    /// The address of the web interface, with no slash at the end.
    #[serde(default)]
    pub url: String,
    /// The including patterns in lower case, where `*` stands for any run of characters. They say where to
    /// look for repositories; `lists` says which of those are served.
    #[serde(deserialize_with = "values::list")]
    pub repos: Vec<String>,
    /// False for a forge that cannot reach AWS, which is then scanned several times a minute.
    #[serde(default = "yes", deserialize_with = "values::flag")]
    pub webhooks: bool,
    #[serde(default, deserialize_with = "values::duration")]
    scan_interval: Option<Duration>,
    /// GitHub's secondary rate limit, if the server has one.
    #[serde(default, deserialize_with = "values::some_number")]
    pub points_per_minute: Option<u32>,
    #[serde(skip)]
    pub api_url: String,
    #[serde(skip)]
    pub(super) list: RepoList,
}

fn yes() -> bool {
    true
}

impl Forge {
    pub fn capabilities(&self) -> &'static Capabilities {
        self.kind.capabilities()
    }

    pub fn lists(&self, repo: &Repo) -> bool {
        self.list.contains(repo)
    }

    /// The `!` entry of `repos` that takes `repo` off the list.
    pub fn exclusion_of(&self, repo: &Repo) -> Option<String> {
        self.list.exclusion_of(repo).filter(|_| self.list.includes(repo)).map(|pattern| format!("!{pattern}"))
    }

    /// Whether the list can contain a repository of `owner`.
    pub fn lists_owner(&self, owner: &str) -> bool {
        self.list.contains_any(&Pattern::all_of(&owner.to_ascii_lowercase()))
    }

    /// The whole of `repos`, exclusions too, for people to read.
    pub fn describe_repos(&self) -> String {
        self.list.to_string()
    }

    /// The part of each pattern before its slash.
    pub fn owner_patterns(&self) -> impl Iterator<Item = &str> {
        self.repos.iter().filter_map(|pattern| Some(pattern.split_once('/')?.0))
    }

    /// The repositories that are named in full.
    pub fn named_repos(&self) -> impl Iterator<Item = Repo> {
        self.repos.iter().filter_map(|pattern| Repo::new(pattern).ok())
    }

    pub fn scan_interval(&self) -> Duration {
        self.scan_interval.unwrap_or(seconds(if self.webhooks { 60 } else { 15 }))
    }

    pub fn set_scan_interval(&mut self, interval: Duration) {
        self.scan_interval = Some(interval);
    }

    pub(super) fn resolve(&mut self, name: &str) -> Result<(), Problem> {
        self.name = check::name(name)?;
        self.resolve_urls()?;
        self.list = RepoList::parse(&self.repos)?;
        self.repos = self.list.in_effect().map(Pattern::to_string).collect();
        require(
            !self.repos.is_empty(),
            "repos",
            "list at least one repository that no `!` entry excludes, such as \"acme/widgets\" or \"acme/*\"",
        )?;
        require(
            (seconds(2)..=seconds(60)).contains(&self.scan_interval()),
            "scan_interval",
            "must be from 2s to 60s",
        )?;
        require(
            self.points_per_minute.is_none_or(|points| (100..=1_000_000).contains(&points)),
            "points_per_minute",
            "must be at least 100 and at most 1000000",
        )
    }

    fn resolve_urls(&mut self) -> Result<(), Problem> {
        let Capabilities { title, addresses, .. } = self.capabilities();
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
            self.api_url = format!("https://api.{site}");
            self.url = format!("https://{site}");
            self.points_per_minute.get_or_insert(service.points_per_minute);
        } else {
            self.url = format!("{}{path}", url.origin().ascii_serialization());
            self.api_url = format!("{}{api_path}", self.url);
        }
        Ok(())
    }
}
