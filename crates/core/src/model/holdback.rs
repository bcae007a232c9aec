//! A limit on the runners for jobs that the forge calls queued and gives to no idle runner.
//!
//! `max-parallel`, `concurrency` and runner groups all look like this, and the forge never says when it releases
//! such a job. So the withheld jobs get as many runners as their runs were seen to use at once, plus a trial now
//! and then. For example, a matrix with `max-parallel: 2` has two jobs running when a third runner stays idle.
//! From then on it has two runners, and the moment that one job ends another is launched.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::{Time, minutes};
use crate::timing::MAX_HOLDBACK_DELAY;

/// The wait before a trial, by the number of runners in a row that were given nothing. A single one may simply
/// be faulty. The longest wait leaves time for a trial that fails and for the backlog's own boots, within the ten
/// minutes in which a released job should start.
const TRIAL_DELAYS: [Duration; 3] = [Duration::ZERO, minutes(2), MAX_HOLDBACK_DELAY];
/// The wait before a trial once another job of the repository has ended, which may have freed a concurrency group.
const DELAY_AFTER_AN_END: Duration = minutes(1);
/// Each job that a trial starts earns this many more trials, so a backlog that is released clears in a few boots.
const TRIALS_PER_SUCCESS: u32 = 2;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holdback {
    /// The jobs that were queued by this time are withheld. Later ones get a runner each, as usual.
    through: Time,
    /// When a runner was last found to have been given nothing.
    missed_at: Time,
    misses: u32,
    /// How many jobs of the withheld runs are known to be able to run at once.
    running: u32,
    /// How many runners are allowed beyond `running`, to find out whether more jobs can run.
    trials: u32,
    retry_at: Time,
    /// The last runner that was given nothing claimed to have run a job, so the fault is the runners' own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    runners_at_fault: bool,
}

impl Holdback {
    pub fn covers(&self, queued_at: Time) -> bool {
        queued_at <= self.through
    }

    /// Records that the jobs which were queued by `through` were not given to an idle runner.
    pub fn extend(&mut self, through: Time, runner_at_fault: bool) {
        self.through = self.through.max(through);
        self.runners_at_fault = runner_at_fault;
    }

    /// Starts the wait for the next trial. `count` more runners were given nothing while `running` jobs ran.
    pub fn record_misses(&mut self, count: u32, running: u32, now: Time) {
        self.misses = self.misses.saturating_add(count);
        self.missed_at = now;
        self.running = running;
        self.trials = 0;
        self.retry_at = now + TRIAL_DELAYS[(self.misses as usize).clamp(1, TRIAL_DELAYS.len()) - 1];
    }

    /// Widens the limit if more jobs are running or a trial is due. `last_end` is when a job of the same repository
    /// last ended.
    pub fn advance(&mut self, running: u32, last_end: Option<Time>, now: Time) {
        if running > self.running {
            if self.trials > 0 {
                self.trials = self.trials.saturating_add((running - self.running) * TRIALS_PER_SUCCESS);
                self.misses = 1;
            }
            self.running = running;
        }
        if self.running == 0 && last_end > Some(self.missed_at) {
            self.retry_at = self.retry_at.min(self.missed_at + DELAY_AFTER_AN_END);
        }
        // The clock may have been set back.
        self.retry_at = self.retry_at.min(now + MAX_HOLDBACK_DELAY);
        if self.trials == 0 && now >= self.retry_at {
            self.trials = 1;
        }
    }

    /// If the runners were at fault, one job that a trial starts shows that the forge withholds nothing.
    pub fn is_disproved_by(&self, running: u32) -> bool {
        self.runners_at_fault && self.trials > 0 && running > self.running
    }

    /// How many runners the withheld runs may have, busy or not.
    pub fn limit(&self) -> u32 {
        self.running.saturating_add(self.trials)
    }

    /// Returns when the next trial is due, or `None` while a trial is under way.
    pub fn next_trial_at(&self) -> Option<Time> {
        (self.trials == 0).then_some(self.retry_at)
    }

    pub fn missed_at(&self) -> Time {
        self.missed_at
    }

    /// Whether several runners were given nothing, and no job of these runs is known to run.
    pub fn is_unservable(&self) -> bool {
        self.misses > 1 && self.running == 0
    }
}
