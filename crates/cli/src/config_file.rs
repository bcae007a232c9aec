//! Reading `muster.toml`.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Result, anyhow};
use muster_core::config::Config;

pub const DEFAULT: &str = "muster.toml";

pub fn read(path: &Path) -> Result<Config> {
    let name = path.display().to_string();
    let text = std::fs::read_to_string(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            anyhow!("there is no {name}; name another file, or write one with `muster init`")
        }
        ErrorKind::InvalidData => anyhow!("{name} is not UTF-8, which TOML requires; save it as UTF-8"),
        _ => anyhow!("cannot read {name}: {error}"),
    })?;
    Ok(Config::parse(&name, &text)?)
}
