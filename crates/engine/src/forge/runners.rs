//! Registering, listing and removing runners.

use std::collections::BTreeMap;
use std::sync::Mutex;

use base64::Engine as _;
use http::Method;
use muster_core::config::ForgeKind;
use muster_core::repo::Scope;
use muster_core::runner::Runner;
use serde::Deserialize;
use serde_json::json;

use super::client::{Call, retrying};
use super::{Api, As, Gap, Listing, Registered, ScanBudget};
use crate::error::{CallError, Failure, Result};
use crate::lock;
use crate::secrets::Secret;

const DEFAULT_RUNNER_GROUP: u64 = 1;

/// Gitea's, by scope. They can register any number of runners, so they never leave the function.
pub(super) type RegistrationTokens = Mutex<BTreeMap<Scope, Secret>>;

pub struct Registration {
    pub id: u64,
    /// Good for one job. It is base64, and so safe in an env file.
    pub credential: Secret,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    Gone,
    /// GitHub keeps a runner that has a job.
    Busy,
}

impl Api {
    /// Never repeated after an unknown outcome: that could make a second runner.
    pub async fn register(&self, runner: &Runner, group: Option<u64>) -> Result<Registration> {
        match self.forge.kind {
            ForgeKind::Github => self.register_on_github(runner, group).await,
            ForgeKind::Gitea => match self.register_on_gitea(runner).await {
                Err(error) if is_stale_token(&error) => {
                    lock(&self.registration_tokens).remove(&runner.scope);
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
        let token = self.registration_token(&runner.scope).await?;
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

    async fn registration_token(&self, scope: &Scope) -> Result<Secret> {
        #[derive(Deserialize)]
        struct Issued {
            token: Secret,
        }
        if let Some(token) = lock(&self.registration_tokens).get(scope) {
            return Ok(token.clone());
        }
        let path = format!("{}/actions/runners/registration-token", scope.path());
        let Issued { token } =
            retrying(|| async { self.send(Method::POST, &path, As::Owner(scope), None).await?.json() })
                .await?;
        lock(&self.registration_tokens).insert(scope.clone(), token.clone());
        Ok(token)
    }

    pub async fn runners(&self, scope: &Scope, budget: Option<&ScanBudget>) -> Listing<Registered> {
        self.list(&format!("{}/actions/runners", scope.path()), As::Owner(scope), budget).await
    }

    /// The ids of the runners with this name. Gitea has no filter for that, and ignores it.
    pub async fn find_runner(&self, scope: &Scope, name: &str) -> Result<Vec<u64>, Gap> {
        let filter: String = form_urlencoded::byte_serialize(name.as_bytes()).collect();
        let listing: Listing<Registered> = self
            .list(&format!("{}/actions/runners?name={filter}", scope.path()), As::Owner(scope), None)
            .await;
        let found: Vec<_> =
            listing.items.iter().filter(|runner| runner.name == name).map(|runner| runner.id).collect();
        listing.gap.filter(|_| found.is_empty()).map_or(Ok(found), Err)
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
        if error.has_status(&[404]) && self.find_runner(scope, name).await.is_ok_and(|ids| !ids.contains(&id))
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
