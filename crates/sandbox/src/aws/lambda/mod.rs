//! This stand-in for Lambda runs a built function as real processes, through the Runtime API.

mod events;
mod instance;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Context;
use bytes::Bytes;
use serde_json::Value;
use tempfile::TempDir;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};

pub use self::events::{Encoding, Gateway};
use self::instance::Instance;
use super::lock;

const MAX_PAYLOAD: usize = 6 << 20;
const LOG: &str = "output.log";

#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    pub program: PathBuf,
    pub arguments: Vec<String>,
    /// The function gets these variables beside `PATH`, `HOME` and the variables that Lambda sets.
    pub environment: BTreeMap<String, String>,
    pub timeout: Duration,
    /// The account's concurrency limit. Functions of the same account need clones of the same `Slots`.
    pub slots: Slots,
    /// The memory size that the function is told. It is not enforced.
    pub memory_mb: u32,
}

impl Config {
    pub fn new(name: &str, program: impl Into<PathBuf>) -> Self {
        Self {
            name: name.to_owned(),
            program: program.into(),
            arguments: Vec::new(),
            environment: BTreeMap::new(),
            timeout: Duration::from_secs(30),
            slots: Slots::default(),
            memory_mb: 128,
        }
    }
}

/// An account's limit on concurrent executions. An instance holds a slot until it asks for its next event.
#[derive(Clone, Debug)]
pub struct Slots(Arc<Semaphore>);

impl Slots {
    pub fn new(count: usize) -> Self {
        Self(Arc::new(Semaphore::new(count)))
    }
}

/// The default is the limit of a new AWS account.
impl Default for Slots {
    fn default() -> Self {
        Self::new(10)
    }
}

#[derive(Debug)]
pub struct Invocation {
    pub result: Result<Value, Failure>,
    /// The time until the function answered. It includes a cold start, but not a wait for a free slot.
    pub elapsed: Duration,
    pub cold_start: bool,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    /// The function reported an error, either for the invocation or while it was starting.
    #[error("the function reported {0}")]
    Error(Value),
    #[error("the function timed out")]
    TimedOut,
    #[error("the function exited with code {0}")]
    Exited(i32),
    #[error("the function was killed")]
    Killed,
    /// Every slot of the account was taken. Lambda answers 429, and the function never sees the event.
    #[error("Rate Exceeded.")]
    Throttled,
    /// The invocation could not be carried out, for this reason.
    #[error("{0}")]
    Refused(String),
}

/// A deployed function. Dropping it kills its instances.
pub struct Function(Arc<Fleet>);

struct Fleet {
    config: Config,
    directory: TempDir,
    log: File,
    frozen: Mutex<Vec<Instance>>,
    busy: watch::Sender<usize>,
    kill: watch::Sender<()>,
    cold_starts: AtomicUsize,
    peak_rss: AtomicU64,
}

impl Function {
    /// Deploys a function. No process starts until the first invocation.
    pub fn new(config: Config) -> anyhow::Result<Self> {
        let directory = tempfile::tempdir().context("could not create the function's directory")?;
        let log = File::options().create(true).append(true).open(directory.path().join(LOG));
        Ok(Self(Arc::new(Fleet {
            config,
            directory,
            log: log.context("could not create the function's log")?,
            frozen: Mutex::default(),
            busy: watch::Sender::new(0),
            kill: watch::Sender::new(()),
            cold_starts: AtomicUsize::new(0),
            peak_rss: AtomicU64::new(0),
        })))
    }

    /// Invokes the function synchronously, as API Gateway does, and returns once it has answered. The call is
    /// refused if no slot is free. The instance stays busy until it asks for the next event.
    pub async fn invoke(&self, payload: &Value) -> Invocation {
        match Turn::take(&self.0) {
            Some(turn) => self.run(turn, payload).await,
            None => failed(Failure::Throttled),
        }
    }

    /// Invokes the function once a slot is free, as Lambda does with an asynchronous event from EventBridge.
    pub async fn invoke_when_free(&self, payload: &Value) -> Invocation {
        self.run(Turn::wait(&self.0).await, payload).await
    }

