//! Puts the planner's reasons into words, and says what to do about each.

use serde::{Deserialize, Serialize};

use crate::config::Pool;
use crate::explain::{images, status};
use crate::model::job::{Job, JobObservation, JobState, LEFT_BEHIND};
use crate::model::notes::ScanReport;
use crate::model::runner::{Cause, Runner};
use crate::planner::{Input, Plan, Wait};
use crate::route::{Refusal, route};
use crate::text::{count, span};
use crate::time::{Time, seconds};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    /// A stable code for scripts to match on.
    pub code: String,
    pub summary: String,
    pub next_step: String,
    /// Whether something is in the job's way, or has gone wrong with its runner.
    pub needs_attention: bool,
    /// When Muster tries again by itself.
    pub retry_at: Option<Time>,
}

impl Verdict {
    pub(crate) fn fine(code: &str, summary: impl Into<String>, next_step: impl Into<String>) -> Self {
        Self {
            code: code.into(),
            summary: summary.into(),
            next_step: next_step.into(),
            needs_attention: false,
            retry_at: None,
        }
    }

    pub(crate) fn stuck(code: &str, summary: impl Into<String>, next_step: impl Into<String>) -> Self {
        Self { needs_attention: true, ..Self::fine(code, summary, next_step) }
    }

    pub(crate) fn retrying_at(self, at: Time) -> Self {
        Self { retry_at: Some(at), ..self }
    }
}

/// One job as the forge shows it, and what is known beside the planner's input.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub job: &'a JobObservation,
    pub public: bool,
    pub record: Option<&'a Job>,
    /// The record of the runner that took the job, if that runner is one of Muster's.
    pub runner: Option<&'a Runner>,
    /// The plan's reason for the job to wait, if the table has the job as queued.
    pub wait: Option<&'a Wait>,
    pub scan: &'a ScanReport,
}

pub fn judge(case: Case<'_>, input: Input<'_>, plan: &Plan) -> Verdict {
    let job = case.job;
    match job.state {
        JobState::Running | JobState::Done => after_start(job, case.runner),
        JobState::Waiting => Verdict::fine(
            "awaiting_approval",
            "The job is not asking for a runner yet: it awaits an approval, a concurrency group or the jobs \
             that it needs.",
            "Approve it, or look at those jobs, on the run's page. It gets a runner as soon as it is \
             released.",
        ),
        JobState::Queued if case.record.is_some_and(|job| job.conclusion.as_deref() == Some(LEFT_BEHIND)) => {
            Verdict::stuck(
                "run_finished",
                "The job's run is over, so the forge will give the job to no runner, although it still \
                 calls it queued.",
                "See why the run ended on its page, and run it again.",
            )
        }
        JobState::Queued => {
            match (route(input.config, input.forge, &job.repo, case.public, &job.labels), case.wait) {
                (Err(refusal), _) => refused(&refusal, input),
                (Ok(route), Some(wait)) => match &input.records.planner_health.failure {
                    Some(failure) if !matches!(wait, Wait::Paired { .. }) => status::cannot_plan(failure),
                    _ => waiting(wait, &route.pool.name, input, plan),
                },
                (Ok(route), None) if input.records.pause_state.is_paused(&route.pool.name) => {
                    waiting(&Wait::Paused, &route.pool.name, input, plan)
                }
                (Ok(_), None) => unseen(case.scan, input),
            }
        }
    }
}

