//! Asks the forge which repositories the config's patterns stand for, what they are called, and which are public.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use muster_core::config::Forge;
use muster_core::model::allowance::Allowance;
use muster_core::model::exposure::Exposure;
use muster_core::model::repo::{Repo, RepoInfo, Scope};
use muster_core::time::{Time, minutes};
use serde::{Deserialize, Serialize};

use super::http::{AppTokens, no_token};
use super::wire::Installation;
use super::{Api, As, Gap, Listing, Reply, Repository, ScanBudget};
use crate::error::{CallError, Failure, Rejection, Result};

const SHORT_PAUSE: Duration = minutes(5);

/// A place in which to look for repositories. Each source is listed separately, so that a failure of one does not
/// affect the others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum Source {
    /// The source for a wildcard in an owner's name. It covers all that the token sees, or the App's installations.
    Everything,
    Owner(String),
    /// A repository that the config names in full, under whatever name it has now.
    Repo(Repo),
}

impl Source {
    /// Returns the sources that the config's wildcard patterns stand for.
    pub fn all_of(forge: &Forge) -> BTreeSet<Self> {
        let wildcards = forge.repos.iter().filter(|pattern| pattern.contains('*'));
        wildcards.filter_map(|pattern| Some(pattern.split_once('/')?.0.to_owned().into())).collect()
    }
}

impl From<String> for Source {
    fn from(text: String) -> Self {
        match Repo::new(&text) {
            Ok(repo) => Self::Repo(repo),
            Err(_) if text.contains('*') => Self::Everything,
            Err(_) => Self::Owner(text),
        }
    }
}

impl From<Source> for String {
    fn from(source: Source) -> Self {
        match source {
            Source::Everything => "*".into(),
            Source::Owner(owner) => owner,
            Source::Repo(repo) => repo.into(),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Everything => f.write_str("all owners"),
            Self::Owner(owner) => write!(f, "{owner}/*"),
            Self::Repo(repo) => repo.fmt(f),
        }
    }
}

/// The result of searching one source.
#[derive(Default)]
pub struct Found {
    /// The repositories that the config lists and that are not archived, or the one that the source names.
    pub repos: Vec<RepoInfo>,
    /// The owners that the config lists and the App is installed on. Each of them becomes a source too.
    pub owners: Vec<String>,
    /// Whether the forge showed any repository at all, even one that the config does not list.
    pub shows_any: bool,
    /// Whether the owner's own list was refused, and another was searched.
    pub is_indirect: bool,
    /// When the search began. No part of the result is older than this.
    pub asked_at: Time,
    pub gap: Option<Gap>,
}

impl From<CallError> for Found {
    fn from(error: CallError) -> Self {
        Self { gap: Some(error.into()), ..Self::default() }
    }
}

impl Api {
    pub async fn repository(&self, repo: &Repo, budget: Option<&ScanBudget>) -> Result<Repository> {
        let scope = Scope::Repo(repo.clone());
        Ok(self
            .client
            .fetch(&self.client.url(&scope.path()), As::Owner(&scope), budget, Reply::json)
            .await?
            .content)
    }

    /// Reads the repository that has `id` and was last known as `name`. Without an id, it reads the repository that
    /// `name` leads to.
    pub async fn identify(
        &self,
        name: &Repo,
        id: Option<u64>,
        budget: Option<&ScanBudget>,
    ) -> Result<RepoInfo> {
        let scope = Scope::Repo(name.clone());
        let url = self.client.url(&id.map_or_else(|| scope.path(), |id| format!("/repositories/{id}")));
        let found =
            self.client.fetch(&url, As::Owner(&scope), budget, Reply::json::<Repository>).await?.content;
        found.info().map_err(|error| CallError::new(Failure::Refused, "GET", &url, &error.to_string()))
    }

    /// Returns the repository that had this name and id, whatever it is called now. Without an id, it returns the
    /// repository that `name` leads to.
    pub async fn current_repo(&self, name: &Repo, id: Option<u64>) -> Result<RepoInfo> {
        let by_name = self.identify(name, None, None).await;
        let is_elsewhere = |id: &u64| match &by_name {
            Ok(found) => found.id.is_some_and(|other| other != *id),
            Err(error) => error.is(Rejection::NotFound),
        };
        match id.filter(is_elsewhere) {
            Some(id) => self.identify(name, Some(id), None).await,
            None => by_name,
        }
    }

    /// Returns whether a public repository's jobs could reach a runner in this scope and group. Only a failure that
    /// may be temporary is an error. A refusal gives `Exposure::Unknown`, since asking again would not change it.
    pub async fn exposure(&self, scope: &Scope, group: Option<u64>) -> Result<Exposure> {
        let Some(path) = self.adapter.public_repos_path(self, scope, group).await? else {
            return Ok(Exposure::Private);
        };
        let listing = self.client.list::<Repository>(&path, As::Owner(scope), None).await;
        let mut repos =
            listing.items.iter().filter(|found| !found.archived).filter_map(|found| found.info().ok());
        if let Some(public) = repos.find(|repo| repo.public && scope.contains(&repo.name)) {
            return Ok(Exposure::Public(public.name));
        }
        match listing.gap.map(|gap| gap.into_error("public repositories")) {
            None => Ok(Exposure::Private),
            Some(error) if error.failure == Failure::Refused => Ok(Exposure::Unknown(error.to_string())),
            Some(error) => Err(error),
        }
    }

