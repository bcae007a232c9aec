//! What each runner is good for right now.

use foldhash::HashMap;

use super::Input;
use crate::job::{Job, JobState};
use crate::runner::{Cause, Purpose, Runner};
use crate::time::{Time, minutes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Starting,
    /// Its task should have started by now.
    Late,
    Idle,
    /// Idle, although the API confirms a job that it could have taken.
    PassedOver,
    Busy,
    /// It will take no job, and is on its way out.
    Leaving,
    /// It ran a job, and no job names it: one that the table thinks is queued may be over.
    Unexplained,
    Ended,
}

pub(super) struct Member<'a> {
    pub runner: &'a Runner,
    /// False while it is only a reservation in the ledger.
    pub recorded: bool,
    /// The job that names it.
    pub took: Option<&'a Job>,
    pub role: Role,
    /// The queued job that it is set aside for.
    pub paired: Option<&'a Job>,
}

impl Member<'_> {
    pub fn is_spare(&self) -> bool {
        matches!(self.role, Role::Starting | Role::Idle | Role::Unexplained)
    }

    /// By when it should have taken `job`, if it has started.
    pub fn pickup_due(&self, job: &Job) -> Option<Time> {
        Some(self.runner.progress.started_at?.max(job.since) + self.runner.limits.pickup())
    }
}

pub(super) struct Fleet<'a> {
    /// Oldest first.
    pub members: Vec<Member<'a>>,
}

impl<'a> Fleet<'a> {
    pub fn survey(input: Input<'a>) -> Self {
        let facts = input.facts;
        let mut takers: HashMap<&str, &Job> = HashMap::default();
        for (name, job) in facts.jobs.values().filter_map(|job| Some((job.runner.as_deref()?, &job.value))) {
            // A job that was cancelled as it was offered can name a runner that then took another.
            if takers.get(name).is_none_or(|other| other.state != JobState::Running) {
                takers.insert(name, job);
            }
        }
        let recorded = facts.runners.values().map(|runner| (&runner.value, true));
        let reserved =
            input.ledger.reservations.iter().filter(|runner| !facts.runners.contains_key(&runner.name));
        let mut members: Vec<_> = recorded
            .chain(reserved.map(|runner| (runner, false)))
            .map(|(runner, recorded)| {
                let took = takers.get(runner.name.as_str()).copied();
                Member { runner, recorded, took, role: role(runner, took, input.now), paired: None }
            })
            .collect();
        members.sort_by_key(|member| member.runner.serial);
        Self { members }
    }

    pub fn holding_places(&self) -> impl Iterator<Item = &Member<'a>> {
        self.members.iter().filter(|member| member.runner.holds_place())
    }
}

fn role(runner: &Runner, took: Option<&Job>, now: Time) -> Role {
    let progress = &runner.progress;
    if let Some(end) = &progress.end {
        let unexplained = matches!(end.cause, Cause::RanJob | Cause::TimeLimit)
            && took.is_none()
            && !progress.cleaned
            && progress.audited_at < Some(end.at)
            // If the API cannot be read, a spare runner is better than a stranded job.
            && now < end.at + minutes(1);
        return if unexplained { Role::Unexplained } else { Role::Ended };
    }
    match took {
        Some(job) if job.state == JobState::Running => Role::Busy,
        Some(_) => Role::Leaving,
        None if progress.found_busy => Role::Busy,
        None if progress.deregistered || runner.purpose == Purpose::Adopted => Role::Leaving,
        None if progress.started_at.is_some() => Role::Idle,
        None if progress.launched_at.is_some_and(|at| now >= at + runner.limits.boot()) => Role::Late,
        None => Role::Starting,
    }
}
