//! Gitea lists all the live jobs of a repository, an organisation or the instance in one go.

use muster_core::job::Job;
use muster_core::repo::{Repo, Scope, ScopeId};
use muster_core::time::Time;

use super::attempt::Attempt;
use super::findings::RunState;
use super::rotation::Work;
use super::turn::Turn;
use crate::forge::Gap;

impl Attempt<'_> {
    pub(super) async fn visit_gitea_repo(&self, key: ScopeId, name: &Repo) -> Result<(), Gap> {
        let expected = self.start.jobs.of(key, name);
        let asked_at = self.list_live_jobs(&Work::Jobs(key), &Scope::Repo(name.clone()), expected).await?;
        self.with_repo(key, |repo| {
            repo.rotated_at = asked_at;
            repo.swept_at = Some(asked_at);
        });
        self.scan.findings().rotated += 1;
        Ok(())
    }

    /// While this is denied or failing, its repositories get their own lists, so that one hides no other.
    pub(super) async fn list_wide_scope(&self, scope: &Scope) -> Result<(), Gap> {
        let expected = self.start.jobs.all().filter(|job| scope.contains(&job.repo)).collect();
        let listed = self.list_live_jobs(&Work::WideJobs(scope.clone()), scope, expected).await;
        let mut memory = self.scan.memory();
        let is_denied = listed.as_ref().is_err_and(|gap| gap.has_status(&[403, 404]));
        memory.wide_scope(scope).is_denied = is_denied;
        if is_denied {
            memory.wide_scope(scope).jobs.note_flaw(None);
            return Ok(());
        }
        let asked_at = listed?;
        for repo in memory.inventory.repos.values_mut().filter(|repo| scope.contains(&repo.name)) {
            repo.jobs = Turn::default();
            repo.rotated_at = asked_at;
            repo.swept_at = Some(asked_at);
            self.scan.findings().rotated += 1;
        }
        Ok(())
    }

    /// Returns the time that the listing is complete as of.
    async fn list_live_jobs(&self, work: &Work, scope: &Scope, expected: Vec<&Job>) -> Result<Time, Gap> {
        let listing = self.dispatcher.api.live_jobs(scope, Some(&self.budget)).await;
        let asked_at = listing.asked_at;
        let intake = self.take_in(scope, None, listing, expected, RunState::MayBeLive).await?;
        let flaw = match intake.failure {
            Some(gap) if gap.is_postponement() => return Err(gap),
            failure => failure.map(|gap| self.describe(work, &gap)),
        };
        if let Some(turn) = self.scan.memory().turn_mut(work) {
            turn.note_flaw(flaw.as_deref());
        }
        Ok(asked_at)
    }
}
