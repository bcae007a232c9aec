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

use crate::conditions::{Outage, arrivals, between};
use crate::link::{Fault, Link, Service};
use crate::referee::Promise;
use crate::task::Misbehaviour;
use crate::world::State;

/// Fargate bills from the image pull, which comes at least this long after RunTask.
const UNBILLED: Duration = seconds(2);
const ARN_PREFIX: &str = "arn:aws:ecs:us-east-1:123456789012:task/muster/";
/// Another stack's task, which every listing shows.
const FOREIGN_TASK: &str = "arn:aws:ecs:us-east-1:123456789012:task/muster/foreign";

pub(crate) type TaskId = usize;

/// A runner as its forge has it.
#[derive(Clone, Debug)]
pub(crate) struct Registration {
    pub id: RunnerId,
    pub scope: Scope,
    pub labels: Vec<String>,
}

/// A task as it really is.
#[derive(Clone, Debug)]
pub struct SimTask {
    /// As RunTask was given it.
    pub runner: Runner,
    /// What ECS says of it.
    pub ecs: EcsTask,
    pub launched_at: Time,
    /// Set once it has come online.
    pub registration: Option<RunnerId>,
    pub job: Option<JobId>,
    pub job_started_at: Option<Time>,
    /// The reason that StopTask gave.
    pub stop_reason: Option<String>,
    pub(crate) site: usize,
    /// What the forge had under the runner's name at the launch.
    pub(crate) registered_as: Option<Registration>,
    /// The runner's reservation, in the true time.
    pub(crate) reserved_at: Time,
    /// Whether the reconciler has handled the event of its start.
    pub(crate) start_heard: bool,
    /// It misbehaves, or the table has lost it, so that Muster has reason not to count on it.
    pub(crate) is_doubtful: bool,
    /// The start script ended it before the first step of the job that it took.
    pub refused_its_job: bool,
    pub(crate) bell: Arc<Notify>,
    visible_at: Time,
}

impl SimTask {
    pub fn is_stopped(&self) -> bool {
        self.ecs.stopped_at.is_some()
    }

    /// From the image pull until ECS reports it stopped. `None` until then.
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
    /// Those that have not stopped.
    live: BTreeSet<TaskId>,
    /// RunTask's first answer to each client token: the task, or why there is none.
    answers: HashMap<String, Result<TaskId, &'static str>>,
    recent_calls: VecDeque<Time>,
    last_id: TaskId,
    /// For the next tasks, with how many it is for.
    pub misbehaviours: VecDeque<(usize, Misbehaviour)>,
    /// For every task of a repository's runners, by its name.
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

impl State {
    fn run_task(&mut self, forge: &str, runner: &Runner) -> Launch {
        if self.cluster.is_throttled(self.conditions.run_tasks_per_second, self.clock.now()) {
            return not_started(Fault::Refuse("ThrottlingException: Rate exceeded"));
        }
        let answer = match self.cluster.answers.get(&runner.name) {
            Some(first) => *first,
            None => self.check_capacity(runner).map(|()| self.start_task(forge, runner)),
        };
        self.cluster.answers.insert(runner.name.clone(), answer);
        answer.map_or_else(declined, |id| Launch::Started(format!("{ARN_PREFIX}{id}")))
    }

    fn check_capacity(&self, runner: &Runner) -> Result<(), &'static str> {
        let cpu = || self.cluster.live().map(|task| task.runner.size.cpu).sum::<u32>() + runner.size.cpu;
        if runner.spot && self.conditions.is_down(Outage::Spot) {
            Err("Capacity is unavailable at this time. Please try again later")
        } else if self.conditions.vcpu_quota.is_some_and(|vcpus| cpu() > vcpus * 1024) {
            Err("You’ve reached the limit on the number of vCPUs you can run concurrently")
        } else {
            Ok(())
        }
    }

    fn start_task(&mut self, forge: &str, runner: &Runner) -> TaskId {
        self.cluster.last_id += 1;
        let (id, now) = (self.cluster.last_id, self.clock.now());
        let site = self.site_named(forge);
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
            registered_as: self.sites[site].registration_of(&runner.name),
            reserved_at: now - self.engine_clock.now().since(runner.reserved_at),
            start_heard: false,
            is_doubtful: false,
            refused_its_job: false,
            bell: Arc::default(),
            visible_at: now + between(&(Duration::ZERO..self.conditions.tasks_invisible_for)),
        };
        self.cluster.tasks.insert(id, task);
        self.cluster.live.insert(id);
        self.judge_launch(id);
        let misbehaviour = self.lasting_misbehaviour(id).or_else(|| self.cluster.next_misbehaviour());
        tokio::spawn(crate::task::live(self.world(), id, misbehaviour));
        id
    }

    fn lasting_misbehaviour(&self, id: TaskId) -> Option<Misbehaviour> {
        let task = &self.cluster.tasks[&id];
        let forge = &self.sites[task.site].forge;
        let Scope::Repo(repo) = task.scope()? else { return None };
        self.cluster.lasting_misbehaviours.get(&forge.repo(repo).full_name).copied()
    }

    fn describe_task(&self, arn: &str) -> Option<EcsTask> {
        let now = self.clock.now();
        if arn == FOREIGN_TASK {
            return Some(EcsTask {
                task_arn: arn.into(),
                group: foreign_group(&self.sites[0].name),
                last_status: "PENDING".into(),
                created_at: Some(Time(0).timestamp()),
                ..EcsTask::default()
            });
        }
        let task = self.cluster.tasks.get(&id_of(arn)?)?;
        (task.visible_at <= now && !is_forgotten(task, now)).then(|| task.ecs.clone())
    }

    fn stop_task(&mut self, arn: &str, reason: &str) {
        let Some(id) = id_of(arn) else {
            return self.breach(Promise::Trespassed, format!("StopTask on {arn}"));
        };
        if self.cluster.live.contains(&id) && self.cluster.task(id).stop_reason.is_none() {
            self.judge_ending(id, reason);
            let task = self.cluster.task(id);
            task.stop_reason = Some(reason.into());
            task.bell.notify_one();
        }
    }

    /// Sends the reconciler the task's present state.
    pub fn send_task_event(&mut self, id: TaskId) {
        let conditions = &self.conditions;
        let lost = if conditions.is_down(Outage::Ecs) { 1.0 } else { conditions.events_lost };
        for delay in arrivals(lost, conditions.events_doubled, conditions.events_reordered) {
            let (world, event) = (self.world(), self.cluster.tasks[&id].ecs.clone());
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
}

#[async_trait]
impl Compute for Link {
    async fn run(&self, forge: &str, runner: &Runner) -> Launch {
        let describe = || format!("ecs:RunTask {}", runner.pool);
        let called = self.call(Service::Ecs, describe, |state| state.run_task(forge, runner)).await;
        let launch = called.unwrap_or_else(not_started);
        if let Launch::Declined(cause, _) | Launch::Refused(cause, _) = &launch {
            let mut state = self.world.state();
            let site = state.site_named(forge);
            state.judge_refused_launch(site, runner, *cause == Cause::Throttled);
        }
        launch
    }

    async fn describe(&self, arns: &[String]) -> Result<Vec<Task>> {
        self.aws(Service::Ecs, "ecs:DescribeTasks", "muster", |state| {
            let tasks = arns.iter().filter_map(|arn| state.describe_task(arn));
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
        self.aws(Service::Ecs, "ecs:StopTask", arn, |state| state.stop_task(arn, reason)).await
    }
}
