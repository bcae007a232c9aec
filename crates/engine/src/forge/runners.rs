//! Registering, listing and removing runners.

use std::collections::BTreeSet;

use base64::Engine as _;
use http::Method;
use muster_core::config::ForgeKind;
use muster_core::job::JobState;
use muster_core::repo::Scope;
use muster_core::runner::Runner;
use muster_core::stop::Removal;
use serde::Deserialize;
use serde_json::json;

use super::client::{Call, retrying};
use super::{Api, As, Gap, Listing, Registered, ScanBudget};
use crate::error::{CallError, Failure, Result};
use crate::recent::Recent;
use crate::secrets::Secret;

pub(super) const DEFAULT_RUNNER_GROUP: u64 = 1;
/// Each costs a call, so a repository with more live runs counts as one whose jobs cannot be listed.
const MAX_RUNS_SEARCHED: usize = 30;

/// Gitea's, by scope and repository id. They can register any number of runners, so they never leave the function.
pub(super) type RegistrationTokens = Recent<(Scope, Option<u64>), Secret>;

pub struct Registration {
    pub id: u64,
    /// Good for one job. It is base64, and so safe in an env file.
    pub credential: Secret,
}

impl Api {
    /// Never repeated after an unknown outcome: that could make a second runner.
    pub async fn register(&self, runner: &Runner, group: Option<u64>) -> Result<Registration> {
        match self.forge.kind {
            ForgeKind::Github => self.register_on_github(runner, group).await,
            ForgeKind::Gitea => match self.register_on_gitea(runner).await {
                Err(error) if is_stale_token(&error) => {
                    self.registration_tokens.forget(&(runner.scope.clone(), runner.repo_id));
                    self.register_on_gitea(runner).await
                }
                outcome => outcome,
            },
        }
    }

