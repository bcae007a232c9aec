//! ECS's API and events, built on the sandbox's model of a cluster. The `task` module runs each task.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use muster_aws::ecs::{CONTAINER, Container, EcsTask, group, shortage};
use muster_core::model::runner::{Cause, Runner, RunnerNames};
use muster_core::time::{Time, seconds};
use muster_engine::error::Result;
use muster_engine::ports::compute::{Compute, Launch, Task};
use muster_sandbox::cluster::{self, ON_DEMAND, Placement, Receipt, SPOT, StopCause, is_expired};
use muster_sandbox::forge::{JobId, RunnerId, Scope};
use serde_json::Value;
use tokio::sync::Notify;

use crate::conditions::{Outage, arrivals, between};
use crate::link::{Fault, Link, Service};
use crate::microvms::VmDetails;
use crate::referee::{self, Promise};
use crate::world::State;

/// Fargate bills from the image pull, which comes at least this long after RunTask.
const UNBILLED: Duration = seconds(2);
const ARN_PREFIX: &str = "arn:aws:ecs:us-east-1:123456789012:task/muster/";
/// Another stack's task, which every listing shows.
const FOREIGN_TASK: &str = "arn:aws:ecs:us-east-1:123456789012:task/muster/foreign";

pub(crate) type TaskId = u64;
pub(crate) type Cluster = cluster::Cluster<TaskDetails>;
/// The true state of a task, which may differ from what Muster has recorded.
pub type SimTask = cluster::Task<TaskDetails>;

/// A runner's registration on its forge.
#[derive(Clone, Debug)]
pub(crate) struct Registration {
    pub id: RunnerId,
    pub scope: Scope,
    pub labels: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct TaskDetails {
    /// The runner that was passed to RunTask.
    pub runner: Runner,
    pub launched_at: Time,
    /// The runner's id on the forge, which is set once the runner is online.
    pub registration: Option<RunnerId>,
    pub job: Option<JobId>,
    pub job_started_at: Option<Time>,
    /// The reason that StopTask gave.
    pub stop_reason: Option<String>,
    pub(crate) site: usize,
    /// The registration that the forge had under the runner's name when the task was launched.
    pub(crate) registered_as: Option<Registration>,
    /// When the runner was reserved, by the true clock and not the engine's.
    pub(crate) reserved_at: Time,
    /// Whether the reconciler has handled an event about this task.
    pub(crate) start_heard: bool,
    /// Whether the task misbehaves or has lost its record, so that Muster has reason not to count on it.
    pub(crate) is_doubtful: bool,
    /// Whether the start script ended the task before the first step of the job that it took.
    pub refused_its_job: bool,
    pub(crate) wakeup: Arc<Notify>,
    pub(crate) vm: Option<VmDetails>,
}

impl TaskDetails {
    pub fn billed_from(&self) -> Time {
        self.launched_at + UNBILLED
    }

    pub(crate) fn scope(&self) -> Option<Scope> {
        self.registered_as.as_ref().map(|registration| registration.scope)
    }
}

/// Returns the time from the image pull until the task stopped, or `None` if it has not stopped.
pub fn billed_time(task: &SimTask) -> Option<Duration> {
    Some(Time::from(task.stopped_at?).since(task.billed_from()))
}

fn arn_of(id: TaskId) -> String {
    format!("{ARN_PREFIX}{id}")
}

fn id_of(arn: &str) -> Option<TaskId> {
    arn.strip_prefix(ARN_PREFIX)?.parse().ok()
}

/// Returns the `group` that another stack gives a task for a forge of the same name.
fn foreign_group(forge: &str) -> String {
    let name = RunnerNames::new("another stack", forge).name(1, Time(0));
    format!("muster/{forge}/linux/{name}")
}

fn declined(reason: &str) -> Launch {
    Launch::Declined(shortage(reason).unwrap_or(Cause::Transient), reason.into())
}

fn not_started(fault: Fault) -> Launch {
    let error = fault.clone().into_error("ecs:RunTask", "muster");
    match fault {
        Fault::Decline(reason) => declined(reason),
        Fault::Refuse(message) => Launch::Refused(shortage(message).unwrap_or(Cause::Config), error),
        _ => Launch::Unknown(error),
    }
}

/// Counts a call, unless it is throttled. Unlike AWS's token bucket, this limit saves up no calls for a burst.
pub(crate) fn is_throttled(calls: &mut VecDeque<Time>, per_second: usize, now: Time) -> bool {
    calls.retain(|at| *at + seconds(1) > now);
    let throttled = calls.len() >= per_second;
    calls.extend((!throttled).then_some(now));
    throttled
}

fn run_task(state: &mut State, forge: &str, runner: &Runner) -> Launch {
    if is_throttled(&mut state.run_task_calls, state.conditions.run_tasks_per_second, state.clock.now()) {
        return not_started(Fault::Refuse("ThrottlingException: Rate exceeded"));
    }
    if !state.cluster.receipts.contains_key(&runner.name) {
        let outcomes = vec![start_task(state, state.site_named(forge), runner, None)];
        let receipt = Receipt { request: Value::Null, outcomes, at: state.clock.now().timestamp() };
        state.cluster.receipts.insert(runner.name.clone(), receipt);
    }
    let outcome = state.cluster.receipts[&runner.name].outcomes[0];
    outcome.map_or_else(declined, |id| Launch::Started(arn_of(id)))
}

/// MicroVMs are kept among the cluster's tasks, so that one referee judges both.
pub(crate) fn start_task(
    state: &mut State,
    site: usize,
    runner: &Runner,
    vm: Option<VmDetails>,
) -> Result<TaskId, &'static str> {
    let now = state.clock.now();
    let capacity_provider = match vm {
        Some(_) => "MICROVM",
        None if runner.spot => SPOT,
        None => ON_DEMAND,
    };
    let details = TaskDetails {
        runner: runner.clone(),
        launched_at: now,
        registration: None,
        job: None,
        job_started_at: None,
        stop_reason: None,
        site,
        registered_as: state.sites[site].registration_of(&runner.name),
        reserved_at: now - state.engine_clock.now().since(runner.reserved_at),
        start_heard: false,
        is_doubtful: false,
        refused_its_job: false,
        wakeup: Arc::default(),
        vm,
    };
    let placement = Placement {
        capacity_provider,
        cpu: runner.size.cpu,
        vcpu_quota: state.conditions.vcpu_quota,
        spot_shortage: state.conditions.is_down(Outage::Spot),
        visibility_delay: between(&(Duration::ZERO..state.conditions.tasks_invisible_for)),
    };
    let id = state.cluster.place(&placement, details, now.timestamp())?;
    referee::judge_launch(state, id);
    crate::task::spawn(state, id);
    Ok(id)
}

