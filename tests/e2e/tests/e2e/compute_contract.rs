//! The ECS adapter and the simulated one pass the same tests, so that the simulation matches a deployment.

use std::sync::Arc;

use muster::embedded;
use muster_core::config::Config;
use muster_core::model::repo::Repo;
use muster_core::model::runner::{Cause, Lifecycle, Purpose, Runner, RunnerNames};
use muster_core::planner::stop::TaskPhase;
use muster_core::time::{Time, hours, seconds};
use muster_e2e::stack::Stack;
use muster_e2e::world::eventually;
use muster_engine::ports::compute::{Compute, Launch, Task};
use muster_sandbox::aws::{Aws, host};
use muster_sandbox::faults::Fault;
use muster_sim::{DEPLOYMENT, Outage, simulate};

const FORGE: &str = "github";
const CONFIG: &str = r#"
    forges.github = { kind = "github", repos = ["acme/*"] }
    pools.linux = { labels = ["fargate"], cpu = 1 }
"#;

enum Change {
    LoseNextReply,
    SpotShortage(bool),
    VcpuQuota(u32),
}

/// A back end whose tasks take an hour to boot, and are visible at once.
struct Subject {
    compute: Arc<dyn Compute>,
    change: Box<dyn Fn(Change)>,
}

for_both!(
    on_ecs,
    in_the_simulation,
    a_runner_gets_one_task_however_often_it_is_asked_for,
    a_lost_reply_leaves_the_outcome_unknown_until_the_repeat,
    a_runner_that_was_declined_stays_declined,
    a_task_counts_toward_the_quota_until_it_has_stopped,
    a_task_is_described_with_its_owner_and_listed_until_it_is_stopped,
);

fn on_ecs() -> Subject {
    let aws = Aws::start(host::idle());
    aws.ecs().configure(|ecs| ecs.boot_time = hours(1));
    let directory = tempfile::tempdir().unwrap();
    let stack = Stack::from_config(CONFIG, directory.path(), &aws);
    let compute = muster_aws::Ecs::new(&embedded::sdk(&aws), stack.config.clone(), stack.resources());
    let change = move |change| match change {
        Change::LoseNextReply => aws.faults().inject("ecs:RunTask", 1, Fault::LoseReply),
        Change::SpotShortage(short) => aws.ecs().configure(|ecs| ecs.spot_shortage = short),
        Change::VcpuQuota(vcpus) => aws.ecs().configure(|ecs| ecs.vcpu_quota = Some(vcpus)),
    };
    Subject { compute: Arc::new(compute), change: Box::new(change) }
}

fn in_the_simulation(clause: impl AsyncFnOnce(Subject)) {
    simulate(1, CONFIG, async |world| {
        world.set(|conditions| {
            conditions.schedule = false;
            conditions.events_lost = 1.0;
            conditions.boot_time = hours(1)..hours(1);
            conditions.tasks_invisible_for = seconds(0);
        });
        let compute = world.ports().compute;
        let world = world.clone();
        let change = move |change| match change {
            Change::LoseNextReply => world.inject("ecs:RunTask", 1, muster_sim::Fault::LoseReply),
            Change::SpotShortage(short) => {
                world.set(|conditions| {
                    conditions.outages = short.then_some(Outage::Spot).into_iter().collect()
                });
            }
            Change::VcpuQuota(vcpus) => world.set(|conditions| conditions.vcpu_quota = Some(vcpus)),
        };
        clause(Subject { compute, change: Box::new(change) }).await;
    });
}

fn runner(serial: u64) -> Runner {
    let config = Config::parse("muster.toml", CONFIG).unwrap();
    let pool = &config.pools["linux"];
    Runner {
        name: RunnerNames::new(DEPLOYMENT, FORGE).name(serial, Time(0)),
        serial,
        pool: pool.name.clone(),
        scope: pool.scope_for(&Repo::new("acme/widgets").unwrap()),
        repo_id: None,
        labels: pool.runner_labels.clone(),
        size: pool.size,
        spot: false,
        purpose: Purpose::Job(serial),
        limits: pool.limits,
        reserved_at: Time(0),
        skipped_seconds: 0,
        progress: Lifecycle::default(),
    }
}

