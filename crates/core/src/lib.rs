//! What Muster knows and how it decides. Nothing in this crate does I/O or reads a clock.
//!
//! Start with [`planner::plan`]. It takes the [`config`] and the records of the [`model`], and returns the runners
//! to launch, the other actions to take, and a reason for each job that still waits. [`explain`] puts those reasons
//! into words.

pub mod backend;
pub mod config;
pub mod explain;
pub mod forge;
pub mod link;
pub mod model;
pub mod planner;
pub mod route;
pub mod text;
pub mod time;
pub mod timing;
