//! The calls that differ from one kind of forge to another.

use async_trait::async_trait;
use muster_core::link::Link;
use muster_core::model::job::JobObservation;
use muster_core::model::repo::Scope;
use muster_core::model::runner::Runner;

use super::Api;
use super::http::Dialect;
use crate::error::Result;
use crate::ports::secrets::Secret;

pub struct Registration {
    pub id: u64,
    /// The credential is good for one job. It is base64, and so safe in an env file.
    pub credential: Secret,
}

#[async_trait]
pub(super) trait Adapter: Send + Sync {
    fn dialect(&self) -> &'static Dialect;

    /// Registers a runner that takes one job. This is never repeated after an unknown outcome, since that could
    /// make a second runner.
    async fn register(&self, api: &Api, runner: &Runner, group: Option<u64>) -> Result<Registration>;

    /// Returns the path of a list that has every public repository whose jobs could be given to a runner in this
    /// scope and group, or `None` if the forge's own settings keep all such jobs away.
    async fn public_repos_path(&self, api: &Api, scope: &Scope, group: Option<u64>)
    -> Result<Option<String>>;

    /// Returns the id of the run that has `number` in the address of its page, or `None` if there is no such run.
    async fn linked_run(&self, api: &Api, link: &Link, number: u64) -> Result<Option<u64>>;

    /// Returns the job whose page the link leads to, if it can be found without listing its run.
    async fn linked_job(&self, api: &Api, link: &Link) -> Result<Option<JobObservation>>;
}
