//! Moves the secrets out of this process's environment, where a job could read them.
//!
//! `/proc/PID/environ` and `ps e` show the environment that a process began with, whatever it removes later. So
//! the command starts itself again in the same process without those variables, and passes them on standard input.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::env;
use std::io::{self, IsTerminal, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// This variable is set when the command starts itself again, to mark the second start.
const MARKER: &str = "MUSTER_HANDOVER";

/// What the first start knew and the second cannot see.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    /// The variables that hold secrets.
    secrets: BTreeMap<String, String>,
    pub has_terminal: bool,
}

impl Handover {
    /// Starts the command again without the secrets in its environment. This returns only in the second start, or
    /// with an error.
    pub fn obtain() -> Result<Self> {
        forbid_inspection().context("cannot hide this process's memory from its jobs")?;
        if env::var_os(MARKER).is_some() {
            return serde_json::from_reader(io::stdin().lock())
                .with_context(|| format!("{MARKER} is for Muster's own use; unset it"));
        }
        let text_variables =
            env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let handover = Self {
            secrets: text_variables.filter(|(name, _)| holds_secret(name)).collect(),
            has_terminal: io::stdin().is_terminal() || io::stderr().is_terminal(),
        };
        match handover.start_again().context("cannot start again without the secrets in the environment")? {}
    }

    /// Returns an environment variable as the user gave it, even if it has been removed as a secret.
    pub fn variable(&self, name: &str) -> Option<String> {
        self.secrets.get(name).cloned().or_else(|| env::var(name).ok())
    }

    fn start_again(&self) -> io::Result<Infallible> {
        let (mut sender, receiver) = UnixStream::pair()?;
        // Nobody reads until the second start, so a full buffer has to be an error instead of a wait.
        sender.set_nonblocking(true)?;
        sender.write_all(&serde_json::to_vec(self)?)?;
        drop(sender);

        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).env(MARKER, "1").stdin(OwnedFd::from(receiver));
        for name in self.secrets.keys() {
            command.env_remove(name);
        }
        Err(command.exec())
    }
}

/// Whether a variable's name suggests a secret. This matches Muster's own variables and others like them, such as the
/// `GITEA_TOKEN` that one of them was copied from.
fn holds_secret(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    ["TOKEN", "SECRET", "PRIVATE_KEY", "PASSWORD"].iter().any(|word| name.contains(word))
}

/// Keeps other processes of the same user, unless that is root, from tracing this one or reading its memory.
#[cfg(target_os = "linux")]
fn forbid_inspection() -> nix::Result<()> {
    nix::sys::prctl::set_dumpable(false)
}

/// Does nothing, because other systems have no such setting that safe code can reach.
#[cfg(not(target_os = "linux"))]
fn forbid_inspection() -> nix::Result<()> {
    Ok(())
}
