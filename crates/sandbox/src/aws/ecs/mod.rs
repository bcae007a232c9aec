//! This stand-in for ECS has one cluster, whose tasks a [`TaskHost`] runs.

mod api;
mod definition;
pub mod faults;
mod launch;
mod life;
mod request;
mod task;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;

use self::definition::Definition;
use self::launch::RateLimit;
pub use self::task::{Details, Task};
use super::host::TaskHost;
use super::s3::S3;
use super::wire::ApiError;
use super::{arn, lock};
pub use crate::cluster::Status;
use crate::cluster::{Cluster, ON_DEMAND, SPOT, StopCause};

pub const CLUSTER: &str = "muster";
pub const SUBNETS: [&str; 2] = ["subnet-0a000000000000001", "subnet-0a000000000000002"];
pub const SECURITY_GROUP: &str = "sg-0a000000000000001";

#[derive(Clone, Debug)]
pub struct Settings {
    pub cluster: String,
    pub subnets: Vec<String>,
    pub security_groups: Vec<String>,
    pub capacity_providers: Vec<String>,
    /// The time from RunTask until the environment files are fetched and the container starts.
    pub boot_time: Duration,
    /// A new task is unknown to DescribeTasks, ListTasks and StopTask for this long.
    pub visibility_delay: Duration,
    /// The limit on concurrent vCPUs. On-demand and Spot tasks are counted separately.
    pub vcpu_quota: Option<u32>,
    /// Whether RunTask reports the quota as an exception or in `failures`. AWS has been seen to do both.
    pub quota_is_exception: bool,
    pub spot_shortage: bool,
    pub run_task_burst: u32,
    pub run_task_per_second: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            cluster: CLUSTER.into(),
            subnets: SUBNETS.map(Into::into).into(),
            security_groups: vec![SECURITY_GROUP.into()],
            capacity_providers: vec![ON_DEMAND.into(), SPOT.into()],
            boot_time: Duration::ZERO,
            visibility_delay: Duration::ZERO,
            vcpu_quota: None,
            quota_is_exception: false,
            spot_shortage: false,
            run_task_burst: 100,
            run_task_per_second: 20,
        }
    }
}

#[derive(Clone)]
pub struct Ecs {
    state: Arc<Mutex<State>>,
    host: Arc<dyn TaskHost>,
    s3: Arc<S3>,
    boots_finished: Arc<Notify>,
}

#[derive(Default)]
struct State {
    settings: Settings,
    definitions: Vec<Arc<Definition>>,
    cluster: Cluster<Details>,
    peak_tasks: usize,
    keep_stopped_tasks: bool,
    rate_limit: RateLimit,
    failing_boots: Option<(usize, String)>,
    subscribers: Vec<mpsc::UnboundedSender<Value>>,
    /// The futures that drive the tasks, one for each. The field is `None` once the sandbox has ended.
    lives: Option<JoinSet<()>>,
}

impl Ecs {
    pub(super) fn new(host: Arc<dyn TaskHost>, s3: Arc<S3>) -> Self {
        let state = State { lives: Some(JoinSet::new()), ..State::default() };
        Self { state: Arc::new(Mutex::new(state)), host, s3, boots_finished: Arc::default() }
    }