impl Subject {
    /// Returns the task's id, or the cause for which the back end declined.
    async fn run(&self, runner: &Runner) -> Result<String, Cause> {
        match self.compute.run(FORGE, runner).await {
            Launch::Started(id) => Ok(id),
            Launch::Declined(cause, _) => Err(cause),
            other => panic!("{other:?}"),
        }
    }

    /// Returns the ids of the listed tasks, except another stack's task that the simulation always lists.
    async fn listed(&self) -> Vec<String> {
        self.compute.list().await.unwrap().into_iter().filter(|id| !id.ends_with("/foreign")).collect()
    }

    async fn describe(&self, id: &str) -> Option<Task> {
        self.compute.describe(&[id.into()]).await.unwrap().pop()
    }

    async fn stop(&self, id: &str) -> Task {
        self.compute.stop(id, "not needed").await.unwrap();
        let stopped =
            eventually(async || self.describe(id).await.filter(|task| task.observation.end.is_some()));
        stopped.await.expect("the task stops")
    }
}

async fn a_runner_gets_one_task_however_often_it_is_asked_for(subject: Subject) {
    let first = subject.run(&runner(1)).await.unwrap();
    assert_eq!(subject.run(&runner(1)).await.as_ref(), Ok(&first));
    let second = subject.run(&runner(2)).await.unwrap();
    assert_eq!(subject.listed().await, [first.clone(), second.clone()]);

    subject.stop(&first).await;
    assert_eq!(subject.run(&runner(1)).await, Ok(first));
    assert_eq!(subject.listed().await, [second]);
}

async fn a_lost_reply_leaves_the_outcome_unknown_until_the_repeat(subject: Subject) {
    (subject.change)(Change::LoseNextReply);
    let outcome = subject.compute.run(FORGE, &runner(1)).await;
    assert!(matches!(outcome, Launch::Unknown(_)), "{outcome:?}");

    let started = subject.listed().await;
    assert_eq!(started, [subject.run(&runner(1)).await.unwrap()]);
}

async fn a_runner_that_was_declined_stays_declined(subject: Subject) {
    let on_spot = |serial| Runner { spot: true, ..runner(serial) };
    (subject.change)(Change::SpotShortage(true));
    assert_eq!(subject.run(&on_spot(1)).await, Err(Cause::NoCapacity));
    subject.run(&runner(2)).await.unwrap();

    (subject.change)(Change::SpotShortage(false));
    assert_eq!(subject.run(&on_spot(1)).await, Err(Cause::NoCapacity));
    subject.run(&on_spot(3)).await.unwrap();
}

async fn a_task_counts_toward_the_quota_until_it_has_stopped(subject: Subject) {
    (subject.change)(Change::VcpuQuota(1));
    let first = subject.run(&runner(1)).await.unwrap();
    assert_eq!(subject.run(&runner(2)).await, Err(Cause::Quota));

    subject.stop(&first).await;
    subject.run(&runner(3)).await.unwrap();
}

async fn a_task_is_described_with_its_owner_and_listed_until_it_is_stopped(subject: Subject) {
    let id = subject.run(&runner(1)).await.unwrap();
    let task = subject.describe(&id).await.unwrap();
    let owner = task.owner.unwrap();
    assert_eq!([owner.forge, owner.pool, owner.runner], [FORGE, "linux", &runner(1).name]);
    assert_eq!((task.phase, task.observation.started_at), (Some(TaskPhase::Pending), None));
    assert!(subject.describe(&format!("{id}0")).await.is_none());

    let task = subject.stop(&id).await;
    assert_eq!(task.phase, Some(TaskPhase::Stopping));
    assert!(task.observation.end.unwrap().detail.contains("not needed"));
    assert!(subject.listed().await.is_empty());
}
