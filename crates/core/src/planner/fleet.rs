//! Works out the role of each runner in this pass, such as starting, idle or busy.

use foldhash::HashMap;

use super::Input;
use super::scope_ids::ScopeIds;
use crate::model::exposure::Exposure;
use crate::model::job::{Job, JobState};
use crate::model::repo::ScopeId;
use crate::model::runner::{Cause, Presence, Purpose, Runner};
use crate::time::Time;
use crate::timing::UNEXPLAINED_EXIT_GRACE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Starting,
    /// The runner should be online by now and is not, so no job counts on it.
    Late,
    Idle,
    Busy,
    /// The runner could be given a job that its pool does not allow, so it has to go.
    Revoked,
    /// The runner will take no job, and is on its way out.
    Leaving,
    /// The runner exited as if it had run a job, and no job's record has its name. It counts as a spare until the
    /// audit, so that a job which it may have run gets no second runner.
    RanUnknownJob,
    Ended,
}

pub(super) struct Member<'a> {
    pub runner: &'a Runner,
    /// The value of [`Runner::id`].
    pub id: u64,
    pub scope: ScopeId,
    /// When the runner's record was last written. This is `None` while the runner is only a reservation in the
    /// ledger.
    pub written_at: Option<Time>,
    /// The job whose record names this runner.
    pub job: Option<&'a Job>,
    pub role: Role,
    /// The queued job that the runner is set aside for.
    pub paired: Option<&'a Job>,
}

impl Member<'_> {
    pub fn is_spare(&self) -> bool {
        matches!(self.role, Role::Starting | Role::Idle | Role::RanUnknownJob)
    }

    /// Whether the runner counts toward the cap, has no job, and is not on its way out.
    pub fn awaits_job(&self) -> bool {
        matches!(self.role, Role::Starting | Role::Late | Role::Idle)
    }

    pub fn took_job(&self) -> bool {
        self.job.is_some() || self.runner.progress.assignment.is_some() || self.runner.progress.found_busy
    }

    /// Whether there is a sure sign that the runner reached the forge.
    pub fn came_online(&self) -> bool {
        let runner = self.runner;
        self.took_job()
            || runner.progress.presence == Some(Presence::Online)
            || (runner.cause().is_some_and(Cause::was_online) && !runner.exited_at_once())
    }

    /// Returns the time by which the runner should have taken `job`, or `None` if the runner has not started.
    pub fn pickup_due(&self, job: &Job) -> Option<Time> {
        Some(self.runner.progress.started_at?.max(job.since) + self.runner.limits.pickup())
    }

    /// Whether the runner was known to be idle for long enough to take `job`, which stayed queued.
    pub fn passed_over(&self, job: &Job) -> bool {
        self.passed_over_through().is_some_and(|through| job.since <= through)
    }

    /// Returns the latest time at which a job could have been queued that this runner had time to take and did not.
    pub fn passed_over_through(&self) -> Option<Time> {
        let progress = &self.runner.progress;
        let started_at = progress.started_at.filter(|_| !self.took_job())?;
        let pickup = self.runner.limits.pickup();
        match &progress.end {
            None if progress.presence == Some(Presence::Online) => {
                Some(progress.audited_at? - pickup).filter(|through| *through >= started_at)
            }
            None => None,
            // An idle exit counts without an audit, so that launches stay bounded while the forge is down.
            Some(end) if end.cause == Cause::Idle => {
                let exited_at = progress.exited_at.unwrap_or(end.at);
                let idled_out_at = started_at + self.runner.limits.idle();
                // A runner that Muster retired before its idle timeout proves nothing.
                (!progress.deregistered || exited_at >= idled_out_at)
                    .then(|| started_at.max(exited_at.min(idled_out_at) - pickup))
            }
            // The runner claims to have run a job, and the forge has since shown no job that names it.
            Some(end) if end.cause == Cause::RanJob && progress.audited_at >= Some(end.at) => {
                Some(started_at)
            }
            Some(_) => None,
        }
    }
}

pub(super) struct Fleet<'a> {
    /// The runners are in order of age, oldest first.
    pub members: Vec<Member<'a>>,
    /// The positions in `members` of each scope's runners.
    by_scope: HashMap<ScopeId, Vec<usize>>,
}

