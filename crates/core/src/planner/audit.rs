//! Plans the audits of runners that seem to ignore their jobs.
//!
//! Such a runner has more likely taken a job unannounced, or has not come online, than been passed over. So the
//! forge is asked about the runner and the jobs before the runner is replaced or the jobs count as withheld.

use std::collections::BTreeMap;

use super::Input;
use super::actions::Action;
use super::agenda::{Agenda, Timing, Wanted};
use super::fleet::{Fleet, Member, Role};
use super::queue::Queue;
use crate::model::job::Job;
use crate::model::ledger::{ActionKind, Ledger};
use crate::model::repo::{Repo, ScopeId};
use crate::model::runner::Runner;
use crate::text::stable_hash;
use crate::time::{Time, minutes, seconds};

pub const MAX_RUNS_PER_AUDIT: usize = 10;

/// A request to list a scope's runners and read `runs`, and then to record on `runners` what was found.
#[derive(Clone, Debug, PartialEq)]
pub struct Audit {
    /// The runners to audit, which all have the same scope.
    pub runners: Vec<Runner>,
    pub runs: Vec<RunJobs>,
}

/// A run, and its jobs that the table has as queued.
#[derive(Clone, Debug, PartialEq)]
pub struct RunJobs {
    pub repo: Repo,
    pub run_id: u64,
    pub queued: Vec<Job>,
}

pub(super) fn plan_audits(fleet: &Fleet<'_>, queue: &Queue<'_>, agenda: &mut Agenda<'_, '_>) {
    let input = agenda.input;
    let mut by_scope: BTreeMap<ScopeId, Vec<_>> = BTreeMap::new();
    for member in &fleet.members {
        if let Some(due) = due_at(member, &agenda.plan.ledger) {
            by_scope.entry(member.scope).or_default().push((due, member));
        }
    }
    for (scope, members) in by_scope {
        let (suspects, later): (Vec<_>, Vec<_>) = members.into_iter().partition(|(due, _)| *due <= input.now);
        later.iter().for_each(|(due, _)| agenda.plan.plan_again_at(*due));
        let suspects: Vec<_> = suspects.into_iter().map(|(_, member)| member).collect();
        let Some(first) = suspects.first() else { continue };
        let runs = oldest_runs(input, queue, &suspects);
        let points = 1 + runs.iter().map(|run| 2 + run.queued.len() as u32 / 100).sum::<u32>();
        let wanted = Wanted {
            kind: ActionKind::Audit,
            subject: stable_hash(&scope.to_string()),
            scope,
            timing: Timing::From { due: Time(0), first: seconds(5), longest: minutes(1) },
            cost: Some((first.runner.scope.owner(), points)),
        };
        let runners = suspects.iter().map(|member| member.runner.clone());
        agenda.offer(wanted, |_| Action::Audit(Audit { runners: runners.collect(), runs }));
    }
}

fn due_at(member: &Member<'_>, ledger: &Ledger) -> Option<Time> {
    let runner = member.runner;
    match (member.role, member.paired) {
        (Role::RanUnknownJob, Some(_)) => Some(Time(0)),
        (Role::Idle, Some(job)) => member.pickup_due(job),
        // A trial whose job has gone closes the breaker by being online.
        (Role::Idle, None) if runner.progress.presence.is_none() => {
            let is_trial = ledger
                .breakers
                .iter()
                .any(|breaker| breaker.scope == Some(member.scope) && breaker.step.is_boot());
            runner.progress.started_at.filter(|_| is_trial).map(|at| at + runner.limits.pickup())
        }
        _ => None,
    }
}

/// Returns the runs that the suspects may have taken a job of. Those are the oldest, since the forge hands out the
/// oldest job first.
fn oldest_runs(input: Input<'_>, queue: &Queue<'_>, suspects: &[&Member<'_>]) -> Vec<RunJobs> {
    let demands = queue.demands.iter();
    let met =
        demands.filter(|demand| suspects.iter().any(|member| demand.is_met_by(member, input.forge.kind)));
    let mut jobs: Vec<&Job> = met.flat_map(|demand| demand.jobs.iter().copied()).collect();
    // The runs of the suspects' own jobs come first, or a pile of withheld runs would hide them.
    let is_own =
        |job: &Job| suspects.iter().any(|member| member.paired.is_some_and(|own| own.run_id == job.run_id));
    jobs.sort_by_cached_key(|job| (!is_own(job), job.since));
    let mut runs: Vec<RunJobs> = Vec::new();
    for job in jobs {
        match runs.iter().position(|run| run.run_id == job.run_id) {
            Some(position) => runs[position].queued.push(job.clone()),
            None if runs.len() < MAX_RUNS_PER_AUDIT => {
                runs.push(RunJobs { repo: job.repo.clone(), run_id: job.run_id, queued: vec![job.clone()] })
            }
            None => {}
        }
    }
    runs
}
