//! Runs Muster between stand-ins for AWS and a forge, and lets a test act as its users and the outside world.
//!
//! The stack is created from the rendered template. Nothing scans unless a test says so.
//!
//! ```text
//! let world = World::github().pool("max_runners = 60").start();
//! world.set_webhooks(Webhooks::Drop);
//! world.push_matrix(53);
//! world.scan().await;
//! assert_eq!(world.finished().await, Tally::clean(53));
//! ```

pub mod binaries;
mod builder;
mod functions;
mod local;
mod logs;
mod report_events;
mod runners;
mod task_events;
mod webhooks;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use muster::embedded::{self, Embedded};
use muster_aws::Resources;
use muster_core::model::runner::RunnerNames;
use muster_engine::ports::secrets::{App, ForgeSecrets, Secrets};
use muster_sandbox::aws::Aws;
use muster_sandbox::aws::ecs::{Status, Task};
use muster_sandbox::aws::microvms::VmState;
pub use muster_sandbox::forge::AppKey;
use muster_sandbox::forge::{
    Conclusion, Delivery, ForgeServer, JobId, JobState, Kind, RunId, RunSpec, TOKEN, WEBHOOK_SECRET,
};
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::Instant;

pub use self::builder::Builder;
pub use self::functions::{Functions, Reply};
pub use self::local::Local;
pub use self::runners::Runners;
pub use self::webhooks::Webhooks;
use crate::stack::Stack;

pub const KINDS: [Kind; 2] = [Kind::GitHub, Kind::Gitea];
/// The forge's name in the config, whichever kind it is.
pub const FORGE: &str = "forge";
/// The pool that every world has, and its one label.
pub const POOL: &str = "small";
pub const LABEL: &str = "ecs-small";
/// A private repository that every world has.
pub const REPO: &str = "acme/widgets";

const DEADLINE: Duration = Duration::from_secs(120);

/// Dropping a world ends all that runs in it. If a test fails, the end of Muster's log is printed.
pub struct World {
    pub aws: Arc<Aws>,
    pub forge: Arc<ForgeServer>,
    pub stack: Stack,
    pub resources: Resources,
    pub functions: Arc<Functions>,
    task_runner: Arc<runners::TaskRunner>,
    sender: Arc<webhooks::WebhookSender>,
    task_events: Arc<task_events::TaskEvents>,
    background: Mutex<JoinSet<()>>,
    directory: tempfile::TempDir,
}

/// Counts of what the stand-ins hold, which may differ from Muster's records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Jobs that succeeded on a runner which Muster launched.
    pub jobs_run: usize,
    /// Jobs that are queued or running.
    pub jobs_left: usize,
    /// Every task that ECS ever started, and every MicroVM.
    pub tasks: usize,
    pub live_tasks: usize,
    /// The forge's registrations, including other people's.
    pub registrations: usize,
    /// The credentials in the bucket, and the reports of MicroVMs.
    pub credentials: usize,
}

impl Tally {
    /// Returns the tally when `jobs` jobs have run, each on one task, and nothing is left.
    pub fn clean(jobs: usize) -> Self {
        Self { jobs_run: jobs, tasks: jobs, ..Self::default() }
    }
}

impl World {
    pub fn github() -> Builder {
        Self::on(Kind::GitHub)
    }

    pub fn gitea() -> Builder {
        Self::on(Kind::Gitea)
    }

    pub fn on(kind: Kind) -> Builder {
        Builder::new(kind)
    }

    /// Starts a run, whose webhooks are handled as [`Self::set_webhooks`] last said.
    pub fn push(&self, repo: &str, spec: RunSpec) -> RunId {
        self.forge.with(|forge, now| forge.push(repo, spec, now))
    }

    /// Starts a run in [`REPO`] whose jobs ask for [`LABEL`].
    pub fn push_matrix(&self, jobs: usize) -> RunId {
        self.push(REPO, RunSpec::matrix(jobs, &[LABEL]))
    }

    pub fn push_job(&self) -> JobId {
        self.jobs_of(self.push_matrix(1))[0]
    }

    pub fn cancel(&self, run: RunId) {
        self.forge.with(|forge, now| forge.cancel(run, now));
    }

    /// Sets how the forge's webhooks are handled from now on.
    pub fn set_webhooks(&self, handling: Webhooks) {
        self.sender.set(handling);
    }

