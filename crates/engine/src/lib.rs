//! Muster's I/O: it records what happens, runs the planner from `muster-core`, and carries out the plan.
//!
//! Start with `handlers`, where [`Engine`] has one method for each thing that can happen: a webhook delivery, a task
//! event, the schedule, and an operator's request. The engine reaches the outside world only through [`ports`].

mod backends;
mod context;
mod control;
mod engine;
pub mod error;
pub mod forge;
mod handlers;
#[cfg(feature = "network")]
pub mod logging;
pub mod metrics;
pub mod microvm;
pub mod operator;
pub mod ports;
mod recent;
mod records;
mod scan;
mod scheduled;
mod services;
pub mod webhook;

pub use self::engine::{Deployment, Engine};
pub use self::ports::Ports;
pub use self::webhook::{Answer, Decision, FollowUp};

/// Locks the mutex even if it is poisoned. No lock in this crate guards an invariant that a panic could break.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
