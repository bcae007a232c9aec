//! Opens and closes the breakers by what has become of the runners.

use std::time::Duration;

use foldhash::HashSet;

use super::fleet::{Fleet, Member, Role};
use super::queue::Queue;
use crate::model::breaker::{Breaker, Step};
use crate::model::ledger::Ledger;
use crate::model::runner::{Cause, End, Purpose};
use crate::time::{Time, minutes};
use crate::timing::MAX_BREAKER_DELAY;

/// After a good trial, a breaker on registrations or launches closes once nothing has failed for this long.
const CLOSES_AFTER: Duration = minutes(1);
/// A breaker takes about 200 bytes without its details.
pub(super) const MAX_BREAKERS: usize = 400;
const MAX_BREAKERS_WITH_DETAILS: usize = 20;
/// A breaker on registrations or launches is forgotten after this many successful trials.
const TRIALS_TO_CLOSE: usize = 8;
/// A breaker is forgotten after this long. With nothing to launch there is no trial, and an old failure should not
/// stand for ever.
const FORGOTTEN_AFTER: Duration = minutes(30);

/// Returns the step that a runner's end shows to be failing, if any.
fn failed_step(member: &Member<'_>, end: &End) -> Option<Step> {
    let runner = member.runner;
    let pool = runner.pool.clone();
    match end.cause {
        Cause::RegistrationRefused
        | Cause::RegistrationUnknown
        | Cause::RepositoryChanged
        | Cause::Abandoned => Some(Step::Register),
        Cause::RateLimited | Cause::SpotInterruption => None,
        Cause::Transient | Cause::Throttled | Cause::Quota | Cause::NoCapacity | Cause::Config
            if runner.progress.task.is_none() =>
        {
            Some(Step::Launch { pool, size: runner.size })
        }
        _ if member.came_online() || runner.purpose == Purpose::Adopted => None,
        Cause::NeverOnline => Some(Step::Connect { pool }),
        // A runner that Muster retired early may well fail to connect.
        _ if runner.progress.deregistered => None,
        // An exit with 0 and no known job is not a failed boot. The audit and the holdback deal with it.
        Cause::RanJob if matches!(runner.purpose, Purpose::Job(_)) => None,
        _ if runner.progress.started_at.is_none() => Some(Step::Start { pool }),
        _ => Some(Step::Connect { pool }),
    }
}

fn got_past(member: &Member<'_>, step: &Step) -> bool {
    let progress = &member.runner.progress;
    match step {
        Step::Register => {
            progress.registration.is_some()
                && progress.end.as_ref().and_then(|end| failed_step(member, end)) != Some(Step::Register)
        }
        Step::Launch { .. } => progress.task.is_some(),
        Step::Start { .. } => progress.started_at.is_some() || member.took_job(),
        Step::Connect { .. } => member.came_online(),
    }
}

/// Returns the runners that the breaker covers and whose serial is above `serial`.
fn covered<'f, 'a>(
    breaker: &'f Breaker,
    serial: u64,
    fleet: &'f Fleet<'a>,
) -> impl Iterator<Item = &'f Member<'a>> {
    let in_scope = breaker.scope.into_iter().flat_map(|scope| fleet.in_scope(scope));
    let everywhere = fleet.members.iter().take(if breaker.scope.is_none() { usize::MAX } else { 0 });
    in_scope.chain(everywhere).filter(move |member| {
        member.runner.serial > serial && breaker.step.applies_to(&member.runner.pool, member.runner.size)
    })
}

/// What has become of the runners that were launched since a breaker last began to wait.
#[derive(Default)]
pub(super) struct Trials {
    pub passed: usize,
    pub pending: usize,
}

pub(super) fn trials(breaker: &Breaker, fleet: &Fleet<'_>) -> Trials {
    let mut trials = Trials::default();
    for member in covered(breaker, breaker.trials_after, fleet) {
        let never_started = member.role == Role::Late && member.runner.progress.started_at.is_none();
        if got_past(member, &breaker.step) {
            trials.passed += 1;
        } else if member.runner.holds_place() && !never_started {
            trials.pending += 1;
        }
    }
    trials
}

pub(super) fn close_recovered(fleet: &Fleet<'_>, queue: &Queue<'_>, ledger: &mut Ledger, now: Time) {
    if ledger.breakers.is_empty() {
        return;
    }
    let waiting: HashSet<_> = queue.demands.iter().map(|demand| demand.spec.scope_id).collect();
    let mut recovered = Vec::new();
    ledger.breakers.retain_mut(|breaker| {
        // The clock may have been set back.
        breaker.until = breaker.until.min(now + MAX_BREAKER_DELAY);
        let awaits_its_turn = breaker.scope.is_some_and(|scope| waiting.contains(&scope));
        if now > breaker.until.max(breaker.last.at) + FORGOTTEN_AFTER && !awaits_its_turn {
            return false;
        }
        let after = if breaker.step.is_boot() { breaker.first } else { breaker.trials_after };
        let passed = covered(breaker, after, fleet).filter(|member| got_past(member, &breaker.step)).count();
        if passed > 0 {
            if breaker.shares_trials() && trials(breaker, fleet).passed > 0 {
                recovered.push((breaker.step.clone(), breaker.last.cause));
            }
            breaker.reset_backoff();
        }
        if breaker.step.is_boot() {
            passed == 0
        } else {
            passed < TRIALS_TO_CLOSE && (breaker.failures > 0 || now < breaker.last.at + CLOSES_AFTER)
        }
    });
    // Scopes that fail alike often share a cause, such as a token or a firewall, so none waits any longer.
    // The cause may also be the scope's own, so its breaker stays and lets only one trial through.
    for breaker in ledger.breakers.iter_mut().filter(|breaker| breaker.shares_trials()) {
        if recovered.contains(&(breaker.step.clone(), breaker.last.cause)) {
            breaker.until = now;
            breaker.skips_turn = true;
        }
    }
}

pub(super) fn record_end(member: &Member<'_>, end: &End, fleet: &Fleet<'_>, ledger: &mut Ledger, now: Time) {
    let Some(step) = failed_step(member, end) else { return };
    let fresh = Breaker::new(step, member.scope, member.runner, end);
    let later_one_booted =
        || covered(&fresh, member.runner.serial, fleet).any(|later| got_past(later, &fresh.step));
    if fresh.step.is_boot() && later_one_booted() {
        return;
    }
    let breakers = &mut ledger.breakers;
    let known =
        breakers.iter().position(|breaker| breaker.scope == fresh.scope && breaker.step == fresh.step);
    let mut breaker = known.map_or(fresh, |position| breakers.remove(position));
    breaker.record_failure(member.runner, end, ledger.serial, now);
    breakers.push(breaker);

    if breakers.len() > MAX_BREAKERS {
        breakers.remove(breakers.iter().position(|breaker| breaker.scope.is_some()).unwrap_or(0));
    }
    let per_scope = breakers.iter_mut().rev().filter(|breaker| breaker.scope.is_some());
    per_scope.skip(MAX_BREAKERS_WITH_DETAILS).for_each(Breaker::drop_details);
}

/// Ends the wait of the breakers that the quota caused, because a task that ended has given its vCPUs back.
pub(super) fn retry_after_quota(ledger: &mut Ledger, now: Time) {
    for breaker in ledger.breakers.iter_mut().filter(|breaker| breaker.last.cause == Cause::Quota) {
        breaker.until = breaker.until.min(now);
    }
}
