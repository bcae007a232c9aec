//! A `[forges.NAME]` section.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use url::Url;
use wildmatch::WildMatch;

use super::error::{Problem, require};
use super::{check, values};
use crate::repo::Repo;
use crate::time::seconds;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ForgeKind {
    Github,
    Gitea,
}

impl ForgeKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Github => "github",
            Self::Gitea => "gitea",
        }
    }

    /// Whether the forge itself would take these two labels for the same.
    pub fn same_label(self, one: &str, other: &str) -> bool {
        match self {
            Self::Github => one.eq_ignore_ascii_case(other),
            Self::Gitea => one == other,
        }
    }
}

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
    /// Patterns in lower case, where `*` stands for any run of characters.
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
    patterns: Vec<WildMatch>,
}

fn yes() -> bool {
    true
}

impl Forge {
    pub fn lists(&self, repo: &Repo) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(repo.as_str()))
    }

    /// Whether any pattern can match a repository of `owner`.
    pub fn lists_owner(&self, owner: &str) -> bool {
        self.owner_patterns().any(|pattern| WildMatch::new(pattern).matches(&owner.to_ascii_lowercase()))
    }

    /// Whether a pattern of one covers a pattern of the other, on the same server.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let covers = |one: &Self, other: &Self| {
            other.repos.iter().any(|repos| one.patterns.iter().any(|pattern| pattern.matches(repos)))
        };
        self.url == other.url && (covers(self, other) || covers(other, self))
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
        require(
            !self.repos.is_empty(),
            "repos",
            "list at least one repository, such as \"acme/widgets\" or \"acme/*\"",
        )?;
        for pattern in &mut self.repos {
            *pattern = pattern.trim_end_matches('/').to_ascii_lowercase();
            if pattern == "*" {
                *pattern = "*/*".into();
            }
            // Not repeated, since an address to clone from may hold a token.
            require(
                !pattern.contains([':', '@']),
                "repos",
                "give names such as \"acme/widgets\", not addresses",
            )?;
            require(
                Repo::new(&pattern.replace('*', "x")).is_ok() && !pattern.ends_with(".git"),
                "repos",
                format!(
                    "{pattern:?} is not a repository or pattern; write it like \"acme/widgets\" or \"acme/*\""
                ),
            )?;
        }
        self.patterns = self.repos.iter().map(|pattern| WildMatch::new(pattern)).collect();
        require(
            (seconds(2)..=seconds(60)).contains(&self.scan_interval()),
            "scan_interval",
            "must be from 2s to 60s",
        )?;
        require(
            self.points_per_minute.is_none_or(|points| points >= 100),
            "points_per_minute",
            "must be at least 100",
        )
    }

    fn resolve_urls(&mut self) -> Result<(), Problem> {
        let text = match (self.url.trim(), self.kind) {
            ("", ForgeKind::Github) => "https://github.com",
            ("", ForgeKind::Gitea) => {
                return Err(Problem::at("url", "give Gitea's address, such as \"https://git.example.com\""));
            }
            (text, _) => text,
        };
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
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
        let api_path = match self.kind {
            ForgeKind::Github => "/api/v3",
            ForgeKind::Gitea => "/api/v1",
        };
        let path = url.path().trim_end_matches('/').trim_end_matches(api_path);
        require(
            self.kind == ForgeKind::Gitea || path.is_empty(),
            "url",
            "give GitHub's address with no path; organisations go in `repos`",
        )?;
        if self.kind == ForgeKind::Github && (site == "github.com" || site.ends_with(".ghe.com")) {
            self.api_url = format!("https://api.{site}");
            self.url = format!("https://{site}");
            self.points_per_minute.get_or_insert(900);
        } else {
            self.url = format!("{}{path}", url.origin().ascii_serialization());
            self.api_url = format!("{}{api_path}", self.url);
        }
        Ok(())
    }
}
