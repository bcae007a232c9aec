//! Telling scopes apart by the forge's id, since a repository's name can change or pass to another.

use foldhash::HashMap;

use super::Input;
use crate::repo::{Repo, Scope, ScopeId};

pub(super) struct ScopeIds<'a> {
    /// Lends an id to whatever has only a repository's name, such as a warm reserve or a record of format 1.
    by_name: HashMap<&'a str, ScopeId>,
}

impl<'a> ScopeIds<'a> {
    pub fn new(Input { facts, ledger, .. }: Input<'a>) -> Self {
        let breakers =
            ledger.breakers.iter().filter_map(|breaker| Some((breaker.scope_name.as_str(), breaker.scope?)));
        let runners =
            facts.runners.values().filter_map(|runner| Some((runner.scope.repo()?, runner.repo_id?)));
        let jobs = facts.jobs.values().filter_map(|job| Some((&job.repo, job.repo_id?)));
        let records = runners.chain(jobs).map(|(repo, id)| (repo.as_str(), ScopeId::of_repo(id)));
        Self { by_name: breakers.chain(records).collect() }
    }

    pub fn of(&self, scope: &Scope, repo_id: Option<u64>) -> ScopeId {
        let known =
            |repo: &Repo| repo_id.map(ScopeId::of_repo).or_else(|| self.by_name.get(repo.as_str()).copied());
        scope.repo().and_then(known).unwrap_or_else(|| ScopeId::of_name(scope))
    }
}
