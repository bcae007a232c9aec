//! What a repository is called now, and whether public repositories can reach a wide scope's runners.

use muster_core::config::ForgeKind;
use muster_core::exposure::Exposure;
use muster_core::repo::{Repo, RepoInfo, Scope};
use serde::{Deserialize, Serialize};

use super::runners::DEFAULT_RUNNER_GROUP;
use super::{Api, As, Reply, Repository};
use crate::error::{Failure, Result};

impl Api {
    /// The repository that had this name and id, whatever it is called now. Without an id, the name decides.
    pub async fn current_repo(&self, name: &Repo, id: Option<u64>) -> Result<RepoInfo> {
        let by_name = self.identify(name, None, None).await;
        let is_elsewhere = |id: &u64| match &by_name {
            Ok(found) => found.id.is_some_and(|other| other != *id),
            Err(error) => error.has_status(&[404]),
        };
        match id.filter(is_elsewhere) {
            Some(id) => self.identify(name, Some(id), None).await,
            None => by_name,
        }
    }

    /// An error is one that may pass. A refusal is an answer, since asking again would not change it.
    pub async fn exposure(&self, scope: &Scope, group: Option<u64>) -> Result<Exposure> {
        let path = match self.forge.kind {
            ForgeKind::Github if self.keeps_public_off(scope, group).await? => return Ok(Exposure::Private),
            ForgeKind::Github => format!("{}/repos?type=public", scope.path()),
            ForgeKind::Gitea => "/repos/search?is_private=false".into(),
        };
        let listing = self.list::<Repository>(&path, As::Owner(scope), None).await;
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

    async fn keeps_public_off(&self, scope: &Scope, group: Option<u64>) -> Result<bool> {
        #[derive(Serialize, Deserialize)]
        struct Group {
            allows_public_repositories: Option<bool>,
        }
        let id = group.unwrap_or(DEFAULT_RUNNER_GROUP);
        let url = self.url(&format!("{}/actions/runner-groups/{id}", scope.path()));
        match self.fetch(&url, As::Owner(scope), None, Reply::json::<Group>).await {
            Ok(group) => Ok(group.content.allows_public_repositories == Some(false)),
            Err(error) if error.failure == Failure::Refused => Ok(false),
            Err(error) => Err(error),
        }
    }
}
