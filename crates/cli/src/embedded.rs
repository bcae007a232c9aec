//! Muster in one process, on the sandbox's AWS: what `muster local`, `muster demo` and the tests run.
//!
//! [`Embedded`] does what Lambda, API Gateway and EventBridge do for a deployed stack. The engine, the SDK
//! clients, the table and the task definitions are the real ones.

mod account;
mod operator;
mod routes;
pub mod runner;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http::HeaderMap;
use muster_aws::ecs::EcsTask;
use muster_core::time::{Time, seconds};
use muster_engine::metrics::Metrics;
use muster_engine::operator::Request;
use muster_engine::webhook::delivery::Delivery;
use muster_engine::{Answer, Engine};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;
use tracing::Dispatch;
use tracing::instrument::WithSubscriber;

pub use self::account::{credentials, deploy, engine, sdk};
use crate::stack::read_response;

/// How long an invocation goes on starting passes.
const INVOCATION: Duration = seconds(60);

/// Clones share everything. Dropping the last one ends the invocations that are at work.
#[derive(Clone)]
pub struct Embedded(Arc<Instances>);

struct Instances {
    engines: Vec<Arc<Engine>>,
    turn: AtomicUsize,
    invocations: Mutex<JoinSet<()>>,
    logs: Dispatch,
}

impl Embedded {
    /// The engines take turns, as function instances do, and log to the subscriber that is current now.
    pub fn new(engines: impl IntoIterator<Item = Engine>) -> Self {
        Self(Arc::new(Instances {
            engines: engines.into_iter().map(Arc::new).collect(),
            turn: AtomicUsize::new(0),
            invocations: Mutex::default(),
            logs: Dispatch::default(),
        }))
    }

    /// Runs `work` as an invocation on the next engine, with a deadline. The work goes on even if the caller is
    /// dropped.
    pub fn invoke<F>(&self, work: impl FnOnce(Arc<Engine>, Time) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let turn = self.0.turn.fetch_add(1, Ordering::Relaxed);
        let engine = self.0.engines[turn % self.0.engines.len()].clone();
        let until = engine.clock().now() + INVOCATION;
        self.invocations().spawn(work(engine, until).with_subscriber(self.0.logs.clone()));
    }

    /// Answers a delivery, and goes on to plan and launch. Returns `None` if the invocation died before it answered.
    pub async fn deliver(&self, path: String, headers: HeaderMap, body: Bytes) -> Option<Answer> {
        let (reply, answer) = oneshot::channel();
        self.invoke(|engine, until| async move {
            let delivery = Delivery { headers: &headers, body: &body };
            engine.deliver(&path, delivery, until, |answer| drop(reply.send(answer))).await;
        });
        answer.await.ok()
    }

    /// Starts a scan of every forge. The metrics come when the scans are over; launching may go on.
    pub fn scan(&self) -> oneshot::Receiver<Metrics> {
        let (report, metrics) = oneshot::channel();
        self.invoke(|engine, until| async move {
            engine.reconcile_once(until, |metrics| drop(report.send(metrics))).await;
        });
        metrics
    }

    /// Scans now, and then at each interval for ever. Each scan waits for the previous one, because they share one
    /// cache of records and would pile up on a slow machine.
    pub async fn scan_every(&self, interval: Duration) {
        let mut ticks = tokio::time::interval(interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.scan().await.ok();
        }
    }

    /// Takes an "ECS Task State Change" event.
    pub fn task_changed(&self, event: Value) {
        self.invoke(|engine, until| async move {
            let handle = async {
                let task = EcsTask::deserialize(&event["detail"])?.to_task(engine.clock().now());
                anyhow::Ok(engine.task_changed(&task, until).await?)
            };
            if let Err(error) = handle.await {
                tracing::error!(%error, "could not take a task event; the next scan will read the task");
            }
        });
    }

    /// Puts an operator's request to the engine. `T` is the type that the request names.
    pub async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let response = self.operate(json!(request)).await.context("Muster was stopped")?;
        read_response(&serde_json::to_vec(&response)?)
    }

    pub fn live_invocations(&self) -> usize {
        self.invocations().len()
    }

    /// Ends every invocation wherever it is, as a crash would.
    pub fn kill(&self) {
        self.invocations().abort_all();
    }

    fn invocations(&self) -> MutexGuard<'_, JoinSet<()>> {
        let mut invocations = self.0.invocations.lock().unwrap_or_else(PoisonError::into_inner);
        while invocations.try_join_next().is_some() {}
        invocations
    }
}

/// Passes on the events that the stack's EventBridge rule matches.
pub async fn forward_task_events(
    mut events: tokio::sync::mpsc::UnboundedReceiver<Value>,
    mut target: impl FnMut(Value),
) {
    while let Some(event) = events.recv().await {
        if matches!(event["detail"]["lastStatus"].as_str(), Some("RUNNING" | "STOPPED")) {
            target(event);
        }
    }
}
