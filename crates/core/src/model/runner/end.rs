//! When and why a runner ended.

use serde::{Deserialize, Serialize};

use crate::text::truncated;
use crate::time::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    RanJob,
    Idle,
    TimeLimit,
    Died,
    Stopped,
    SpotInterruption,
    Lost,
    CouldNotStart,
    TooOld,
    NeverOnline,
    Dismissed,
    Transient,
    Throttled,
    Quota,
    NoCapacity,
    Config,
    RegistrationRefused,
    RegistrationUnknown,
    RepositoryChanged,
    RateLimited,
    Abandoned,
}

impl Cause {
    /// Reads the start script's exit code.
    pub fn of_exit(code: i32) -> Self {
        match code {
            0 => Self::RanJob,
            80 => Self::Idle,
            82 => Self::TooOld,
            83 => Self::NeverOnline,
            84 => Self::TimeLimit,
            85 | 143 => Self::Stopped,
            86 | 137 => Self::Died,
            87 => Self::RepositoryChanged,
            _ => Self::CouldNotStart,
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::RanJob => "ran a job",
            Self::Idle => "was idle and retired",
            Self::TimeLimit => "its job passed the pool's job_timeout",
            Self::Died => "the runner died, perhaps out of memory",
            Self::Stopped => "the task was stopped",
            Self::SpotInterruption => "AWS took back the Spot capacity",
            Self::Lost => "AWS no longer knows the task",
            Self::CouldNotStart => "the task could not start",
            Self::TooOld => "the runner program is too old",
            Self::NeverOnline => "the runner never came online",
            Self::Dismissed => "something else removed the runner's registration",
            Self::Transient => "AWS failed for a moment",
            Self::Throttled => "AWS throttled the launch",
            Self::Quota => "the account's quota is used up",
            Self::NoCapacity => "AWS has no capacity",
            Self::Config => "AWS refused the launch",
            Self::RegistrationRefused => "the forge refused to register a runner",
            Self::RegistrationUnknown => "the forge did not confirm the registration",
            Self::RepositoryChanged => "the repository is not as Muster knew it",
            Self::RateLimited => "the forge's rate limit was reached",
            Self::Abandoned => "the launch was cut short",
        }
    }

    /// Whether this cause means that the runner was online, which shows that its pool works.
    pub fn was_online(self) -> bool {
        matches!(self, Self::RanJob | Self::Idle | Self::TimeLimit)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub at: Time,
    pub cause: Cause,
    /// What AWS or the forge said.
    pub detail: String,
}

impl End {
    pub fn new(at: Time, cause: Cause, detail: &str) -> Self {
        Self { at, cause, detail: truncated(detail, 400) }
    }
}
