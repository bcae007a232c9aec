//! Starting and stopping the server.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use super::{ADMIN, PASSWORD};
use crate::tools;
use crate::world::eventually;

#[derive(Default)]
pub struct Options {
    /// Text to append to `app.ini`, such as `"[api]\nMAX_RESPONSE_ITEMS = 7"`.
    pub extra_ini: String,
    /// The path below which Gitea serves everything, such as `"/git"`.
    pub sub_path: String,
}

/// A running Gitea. Dropping it stops the server and deletes its data.
pub struct Gitea {
    url: String,
    token: String,
    pub(super) http: reqwest::Client,
    process: Child,
    directory: TempDir,
}

impl Gitea {
    pub async fn start() -> Self {
        Self::start_with(Options::default()).await
    }

    pub async fn start_with(options: Options) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let home = directory.path();
        // The port is held until the server starts, so that no other test takes it meanwhile.
        let reservation = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = reservation.local_addr().unwrap().port();
        let url = format!("http://127.0.0.1:{port}{}", options.sub_path);
        fs::write(home.join("app.ini"), app_ini(home, port, &url, &options)).unwrap();

        administer(home, "migrate").await;
        let account = format!("--username {ADMIN} --password {PASSWORD} --email admin@example.com");
        administer(home, &format!("admin user create --admin --must-change-password=false {account}")).await;

        let log = File::create(home.join("gitea.log")).unwrap();
        drop(reservation);
        let process = command(home, "web").stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            // Tests share a server between runtimes, which a pooled connection does not survive.
            .pool_max_idle_per_host(0)
            .build()
            .unwrap();
        let mut gitea = Self { url, token: String::new(), http, process, directory };
        gitea.wait_until_healthy().await;
        gitea.token = gitea.create_token(&["all"]).await;
        gitea
    }

    /// Returns the base URL, with the sub-path and without a trailing slash.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Returns the administrator's token, which has every scope.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Returns what the server has logged so far.
    pub fn log(&self) -> String {
        fs::read_to_string(self.directory.path().join("gitea.log")).unwrap()
    }

    async fn wait_until_healthy(&mut self) {
        eventually(async || {
            if let Some(status) = self.process.try_wait().unwrap() {
                panic!("Gitea ended with {status}:\n{}", self.log());
            }
            let reply = self.http.get(format!("{}/api/healthz", self.url)).send().await.ok()?;
            reply.status().is_success().then_some(())
        })
        .await
        .expect("Gitea starts");
    }
}

impl Drop for Gitea {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn command(home: &Path, arguments: &str) -> Command {
    let mut command = Command::new(tools::path("gitea"));
    command.arg("--config").arg(home.join("app.ini")).args(arguments.split(' '));
    command.env("HOME", home).stdin(Stdio::null());
    command
}

async fn administer(home: &Path, arguments: &str) {
    let output = tokio::process::Command::from(command(home, arguments)).output().await.unwrap();
    assert!(output.status.success(), "gitea {arguments} failed: {output:?}");
}

fn app_ini(home: &Path, port: u16, url: &str, options: &Options) -> String {
    format!(
        "I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
WORK_PATH = {home}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = {url}/
LOCAL_ROOT_URL = {url}/
USE_SUB_URL_PATH = {sub_path}
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 30000
[security]
INSTALL_LOCK = true
[queue]
; In memory, a push reaches its webhook in half a second instead of several.
TYPE = channel
[webhook]
ALLOWED_HOST_LIST = loopback
[picture]
DISABLE_GRAVATAR = true
ENABLE_FEDERATED_AVATAR = false
[cron.update_checker]
ENABLED = false
{extra}
",
        home = home.display(),
        sub_path = !options.sub_path.is_empty(),
        extra = options.extra_ini,
    )
}
