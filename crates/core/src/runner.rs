//! The runner record, from its reservation to its clean-up.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::repo::Scope;
use crate::size::Size;
use crate::text::{bounded, fingerprint};
use crate::time::{Time, minutes, seconds};

/// Makes and recognises the names of one deployment's runners on one forge.
#[derive(Clone, Debug)]
pub struct Namer {
    prefix: String,
}

impl Namer {
    pub fn new(deployment: &str, forge: &str) -> Self {
        Self { prefix: format!("muster-{}-", fingerprint(&format!("{deployment}\n{forge}"), 4)) }
    }

    /// The time keeps names new even if the table, and so the serial, starts again.
    pub fn name(&self, serial: u64, now: Time) -> String {
        format!("{}{:x}-{serial}", self.prefix, now.epoch_seconds())
    }

    pub fn owns(&self, name: &str) -> bool {
        name.strip_prefix(&self.prefix).and_then(|rest| rest.split_once('-')).is_some_and(|(time, serial)| {
            u64::from_str_radix(time, 16).is_ok() && serial.parse::<u64>().is_ok()
        })
    }
}

/// A pool's timeouts in seconds. Each runner keeps its own, since the pool may change or go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits(u64, u64, u64);

impl Limits {
    pub fn new(boot: Duration, idle: Duration, job: Duration) -> Self {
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

    /// How long a started runner may take to pick up a queued job, or to exit after a finished one.
    pub fn pickup(self) -> Duration {
        self.boot() / 4
    }

    /// The start script's idle timer on GitHub, which leaves Muster time to deregister first.
    pub fn idle_backstop(self) -> Duration {
        self.idle() + self.boot()
    }

    /// The longest that a started task can have reason to live.
    pub fn lifetime(self) -> Duration {
        self.boot() + self.idle_backstop() + self.job() + self.boot()
    }
}

/// Why a runner was launched. The forge may give it any matching job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Job(u64),
    Warm,
    Prewarm,
    /// A task of ours that the table did not know. Its scope and labels are unknown.
    Adopted,
}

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
            Self::Lost => "ECS no longer knows the task",
            Self::CouldNotStart => "the task could not start",
            Self::TooOld => "the runner program is too old",
            Self::NeverOnline => "the runner never came online",
            Self::Dismissed => "something else removed the runner's registration",
            Self::Transient => "AWS failed for a moment",
            Self::Throttled => "AWS throttled the launch",
            Self::Quota => "the account's Fargate quota is used up",
            Self::NoCapacity => "AWS has no capacity",
            Self::Config => "AWS refused the launch",
            Self::RegistrationRefused => "the forge refused to register a runner",
            Self::RegistrationUnknown => "the forge did not confirm the registration",
            Self::RateLimited => "the forge's rate limit was reached",
            Self::Abandoned => "the launch was cut short",
        }
    }

    /// The runner was online, which shows that its pool works.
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
        Self { at, cause, detail: bounded(detail, 400) }
    }
}

/// What ECS said about a task at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskSighting {
    pub arn: String,
    pub started_at: Option<Time>,
    /// Set once it has stopped.
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunnerState {
    Reserved,
    Launched,
    Finished,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Runner {
    pub name: String,
    /// Counts a forge's reservations, from 1.
    pub serial: u64,
    pub pool: String,
    pub scope: Scope,
    pub labels: Vec<String>,
    pub size: Size,
    pub spot: bool,
    pub purpose: Purpose,
    pub limits: Limits,
    pub reserved_at: Time,
    #[serde(default)]
    pub progress: Progress,
}

/// What has become of a reservation. Fields only ever get set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The forge's id for it. Once this is stored, RunTask may have been sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub registration: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launched_at: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    /// When the API was last asked whether it has taken one of its scope's queued jobs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audited_at: Option<Time>,
    /// The forge refused to deregister it because it has a job.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub found_busy: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub deregistered: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub credential_deleted: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<End>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cleaned: bool,
}

/// How long ECS may go on denying a task that exists.
const TASK_VISIBLE_WITHIN: Duration = minutes(10);

impl Runner {
    pub fn state(&self) -> RunnerState {
        match (&self.progress.end, &self.progress.task) {
            (Some(end), _) if end.cause.was_online() => RunnerState::Finished,
            (Some(_), _) => RunnerState::Failed,
            (None, Some(_)) => RunnerState::Launched,
            (None, None) => RunnerState::Reserved,
        }
    }

    /// Whether it holds a place under its pool's cap.
    pub fn holds_place(&self) -> bool {
        self.progress.end.is_none()
    }

    pub fn cause(&self) -> Option<Cause> {
        self.progress.end.as_ref().map(|end| end.cause)
    }

    /// Takes in what ECS said. Sightings may come late, twice or in any order.
    pub fn observe(&mut self, task: &TaskSighting, now: Time) {
        let progress = &mut self.progress;
        if progress.task.is_none() || progress.end.as_ref().is_some_and(|end| end.cause == Cause::Lost) {
            // The task exists after all, whatever was concluded while it could not be seen.
            progress.task = Some(task.arn.clone());
            progress.launched_at.get_or_insert(now);
            (progress.end, progress.cleaned) = (None, false);
        }
        progress.started_at = progress.started_at.or(task.started_at);
        if progress.end.is_none() {
            progress.end.clone_from(&task.end);
            let idled_out_at = progress.started_at.map(|at| at + self.limits.idle() / 2);
            if let Some(end) = &mut progress.end
                && end.cause == Cause::Idle
                && !progress.deregistered
                && Some(end.at) < idled_out_at
            {
                end.cause = Cause::Dismissed;
            }
        }
    }

    /// Ends a launch that has no task. One that has a task is ended by ECS alone.
    pub fn fail_launch(&mut self, end: &End) {
        if self.state() == RunnerState::Reserved {
            self.progress.end = Some(end.clone());
        }
    }

    /// Whether ECS not knowing this runner's task is by now proof that there is none.
    pub fn should_be_visible(&self, now: Time) -> bool {
        now >= self.progress.launched_at.unwrap_or(self.reserved_at) + TASK_VISIBLE_WITHIN
    }
}
