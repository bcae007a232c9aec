//! Asks the forge which repositories there are, and brings the table's jobs up to date with its answers.

use muster_core::model::repo::{Repo, RepoInfo, ScopeId};
use muster_core::time::Time;

use super::attempt::{Attempt, CALLS_PER_STEP};
use super::inventory::key_of;
use crate::error::{Failure, Rejection, Result};
use crate::forge::{Gap, Source};

impl Attempt<'_> {
    pub(super) async fn search(&self, source: &Source) -> Result<(), Gap> {
        let found = self.scanner.api.search(source, Some(&self.budget)).await;
        self.scan.memory().inventory.note_search(source, &found, self.scan.forge(), self.now());
        self.forget_reused_names();
        for repo in &found.repos {
            let asked_as = if let Source::Repo(name) = source { name } else { &repo.name };
            self.correct_jobs(asked_as, None, repo, found.asked_at).await?;
        }
        found.gap.map_or(Ok(()), Err)
    }

    /// Asks the forge what a repository is called now. A failure is not retried, since the sources decide which
    /// repositories are scanned whatever the answer.
    pub(super) async fn look_up(&self, key: ScopeId) -> Result<(), Gap> {
        let Some((name, id)) = self.with_repo(key, |repo| (repo.name.clone(), repo.id)) else {
            return Ok(());
        };
        let answer = self.identify(&name, id).await.map_err(Gap::from);
        if !answer.as_ref().is_err_and(Gap::is_postponement) {
            self.with_repo(key, |repo| repo.needs_lookup = false);
        }
        match answer {
            Err(gap) if gap.is(Rejection::NotFound) => {
                self.scan.memory().inventory.note_gone(key, self.scan.forge(), self.now());
                Ok(())
            }
            answer => answer.map(drop),
        }
    }

    /// Asks the forge about the repository with this id or, without an id, the one that `name` leads to. The
    /// inventory and the table's jobs are updated with the answer.
    pub(super) async fn identify(&self, name: &Repo, id: Option<u64>) -> Result<RepoInfo> {
        let asked_at = self.now();
        let budget = self.budget.with_overdraft(CALLS_PER_STEP);
        let repo = self.scanner.api.identify(name, id, Some(&budget)).await?;
        self.scan.memory().inventory.learn(std::slice::from_ref(&repo), self.scan.forge(), self.now());
        self.forget_reused_names();
        self.correct_jobs(name, id, &repo, asked_at).await?;
        Ok(repo)
    }

    /// Whether the error says that the token will never be shown a job or run of this repository again.
    pub(super) fn is_out_of_sight(&self, repo: &Repo, gap: &Gap) -> bool {
        let is_refusal = matches!(gap, Gap::Failed { error, .. } if error.failure == Failure::Refused);
        gap.is_any(&[Rejection::NotFound, Rejection::Gone]) || (is_refusal && !self.scan.forge().lists(repo))
    }

    async fn correct_jobs(
        &self,
        name: &Repo,
        id: Option<u64>,
        repo: &RepoInfo,
        asked_at: Time,
    ) -> Result<()> {
        let jobs = self.start.jobs.of(key_of(repo.id, &repo.name), name);
        if jobs.iter().any(|job| job.repo != repo.name || job.public != repo.public) {
            self.scanner.records.update_jobs_of(name, id, repo, asked_at).await?;
            self.scan.waker.wake();
        }
        Ok(())
    }

    fn forget_reused_names(&self) {
        let names = std::mem::take(&mut self.scan.memory().inventory.reused_names);
        names.iter().for_each(|name| self.budget.etags().forget_repo(name));
    }
}
