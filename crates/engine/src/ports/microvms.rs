//! The service that runs MicroVMs and builds their images. It knows nothing of runners, and sends no events.

use async_trait::async_trait;
use bytes::Bytes;
use muster_core::config::Pool;
use muster_core::model::image::{BuildFault, ImageState};
use muster_core::model::runner::Runner;
use muster_core::time::Time;

use super::compute::Launch;
use crate::error::{CallError, Result};

#[async_trait]
pub trait Microvms: Send + Sync {
    /// Starts at most one VM for the runner, however often it is called. [`Launch::Started`] has the VM's own id.
    async fn run(&self, launch: VmLaunch<'_>) -> Launch;
    /// Returns `None` if the service does not know the VM, which may just be too new.
    async fn get(&self, id: &str) -> Result<Option<Vm>>;
    /// Returns every VM of the image that has not ended, or an error.
    async fn list(&self, image: &str) -> Result<Vec<Vm>>;
    /// Ends the VM. This also succeeds if it has ended or is unknown.
    async fn terminate(&self, id: &str) -> Result<()>;
}

#[derive(Clone, Copy)]
pub struct VmLaunch<'a> {
    pub runner: &'a Runner,
    pub image: &'a str,
    /// The objects in the bucket that the VM's guest program reads and writes.
    pub credential_key: &'a str,
    pub report_key: &'a str,
}

#[derive(Clone, Debug)]
pub struct Vm {
    pub id: String,
    pub image: String,
    pub state: VmState,
    pub launched_at: Time,
    pub ended_at: Option<Time>,
    /// What the service says of the VM's state, in its own words.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VmState {
    /// The VM is starting or running.
    Live,
    Terminating,
    Terminated,
}

#[async_trait]
pub trait ImageBuilder: Send + Sync {
    /// Returns the zip archive of the pool's Dockerfile and the files beside it, which ships with the functions.
    fn context(&self, pool: &Pool) -> Result<Bytes>;
    /// Starts to build an image from the archive at `context_key` in the bucket.
    async fn build(&self, pool: &Pool, name: &str, context_key: &str) -> BuildStart;
    async fn state(&self, name: &str) -> Result<ImageState>;
    /// Returns the name of every image that starts with `prefix` and is not being deleted, or an error.
    async fn names(&self, prefix: &str) -> Result<Vec<String>>;
    async fn delete(&self, name: &str) -> Result<Deletion>;
}

#[derive(Debug)]
pub enum BuildStart {
    Started,
    Refused(BuildFault, CallError),
    /// The call may or may not have started a build.
    Unknown(CallError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletion {
    /// The image is gone, or is being deleted.
    Done,
    /// The image stays, because it is still being built or a VM runs on it.
    InUse,
}
