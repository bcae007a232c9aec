//! GitHub and Gitea as one deterministic state machine: a model of repositories, runs, jobs and runners,
//! with an HTTP dialect for each forge. It has no clock and does no I/O, so a loopback server and a
//! simulation in virtual time can both drive it.
//!
//! What people and runners do are methods. Naming a repository, run or job that was never made is a
//! mistake in the caller, and panics.

mod credential;
mod gitea;
mod github;
mod holds;
mod model;
mod repos;
#[cfg(feature = "servers")]
mod runner_client;
mod runners;
mod runs;
#[cfg(feature = "servers")]
mod server;
mod settings;
mod spec;
#[cfg(test)]
mod tests;
mod transitions;
mod usage;
mod webhooks;
mod wire;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use http::{Request, Response};
use jiff::Timestamp;
use sha2::{Digest, Sha256};

pub use credential::Credential;
pub use github::App;
pub use model::{
    Change, Conclusion, Event, Job, JobId, JobState, Repo, RepoId, Run, RunId, RunStatus, Runner, RunnerId,
    Scope,
};
#[cfg(feature = "servers")]
pub use runner_client::{Ending, RunnerEvent, RunnerOptions, run_runner};
pub use runners::Gone;
#[cfg(feature = "servers")]
pub use server::{ForgeServer, LoggedRequest};
pub use settings::{FilteredLists, Kind, Limits, Settings, Webhook};
pub use spec::{JobSpec, RepoSpec, RunSpec};
pub use usage::{Call, Count, Usage};
pub use webhooks::Delivery;

/// An API token that every new forge accepts, with every permission.
pub const TOKEN: &str = "sandbox-api-token";
/// The secret that signs deliveries, unless [`Settings::webhook`] is changed.
pub const WEBHOOK_SECRET: &str = "sandbox-webhook-secret";

pub struct Forge {
    /// May be changed at any time.
    pub settings: Settings,
    kind: Kind,
    ids: model::Ids,

    owners: BTreeMap<model::OwnerId, model::Owner>,
    owner_names: BTreeMap<String, model::OwnerId>,
    repos: BTreeMap<RepoId, Repo>,
    /// Lower-case full names, former ones included.
    repo_names: BTreeMap<String, RepoId>,
    runs: BTreeMap<RunId, Run>,
    finished_runs: BTreeSet<(Timestamp, RunId)>,
    jobs: BTreeMap<JobId, Job>,
    runners: BTreeMap<RunnerId, Runner>,
    scopes: BTreeMap<Scope, model::ScopeIndex>,
    /// Running jobs whose runner will never report, by the time at which the forge gives up on them.
    orphaned_jobs: BTreeSet<(Timestamp, JobId, RunnerId)>,

    /// Personal tokens and their scopes.
    tokens: BTreeMap<String, Vec<String>>,
    github: github::State,
    /// Gitea's registration tokens that have been handed out.
    registration_tokens: BTreeMap<String, Scope>,

    usage: BTreeMap<i64, Usage>,
    outbox: Vec<Delivery>,
    events: Vec<Event>,
    changed_repos: BTreeSet<RepoId>,
}

impl Forge {
    pub fn new(kind: Kind) -> Self {
        Self {
            settings: Settings::new(kind),
            kind,
            ids: model::Ids::default(),
            owners: BTreeMap::new(),
            owner_names: BTreeMap::new(),
            repos: BTreeMap::new(),
            repo_names: BTreeMap::new(),
            runs: BTreeMap::new(),
            finished_runs: BTreeSet::new(),
            jobs: BTreeMap::new(),
            runners: BTreeMap::new(),
            scopes: BTreeMap::from([(Scope::Instance, model::ScopeIndex::default())]),
            orphaned_jobs: BTreeSet::new(),
            tokens: BTreeMap::from([(TOKEN.to_owned(), vec!["all".to_owned()])]),
            github: github::State::default(),
            registration_tokens: BTreeMap::new(),
            usage: BTreeMap::new(),
            outbox: Vec::new(),
            events: Vec::new(),
            changed_repos: BTreeSet::new(),
        }
    }

    pub fn github() -> Self {
        Self::new(Kind::GitHub)
    }

    pub fn gitea() -> Self {
        Self::new(Kind::Gitea)
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Accept another personal token. Gitea checks its scopes (`all`, `read:organization`, ...).
    pub fn add_token(&mut self, token: &str, scopes: &[&str]) {
        self.tokens.insert(token.to_owned(), scopes.iter().map(|&scope| scope.to_owned()).collect());
    }

    pub fn revoke_token(&mut self, token: &str) {
        self.tokens.remove(token);
    }

    /// Answer one HTTP request. Only the path and query of its URI are read.
    pub fn handle(&mut self, request: &Request<Bytes>, now: Timestamp) -> Response<Bytes> {
        self.advance(now);
        let request = wire::Incoming::new(request, self.settings.base_path(), now);
        match self.kind {
            Kind::GitHub => self.answer_as_github(&request),
            Kind::Gitea => self.answer_as_gitea(&request),
        }
    }

    /// What kind of call a request is, and the repository or organisation that it is about, without answering it.
    pub fn classify(&self, request: &Request<Bytes>) -> (Call, Option<Scope>) {
        let request = wire::Incoming::new(request, self.settings.base_path(), Timestamp::UNIX_EPOCH);
        match self.kind {
            Kind::GitHub => self.classify_as_github(&request),
            Kind::Gitea => self.classify_as_gitea(&request),
        }
    }

    /// The deliveries since the last call, for the caller to deliver, drop, double or reorder.
    pub fn take_deliveries(&mut self) -> Vec<Delivery> {
        std::mem::take(&mut self.outbox)
    }

    /// What really happened to jobs since the last call, whatever the webhooks and the API said.
    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.jobs.get(&id)
    }

    pub fn jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.values()
    }

    pub fn run(&self, id: RunId) -> Option<&Run> {
        self.runs.get(&id)
    }

    fn unless_lean(&self, bulk: impl FnOnce() -> serde_json::Value) -> Option<serde_json::Value> {
        (!self.settings.lean).then(bulk)
    }

    fn index(&mut self, scope: Scope) -> &mut model::ScopeIndex {
        self.scopes.entry(scope).or_default()
    }
}

/// Forty hex digits that look random and are the same on every run.
fn digest(purpose: &str, number: u64) -> String {
    hex::encode(&Sha256::new().chain_update(purpose).chain_update(number.to_be_bytes()).finalize()[..20])
}

fn uuid(number: u64) -> String {
    format!("00000000-0000-4000-8000-{number:012x}")
}
