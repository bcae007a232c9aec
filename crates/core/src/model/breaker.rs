//! Circuit breakers, which slow launches down after failures and close again by themselves.
//!
//! A launch has four steps. One repository can cause the first or the last to fail, so those have a breaker for
//! each scope, and a repository whose runners cannot connect holds back nobody else. The two steps in between
//! depend on AWS alone, so each of their breakers covers a pool.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::repo::ScopeId;
use crate::model::runner::{Cause, End, Runner};
use crate::model::size::Size;
use crate::time::{Time, doubled, minutes, seconds};
use crate::timing::MAX_BREAKER_DELAY;

/// This many failures in a row open a breaker.
pub(crate) const OPENS_AT: u32 = 3;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// The forge confirms the repository and registers the runner.
    Register,
    /// AWS accepts the task. Each size has its own breaker, because a job that is too large for the quota must not
    /// hold up smaller ones.
    Launch { pool: String, size: Size },
    /// The task's container starts.
    Start { pool: String },
    /// The runner comes online.
    Connect { pool: String },
}

impl Step {
    pub fn is_per_scope(&self) -> bool {
        matches!(self, Self::Register | Self::Connect { .. })
    }

    /// Whether the step is part of a runner's boot. Boots fail now and then by chance, and each try takes a minute or
    /// more.
    pub fn is_boot(&self) -> bool {
        matches!(self, Self::Start { .. } | Self::Connect { .. })
    }

    pub fn pool(&self) -> Option<&str> {
        match self {
            Self::Register => None,
            Self::Launch { pool, .. } | Self::Start { pool } | Self::Connect { pool } => Some(pool),
        }
    }

    /// Whether a launch of this size in this pool has to take the step.
    pub fn applies_to(&self, pool: &str, size: Size) -> bool {
        match self {
            Self::Register => true,
            Self::Launch { pool: own, size: own_size } => own == pool && *own_size == size,
            Self::Start { pool: own } | Self::Connect { pool: own } => own == pool,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Breaker {
    pub step: Step,
    /// The scope is `None` if the step is not one that a single scope can cause to fail.
    pub scope: Option<ScopeId>,
    /// The scope's name is empty once [`Self::drop_details`] has been called.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub scope_name: String,
    pub last: End,
    pub failures: u32,
    /// How often the wait has been doubled.
    pub rounds: u32,
    /// Nothing is launched before this time, and only trials after it.
    pub until: Time,
    /// The serial of the earliest runner that failed.
    pub first: u64,
    /// Runners with a later serial are trials. Earlier ones were under way together, so all their failures
    /// lengthen the wait only once.
    pub trials_after: u64,
    /// Another scope has recovered from the same failure, so the next trial need not wait for its turn.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skips_turn: bool,
}

impl Breaker {
    pub fn new(step: Step, scope: ScopeId, runner: &Runner, end: &End) -> Self {
        Self {
            scope: step.is_per_scope().then_some(scope),
            scope_name: String::new(),
            step,
            last: end.clone(),
            failures: 0,
            rounds: 0,
            until: Time(0),
            first: runner.serial,
            trials_after: 0,
            skips_turn: false,
        }
    }

    /// Counts a runner's failure. `latest_serial` is the serial of the newest reservation.
    pub fn record_failure(&mut self, runner: &Runner, end: &End, latest_serial: u64, now: Time) {
        self.failures = self.failures.saturating_add(1);
        self.last = end.clone();
        self.first = self.first.min(runner.serial);
        if self.scope.is_some() {
            self.scope_name = runner.scope.to_string();
        }
        if self.holds_back() && runner.serial > self.trials_after {
            let (first, longest) = self.delays();
            // A boot can take minutes to fail, which would add to the wait of the jobs after a fix.
            let last_try = if self.step.is_boot() { runner.reserved_at.min(now) } else { now };
            self.until = (now + doubled(first, self.rounds, longest)).min(last_try + longest);
            self.rounds = self.rounds.saturating_add(1);
            self.trials_after = latest_serial;
            self.skips_turn = false;
        }
    }

    /// A trial got through, so the next failure starts a new series.
    pub fn reset_backoff(&mut self) {
        self.rounds = 0;
        self.failures = 0;
    }

    /// Drops the scope's name and the failure's text, to save room in the ledger when many scopes fail at once.
    pub fn drop_details(&mut self) {
        self.scope_name.clear();
        self.last.detail.clear();
    }

    /// Whether the breaker holds launches back. The first two runners that fail to boot are simply replaced.
    pub fn holds_back(&self) -> bool {
        !self.step.is_boot() || self.failures >= OPENS_AT
    }

    /// Whether the failures look like a fault that somebody has to fix, rather than a shortage or a passing error.
    pub fn is_open(&self) -> bool {
        let is_shortage = matches!(self.last.cause, Cause::Quota | Cause::NoCapacity | Cause::Throttled);
        !is_shortage && self.failures >= OPENS_AT && (self.rounds >= OPENS_AT || self.step.is_boot())
    }

    /// Whether this breaker's trials take turns with those of the other scopes that fail at the same step.
    pub fn shares_trials(&self) -> bool {
        let refused = self.failures > 0 && self.last.cause == Cause::RegistrationRefused;
        self.scope.is_some() && !self.skips_turn && (self.is_open() || refused)
    }

    /// The first and the longest wait before a trial.
    fn delays(&self) -> (Duration, Duration) {
        match self.last.cause {
            Cause::Quota | Cause::NoCapacity => (seconds(2), minutes(1)),
            _ if self.step.is_boot() => (seconds(10), MAX_BREAKER_DELAY),
            Cause::Config | Cause::RegistrationRefused | Cause::RepositoryChanged => {
                (seconds(2), MAX_BREAKER_DELAY)
            }
            _ => (seconds(1), minutes(1)),
        }
    }
}

/// What the breaker holds back, such as `boots in pool linux`.
impl fmt::Display for Breaker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scope = if self.scope_name.is_empty() { "a repository" } else { &self.scope_name };
        match &self.step {
            Step::Register => write!(f, "registrations for {scope}"),
            Step::Launch { pool, .. } => write!(f, "launches in pool {pool}"),
            Step::Start { pool } => write!(f, "boots in pool {pool}"),
            Step::Connect { pool } => write!(f, "boots in pool {pool} for {scope}"),
        }
    }
}
