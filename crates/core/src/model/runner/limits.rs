//! A runner's timeouts, and those that follow from them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::{hours, minutes, seconds};

/// A pool's timeouts in seconds. Each runner keeps its own, since the pool may change or go.
///
/// This is stored with each runner as a list of three numbers, so another field needs a new table format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits(u64, u64, u64);

impl Limits {
    pub const DEFAULT: Self = Self::new(minutes(2), minutes(5), hours(6));

    pub const fn new(boot: Duration, idle: Duration, job: Duration) -> Self {
        Self(boot.as_secs(), idle.as_secs(), job.as_secs())
    }

    /// How long a task that has not started yet is counted on, and how long its runner may take to connect.
    pub fn boot(self) -> Duration {
        seconds(self.0)
    }

    pub fn idle(self) -> Duration {
        seconds(self.1)
    }

    pub fn job(self) -> Duration {
        seconds(self.2)
    }

    /// How long a started runner may take to pick up a queued job.
    pub fn pickup(self) -> Duration {
        (self.boot() / 4).min(self.idle())
    }

    /// Shortens the idle timeout, for a runner that should not hold its place for much longer than it takes to be
    /// given a job.
    pub fn with_short_idle(self) -> Self {
        Self(self.0, self.1.min(self.0 / 3), self.2)
    }

    /// The start script's idle timer on GitHub, which leaves Muster time to deregister first.
    pub fn idle_backstop(self) -> Duration {
        self.idle() + self.boot()
    }

    /// The longest that a started task can have reason to live.
    pub fn lifetime(self) -> Duration {
        self.boot() + self.idle_backstop() + self.job() + self.boot()
    }

    /// A task that has not started after this long is stopped.
    pub fn longest_start(self) -> Duration {
        self.boot() * 3
    }

    /// The longest that a task can have reason to live, counted from its launch.
    pub fn longest_task(self) -> Duration {
        self.longest_start() + self.lifetime()
    }
}
