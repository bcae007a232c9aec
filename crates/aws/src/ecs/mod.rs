//! Runners as ECS tasks.

#[cfg(feature = "sdk")]
pub(crate) mod client;
mod task;

pub use self::task::{CONTAINER, Container, EcsTask, group, shortage, started_by};
