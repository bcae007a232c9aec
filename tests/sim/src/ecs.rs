//! ECS's API and events. What a task does once it is started is in `task`.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use muster_aws::ecs::{EcsTask, group, shortage};
use muster_core::model::runner::{Cause, Runner, RunnerNames};
use muster_core::time::{Time, hours, seconds};
use muster_engine::error::Result;
use muster_engine::ports::compute::{Compute, Launch, Task};
use muster_sandbox::forge::{JobId, RunnerId, Scope};
use tokio::sync::Notify;

use crate::conditions::{Conditions, Outage, arrivals, between};
use crate::link::{Fault, Link, Service};
use crate::referee::{self, Promise};
use crate::task::Misbehaviour;
use crate::world::State;

/// Fargate bills from the image pull, which comes at least this long after RunTask.
const UNBILLED: Duration = seconds(2);
const ARN_PREFIX: &str = "arn:aws:ecs:us-east-1:123456789012:task/muster/";
/// Another stack's task, which every listing shows.
const FOREIGN_TASK: &str = "arn:aws:ecs:us-east-1:123456789012:task/muster/foreign";

pub(crate) type TaskId = usize;

/// A runner's registration on its forge.
#[derive(Clone, Debug)]
pub(crate) struct Registration {
    pub id: RunnerId,
    pub scope: Scope,
    pub labels: Vec<String>,
}

/// The true state of a task, which may differ from what Muster has recorded.
#[derive(Clone, Debug)]
pub struct SimTask {
    /// The runner that was passed to RunTask.
    pub runner: Runner,
    /// The task as the ECS API describes it.
    pub ecs: EcsTask,
    pub launched_at: Time,
    /// The runner's id on the forge, which is set once the runner is online.
    pub registration: Option<RunnerId>,
    pub job: Option<JobId>,
    pub job_started_at: Option<Time>,
    /// The reason that StopTask gave.
    pub stop_reason: Option<String>,
    pub(crate) site: usize,
    /// What the forge had under the runner's name at the launch.
    pub(crate) registered_as: Option<Registration>,
    /// When the runner was reserved, by the true clock and not the engine's.
    pub(crate) reserved_at: Time,
    /// Whether the reconciler has handled the event of its start.
    pub(crate) start_heard: bool,
    /// Whether the task misbehaves or has lost its record, so that Muster has reason not to count on it.
    pub(crate) is_doubtful: bool,
    /// Whether the start script ended the task before the first step of the job that it took.
    pub refused_its_job: bool,
    pub(crate) wakeup: Arc<Notify>,
    visible_at: Time,
}

impl SimTask {
    pub fn is_stopped(&self) -> bool {
        self.ecs.stopped_at.is_some()
    }

    /// Returns the time from the image pull until the task stopped, or `None` if it has not stopped.
    pub fn billed_time(&self) -> Option<Duration> {
        Some(Time::from(self.ecs.stopped_at?).since(self.billed_from()))
    }

    pub(crate) fn billed_from(&self) -> Time {
        self.launched_at + UNBILLED
    }

    pub(crate) fn scope(&self) -> Option<Scope> {
        self.registered_as.as_ref().map(|registration| registration.scope)
    }

    pub fn exit_code(&self) -> Option<i32> {
        self.ecs.containers.first()?.exit_code
    }
}

#[derive(Default)]
pub(crate) struct Cluster {
    pub tasks: BTreeMap<TaskId, SimTask>,
    /// The tasks that have not stopped.
    live: BTreeSet<TaskId>,
    /// RunTask's first answer to each client token: the task, or why there is none.
    answers: HashMap<String, Result<TaskId, &'static str>>,
    recent_calls: VecDeque<Time>,
    last_id: TaskId,
    /// The misbehaviours of the next tasks, each with the number of tasks that it applies to.
    pub misbehaviours: VecDeque<(usize, Misbehaviour)>,
    /// The misbehaviour of every task of a repository, by the repository's name.
    pub lasting_misbehaviours: BTreeMap<String, Misbehaviour>,
}

impl Cluster {
    pub fn live(&self) -> impl Iterator<Item = &SimTask> + Clone {
        self.live.iter().map(|id| &self.tasks[id])
    }

    pub fn task(&mut self, id: TaskId) -> &mut SimTask {
        self.tasks.get_mut(&id).expect("a live task is never forgotten")
    }

    pub fn note_stopped(&mut self, id: TaskId) {
        self.live.remove(&id);
    }

    /// ECS keeps a stopped task for an hour.
    pub fn forget_stopped(&mut self, now: Time) {
        for (_, task) in self.tasks.extract_if(.., |_, task| is_forgotten(task, now)) {
            self.answers.remove(&task.runner.name);
        }
    }

    fn is_throttled(&mut self, per_second: usize, now: Time) -> bool {
        self.recent_calls.retain(|at| *at + seconds(1) > now);
        let throttled = self.recent_calls.len() >= per_second;
        self.recent_calls.extend((!throttled).then_some(now));
        throttled
    }

