//! The runner record, from its reservation to its clean-up.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::repo::{Repo, Scope};
use crate::size::Size;
use crate::text::{bounded, fingerprint, stable_hash};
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

    /// How long a started runner may take to pick up a queued job.
    pub fn pickup(self) -> Duration {
        (self.boot() / 4).min(self.idle())
    }

    /// For a runner that should not hold its place for much longer than it takes to be given a job.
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
            Self::RepositoryChanged => "the repository is not as Muster knew it",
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
    /// When its container exited or was told to. ECS takes up to a minute from then to call the task stopped.
    pub exited_at: Option<Time>,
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
    /// The forge's id for the scope, if that is a repository. Records of format 1 have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repo_id: Option<u64>,
    pub labels: Vec<String>,
    pub size: Size,
    pub spot: bool,
    pub purpose: Purpose,
    pub limits: Limits,
    pub reserved_at: Time,
    /// The ledger's [`skipped_seconds`](crate::ledger::ClockWatch::skipped_seconds) at that time.
    #[serde(default)]
    pub skipped_seconds: u64,
    #[serde(default)]
    pub progress: Progress,
}

/// The job that a runner took. The job's own record may expire, or come to name another runner.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Assignment {
    pub job: u64,
    pub repo: Repo,
    pub at: Time,
}

/// How the forge listed a runner that had been given no job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    Online,
    Offline,
    Absent,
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
    /// As of that time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub presence: Option<Presence>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub assignment: Option<Assignment>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exited_at: Option<Time>,
    /// ECS throttled its launch several times over.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub throttled: bool,
    /// Its repository has been moved, or made public, so that its pool no longer allows it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub revoked: bool,
    /// The forge has said that it has a job.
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

/// An exit this soon after the start shows that the runner did not wait for a job.
const PROMPT_EXIT: Duration = seconds(10);

impl Runner {
    /// Stands for its name in the ledger.
    pub fn id(&self) -> u64 {
        stable_hash(&self.name)
    }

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
        // A start before the reservation shows that ECS's clock is behind ours, so the timers count from now.
        let started_at = task.started_at.map(|at| if at < self.reserved_at { now } else { at });
        progress.started_at = progress.started_at.or(started_at);
        progress.exited_at = progress.exited_at.or(task.exited_at);
        if let (None, Some(end)) = (&progress.end, &task.end) {
            progress.end = Some(end.clone());
            self.progress.end = Some(End { cause: self.explain(end.cause), ..end.clone() });
        }
    }

    /// ECS knows only how the task ended. What Muster did and saw can tell why.
    fn explain(&self, cause: Cause) -> Cause {
        let progress = &self.progress;
        let was_retired = progress.deregistered && progress.assignment.is_none();
        match (cause, progress.presence) {
            (Cause::Stopped | Cause::CouldNotStart, Some(Presence::Offline)) if was_retired => {
                Cause::NeverOnline
            }
            (Cause::Stopped, Some(Presence::Online)) if was_retired => Cause::Idle,
            // GitHub removes idle runners by itself now and then, which is no fault unless it comes at once.
            (Cause::Idle, _) if !progress.deregistered && self.exited_at_once() => Cause::Dismissed,
            _ => cause,
        }
    }

    pub fn exited_at_once(&self) -> bool {
        let progress = &self.progress;
        let exited_at = progress.exited_at.or(progress.end.as_ref().map(|end| end.at));
        exited_at.zip(progress.started_at).is_some_and(|(exited_at, started_at)| {
            exited_at.since(started_at) < PROMPT_EXIT.min(self.limits.idle() / 2)
        })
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