    async fn register_on_github(&self, runner: &Runner, group: Option<u64>) -> Result<Registration> {
        #[derive(Deserialize)]
        struct Generated {
            runner: Registered,
            encoded_jit_config: Secret,
        }
        let path = format!("{}/actions/runners/generate-jitconfig", runner.scope.path());
        let request = json!({ "name": runner.name, "labels": runner.labels, "runner_group_id": group.unwrap_or(DEFAULT_RUNNER_GROUP) });
        let reply = self.send(Method::POST, &path, As::Owner(&runner.scope), Some(&request)).await?;
        let Generated { runner, encoded_jit_config: credential } = reply.json()?;
        if !credential.expose().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=-_".contains(&byte)) {
            return Err(reply.error(Failure::Unknown, "the JIT config is not base64"));
        }
        Ok(Registration { id: runner.id, credential })
    }

    /// Registers as the runner program would, and makes the `.runner` file that it would have written.
    async fn register_on_gitea(&self, runner: &Runner) -> Result<Registration> {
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
        let token = self.registration_token(runner).await?;
        let url = format!("{}/api/actions/runner.v1.RunnerService/Register", self.forge.url);
        let request =
            json!({ "name": runner.name, "token": token, "labels": runner.labels, "ephemeral": true });
        let reply = self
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
            .map_err(|_| reply.error(Failure::Unknown, "the runner's id is not a number"))?;
        if !identity.ephemeral {
            return Err(reply.error(
                Failure::Unknown,
                "Gitea did not make the runner ephemeral; Muster needs Gitea 1.25 or later",
            ));
        }
        let labels: Vec<_> = runner.labels.iter().map(|label| format!("{label}:host")).collect();
        let file = json!({
            "id": id, "uuid": identity.uuid, "name": runner.name, "token": identity.token,
            "address": self.forge.url, "labels": labels, "ephemeral": true,
        });
        Ok(Registration {
            id,
            credential: base64::engine::general_purpose::STANDARD.encode(file.to_string()).into(),
        })
    }

    async fn registration_token(&self, runner: &Runner) -> Result<Secret> {
        #[derive(Deserialize)]
        struct Issued {
            token: Secret,
        }
        let scope = &runner.scope;
        let path = format!("{}/actions/runners/registration-token", scope.path());
        let ask = retrying(|| async {
            Ok(self.send(Method::POST, &path, As::Owner(scope), None).await?.json::<Issued>()?.token)
        });
        self.registration_tokens.get((scope.clone(), runner.repo_id), self.clock.now(), ask).await
    }

    pub async fn runners(&self, scope: &Scope, budget: Option<&ScanBudget>) -> Listing<Registered> {
        self.list(&format!("{}/actions/runners", scope.path()), As::Owner(scope), budget).await
    }

    /// The names that the scope's running jobs give as their runners. GitHub cannot list an organisation's.
    pub async fn busy_runners(&self, scope: &Scope) -> Result<Option<BTreeSet<String>>> {
        let incomplete = |gap: Gap| gap.into_error("running jobs");
        let jobs = match (self.forge.kind, scope.repo()) {
            (ForgeKind::Gitea, _) => self.live_jobs(scope, None).await.complete().map_err(incomplete)?,
            (ForgeKind::Github, None) => return Ok(None),
            (ForgeKind::Github, Some(repo)) => {
                // The filtered lists can be stale, and the unfiltered one has only the newest runs.
                let newest = self.newest_runs(repo, None).await?;
                let mut runs: BTreeSet<_> = newest.live.iter().map(|run| run.id).collect();
                for status in ["queued", "in_progress"].into_iter().filter(|_| newest.has_older) {
                    let listed = self.runs(repo, status, None, None).await.complete().map_err(incomplete)?;
                    runs.extend(listed.iter().map(|run| run.id));
                }
                if runs.len() > MAX_RUNS_SEARCHED {
                    return Ok(None);
                }
                let mut jobs = Vec::new();
                for run in runs {
                    jobs.extend(self.jobs_of_run(repo, run, None).await.complete().map_err(incomplete)?);
                }
                jobs
            }
        };
        Ok(Some(
            jobs.into_iter()
                .filter(|job| job.state == JobState::Running)
                .filter_map(|job| job.runner)
                .collect(),
        ))
    }

    /// The runners with this name. `id` is the one that it was registered under, if that is known.
    pub async fn find_runner(&self, scope: &Scope, name: &str, id: Option<u64>) -> Result<Vec<Registered>> {
        let path = format!("{}/actions/runners", scope.path());
        if let Some(id) = id {
            match self.get::<Registered>(&format!("{path}/{id}"), As::Owner(scope)).await {
                Ok(found) if found.name == name => return Ok(vec![found]),
                Err(error) if !error.has_status(&[404]) => return Err(error),
                _ => {}
            }
        }
        // Gitea has no such filter, and ignores it.
        let filter: String = form_urlencoded::byte_serialize(name.as_bytes()).collect();
        let mut listing: Listing<Registered> =
            self.list(&format!("{path}?name={filter}"), As::Owner(scope), None).await;
        listing.items.retain(|runner| runner.name == name);
        listing
            .gap
            .filter(|_| listing.items.is_empty())
            .map_or(Ok(listing.items), |gap| Err(gap.into_error("runners")))
    }

    /// A 404 also comes from a wrong path or a token that cannot see the scope, so it counts only if a list agrees.
    pub async fn deregister(
        &self,
        scope: &Scope,
        id: u64,
        name: &str,
        budget: Option<&ScanBudget>,
    ) -> Result<Removal> {
        let url = self.url(&format!("{}/actions/runners/{id}", scope.path()));
        let call = Call {
            method: &Method::DELETE,
            url: &url,
            caller: As::Owner(scope),
            body: None,
            etag: None,
            budget,
        };
        let Err(error) = retrying(|| self.call(call)).await else { return Ok(Removal::Gone) };
        if error.has_status(&[422]) {
            return Ok(Removal::Busy);
        }
        if error.has_status(&[404])
            && self
                .find_runner(scope, name, None)
                .await
                .is_ok_and(|found| found.iter().all(|runner| runner.id != id))
        {
            return Ok(Removal::Gone);
        }
        Err(error)
    }
}

/// Gitea says this with a 500.
fn is_stale_token(error: &CallError) -> bool {
    ["token not found", "has been invalidated"].iter().any(|sign| error.body.contains(sign))
}
