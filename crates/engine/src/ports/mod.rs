//! What the engine needs from the outside world, as one small trait for each service.
//!
//! `muster-aws` implements these for a deployed stack, and the simulation implements them in memory.

pub mod bucket;
pub mod clock;
pub mod compute;
pub mod microvms;
pub mod secrets;
pub mod store;
pub mod transport;

use std::sync::Arc;

use self::bucket::Bucket;
use self::clock::Clock;
use self::compute::Compute;
use self::microvms::{ImageBuilder, Microvms};
use self::secrets::SecretSource;
use self::store::Store;
use self::transport::Transport;

#[derive(Clone)]
pub struct Ports {
    pub store: Arc<dyn Store>,
    /// Runs the tasks that are containers. The engine makes the [`Compute`] for MicroVMs out of `microvms` and `bucket`.
    pub compute: Arc<dyn Compute>,
    pub microvms: Arc<dyn Microvms>,
    pub image_builder: Arc<dyn ImageBuilder>,
    pub bucket: Arc<dyn Bucket>,
    pub secrets: Arc<dyn SecretSource>,
    pub transport: Arc<dyn Transport>,
    pub clock: Clock,
}
