//! Describes what keeps Muster from seeing jobs, planning or launching, and what to do about each fault.

use crate::config::{Config, Pool};
use crate::explain::images;
use crate::explain::verdict::Verdict;
use crate::model::breaker::Breaker;
use crate::model::exposure::{Exposure, ScopeCheck};
use crate::model::health::PlanFailure;
use crate::model::notes::{PauseState, ScanReport};
use crate::model::runner::Cause;
use crate::planner::Input;
use crate::text::{count, span};

const MAX_BREAKERS_SHOWN: usize = 20;

/// Returns every fault that somebody should look at. Muster is healthy on this forge if there is none and the scan
/// reports no problem.
pub fn faults(input: Input<'_>, scan: &ScanReport) -> Vec<Verdict> {
    let planner = input.records.planner_health.failure.as_ref().map(cannot_plan);
    let own = [planner, unreadable(input), overdue_scan(input, scan), rate_limit(input)];
    let pools = input.config.pools_of(input.forge);
    let of_images = pools.filter_map(|pool| images::missing(pool, &input.records.images, input.now));
    own.into_iter().flatten().chain(of_images).chain(breakers(&input.ledger.breakers, input.config)).collect()
}

/// Returns the cases in which Muster works, but not in the way that the config asks for.
pub fn notices(input: Input<'_>) -> Vec<Verdict> {
    let checks = &input.records.scope_checks;
    let is_in_force = |check: &&ScopeCheck| {
        let pool = input.config.pools.get(&check.pool).filter(|pool| pool.serves_all_of(&check.scope));
        pool.is_some_and(|pool| checks.failed(pool, &check.scope).is_some())
    };
    let pools = input.config.pools_of(input.forge);
    let of_images = pools.filter_map(|pool| images::outdated(pool, &input.records.images, input.now));
    checks.all_failed().iter().filter(is_in_force).filter_map(narrowed_scope).chain(of_images).collect()
}

fn narrowed_scope(ScopeCheck { pool, scope, exposure, .. }: &ScopeCheck) -> Option<Verdict> {
    let (reason, next_step) = match exposure {
        Exposure::Private => return None,
        Exposure::Public(repo) => (
            format!("{repo} is public, and its jobs could reach them"),
            format!(
                "Make the repository private, or on GitHub use a runner group that admits no public \
                 repositories. If anybody may run code in this pool, set allow_public = true under \
                 [pools.{pool}]."
            ),
        ),
        Exposure::Unknown(refusal) => (
            format!("the forge does not say whether a public repository could reach them ({refusal})"),
            "Let the token or App read the runner group and list the repositories.".into(),
        ),
    };
    let summary = format!(
        "Pool {pool} registers each runner in its job's repository, and keeps none warm, instead of sharing \
         runners across {scope}: {reason}."
    );
    Some(Verdict::fine("repository_scope", summary, next_step))
}

pub(crate) fn cannot_plan(PlanFailure { since, error }: &PlanFailure) -> Verdict {
    Verdict::stuck(
        "cannot_plan",
        format!("Muster has been unable to plan since {since}, so it launches nothing: {error}."),
        "Fix what the error names. Muster tries again each minute, and the functions' logs have every try.",
    )
}

fn unreadable(input: Input<'_>) -> Option<Verdict> {
    let items = &input.records.unreadable;
    let first = items.values().next()?;
    Some(Verdict::stuck(
        "unreadable_items",
        format!(
            "Muster works around {} in the table that it cannot read, such as {}: {}.",
            count(items.len(), "item"),
            first.key,
            first.error
        ),
        "If a newer Muster wrote them, deploy that version again. Otherwise delete them from the table.",
    ))
}

fn overdue_scan(input: Input<'_>, scan: &ScanReport) -> Option<Verdict> {
    // A stack that is drained for deletion scans no more.
    if input.records.pause_state.is_draining(PauseState::ALL) {
        return None;
    }
    let summary = match scan.last_scan_at.map(|at| input.now.since(at)) {
        None => {
            "No scan has finished yet, so Muster does not know whether it can see its repositories.".into()
        }
        Some(age) if age > ScanReport::OVERDUE_AFTER + input.forge.scan_interval => {
            format!("No scan has finished for {}, so a job whose webhook is lost goes unnoticed.", span(age))
        }
        Some(_) => return None,
    };
    let next_step =
        "A scan is due each minute. If none comes, check the stack's schedule rule and the reconciler's log.";
    Some(Verdict::stuck("no_scan", summary, next_step))
}

