//! The adapter for Gitea 1.25 and later.

use async_trait::async_trait;
use base64::Engine as _;
use http::Method;
use muster_core::link::Link;
use muster_core::model::job::JobObservation;
use muster_core::model::repo::Scope;
use muster_core::model::runner::Runner;
use serde::Deserialize;
use serde_json::json;

use super::adapter::{Adapter, Registration};
use super::http::{Call, Dialect, Paging, retrying};
use super::wire::{LinkedJob, last_number, nullable};
use super::{Api, As};
use crate::error::{CallError, Failure, Rejection, Result};
use crate::ports::secrets::Secret;
use crate::recent::Recent;

/// The most pages of runs that are searched for the run in a link.
const MAX_RUN_PAGES: u32 = 100;

#[derive(Deserialize)]
struct LinkedRun {
    id: u64,
    html_url: String,
}

#[derive(Deserialize)]
struct Runs {
    #[serde(deserialize_with = "nullable")]
    workflow_runs: Vec<LinkedRun>,
}

#[derive(Default)]
pub(super) struct Gitea {
    /// Recent registration tokens, keyed by the scope and the repository's id. Such a token can register any number
    /// of runners, so it never leaves the function.
    registration_tokens: Recent<(Scope, Option<u64>), Secret>,
}

#[async_trait]
impl Adapter for Gitea {
    fn dialect(&self) -> &'static Dialect {
        &Dialect {
            headers: &[],
            paging: Paging::Numbered { page_size: 500 },
            visible_repos_path: "/repos/search",
            // A token without the `read:organization` scope gets a 403.
            hidden_organization: &[Rejection::Forbidden, Rejection::NotFound],
        }
    }

    async fn register(&self, api: &Api, runner: &Runner, _group: Option<u64>) -> Result<Registration> {
        match self.register_once(api, runner).await {
            Err(error) if is_stale_token(&error) => {
                self.registration_tokens.forget(&(runner.scope.clone(), runner.repo_id));
                self.register_once(api, runner).await
            }
            outcome => outcome,
        }
    }

    async fn public_repos_path(&self, _: &Api, _: &Scope, _group: Option<u64>) -> Result<Option<String>> {
        Ok(Some("/repos/search?is_private=false".into()))
    }

    /// The number in a run's address depends on Gitea's version, so this searches the runs for a matching address.
    async fn linked_run(&self, api: &Api, link: &Link, number: u64) -> Result<Option<u64>> {
        let scope = Scope::Repo(link.repo.clone());
        for page in 1..=MAX_RUN_PAGES {
            let runs: Runs = match api
                .client
                .get(&format!("/repos/{}/actions/runs?limit=50&page={page}", link.repo), As::Owner(&scope))
                .await
            {
                Err(error) if error.is(Rejection::NotFound) => return Ok(None),
                runs => runs?,
            };
            if let Some(run) =
                runs.workflow_runs.iter().find(|run| last_number(&run.html_url) == Some(number))
            {
                return Ok(Some(run.id));
            }
            // Runs are listed newest first, so no later page can have the run.
            if runs.workflow_runs.iter().all(|run| last_number(&run.html_url) < Some(number)) {
                return Ok(None);
            }
        }
        let why =
            format!("the run is not among the newest {MAX_RUN_PAGES} pages, and Muster looks no further");
        Err(CallError::new(Failure::Refused, "list", &format!("the runs of {}", link.repo), &why))
    }

    /// Newer versions of Gitea put a job's id in its address, and 1.27 lists only a run's newest attempt. Older
    /// ones put its position there, so the job with that id counts only if it has the same address.
    async fn linked_job(&self, api: &Api, link: &Link) -> Result<Option<JobObservation>> {
        let (Some(run), Some(id)) = (link.run, link.job) else { return Ok(None) };
        let path = format!("/repos/{}/actions/jobs/{id}", link.repo);
        let linked: LinkedJob = match api.client.get(&path, As::Owner(&Scope::Repo(link.repo.clone()))).await
        {
            Err(error) if error.is_any(&[Rejection::BadRequest, Rejection::NotFound]) => return Ok(None),
            linked => linked?,
        };
        let is_linked =
            |url: String| url.contains(&format!("/actions/runs/{run}/")) && last_number(&url) == Some(id);
        Ok(linked.html_url.is_some_and(is_linked).then(|| linked.job.observation(&link.repo)))
    }
}

impl Gitea {
    /// Registers as the runner program would, and makes the `.runner` file that it would have written.
    async fn register_once(&self, api: &Api, runner: &Runner) -> Result<Registration> {
        #[derive(Deserialize)]
        struct Registered {
            runner: Identity,
        }
        #[derive(Deserialize)]
        struct Identity {
            id: String,
            uuid: String,
            token: Secret,
            #[serde(default)]
            ephemeral: bool,
        }
        let token = self.registration_token(api, runner).await?;
        let url = format!("{}/api/actions/runner.v1.RunnerService/Register", api.forge().url);
        let request =
            json!({ "name": runner.name, "token": token, "labels": runner.labels, "ephemeral": true });
        let reply = api
            .client
            .call(Call {
                method: &Method::POST,
                url: &url,
                caller: As::Bearer(&token),
                body: Some(&request),
                etag: None,
                budget: None,
            })
            .await?;
        let identity = reply.json::<Registered>()?.runner;
        let id = identity
            .id
            .parse()
            .map_err(|_| reply.error(Failure::Malformed, "the runner's id is not a number"))?;
        if !identity.ephemeral {
            return Err(reply.error(
                Failure::Malformed,
                "Gitea did not make the runner ephemeral; Muster needs Gitea 1.25 or later",
            ));
        }
        let labels: Vec<_> = runner.labels.iter().map(|label| format!("{label}:host")).collect();
        let file = json!({
            "id": id, "uuid": identity.uuid, "name": runner.name, "token": identity.token,
            "address": api.forge().url, "labels": labels, "ephemeral": true,
        });
        Ok(Registration {
            id,
            credential: base64::engine::general_purpose::STANDARD.encode(file.to_string()).into(),
        })
    }

    async fn registration_token(&self, api: &Api, runner: &Runner) -> Result<Secret> {
        #[derive(Deserialize)]
        struct Issued {
            token: Secret,
        }
        let scope = &runner.scope;
        let path = format!("{}/actions/runners/registration-token", scope.path());
        let ask = retrying(|| async {
            Ok(api.client.send(Method::POST, &path, As::Owner(scope), None).await?.json::<Issued>()?.token)
        });
        self.registration_tokens.get((scope.clone(), runner.repo_id), api.client.clock.now(), ask).await
    }
}

/// Whether Gitea has rejected the registration token. Gitea reports that with a 500, so only the body shows it.
fn is_stale_token(error: &CallError) -> bool {
    ["token not found", "has been invalidated"].iter().any(|sign| error.body.contains(sign))
}
