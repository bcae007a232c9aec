//! What differs between the kinds of forge when one is connected or examined.

mod gitea;
mod github;

use async_trait::async_trait;
use muster_core::config::{Config, Forge, ForgeKind, Pool};
use muster_core::model::repo::Scope;
use muster_engine::error::{CallError, Rejection};
use muster_engine::forge::Api;
use muster_engine::ports::secrets::Secret;

use crate::connect::hooks::Hook;
use crate::doctor::{Finding, Reached};

pub fn setup(kind: ForgeKind) -> &'static dyn Setup {
    match kind {
        ForgeKind::Github => &github::Github,
        ForgeKind::Gitea => &gitea::Gitea,
    }
}

/// What `muster init` offers: the words in its menu, the kind, and whether it must ask for an address.
pub const CHOICES: [(&str, ForgeKind, bool); 3] = [
    ("github.com", ForgeKind::Github, false),
    ("GitHub Enterprise", ForgeKind::Github, true),
    ("Gitea", ForgeKind::Gitea, true),
];

pub struct Conventions {
    /// The page at which a user makes a token, below the forge's address.
    pub token_page: &'static str,
    /// The call that tells the forge's version. It needs no permission.
    pub version_path: &'static str,
    /// The cheapest call that needs the permission to read jobs, below a repository's `actions`.
    pub jobs_probe: &'static str,
    /// The labels that workflows usually put before a pool's own.
    pub usual_labels: &'static [&'static str],
    /// The newest release of the runner whose source the start script was checked against, without its patch number.
    pub newest_runner: [u32; 2],
    /// What to do about a runner that is newer than `newest_runner`.
    pub advice_on_newer_runner: &'static str,
    /// Whether a hook's secret can be changed through the API. If not, the hook is made anew, and its address says
    /// which secret it has.
    pub can_change_hook_secret: bool,
    /// Whether the API lists a hook's recent deliveries.
    pub lists_deliveries: bool,
}

#[async_trait]
pub trait Setup: Sync {
    fn conventions(&self) -> &'static Conventions;

    /// Returns each scope that a token can have, with whether this config needs it.
    fn token_scopes(&self, config: &Config, forge: &Forge) -> Vec<(&'static str, bool)>;

    /// Checks that runners may be registered and removed at `scope`, with a request that cannot succeed.
    async fn probe_runner_changes(&self, api: &Api, scope: &Scope) -> Result<(), CallError>;

    /// Sets the hook's address, and whatever else this forge needs in a request that saves a hook.
    fn complete_hook(&self, hook: &mut Hook, url: &str, secret: &Secret);

    /// Whether the forge hides a hook's authorization header, so that a repair cannot send it back and clears it.
    async fn hides_authorization(&self, api: &Api) -> bool;

    /// Judges the forge's version. `version` is what the forge answered at its `version_path`.
    fn judge_version(&self, version: Option<&str>) -> Finding;

    /// Judges the version that a pool's runner printed. `deploy` is the command that deploys this config.
    async fn judge_runner(
        &self,
        version: &str,
        pool: &Pool,
        reached: Option<&Reached>,
        deploy: &str,
    ) -> Finding;
}

/// Takes a refusal of this kind for a success, since it shows that the request was allowed.
fn expect_refusal<T>(outcome: Result<T, CallError>, rejection: Rejection) -> Result<(), CallError> {
    match outcome {
        Err(error) if !error.is(rejection) => Err(error),
        _ => Ok(()),
    }
}