    /// Returns the config's repositories that are not archived, and whatever kept the search from being complete.
    pub async fn discover(&self, budget: Option<&ScanBudget>) -> (BTreeSet<Repo>, Vec<Gap>) {
        // A repository that the config names in full is included even if no list shows it, so that its errors are
        // reported.
        let mut repos: BTreeSet<Repo> = self.forge().named_repos().collect();
        let mut gaps = Vec::new();
        let mut sources = Source::all_of(self.forge());
        // `Everything` comes first, so an owner that it adds is listed once.
        while let Some(source) = sources.pop_first() {
            let found = self.search(&source, budget).await;
            repos.extend(found.repos.into_iter().map(|repo| repo.name));
            sources.extend(found.owners.into_iter().map(Source::Owner));
            gaps.extend(found.gap);
        }
        (repos, gaps)
    }

    pub async fn search(&self, source: &Source, budget: Option<&ScanBudget>) -> Found {
        match (self.client.uses_app().await, source) {
            (Err(error), _) => error.into(),
            (Ok(_), Source::Repo(name)) => self.named_repo(name, budget).await.unwrap_or_else(Found::from),
            (Ok(true), Source::Everything) => self.installed_owners(budget).await,
            (Ok(true), Source::Owner(owner)) => {
                self.installed_repos(owner, budget).await.unwrap_or_else(Found::from)
            }
            (Ok(false), Source::Everything) => self.found(self.visible_repos(budget).await),
            (Ok(false), Source::Owner(owner)) => self.repos_of(owner, budget).await,
        }
    }

    async fn named_repo(&self, name: &Repo, budget: Option<&ScanBudget>) -> Result<Found> {
        let asked_at = self.client.clock.now();
        let repo = self.identify(name, None, budget).await?;
        Ok(Found { repos: vec![repo], shows_any: true, asked_at, ..Found::default() })
    }

    fn found(&self, listing: Listing<Repository>) -> Found {
        let active = listing.items.iter().filter(|found| !found.archived);
        let repos =
            active.filter_map(|found| found.info().ok()).filter(|repo| self.forge().lists(&repo.name));
        Found {
            repos: repos.collect(),
            owners: Vec::new(),
            shows_any: !listing.items.is_empty(),
            is_indirect: false,
            asked_at: listing.asked_at,
            gap: listing.gap,
        }
    }

    async fn installed_owners(&self, budget: Option<&ScanBudget>) -> Found {
        let listing = self.client.list::<Installation>("/app/installations", As::App, budget).await;
        let mut owners: Vec<_> =
            listing.items.iter().map(|found| found.account.login.to_ascii_lowercase()).collect();
        owners.retain(|owner| Repo::new(&format!("{owner}/x")).is_ok() && self.forge().lists_owner(owner));
        Found { shows_any: !owners.is_empty(), owners, gap: listing.gap, ..Found::default() }
    }

    async fn installed_repos(&self, owner: &str, budget: Option<&ScanBudget>) -> Result<Found> {
        // The installation is looked up as the App, whose calls no rate-limit pause holds back, so a short pause is
        // enforced here. During a long pause the look-up goes ahead, since it could show a new installation.
        let now = self.client.clock.now();
        let paused_until = self.client.allowance_with(&Allowance::default()).blocked_until(owner, now);
        if let Some(wait) = paused_until.map(|until| until.since(now)).filter(|wait| *wait < SHORT_PAUSE) {
            let why = "not sent: the forge asked for a pause";
            return Err(CallError::new(Failure::RateLimited(wait), "list", owner, why).unsent());
        }
        // The list's address names no owner, so a token of the name's previous owner would list that owner's
        // repositories. The installation is therefore looked up first.
        let installation =
            AppTokens(&self.client).installation_on(owner, budget).await.map_err(|error| no_token(&error))?;
        if let Some(since) = installation.suspended_at {
            let why = format!("GitHub says that the App's installation is suspended since {since}");
            return Err(CallError::new(Failure::Refused, "list", owner, &why));
        }
        self.client.installations.learn(owner, installation.id, self.client.clock.now()).await;
        // Without this overdraft, a scan with one call to spare would never get past the look-up.
        let budget = budget.map(|budget| budget.with_overdraft(1));
        let scope = Scope::Org(owner.into());
        Ok(self
            .found(self.client.list("/installation/repositories", As::Owner(&scope), budget.as_ref()).await))
    }

    /// Lists an owner's repositories with a token. The organisation's list can be refused, because the owner may be a
    /// user or a Gitea token may lack the scope for it. Then all that the token sees is searched, and the refusal is
    /// returned if the owner is not found there.
    async fn repos_of(&self, owner: &str, budget: Option<&ScanBudget>) -> Found {
        let of_org =
            self.client.list(&format!("/orgs/{owner}/repos"), As::Owner(&Scope::Instance), budget).await;
        let may_be_elsewhere = self.client.dialect.hidden_organization;
        if !of_org.gap.as_ref().is_some_and(|gap| gap.is_any(may_be_elsewhere)) {
            return self.found(of_org);
        }
        let budget = budget.map(|budget| budget.with_overdraft(1));
        let mut visible = self.visible_repos(budget.as_ref()).await;
        visible.items.retain(|found| found.info().is_ok_and(|repo| repo.name.owner() == owner));
        // Single sign-on withholds only organisations, and this owner is not one.
        visible.gap.take_if(|gap| matches!(gap, Gap::Withheld(_)));
        let listing = if visible.items.is_empty() && visible.gap.is_none() { of_org } else { visible };
        Found { is_indirect: true, ..self.found(listing) }
    }

    async fn visible_repos(&self, budget: Option<&ScanBudget>) -> Listing<Repository> {
        let path = self.client.dialect.visible_repos_path;
        self.client.list(path, As::Owner(&Scope::Instance), budget).await
    }
}
