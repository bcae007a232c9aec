//! Runs the two functions, either as engines in this process or as the built binaries under the sandbox's Lambda.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use http::HeaderMap;
use muster::embedded::{self, Embedded};
use muster_aws::Resources;
use muster_engine::ports::transport::Network;
use muster_sandbox::aws::Aws;
use muster_sandbox::aws::lambda::{self, Encoding, Function, Gateway, Slots};
use muster_sandbox::forge::Delivery;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::logs::Capture;
use super::{FORGE, binaries, lock};
use crate::stack::{RECONCILER, Stack, WEBHOOK};

pub struct Functions {
    hosting: Hosting,
    task_events: AtomicBool,
    /// Sleeps that the log shows as unfinished because their invocations were killed.
    killed_asleep: AtomicUsize,
}

/// How often the log says that an invocation began to sleep, and that one woke.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Sleeps {
    begun: usize,
    ended: usize,
}

impl Sleeps {
    fn unfinished(self) -> usize {
        self.begun - self.ended
    }
}

enum Hosting {
    InProcess(Box<InProcess>),
    Built { webhook: Function, reconciler: Arc<Function>, invocations: Mutex<JoinSet<()>> },
}

struct InProcess {
    aws: Arc<Aws>,
    resources: Resources,
    config: PathBuf,
    count: usize,
    logs: Capture,
    running: Mutex<Option<Embedded>>,
}

/// The answer to a delivery.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Reply {
    #[serde(skip)]
    pub status: u16,
    pub decision: String,
    pub reason: String,
    pub job: Option<u64>,
}

impl Reply {
    pub fn new(status: u16, body: &str) -> Self {
        Self { status, ..serde_json::from_str(body).unwrap_or_else(|_| panic!("{status} with {body:?}")) }
    }

    /// Returns the status and the decision, such as `(202, "queued")`.
    pub fn verdict(&self) -> (u16, &str) {
        (self.status, &self.decision)
    }
}

impl Functions {
    pub(super) fn in_process(aws: &Arc<Aws>, resources: &Resources, config: &Path, count: usize) -> Self {
        Self::new(Hosting::InProcess(Box::new(InProcess {
            aws: aws.clone(),
            resources: resources.clone(),
            config: config.into(),
            count,
            logs: Capture::default(),
            running: Mutex::default(),
        })))
    }

    pub(super) fn built(aws: &Aws, stack: &Stack, slots: &Slots) -> Self {
        let function = |id, name| {
            let mut config = stack.function(id, &binaries::function(name), aws);
            config.environment.insert("MUSTER_LOG".into(), "debug".into());
            Function::new(lambda::Config { slots: slots.clone(), ..config }).unwrap()
        };
        Self::new(Hosting::Built {
            webhook: function(WEBHOOK, "muster-webhook"),
            reconciler: Arc::new(function(RECONCILER, "muster-reconciler")),
            invocations: Mutex::default(),
        })
    }

    fn new(hosting: Hosting) -> Self {
        Self { hosting, task_events: AtomicBool::new(true), killed_asleep: AtomicUsize::new(0) }
    }

    /// Returns the answer, or `None` if the function died before it answered.
    pub async fn deliver(&self, delivery: &Delivery) -> Option<Reply> {
        self.post(&format!("/webhook/{FORGE}"), &delivery.headers, &delivery.body).await
    }

    pub async fn post(&self, path: &str, headers: &HeaderMap, body: &[u8]) -> Option<Reply> {
        if let Hosting::InProcess(hosting) = &self.hosting {
            let body = Bytes::copy_from_slice(body);
            let answer = hosting.embedded().deliver(path.into(), headers.clone(), body).await?;
            return Some(Reply::new(answer.status.as_u16(), &answer.body()));
        }
        let headers: Vec<_> = headers.iter().map(|(name, value)| (name, value.to_str().unwrap())).collect();
        self.invoke_webhook(&Gateway::HttpApi.post(path, &headers, body, Encoding::Plain)).await
    }

    /// Gives a gateway's event to the built webhook function.
    pub async fn invoke_webhook(&self, event: &Value) -> Option<Reply> {
        let response = self.lambdas().0.invoke(event).await.result.ok()?;
        let status = u16::deserialize(&response["statusCode"]).unwrap();
        Some(Reply::new(status, response["body"].as_str().unwrap()))
    }

    /// Returns the built webhook and reconciler functions.
    pub fn lambdas(&self) -> (&Function, &Function) {
        let Hosting::Built { webhook, reconciler, .. } = &self.hosting else {
            panic!("this world runs its engines in process: start it with built_functions()")
        };
        (webhook, reconciler)
    }