    /// Returns the deliveries that [`Webhooks::Hold`] has kept since the last call.
    pub fn held_webhooks(&self) -> Vec<Delivery> {
        self.sender.take_held()
    }

    pub async fn deliver(&self, delivery: &Delivery) -> Reply {
        self.functions.deliver(delivery).await.expect("the webhook function answers")
    }

    /// Sets how the tasks that start from now on behave.
    pub fn set_runners(&self, runners: Runners) {
        self.task_runner.set(runners);
    }

    /// Lets every idle task connect and every held job finish. Later tasks run their jobs normally.
    pub fn release(&self) {
        self.task_runner.release();
    }

    /// Sets whether ECS's task events reach Muster, as they do at first.
    pub fn set_task_events(&self, delivered: bool) {
        self.functions.set_task_events(delivered);
    }

    /// Fires the schedule, and returns when its scans are over. Launching may go on.
    pub async fn scan(&self) {
        self.functions.scan().await;
    }

    /// Scans again and again from now on, with `pause` between two scans.
    pub fn keep_scanning(&self, pause: Duration) {
        let functions = self.functions.clone();
        lock(&self.background).spawn(async move {
            loop {
                functions.scan().await;
                tokio::time::sleep(pause).await;
            }
        });
    }

    /// Ends every invocation wherever it is. Later invocations start cold.
    pub fn crash(&self) {
        self.functions.restart();
    }

    /// Deploys an edited config on the same resources. It cannot add a pool, and needs engines in process.
    pub fn redeploy(&self, edit: impl FnOnce(&str) -> String) {
        let path = self.config_path();
        std::fs::write(&path, edit(&std::fs::read_to_string(&path).unwrap())).unwrap();
        self.embedded().kill();
        self.functions.restart();
    }

    pub fn config_path(&self) -> std::path::PathBuf {
        self.directory.path().join("muster.toml")
    }

    /// Replaces the forge's part of the stack's secret.
    pub fn set_secrets(&self, secrets: ForgeSecrets) {
        let json = serde_json::to_string(&Secrets::new([(FORGE.into(), secrets)])).unwrap();
        self.aws.secrets().create(&self.resources.deployment.stack, json.as_str());
    }

    /// Returns the engines that run in this process. A crash or a redeploy replaces them.
    pub fn embedded(&self) -> Embedded {
        self.functions.embedded()
    }

    /// Waits for `condition`, and fails the test if it takes two minutes.
    pub async fn until(&self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        let held = eventually(async || condition(self).then_some(())).await;
        assert!(held.is_some(), "gave up waiting until {what}: {:?}", self.tally());
    }

    /// Waits until no task is about to start, no webhook or task event is on its way, and every invocation has
    /// ended or is sleeping until something is due.
    pub async fn settled(&self) {
        self.until("Muster is at rest", Self::is_at_rest).await;
    }

    /// Checks the sources of invocations before the invocations, so that none can start unnoticed in between.
    fn is_at_rest(&self) -> bool {
        let calls = self.aws.calls().len();
        if self.has_a_task_about_to_start() || !self.sender.is_empty() {
            return false;
        }
        self.task_events.flush();
        // An invocation that ended just now may have started a task.
        self.functions.are_at_rest() && self.aws.calls().len() == calls
    }

    /// Whether a task is about to start. If a test has made booting take time, this does not count its tasks.
    fn has_a_task_about_to_start(&self) -> bool {
        let mut boots_at_once = false;
        self.aws.ecs().configure(|ecs| boots_at_once = ecs.boot_time.is_zero());
        boots_at_once
            && self.tasks().iter().any(|task| matches!(task.status, Status::Provisioning | Status::Pending))
    }

    /// Waits until every job and task is over, and none of Muster's registrations or credentials is left.
    pub async fn finished(&self) -> Tally {
        let runner_names = RunnerNames::new(&self.resources.deployment.id, FORGE);
        let over = |world: &Self| {
            matches!(world.tally(), Tally { jobs_left: 0, live_tasks: 0, credentials: 0, .. })
                && !world.registrations().iter().any(|name| runner_names.owns(name))
        };
        self.until("everything is over", over).await;
        self.settled().await;
        self.until("everything is still over", over).await;
        self.tally()
    }

    pub async fn until_job(&self, job: JobId, state: JobState) {
        self.until(&format!("job {job} is {state:?}"), |world| world.state_of(job) == state).await;
    }

