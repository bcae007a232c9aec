//! [`Forge`] models GitHub and Gitea as one deterministic state machine of repositories, runs, jobs and
//! runners, with an HTTP dialect for each forge. It has no clock and does no I/O, so a loopback server and a
//! simulation in virtual time can both drive it.
//!
//! Each action of a person or a runner is a method. A method panics if it is given a repository, run or job
//! that was never created, because that is a mistake in the caller.
//!
//! This file has the methods for access and repositories, `runs` has those for runs and jobs, and `runners`
//! has those for runners. In `github` and `gitea`, functions that take the forge answer requests.

mod app_key;
mod credential;
mod gitea;
mod github;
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
mod usage;
mod webhooks;
mod wire;

use std::collections::{BTreeMap, BTreeSet};

pub use app_key::AppKey;
use bytes::Bytes;
pub use credential::Credential;
pub use github::App;
use github::GitHubState;
use http::{Request, Response, StatusCode};
use jiff::Timestamp;
pub use model::{
    Change, Conclusion, Event, Job, JobId, JobState, RepoId, Run, RunId, RunStatus, Runner, RunnerId, Scope,
};
use model::{Ids, OwnerId, ScopeIndex, next};
pub use repos::Repo;
use repos::{Directory, Owner};
use sha2::{Digest, Sha256};

#[cfg(feature = "servers")]
pub use runner_client::{Ending, RunnerEvent, RunnerOptions, run_runner};
pub use runners::Gone;
#[cfg(feature = "servers")]
pub use server::{ForgeServer, LoggedRequest};
pub use settings::{FilteredLists, Kind, Limits, Settings, Webhook};
pub use spec::{JobSpec, RepoSpec, RunSpec};
pub use usage::{Call, Count, Usage};
pub use webhooks::Delivery;

/// Every new forge accepts this API token, with every permission.
pub const TOKEN: &str = "sandbox-api-token";
/// This secret signs deliveries, unless [`Settings::webhook`] is changed.
pub const WEBHOOK_SECRET: &str = "sandbox-webhook-secret";

pub struct Forge {
    /// The settings may be changed at any time.
    pub settings: Settings,
    kind: Kind,
    ids: Ids,

    owners: Directory<Owner>,
    repos: Directory<Repo>,
    runs: BTreeMap<RunId, Run>,
    finished_runs: BTreeSet<(Timestamp, RunId)>,
    jobs: BTreeMap<JobId, Job>,
    runners: BTreeMap<RunnerId, Runner>,
    scopes: BTreeMap<Scope, ScopeIndex>,
    /// The jobs whose runners will never report, sorted by the time at which the forge fails them.
    orphaned_jobs: BTreeSet<(Timestamp, JobId, RunnerId)>,

    /// The scopes of each personal token.
    tokens: BTreeMap<String, Vec<String>>,
    github: GitHubState,
    /// The registration tokens that Gitea has handed out, each with its scope.
    registration_tokens: BTreeMap<String, Scope>,

    usage: Usage,
    outbox: Vec<Delivery>,
    events: Vec<Event>,
    changed_repos: BTreeSet<RepoId>,
}

