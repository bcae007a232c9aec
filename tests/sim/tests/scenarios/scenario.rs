//! The set-up and the helpers that all scenarios share. A [`Scenario`] drives one forge of a world.

use std::ops::Deref;
use std::time::Duration;

use bytes::Bytes;
use muster_core::explain::verdict::Verdict;
use muster_core::model::job::Job;
use muster_core::model::records::key;
use muster_core::model::runner::{Cause, Runner};
use muster_core::planner::Wait;
use muster_core::time::{Time, minutes, seconds};
use muster_engine::metrics::Metrics;
use muster_engine::operator::{ForgeStatus, Response, Status, Why};
use muster_sandbox::forge::{Call, Conclusion, Delivery, Forge, JobId, JobState, RunId, RunSpec};
use muster_sim::{Fault, Outage, SimTask, World, simulate};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub const GITHUB: &str = "github";
pub const GITEA: &str = "gitea";
pub const REPO: &str = "acme/widgets";
pub const OTHER_REPO: &str = "acme/gadgets";
pub const LABELS: &[&str] = &["fargate"];

/// The time for the slowest boot, plus a webhook and a launch.
pub const ONE_BOOT: Duration = seconds(70);
/// The longest that a task counts toward its pool's cap after its container has exited.
pub const ONE_STOP: Duration = seconds(47);

pub struct Scenario {
    world: World,
    pub name: &'static str,
}

/// Returns a `muster.toml` with one forge and the pool `linux`. `more` is appended after that pool's keys.
pub fn config(forge: &str, more: &str) -> String {
    let url = if forge == GITEA { "https://git.example.com" } else { "https://github.com" };
    format!(
        "[forges.{forge}]\nkind = '{forge}'\nurl = '{url}'\nrepos = ['acme/*']\n\
         [pools.linux]\nforge = '{forge}'\nlabels = ['fargate']\n{more}"
    )
}

/// Runs the script in a world where [`REPO`] has other people's runners, which Muster must not touch. When
/// the script ends, the world is brought to rest and the referee must have seen no breach. The variable
/// `SEED` picks another seed, and `LOG` shows the engine's log.
pub fn with_config(name: &'static str, config: &str, script: impl AsyncFnOnce(&Scenario)) {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().expect("SEED is a number"));
    println!("on {name}, with seed {seed}");
    simulate(seed, config, async |world| {
        let _log = std::env::var_os("LOG").map(|_| world.show_log());
        world.record_calls();
        world.add_foreign_runners(name, REPO);
        script(&Scenario { world: world.clone(), name }).await;
        world.wind_down();
        assert_eq!(world.settle().await, [], "the referee's verdict");
    });
}

pub fn on(forge: &'static str, more: &str, script: impl AsyncFnOnce(&Scenario)) {
    with_config(forge, &config(forge, more), script);
}

pub fn on_both(more: &str, script: impl AsyncFn(&Scenario)) {
    on(GITHUB, more, &script);
    on(GITEA, more, &script);
}

pub fn reply(status: u16, body: impl Into<Bytes>) -> Fault {
    Fault::Reply(http::Response::builder().status(status).body(body.into()).unwrap())
}

pub fn retry_after(status: u16, seconds: u32) -> Fault {
    let response = http::Response::builder().status(status).header("retry-after", seconds);
    Fault::Reply(response.body("Slow down".into()).unwrap())
}

#[track_caller]
pub fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{text:?} does not say {words:?}");
}

impl Deref for Scenario {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Scenario {
    pub fn on_forge<T>(&self, action: impl FnOnce(&mut Forge) -> T) -> T {
        self.forge(self.name, |forge, _| action(forge))
    }

    pub fn add_repo(&self, repo: &str) {
        self.on_forge(|forge| forge.add_repo(repo));
    }

    pub fn inject_always(&self, needle: &str, fault: Fault) {
        self.inject(needle, usize::MAX, fault);
    }

    pub fn begin_outage(&self, outage: Outage) {
        self.set(|conditions| _ = conditions.outages.insert(outage));
    }

    pub fn end_outages(&self) {
        self.set(|conditions| conditions.outages.clear());
    }

    pub fn start(&self, repo: &str, run: RunSpec) -> Vec<JobId> {
        self.push(self.name, repo, run).1
    }

    pub fn queue_many(&self, count: usize) -> Vec<JobId> {
        self.start(REPO, RunSpec::matrix(count, LABELS))
    }

    pub fn queue_in(&self, repo: &str, labels: &[&str]) -> JobId {
        self.start(repo, RunSpec::matrix(1, labels))[0]
    }

    pub fn queue(&self) -> JobId {
        self.queue_in(REPO, LABELS)
    }

    pub fn run_of(&self, job: JobId) -> RunId {
        self.on_forge(|forge| forge.job(job).unwrap().run)
    }

    pub fn cancel(&self, job: JobId) {
        let run = self.run_of(job);
        self.forge(self.name, |forge, now| forge.cancel(run, now));
    }

    pub fn rerun(&self, run: RunId) -> Vec<JobId> {
        self.forge(self.name, |forge, now| {
            assert!(forge.rerun(run, now));
            forge.run(run).unwrap().jobs.clone()
        })
    }

    pub fn jobs_take(&self, time: Duration) {
        self.set(|conditions| conditions.job_time = time..time);
    }