pub fn refused(refusal: &Refusal, input: Input<'_>) -> Verdict {
    let forge = &input.forge.name;
    let pools: Vec<_> =
        input.config.pools_of(input.forge).map(|pool| format!("[{}]", pool.labels.join(", "))).collect();
    let choose = format!("Set `runs-on` to one pool's labels: {}.", pools.join(" or "));
    let (code, next_step) = match refusal {
        Refusal::Unlisted => {
            ("unlisted_repository", format!("Add it to `repos` under [forges.{forge}] and deploy."))
        }
        Refusal::Excluded { exclusion } => (
            "excluded_repository",
            format!("To serve it, remove {exclusion:?} from `repos` under [forges.{forge}] and deploy."),
        ),
        Refusal::NotInPool { pool, exclusion } => {
            let change = match exclusion {
                Some(exclusion) => format!("remove {exclusion:?} from"),
                None => "add the repository to".into(),
            };
            (
                "not_allowed_in_pool",
                format!(
                    "Set `runs-on` to another pool's labels, or {change} `repos` under [pools.{pool}] and \
                     deploy."
                ),
            )
        }
        Refusal::TooManyLabels => (
            "too_many_labels",
            "Keep the pool's labels and at most one size label each for cpu, memory and disk in `runs-on`, \
             and push."
                .into(),
        ),
        Refusal::Public { pool } => (
            "public_repository",
            format!(
                "Anybody can open a pull request that runs on your runners. If that is acceptable, set \
                 allow_public = true under [pools.{pool}] and deploy."
            ),
        ),
        Refusal::UnknownLabel { label, nearest: Some(nearest) } => (
            "unknown_label",
            format!("Change {label:?} to {nearest:?} in the workflow's `runs-on`, and push."),
        ),
        Refusal::UnknownLabel { .. } => ("unknown_label", choose),
        Refusal::NoParticularLabel => ("no_particular_label", choose),
        Refusal::SplitLabels => ("split_labels", choose),
        Refusal::SizesOff { pool } if input.config.pools.get(pool).is_some_and(Pool::is_microvm) => (
            "sizes_off",
            "A pool of MicroVMs has one size. Drop the size label, or add a pool of that size and deploy."
                .into(),
        ),
        Refusal::SizesOff { pool } => (
            "sizes_off",
            format!("Set a limit such as max_cpu under [pools.{pool}] and deploy, or drop the size label."),
        ),
        Refusal::TooLarge { pool, .. } => (
            "too_large",
            format!(
                "Ask for less, or raise max_cpu, max_memory or max_disk under [pools.{pool}] and deploy."
            ),
        ),
    };
    Verdict::stuck(code, format!("Muster launches no runner: {refusal}."), next_step)
}

fn unseen(scan: &ScanReport, input: Input<'_>) -> Verdict {
    let trouble = match (scan.last_scan_at.map(|at| input.now.since(at)), scan.problems.first()) {
        (None, _) => Some("No scan has run yet.".into()),
        (Some(age), _) if age > ScanReport::OVERDUE_AFTER + input.forge.scan_interval => {
            Some(format!("No scan has run for {}; check the stack's schedule rule.", span(age)))
        }
        (_, Some(problem)) => Some(format!("The scan may not find it either, as it reports: {problem}.")),
        _ => None,
    };
    let needs_attention = trouble.is_some();
    let outlook = trouble
        .unwrap_or_else(|| format!("The scan should find it within {}.", span(seconds(scan.bound_seconds))));
    if !input.forge.webhooks {
        return Verdict {
            needs_attention,
            ..Verdict::fine(
                "not_seen",
                "The job is queued, and Muster has not scanned its repository since.",
                outlook,
            )
        };
    }
    Verdict::stuck(
        "not_seen",
        "The job is queued, but no webhook has told Muster so.",
        format!("{outlook} Look at the webhook's recent deliveries on the forge, or run `muster doctor`."),
    )
}

