//! A forge, with its settings checked and its defaults filled in.

use std::time::Duration;

use super::repos::{Pattern, RepoList};
use crate::forge::{Capabilities, ForgeKind};
use crate::model::repo::Repo;

#[derive(Clone, Debug)]
pub struct Forge {
    pub name: String,
    pub kind: ForgeKind,
    /// The address of the web interface, with no slash at the end.
    pub url: String,
    pub api_url: String,
    /// The including patterns in lower case, where `*` stands for any run of characters. They say where to
    /// look for repositories; `lists` says which of those are served.
    pub repos: Vec<String>,
    /// This is false for a forge that cannot reach AWS, which is then scanned several times a minute.
    pub webhooks: bool,
    pub scan_interval: Duration,
    /// GitHub's secondary rate limit, if the server has one.
    pub points_per_minute: Option<u32>,
    pub(super) list: RepoList,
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

    /// Returns the whole of `repos`, with its exclusions, as text for people to read.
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
}
