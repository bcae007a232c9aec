//! Budgets by cause: what slows launches down after failures, and lets go by itself.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::repo::Scope;
use crate::runner::{Cause, End, Runner};
use crate::size::Size;
use crate::time::{Time, doubled, minutes, seconds};

/// Failures in a row that open a breaker.
const OPENS_AT: u32 = 3;

/// The step of a launch that is failing, and for whom.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Register(Scope),
    /// By size too, so that a job too large for the quota does not hold up smaller ones.
    Launch(String, Size),
    Boot(String),
}

impl Step {
    /// The step that a runner's end shows to be failing, if it shows that.
    pub fn failed_by(runner: &Runner, took_job: bool) -> Option<Self> {
        match runner.cause()? {
            Cause::RegistrationRefused | Cause::RegistrationUnknown | Cause::Abandoned => {
                Some(Self::Register(runner.scope.clone()))
            }
            // After RunTask has accepted a task, the same causes are failed boots: only a good boot disproves them.
            Cause::Transient | Cause::Throttled | Cause::Quota | Cause::NoCapacity | Cause::Config
                if runner.progress.task.is_none() =>
            {
                Some(Self::Launch(runner.pool.clone(), runner.size))
            }
            Cause::RateLimited | Cause::SpotInterruption => None,
            // A runner that Muster retired early may well fail to connect.
            cause => (!cause.was_online() && !took_job && !runner.progress.deregistered)
                .then(|| Self::Boot(runner.pool.clone())),
        }
    }

    pub fn concerns(&self, pool: &str, size: Size, scope: &Scope) -> bool {
        match self {
            Self::Register(own) => own == scope,
            Self::Launch(own, own_size) => own == pool && *own_size == size,
            Self::Boot(own) => own == pool,
        }
    }

    /// Whether the runner has got past this step. `took_job` is the one sure sign of a good boot.
    pub fn passed_by(&self, runner: &Runner, took_job: bool) -> bool {
        match self {
            Self::Register(_) => runner.progress.registration.is_some(),
            Self::Launch(..) => runner.progress.task.is_some(),
            Self::Boot(_) => took_job || runner.cause().is_some_and(Cause::was_online),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Register(scope) => write!(f, "registrations for {scope}"),
            Self::Launch(pool, _) => write!(f, "launches in pool {pool}"),
            Self::Boot(pool) => write!(f, "boots in pool {pool}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Brake {
    pub step: Step,
    pub last: End,
    pub since: Time,
    pub failures: u32,
    /// No launch before then, and after it only probes.
    pub until: Time,
    /// The earliest runner that failed.
    pub first_serial: u64,
    /// Later runners are probes. Earlier ones were under way together, so they lengthen the wait only once.
    pub probes_after: u64,
    rounds: u32,
}

impl Brake {
    pub fn new(step: Step, runner: &Runner, end: &End) -> Self {
        Self {
            step,
            last: end.clone(),
            since: end.at,
            failures: 0,
            until: Time(0),
            first_serial: runner.serial,
            probes_after: 0,
            rounds: 0,
        }
    }

    /// `latest_serial` is that of the newest reservation.
    pub fn fail(&mut self, runner: &Runner, end: &End, latest_serial: u64, now: Time) {
        self.failures += 1;
        self.last = end.clone();
        self.first_serial = self.first_serial.min(runner.serial);
        if self.holds_back() && runner.serial > self.probes_after {
            let (first, most) = self.delays();
            self.until = now + doubled(first, self.rounds, most);
            self.rounds += 1;
            self.probes_after = latest_serial;
        }
    }

    /// A probe got through, so the next failure starts a new series.
    pub fn relent(&mut self) {
        (self.rounds, self.failures) = (0, 0);
    }

    /// A boot fails now and then by chance, so the first two are simply replaced.
    pub fn holds_back(&self) -> bool {
        !matches!(self.step, Step::Boot(_)) || self.failures >= OPENS_AT
    }

    /// Whether this looks like a fault that somebody has to fix, rather than a shortage or a hiccup.
    pub fn is_open_breaker(&self) -> bool {
        let passing = matches!(self.last.cause, Cause::Quota | Cause::NoCapacity | Cause::Throttled);
        !passing
            && self.failures >= OPENS_AT
            && (self.rounds >= OPENS_AT || matches!(self.step, Step::Boot(_)))
    }

    fn delays(&self) -> (Duration, Duration) {
        match self.last.cause {
            Cause::Quota | Cause::NoCapacity => (seconds(2), minutes(1)),
            _ if matches!(self.step, Step::Boot(_)) => (seconds(10), minutes(4)),
            Cause::Config | Cause::RegistrationRefused => (seconds(2), minutes(4)),

            _ => (seconds(1), minutes(1)),
        }
    }
}