fn waiting(wait: &Wait, pool: &str, input: Input<'_>, plan: &Plan) -> Verdict {
    let settings = input.config.pools.get(pool);
    let never_given = input.forge.capabilities().advice_on_withheld_jobs;
    match wait {
        Wait::Refused(refusal) => refused(refusal, input),
        Wait::Launching | Wait::Pacing => Verdict::fine(
            "launching",
            format!("A runner of pool {pool} is about to be launched for it."),
            "Nothing: runners are launched as fast as AWS allows, and repositories take turns.",
        ),
        Wait::Paired { runner } => {
            let state = match input.records.runners.get(runner).and_then(|runner| runner.progress.started_at)
            {
                Some(_) => "has started and should take it any moment",
                None => "is starting",
            };
            Verdict::fine(
                "runner_coming",
                format!("Runner {runner} of pool {pool} {state}."),
                if settings.is_some_and(Pool::is_microvm) {
                    "Nothing: Muster replaces a runner that does not come online."
                } else {
                    "Nothing: a task takes about a minute to boot, and Muster replaces one that does not."
                },
            )
        }
        Wait::Paused => Verdict::stuck(
            "paused",
            format!("Pool {pool} is paused."),
            format!("Run `muster resume {pool}`."),
        ),
        Wait::NoImage => settings
            .and_then(|pool| images::missing(pool, &input.records.images, input.now))
            .unwrap_or_else(|| waiting(&Wait::Launching, pool, input, plan)),
        Wait::SpendLimit { until } => Verdict::stuck(
            "spend_limit",
            format!("Today's spend of {:.2} has reached the daily limit.", input.spent_today(&plan.ledger)),
            "Raise spend.daily_limit and deploy, or wait for the next day. `muster report` shows where it \
             went.",
        )
        .retrying_at(*until),
        Wait::Breaker(position) => status::breaker(&plan.ledger.breakers[*position], input.config),
        Wait::BootsOverdue => Verdict::stuck(
            "boots_overdue",
            format!(
                "The last runners of pool {pool} for this repository should be online by now, and are \
                 not."
            ),
            "Muster launches more once they have come online or failed. Read their tasks' logs, and raise \
             boot_timeout if boots are just slow.",
        ),
        Wait::PoolFull => Verdict::stuck(
            "pool_full",
            format!(
                "Pool {pool} is at its cap of {}.",
                count(settings.map_or(0, |pool| pool.max_runners) as usize, "runner")
            ),
            format!(
                "It starts as places come free. To wait less, raise max_runners under [pools.{pool}] and \
                 deploy."
            ),
        ),
        Wait::RepoFull => Verdict::stuck(
            "repository_full",
            format!(
                "The repository is at its cap of {} in pool {pool}.",
                count(settings.and_then(|pool| pool.max_runners_per_repo).unwrap_or(0) as usize, "runner")
            ),
            format!(
                "It starts when one of them ends. To wait less, raise max_runners_per_repo under \
                 [pools.{pool}] and deploy."
            ),
        ),
        Wait::RateLimited { until } => Verdict::stuck(
            "rate_limited",
            "The forge's rate limit allows no more registrations for now.",
            "It passes by itself. If it keeps happening, look for other users of the same token.",
        )
        .retrying_at(*until),
        Wait::MayAwaitApproval => Verdict::fine(
            "launching",
            "A webhook said that the job awaits an approval, so Muster is asking the forge before it \
             launches a runner.",
            "Nothing: this takes half a minute at most.",
        ),
        Wait::Expired => Verdict::stuck(
            "expired",
            "The job has been queued for over a day, after which GitHub gives it to no runner.",
            "Cancel the run, and run it again.",
        ),
        Wait::Withheld { unservable, retry_at } => {
            let (code, summary) = if *unservable {
                (
                    "unservable",
                    "The job is unservable: several runners stood idle without the forge giving it to \
                     them.",
                )
            } else {
                (
                    "passed_over",
                    "Runners with the job's labels have started, and the forge has given it to none of \
                     them.",
                )
            };
            let next_step = format!("{never_given} After a fix, `muster resume {pool}` tries again at once.");
            Verdict { retry_at: *retry_at, ..Verdict::stuck(code, summary, next_step) }
        }
    }
}

fn after_start(job: &JobObservation, runner: Option<&Runner>) -> Verdict {
    let failed =
        job.conclusion.as_deref().is_none_or(|conclusion| !["success", "skipped"].contains(&conclusion));
    let lost_runner =
        runner.filter(|_| failed).and_then(|runner| Some((&runner.pool, runner.progress.end.as_ref()?)));
    match lost_runner.map(|(pool, end)| (pool, end.cause, &end.detail)) {
        Some((pool, Cause::SpotInterruption, _)) => Verdict::stuck(
            "spot_interrupted",
            "The job lost its runner because AWS took back the Spot capacity.",
            format!(
                "Rerun it. For jobs that must not be interrupted, use a pool without `spot` in place of \
                 {pool}."
            ),
        ),
        Some((pool, Cause::TimeLimit, _)) => Verdict::stuck(
            "time_limit",
            format!("The job was ended for running past the job_timeout of pool {pool}."),
            "Make it shorter, or raise job_timeout and deploy.",
        ),
        Some((pool, cause @ (Cause::Died | Cause::Lost), detail)) => Verdict::stuck(
            "runner_died",
            format!("The job lost its runner: {} ({detail}).", cause.describe()),
            format!("Read the task's log, and give pool {pool} more memory if it ran out."),
        ),
        _ => {
            let on = job.runner.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
            let look = "It is not waiting for a runner, so look at the workflow and its log, not at Muster.";
            match &job.conclusion {
                None if job.state == JobState::Running => {
                    Verdict::fine("started", format!("The job has already started{on}."), look)
                }
                conclusion => Verdict::fine(
                    "finished",
                    format!("The job is over{on}: {}.", conclusion.as_deref().unwrap_or("no conclusion")),
                    look,
                ),
            }
        }
    }
}
