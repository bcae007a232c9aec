//! Both back ends pass the same tests, each on its AWS adapter and in the simulation. So the engine can treat them
//! alike, and the simulation matches a deployment.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use muster::embedded;
use muster_core::config::{Config, Pool};
use muster_core::model::image::ImageState;
use muster_core::model::repo::Repo;
use muster_core::model::runner::{Cause, Lifecycle, Purpose, Runner, RunnerNames};
use muster_core::planner::stop::TaskPhase;
use muster_core::time::{Time, hours, seconds};
use muster_e2e::stack::Stack;
use muster_e2e::world::eventually;
use muster_engine::Ports;
use muster_engine::microvm::VmCompute;
use muster_engine::ports::compute::{Compute, Launch, Task};
use muster_engine::ports::transport::Network;
use muster_sandbox::aws::microvms::{Guest, Recipe, VmHost};
use muster_sandbox::aws::{Aws, host};
use muster_sandbox::faults::Fault;
use muster_sim::{DEPLOYMENT, Outage, simulate};
use serde_json::{Value, json};

const FORGE: &str = "github";
const IMAGE: &str = "muster_image";
const CONFIG: &str = r#"
    forges.github = { kind = "github", repos = ["acme/*"] }
    pools.containers = { labels = ["fargate"], cpu = 1 }
    pools.microvms = { labels = ["docker"], cpu = 1, docker = true }
"#;

enum Change {
    LoseNextReply,
    SpotShortage(bool),
    /// The account has room for one runner.
    SmallQuota,
    /// The tasks that are launched from now on never start.
    HoldBoots,
}

/// A back end whose tasks are visible at once.
struct Subject {
    pool: Pool,
    ports: Ports,
    /// The runners whose credentials have been stored.
    prepared: Mutex<BTreeSet<String>>,
    change: Box<dyn Fn(Change)>,
}

macro_rules! contract_for {
    ($pool:ident $(, $own_clause:ident)*) => {
        mod $pool {
            use super::*;

            fn on_aws() -> Subject {
                super::on_aws(stringify!($pool))
            }

            fn in_the_simulation(clause: impl AsyncFnOnce(Subject)) {
                super::in_the_simulation(stringify!($pool), clause);
            }

            for_both!(
                on_aws,
                in_the_simulation,
                a_runner_gets_one_task_however_often_it_is_asked_for,
                a_lost_reply_leaves_the_outcome_unknown_until_the_repeat,
                a_task_counts_toward_the_quota_until_it_has_stopped,
                a_task_is_described_with_its_owner_until_and_after_it_is_stopped,
                $($own_clause),*
            );
        }
    };
}

contract_for!(containers, a_runner_that_was_declined_on_spot_stays_declined);
contract_for!(microvms);

/// A host whose VMs write their id in their report, unless they are held, and do nothing more.
struct Reporting {
    is_held: bool,
}

#[async_trait]
impl VmHost for Reporting {
    async fn build(&self, _recipe: Arc<Recipe>) -> Result<(), String> {
        Ok(())
    }

    async fn run(&self, guest: Guest) -> Result<(), String> {
        let payload: Value = serde_json::from_str(&guest.payload.unwrap()).unwrap();
        if !self.is_held {
            let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
            let request = client.put(payload["report"].as_str().unwrap()).json(&json!({"vm": guest.vm_id}));
            request
                .header("authorization", "AWS4-HMAC-SHA256 Credential=guest/, Signature=")
                .send()
                .await
                .unwrap();
        }
        guest.termination.received().await;
        Ok(())
    }
}

