//! The adapter for github.com, ghe.com and GitHub Enterprise Server.

use async_trait::async_trait;
use http::Method;
use muster_core::link::Link;
use muster_core::model::job::JobObservation;
use muster_core::model::repo::Scope;
use muster_core::model::runner::Runner;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::adapter::{Adapter, Registration};
use super::http::{Dialect, Paging};
use super::{Api, As, Registered, Reply};
use crate::error::{Failure, Rejection, Result};
use crate::ports::secrets::Secret;

const DEFAULT_RUNNER_GROUP: u64 = 1;

pub(super) struct Github;

#[async_trait]
impl Adapter for Github {
    fn dialect(&self) -> &'static Dialect {
        &Dialect {
            headers: &[("accept", "application/vnd.github+json"), ("x-github-api-version", "2022-11-28")],
            paging: Paging::Linked { page_size: 100 },
            visible_repos_path: "/user/repos",
            hidden_organization: &[Rejection::NotFound],
        }
    }

    async fn register(&self, api: &Api, runner: &Runner, group: Option<u64>) -> Result<Registration> {
        #[derive(Deserialize)]
        struct Generated {
            runner: Registered,
            encoded_jit_config: Secret,
        }
        let path = format!("{}/actions/runners/generate-jitconfig", runner.scope.path());
        let group = group.unwrap_or(DEFAULT_RUNNER_GROUP);
        let request = json!({ "name": runner.name, "labels": runner.labels, "runner_group_id": group });
        let reply = api.client.send(Method::POST, &path, As::Owner(&runner.scope), Some(&request)).await?;
        let Generated { runner, encoded_jit_config: credential } = reply.json()?;
        if !credential.expose().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=-_".contains(&byte)) {
            return Err(reply.error(Failure::Malformed, "the JIT config is not base64"));
        }
        Ok(Registration { id: runner.id, credential })
    }

    async fn public_repos_path(
        &self,
        api: &Api,
        scope: &Scope,
        group: Option<u64>,
    ) -> Result<Option<String>> {
        if group_refuses_public_repos(api, scope, group).await? {
            return Ok(None);
        }
        Ok(Some(format!("{}/repos?type=public", scope.path())))
    }

    async fn linked_run(&self, _api: &Api, _link: &Link, number: u64) -> Result<Option<u64>> {
        Ok(Some(number))
    }

    async fn linked_job(&self, api: &Api, link: &Link) -> Result<Option<JobObservation>> {
        let Some(id) = link.job else { return Ok(None) };
        api.job(&link.repo, id, None).await
    }
}

async fn group_refuses_public_repos(api: &Api, scope: &Scope, group: Option<u64>) -> Result<bool> {
    #[derive(Serialize, Deserialize)]
    struct Group {
        allows_public_repositories: Option<bool>,
    }
    let id = group.unwrap_or(DEFAULT_RUNNER_GROUP);
    let url = api.client.url(&format!("{}/actions/runner-groups/{id}", scope.path()));
    match api.client.fetch(&url, As::Owner(scope), None, Reply::json::<Group>).await {
        Ok(group) => Ok(group.content.allows_public_repositories == Some(false)),
        Err(error) if error.failure == Failure::Refused => Ok(false),
        Err(error) => Err(error),
    }
}
