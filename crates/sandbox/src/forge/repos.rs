//! Owners and repositories, which can be found by id or by name.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};

use http::StatusCode;
use jiff::Timestamp;

use super::model::OwnerId;
use super::{RepoId, RepoSpec, RunId, RunStatus, Scope};

pub(super) struct Owner {
    pub id: OwnerId,
    pub login: String,
    pub personal: bool,
    pub installation: Option<u64>,
    /// Whether the App's installation here has the permissions for runners.
    pub app_manages_runners: bool,
}

impl Owner {
    pub fn new(id: OwnerId, login: &str, personal: bool) -> Self {
        Self { id, login: login.to_owned(), personal, installation: None, app_manages_runners: true }
    }
}

#[derive(Default)]
pub(super) struct Owners {
    by_id: BTreeMap<OwnerId, Owner>,
    /// The keys are logins in lower case.
    by_name: BTreeMap<String, OwnerId>,
}

impl Owners {
    pub fn add(&mut self, owner: Owner) {
        self.by_name.insert(owner.login.to_ascii_lowercase(), owner.id);
        self.by_id.insert(owner.id, owner);
    }

    pub fn get(&self, id: OwnerId) -> Option<&Owner> {
        self.by_id.get(&id)
    }

    pub fn find(&self, login: &str) -> Option<&Owner> {
        self.by_name.get(&login.to_ascii_lowercase()).map(|id| &self.by_id[id])
    }

    pub fn find_organisation(&self, login: &str) -> Option<&Owner> {
        self.find(login).filter(|owner| !owner.personal)
    }
}

impl Index<&OwnerId> for Owners {
    type Output = Owner;

    fn index(&self, id: &OwnerId) -> &Owner {
        &self.by_id[id]
    }
}

impl IndexMut<&OwnerId> for Owners {
    fn index_mut(&mut self, id: &OwnerId) -> &mut Owner {
        self.by_id.get_mut(id).expect("owners are never forgotten")
    }
}

#[derive(Debug)]
pub struct Repo {
    pub id: RepoId,
    pub full_name: String,
    pub private: bool,
    pub archived: bool,
    pub removed: bool,
    /// A policy forbids new runners at this repository's own scope.
    pub refuses_runners: bool,
    pub(super) owner: OwnerId,
    pub(super) broken: Option<StatusCode>,
    pub(super) last_run_number: u64,
    pub(super) runs: BTreeSet<(Timestamp, RunId)>,
    pub(super) runs_by_status: BTreeMap<RunStatus, BTreeSet<(Timestamp, RunId)>>,
    /// The live runs of each `concurrency` group. The first holds the group.
    pub(super) concurrency_groups: BTreeMap<String, Vec<RunId>>,
}

impl Repo {
    /// Whether every call about it fails.
    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    pub(super) fn name(&self) -> &str {
        self.full_name.split_once('/').map_or("", |(_, name)| name)
    }

    /// The scopes whose runners may take this repository's jobs.
    pub fn scopes(&self) -> [Scope; 3] {
        [Scope::Repo(self.id), Scope::Owner(self.owner), Scope::Instance]
    }
}

#[derive(Default)]
pub(super) struct Repos {
    by_id: BTreeMap<RepoId, Repo>,
    /// The keys are full names in lower case, former ones included.
    by_name: BTreeMap<String, RepoId>,
    /// `Forge::take_changed_repos` returns these next.
    pub changed: BTreeSet<RepoId>,
}

impl Repos {
    pub fn add(&mut self, id: RepoId, owner: OwnerId, spec: RepoSpec) {
        self.by_name.insert(spec.full_name.to_ascii_lowercase(), id);
        let repo = Repo {
            id,
            full_name: spec.full_name,
            private: spec.private,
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
        self.by_id.insert(id, repo);
        self.changed.insert(id);
    }

    pub fn rename(&mut self, id: RepoId, full_name: String) {
        self.by_name.insert(full_name.to_ascii_lowercase(), id);
        self[&id].full_name = full_name;
        self.changed.insert(id);
    }

    /// Free the repository's names. Its record stays, because its runs and jobs refer to it.
    pub fn remove(&mut self, id: RepoId) {
        self.by_name.retain(|_, named| *named != id);
        self[&id].removed = true;
        self.changed.insert(id);
    }

    pub fn get(&self, id: RepoId) -> Option<&Repo> {
        self.by_id.get(&id)
    }

    pub fn id_of(&self, full_name: &str) -> Option<RepoId> {
        self.by_name.get(&full_name.to_ascii_lowercase()).copied()
    }

    /// Return the repository that has or had this name, and whether it has been renamed since.
    pub fn find(&self, owner: &str, name: &str) -> Option<(&Repo, bool)> {
        let mut key = [owner, name].join("/");
        key.make_ascii_lowercase();
        let repo = &self.by_id[self.by_name.get(&key)?];
        Some((repo, !repo.full_name.eq_ignore_ascii_case(&key)))
    }
}

impl Index<&RepoId> for Repos {
    type Output = Repo;

    fn index(&self, id: &RepoId) -> &Repo {
        &self.by_id[id]
    }
}

impl IndexMut<&RepoId> for Repos {
    fn index_mut(&mut self, id: &RepoId) -> &mut Repo {
        self.by_id.get_mut(id).expect("repositories are never forgotten")
    }
}
