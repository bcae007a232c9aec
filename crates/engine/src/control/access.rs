//! Asks the forge whether a runner could be given only jobs that its pool allows.
//!
//! Records hold what a webhook or a scan once said of a repository, which may have been renamed, moved or made
//! public since. So each launch asks again, and so does the planner while the runner waits for a job.

use std::sync::Arc;

use muster_core::config::Pool;
use muster_core::model::exposure::{Exposure, ScopeCheck, ScopeChecks, needs_check};
use muster_core::model::records::key;
use muster_core::model::repo::{Repo, RepoInfo, Scope};
use muster_core::model::runner::{Purpose, Runner, RunnerEvent};
use muster_core::timing::NAME_CHECK_TIMEOUT;

use crate::context::ForgeContext;
use crate::error::{Rejection, Result};
use crate::forge::Api;
use crate::recent::Recent;
use crate::records::RecordStore;

pub(crate) struct AccessChecker {
    context: Arc<ForgeContext>,
    api: Arc<Api>,
    records: Arc<RecordStore>,
    repos: Recent<(Repo, Option<u64>), RepoInfo>,
    /// Recent results of scope checks, keyed by the pool's name and the scope.
    exposures: Recent<(String, Scope), Exposure>,
}

impl AccessChecker {
    pub fn new(context: Arc<ForgeContext>, api: Arc<Api>, records: Arc<RecordStore>) -> Self {
        Self { context, api, records, repos: Default::default(), exposures: Default::default() }
    }

    /// Gives the runner its repository's present name and id. Returns why it may not be launched, if it may not.
    pub async fn confirm_access(&self, runner: &mut Runner) -> Result<Option<String>> {
        let Some(pool) = self.context.config.pools.get(&runner.pool) else {
            return Ok(Some(format!("pool {} is no longer in the config", runner.pool)));
        };
        let subject = match (runner.scope.repo(), runner.purpose) {
            (Some(repo), _) => Some((repo.clone(), runner.repo_id)),
            (None, Purpose::Job(id)) => {
                self.records.known_job(id).await.map(|job| (job.repo.clone(), job.repo_id))
            }
            (None, _) => None,
        };
        let repo = async {
            let Some((name, id)) = &subject else { return Ok(None) };
            self.current_repo(name, *id).await.map(Some)
        };
        let (repo, exposure) = futures::try_join!(repo, self.check_scope(pool, &runner.scope))?;
        if let Some(repo) = repo {
            if !pool.admits(&repo.name, repo.public) {
                let visibility = if repo.public { "public" } else { "private" };
                return Ok(Some(format!(
                    "it is now {}, {visibility}, which pool {} does not allow",
                    repo.name, pool.name
                )));
            }
            if runner.scope.repo().is_some() {
                runner.scope = Scope::Repo(repo.name);
                runner.repo_id = repo.id;
            }
        }
        Ok(match exposure {
            Exposure::Private => None,
            Exposure::Public(repo) => {
                Some(format!("{repo} is public, and its jobs could reach {}", runner.scope))
            }
            Exposure::Unknown(refusal) => Some(refusal),
        })
    }

    /// Whether the name of the runner's repository now leads to another repository. The launch has confirmed the name
    /// a moment ago, so it goes ahead if the forge gives no prompt answer.
    pub async fn is_name_reused(&self, runner: &Runner) -> bool {
        let (Some(name), Some(id)) = (runner.scope.repo(), runner.repo_id) else { return false };
        let answer = tokio::time::timeout(NAME_CHECK_TIMEOUT, self.api.identify(name, None, None)).await;
        let is_reused = matches!(answer, Ok(Ok(RepoInfo { id: Some(found), .. })) if found != id);
        if is_reused {
            self.repos.forget(&(name.clone(), Some(id)));
        }
        is_reused
    }

    /// Revokes each runner whose pool no longer allows its repository. All of `runners` must be registered in the
    /// same repository.
    pub async fn check_repo(&self, runners: &[Runner]) -> Result<()> {
        let Some((name, id)) = runners.last().and_then(|runner| Some((runner.scope.repo()?, runner.repo_id)))
        else {
            return Ok(());
        };
        let repo = match self.current_repo(name, id).await {
            Ok(repo) => Some(repo),
            // The repository may have moved to an owner that the credential cannot see.
            Err(error) if error.is(Rejection::NotFound) => None,
            Err(error) => return Err(error),
        };
        for runner in runners {
            let pool = self.context.config.pools.get(&runner.pool);
            let is_allowed = |repo: &RepoInfo| {
                pool.map_or_else(
                    || self.context.forge.lists(&repo.name),
                    |pool| pool.admits(&repo.name, repo.public),
                )
            };
            if !repo.as_ref().is_some_and(is_allowed) {
                tracing::warn!(
                    runner = runner.name,
                    repository = %name,
                    "its pool no longer allows the repository"
                );
                self.records.apply(&runner.name, RunnerEvent::Revoked).await?;
            }
        }
        Ok(())
    }

    /// Returns whether a public repository's jobs could reach the pool's runners in `scope`. The result is stored for
    /// the planner if this check or the previous one failed.
    pub async fn check_scope(&self, pool: &Pool, scope: &Scope) -> Result<Exposure> {
        if !needs_check(pool, scope) {
            return Ok(Exposure::Private);
        }
        let at = self.context.now();
        let ask = async {
            let exposure = self.api.exposure(scope, pool.runner_group_id).await?;
            let has_failed = self.records.has_failed_check(pool, scope).await;
            if has_failed || exposure != Exposure::Private {
                let check = ScopeCheck {
                    pool: pool.name.clone(),
                    scope: scope.clone(),
                    exposure: exposure.clone(),
                    at,
                };
                self.records
                    .table
                    .edit(key::SCOPE_CHECKS, |checks: &mut ScopeChecks| checks.record(check.clone()))
                    .await?;
            }
            Ok(exposure)
        };
        self.exposures.get((pool.name.clone(), scope.clone()), at, ask).await
    }

    /// Returns the scope in which the runner's registration is found now, since its repository may have moved.
    pub async fn current_scope(&self, runner: &Runner) -> Result<Scope> {
        match runner.scope.repo().filter(|_| runner.repo_id.is_some()) {
            Some(name) => Ok(Scope::Repo(self.current_repo(name, runner.repo_id).await?.name)),
            None => Ok(runner.scope.clone()),
        }
    }

    /// Returns the repository's current name and visibility, and brings the records of its live jobs up to date.
    async fn current_repo(&self, name: &Repo, id: Option<u64>) -> Result<RepoInfo> {
        let asked_at = self.context.now();
        let ask = async {
            let repo = self.api.current_repo(name, id).await?;
            self.records.update_jobs_of(name, id, &repo, asked_at).await?;
            Ok(repo)
        };
        self.repos.get((name.clone(), id), asked_at, ask).await
    }
}