    pub fn lose_webhooks(&self, lose: bool) {
        self.set(|conditions| conditions.webhooks_dropped = f64::from(lose));
    }

    pub fn hold_webhooks(&self, hold: bool) {
        self.set(|conditions| conditions.hold_webhooks = hold);
    }

    /// Stops the scheduled runs until [`Self::finish`], so that no scan makes up for a fault.
    pub fn stop_schedule(&self) {
        self.set(|conditions| conditions.schedule = false);
    }

    pub async fn deliver_all(&self, deliveries: impl IntoIterator<Item = Delivery>) {
        for delivery in deliveries {
            self.deliver(self.name, &delivery).await.expect("the function answers");
        }
    }

    /// Returns a task whose runner is online and idle, because its job was cancelled while it booted.
    pub async fn spare_runner(&self) -> SimTask {
        let job = self.queue();
        self.pass(seconds(5)).await;
        self.cancel(job);
        let last = || self.tasks().pop().unwrap();
        self.until("the spare is online", ONE_BOOT, |_| last().registration.is_some()).await;
        last()
    }

    pub fn state_of(&self, job: JobId) -> JobState {
        self.on_forge(|forge| forge.job(job).unwrap().state)
    }

    pub async fn starts_within(&self, limit: Duration, jobs: &[JobId]) -> Duration {
        self.until("the jobs start", limit, |_| jobs.iter().all(|job| self.state_of(*job) > JobState::Queued))
            .await
    }

    /// Lets the world come to rest, and asserts that every promise was kept and that these jobs succeeded.
    pub async fn finish(&self, jobs: &[JobId]) {
        self.set(|conditions| conditions.schedule = true);
        assert_eq!(self.settle().await, []);
        for job in jobs {
            assert_eq!(self.state_of(*job), JobState::Done(Conclusion::Success), "job {job}");
        }
    }

    /// Returns the job that each task took, in order of launch.
    pub fn jobs_of_tasks(&self) -> Vec<Option<JobId>> {
        self.tasks().iter().map(|task| task.job).collect()
    }

    pub fn task_of(&self, job: JobId) -> SimTask {
        self.tasks().into_iter().rfind(|task| task.job == Some(job)).expect("the job has started")
    }

    pub fn live_tasks(&self) -> Vec<SimTask> {
        self.tasks().into_iter().filter(|task| !task.is_stopped()).collect()
    }

    pub fn most_tasks_at_once(&self) -> usize {
        let tasks = self.tasks();
        let alive_at = |time| {
            let spans = tasks.iter().map(|task| (task.launched_at, task.stopped_at.map(Time::from)));
            spans.filter(|(from, to)| *from <= time && to.is_none_or(|to| time < to)).count()
        };
        tasks.iter().map(|task| alive_at(task.launched_at)).max().unwrap_or(0)
    }

    pub fn is_registered(&self, task: &SimTask) -> bool {
        self.on_forge(|forge| forge.runners().any(|runner| runner.name == task.runner.name))
    }

    /// Returns the text that identifies a call to register a runner on this forge.
    pub fn registering(&self) -> &'static str {
        if self.name == GITHUB { "/generate-jitconfig" } else { "RunnerService/Register" }
    }

    /// Returns the cause that Muster has recorded for the task's end.
    pub fn cause_of(&self, task: &SimTask) -> Option<Cause> {
        self.record::<Runner>(self.name, &key::runner(&task.runner.name))?.cause()
    }

    pub fn job_record(&self, job: JobId) -> Option<Job> {
        self.record(self.name, &key::job(job))
    }

    pub async fn found_within(&self, limit: Duration, jobs: &[JobId]) {
        self.until("the jobs are found", limit, |_| jobs.iter().all(|job| self.job_record(*job).is_some()))
            .await;
    }

    pub fn paid_run_lists(&self) -> u64 {
        self.on_forge(|forge| forge.usage().of(Call::ListRuns).paid)
    }

    pub async fn first_task_stops_within(&self, limit: Duration) -> Duration {
        self.until("the first task stops", limit, |world| world.tasks()[0].is_stopped()).await
    }

    pub fn wait_of(&self, job: JobId) -> Option<Wait> {
        self.plan(self.name).wait_of(job).cloned()
    }

    /// Returns the metrics of a scheduled run that begins after this call.
    pub async fn next_metrics(&self) -> Metrics {
        self.pass(minutes(2)).await;
        self.metrics().expect("the reconciler reports")
    }

    pub async fn status(&self) -> ForgeStatus {
        let status: Status = self.ask(json!({ "command": "status" })).await;
        status.forges.into_iter().find(|forge| forge.name == self.name).unwrap()
    }

    /// Switches the pool to `position`, which is `running`, `paused` or `draining`.
    pub async fn switch(&self, pool: &str, position: &str) {
        self.ask::<Value>(json!({ "command": "switch", "pool": pool, "to": position })).await;
    }

    /// Returns the verdict of `muster why` on a job on GitHub.
    pub async fn why(&self, job: JobId) -> Verdict {
        let url = format!("https://github.com/{REPO}/actions/runs/{}/job/{job}", self.run_of(job));
        self.ask::<Why>(json!({ "command": "why", "url": url })).await.verdict
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: Value) -> T {
        match self.engine().operate(&request).await {
            Response::Answer(answer) => serde_json::from_value(answer).unwrap(),
            Response::Error(error) => panic!("{error}"),
        }
    }
}
