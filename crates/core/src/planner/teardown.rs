//! Decides when to retire a runner, when to stop its task, and when to remove what it leaves behind.
//!
//! Nothing here is proof that a runner has no job. The forge or AWS is asked for that just before the call.

use std::cmp::Reverse;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use super::actions::Action;
use super::agenda::{Agenda, Timing};
use super::fleet::{Fleet, Member, Role};
use super::launch::Shortfall;
use crate::config::Pool;
use crate::model::allowance::WRITE_POINTS;
use crate::model::job::JobState;
use crate::model::ledger::ActionKind;
use crate::model::runner::{Cause, Purpose, Runner, RunnerState};
use crate::planner::stop::StopReason;
use crate::time::{Time, minutes, seconds};
use crate::timing::UNEXPLAINED_EXIT_GRACE;

/// The points that it costs to read the repository and the runner, and to delete the runner.
const REMOVAL_POINTS: u32 = WRITE_POINTS + 2;
/// How long a runner that was deregistered may take to exit by itself.
const EXIT_GRACE: Duration = seconds(10);
/// After this many tries, whatever is left of a runner is left for the sweep to remove.
const CLEANUP_TRIES: u32 = 5;

pub(super) fn plan_retirements(
    fleet: &Fleet<'_>,
    shortfalls: &HashMap<&str, Shortfall>,
    agenda: &mut Agenda<'_, '_>,
) {
    let input = agenda.input;
    let mut giving_way = HashSet::default();
    for (pool, shortfall) in shortfalls {
        giving_way.extend(runners_to_give_way(&input.config.pools[*pool], shortfall, fleet, input.now));
    }
    for member in fleet.members.iter().filter(|member| member.runner.progress.registration.is_some()) {
        let runner = member.runner;
        let started_at = runner.progress.started_at;
        let due = match (member.role, member.paired) {
            (Role::Revoked, _) => Some(Time(0)),
            // Gitea would delete a runner in mid-job, so there the start script's timer ends an idle runner.
            _ if !input.capabilities().protects_busy_runners || !member.awaits_job() => None,
            _ if giving_way.contains(&member.id) => Some(Time(0)),
            _ if input.records.pause_state.is_draining(&runner.pool) => started_at,
            // The forge had jobs that this runner could take, and gave it none.
            (_, None)
                if runner.purpose != Purpose::Warm
                    && agenda.plan.ledger.counted_misses.contains(&member.id) =>
            {
                started_at
            }
            (_, None) => started_at.map(|at| at + runner.limits.idle()),
            (_, Some(_)) => None,
        };
        let due = due.into_iter().chain(report_overdue_at(member)).min();
        if let Some(due) = due.filter(|_| runner.progress.exited_at.is_none()) {
            let timing = Timing::From { due, first: seconds(10), longest: minutes(1) };
            agenda.offer(member.wants(ActionKind::Retire, timing, REMOVAL_POINTS), |_| {
                Action::Retire(runner.clone())
            });
        }
        if let Some(at) =
            spare_since(member).filter(|at| *at > input.now && shortfalls.contains_key(runner.pool.as_str()))
        {
            agenda.plan.plan_again_at(at);
        }
    }
}

/// Returns when a MicroVM without a known job should have reported its end by itself. Only that report tells of the end, so
/// from then on the runner is retired like any other, even on a forge whose idle runners are otherwise left alone.
fn report_overdue_at(member: &Member<'_>) -> Option<Time> {
    let Runner { progress, limits, .. } = member.runner;
    // Without a job on record, nothing else would show that a runner which was found busy has finished.
    let has_unknown_job = progress.found_busy
        && progress.assignment.is_none()
        && member.job.is_none()
        && !progress.deregistered;
    if !member.runner.is_microvm() || !(member.awaits_job() || has_unknown_job) {
        return None;
    }
    // The start script waits for Docker, for the connection and for a job, and then stops its runner.
    let script_ends_at = progress.started_at.map(|at| at + limits.boot() * 2 + limits.idle_backstop());
    script_ends_at.or(progress.launched_at.map(|at| at + limits.longest_start() + limits.boot()))
}

/// Returns the time from which an idle runner that no job is waiting for may have to give up its place.
fn spare_since(member: &Member<'_>) -> Option<Time> {
    let started_at =
        member.runner.progress.started_at.filter(|_| member.role == Role::Idle && member.paired.is_none());
    started_at.map(|at| at + member.runner.limits.pickup())
}

/// The ids of the runners that leave a full pool, so that jobs which they cannot take get a place.
///
/// Spare runners go first. Then, where repositories take turns, a scope that holds over half of the pool with
/// runners that have no job yet gives one up to each scope that has none. The forge may be withholding its jobs,
/// which takes a boot and more to find out.
fn runners_to_give_way(pool: &Pool, shortfall: &Shortfall, fleet: &Fleet<'_>, now: Time) -> Vec<u64> {
    let members = || fleet.holding_places().filter(|member| member.runner.pool == pool.name);
    let leaving = members().filter(|member| member.role == Role::Leaving).count();
    let spares = members().filter(|member| spare_since(member).is_some_and(|at| at <= now));
    let mut ids: Vec<_> =
        spares.take(shortfall.jobs.saturating_sub(leaving)).map(|member| member.id).collect();

    let unserved = shortfall.scopes.len().saturating_sub(leaving + ids.len());
    if !pool.fair_share || unserved == 0 {
        return ids;
    }
    let mut without_job: HashMap<_, Vec<_>> = HashMap::default();
    for member in members().filter(|member| member.awaits_job() && !ids.contains(&member.id)) {
        without_job.entry(member.scope).or_default().push(member);
    }
    let share = (pool.max_runners as usize / 2).max(1);
    if let Some(mut held) = without_job.into_values().find(|held| held.len() > share) {
        let excess = held.len() - share;
        held.retain(|member| member.runner.state() == RunnerState::Launched);
        held.sort_by_key(|member| (member.role != Role::Late, Reverse(member.runner.serial)));
        ids.extend(held.iter().take(unserved.min(excess)).map(|member| member.id));
    }
    ids
}

