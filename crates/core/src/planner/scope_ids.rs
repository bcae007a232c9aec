//! Tells scopes apart by the forge's id, since a repository's name can change or pass to another repository.

use foldhash::HashMap;

use super::Input;
use crate::model::repo::{Repo, Scope, ScopeId};

/// Finds the id of a repository where only its name is known, as for a warm runner or a record of format 1.
pub(super) struct ScopeIds<'a> {
    in_records: HashMap<&'a Repo, u64>,
    in_breakers: HashMap<&'a str, ScopeId>,
}

impl<'a> ScopeIds<'a> {
    pub fn new(Input { records, ledger, .. }: Input<'a>) -> Self {
        let breakers =
            ledger.breakers.iter().filter_map(|breaker| Some((breaker.scope_name.as_str(), breaker.scope?)));
        let runners =
            records.runners.values().filter_map(|runner| Some((runner.scope.repo()?, runner.repo_id?)));
        let jobs = records.jobs.values().filter_map(|job| Some((&job.repo, job.repo_id?)));
        Self { in_records: runners.chain(jobs).collect(), in_breakers: breakers.collect() }
    }

    /// Returns `own`, or else the id that the records have for the repository. The result is `None` if the scope is
    /// wider than a repository.
    pub fn repo_id(&self, scope: &Scope, own: Option<u64>) -> Option<u64> {
        scope.repo().and_then(|repo| own.or_else(|| self.in_records.get(repo).copied()))
    }

    pub fn of(&self, scope: &Scope, repo_id: Option<u64>) -> ScopeId {
        let in_breaker = || self.in_breakers.get(scope.repo()?.as_str()).copied();
        let known = self.repo_id(scope, repo_id).map(ScopeId::of_repo).or_else(in_breaker);
        known.unwrap_or_else(|| ScopeId::of_name(scope))
    }
}