fn rate_limit(input: Input<'_>) -> Option<Verdict> {
    let allowance = &input.records.allowance;
    let until =
        allowance.accounts.keys().filter_map(|owner| allowance.blocked_until(owner, input.now)).max()?;
    let verdict = Verdict::stuck(
        "rate_limited",
        "The forge has asked for a pause, during which no runner can be registered.",
        "It passes by itself. If it keeps happening, look for other users of the same token.",
    );
    Some(verdict.retrying_at(until))
}

/// Describes the breakers that hold launches back, starting with the one that failed most recently.
fn breakers(all: &[Breaker], config: &Config) -> Vec<Verdict> {
    let mut holding = all.iter().rev().filter(|breaker| breaker.holds_back() && breaker.failures > 0);
    let mut shown: Vec<_> =
        holding.by_ref().take(MAX_BREAKERS_SHOWN).map(|holding| breaker(holding, config)).collect();
    let more = holding.count();
    shown.extend((more > 0).then(|| {
        let summary = format!("Launches are also held back by {} more.", count(more, "breaker"));
        Verdict::stuck("more_breakers", summary, "`muster why JOB_URL` shows the one that holds a job back.")
    }));
    shown
}

/// What is wrong while a breaker holds launches back, and how to put it right.
pub(crate) fn breaker(breaker: &Breaker, config: &Config) -> Verdict {
    let last = &breaker.last;
    let is_microvm =
        breaker.step.pool().and_then(|name| config.pools.get(name)).is_some_and(Pool::is_microvm);
    let next_step = match last.cause {
        Cause::Quota if is_microvm => {
            "Ask for more memory for Lambda MicroVMs in Service Quotas (L-CD1C0CC4; a new account may have \
             8 GB). Until then jobs start as others end."
        }
        Cause::NoCapacity if is_microvm => "It usually passes; Muster keeps trying.",
        Cause::TooOld if is_microvm => {
            "See in `muster status` whether the image's weekly build is failing, and whether runner_image \
             pins an old runner."
        }
        Cause::NeverOnline if is_microvm => {
            "Read the task's log. A MicroVM reaches a private forge only through stack.vpc with public_ip = false."
        }
        Cause::Quota => {
            "Ask for more Fargate vCPUs in Service Quotas (L-3032A538; a new account has 6). Until then \
             jobs start as others end."
        }
        Cause::NoCapacity => "It usually passes. Subnets in more zones, with free addresses, make it rarer.",
        Cause::Throttled | Cause::Transient | Cause::RegistrationUnknown => {
            "It usually passes; Muster keeps trying."
        }
        Cause::Config => "Fix what AWS names and deploy; `muster doctor` checks the usual causes.",
        Cause::RegistrationRefused => {
            "The likely causes are a policy or setting of the organisation that forbids runners at this \
             scope, Actions being switched off, or a token or App that may not manage runners there. \
             `muster doctor` checks the permissions, and `muster resume` tries again at once."
        }
        Cause::RepositoryChanged => {
            "Muster follows the change by itself. Check `repos` and allow_public if it should still be \
             served."
        }
        Cause::TooOld => "Point the pool at an image with a current runner, and deploy.",
        Cause::NeverOnline => "Check that the subnets can reach the forge, and read the task's log.",
        Cause::Abandoned => "Look for timeouts and crashes in the functions' logs.",
        _ if is_microvm => "Read the task's log, and check the pool's image, task_role and memory.",
        _ => "Read the task's log, and check the pool's image, secrets and memory.",
    };
    let (code, state) = if breaker.is_open() {
        ("breaker_open", format!("The breaker on {breaker} is open after {} failures", breaker.failures))
    } else {
        let code = if last.cause == Cause::Quota { "quota" } else { "retrying" };
        (code, format!("Muster is holding back {breaker}"))
    };
    let detail = if last.detail.is_empty() { String::new() } else { format!(" ({})", last.detail) };
    Verdict::stuck(code, format!("{state}: {}{detail}.", last.cause.describe()), next_step)
        .retrying_at(breaker.until)
}
