//! Connects the sandbox's forge models to the engine: their API, their webhooks and their hosted runners.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use muster_core::config::{self, ForgeKind};
use muster_core::model::runner::RunnerNames;
use muster_core::time::{Time, seconds};
use muster_engine::ports::secrets::App;
use muster_engine::ports::transport::{SendError, Transport};
use muster_sandbox::forge::{
    AppKey, Call, Change, Conclusion, Delivery, Forge, JobId, Kind, RepoId, RunId, RunnerId, Scope,
};
use tokio::time::sleep;

use crate::conditions::{Outage, arrivals, log_scale};
use crate::ecs::{Registration, TaskId};
use crate::figures;
use crate::link::{Fault, Link, Service};
use crate::referee::{self, Promise};
use crate::world::{DEPLOYMENT, State, World};

/// A job with this label runs on the forge's own runners.
pub const HOSTED: &str = "ubuntu-latest";

/// One forge of the config, with what the simulation tracks about it.
pub(crate) struct Site {
    pub name: String,
    pub forge: Forge,
    /// The task behind each runner that is online.
    pub connected: BTreeMap<RunnerId, TaskId>,
    pub job_times: BTreeMap<JobId, Duration>,
    pub held: Vec<Delivery>,
    /// The prefix of the names of this deployment's runners.
    our_prefix: String,
    /// Whether Muster calls the forge as an App, and not with a personal token.
    pub uses_app: bool,
    /// The repositories whose lists of runs and jobs are never answered.
    pub hanging_lists: BTreeSet<RepoId>,
    /// The repositories in which nobody approves a waiting job.
    pub unattended: BTreeSet<RepoId>,
    /// The repositories that ever have a lasting fault. Their waits do not count as healthy ones.
    pub faulty_repos: BTreeSet<RepoId>,
    url: String,
}

impl Site {
    pub fn new(config: &config::Forge) -> Self {
        let (mut forge, url) = match config.kind {
            ForgeKind::Github => (Forge::github(), &config.api_url),
            ForgeKind::Gitea => (Forge::gitea(), &config.url),
        };
        forge.settings.lean = true;
        forge.settings.base_url.clone_from(url);
        forge.settings.webhook.take_if(|_| !config.webhooks);
        Self {
            name: config.name.clone(),
            forge,
            connected: BTreeMap::new(),
            job_times: BTreeMap::new(),
            held: Vec::new(),
            our_prefix: RunnerNames::new(DEPLOYMENT, &config.name).name(0, Time(0)).replace("-0-0", "-"),
            uses_app: false,
            hanging_lists: BTreeSet::new(),
            unattended: BTreeSet::new(),
            faulty_repos: BTreeSet::new(),
            url: format!("{url}/"),
        }
    }

    /// Returns whether a runner is this deployment's. Only a time and a serial number may follow the prefix.
    pub fn is_ours(&self, runner: &str) -> bool {
        runner.strip_prefix(&self.our_prefix).is_some_and(|rest| rest.split('-').count() == 2)
    }

    pub fn registration_of(&self, name: &str) -> Option<Registration> {
        let runner = self.forge.runners().find(|runner| runner.name == name)?;
        Some(Registration { id: runner.id, scope: runner.scope, labels: runner.labels.clone() })
    }

    /// Installs the App on `owner`, and returns the credentials that Muster needs to call as the App.
    pub fn install_app(&mut self, owner: &str) -> App {
        self.forge.settings.app = Some(AppKey::shared().public());
        self.forge.install_app(owner);
        self.uses_app = true;
        App { id: AppKey::APP_ID, private_key: AppKey::shared().pkcs8().into() }
    }

    /// Returns whether the forge lets Muster's credential see and manage the repository's runners.
    pub fn can_manage_runners(&self, repo: RepoId) -> bool {
        !self.forge.repo(repo).is_broken() && (!self.uses_app || self.forge.app_manages_runners(repo))
    }

    fn hangs(&self, request: &Request<Bytes>) -> bool {
        !self.hanging_lists.is_empty()
            && match self.forge.classify(request) {
                (Call::ListRuns | Call::ListJobs, Some(Scope::Repo(repo))) => {
                    self.hanging_lists.contains(&repo)
                }
                _ => false,
            }
    }
}

async fn approve(world: World, site: usize, run: RunId, after: Duration) {
    sleep(after).await;
    world.act(site, |forge, now| forge.approve(run, now));
}

async fn run_hosted(world: World, site: usize, job: JobId) {
    sleep(seconds(5)).await;
    if world.act(site, |forge, now| forge.start_hosted(job, now)) {
        let time = job_time(&world.state(), site, job);
        sleep(time).await;
        world.act(site, |forge, now| forge.finish_job(job, Conclusion::Success, now));
    }
}

/// Returns the time that the script set for the job, or else draws one.
pub fn job_time(state: &State, site: usize, job: JobId) -> Duration {
    let scripted = state.sites[site].job_times.get(&job).copied();
    scripted
        .unwrap_or_else(|| log_scale(&state.conditions.job_time, fastrand::f64().midpoint(fastrand::f64())))
}

