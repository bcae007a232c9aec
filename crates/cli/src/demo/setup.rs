//! The demo's GitHub and AWS, with Muster between them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use muster_aws::Resources;
use muster_core::config::Config;
use muster_engine::ports::secrets::{ForgeSecrets, Secrets};
use muster_engine::ports::transport::Network;
use muster_engine::{Answer, Deployment};
use muster_sandbox::aws::Aws;
use muster_sandbox::aws::ecs::Status;
use muster_sandbox::forge::{
    Conclusion, Delivery, Forge, ForgeServer, JobState, RunnerOptions, TOKEN, WEBHOOK_SECRET,
};

use crate::embedded::{self, Embedded, runner};

pub const REPO: &str = "acme/widgets";
pub const LABELS: [&str; 2] = ["self-hosted", "fargate"];
const FORGE: &str = "github";

/// How long a task takes to start in the demo, which is long enough to watch. A real task takes most of a minute.
const BOOT_TIME: Duration = Duration::from_millis(600);
const JOB_TIME: Duration = Duration::from_millis(900);
const SCAN_INTERVAL: Duration = Duration::from_secs(5);

pub struct Demo {
    pub github: Arc<ForgeServer>,
    pub aws: Aws,
    pub muster: Embedded,
    resources: Resources,
}

/// Counts of what the stand-ins hold. None of them comes from Muster's own records.
#[derive(Clone, Copy)]
pub struct Tally {
    pub queued: usize,
    pub running: usize,
    pub succeeded: usize,
    /// The number of RunTask calls.
    pub launches: usize,
    pub tasks: usize,
    pub live_tasks: usize,
    pub registrations: usize,
    pub credentials: usize,
}

impl Tally {
    pub fn left_behind(&self) -> usize {
        self.live_tasks + self.registrations + self.credentials
    }
}

impl Demo {
    pub fn set_up() -> Result<Self> {
        let mut github = Forge::github();
        github.add_repo(REPO);
        let github = Arc::new(ForgeServer::start(github));
        let url = github.url();
        let config = format!(
            "[forges.{FORGE}]\nkind = 'github'\nurl = {url:?}\nrepos = [{REPO:?}]\n\
             [pools.linux]\nlabels = {LABELS:?}\nmax_runners = 60"
        );
        let config = Arc::new(Config::parse("the demo's config", &config)?);

        let aws = Aws::start(|container| async move {
            runner::run(&container, RunnerOptions { work: JOB_TIME, ..RunnerOptions::default() }).await
        });
        aws.record_calls();
        let secrets = ForgeSecrets {
            webhook_secrets: vec![WEBHOOK_SECRET.into()],
            token: Some(TOKEN.into()),
            app: None,
        };
        let secrets = Secrets::new([(FORGE.into(), secrets)]);
        let deployment = Deployment::new("demo", "demo");
        let (muster, resources) =
            embedded::deploy(&aws, &config, None, deployment, secrets, Network::loopback())?;
        aws.ecs().configure(|ecs| ecs.boot_time = BOOT_TIME);
        Ok(Self { github, aws, muster, resources })
    }

    pub async fn deliver(&self, webhook: Delivery) -> Option<Answer> {
        deliver(&self.muster, webhook).await
    }

    pub fn deliver_all_from_now_on(&self) {
        let github = self.github.clone();
        let muster = self.muster.clone();
        tokio::spawn(async move {
            loop {
                for webhook in github.with(|github, _| github.take_deliveries()) {
                    deliver(&muster, webhook).await;
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        });
    }

    pub fn keep_scanning(&self) {
        let muster = self.muster.clone();
        tokio::spawn(async move {
            tokio::time::sleep(SCAN_INTERVAL).await;
            muster.scan_every(SCAN_INTERVAL).await;
        });
    }

    pub fn tally(&self) -> Result<Tally> {
        let jobs =
            |state| self.github.with(|github, _| github.jobs().filter(|job| job.state == state).count());
        let tasks = self.aws.ecs().tasks();
        Ok(Tally {
            queued: jobs(JobState::Queued),
            running: jobs(JobState::Running),
            succeeded: jobs(JobState::Done(Conclusion::Success)),
            launches: self.aws.calls().iter().filter(|call| call.access.action == "ecs:RunTask").count(),
            tasks: tasks.len(),
            live_tasks: tasks.iter().filter(|task| task.status != Status::Stopped).count(),
            registrations: self.github.with(|github, _| github.runners().count()),
            credentials: embedded::credentials(&self.aws, &self.resources, FORGE)?.len(),
        })
    }
}

async fn deliver(muster: &Embedded, webhook: Delivery) -> Option<Answer> {
    muster.deliver(format!("/webhook/{FORGE}"), webhook.headers, webhook.body).await
}
