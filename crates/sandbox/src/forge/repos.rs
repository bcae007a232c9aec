//! What people do to repositories.

use std::collections::{BTreeMap, BTreeSet};

use http::StatusCode;
use jiff::Timestamp;

use super::model::{Owner, OwnerId, next};
use super::{Forge, JobId, Repo, RepoId, RepoSpec, Scope};

impl Forge {
    /// Create a repository, and its owner if that is new. It takes over a name that used to redirect.
    pub fn add_repo(&mut self, spec: impl Into<RepoSpec>) -> RepoId {
        let RepoSpec { full_name, private, personal } = spec.into();
        let (login, _) = full_name.split_once('/').expect("a repository is named OWNER/NAME");
        let owner = self.ensure_owner(login, personal);
        let id = next(&mut self.ids.repo);
        self.repo_names.insert(full_name.to_ascii_lowercase(), id);
        let repo = Repo {
            id,
            full_name,
            private,
            archived: false,
            removed: false,
            refuses_runners: false,
            owner,
            broken: None,
            last_run_number: 0,
            runs: BTreeSet::new(),
            runs_by_status: BTreeMap::new(),
            concurrency_groups: BTreeMap::new(),
        };
        for scope in repo.scopes() {
            self.index(scope).repos.insert(id);
        }
        self.repos.insert(id, repo);
        self.changed_repos.insert(id);
        id
    }

    /// Give a repository a new name under the same owner. The old name redirects.
    pub fn rename_repo(&mut self, repo: &str, name: &str) {
        let id = self.repo_id(repo);
        let full_name = format!("{}/{name}", self.owners[&self.repos[&id].owner].login);
        self.repo_names.insert(full_name.to_ascii_lowercase(), id);
        self.repo_mut(id).full_name = full_name;
        self.changed_repos.insert(id);
    }

    /// Move a repository to another owner, which becomes an organisation if it is new. The repository keeps
    /// its id, its own runners and its jobs, and the old name redirects.
    pub fn transfer_repo(&mut self, repo: &str, owner: &str) {
        let id = self.repo_id(repo);
        let new_owner = self.ensure_owner(owner, false);
        let jobs = self.jobs_of(id);
        for &job in &jobs {
            self.unindex_job(job);
        }
        let old_owner = std::mem::replace(&mut self.repo_mut(id).owner, new_owner);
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
        self.repo_mut(id).private = private;
        self.changed_repos.insert(id);
        self.offer_again(id);
    }

    /// Other runners than before may now take the repository's jobs.
    fn offer_again(&mut self, repo: RepoId) {
        for (queued_at, job) in self.scopes[&Scope::Repo(repo)].queue.clone() {
            self.note_offer(job, queued_at);
        }
    }

    fn jobs_of(&self, repo: RepoId) -> Vec<JobId> {
        self.repos[&repo].runs.iter().flat_map(|(_, run)| &self.runs[run].jobs).copied().collect()
    }

    pub fn archive_repo(&mut self, repo: &str) {
        self.repo_mut(self.repo_id(repo)).archived = true;
    }

    /// Delete a repository with its runners. Its live jobs end as cancelled, and no delivery says so.
    pub fn remove_repo(&mut self, repo: &str, now: Timestamp) {
        let id = self.repo_id(repo);
        self.repo_mut(id).removed = true;
        self.changed_repos.insert(id);
        self.repo_names.retain(|_, named| *named != id);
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

    /// Answer every call about a repository with `status`, or with `None` behave again. It stays in lists.
    pub fn break_repo(&mut self, repo: &str, status: Option<StatusCode>) {
        self.repo_mut(self.repo_id(repo)).broken = status;
    }

    /// Refuse, or allow again, new runners at the repository's own scope, as an organisation's policy can.
    pub fn refuse_runners(&mut self, repo: &str, refuse: bool) {
        self.repo_mut(self.repo_id(repo)).refuses_runners = refuse;
    }

    /// The repositories that were added, renamed, moved, removed or changed in visibility since the last call.
    pub fn take_changed_repos(&mut self) -> BTreeSet<RepoId> {
        std::mem::take(&mut self.changed_repos)
    }

    pub fn repos(&self) -> impl Iterator<Item = &Repo> {
        self.repos_in(Scope::Instance)
    }

    pub fn repo(&self, id: RepoId) -> &Repo {
        &self.repos[&id]
    }

    /// The scope named `OWNER/NAME` or `OWNER`, or the whole instance for an empty name.
    pub fn scope(&self, name: &str) -> Scope {
        match name {
            "" => Scope::Instance,
            _ if name.contains('/') => Scope::Repo(self.repo_id(name)),
            _ => Scope::Owner(self.find_owner(name).unwrap_or_else(|| panic!("no owner is named {name}")).id),
        }
    }

    /// The id of the repository that has or had this name.
    pub fn repo_id(&self, full_name: &str) -> RepoId {
        let id = self.repo_names.get(&full_name.to_ascii_lowercase());
        *id.unwrap_or_else(|| panic!("no repository is named {full_name}; call add_repo first"))
    }

    /// The repository that has or had this name, and whether it has been renamed since.
    pub(super) fn find_repo(&self, owner: &str, name: &str) -> Option<(&Repo, bool)> {
        let mut key = [owner, name].join("/");
        key.make_ascii_lowercase();
        let repo = &self.repos[self.repo_names.get(&key)?];
        Some((repo, !repo.full_name.eq_ignore_ascii_case(&key)))
    }

    pub(super) fn find_owner(&self, login: &str) -> Option<&Owner> {
        self.owner_names.get(&login.to_ascii_lowercase()).map(|id| &self.owners[id])
    }

    pub(super) fn find_organisation(&self, login: &str) -> Option<&Owner> {
        self.find_owner(login).filter(|owner| !owner.personal)
    }

    pub(super) fn repos_in(&self, scope: Scope) -> impl Iterator<Item = &Repo> {
        self.scopes[&scope].repos.iter().map(|id| &self.repos[id])
    }

    pub(super) fn repo_mut(&mut self, id: RepoId) -> &mut Repo {
        self.repos.get_mut(&id).expect("repositories are never forgotten")
    }

    pub(super) fn ensure_owner(&mut self, login: &str, personal: bool) -> OwnerId {
        if let Some(owner) = self.find_owner(login) {
            return owner.id;
        }
        let id = next(&mut self.ids.owner);
        self.owner_names.insert(login.to_ascii_lowercase(), id);
        self.owners.insert(
            id,
            Owner { id, login: login.to_owned(), personal, installation: None, app_manages_runners: true },
        );
        self.index(Scope::Owner(id));
        id
    }
}