/// Passes a forge's new events on to the referee, the runners and the webhook function.
pub fn dispatch_events(state: &mut State, site: usize) {
    for repo in state.sites[site].forge.take_changed_repos() {
        referee::note_repo_change(state, site, repo, state.clock.now());
    }
    for event in state.sites[site].forge.take_events() {
        referee::note_job_event(state, site, &event);
        let Site { forge, connected, unattended, .. } = &state.sites[site];
        let Some(job) = forge.job(event.job) else { continue };
        tracing::info!(job = job.id, run = job.run, runner = ?job.runner, change = ?event.change, "on the forge");
        let wake = |task: &TaskId| state.cluster.tasks[task].wakeup.notify_one();
        match event.change {
            Change::Queued if job.spec.labels.iter().any(|label| label == HOSTED) => {
                tokio::spawn(run_hosted(state.world(), site, job.id));
            }
            Change::Queued | Change::Offered => {
                let scopes = forge.repo(job.repo).scopes();
                let idle =
                    forge.runners().filter(|runner| runner.job.is_none() && scopes.contains(&runner.scope));
                idle.filter_map(|runner| connected.get(&runner.id)).for_each(wake);
            }
            Change::Finished(_) => job.runner.iter().filter_map(|(id, _)| connected.get(id)).for_each(wake),
            Change::Waiting => {
                if let Some(times) = &state.conditions.approval_time
                    && !unattended.contains(&job.repo)
                {
                    tokio::spawn(approve(state.world(), site, job.run, log_scale(times, fastrand::f64())));
                }
            }
            Change::Started { .. } => {}
        }
    }
    for delivery in state.sites[site].forge.take_deliveries() {
        send_webhook(state, site, delivery);
    }
}

pub fn send_webhook(state: &mut State, site: usize, delivery: Delivery) {
    let conditions = &state.conditions;
    if conditions.hold_webhooks {
        return state.sites[site].held.push(delivery);
    }
    let down = conditions.is_down(Outage::Webhooks) || conditions.is_down(Outage::Forges);
    let dropped = if down { 1.0 } else { conditions.webhooks_dropped };
    let arrivals = arrivals(dropped, conditions.webhooks_doubled, conditions.webhooks_reordered);
    figures::note_webhook(state, site, &delivery, !arrivals.is_empty());
    for delay in arrivals {
        let world = state.world();
        let forge = state.sites[site].name.clone();
        let delivery = delivery.clone();
        tokio::spawn(async move {
            sleep(delay).await;
            world.invoke_webhook(&forge, delivery, None).await;
        });
    }
}

fn site_of(sites: &[Site], request: &Request<Bytes>) -> Option<usize> {
    let url = request.uri().to_string();
    sites.iter().position(|site| url.starts_with(&site.url))
}

/// Returns the forge's response to a request, or `None` if the forge never answers.
fn serve(state: &mut State, site: usize, request: &Request<Bytes>) -> Option<Response<Bytes>> {
    if state.sites[site].hangs(request) {
        return None;
    }
    let last_segment = || request.uri().path().rsplit('/').next()?.parse().ok();
    let to_delete = (request.method() == Method::DELETE).then(last_segment).flatten();
    let to_delete = to_delete.and_then(|id| state.sites[site].forge.runner(id));
    let to_delete = to_delete.map(|runner| (runner.id, runner.name.clone()));

    let response = state.sites[site].forge.handle(request, state.clock.now().timestamp());
    if let Some((id, name)) = to_delete.filter(|_| response.status().is_success()) {
        note_deregistered(state, site, id, &name);
    }
    figures::note_call(state, request.method(), &response);
    dispatch_events(state, site);
    Some(response)
}

fn note_deregistered(state: &mut State, site: usize, id: RunnerId, name: &str) {
    if !state.sites[site].is_ours(name) {
        referee::breach(state, Promise::Trespassed, format!("runner {name} was deregistered"));
    }
    if let Some(&task) = state.sites[site].connected.get(&id) {
        if state.sites[site].forge.kind() == Kind::Gitea {
            referee::judge_ending(state, task, "its runner was deregistered");
        }
        state.cluster.task(task).wakeup.notify_one();
    }
}

#[async_trait]
impl Transport for Link {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, SendError> {
        let no_reply = |why: &str| SendError::NoReply(why.into());
        let describe = || format!("{} {}", request.method(), request.uri());
        let site = site_of(&self.world.state().sites, &request).ok_or_else(|| no_reply("no such host"))?;
        let response = match self.call(Service::Forge, describe, |state| serve(state, site, &request)).await {
            Ok(Some(response)) | Err(Fault::Reply(response)) => response,
            Ok(None) => {
                sleep(Service::Forge.timeout()).await;
                return Err(no_reply("no answer"));
            }
            Err(Fault::Fail) => {
                let mut response = Response::new(Bytes::from_static(b"Service Unavailable"));
                *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
                response
            }
            Err(_) => return Err(no_reply("connection reset")),
        };
        referee::judge_answer(&mut self.world.state(), site, &request, response.status());
        Ok(response)
    }
}
