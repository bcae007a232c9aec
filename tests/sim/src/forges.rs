//! The sandbox's forges, wired in: their API as the engine's transport, their webhooks, and their hosted runners.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::Duration;

use async_trait::async_trait;
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::{KeyPair, KeySize};
use aws_lc_rs::signature::KeyPair as _;
use base64::Engine as _;
use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use jiff::Timestamp;
use muster_core::config::{self, ForgeKind};
use muster_core::model::runner::RunnerNames;
use muster_core::time::{Time, seconds};
use muster_engine::ports::transport::Transport;
use muster_sandbox::forge::{
    App, Call, Change, Conclusion, Delivery, Forge, JobId, Kind, RepoId, RunId, RunnerId, Scope,
};
use tokio::time::sleep;

use crate::conditions::{Outage, arrivals, log_scale};
use crate::ecs::{Registration, TaskId};
use crate::link::{Fault, Link, Service};
use crate::referee::Promise;
use crate::world::{DEPLOYMENT, State, World};

/// A job with this label runs on the forge's own runners.
pub const HOSTED: &str = "ubuntu-latest";

const APP_ID: u64 = 42;

/// It differs from one process to the next, and nothing that is simulated depends on it.
static APP_KEY: LazyLock<KeyPair> =
    LazyLock::new(|| KeyPair::generate(KeySize::Rsa2048).expect("an RSA key can be generated"));

/// One forge of the config.
pub(crate) struct Site {
    pub name: String,
    pub forge: Forge,
    /// The task behind each runner that is online.
    pub connected: BTreeMap<RunnerId, TaskId>,
    pub job_times: BTreeMap<JobId, Duration>,
    pub held: Vec<Delivery>,
    /// How the names of this deployment's runners begin.
    our_prefix: String,
    /// Whether Muster calls it as an App, and not with a personal token.
    pub uses_app: bool,
    /// The repositories whose lists of runs and jobs are never answered.
    pub hanging_lists: BTreeSet<RepoId>,
    /// The repositories in which nobody approves a waiting job.
    pub unattended: BTreeSet<RepoId>,
    /// The repositories whose waits are left out of the healthy ones'.
    pub troubled: BTreeSet<RepoId>,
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
            troubled: BTreeSet::new(),
            url: format!("{url}/"),
        }
    }

    /// Our runners' names end in a time and a serial number, and nothing more.
    pub fn is_ours(&self, runner: &str) -> bool {
        runner.strip_prefix(&self.our_prefix).is_some_and(|rest| rest.split('-').count() == 2)
    }

    pub fn registration_of(&self, name: &str) -> Option<Registration> {
        let runner = self.forge.runners().find(|runner| runner.name == name)?;
        Some(Registration { id: runner.id, scope: runner.scope, labels: runner.labels.clone() })
    }

    /// Returns the App's side of it.
    pub fn install_app(&mut self, owner: &str) -> muster_engine::ports::secrets::App {
        self.forge.settings.app = Some(App::from_der(APP_ID, APP_KEY.public_key().as_ref()));
        self.forge.install_app(owner);
        self.uses_app = true;
        let der = APP_KEY.as_der().expect("a generated key can be exported");
        let key = base64::engine::general_purpose::STANDARD.encode(der.as_ref());
        let pem = format!("-----BEGIN PRIVATE KEY-----\n{key}\n-----END PRIVATE KEY-----");
        muster_engine::ports::secrets::App { id: APP_ID, private_key: pem.into() }
    }
}

impl World {
    /// Does something on a forge, and lets its consequences loose.
    pub(crate) fn act<T>(&self, site: usize, action: impl FnOnce(&mut Forge, Timestamp) -> T) -> T {
        let mut state = self.state();
        let result = action(&mut state.sites[site].forge, self.now().timestamp());
        state.pump(site);
        result
    }

    async fn approve(self, site: usize, run: RunId, after: Duration) {
        sleep(after).await;
        self.act(site, |forge, now| forge.approve(run, now));
    }

    async fn run_hosted(self, site: usize, job: JobId) {
        sleep(seconds(5)).await;
        if self.act(site, |forge, now| forge.start_hosted(job, now)) {
            let time = self.state().job_time(site, job);
            sleep(time).await;
            self.act(site, |forge, now| forge.finish_job(job, Conclusion::Success, now));
        }
    }
}

impl State {
    pub fn site_named(&self, forge: &str) -> usize {
        let position = self.sites.iter().position(|site| site.name == forge);
        position.unwrap_or_else(|| panic!("the config has no forge {forge}"))
    }