/// Returns the task as ECS's API and its events describe it.
pub(crate) fn ecs_task(state: &State, task: &SimTask) -> EcsTask {
    let stop = task.stop_cause.as_ref().map(StopCause::code_and_reason);
    EcsTask {
        task_arn: arn_of(task.number),
        group: group(&state.sites[task.site].name, &task.runner),
        last_status: format!("{:?}", task.status).to_uppercase(),
        created_at: Some(task.created_at),
        started_at: task.started_at,
        stopping_at: task.stopping_at,
        stopped_at: task.stopped_at,
        stop_code: stop.map(|(code, _)| code.into()),
        stopped_reason: stop.map(|(_, reason)| reason.into()),
        containers: vec![Container { name: CONTAINER.into(), exit_code: task.exit_code, reason: None }],
    }
}

fn describe_task(state: &State, arn: &str) -> Option<EcsTask> {
    let now = state.clock.now().timestamp();
    if arn == FOREIGN_TASK {
        return Some(EcsTask {
            task_arn: arn.into(),
            group: foreign_group(&state.sites[0].name),
            last_status: "PENDING".into(),
            created_at: Some(Time(0).timestamp()),
            ..EcsTask::default()
        });
    }
    let task = state.cluster.tasks.get(&id_of(arn)?)?;
    (task.is_visible(now) && !is_expired(task.stopped_at, now)).then(|| ecs_task(state, task))
}

fn stop_task(state: &mut State, arn: &str, reason: &str) {
    let Some(id) = id_of(arn) else {
        return referee::breach(state, Promise::Trespassed, format!("StopTask on {arn}"));
    };
    request_stop(state, id, reason);
}

pub(crate) fn request_stop(state: &mut State, id: TaskId, reason: &str) {
    if state.cluster.tasks.get(&id).is_some_and(|task| !task.is_stopped() && task.stop_reason.is_none()) {
        referee::judge_ending(state, id, reason);
        let task = state.cluster.task(id);
        task.begin_stopping(StopCause::Requested(reason.into()), state.clock.now().timestamp());
        task.stop_reason = Some(reason.into());
        task.wakeup.notify_one();
    }
}

/// Sends the reconciler an event with the task's present state.
pub fn send_task_event(state: &mut State, id: TaskId) {
    let conditions = &state.conditions;
    let lost = if conditions.is_down(Outage::Ecs) { 1.0 } else { conditions.events_lost };
    for delay in arrivals(lost, conditions.events_doubled, conditions.events_reordered) {
        let world = state.world();
        let event = ecs_task(state, &state.cluster.tasks[&id]);
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            if world.handle_task_event(&event).await {
                world.note_start_heard(id);
            }
        });
    }
}

#[async_trait]
impl Compute for Link {
    async fn run(&self, forge: &str, runner: &Runner) -> Launch {
        let describe = || format!("ecs:RunTask {}", runner.pool);
        let called = self.call(Service::Ecs, describe, |state| run_task(state, forge, runner)).await;
        let launch = called.unwrap_or_else(not_started);
        if let Launch::Declined(cause, _) | Launch::Refused(cause, _) = &launch {
            let mut state = self.world.state();
            let site = state.site_named(forge);
            referee::judge_refused_launch(&mut state, site, runner, *cause == Cause::Throttled);
        }
        launch
    }

    async fn describe(&self, arns: &[String]) -> Result<Vec<Task>> {
        self.aws(Service::Ecs, "ecs:DescribeTasks", "muster", |state| {
            let tasks = arns.iter().filter_map(|arn| describe_task(state, arn));
            tasks.map(|task| task.to_task(state.engine_clock.now())).collect()
        })
        .await
    }

    async fn list(&self) -> Result<Vec<String>> {
        self.aws(Service::Ecs, "ecs:ListTasks", "muster", |state| {
            let now = state.clock.now().timestamp();
            let containers = state.cluster.live().filter(|task| task.vm.is_none());
            let shown = containers.filter(|task| task.is_visible(now) && task.stop_cause.is_none());
            shown.map(|task| arn_of(task.number)).chain([FOREIGN_TASK.into()]).collect()
        })
        .await
    }

    async fn stop(&self, arn: &str, reason: &str) -> Result<()> {
        self.aws(Service::Ecs, "ecs:StopTask", arn, |state| stop_task(state, arn, reason)).await
    }
}
