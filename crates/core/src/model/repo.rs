//! Repositories, and the scopes at which runners register.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A repository's `owner/name`, in lower case since both forges ignore case. Its characters are safe in a URL path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Repo(String);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a repository name of the form owner/name")]
pub struct InvalidRepo(String);

impl Repo {
    pub fn new(full_name: &str) -> Result<Self, InvalidRepo> {
        let valid = |part: &str| {
            (1..=100).contains(&part.len())
                && !matches!(part, "." | "..")
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        match full_name.split_once('/') {
            Some((owner, name)) if valid(owner) && valid(name) => Ok(Self(full_name.to_ascii_lowercase())),
            _ => Err(InvalidRepo(crate::text::truncated(full_name, 100))),
        }
    }

    pub fn owner(&self) -> &str {
        self.0.split_once('/').map_or("", |(owner, _)| owner)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Repo {
    type Error = InvalidRepo;

    fn try_from(full_name: String) -> Result<Self, InvalidRepo> {
        Self::new(&full_name)
    }
}

impl From<Repo> for String {
    fn from(repo: Repo) -> Self {
        repo.0
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a forge said of a repository at one moment. The name and visibility can change, and the id cannot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepoInfo {
    /// The forge's id for the repository. Records of format 1 have none.
    pub id: Option<u64>,
    pub name: Repo,
    pub public: bool,
}

/// Where a runner is registered, and so whose jobs it can be given.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Repo(Repo),
    Org(String),
    Instance,
}

impl Scope {
    pub fn repo(&self) -> Option<&Repo> {
        if let Self::Repo(repo) = self { Some(repo) } else { None }
    }

    pub fn contains(&self, repo: &Repo) -> bool {
        match self {
            Self::Repo(own) => own == repo,
            Self::Org(org) => org == repo.owner(),
            Self::Instance => true,
        }
    }

    /// The account whose API allowance pays for calls about this scope.
    pub fn owner(&self) -> &str {
        match self {
            Self::Repo(repo) => repo.owner(),
            Self::Org(org) => org,
            Self::Instance => "",
        }
    }

    /// The start of this scope's API paths, the same on both forges.
    pub fn path(&self) -> String {
        match self {
            Self::Repo(repo) => format!("/repos/{repo}"),
            Self::Org(org) => format!("/orgs/{org}"),
            Self::Instance => "/admin".into(),
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Repo(repo) => repo.fmt(f),
            Self::Org(org) => write!(f, "{org}/*"),
            Self::Instance => f.write_str("*/*"),
        }
    }
}

/// Identifies a scope through renames and transfers, in a fixed size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ScopeId(i64);

impl ScopeId {
    pub fn of_repo(id: u64) -> Self {
        Self(id as i64)
    }

    /// Derives an id from the name of a scope whose id is not known. Such ids are negative, so that they cannot
    /// collide with a repository's.
    pub fn of_name(scope: &Scope) -> Self {
        Self(-1 - crate::text::stable_hash(&scope.to_string()) as i64)
    }
}

impl fmt::Display for ScopeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
