//! The methods with which a script changes and inspects the world. Their closures must not use the world.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use muster_aws::ecs::EcsTask;
use muster_core::config::{Config, Pool};
use muster_core::model::image::Images;
use muster_core::model::ledger::Ledger;
use muster_core::model::records::{Item, Kind, Records, key};
use muster_core::model::runner::RunnerNames;
use muster_core::planner::{Input, Plan, plan};
use muster_core::time::{Time, hours, minutes, seconds};
use muster_engine::metrics::Metrics;
use muster_engine::ports::store::Store;
use muster_engine::{Answer, Ports};
use muster_sandbox::forge::{Delivery, Forge, JobId, RepoId, RunId, RunSpec};

use crate::forges::{self, Site};
use crate::link::Link;
use crate::referee::{self, Rules};
use crate::{Breach, Conditions, DEPLOYMENT, Fault, Figures, Misbehaviour, SimImage, SimTask, World};

/// Picks one of a forge's sets of repositories.
type RepoSet = fn(&mut Site) -> &mut BTreeSet<RepoId>;

const SETTLES_WITHIN: Duration = hours(3);

impl World {
    pub async fn pass(&self, time: Duration) {
        tokio::time::sleep(time).await;
    }

    /// Checks the condition each second, and returns how long it took to hold. Panics after `limit`.
    pub async fn until(&self, what: &str, limit: Duration, mut holds: impl FnMut(&Self) -> bool) -> Duration {
        let since = self.now();
        while !holds(self) {
            assert!(self.now() < since + limit, "not within {limit:?}: {what}");
            self.pass(seconds(1)).await;
        }
        self.now().since(since)
    }

    pub fn set(&self, change: impl FnOnce(&mut Conditions)) {
        change(&mut self.state().conditions);
    }

    /// Injects `fault` into the next `times` calls whose description contains `needle`. Examples are `GET
    /// https://api.github.com/...`, `ecs:RunTask POOL`, `s3:PutObject KEY`, `dynamodb:PutItem ledger`.
    pub fn inject(&self, needle: &str, times: usize, fault: Fault) {
        self.state().injected.inject(needle, times, fault);
    }

    /// Begins a new list for [`Self::calls`].
    pub fn record_calls(&self) {
        self.state().calls = Some(Vec::new());
    }

    /// Returns the arrival time of each call whose description contains `needle`.
    pub fn calls(&self, needle: &str) -> Vec<Time> {
        let state = self.state();
        let calls = state.calls.as_ref().expect("record_calls comes first");
        calls.iter().filter(|(_, call)| call.contains(needle)).map(|(at, _)| *at).collect()
    }

    /// Makes the next `tasks` tasks misbehave, after those that earlier calls have asked for.
    pub fn misbehave(&self, tasks: usize, misbehaviour: Misbehaviour) {
        self.state().misbehaviours.next.push_back((tasks, misbehaviour));
    }

    /// Makes every new task whose runner is registered in `repo` misbehave. Passing `None` ends the fault.
    pub fn misbehave_in(&self, repo: &str, misbehaviour: Option<Misbehaviour>) {
        let lasting = &mut self.state().misbehaviours.lasting;
        match misbehaviour {
            Some(misbehaviour) => lasting.insert(repo.into(), misbehaviour),
            None => lasting.remove(repo),
        };
    }

    /// Sets whether calls that list the repository's runs and jobs go unanswered.
    pub fn hang_lists(&self, forge: &str, repo: &str, hang: bool) {
        self.set_membership(forge, repo, hang, |site| &mut site.hanging_lists);
    }

    /// Sets whether the repository's jobs that begin to wait for approval are left unapproved.
    pub fn ignore_approvals(&self, forge: &str, repo: &str, ignore: bool) {
        self.set_membership(forge, repo, ignore, |site| &mut site.unattended);
    }

    fn set_membership(&self, forge: &str, repo: &str, is_member: bool, set: RepoSet) {
        let mut state = self.state();
        let site = state.site_named(forge);
        let site = &mut state.sites[site];
        let repo = site.forge.repo_id(repo);
        if is_member {
            set(site).insert(repo);
        } else {
            set(site).remove(&repo);
        }
    }

    /// Steps the clock of every engine instance, including warm ones. ECS and the forges keep the true time.
    pub fn step_clock(&self, by: jiff::SignedDuration) {
        self.engine_clock.step(by);
    }

    /// Cancels the faults from [`Self::inject`] and [`Self::misbehave`] that have not happened yet.
    pub fn heal(&self) {
        let mut state = self.state();
        state.injected.clear();
        state.misbehaviours.next.clear();
    }

