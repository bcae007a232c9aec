//! The rules of an ECS cluster, with no I/O and no clock. The loopback server and the simulation both drive
//! this model, and each keeps its own details `T` with a task. The driver moves each task from one status to
//! the next, and keeps a receipt for each request that has a token.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

pub const ON_DEMAND: &str = "FARGATE";
pub const SPOT: &str = "FARGATE_SPOT";
pub const NO_CAPACITY: &str =
    "Capacity is unavailable at this time. Please try again later or in a different availability zone";
pub const OVER_QUOTA: &str =
    "You\u{2019}ve reached the limit on the number of vCPUs you can run concurrently";

/// ECS remembers a stopped task, and the token that started it, for this long.
const RETENTION: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Status {
    Provisioning,
    Pending,
    Running,
    Deprovisioning,
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StopCause {
    FailedToStart(String),
    ContainerExited,
    /// StopTask was called with this reason.
    Requested(String),
    SpotInterruption,
}

impl StopCause {
    /// Returns the `stopCode` and the `stoppedReason` that ECS gives.
    pub fn code_and_reason(&self) -> (&'static str, &str) {
        match self {
            Self::FailedToStart(reason) => ("TaskFailedToStart", reason),
            Self::ContainerExited => ("EssentialContainerExited", "Essential container in task exited"),
            Self::Requested(reason) => ("UserInitiated", reason),
            Self::SpotInterruption => ("SpotInterruption", "Your Spot Task was interrupted."),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Task<T> {
    /// Tasks are numbered from 1 in order of launch.
    pub number: u64,
    pub capacity_provider: String,
    /// The task's CPU units, of which 1,024 make one vCPU.
    pub cpu: u32,
    pub status: Status,
    pub exit_code: Option<i32>,
    pub stop_cause: Option<StopCause>,
    pub created_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub stopping_at: Option<Timestamp>,
    pub stopped_at: Option<Timestamp>,
    visible_from: Timestamp,
    details: T,
}

impl<T> Task<T> {
    pub fn is_visible(&self, now: Timestamp) -> bool {
        now >= self.visible_from
    }

    pub fn is_stopped(&self) -> bool {
        self.status == Status::Stopped
    }

    pub fn start_container(&mut self, now: Timestamp) {
        self.status = Status::Running;
        self.started_at = Some(now);
    }

    /// Marks the task as stopping. If it is already stopping, it keeps its first cause and time.
    pub fn begin_stopping(&mut self, cause: StopCause, now: Timestamp) {
        self.stop_cause.get_or_insert(cause);
        self.stopping_at.get_or_insert(now);
    }

    /// Records that the container has ended. There is no exit code if the container never started.
    pub fn end_container(&mut self, exit_code: Option<i32>, cause: StopCause, now: Timestamp) {
        self.status = Status::Deprovisioning;
        self.exit_code = exit_code;
        self.begin_stopping(cause, now);
    }
}

impl<T> Deref for Task<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.details
    }
}

impl<T> DerefMut for Task<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.details
    }
}

/// The needs of one task, and the account's limits at the moment of its launch.
pub struct Placement<'a> {
    pub capacity_provider: &'a str,
    pub cpu: u32,
    /// The limit on concurrent vCPUs. On-demand and Spot tasks are counted separately.
    pub vcpu_quota: Option<u32>,
    pub spot_shortage: bool,
    /// The new task is unknown to DescribeTasks, ListTasks and StopTask for this long.
    pub visibility_delay: Duration,
}

/// The result of a request. A repeat of the request gets the same answer, even if that was a failure.
pub struct Receipt {
    pub request: Value,
    /// For each task that was requested, its number or the reason why it was not launched.
    pub outcomes: Vec<Result<u64, &'static str>>,
    pub at: Timestamp,
}

pub struct Cluster<T> {
    pub tasks: BTreeMap<u64, Task<T>>,
    /// A receipt is kept under its request's `clientToken`.
    pub receipts: HashMap<String, Receipt>,
    live: BTreeSet<u64>,
    launched: u64,
}

impl<T> Default for Cluster<T> {
    fn default() -> Self {
        Self { tasks: BTreeMap::new(), receipts: HashMap::new(), live: BTreeSet::new(), launched: 0 }
    }
}

impl<T> Cluster<T> {
    /// Returns the new task's number, or the failure that RunTask reports.
    pub fn place(
        &mut self,
        placement: &Placement<'_>,
        details: T,
        now: Timestamp,
    ) -> Result<u64, &'static str> {
        let Placement { capacity_provider, cpu, .. } = *placement;
        let peers = self.live().filter(|task| task.capacity_provider == capacity_provider);
        let quota = placement.vcpu_quota.filter(|_| [ON_DEMAND, SPOT].contains(&capacity_provider));
        if quota.is_some_and(|vcpus| cpu + peers.map(|task| task.cpu).sum::<u32>() > vcpus * 1024) {
            return Err(OVER_QUOTA);
        }
        if placement.spot_shortage && capacity_provider == SPOT {
            return Err(NO_CAPACITY);
        }
        self.launched += 1;
        let task = Task {
            number: self.launched,
            capacity_provider: capacity_provider.into(),
            cpu,
            status: Status::Provisioning,
            exit_code: None,
            stop_cause: None,
            created_at: now,
            started_at: None,
            stopping_at: None,
            stopped_at: None,
            visible_from: now + placement.visibility_delay,
            details,
        };
        self.live.insert(task.number);
        self.tasks.insert(task.number, task);
        Ok(self.launched)
    }

    /// Returns the tasks that have not stopped, oldest first.
    pub fn live(&self) -> impl Iterator<Item = &Task<T>> + Clone {
        self.live.iter().map(|number| &self.tasks[number])
    }

    pub fn task(&mut self, number: u64) -> &mut Task<T> {
        self.tasks.get_mut(&number).expect("only stopped tasks are forgotten")
    }

    pub fn finish_stopping(&mut self, number: u64, now: Timestamp) {
        self.live.remove(&number);
        let task = self.task(number);
        task.status = Status::Stopped;
        task.stopped_at = Some(now);
    }

    pub fn forget_expired(&mut self, now: Timestamp) {
        self.tasks.retain(|_, task| !is_expired(task.stopped_at, now));
        self.receipts.retain(|_, receipt| {
            !is_expired(Some(receipt.at), now)
                || receipt.outcomes.iter().flatten().any(|number| self.tasks.contains_key(number))
        });
    }
}

/// Returns whether a task or receipt that ended at `ended_at` is old enough for ECS to forget.
pub fn is_expired(ended_at: Option<Timestamp>, now: Timestamp) -> bool {
    ended_at.is_some_and(|at| at + RETENTION < now)
}

/// Reads an environment file as the ECS agent does before it starts a container. AWS documents no limits on
/// the file's size, so the limits here are the ones that users have reported.
///
/// The lines are `NAME=value`. Values keep their quotes. Comments, other lines and empty values are dropped.
pub fn parse_environment_file(file: &[u8]) -> Result<BTreeMap<String, String>, &'static str> {
    let text = str::from_utf8(file).map_err(|_| "the file is not UTF-8")?;
    if text.len() > 124 * 1024 || text.lines().any(|line| line.len() > 64 * 1024) {
        return Err("the file or one of its lines is too long");
    }
    let pairs = text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('='));
    let pairs = pairs.filter(|(name, value)| !name.is_empty() && !value.is_empty());
    Ok(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}
