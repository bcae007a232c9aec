//! A host is what takes the place of an image's build and of a VM's guest.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;

use crate::aws::host::StopSignal;

/// What an image is built from.
#[derive(Debug)]
pub struct Recipe {
    /// The files of the archive, by path.
    pub files: BTreeMap<String, Vec<u8>>,
    pub environment: BTreeMap<String, String>,
    pub hook_port: u16,
    pub memory_mib: u64,
    pub(super) request: Value,
}

/// A VM that is about to start.
pub struct Guest {
    pub vm_id: String,
    pub recipe: Arc<Recipe>,
    pub role: Option<String>,
    pub payload: Option<String>,
    pub termination: StopSignal,
}

#[async_trait]
pub trait VmHost: Send + Sync + 'static {
    /// Builds an image, and calls its `ready` and `validate` hooks. The error says why the build failed.
    async fn build(&self, recipe: Arc<Recipe>) -> Result<(), String>;
    /// Calls the VM's `run` hook, and at its termination the `terminate` hook. An error ends the VM with that reason.
    async fn run(&self, guest: Guest) -> Result<(), String>;
}

pub(super) struct Idle;

#[async_trait]
impl VmHost for Idle {
    async fn build(&self, _recipe: Arc<Recipe>) -> Result<(), String> {
        Ok(())
    }

    async fn run(&self, guest: Guest) -> Result<(), String> {
        guest.termination.received().await;
        Ok(())
    }
}