    pub fn jobs_of(&self, run: RunId) -> Vec<JobId> {
        self.forge.with(|forge, _| forge.run(run).expect("a run that was pushed").jobs.clone())
    }

    pub fn state_of(&self, job: JobId) -> JobState {
        self.forge.with(|forge, _| forge.job(job).expect("a job that was pushed").state)
    }

    pub fn jobs_in(&self, state: JobState) -> usize {
        self.forge.with(|forge, _| forge.jobs().filter(|job| job.state == state).count())
    }

    /// Returns every task, oldest first, including those that have stopped.
    pub fn tasks(&self) -> Vec<Task> {
        self.aws.ecs().tasks()
    }

    /// Returns the names of the forge's registrations, in every scope.
    pub fn registrations(&self) -> Vec<String> {
        self.forge.with(|forge, _| forge.runners().map(|runner| runner.name.clone()).collect())
    }

    /// Returns the keys of the bucket's objects.
    pub fn objects(&self) -> Vec<String> {
        self.aws.s3().objects(&self.resources.bucket).unwrap().into_keys().collect()
    }

    /// Fires the schedule until `count` builds have ended and Muster knows how.
    pub async fn build_images(&self, count: usize) {
        let ended = || self.logged("an image is ready").len() + self.logged("an image's build failed").len();
        let built = eventually(async || {
            self.scan().await;
            (ended() >= count).then_some(())
        });
        built.await.expect("the builds end");
    }

    /// Returns the table's items as DynamoDB JSON.
    pub fn items(&self) -> Vec<Value> {
        self.aws.dynamodb().items(&self.resources.table).unwrap()
    }

    /// Returns how many calls AWS has had for an action such as `ecs:RunTask`.
    pub fn calls_of(&self, action: &str) -> usize {
        self.aws.calls().iter().filter(|call| call.access.action == action).count()
    }

    pub fn tally(&self) -> Tally {
        let tasks = self.tasks();
        let vms = self.aws.microvms().vms();
        let launched = |name: &str| {
            tasks.iter().any(|task| task.launch.group.ends_with(name))
                || vms.iter().any(|vm| vm.launch.client_token == name)
        };
        let reports = self.objects().into_iter().filter(|key| key.starts_with("reports/")).count();
        let jobs_run = self.forge.with(|forge, _| {
            let succeeded = forge.jobs().filter(|job| job.state == JobState::Done(Conclusion::Success));
            succeeded.filter(|job| job.runner.as_ref().is_some_and(|(_, name)| launched(name))).count()
        });
        Tally {
            jobs_run,
            jobs_left: self.jobs_in(JobState::Queued) + self.jobs_in(JobState::Running),
            tasks: tasks.len() + vms.len(),
            live_tasks: tasks.iter().filter(|task| task.status != Status::Stopped).count()
                + vms.iter().filter(|vm| vm.state != VmState::Terminated).count(),
            registrations: self.registrations().len(),
            credentials: embedded::credentials(&self.aws, &self.resources, FORGE).unwrap().len() + reports,
        }
    }

    /// Returns everything that the functions have logged.
    pub fn log(&self) -> String {
        self.functions.log()
    }

    /// Returns the log lines that have this message.
    pub fn logged(&self, message: &str) -> Vec<Value> {
        logs::with_message(&self.log(), message)
    }
}

impl Drop for World {
    fn drop(&mut self) {
        logs::show_if_failing(|| self.log());
    }
}

/// Returns the secrets that a new stand-in forge accepts.
pub fn token_secrets() -> ForgeSecrets {
    ForgeSecrets { webhook_secrets: vec![WEBHOOK_SECRET.into()], token: Some(TOKEN.into()), app: None }
}

/// Returns the secrets of an App with this text for its key, and no token.
pub fn app_secrets(private_key: &str) -> ForgeSecrets {
    let app = App { id: AppKey::APP_ID, private_key: private_key.into() };
    ForgeSecrets { app: Some(app), token: None, ..token_secrets() }
}

/// Calls `look` until it finds something, or gives up after two minutes.
pub async fn eventually<T>(mut look: impl AsyncFnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    let mut found = look().await;
    while found.is_none() && started.elapsed() < DEADLINE {
        // The pauses grow, so that a long wait takes little processor time from the work that it waits for.
        let pause = (started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(400));
        tokio::time::sleep(pause).await;
        found = look().await;
    }
    found
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
