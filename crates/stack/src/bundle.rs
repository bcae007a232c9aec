//! The files that ship with the functions.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use muster_core::config::Config;

use crate::{Error, build_context, dockerfile};

pub(crate) const CONFIG_FILE: &str = "muster.toml";
pub(crate) const CA_FILE: &str = "ca.pem";

/// A config with the files that it names.
#[derive(Clone, Debug)]
pub struct Bundle {
    pub config: Config,
    text: String,
    /// The certificates in `stack.ca_file`, as PEM.
    pub certificates: Option<String>,
    /// The whole Dockerfile of each pool of MicroVMs, by the pool's name.
    pub(crate) dockerfiles: BTreeMap<String, String>,
}

impl Bundle {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::new(path, fs::read_to_string(path).map_err(Error::file("read", path))?)
    }

    /// Builds a bundle from `text`, which is the config at `path`. The files that it names are relative to
    /// its directory.
    pub fn new(path: &Path, text: String) -> Result<Self, Error> {
        let config = Config::parse(&path.display().to_string(), &text)?;
        let beside = |name: &String| path.with_file_name("").join(name);
        let certificates =
            config.stack.ca_file.as_ref().map(|name| read_certificates(&beside(name))).transpose()?;
        let mut dockerfiles = BTreeMap::new();
        for pool in config.pools.values().filter(|pool| pool.is_microvm()) {
            let own = pool
                .dockerfile
                .as_ref()
                .map(|name| dockerfile::read(&pool.name, &beside(name)))
                .transpose()?;
            dockerfiles.insert(pool.name.clone(), build_context::dockerfile(&config, pool, own.as_deref()));
        }
        Ok(Self { config, text, certificates, dockerfiles })
    }

    /// Writes what the functions find under `/opt`.
    pub fn write(&self, directory: &Path) -> Result<(), Error> {
        write_file(directory, CONFIG_FILE, &self.text)?;
        for (pool, dockerfile) in &self.dockerfiles {
            let name = self.config.pools[pool].build_context_file();
            let archive = build_context::archive(dockerfile, self.certificates.as_deref());
            write_file(directory, &name, archive.map_err(Error::file("write", Path::new(&name)))?)?;
        }
        self.certificates.iter().try_for_each(|pem| write_file(directory, CA_FILE, pem))
    }
}

pub(crate) fn write_file(directory: &Path, name: &str, contents: impl AsRef<[u8]>) -> Result<(), Error> {
    let path = directory.join(name);
    fs::create_dir_all(directory)
        .and_then(|()| fs::write(&path, contents))
        .map_err(Error::file("write", &path))
}

/// Reads only the certificates in a file, so that a private key saved in the same file never ships.
fn read_certificates(path: &Path) -> Result<String, Error> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let bytes = fs::read(path).map_err(Error::file("read stack.ca_file,", path))?;
    let is_base64 = |line: &&str| line.chars().all(|c| c.is_ascii_alphanumeric() || "+/=".contains(c));
    let pem: String = String::from_utf8_lossy(&bytes)
        .split(BEGIN)
        .skip(1)
        .filter_map(|block| Some(block.split_once(END)?.0.split_whitespace().collect::<Vec<_>>()))
        .filter(|lines| !lines.is_empty() && lines.iter().all(is_base64))
        .map(|lines| format!("{BEGIN}\n{}\n{END}\n", lines.join("\n")))
        .collect();
    if pem.is_empty() { Err(Error::NoCertificate(path.into())) } else { Ok(pem) }
}