fn on_aws(pool: &str) -> Subject {
    let aws = Aws::start(host::idle());
    aws.ecs().configure(|ecs| ecs.boot_time = hours(1));
    aws.microvms().set_host(Arc::new(Reporting { is_held: false }));
    let directory = tempfile::tempdir().unwrap();
    let stack = Stack::from_config(CONFIG, directory.path(), &aws);
    let ports = stack.resources().ports(&stack.config, &embedded::sdk(&aws), Network::loopback());
    let action = if stack.config.pools[pool].is_microvm() { "lambda:RunMicrovm" } else { "ecs:RunTask" };
    Subject::new(pool, ports, move |change| {
        // The stack holds the archive that an image is built from.
        let _ = &stack;
        match change {
            Change::LoseNextReply => aws.faults().inject(action, 1, Fault::LoseReply),
            Change::SpotShortage(short) => aws.ecs().configure(|ecs| ecs.spot_shortage = short),
            Change::SmallQuota => {
                aws.ecs().configure(|ecs| ecs.vcpu_quota = Some(1));
                aws.microvms().configure(|microvms| microvms.memory_quota_mib = 2048);
            }
            Change::HoldBoots => aws.microvms().set_host(Arc::new(Reporting { is_held: true })),
        }
    })
}

fn in_the_simulation(pool: &str, clause: impl AsyncFnOnce(Subject)) {
    simulate(1, CONFIG, async |world| {
        world.set(|conditions| {
            conditions.schedule = false;
            conditions.events_lost = 1.0;
            conditions.boot_time = hours(1)..hours(1);
            conditions.build_time = seconds(1)..seconds(1);
            conditions.tasks_invisible_for = seconds(0);
        });
        let action =
            if world.config().pools[pool].is_microvm() { "lambda:RunMicrovm" } else { "ecs:RunTask" };
        let (ports, world) = (world.ports(), world.clone());
        let change = move |change| match change {
            Change::LoseNextReply => world.inject(action, 1, muster_sim::Fault::LoseReply),
            Change::SpotShortage(short) => {
                world.set(|conditions| {
                    conditions.outages = short.then_some(Outage::Spot).into_iter().collect()
                });
            }
            Change::SmallQuota => world.set(|conditions| {
                conditions.vcpu_quota = Some(1);
                conditions.memory_quota_mib = Some(2048);
            }),
            Change::HoldBoots => world.set(|conditions| conditions.vm_boot_time = hours(1)..hours(1)),
        };
        clause(Subject::new(pool, ports, change)).await;
    });
}

impl Subject {
    fn new(pool: &str, ports: Ports, change: impl Fn(Change) + 'static) -> Self {
        let pool = Config::parse("muster.toml", CONFIG).unwrap().pools[pool].clone();
        Self { pool, ports, prepared: Mutex::default(), change: Box::new(change) }
    }

    fn compute(&self) -> Arc<dyn Compute> {
        if self.pool.is_microvm() {
            Arc::new(VmCompute::new(FORGE, &self.ports))
        } else {
            self.ports.compute.clone()
        }
    }

    fn runner(&self, serial: u64) -> Runner {
        let pool = &self.pool;
        Runner {
            name: RunnerNames::new(DEPLOYMENT, FORGE).name(serial, Time(0)),
            serial,
            pool: pool.name.clone(),
            scope: pool.scope_for(&Repo::new("acme/widgets").unwrap()),
            repo_id: None,
            labels: pool.runner_labels.clone(),
            size: pool.size,
            spot: false,
            image: pool.is_microvm().then(|| IMAGE.into()),
            purpose: Purpose::Job(serial),
            limits: pool.limits,
            reserved_at: Time(0),
            skipped_seconds: 0,
            progress: Lifecycle::default(),
        }
    }

    /// Asks for the runner's task. A MicroVM first gets its image and its credential, as it does from the engine.
    async fn launch(&self, runner: &Runner) -> Launch {
        if runner.is_microvm() && self.prepared.lock().unwrap().insert(runner.name.clone()) {
            self.build_image().await;
            VmCompute::new(FORGE, &self.ports).store_credential(runner, &BTreeMap::new()).await.unwrap();
        }
        self.compute().run(FORGE, runner).await
    }

    async fn build_image(&self) {
        let Ports { image_builder, bucket, .. } = &self.ports;
        if image_builder.state(IMAGE).await.unwrap() == ImageState::Missing {
            bucket.put("images/context.zip", image_builder.context(&self.pool).unwrap()).await.unwrap();
            image_builder.build(&self.pool, IMAGE, "images/context.zip").await;
        }
        let is_ready =
            async || (image_builder.state(IMAGE).await.unwrap() == ImageState::Ready).then_some(());
        eventually(is_ready).await.expect("the image is built");
    }

