//! Why a config cannot become a stack.

use std::io;
use std::path::{Path, PathBuf};

use muster_core::config::ConfigError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("could not {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error(
        "stack.ca_file: {} holds no PEM certificate; convert a DER file with `openssl x509 -inform der`",
        .0.display()
    )]
    NoCertificate(PathBuf),
    #[error(
        "pools.{0}.capacity_provider: tasks on instances get no public address, and the stack's own VPC \
         has no NAT; set stack.vpc and stack.subnets to subnets that have one"
    )]
    NoEgress(String),
    #[error("pools.{pool}.dockerfile: {} {problem}", path.display())]
    Dockerfile { pool: String, path: PathBuf, problem: String },
    #[error("{what} would take {size} bytes, and AWS allows {limit}; {advice}")]
    TooLarge { what: String, size: usize, limit: usize, advice: &'static str },
    #[error("{} is not a checkout of Muster: it has no functions/webhook", .0.display())]
    NotACheckout(PathBuf),
}

impl Error {
    pub(crate) fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { action, path: path.into(), cause }
    }

    pub(crate) fn unless_within(
        limit: usize,
        size: usize,
        what: &str,
        advice: &'static str,
    ) -> Result<(), Self> {
        if size <= limit { Ok(()) } else { Err(Self::TooLarge { what: what.into(), size, limit, advice }) }
    }
}