    async fn run(&self, turn: Turn, payload: &Value) -> Invocation {
        let payload = Bytes::from(payload.to_string());
        if payload.len() > MAX_PAYLOAD {
            return refused("the payload is larger than 6 MB".into());
        }
        let started = Instant::now();
        let (instance, cold_start) = match self.0.instance() {
            Ok(found) => found,
            Err(error) => {
                return refused(format!("could not run {}: {error}", self.0.config.program.display()));
            }
        };
        let (answer, answered) = oneshot::channel();
        tokio::spawn(turn.serve(instance, payload, answer));
        let (result, at) = answered.await.unwrap_or_else(|_| (Err(Failure::Killed), Instant::now()));
        Invocation { result, elapsed: at - started, cold_start }
    }

    /// Waits until no invocation is waiting or running.
    pub async fn idle(&self) {
        let _ = self.0.busy.subscribe().wait_for(|&busy| busy == 0).await;
    }

    /// Counts the invocations that are waiting or running.
    pub fn live_invocations(&self) -> usize {
        *self.0.busy.borrow()
    }

    /// Kills every instance, busy or idle. The next invocation is a cold start.
    pub fn kill_all(&self) {
        let mut frozen = lock(&self.0.frozen);
        self.0.kill.send_replace(());
        frozen.clear();
    }

    /// Returns what all instances have written to stdout and stderr.
    pub fn output(&self) -> String {
        let output = std::fs::read(self.0.directory.path().join(LOG)).expect("the function's log has gone");
        String::from_utf8_lossy(&output).into_owned()
    }

    pub fn cold_starts(&self) -> usize {
        self.0.cold_starts.load(Ordering::Relaxed)
    }

    /// Returns the peak memory of any instance in bytes, read after each invocation. Only Linux reports it.
    pub fn peak_rss(&self) -> Option<u64> {
        Some(self.0.peak_rss.load(Ordering::Relaxed)).filter(|&bytes| bytes > 0)
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        self.kill_all();
    }
}

fn refused(reason: String) -> Invocation {
    failed(Failure::Refused(reason))
}

fn failed(failure: Failure) -> Invocation {
    Invocation { result: Err(failure), elapsed: Duration::ZERO, cold_start: false }
}

impl Fleet {
    /// Returns the most recently used idle instance, or else a new one, and whether the instance is new.
    fn instance(&self) -> std::io::Result<(Instance, bool)> {
        if let Some(instance) = lock(&self.frozen).pop() {
            return Ok((instance, false));
        }
        let instance = Instance::start(&self.config, self.directory.path(), &self.log)?;
        self.cold_starts.fetch_add(1, Ordering::Relaxed);
        Ok((instance, true))
    }
}

/// One invocation's claim on a slot, which lasts from its arrival until its instance is free again.
struct Turn {
    fleet: Arc<Fleet>,
    killed: watch::Receiver<()>,
    slot: Option<OwnedSemaphorePermit>,
}

impl Turn {
    fn new(fleet: &Arc<Fleet>, slot: Option<OwnedSemaphorePermit>) -> Self {
        fleet.busy.send_modify(|busy| *busy += 1);
        Self { fleet: fleet.clone(), killed: fleet.kill.subscribe(), slot }
    }

    fn take(fleet: &Arc<Fleet>) -> Option<Self> {
        let slot = fleet.config.slots.0.clone().try_acquire_owned().ok()?;
        Some(Self::new(fleet, Some(slot)))
    }

    async fn wait(fleet: &Arc<Fleet>) -> Self {
        let mut turn = Self::new(fleet, None);
        turn.slot = fleet.config.slots.0.clone().acquire_owned().await.ok();
        turn.killed.mark_unchanged();
        turn
    }

    async fn serve(mut self, mut instance: Instance, payload: Bytes, answer: instance::Answer) {
        let mut answer = Some(answer);
        let ended = tokio::select! {
            biased;
            _ = self.killed.changed() => Err(Failure::Killed),
            ended = instance.serve(&self.fleet.config, payload, &mut answer) => ended,
        };
        self.fleet.peak_rss.fetch_max(instance.peak_rss().unwrap_or(0), Ordering::Relaxed);
        let mut frozen = lock(&self.fleet.frozen);
        match (ended, answer) {
            (Ok(()), _) if matches!(self.killed.has_changed(), Ok(false)) => frozen.push(instance),
            (Err(failure), Some(answer)) => drop(answer.send((Err(failure), Instant::now()))),
            _ => {}
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // The slot is released first, so that a caller of `idle` finds it free.
        self.slot = None;
        self.fleet.busy.send_modify(|busy| *busy -= 1);
    }
}