    /// Returns the task's id, or the cause for which the back end started none.
    async fn run(&self, runner: &Runner) -> Result<String, Cause> {
        match self.launch(runner).await {
            Launch::Started(id) => Ok(id),
            Launch::Declined(cause, _) | Launch::Refused(cause, _) => Err(cause),
            other => panic!("{other:?}"),
        }
    }

    /// Waits until `count` tasks are listed, beside another stack's task that the simulation always lists.
    async fn listed(&self, count: usize) -> Vec<String> {
        let listed = eventually(async || {
            let mut ids = self.compute().list().await.unwrap();
            ids.retain(|id| !id.ends_with("/foreign"));
            (ids.len() == count).then_some(ids)
        });
        listed.await.expect("that many tasks are listed")
    }

    async fn describe(&self, id: &str) -> Option<Task> {
        self.compute().describe(&[id.into()]).await.unwrap().pop()
    }

    async fn stop(&self, id: &str) -> Task {
        self.compute().stop(id, "not needed").await.unwrap();
        let stopped =
            eventually(async || self.describe(id).await.filter(|task| task.observation.end.is_some()));
        stopped.await.expect("the task stops")
    }
}

async fn a_runner_gets_one_task_however_often_it_is_asked_for(subject: Subject) {
    let first = subject.run(&subject.runner(1)).await.unwrap();
    assert_eq!(subject.run(&subject.runner(1)).await.as_ref(), Ok(&first));
    let second = subject.run(&subject.runner(2)).await.unwrap();
    assert_eq!(subject.listed(2).await, [first.clone(), second.clone()]);

    subject.stop(&first).await;
    assert_eq!(subject.run(&subject.runner(1)).await, Ok(first));
    assert_eq!(subject.listed(1).await, [second]);
}

async fn a_lost_reply_leaves_the_outcome_unknown_until_the_repeat(subject: Subject) {
    (subject.change)(Change::LoseNextReply);
    let outcome = subject.launch(&subject.runner(1)).await;
    assert!(matches!(outcome, Launch::Unknown(_)), "{outcome:?}");

    let started = subject.listed(1).await;
    assert_eq!(started, [subject.run(&subject.runner(1)).await.unwrap()]);
}

async fn a_runner_that_was_declined_on_spot_stays_declined(subject: Subject) {
    let on_spot = |serial| Runner { spot: true, ..subject.runner(serial) };
    let is_declined = |launch| matches!(launch, Launch::Declined(Cause::NoCapacity, _));
    (subject.change)(Change::SpotShortage(true));
    assert!(is_declined(subject.launch(&on_spot(1)).await));
    subject.run(&subject.runner(2)).await.unwrap();

    (subject.change)(Change::SpotShortage(false));
    assert!(is_declined(subject.launch(&on_spot(1)).await));
    subject.run(&on_spot(3)).await.unwrap();
}

async fn a_task_counts_toward_the_quota_until_it_has_stopped(subject: Subject) {
    (subject.change)(Change::SmallQuota);
    let first = subject.run(&subject.runner(1)).await.unwrap();
    assert_eq!(subject.run(&subject.runner(2)).await, Err(Cause::Quota));

    subject.stop(&first).await;
    subject.run(&subject.runner(3)).await.unwrap();
}

async fn a_task_is_described_with_its_owner_until_and_after_it_is_stopped(subject: Subject) {
    (subject.change)(Change::HoldBoots);
    let runner = subject.runner(1);
    let id = subject.run(&runner).await.unwrap();
    let task = subject.describe(&id).await.unwrap();
    let owner = task.owner.unwrap();
    assert_eq!([owner.forge, owner.pool, owner.runner], [FORGE, &runner.pool, &runner.name]);
    assert_eq!(owner.image, runner.image);
    assert_eq!((task.phase, task.observation.started_at), (Some(TaskPhase::Pending), None));
    assert!(subject.describe(&format!("{id}0")).await.is_none());

    let task = subject.stop(&id).await;
    assert_eq!(task.phase, Some(TaskPhase::Stopping));
    assert!(task.observation.end.unwrap().detail.contains("not needed"));
    subject.listed(0).await;
}