    /// Changes the settings. Tasks already launched keep their boot time and visibility delay.
    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut lock(&self.state).settings);
    }

    pub fn cluster_arn(&self) -> String {
        cluster_arn(&lock(&self.state).settings.cluster)
    }

    /// Registers the body of a RegisterTaskDefinition request, and returns the new revision's ARN.
    pub fn register_task_definition(&self, request: &Value) -> anyhow::Result<String> {
        let mut state = lock(&self.state);
        let revision = state.definitions.iter().filter(|known| request["family"] == known.family).count() + 1;
        let definition = Definition::new(request, revision)
            .with_context(|| format!("could not register task definition {}", request["family"]))?;
        let arn = definition.arn.clone();
        state.definitions.push(Arc::new(definition));
        Ok(arn)
    }

    /// Makes the next `times` boots (`usize::MAX` for all) end as `TaskFailedToStart` with `reason`.
    pub fn fail_boots(&self, times: usize, reason: &str) {
        lock(&self.state).failing_boots = Some((times, reason.to_owned()));
    }

    /// Cuts short the boot time of every task that is `PENDING`.
    pub fn finish_boots(&self) {
        self.boots_finished.notify_waiters();
    }

    /// Reclaims a Spot task by id or ARN. The task gets SIGTERM now, and SIGKILL after its `stopTimeout`.
    pub fn interrupt(&self, task: &str) -> anyhow::Result<()> {
        let mut state = lock(&self.state);
        let task = state.task(task).with_context(|| format!("there is no task {task}"))?;
        anyhow::ensure!(task.capacity_provider == SPOT, "task {} is not on Spot", task.id);
        let number = task.number;
        state.stop(number, StopCause::SpotInterruption);
        Ok(())
    }

    /// Returns a channel that gets every later change to a task, as EventBridge's "ECS Task State Change".
    pub fn subscribe(&self) -> mpsc::UnboundedReceiver<Value> {
        let (sender, receiver) = mpsc::unbounded_channel();
        lock(&self.state).subscribers.push(sender);
        receiver
    }

    /// Returns the tasks, oldest first. Unless calls are recorded, a stopped task is dropped after an hour.
    pub fn tasks(&self) -> Vec<Task> {
        lock(&self.state).cluster.tasks.values().cloned().collect()
    }

    /// Returns the largest number of tasks that were alive (not yet `STOPPED`) at the same time.
    pub fn peak_tasks(&self) -> usize {
        lock(&self.state).peak_tasks
    }

    /// Returns the task ARN and the reason of each StopTask call that found its task.
    pub fn stop_task_calls(&self) -> Vec<(String, String)> {
        let state = lock(&self.state);
        let mut calls = Vec::new();
        for task in state.cluster.tasks.values() {
            calls.extend(task.stop_task_reasons.iter().map(|reason| (task.arn.clone(), reason.clone())));
        }
        calls
    }

    pub(super) fn keep_stopped_tasks(&self) {
        lock(&self.state).keep_stopped_tasks = true;
    }

    /// Prevents new tasks from starting. Dropping the result kills the tasks that are still alive.
    pub(super) fn close(&self) -> Option<JoinSet<()>> {
        let mut state = lock(&self.state);
        state.subscribers.clear();
        state.lives.take()
    }
}

impl State {
    fn task(&self, id_or_arn: &str) -> Option<&Task> {
        self.cluster.tasks.values().rev().find(|task| task.id == id_or_arn || task.arn == id_or_arn)
    }

    /// Finds a definition by ARN, `family:revision`, or family (the newest revision).
    fn definition(&self, name: &str) -> Option<&Arc<Definition>> {
        let arn = definition::arn_of(name);
        self.definitions.iter().rfind(|known| known.arn == arn || definition::arn_of(&known.family) == arn)
    }

    /// Changes a task, and publishes the change.
    fn update(&mut self, number: u64, change: impl FnOnce(&mut Task)) {
        change(self.cluster.task(number));
        self.publish(number);
    }

    fn publish(&mut self, number: u64) {
        let task = self.cluster.task(number);
        task.version += 1;
        self.subscribers.retain(|subscriber| subscriber.send(task.event()).is_ok());
    }

    fn stop(&mut self, number: u64, cause: StopCause) {
        if self.cluster.task(number).stop_cause.is_none() {
            self.update(number, |task| task.begin_stopping(cause, Timestamp::now()));
            self.cluster.task(number).sigterm.send_replace(true);
        }
    }
}

fn cluster_arn(name_or_arn: &str) -> String {
    full_arn("cluster", name_or_arn)
}

fn full_arn(kind: &str, name_or_arn: &str) -> String {
    if name_or_arn.starts_with("arn:") {
        name_or_arn.to_owned()
    } else {
        arn("ecs", &format!("{kind}/{name_or_arn}"))
    }
}

fn invalid(message: impl Into<String>) -> ApiError {
    ApiError::new("InvalidParameterException", message)
}

fn require(condition: bool, message: &str) -> Result<(), ApiError> {
    if condition { Ok(()) } else { Err(invalid(message)) }
}
