//! Runs the real guest program as a process, out of the archive that the reconciler has uploaded, and calls its
//! hooks as AWS does.
//!
//! No Dockerfile is built. The addresses and kernel paths that it would set are replaced with the test's own, and
//! Docker and the programs that would change the machine are fakes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::Router;
use axum::routing::{get, put};
use http::{HeaderMap, StatusCode};
use muster_sandbox::aws::microvms::{Guest, Recipe, VmHost};
use muster_sandbox::aws::process::Process;
use muster_sandbox::serve::Server;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use crate::tools;
use crate::world::binaries;

const FAKES: [&str; 8] =
    ["docker", "dockerd", "ip6tables", "iptables", "mount", "sudo", "tar", "update-alternatives"];
/// The start of a TLS handshake, which AWS has been seen to send to the hooks' port.
const STRAY_BYTES: &[u8] = b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03";

pub struct GuestHost {
    directory: TempDir,
    environment: BTreeMap<String, String>,
}

/// One VM's processes and metadata service, which end when this is dropped.
pub struct Machine {
    port: u16,
    _process: Process,
    _metadata: Server,
}

impl GuestHost {
    /// Returns a host whose images have the stand-in runners.
    pub fn new() -> Arc<Self> {
        let host = Self::with_path("", []);
        for name in ["Runner.Listener", "gitea-runner"] {
            symlink(binaries::stand_in_runner(), host.path("bin").join(name)).unwrap();
        }
        host
    }

    /// Returns a host whose images have GitHub's real runner and these variables.
    pub fn with_real_runner(variables: impl IntoIterator<Item = (&'static str, String)>) -> Arc<Self> {
        Self::with_path(
            &format!(":{}", tools::path("Runner.Listener").parent().unwrap().display()),
            variables,
        )
    }

    fn with_path(more: &str, variables: impl IntoIterator<Item = (&'static str, String)>) -> Arc<Self> {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name).display().to_string();
        let bin = directory.path().join("bin");
        fs::create_dir(&bin).unwrap();
        symlink(tools::path("node"), bin.join("node")).unwrap();
        for name in FAKES {
            symlink(tools::root().join("tests/e2e/src/guest/fake-program.sh"), bin.join(name)).unwrap();
        }
        let own = [
            ("PATH", format!("{}{more}:/usr/bin:/bin", bin.display())),
            ("FAKE_CALLS", path("calls")),
            ("MUSTER_HOOK_ADDRESS", "127.0.0.1".into()),
            ("MUSTER_RESOLVER", "127.0.0.53".into()),
            ("MUSTER_SYSRQ_TRIGGER", path("sysrq-trigger")),
            ("MUSTER_CGROUPS", path("cgroups")),
            // A file that this process has just written may not be executable yet, as a parallel test forks.
            ("MUSTER_DOCKERD", tools::root().join("infra/runner/guest/dockerd.sh").display().to_string()),
        ];
        let environment =
            own.into_iter().chain(variables).map(|(name, value)| (name.into(), value)).collect();
        Arc::new(Self { directory, environment })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Returns what every build and VM has printed.
    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// Returns the calls to the fake programs, one on each line.
    pub fn fake_calls(&self) -> String {
        fs::read_to_string(self.path("calls")).unwrap_or_default()
    }

    pub fn break_docker(&self) {
        fs::write(self.path("calls.broken"), "").unwrap();
    }

    /// Sets how long the stand-in runners work on a job.
    pub fn set_job_seconds(&self, seconds: u32) {
        fs::write(self.path("bin/work-seconds"), seconds.to_string()).unwrap();
    }

    /// Starts the image's main process. Its calls to AWS are signed with the name of `role`.
    pub async fn boot(&self, recipe: &Recipe, role: &str) -> Machine {
        let root = TempDir::new_in(self.directory.path()).unwrap().keep();
        unpack(recipe, &root);
        let metadata = Server::start(metadata_service(role.rsplit('/').next().unwrap()));
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        assert_eq!(recipe.environment["MUSTER_HOOK_PORT"], recipe.hook_port.to_string());

        let dockerfile = String::from_utf8_lossy(&recipe.files["Dockerfile"]);
        let settings = dockerfile.split_whitespace().filter_map(|word| word.split_once('='));
        let settings = settings
            .filter(|(name, _)| ["MUSTER_RUNNER_KIND", "MUSTER_DOCKER", "MUSTER_IPV4_ONLY"].contains(name));
        let mut environment = self.environment.clone();
        environment.extend(settings.map(|(name, value)| (name.into(), value.into())));
        environment.insert("MUSTER_HOOK_PORT".into(), port.to_string());
        environment.insert("MUSTER_METADATA_URL".into(), metadata.url());
        environment.insert("TMPDIR".into(), root.display().to_string());

        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let main = [root.join("guest/main.sh").display().to_string()];
        let process = Process::spawn("sh", &main, &environment, &root, &log).unwrap();
        let connection = poll(|| async move { TcpStream::connect(("127.0.0.1", port)).await.ok() }).await;
        connection.expect("the guest listens").write_all(STRAY_BYTES).await.unwrap();
        Machine { port, _process: process, _metadata: metadata }
    }
}

impl Drop for GuestHost {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The guests' log:\n{}", self.log());
        }
    }
}

#[async_trait]
impl VmHost for GuestHost {
    async fn build(&self, recipe: Arc<Recipe>) -> Result<(), String> {
        for hook in ["ready", "validate"] {
            let machine = self.boot(&recipe, "build").await;
            let is_final = |status: &StatusCode| *status != StatusCode::SERVICE_UNAVAILABLE;
            let status = poll(|| async { Some(machine.call(hook, &json!({})).await).filter(is_final) }).await;
            if status != Some(StatusCode::OK) {
                return Err(format!("The {hook} hook answered {status:?}"));
            }
        }
        Ok(())
    }