    pub(super) fn embedded(&self) -> Embedded {
        let Hosting::InProcess(hosting) = &self.hosting else {
            panic!("this world runs the built functions")
        };
        hosting.embedded()
    }

    pub(super) async fn scan(&self) {
        if let Hosting::InProcess(hosting) = &self.hosting {
            return drop(hosting.embedded().scan().await);
        }
        // The function answers only when it has nothing more to wait for, but prints its metrics at once.
        let reports = || self.lambdas().1.output().matches("CloudWatchMetrics").count();
        let before = reports();
        let mut answered = self.invoke_reconciler(json!({ "detail-type": "Scheduled Event", "detail": {} }));
        while reports() == before && (&mut answered).now_or_never().is_none() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    pub(super) fn set_task_events(&self, delivered: bool) {
        self.task_events.store(delivered, Ordering::Relaxed);
    }

    /// Gives the reconciler an "ECS Task State Change", unless those are being lost.
    pub fn task_changed(&self, event: Value) {
        match &self.hosting {
            _ if !self.task_events.load(Ordering::Relaxed) => {}
            Hosting::InProcess(hosting) => hosting.embedded().task_changed(event),
            Hosting::Built { .. } => drop(self.invoke_reconciler(event)),
        }
    }

    /// Gives the reconciler an "Object Created", unless task events are being lost.
    pub(super) fn object_created(&self, event: Value) {
        match &self.hosting {
            _ if !self.task_events.load(Ordering::Relaxed) => {}
            Hosting::InProcess(hosting) => hosting.embedded().invoke(|engine, until| async move {
                engine
                    .report_written(event["detail"]["object"]["key"].as_str().unwrap(), until)
                    .await
                    .unwrap();
            }),
            Hosting::Built { .. } => drop(self.invoke_reconciler(event)),
        }
    }

    fn invoke_reconciler(&self, event: Value) -> tokio::sync::oneshot::Receiver<()> {
        let (answer, answered) = tokio::sync::oneshot::channel();
        if let Hosting::Built { reconciler, invocations, .. } = &self.hosting {
            let reconciler = reconciler.clone();
            lock(invocations).spawn(async move {
                reconciler.invoke_when_free(&event).await;
                answer.send(()).ok();
            });
        }
        answered
    }

    /// Whether every invocation has ended, or has logged that it sleeps until something is due.
    pub(super) fn are_at_rest(&self) -> bool {
        let sleeps = self.sleeps();
        let asleep = sleeps.unfinished().saturating_sub(self.killed_asleep.load(Ordering::Relaxed));
        // The count holds only if no invocation woke or fell asleep while it was taken.
        self.live_invocations() <= asleep && self.sleeps() == sleeps
    }

    fn sleeps(&self) -> Sleeps {
        let log = self.log();
        let count = |message| log.matches(&format!(r#""message":"{message}""#)).count();
        Sleeps { begun: count("sleeping"), ended: count("awake") }
    }

    fn live_invocations(&self) -> usize {
        match &self.hosting {
            Hosting::InProcess(hosting) => hosting.embedded().live_invocations(),
            Hosting::Built { webhook, reconciler, invocations } => {
                let mut invocations = lock(invocations);
                while invocations.try_join_next().is_some() {}
                // `invocations` also has those that have not reached Lambda, and Lambda has those that a test made.
                webhook.live_invocations() + invocations.len().max(reconciler.live_invocations())
            }
        }
    }

    pub(super) fn restart(&self) {
        match &self.hosting {
            Hosting::InProcess(hosting) => lock(&hosting.running).take().iter().for_each(Embedded::kill),
            Hosting::Built { webhook, reconciler, .. } => {
                webhook.kill_all();
                reconciler.kill_all();
            }
        }
        self.killed_asleep.store(self.sleeps().unfinished(), Ordering::Relaxed);
    }

    pub(super) fn log(&self) -> String {
        match &self.hosting {
            Hosting::InProcess(hosting) => hosting.logs.text(),
            Hosting::Built { webhook, reconciler, .. } => webhook.output() + &reconciler.output(),
        }
    }
}

impl InProcess {
    /// Returns the running engines, and starts them cold if there are none.
    fn embedded(&self) -> Embedded {
        let start = || {
            let config = Arc::new(muster::config_file::read(&self.config).unwrap());
            let engine = |_| embedded::engine(&self.aws, &config, &self.resources, Network::loopback());
            self.logs.during(|| Embedded::new((0..self.count).map(engine)))
        };
        lock(&self.running).get_or_insert_with(start).clone()
    }
}