    /// Resets the conditions, ends call and task faults, and cancels all live runs, so the world can settle.
    pub fn wind_down(&self) {
        self.heal();
        let mut state = self.state();
        state.conditions = Conditions { deadline: state.conditions.deadline, ..Conditions::default() };
        state.misbehaviours.lasting.clear();
        state.sites.iter_mut().for_each(|site| site.hanging_lists.clear());
        drop(state);
        for name in self.config().forges.keys() {
            self.forge(name, |forge, now| {
                let live = forge.jobs().filter(|job| job.state.conclusion().is_none());
                let runs: BTreeSet<_> = live.map(|job| job.run).collect();
                runs.into_iter().for_each(|run| forge.cancel(run, now));
            });
        }
    }

    /// Runs `action` on a forge, then sends the resulting webhooks and wakes the runners that are affected.
    pub fn forge<T>(&self, forge: &str, action: impl FnOnce(&mut Forge, Timestamp) -> T) -> T {
        let site = self.state().site_named(forge);
        let result = self.act(site, action);
        let state = self.state();
        let site = &state.sites[site];
        let deleted = site.connected.iter().filter(|(id, _)| site.forge.runner(**id).is_none());
        deleted.for_each(|(_, task)| state.cluster.tasks[task].wakeup.notify_one());
        result
    }

    /// Starts a run, and returns its id and the ids of its jobs.
    pub fn push(&self, forge: &str, repo: &str, spec: RunSpec) -> (RunId, Vec<JobId>) {
        self.forge(forge, |forge, now| {
            let run = forge.push(repo, spec, now);
            (run, forge.run(run).map(|run| run.jobs.clone()).unwrap_or_default())
        })
    }

    /// Sends the `push` webhook that pre-warming listens to.
    pub fn announce_push(&self, forge: &str, repo: &str, branch: &str) {
        let git_ref = format!("refs/heads/{branch}");
        let mut state = self.state();
        let site = state.site_named(forge);
        let forge = &state.sites[site].forge;
        let repo = forge.repo(forge.repo_id(repo));
        let body = serde_json::json!({
            "ref": git_ref,
            "after": format!("{:040x}", fastrand::u64(1..)),
            "repository": { "id": repo.id, "full_name": repo.full_name, "private": repo.private },
        })
        .to_string();
        let repo = repo.id;
        referee::note_push(&mut state, site, repo, git_ref);
        forges::send_webhook(&mut state, site, Delivery::signed("push", body));
    }

    /// Sets how long this job takes, if it has not started yet.
    pub fn set_job_time(&self, forge: &str, job: JobId, time: Duration) {
        let mut state = self.state();
        let site = state.site_named(forge);
        state.sites[site].job_times.insert(job, time);
    }

    /// Makes Muster call this GitHub forge as an App that is installed on `owner`.
    pub fn use_app(&self, forge: &str, owner: &str) {
        let mut state = self.state();
        let site = state.site_named(forge);
        state.secrets.forges.entry(forge.into()).or_default().app =
            Some(state.sites[site].install_app(owner));
        state.functions.retire_instances();
    }

    /// Makes a repository with two offline runners that are not ours: a person's, and another Muster stack's.
    pub fn add_foreign_runners(&self, forge: &str, repo: &str) {
        let other_stacks = RunnerNames::new("another stack", forge).name(1, self.now());
        self.forge(forge, |forge, _| {
            forge.add_repo(repo);
            for name in ["build-box", &other_stacks] {
                forge.add_runner(repo, name, &["self-hosted", "fargate"]);
            }
        });
    }

    /// Deploys another config with the same forges. Invocations under way finish with the old one.
    pub fn deploy(&self, config: &str) {
        let mut state = self.state();
        state.config = crate::world::parse(config);
        let rules = Rules::new(&state.config, config);
        referee::adopt_rules(&mut state, rules);
        state.functions.retire_instances();
    }

    /// Removes and returns the webhooks that [`Conditions::hold_webhooks`] has held back.
    pub fn take_held(&self, forge: &str) -> Vec<Delivery> {
        let mut state = self.state();
        let site = state.site_named(forge);
        std::mem::take(&mut state.sites[site].held)
    }

    /// Delivers a webhook and returns the answer, if one comes. The function launches after it has answered.
    pub async fn deliver(&self, forge: &str, delivery: &Delivery) -> Option<Answer> {
        let (reply, answer) = tokio::sync::oneshot::channel();
        let world = self.clone();
        let forge = forge.to_owned();
        let delivery = delivery.clone();
        tokio::spawn(async move { world.invoke_webhook(&forge, delivery, Some(reply)).await });
        answer.await.ok()
    }

