//! The life cycle of runners on a real Gitea. The sandbox stands in for AWS, so that tests see every task.

mod healing;
mod warmth;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{HeaderMap, StatusCode, Uri};
use muster_e2e::gitea::{Gitea, Job, Visibility};
use muster_e2e::world::{Builder, FORGE, REPO, World, eventually, token_secrets};
use muster_engine::ports::secrets::ForgeSecrets;
use muster_sandbox::forge::WEBHOOK_SECRET;
use tokio::net::TcpListener;

const SCOPE: &str = "repos/acme/widgets";

struct Site {
    world: World,
    gitea: Gitea,
    /// Every webhook that Muster has answered.
    deliveries: Arc<Mutex<Vec<(HeaderMap, Bytes)>>>,
    /// While this is set, webhooks do not reach Muster.
    loses_webhooks: Arc<AtomicBool>,
}

impl Site {
    /// Puts a real Gitea, with [`REPO`] and its webhook, in the place of the world's stand-in.
    async fn start(builder: Builder) -> Self {
        let gitea = Gitea::start().await;
        gitea.create_org("acme").await;
        gitea.create_repo(REPO, Visibility::Private).await;
        let world = builder.start();
        world.redeploy(|config| config.replace(world.forge.url(), gitea.url()));
        world.set_secrets(ForgeSecrets { token: Some(gitea.token().into()), ..token_secrets() });

        let functions = world.functions.clone();
        let deliveries = Arc::new(Mutex::new(Vec::new()));
        let answered = deliveries.clone();
        let loses_webhooks = Arc::new(AtomicBool::new(false));
        let is_lost = loses_webhooks.clone();
        let gateway = axum::Router::new().fallback(async move |uri: Uri, headers: HeaderMap, body: Bytes| {
            if is_lost.load(Relaxed) {
                return StatusCode::BAD_GATEWAY;
            }
            let reply = functions.post(uri.path(), &headers, &body).await.unwrap();
            answered.lock().unwrap().push((headers, body));
            StatusCode::from_u16(reply.status).unwrap()
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/webhook/{FORGE}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, gateway).into_future());
        gitea.add_hook(SCOPE, &url, WEBHOOK_SECRET, &["workflow_job", "push", "create"]).await;
        Self { world, gitea, deliveries, loses_webhooks }
    }

    async fn until_jobs(&self, run: u64, what: &str, holds: impl Fn(&Job) -> bool) -> Vec<Job> {
        let look = async || Some(self.gitea.jobs(REPO, run).await).filter(|jobs| jobs.iter().all(&holds));
        eventually(look).await.unwrap_or_else(|| panic!("gave up waiting until the jobs {what}"))
    }

    async fn succeeds(&self, run: u64) -> Vec<Job> {
        self.until_jobs(run, "succeed", |job| job.conclusion.as_deref() == Some("success")).await
    }

    /// Waits until this many runners are online and have no job, and returns their names.
    async fn idle_runners(&self, count: usize) -> Vec<String> {
        let look = async || {
            let runners = self.gitea.runners("admin").await.into_iter();
            let idle = runners.filter(|runner| runner.status != "offline");
            Some(Vec::from_iter(idle.map(|runner| runner.name))).filter(|names| names.len() == count)
        };
        eventually(look).await.unwrap_or_else(|| panic!("gave up waiting for {count} idle runners"))
    }

    async fn is_left_clean(&self) {
        let world = &self.world;
        world
            .until("no task is left", |world| world.tally().live_tasks + world.tally().credentials == 0)
            .await;
        let no_runners =
            eventually(async || self.gitea.runners("admin").await.is_empty().then_some(())).await;
        assert!(no_runners.is_some(), "{:?}", self.gitea.runners("admin").await);
    }
}
