//! Owners and repositories can be found by id or by name.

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
    /// Whether the App's installation on this owner may manage runners.
    pub app_manages_runners: bool,
}

impl Owner {
    pub fn new(id: OwnerId, login: &str, personal: bool) -> Self {
        Self { id, login: login.to_owned(), personal, installation: None, app_manages_runners: true }
    }
}

#[derive(Debug)]
pub struct Repo {
    pub id: RepoId,
    pub full_name: String,
    pub private: bool,
    pub archived: bool,
    pub removed: bool,
    /// Whether a policy forbids new runners at this repository's own scope.
    pub refuses_runners: bool,
    pub(super) owner: OwnerId,
    pub(super) broken: Option<StatusCode>,
    pub(super) last_run_number: u64,
    pub(super) runs: BTreeSet<(Timestamp, RunId)>,
    pub(super) runs_by_status: BTreeMap<RunStatus, BTreeSet<(Timestamp, RunId)>>,
    /// The live runs of each `concurrency` group. Only the first run's jobs are offered to runners.
    pub(super) concurrency_groups: BTreeMap<String, Vec<RunId>>,
}

impl Repo {
    pub(super) fn new(id: RepoId, owner: OwnerId, spec: &RepoSpec) -> Self {
        Self {
            id,
            full_name: spec.full_name.clone(),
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
        }
    }

    /// Returns whether every call about the repository fails.
    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    pub(super) fn name(&self) -> &str {
        self.full_name.split_once('/').map_or("", |(_, name)| name)
    }

    /// Returns the scopes whose runners may take this repository's jobs.
    pub fn scopes(&self) -> [Scope; 3] {
        [Scope::Repo(self.id), Scope::Owner(self.owner), Scope::Instance]
    }
}

/// A directory of owners or repositories, by id and by present or former name. Names ignore case.
pub(super) struct Directory<T> {
    by_id: BTreeMap<u64, T>,
    by_name: BTreeMap<String, u64>,
}

impl<T> Directory<T> {
    pub fn new() -> Self {
        Self { by_id: BTreeMap::new(), by_name: BTreeMap::new() }
    }

    pub fn add(&mut self, id: u64, name: &str, record: T) {
        self.by_id.insert(id, record);
        self.add_name(id, name);
    }

    pub fn add_name(&mut self, id: u64, name: &str) {
        self.by_name.insert(name.to_ascii_lowercase(), id);
    }

    pub fn remove_names(&mut self, id: u64) {
        self.by_name.retain(|_, named| *named != id);
    }

    pub fn get(&self, id: u64) -> Option<&T> {
        self.by_id.get(&id)
    }

    pub fn find(&self, name: &str) -> Option<&T> {
        self.by_name.get(&name.to_ascii_lowercase()).map(|id| &self.by_id[id])
    }
}

impl<T> Index<&u64> for Directory<T> {
    type Output = T;

    fn index(&self, id: &u64) -> &T {
        &self.by_id[id]
    }
}

impl<T> IndexMut<&u64> for Directory<T> {
    fn index_mut(&mut self, id: &u64) -> &mut T {
        self.by_id.get_mut(id).expect("owners and repositories are never forgotten")
    }
}