/// Plans the inspection of a runner's task while it has not started, and its stop when that is due.
pub(super) fn watch_task(member: &Member<'_>, agenda: &mut Agenda<'_, '_>) {
    let runner = member.runner;
    let limits = member.runner.limits;
    let now = agenda.input.now;
    let progress = &runner.progress;
    let launched_at = progress.launched_at.unwrap_or(runner.reserved_at);
    let is_pending = progress.started_at.is_none() && !member.took_job();
    if is_pending {
        let timing = Timing::From {
            due: launched_at + limits.boot() * 3 / 5,
            first: limits.boot() / 8,
            longest: limits.boot(),
        };
        agenda.offer(member.wants(ActionKind::Inspect, timing, 0), |_| {
            Action::Inspect(Vec::from_iter(progress.task.clone()))
        });
        if member.role == Role::Starting {
            agenda.plan.plan_again_at(launched_at + limits.boot());
        }
    }
    if progress.exited_at.is_some() {
        // ECS is stopping its task already. A MicroVM has to be terminated, and no event tells when it has ended.
        if runner.is_microvm() {
            let timing = Timing::From { due: Time(0), first: seconds(1), longest: minutes(1) };
            agenda.offer(member.wants(ActionKind::Terminate, timing, 0), |_| {
                Action::Stop(runner.clone(), StopReason::Exited)
            });
        }
        return;
    }

    let skipped = seconds(agenda.plan.ledger.clock.skipped_seconds.saturating_sub(runner.skipped_seconds));
    let time_limit =
        progress.started_at.map(|at| (at + limits.lifetime() + skipped, StopReason::PastTimeLimit));
    let early_stop = if progress.deregistered {
        let grace = if is_pending { Duration::ZERO } else { EXIT_GRACE.min(limits.pickup()) };
        member.written_at.map(|at| (at + grace, StopReason::Retired))
    } else if is_pending && member.role == Role::Revoked {
        Some((Time(0), StopReason::Revoked))
    } else if is_pending {
        Some((launched_at + limits.longest_start() + skipped, StopReason::NeverStarted))
    } else {
        job_over_at(member).map(|at| (at + limits.boot() / 2, StopReason::JobOver))
    };
    let Some((due, reason)) = time_limit.filter(|(at, _)| *at <= now).or(early_stop).or(time_limit) else {
        return;
    };
    let points = if reason == StopReason::JobOver { REMOVAL_POINTS } else { 0 };
    // A pending task is retried sooner: ECS may not know a new task for a few seconds, and another repository may be
    // waiting for its place.
    let first = if is_pending { seconds(2) } else { minutes(1) };
    let timing = Timing::From { due, first, longest: minutes(4) };
    agenda.offer(member.wants(ActionKind::Stop, timing, points), |_| Action::Stop(runner.clone(), reason));
}

/// Returns the time since which the records have shown no running job for a runner that took one.
fn job_over_at(member: &Member<'_>) -> Option<Time> {
    let progress = &member.runner.progress;
    match (member.job, &progress.assignment) {
        (Some(job), _) => (job.state != JobState::Running).then_some(job.since),
        (None, Some(assignment)) => Some(assignment.at),
        // No record names the runner's job, which may end at any time.
        (None, None) => {
            progress.started_at.filter(|_| progress.found_busy).map(|at| at + member.runner.limits.idle())
        }
    }
}

/// Plans the clean-up of a runner that has ended.
pub(super) fn clean_up(member: &Member<'_>, agenda: &mut Agenda<'_, '_>) {
    let runner = member.runner;
    let Some(end) = &runner.progress.end else { return };
    if member.paired.is_some() {
        return agenda.plan.plan_again_at(end.at + UNEXPLAINED_EXIT_GRACE);
    }
    if !agenda.plan.ledger.counted_ends.contains(&member.id) {
        return;
    }
    // Both forges remove a one-job runner that has finished its job.
    let is_gone = runner.progress.deregistered || (end.cause == Cause::RanJob && member.took_job());
    let never_registered =
        matches!(end.cause, Cause::RegistrationRefused | Cause::RateLimited | Cause::RepositoryChanged);
    let deregister = !is_gone && !never_registered && runner.purpose != Purpose::Adopted;
    let timing = Timing::From { due: Time(0), first: seconds(10), longest: minutes(5) };
    let wanted = member.wants(ActionKind::CleanUp, timing, if deregister { REMOVAL_POINTS } else { 0 });
    agenda.offer(wanted, |made| Action::CleanUp {
        runner: runner.clone(),
        deregister,
        last_try: made >= CLEANUP_TRIES,
    });
}