impl Forge {
    pub fn new(kind: Kind) -> Self {
        Self {
            settings: Settings::new(kind),
            kind,
            ids: Ids::default(),
            owners: Directory::new(),
            repos: Directory::new(),
            runs: BTreeMap::new(),
            finished_runs: BTreeSet::new(),
            jobs: BTreeMap::new(),
            runners: BTreeMap::new(),
            scopes: BTreeMap::from([(Scope::Instance, ScopeIndex::default())]),
            orphaned_jobs: BTreeSet::new(),
            tokens: BTreeMap::from([(TOKEN.to_owned(), vec!["all".to_owned()])]),
            github: GitHubState::default(),
            registration_tokens: BTreeMap::new(),
            usage: Usage::default(),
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

    /// Answers one HTTP request. Only the path and query of its URI are read.
    pub fn handle(&mut self, request: &Request<Bytes>, now: Timestamp) -> Response<Bytes> {
        self.advance(now);
        let request = wire::Incoming::new(request, self.settings.base_path(), now);
        match self.kind {
            Kind::GitHub => github::answer(self, &request),
            Kind::Gitea => gitea::answer(self, &request),
        }
    }

    /// Returns a request's kind of call, and the repository or owner that it names, without answering it.
    pub fn classify(&self, request: &Request<Bytes>) -> (Call, Option<Scope>) {
        let request = wire::Incoming::new(request, self.settings.base_path(), Timestamp::UNIX_EPOCH);
        match self.kind {
            Kind::GitHub => github::classify(self, &request),
            Kind::Gitea => gitea::classify(self, &request),
        }
    }

    /// Returns the deliveries since the last call, for the caller to deliver, drop, double or reorder.
    pub fn take_deliveries(&mut self) -> Vec<Delivery> {
        std::mem::take(&mut self.outbox)
    }

    /// Returns the changes to jobs since the last call, including those that the webhooks and the API hid.
    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// Returns the count of every API call so far. A runner's own polling and reports are not API calls.
    pub fn usage(&self) -> Usage {
        self.usage.clone()
    }

    fn unless_lean(&self, bulk: impl FnOnce() -> serde_json::Value) -> Option<serde_json::Value> {
        (!self.settings.lean).then(bulk)
    }

    fn index(&mut self, scope: Scope) -> &mut ScopeIndex {
        self.scopes.entry(scope).or_default()
    }
}

/// These methods decide who may call the API, and how often.
impl Forge {
    /// Accepts another personal token. Gitea checks its scopes (`all`, `read:organization`, ...).
    pub fn add_token(&mut self, token: &str, scopes: &[&str]) {
        self.tokens.insert(token.to_owned(), scopes.iter().map(|&scope| scope.to_owned()).collect());
    }

    pub fn revoke_token(&mut self, token: &str) {
        self.tokens.remove(token);
    }

    /// Installs the App on all of an owner's repositories, and returns the installation's id. An owner that
    /// is new becomes an organisation.
    pub fn install_app(&mut self, owner: &str) -> u64 {
        let owner = self.ensure_owner(owner, false);
        self.github.installations.add(&mut self.owners[&owner])
    }

    /// Removes the App from an owner. The installation's tokens stop working at once.
    pub fn uninstall_app(&mut self, owner: &str) {
        let owner = self.owner_of(self.scope(owner));
        self.github.installations.remove(&mut self.owners[&owner]);
    }

    /// Grants or revokes the permission of the App's installation on `owner` to manage runners. Existing
    /// tokens keep their permissions.
    pub fn set_app_manages_runners(&mut self, owner: &str, granted: bool) {
        let owner = self.owner_of(self.scope(owner));
        self.owners[&owner].app_manages_runners = granted;
    }

    /// Returns whether a new token of the App could manage the repository's runners.
    pub fn app_manages_runners(&self, repo: RepoId) -> bool {
        let owner = &self.owners[&self.repos[&repo].owner];
        owner.installation.is_some() && owner.app_manages_runners
    }

    /// Leaves the personal tokens and every installation `remaining` calls for the rest of their hour, as if
    /// another client had used the others. Panics if [`Settings::limits`] is `None`.
    pub fn set_remaining(&mut self, remaining: u32, now: Timestamp) {
        let limits = self.settings.limits.expect("set settings.limits before the remaining calls");
        self.github.set_used(limits.calls_per_hour.saturating_sub(remaining), now);
    }
}

/// These methods create, change and look up repositories.
impl Forge {
    /// Creates a repository, and its owner if that is new. If the name was a redirect, the redirect ends.
    pub fn add_repo(&mut self, spec: impl Into<RepoSpec>) -> RepoId {
        let spec = spec.into();
        let (login, _) = spec.full_name.split_once('/').expect("a repository is named OWNER/NAME");
        let owner = self.ensure_owner(login, spec.personal);
        let id = next(&mut self.ids.repo);
        self.repos.add(id, &spec.full_name, Repo::new(id, owner, &spec));
        self.changed_repos.insert(id);
        for scope in self.repos[&id].scopes() {
            self.index(scope).repos.insert(id);
        }
        id
    }

    /// Gives a repository a new name under the same owner. The old name redirects.
    pub fn rename_repo(&mut self, repo: &str, name: &str) {
        let id = self.repo_id(repo);
        let full_name = format!("{}/{name}", self.owners[&self.repos[&id].owner].login);
        self.repos.add_name(id, &full_name);
        self.repos[&id].full_name = full_name;
        self.changed_repos.insert(id);
    }

    /// Moves a repository to another owner, which becomes an organisation if it is new. The repository keeps
    /// its id, its own runners and its jobs, and the old name redirects.
    pub fn transfer_repo(&mut self, repo: &str, owner: &str) {
        let id = self.repo_id(repo);
        let new_owner = self.ensure_owner(owner, false);
        let runs = self.repos[&id].runs.iter().map(|(_, run)| &self.runs[run]);
        let jobs: Vec<JobId> = runs.flat_map(|run| &run.jobs).copied().collect();
        for &job in &jobs {
            self.unindex_job(job);
        }
        let old_owner = std::mem::replace(&mut self.repos[&id].owner, new_owner);
        self.index(Scope::Owner(old_owner)).repos.remove(&id);
        self.index(Scope::Owner(new_owner)).repos.insert(id);
        for &job in &jobs {
            self.index_job(job);
        }
        let name = self.repos[&id].name().to_owned();
        self.rename_repo(repo, &name);
        self.offer_again(id);
    }

    pub fn set_private(&mut self, repo: &str, private: bool) {
        let id = self.repo_id(repo);
        self.repos[&id].private = private;
        self.changed_repos.insert(id);
        self.offer_again(id);
    }

    pub fn archive_repo(&mut self, repo: &str) {
        let id = self.repo_id(repo);
        self.repos[&id].archived = true;
    }

    /// Deletes a repository with its runners. Its live jobs end as cancelled, without any webhook delivery.
    pub fn remove_repo(&mut self, repo: &str, now: Timestamp) {
        let id = self.repo_id(repo);
        self.repos[&id].removed = true;
        self.repos.remove_names(id);
        self.changed_repos.insert(id);
        for (_, run) in self.repos[&id].runs.clone() {
            self.cancel(run, now);
            for job in self.runs[&run].jobs.clone() {
                self.unindex_job(job);
            }
        }
        for runner in self.index(Scope::Repo(id)).runners.clone() {
            self.delete_runner(runner, now);
        }
        for scope in self.repos[&id].scopes() {
            self.index(scope).repos.remove(&id);
        }
    }

    /// Makes every call about a repository fail with `status`, or work again for `None`. It stays in lists.
    pub fn break_repo(&mut self, repo: &str, status: Option<StatusCode>) {
        let id = self.repo_id(repo);
        self.repos[&id].broken = status;
    }

    /// Sets whether the repository refuses new runners at its own scope, as an organisation's policy can.
    pub fn refuse_runners(&mut self, repo: &str, refuse: bool) {
        let id = self.repo_id(repo);
        self.repos[&id].refuses_runners = refuse;
    }

    /// Returns the repositories added, renamed, moved, removed or changed in visibility since the last call.
    pub fn take_changed_repos(&mut self) -> BTreeSet<RepoId> {
        std::mem::take(&mut self.changed_repos)
    }

    pub fn repos(&self) -> impl Iterator<Item = &Repo> {
        self.repos_in(Scope::Instance)
    }

    pub fn repo(&self, id: RepoId) -> &Repo {
        &self.repos[&id]
    }

    /// Returns the scope named `OWNER/NAME` or `OWNER`, or the whole instance for an empty name.
    pub fn scope(&self, name: &str) -> Scope {
        match name {
            "" => Scope::Instance,
            _ if name.contains('/') => Scope::Repo(self.repo_id(name)),
            _ => {
                Scope::Owner(self.owners.find(name).unwrap_or_else(|| panic!("no owner is named {name}")).id)
            }
        }
    }

    /// Returns the id of the repository that has or had this name.
    pub fn repo_id(&self, full_name: &str) -> RepoId {
        let id = self.repos.find(full_name).map(|repo| repo.id);
        id.unwrap_or_else(|| panic!("no repository is named {full_name}; call add_repo first"))
    }

    fn repos_in(&self, scope: Scope) -> impl Iterator<Item = &Repo> {
        self.scopes[&scope].repos.iter().map(|id| &self.repos[id])
    }

    fn owner_of(&self, scope: Scope) -> OwnerId {
        match scope {
            Scope::Repo(repo) => self.repos[&repo].owner,
            Scope::Owner(owner) => owner,
            Scope::Instance => unreachable!("the instance has no owner"),
        }
    }

    fn ensure_owner(&mut self, login: &str, personal: bool) -> OwnerId {
        if let Some(owner) = self.owners.find(login) {
            return owner.id;
        }
        let id = next(&mut self.ids.owner);
        self.owners.add(id, login, Owner::new(id, login, personal));
        self.index(Scope::Owner(id));
        id
    }

    /// Records that a different set of runners may now take the repository's jobs.
    fn offer_again(&mut self, repo: RepoId) {
        for (queued_at, job) in self.scopes[&Scope::Repo(repo)].queue.clone() {
            self.note_offer(job, queued_at);
        }
    }
}

/// Returns forty hex digits that look random and are the same on every run.
fn digest(purpose: &str, number: u64) -> String {
    hex::encode(&Sha256::new().chain_update(purpose).chain_update(number.to_be_bytes()).finalize()[..20])
}

fn uuid(number: u64) -> String {
    format!("00000000-0000-4000-8000-{number:012x}")
}
