//! Runners on MicroVMs.
//!
//! The service gives a VM no tags, no exit code and no events, so each runner has a *report* in the bucket. Muster
//! creates it empty. The VM's guest program writes the VM's id there before it starts the runner, and the exit code
//! afterwards. So a VM whose report is empty has no job, and a VM that the table does not know can be told by the
//! report that names it. For example, if the reply to a launch is lost and the function dies, the next sweep finds the
//! VM's id in the report, and puts it on the runner's record.
//!
//! Jobs hold the role that reads credentials and writes reports. So each key has 128 random bits, which only its own
//! VM is told, and that role can neither list the bucket nor create an object.

mod compute;
mod image_keeper;
mod image_names;
mod report;
mod strays;
mod upkeep;

pub use self::compute::{VmCompute, VmTaskId};
pub(crate) use self::image_keeper::ImageKeeper;
pub(crate) use self::image_names::ImageNames;
pub(crate) use self::strays::StrayFinder;
pub(crate) use self::upkeep::Upkeep;