impl<'a> Fleet<'a> {
    pub fn survey(input: Input<'a>, scope_ids: &ScopeIds<'_>) -> Self {
        let records = input.records;
        let mut jobs: HashMap<&str, &Job> = HashMap::default();
        for (name, job) in records.jobs.values().filter_map(|job| Some((job.runner.as_deref()?, &job.value)))
        {
            // A job that was cancelled as it was offered can name a runner that then took another.
            if jobs.get(name).is_none_or(|other| other.state != JobState::Running) {
                jobs.insert(name, job);
            }
        }
        let recorded = records.runners.values().map(|runner| (&runner.value, Some(runner.written_at)));
        let reserved =
            input.ledger.reservations.iter().filter(|runner| !records.runners.contains_key(&runner.name));
        let mut members: Vec<_> = recorded
            .chain(reserved.map(|runner| (runner, None)))
            .map(|(runner, written_at)| {
                let job = jobs.get(runner.name.as_str()).copied();
                let scope = scope_ids.of(&runner.scope, runner.repo_id);
                Member {
                    runner,
                    id: runner.id(),
                    scope,
                    written_at,
                    job,
                    role: role(runner, job, input),
                    paired: None,
                }
            })
            .collect();
        members.sort_by_key(|member| member.runner.serial);

        let mut by_scope: HashMap<_, Vec<_>> = HashMap::default();
        for (position, member) in members.iter().enumerate() {
            by_scope.entry(member.scope).or_default().push(position);
        }
        Self { members, by_scope }
    }

    pub fn holding_places(&self) -> impl Iterator<Item = &Member<'a>> {
        self.members.iter().filter(|member| member.runner.holds_place())
    }

    /// Returns the scope's runners, oldest first.
    pub fn in_scope(&self, scope: ScopeId) -> impl DoubleEndedIterator<Item = &Member<'a>> {
        self.by_scope.get(&scope).into_iter().flatten().map(|position| &self.members[*position])
    }
}

fn role(runner: &Runner, job: Option<&Job>, input: Input<'_>) -> Role {
    let progress = &runner.progress;
    let took_job = job.is_some() || progress.assignment.is_some();
    if let Some(end) = &progress.end {
        let unexplained = matches!(end.cause, Cause::RanJob | Cause::TimeLimit)
            && !took_job
            && !progress.cleaned
            && progress.audited_at < Some(end.at)
            // If the API cannot be read, a spare runner is better than a stranded job.
            && input.now < end.at + UNEXPLAINED_EXIT_GRACE;
        return if unexplained { Role::RanUnknownJob } else { Role::Ended };
    }
    if job.is_some_and(|job| job.state == JobState::Running) || progress.found_busy {
        Role::Busy
    } else if took_job || progress.deregistered || runner.purpose == Purpose::Adopted {
        Role::Leaving
    } else if is_revoked(runner, input) {
        Role::Revoked
    } else if progress.started_at.is_some() {
        if progress.presence.is_none_or(|presence| presence == Presence::Online) {
            Role::Idle
        } else {
            Role::Late
        }
    } else if progress.launched_at.is_some_and(|at| input.now >= at + runner.limits.boot()) {
        Role::Late
    } else {
        Role::Starting
    }
}

/// Whether the runner could be given a job that its pool does not allow. The repository, the config or the scope's
/// set of public repositories may have changed since the launch.
fn is_revoked(runner: &Runner, input: Input<'_>) -> bool {
    let pool = input.config.pools.get(&runner.pool);
    let is_unlisted = |repo| !input.forge.lists(repo) || pool.is_some_and(|pool| !pool.lists(repo));
    let check = pool.and_then(|pool| input.records.scope_checks.failed(pool, &runner.scope));
    runner.progress.revoked
        || match runner.scope.repo() {
            Some(repo) => is_unlisted(repo),
            None => {
                pool.is_some_and(|pool| !pool.serves_all_of(&runner.scope))
                    || check.is_some_and(|check| matches!(check.exposure, Exposure::Public(_)))
            }
        }
}
