//! Reads `muster.toml` and the files that it names.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Result, anyhow};
use muster_core::config::{Config, Forge};
use muster_engine::ports::transport::Network;
use muster_stack::Bundle;

pub const DEFAULT: &str = "muster.toml";

pub fn read(path: &Path) -> Result<Config> {
    Ok(Config::parse(&path.display().to_string(), &text(path)?)?)
}

/// Reads the config together with the files that it names.
pub fn read_bundle(path: &Path) -> Result<Bundle> {
    Ok(Bundle::new(path, text(path)?)?)
}

/// Returns the transport for calls to the config's forges, which also trusts the certificates in `stack.ca_file`.
pub fn network(bundle: &Bundle) -> Result<Network> {
    let Some(pem) = &bundle.certificates else { return Ok(Network::default()) };
    Network::trusting(pem.as_bytes()).map_err(|why| anyhow!("cannot use stack.ca_file: {why}"))
}

/// Returns the prefix of the environment variables that hold a forge's secrets, such as `MUSTER_GITHUB`.
pub fn variable_prefix(forge: &Forge) -> String {
    format!("MUSTER_{}", forge.name.to_ascii_uppercase().replace('-', "_"))
}

fn text(path: &Path) -> Result<String> {
    let name = path.display();
    std::fs::read_to_string(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            anyhow!("there is no {name}; name another file, or write one with `muster init`")
        }
        ErrorKind::InvalidData => anyhow!("{name} is not UTF-8, which TOML requires; save it as UTF-8"),
        _ => anyhow!("cannot read {name}: {error}"),
    })
}
