//! Plans the work other than launching: asking the forge and ECS for facts, finishing launches that were cut short,
//! and cleaning up.

use foldhash::HashMap;

use super::agenda::{Agenda, Timing, Wanted};
use super::audit::Audit;
use super::fleet::{Fleet, Member};
use super::launch::Shortfall;
use super::queue::Queue;
use super::{Input, Plan, access, audit, teardown};
use crate::model::job::{Job, JobState};
use crate::model::ledger::ActionKind;
use crate::model::notes::PauseState;
use crate::model::repo::{Scope, ScopeId};
use crate::model::runner::{Assignment, Runner, RunnerState};
use crate::planner::stop::StopReason;
use crate::text::stable_hash;
use crate::time::{Time, minutes, seconds};
use crate::timing::LAUNCH_CLAIM;

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Ask the API about a job whose record a webhook has contradicted.
    ReadJob(Job),
    Audit(Audit),
    /// Ask whether the pools of these runners still allow the one repository that they are registered in.
    CheckRepo(Vec<Runner>),
    /// Ask whether a public repository's job could reach the pool's runners in this scope.
    CheckScope {
        pool: String,
        scope: Scope,
    },
    /// Ask the compute service about the tasks with these ids, which no event has reported started.
    Inspect(Vec<String>),
    /// Send the same RunTask again.
    Resume(Runner),
    /// Give up a reservation that never got as far as RunTask.
    Abandon(Runner),
    /// Store on the named runner that it took a job.
    Assign(String, Assignment),
    /// Deregister a runner unless it has a job.
    Retire(Runner),
    /// Stop the runner's task, if [`may_stop`](crate::planner::stop::may_stop) agrees on fresh evidence.
    Stop(Runner, StopReason),
    CleanUp {
        runner: Runner,
        deregister: bool,
        last_try: bool,
    },
}

pub(super) fn plan_actions<'a>(
    input: Input<'a>,
    fleet: &Fleet<'a>,
    queue: &Queue<'a>,
    shortfalls: HashMap<&'a str, Shortfall>,
    plan: &mut Plan,
) {
    let agenda = &mut Agenda::new(input, plan);
    refresh_jobs(agenda);
    audit::plan_audits(fleet, queue, agenda);
    access::plan_checks(fleet, queue, agenda);
    teardown::plan_retirements(fleet, &shortfalls, agenda);
    for member in fleet.members.iter().filter(|member| !member.runner.progress.cleaned) {
        match member.runner.state() {
            RunnerState::Reserved => finish_launch(member, agenda),
            RunnerState::Launched => {
                store_assignment(member, agenda);
                teardown::watch_task(member, agenda);
            }
            RunnerState::Finished | RunnerState::Failed => teardown::clean_up(member, agenda),
        }
    }
    merge_inspections(&mut plan.actions);
}

/// One call describes a hundred tasks, so a plan asks about all of them together.
fn merge_inspections(actions: &mut Vec<Action>) {
    let mut all_ids = Vec::new();
    actions.retain_mut(|action| {
        let Action::Inspect(ids) = action else { return true };
        all_ids.append(ids);
        false
    });
    if !all_ids.is_empty() {
        actions.push(Action::Inspect(all_ids));
    }
}

fn refresh_jobs(agenda: &mut Agenda<'_, '_>) {
    let records = agenda.input.records;
    // A stack that is drained for deletion has had its bucket emptied, and a call to the forge could cache a token
    // there again.
    if records.pause_state.is_draining(PauseState::ALL) {
        return;
    }
    for job in records.jobs.values() {
        let Some(needs_refresh) = job.needs_refresh else { continue };
        let wanted = Wanted {
            kind: ActionKind::ReadJob,
            subject: stable_hash(&format!("{} {}", job.id, needs_refresh.since.0)),
            scope: ScopeId::of_name(&Scope::Repo(job.repo.clone())),
            timing: Timing::From { due: Time(0), first: seconds(2), longest: seconds(12) },
            cost: Some((job.repo.owner(), 1)),
        };
        agenda.offer(wanted, |_| Action::ReadJob(job.value.clone()));
    }
}

fn finish_launch(member: &Member<'_>, agenda: &mut Agenda<'_, '_>) {
    let runner = member.runner;
    let timing =
        Timing::From { due: runner.reserved_at + LAUNCH_CLAIM, first: seconds(10), longest: LAUNCH_CLAIM };
    if member.written_at.is_none() {
        agenda.offer(member.wants(ActionKind::Abandon, timing, 0), |_| Action::Abandon(runner.clone()));
    } else if runner.may_be_started(agenda.input.now) {
        agenda.offer(member.wants(ActionKind::Resume, timing, 0), |_| Action::Resume(runner.clone()));
    }
}

fn store_assignment(member: &Member<'_>, agenda: &mut Agenda<'_, '_>) {
    let Some(job) = member.job else { return };
    let stored = member.runner.progress.assignment.as_ref();
    if stored.is_none_or(|stored| stored.job != job.id && job.state == JobState::Running) {
        let timing = Timing::From { due: Time(0), first: seconds(10), longest: minutes(1) };
        let assignment = Assignment { job: job.id, repo: job.repo.clone(), at: job.since };
        agenda.offer(member.wants(ActionKind::Assign, timing, 0), |_| {
            Action::Assign(member.runner.name.clone(), assignment)
        });
    }
}
