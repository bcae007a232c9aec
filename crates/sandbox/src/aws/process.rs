//! When a child process ends, this module also kills the processes that it started.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tokio::process::{Child, Command};

/// A child process that leads its own process group. Dropping it kills the group.
pub struct Process {
    child: Child,
    pid: Pid,
}

impl Process {
    /// Runs `program` in `home` with only `PATH`, `HOME` and `environment` set. Its output goes to `log`.
    pub fn spawn(
        program: impl AsRef<OsStr>,
        arguments: &[String],
        environment: &BTreeMap<String, String>,
        home: &Path,
        log: &File,
    ) -> io::Result<Self> {
        let child = Command::new(program)
            .args(arguments)
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", home)
            .envs(environment)
            .current_dir(home)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?)
            .process_group(0)
            .spawn()?;
        let pid = Pid::from_raw(child.id().expect("a new child has an id").cast_signed());
        Ok(Self { child, pid })
    }

    /// Waits for the process, and returns its exit code, or 128 plus the signal that ended it.
    pub async fn wait(&mut self) -> io::Result<i32> {
        let status = self.child.wait().await?;
        Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()))
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Signals the process but not its children, as a container runtime does.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            let _ = kill(self.pid, signal);
        }
    }

    /// Returns the process's peak memory in bytes. It is known only on Linux, and while the process runs.
    pub fn peak_rss(&self) -> Option<u64> {
        Some(status_number(self.pid, "VmHWM:")? * 1024)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // A shell with job control puts its children in other groups, so they are killed one by one.
        let strays = if self.is_running() { descendants(self.pid) } else { Vec::new() };
        // An error here means that the processes have already exited.
        let _ = killpg(self.pid, Signal::SIGKILL);
        for pid in strays {
            let _ = kill(pid, Signal::SIGKILL);
        }
    }
}

fn descendants(root: Pid) -> Vec<Pid> {
    let parentage: Vec<(Pid, Pid)> = (fs::read_dir("/proc").into_iter().flatten().flatten())
        .filter_map(|entry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
            Some((pid, Pid::from_raw(status_number(pid, "PPid:")?.try_into().ok()?)))
        })
        .collect();
    let mut found = Vec::new();
    let mut parents = vec![root];
    while let Some(next) = parents.pop() {
        let children = parentage.iter().filter(|(_, parent)| *parent == next).map(|(pid, _)| *pid);
        found.extend(children.clone());
        parents.extend(children);
    }
    found
}

fn status_number(pid: Pid, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix(field))?.split_whitespace().next()?.parse().ok()
}
