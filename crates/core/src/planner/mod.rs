//! Decides, from what is known of one forge, what should be done and why each job waits.
//!
//! The planner is a pure function of the config, the records and the time. After each plan, every queued job either
//! has a spare runner set aside for it or has a stated reason to wait, and no pool is over its cap. For example,
//! with three queued jobs, one booting runner and room for one more, the plan pairs the first job, launches for the
//! second, and gives the third [`Wait::PoolFull`].
//!
//! The forge gives any matching job to any idle runner, so a pairing is only a count, and is made afresh in each
//! plan.

mod access;
mod actions;
mod admission;
mod agenda;
mod audit;
mod breakers;
mod endings;
mod fleet;
mod launch;
pub mod leftovers;
mod pacing;
mod queue;
mod scope_ids;
pub mod stop;
mod tally;
mod teardown;
mod trials;
mod turns;
mod warm;
mod withheld;

use std::time::Duration;

pub use self::actions::Action;
pub use self::audit::{Audit, MAX_RUNS_PER_AUDIT, RunJobs};
use self::fleet::Fleet;
use self::queue::Queue;
use self::scope_ids::ScopeIds;
pub use self::tally::{PoolTally, tally};
use crate::config::{Config, Forge};
use crate::forge::Capabilities;
use crate::model::ledger::Ledger;
use crate::model::records::Records;
use crate::model::runner::{Runner, RunnerNames};
use crate::route::Refusal;
use crate::time::{Time, minutes};

/// The time of the last webhook is kept only to this precision, or each delivery would change the ledger.
const LAST_WEBHOOK_RESOLUTION: Duration = minutes(1);

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub config: &'a Config,
    pub forge: &'a Forge,
    pub runner_names: &'a RunnerNames,
    pub records: &'a Records,
    pub ledger: &'a Ledger,
    /// Today's spend on the other forges.
    pub spent_elsewhere: f64,
    pub now: Time,
}

impl Input<'_> {
    /// Returns today's spend over all forges, taking this forge's part from `ledger`.
    pub fn spent_today(&self, ledger: &Ledger) -> f64 {
        ledger.spend.total(self.config.spend.day(self.now).0, self.now) + self.spent_elsewhere
    }

    fn capabilities(&self) -> &Capabilities {
        self.forge.capabilities()
    }
}

#[derive(Debug, Default)]
pub struct Plan {
    /// The new ledger, which must be stored before anything else in the plan is acted on.
    pub ledger: Ledger,
    pub launches: Vec<Runner>,
    pub actions: Vec<Action>,
    /// One reason for every queued job, by job id.
    pub waits: Vec<(u64, Wait)>,
    /// The next time at which the plan will change even if no record does.
    pub next_at: Option<Time>,
    /// Whether more runners can be launched as soon as this plan's launches have finished.
    pub backlogged: bool,
}

/// Why a queued job has not started.
#[derive(Clone, Debug, PartialEq)]
pub enum Wait {
    /// This plan launches a runner for the job.
    Launching,
    /// A spare runner is set aside for the job.
    Paired {
        runner: String,
    },
    Refused(Refusal),
    Paused,
    /// The pool's MicroVMs have no image to start from yet.
    NoImage,
    SpendLimit {
        until: Time,
    },
    /// The breaker at this position in the plan's ledger holds the job back.
    Breaker(usize),
    /// Several runners in a row for the job's scope are overdue, and have neither come online nor failed.
    BootsOverdue,
    PoolFull,
    RepoFull,
    RateLimited {
        until: Time,
    },
    /// Other launches are ahead of the job's.
    Pacing,
    /// A webhook has said that the job awaits an approval, and the API has yet to settle that.
    MayAwaitApproval,
    /// The job has been queued for longer than the forge allows.
    Expired,
    /// The forge did not give the job to an idle runner that could have taken it.
    Withheld {
        unservable: bool,
        retry_at: Option<Time>,
    },
}

pub fn plan(input: Input<'_>) -> Plan {
    let mut plan = Plan { ledger: input.ledger.clone(), ..Plan::default() };
    let scope_ids = ScopeIds::new(input);
    let mut fleet = Fleet::survey(input, &scope_ids);
    let mut queue = Queue::gather(input, &scope_ids, &mut plan);

    update_ledger(input, &fleet, &mut plan.ledger);
    breakers::close_recovered(&fleet, &queue, &mut plan.ledger, input.now);
    endings::count(input, &fleet, &mut plan.ledger);
    // Pairing gives withheld jobs only the runners that are left over, so they are marked before it. Those runners
    // count toward their limits, so the limits are applied after it.
    let limits = withheld::update_holdbacks(input, &fleet, &mut queue, &mut plan.ledger);
    queue.pair(input, &mut fleet, &mut plan);
    withheld::hold_back(limits, &mut queue, &mut plan);
    let shortfall = launch::plan_launches(input, &fleet, &queue, &scope_ids, &mut plan);
    actions::plan_actions(input, &fleet, &queue, shortfall, &mut plan);
    plan
}

/// Brings the parts of the ledger up to date that depend only on the time and the records.
fn update_ledger(input: Input<'_>, fleet: &Fleet<'_>, ledger: &mut Ledger) {
    let Input { records, now, .. } = input;
    ledger.reservations.retain(|runner| !records.runners.contains_key(&runner.name));
    // The ledger starts afresh if it was lost or cannot be read.
    ledger.serial = ledger.serial.max(fleet.members.last().map_or(0, |member| member.runner.serial));
    ledger.points.forget_old(now);
    ledger.clock.record_pass(fleet.holding_places().next().is_some(), now);
    let heard_at = records.jobs.values().filter_map(|job| job.heard_at).max();
    if heard_at > ledger.last_webhook.map(|last| last + LAST_WEBHOOK_RESOLUTION) {
        ledger.last_webhook = heard_at;
    }
}

impl Plan {
    fn plan_again_at(&mut self, at: Time) {
        self.next_at = Some(self.next_at.map_or(at, |earlier| earlier.min(at)));
    }

    pub fn wait_of(&self, job: u64) -> Option<&Wait> {
        self.waits.iter().find(|(id, _)| *id == job).map(|(_, wait)| wait)
    }
}