    /// Puts something, such as a meter, between the table and each instance that starts from now on.
    pub fn wrap_store(&self, wrap: impl Fn(Arc<dyn Store>) -> Arc<dyn Store> + Send + Sync + 'static) {
        self.state().wrap_store = Arc::new(wrap);
    }

    /// Returns the simulated services, as a new function instance would see them.
    pub fn ports(&self) -> Ports {
        Link::new(self).ports()
    }

    pub fn config(&self) -> Arc<Config> {
        self.state().config.clone()
    }

    /// Returns the tasks in order of launch.
    pub fn tasks(&self) -> Vec<SimTask> {
        self.state().cluster.tasks.values().cloned().collect()
    }

    /// Returns the account's MicroVM images with their names, oldest first.
    pub fn images(&self) -> Vec<(String, SimImage)> {
        let mut images = Vec::from_iter(self.state().images.all.clone());
        images.sort_by_key(|(_, image)| image.created_at);
        images
    }

    /// Waits until Muster has an image for each pool of MicroVMs.
    pub async fn until_images_are_ready(&self) {
        let config = self.config();
        let has_image = |pool: &Pool| {
            self.record::<Images>(&pool.forge, key::IMAGES)
                .is_some_and(|images| images.usable(pool).is_some())
        };
        let are_ready = |_: &_| config.pools.values().filter(|pool| pool.is_microvm()).all(has_image);
        self.until("the images are ready", hours(1), are_ready).await;
    }

    /// Returns the task as ECS's events describe it.
    pub fn describe(&self, task: &SimTask) -> EcsTask {
        crate::ecs::ecs_task(&self.state(), task)
    }

    /// Returns the record under one of [`muster_core::model::records::key`]'s keys.
    pub fn record<T: Kind>(&self, forge: &str, key: &str) -> Option<T> {
        self.state().partition(forge).get(key)?.value.clone().try_into().ok()
    }

    /// Returns every record of the forge, in no particular order.
    pub fn records(&self, forge: &str) -> Vec<Item> {
        self.state().partition(forge).items().cloned().collect()
    }

    /// Deletes all of the forge's records, as replacing the table would.
    pub fn lose_records(&self, forge: &str) {
        let mut state = self.state();
        *state.partition(forge) = Default::default();
        let site = state.site_named(forge);
        for task in state.cluster.tasks.values_mut().filter(|task| task.site == site) {
            task.is_doubtful = true;
        }
        // A new table takes a deployment, so an instance that is at work now is not used again either.
        state.config = Arc::new(Config::clone(&state.config));
        state.functions.retire_instances();
    }

    /// Runs the planner on the live records. The plan gives each job's reason to wait.
    pub fn plan(&self, forge: &str) -> Plan {
        let config = self.config();
        let mut records = Records::default();
        self.state().partition(forge).live().for_each(|item| records.absorb(item.clone()));
        plan(Input {
            config: &config,
            forge: &config.forges[forge],
            runner_names: &RunnerNames::new(DEPLOYMENT, forge),
            records: &records,
            ledger: &self.record::<Ledger>(forge, key::LEDGER).unwrap_or_default(),
            spent_elsewhere: 0.0,
            now: self.engine_clock.now(),
        })
    }

    /// Returns the metrics that the reconciler last reported.
    pub fn metrics(&self) -> Option<Metrics> {
        self.state().metrics.clone()
    }

    pub fn figures(&self) -> Figures {
        self.state().figures.clone()
    }

    /// Drops old tasks and records, as ECS and the table's TTL do, so that a long run's memory stays bounded.
    pub fn expire_old_data(&self) {
        let mut state = self.state();
        let now = self.now();
        state.cluster.forget_expired(now.timestamp());
        state.table.values_mut().for_each(|partition| partition.expire(now - hours(24)));
    }

    /// Lets the jobs finish and Muster tidy up, and returns every breach since the world began. Whatever is
    /// left after three hours is a breach too.
    pub async fn settle(&self) -> Vec<Breach> {
        let deadline = self.now() + SETTLES_WITHIN;
        while self.now() < deadline && !referee::unfinished(&self.state()).is_empty() {
            self.pass(minutes(1)).await;
        }
        let unfinished = referee::unfinished(&self.state());
        for (promise, what) in unfinished {
            referee::breach(&mut self.state(), promise, what);
        }
        self.breaches()
    }

    /// Returns the breaches that the referee has seen so far.
    pub fn breaches(&self) -> Vec<Breach> {
        self.state().referee.breaches.clone()
    }

    /// Tells the referee that this job is owed no runner, for a reason that it cannot see, such as a pause.
    pub fn excuse(&self, forge: &str, job: JobId) {
        let mut state = self.state();
        let site = state.site_named(forge);
        referee::excuse(&mut state, site, job);
    }
}
