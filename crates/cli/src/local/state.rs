//! What outlives a run: the deployment's identity, and the tasks' logs.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use muster_core::text::fingerprint;

/// The state that one user keeps for one config file on one machine.
pub struct State {
    /// The deployment's id. It is the same from run to run, so that a run removes the registrations that a killed one
    /// left. It is random, so that people who share a config and a forge leave each other's runners alone.
    pub deployment: String,
    pub task_logs: PathBuf,
    /// This lock keeps out a second run, because two runs with one id would take each other's new registrations for
    /// leftovers.
    _lock: File,
}

impl State {
    pub fn open(config: &Path) -> Result<Self> {
        let home = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let home = home.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let name = fingerprint(&*fs::canonicalize(config)?.to_string_lossy(), 6);
        let directory =
            home.context("there is no home directory; set XDG_STATE_HOME")?.join("muster").join(name);
        let unusable = || {
            format!("cannot write in {}; set XDG_STATE_HOME to a place where you can", directory.display())
        };

        let task_logs = directory.join("tasks");
        // The logs hold whatever the jobs print.
        DirBuilder::new().recursive(true).mode(0o700).create(&task_logs).with_context(unusable)?;
        let file = File::options().read(true).append(true).create(true).open(directory.join("deployment"));
        let mut file = file.with_context(unusable)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("`muster local` is already running with {}; stop that one first", config.display())
            }
            locked => locked.with_context(unusable)?,
        }
        Ok(Self { deployment: identity(&mut file).with_context(unusable)?, task_logs, _lock: file })
    }
}

fn identity(file: &mut File) -> io::Result<String> {
    let mut identity = String::new();
    if file.read_to_string(&mut identity)? == 0 {
        identity = format!("local-{:032x}", fastrand::u128(..));
        file.write_all(identity.as_bytes())?;
    }
    Ok(identity)
}