    async fn run(&self, guest: Guest) -> Result<(), String> {
        let machine = self.boot(&guest.recipe, guest.role.as_deref().unwrap_or_default()).await;
        let launch = json!({"microvmId": guest.vm_id, "runHookPayload": guest.payload});
        // The second call is a retry, which must start nothing.
        for _ in 0..2 {
            let status = machine.call("run", &launch).await;
            if status != StatusCode::OK {
                return Err(format!("The run hook answered {status}"));
            }
        }
        guest.termination.received().await;
        machine.call("terminate", &json!({})).await;
        Ok(())
    }
}

impl Machine {
    pub async fn call(&self, hook: &str, body: &Value) -> StatusCode {
        let url = format!("http://127.0.0.1:{}/aws/lambda-microvms/runtime/v1/{hook}", self.port);
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        client.post(url).json(body).send().await.map_or(StatusCode::BAD_GATEWAY, |reply| reply.status())
    }
}

/// Does what `eventually` does, in a future that can be sent to another thread.
async fn poll<T, F: Future<Output = Option<T>>>(look: impl Fn() -> F) -> Option<T> {
    let looking = async {
        loop {
            if let Some(found) = look().await {
                return found;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), looking).await.ok()
}

fn unpack(recipe: &Recipe, root: &Path) {
    fs::create_dir(root.join("guest")).unwrap();
    for (path, contents) in &recipe.files {
        fs::write(root.join(path), contents).unwrap();
    }
}

/// Gives out a role's keys as version 2 of the instance metadata service does, which takes a token first.
fn metadata_service(key_id: &str) -> Router {
    const ROLES: &str = "/latest/meta-data/iam/security-credentials/";
    let keys = json!({"AccessKeyId": key_id, "SecretAccessKey": "sandbox", "Token": "session"}).to_string();
    let with = |header: &'static str, body: String| {
        async move |headers: HeaderMap| headers.get(header).map(|_| body).ok_or(StatusCode::UNAUTHORIZED)
    };
    Router::new()
        .route("/latest/api/token", put(with("x-aws-ec2-metadata-token-ttl-seconds", "token".into())))
        .route(ROLES, get(with("x-aws-ec2-metadata-token", "execution_role".into())))
        .route(&format!("{ROLES}execution_role"), get(with("x-aws-ec2-metadata-token", keys)))
}
