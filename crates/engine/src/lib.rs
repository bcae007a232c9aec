//! Muster's I/O: it records facts, runs the planner from `muster-core`, and carries out the plan.
//!
//! [`Engine`] has one entry for each thing that can happen: a webhook delivery, a task event, the schedule,
//! and an operator's request.

mod access;
mod actions;
mod audit;
#[cfg(feature = "aws")]
pub mod aws;
pub mod bucket;
pub mod clock;
pub mod compute;
pub mod delivery;
mod dispatcher;
mod drive;
mod engine;
pub mod error;
pub mod forge;
mod intake;
mod launch;
#[cfg(feature = "aws")]
pub mod logging;
pub mod metrics;
pub mod operator;
mod recent;
mod reconcile;
mod record;
mod scan;
pub mod secrets;
pub mod store;
mod sweep;
mod teardown;
pub mod transport;
mod view;

pub use self::engine::{Deployment, Engine, Parts, RunnerLogs};
pub use self::intake::{Answer, Decision, FollowUp};

/// No lock here guards an invariant that a panic could break.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
