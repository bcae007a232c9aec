//! One try at one piece of work.

use std::sync::Arc;

use muster_core::forge::JobListing;
use muster_core::model::repo::{Repo, Scope, ScopeId};
use muster_core::time::Time;

use super::inventory::RepoMemory;
use super::rotation::{Depth, Work};
use super::turn::Outcome;
use super::{Scan, Scanner, Start, by_run, by_scope, registrations};
use crate::error::Failure;
use crate::forge::{Gap, ScanBudget};

/// Each step of work that has begun may make this many calls after the pass has run out. Every turn therefore makes
/// progress, however few calls there are.
pub(super) const CALLS_PER_STEP: u32 = 2;

pub(super) struct Attempt<'a> {
    pub scan: &'a Scan<'a>,
    pub scanner: &'a Scanner,
    pub start: Arc<Start>,
    pub budget: ScanBudget,
}

impl<'a> Attempt<'a> {
    /// Work that failed last time gets one try of each call.
    pub fn new(scan: &'a Scan<'a>, start: Arc<Start>, is_retry: bool) -> Self {
        let budget = scan.budget.for_work(!is_retry).with_overdraft(CALLS_PER_STEP);
        Self { scan, scanner: scan.scanner, start, budget }
    }

    pub async fn make(self, work: Work, depth: Depth) -> Outcome {
        let started_at = self.now();
        let result = match &work {
            Work::Search(source) => self.search(source).await,
            Work::LookUp(key) => self.look_up(*key).await,
            Work::Jobs(key) => self.visit(*key, depth).await,
            Work::WideJobs(scope) => by_scope::list_wide_scope(&self, scope).await,
            Work::Runners(key) => match self.name_of(*key) {
                Some(name) => registrations::remove_leftovers(&self, &Scope::Repo(name)).await,
                None => Ok(()),
            },
            Work::WideRunners(scope) => registrations::remove_leftovers(&self, scope).await,
        };
        let outcome = match result {
            Ok(()) => Outcome::Complete,
            Err(gap) if !gap.is_postponement() => Outcome::Failed(self.describe(&work, &gap)),
            Err(_) if !self.budget.has_begun() => Outcome::Postponed,
            Err(Gap::Failed { error, .. }) if error.failure == Failure::Yielded => Outcome::Unfinished,
            Err(_) => Outcome::RateLimited,
        };
        self.scan.memory().note_outcome(&work, &outcome, self.start.pass, started_at);
        outcome
    }

    async fn visit(&self, key: ScopeId, depth: Depth) -> Result<(), Gap> {
        let Some(name) = self.name_of(key) else { return Ok(()) };
        match self.scan.forge().capabilities().job_listing {
            JobListing::ByRun => by_run::visit(self, key, &name, depth).await,
            JobListing::ByScope => by_scope::visit(self, key, &name).await,
        }
    }

    /// Logs the failure, and returns it as `muster status` shows it.
    pub fn describe(&self, work: &Work, gap: &Gap) -> String {
        let name_of = |key| self.name_of(key).map_or_else(|| format!("repository {key}"), String::from);
        let subject = match work {
            Work::Search(source) => source.to_string(),
            Work::LookUp(key) | Work::Jobs(key) => name_of(*key),
            Work::WideJobs(scope) => scope.to_string(),
            Work::Runners(key) => format!("runners of {}", name_of(*key)),
            Work::WideRunners(scope) => format!("runners of {scope}"),
        };
        match work {
            Work::Runners(_) | Work::WideRunners(_) => {
                tracing::warn!(subject, %gap, "could not clean up registrations")
            }
            _ => tracing::warn!(subject, %gap, "scan incomplete"),
        }
        format!("{subject}: {gap}")
    }

    /// Runs `action` on what is remembered of the repository. Returns `None` if the repository has been forgotten.
    pub fn with_repo<T>(&self, key: ScopeId, action: impl FnOnce(&mut RepoMemory) -> T) -> Option<T> {
        self.scan.memory().inventory.repos.get_mut(&key).map(action)
    }

    pub fn name_of(&self, key: ScopeId) -> Option<Repo> {
        self.with_repo(key, |repo| repo.name.clone())
    }

    pub fn now(&self) -> Time {
        self.scanner.context.now()
    }
}
