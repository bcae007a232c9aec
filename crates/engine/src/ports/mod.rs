//! What the engine needs from the outside world, as one small trait for each service.
//!
//! `muster-aws` implements these for a deployed stack, and the simulation implements them in memory.

pub mod bucket;
pub mod clock;
pub mod compute;
pub mod secrets;
pub mod store;
pub mod transport;

use std::sync::Arc;

use self::bucket::Bucket;
use self::clock::Clock;
use self::compute::Compute;
use self::secrets::SecretSource;
use self::store::Store;
use self::transport::Transport;

#[derive(Clone)]
pub struct Ports {
    pub store: Arc<dyn Store>,
    pub compute: Arc<dyn Compute>,
    pub bucket: Arc<dyn Bucket>,
    pub secrets: Arc<dyn SecretSource>,
    pub transport: Arc<dyn Transport>,
    pub clock: Clock,
}