    /// Passes on what has happened on a forge to the referee, the runners and the webhook function.
    pub fn pump(&mut self, site: usize) {
        for repo in self.sites[site].forge.take_changed_repos() {
            self.note_repo_change(site, repo, self.clock.now());
        }
        for event in self.sites[site].forge.take_events() {
            self.note_job_event(site, &event);
            let Site { forge, connected, unattended, .. } = &self.sites[site];
            let Some(job) = forge.job(event.job) else { continue };
            tracing::info!(job = job.id, run = job.run, runner = ?job.runner, change = ?event.change, "on the forge");
            let ring = |task: &TaskId| self.cluster.tasks[task].bell.notify_one();
            match event.change {
                Change::Queued if job.spec.labels.iter().any(|label| label == HOSTED) => {
                    tokio::spawn(self.world().run_hosted(site, job.id));
                }
                Change::Queued | Change::Offered => {
                    let scopes = forge.repo(job.repo).scopes();
                    let idle = forge
                        .runners()
                        .filter(|runner| runner.job.is_none() && scopes.contains(&runner.scope));
                    idle.filter_map(|runner| connected.get(&runner.id)).for_each(ring);
                }
                Change::Finished(_) => {
                    job.runner.iter().filter_map(|(id, _)| connected.get(id)).for_each(ring)
                }
                Change::Waiting => {
                    if let Some(times) = &self.conditions.approval_time
                        && !unattended.contains(&job.repo)
                    {
                        tokio::spawn(self.world().approve(site, job.run, log_scale(times, fastrand::f64())));
                    }
                }
                Change::Started { .. } => {}
            }
        }
        for delivery in self.sites[site].forge.take_deliveries() {
            self.send_webhook(site, delivery);
        }
    }

    pub fn send_webhook(&mut self, site: usize, delivery: Delivery) {
        let conditions = &self.conditions;
        if conditions.hold_webhooks {
            return self.sites[site].held.push(delivery);
        }
        let down = conditions.is_down(Outage::Webhooks) || conditions.is_down(Outage::Forges);
        let dropped = if down { 1.0 } else { conditions.webhooks_dropped };
        let arrivals = arrivals(dropped, conditions.webhooks_doubled, conditions.webhooks_reordered);
        self.note_webhook(site, &delivery, !arrivals.is_empty());
        for delay in arrivals {
            let (world, forge, delivery) = (self.world(), self.sites[site].name.clone(), delivery.clone());
            tokio::spawn(async move {
                sleep(delay).await;
                world.invoke_webhook(&forge, delivery, None).await;
            });
        }
    }

    fn site_of(&self, request: &Request<Bytes>) -> Option<usize> {
        let url = request.uri().to_string();
        self.sites.iter().position(|site| url.starts_with(&site.url))
    }

    fn hangs(&self, site: usize, request: &Request<Bytes>) -> bool {
        let Site { forge, hanging_lists, .. } = &self.sites[site];
        !hanging_lists.is_empty()
            && matches!(forge.classify(request), (Call::ListRuns | Call::ListJobs, Some(Scope::Repo(repo))) if hanging_lists.contains(&repo))
    }

    /// `None` if the forge never answers.
    fn serve(&mut self, site: usize, request: &Request<Bytes>) -> Option<Response<Bytes>> {
        if self.hangs(site, request) {
            return None;
        }
        let last_segment = || request.uri().path().rsplit('/').next()?.parse().ok();
        let doomed = (request.method() == Method::DELETE).then(last_segment).flatten();
        let doomed = doomed.and_then(|id| self.sites[site].forge.runner(id));
        let doomed = doomed.map(|runner| (runner.id, runner.name.clone()));

        let response = self.sites[site].forge.handle(request, self.clock.now().timestamp());
        if let Some((id, name)) = doomed.filter(|_| response.status().is_success()) {
            self.note_deregistered(site, id, &name);
        }
        self.note_call(request.method(), &response);
        self.pump(site);
        Some(response)
    }

    fn note_deregistered(&mut self, site: usize, id: RunnerId, name: &str) {
        if !self.sites[site].is_ours(name) {
            self.breach(Promise::Trespassed, format!("runner {name} was deregistered"));
        }
        if let Some(&task) = self.sites[site].connected.get(&id) {
            if self.sites[site].forge.kind() == Kind::Gitea {
                self.judge_ending(task, "its runner was deregistered");
            }
            self.cluster.task(task).bell.notify_one();
        }
    }
}

#[async_trait]
impl Transport for Link {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, String> {
        let describe = || format!("{} {}", request.method(), request.uri());
        let site = self.world.state().site_of(&request).ok_or("no such host")?;
        let response = match self.call(Service::Forge, describe, |state| state.serve(site, &request)).await {
            Ok(Some(response)) | Err(Fault::Reply(response)) => response,
            Ok(None) => {
                sleep(Service::Forge.timeout()).await;
                return Err("no answer".into());
            }
            Err(Fault::Fail) => {
                let mut response = Response::new(Bytes::from_static(b"Service Unavailable"));
                *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
                response
            }
            Err(_) => return Err("connection reset".into()),
        };
        self.world.state().judge_answer(site, &request, response.status());
        Ok(response)
    }
}