    fn next_misbehaviour(&mut self) -> Option<Misbehaviour> {
        self.misbehaviours.retain(|(tasks, _)| *tasks > 0);
        let (tasks, misbehaviour) = self.misbehaviours.front_mut()?;
        *tasks -= 1;
        Some(*misbehaviour)
    }

    fn check_capacity(&self, runner: &Runner, conditions: &Conditions) -> Result<(), &'static str> {
        let cpu = || self.live().map(|task| task.runner.size.cpu).sum::<u32>() + runner.size.cpu;
        if runner.spot && conditions.is_down(Outage::Spot) {
            Err("Capacity is unavailable at this time. Please try again later")
        } else if conditions.vcpu_quota.is_some_and(|vcpus| cpu() > vcpus * 1024) {
            Err("You’ve reached the limit on the number of vCPUs you can run concurrently")
        } else {
            Ok(())
        }
    }
}

fn is_forgotten(task: &SimTask, now: Time) -> bool {
    task.ecs.stopped_at.is_some_and(|at| Time::from(at) + hours(1) < now)
}

fn id_of(arn: &str) -> Option<TaskId> {
    arn.strip_prefix(ARN_PREFIX)?.parse().ok()
}

/// The `group` that another stack gives a task for a forge of the same name.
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

fn run_task(state: &mut State, forge: &str, runner: &Runner) -> Launch {
    if state.cluster.is_throttled(state.conditions.run_tasks_per_second, state.clock.now()) {
        return not_started(Fault::Refuse("ThrottlingException: Rate exceeded"));
    }
    let answer = match state.cluster.answers.get(&runner.name) {
        Some(first) => *first,
        None => {
            state.cluster.check_capacity(runner, &state.conditions).map(|()| start_task(state, forge, runner))
        }
    };
    state.cluster.answers.insert(runner.name.clone(), answer);
    answer.map_or_else(declined, |id| Launch::Started(format!("{ARN_PREFIX}{id}")))
}

fn start_task(state: &mut State, forge: &str, runner: &Runner) -> TaskId {
    state.cluster.last_id += 1;
    let id = state.cluster.last_id;
    let now = state.clock.now();
    let site = state.site_named(forge);
    let task = SimTask {
        runner: runner.clone(),
        ecs: EcsTask {
            task_arn: format!("{ARN_PREFIX}{id}"),
            group: group(forge, runner),
            last_status: "PENDING".into(),
            created_at: Some(now.timestamp()),
            ..EcsTask::default()
        },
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
        visible_at: now + between(&(Duration::ZERO..state.conditions.tasks_invisible_for)),
    };
    state.cluster.tasks.insert(id, task);
    state.cluster.live.insert(id);
    referee::judge_launch(state, id);
    let misbehaviour = lasting_misbehaviour(state, id).or_else(|| state.cluster.next_misbehaviour());
    tokio::spawn(crate::task::run(state.world(), id, misbehaviour));
    id
}

fn lasting_misbehaviour(state: &State, id: TaskId) -> Option<Misbehaviour> {
    let task = &state.cluster.tasks[&id];
    let forge = &state.sites[task.site].forge;
    let Scope::Repo(repo) = task.scope()? else { return None };
    state.cluster.lasting_misbehaviours.get(&forge.repo(repo).full_name).copied()
}

fn describe_task(state: &State, arn: &str) -> Option<EcsTask> {
    let now = state.clock.now();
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
    (task.visible_at <= now && !is_forgotten(task, now)).then(|| task.ecs.clone())
}

fn stop_task(state: &mut State, arn: &str, reason: &str) {
    let Some(id) = id_of(arn) else {
        return referee::breach(state, Promise::Trespassed, format!("StopTask on {arn}"));
    };
    if state.cluster.live.contains(&id) && state.cluster.task(id).stop_reason.is_none() {
        referee::judge_ending(state, id, reason);
        let task = state.cluster.task(id);
        task.stop_reason = Some(reason.into());
        task.wakeup.notify_one();
    }
}

/// Sends the reconciler the task's present state.
pub fn send_task_event(state: &mut State, id: TaskId) {
    let conditions = &state.conditions;
    let lost = if conditions.is_down(Outage::Ecs) { 1.0 } else { conditions.events_lost };
    for delay in arrivals(lost, conditions.events_doubled, conditions.events_reordered) {
        let world = state.world();
        let event = state.cluster.tasks[&id].ecs.clone();
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            if world.handle_task_event(&event).await
                && let Some(task) = world.state().cluster.tasks.get_mut(&id)
            {
                task.start_heard = true;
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
            let now = state.clock.now();
            let shown =
                state.cluster.live().filter(|task| task.visible_at <= now && task.ecs.stop_code.is_none());
            shown.map(|task| task.ecs.task_arn.clone()).chain([FOREIGN_TASK.into()]).collect()
        })
        .await
    }

    async fn stop(&self, arn: &str, reason: &str) -> Result<()> {
        self.aws(Service::Ecs, "ecs:StopTask", arn, |state| stop_task(state, arn, reason)).await
    }
}
