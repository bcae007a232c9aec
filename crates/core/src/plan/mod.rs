//! The planner: from what is known of one forge to what should be done, and why each job waits.

mod account;
mod chores;
mod fleet;
mod gate;
mod launch;
mod queue;
mod tally;
mod withheld;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::chores::{Chore, MOST_RUNS_PER_AUDIT, RunJobs, StopReason, failing_cleanups};
use self::fleet::Fleet;
use self::queue::Queue;
pub use self::tally::{PoolTally, tally};
use crate::config::{Config, Forge};
use crate::facts::Facts;
use crate::ledger::Ledger;
use crate::route::Refusal;
use crate::runner::{Namer, Runner};
use crate::time::{Time, seconds};

/// How long a launch is left to the function that reserved it.
pub const LAUNCH_CLAIM: Duration = seconds(30);

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub config: &'a Config,
    pub forge: &'a Forge,
    pub namer: &'a Namer,
    pub facts: &'a Facts,
    pub ledger: &'a Ledger,
    /// Today's spend on the other forges.
    pub spent_elsewhere: f64,
    pub now: Time,
}

impl Input<'_> {
    /// Over all forges, with this one's part as `ledger` has it.
    pub fn spent_today(&self, ledger: &Ledger) -> f64 {
        ledger.spend.total(self.config.spend.day(self.now).0, self.now) + self.spent_elsewhere
    }
}

#[derive(Debug, Default)]
pub struct Plan {
    /// To be stored before anything else here is acted on.
    pub ledger: Ledger,
    pub launches: Vec<Runner>,
    pub chores: Vec<Chore>,
    /// One reason for every queued job, by job id.
    pub waits: Vec<(u64, Wait)>,
    /// When time alone will change the plan.
    pub next_at: Option<Time>,
    /// More can be launched as soon as these launches are through.
    pub backlogged: bool,
}

/// Why a queued job has not started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "wait", rename_all = "snake_case")]
pub enum Wait {
    /// This plan launches a runner for it.
    Launching,
    /// A spare runner is set aside for it.
    Paired {
        runner: String,
    },
    Refused(Refusal),
    Paused,
    SpendLimit {
        until: Time,
    },
    /// `brake` is a position in the plan's ledger.
    Braked {
        brake: usize,
    },
    PoolFull,
    RepoFull,
    RateLimited {
        until: Time,
    },
    /// Other launches are ahead of it.
    Pacing,
    /// Queued for longer than GitHub lets a job be.
    Expired,
    /// Runners that could take it are up, and the forge has not given it to them.
    PassedOver,
    Parked {
        until: Time,
    },
}

pub fn plan(input: Input<'_>) -> Plan {
    let mut plan = Plan { ledger: input.ledger.clone(), ..Plan::default() };
    let mut fleet = Fleet::survey(input);
    let mut queue = Queue::gather(input, &mut plan);

    account::for_endings(input, &fleet, &queue, &mut plan.ledger);
    withheld::set_aside(input, &mut fleet, &mut queue, &mut plan);
    queue.pair(input, &mut fleet, &mut plan);
    withheld::limit_replacements(input, &fleet, &mut queue, &mut plan);
    let wanting_places = launch::for_the_unpaired(input, &fleet, &queue, &mut plan);
    chores::that_are_due(input, &fleet, &queue, wanting_places, &mut plan);
    plan
}

impl Plan {
    fn look_again(&mut self, at: Time) {
        self.next_at = Some(self.next_at.map_or(at, |earlier| earlier.min(at)));
    }

    pub fn wait_of(&self, job: u64) -> Option<&Wait> {
        self.waits.iter().find(|(id, _)| *id == job).map(|(_, wait)| wait)
    }
}
