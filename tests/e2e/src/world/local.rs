//! A `muster local` process, whose tasks run the real start script around the stand-in runner.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use muster_sandbox::forge::{Kind, WEBHOOK_SECRET};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use super::builder::config;
use super::{FORGE, binaries, eventually, logs};
use crate::gitea::Gitea;

/// A `muster local` process, which ends with its tasks when dropped. A failed test prints the end of its log.
pub struct Local {
    /// The command for the next start, which tests may add to. It inherits no environment variables.
    pub command: Command,
    process: Option<Child>,
    address: String,
    home: TempDir,
}

impl Local {
    /// Prepares a process that serves `repos` of a real Gitea.
    pub fn for_gitea(gitea: &Gitea, repos: &[&str], pool_keys: &str) -> Self {
        Self::for_forge(Kind::Gitea, gitea.url(), gitea.token(), repos, pool_keys)
    }

    /// Prepares a process that serves `repos` as [`FORGE`]. `more_config` is appended to the pool's section.
    pub fn for_forge(kind: Kind, url: &str, token: &str, repos: &[&str], more_config: &str) -> Self {
        let mut local = Self::new(&config(kind, url, repos, "", more_config));
        local.command.env("MUSTER_FORGE_TOKEN", token).env("MUSTER_FORGE_WEBHOOK_SECRET", WEBHOOK_SECRET);
        local
    }

    /// Prepares a process with this config and no secrets yet.
    pub fn new(config: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        let bin = home.path().join("bin");
        fs::create_dir(&bin).unwrap();
        for name in ["gitea-runner", "Runner.Listener"] {
            symlink(binaries::stand_in_runner(), bin.join(name)).unwrap();
        }
        fs::write(home.path().join("muster.toml"), config).unwrap();
        let mut command = Command::new(binaries::muster());
        command.args(["local", "--config", "muster.toml", "--listen", "127.0.0.1:0"]);
        command.current_dir(home.path()).stdin(Stdio::null()).env_clear().env("HOME", home.path());
        command.env("PATH", format!("{}:/usr/bin:/bin", bin.display()));
        Self { command, process: None, address: String::new(), home }
    }

    /// Returns the home and working directory, which holds `muster.toml` and the runner programs' `bin`.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// Sets the duration of the jobs that start from now on.
    pub fn set_job_time(&self, time: Duration) {
        fs::write(self.home().join("bin/work-seconds"), time.as_secs_f64().to_string()).unwrap();
    }

    /// Starts the process, or starts it again with a new log, and waits until it listens.
    pub async fn start(&mut self) {
        let log = File::create(self.log_path()).unwrap();
        self.process = Some(self.command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        let listening = eventually(async || {
            assert_eq!(self.process.as_mut()?.try_wait().unwrap(), None, "muster local ended");
            self.logged("listening").pop()
        });
        self.address = listening.await.expect("muster local listens")["address"].as_str().unwrap().into();
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("it is running").id()
    }

    /// Returns the process's address, in the form that `--local` takes.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn webhook_url(&self) -> String {
        format!("http://{}/webhook/{FORGE}", self.address)
    }

    /// Sends the process a signal, and waits for it to end.
    pub async fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        let status = eventually(async || self.process.as_mut()?.try_wait().unwrap()).await;
        let status = status.expect("muster local ends");
        self.process = None;
        status
    }

    /// Returns what the process has written to standard output and standard error.
    pub fn log(&self) -> String {
        fs::read_to_string(self.log_path()).unwrap_or_default()
    }

    /// Returns the log lines with this message.
    pub fn logged(&self, message: &str) -> Vec<Value> {
        logs::with_message(&self.log(), message)
    }

    /// Returns what each task has printed.
    pub fn task_logs(&self) -> Vec<String> {
        let files = fs::read_dir(self.logged("listening")[0]["task_logs"].as_str().unwrap()).unwrap();
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect()
    }

    fn log_path(&self) -> PathBuf {
        self.home().join("muster.log")
    }

    pub fn signal(&mut self, signal: Signal) {
        if let Some(process) = &mut self.process
            && matches!(process.try_wait(), Ok(None))
        {
            kill(Pid::from_raw(process.id().cast_signed()), signal).unwrap();
        }
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        logs::show_if_failing(|| self.log());
        // A second signal ends the tasks without waiting for them. SIGKILL would leave them running.
        self.signal(Signal::SIGTERM);
        self.signal(Signal::SIGINT);
        if let Some(process) = &mut self.process {
            process.wait().ok();
        }
    }
}
