//! The conditions of the simulated world, which a script may change at any time.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use muster_core::time::{minutes, seconds};

/// The timings and fault rates of the models. Each `f64` is a probability from 0 to 1.
#[derive(Clone, Debug)]
pub struct Conditions {
    /// The time from RunTask until the runner is online.
    pub boot_time: Range<Duration>,
    /// The time from a container's exit until ECS reports its task as stopped.
    pub stop_time: Range<Duration>,
    /// The time from RunMicrovm until the runner is online.
    pub vm_boot_time: Range<Duration>,
    pub build_time: Range<Duration>,
    /// A job's duration is drawn from this range so that short jobs are the commonest.
    pub job_time: Range<Duration>,
    /// The time after which somebody approves a waiting job. `None` leaves approvals to the script.
    pub approval_time: Option<Range<Duration>>,
    /// Whether the reconciler is invoked each minute.
    pub schedule: bool,
    /// Whether webhooks are held back until [`World::take_held`](crate::World::take_held) collects them.
    pub hold_webhooks: bool,
    /// How long a job may wait in a pool with room, or an unneeded task or credential remain, unexcused.
    pub deadline: Duration,

    pub webhooks_dropped: f64,
    pub webhooks_doubled: f64,
    /// The share of webhooks that are delayed by up to a minute, so that later ones overtake them.
    pub webhooks_reordered: f64,
    pub events_lost: f64,
    pub events_doubled: f64,
    pub events_reordered: f64,
    pub boots_failing: f64,
    /// The share of MicroVMs whose guest program is killed, so that it never reports their end.
    pub guests_killed: f64,
    /// The share of MicroVMs whose job overwrites their report with rubbish.
    pub reports_spoilt: f64,
    pub builds_failing: f64,
    pub invocations_dying: f64,
    /// The share of invocations that stall for longer than the planner's lease.
    pub invocations_stalling: f64,
    /// This share of all calls to AWS and the forges takes effect, but its reply is lost.
    pub replies_lost: f64,
    /// The page size of a table query. Other writes can come between two pages.
    pub items_per_page: usize,
    /// How long ECS may claim that a new task does not exist.
    pub tasks_invisible_for: Duration,
    /// The rate limit of RunTask. Fargate allows 20 calls a second, or 5 in some regions.
    pub run_tasks_per_second: usize,
    pub vcpu_quota: Option<u32>,
    /// The limit on the baseline memory of all MicroVMs that have not ended.
    pub memory_quota_mib: Option<u32>,
    pub spot_interrupted: f64,
    pub outages: BTreeSet<Outage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outage {
    /// Every API call gets a 503, and no webhook is sent. Runners keep working.
    Forges,
    Webhooks,
    /// No invocation starts.
    Lambda,
    DynamoDb,
    S3,
    /// ECS and Lambda MicroVMs answer no call, and ECS sends no event. Running tasks continue.
    Ecs,
    /// No image can be pulled, for a container or for a build.
    Registry,
    /// Fargate has no Spot capacity. This outage does not excuse a job's wait.
    Spot,
}

impl Default for Conditions {
    /// The default conditions have no faults.
    fn default() -> Self {
        Self {
            boot_time: seconds(30)..seconds(60),
            stop_time: seconds(22)..seconds(47),
            vm_boot_time: seconds(8)..seconds(30),
            build_time: minutes(2)..minutes(5),
            job_time: minutes(2)..minutes(2),
            approval_time: None,
            schedule: true,
            hold_webhooks: false,
            deadline: minutes(10),
            webhooks_dropped: 0.0,
            webhooks_doubled: 0.0,
            webhooks_reordered: 0.0,
            events_lost: 0.0,
            events_doubled: 0.0,
            events_reordered: 0.0,
            boots_failing: 0.0,
            guests_killed: 0.0,
            reports_spoilt: 0.0,
            builds_failing: 0.0,
            invocations_dying: 0.0,
            invocations_stalling: 0.0,
            replies_lost: 0.0,
            items_per_page: 1000,
            tasks_invisible_for: seconds(1),
            run_tasks_per_second: 20,
            vcpu_quota: None,
            memory_quota_mib: None,
            spot_interrupted: 0.0,
            outages: BTreeSet::new(),
        }
    }
}

impl Conditions {
    /// Returns conditions in which every random fault occurs.
    pub fn faulty() -> Self {
        Self {
            webhooks_dropped: 0.05,
            webhooks_doubled: 0.05,
            webhooks_reordered: 0.10,
            events_lost: 0.05,
            events_doubled: 0.05,
            events_reordered: 0.10,
            boots_failing: 0.02,
            guests_killed: 0.01,
            reports_spoilt: 0.01,
            invocations_dying: 0.01,
            invocations_stalling: 0.002,
            replies_lost: 0.001,
            items_per_page: 25,
            tasks_invisible_for: seconds(20),
            ..Self::default()
        }
    }

    pub(crate) fn is_down(&self, part: Outage) -> bool {
        self.outages.contains(&part)
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.outages.iter().all(|outage| *outage == Outage::Spot)
    }
}

pub(crate) fn chance(share: f64) -> bool {
    share > 0.0 && fastrand::f64() < share
}

pub(crate) fn between(range: &Range<Duration>) -> Duration {
    range.start + (range.end - range.start).mul_f64(fastrand::f64())
}

pub(crate) fn millis(range: Range<u64>) -> Duration {
    Duration::from_millis(fastrand::u64(range))
}

/// Maps `position`, from 0 to 1, to a time in `range` on a logarithmic scale.
pub(crate) fn log_scale(range: &Range<Duration>, position: f64) -> Duration {
    range.start.mul_f64(range.end.div_duration_f64(range.start).powf(position))
}

/// Draws the delay of each copy of a message. A lost message has no copy, and a doubled one has two.
pub(crate) fn arrivals(lost: f64, doubled: f64, reordered: f64) -> Vec<Duration> {
    if chance(lost) {
        return Vec::new();
    }
    let first = if chance(reordered) { millis(1000..60_000) } else { millis(150..250) };
    std::iter::once(first).chain(chance(doubled).then(|| first + millis(0..30_000))).collect()
}
