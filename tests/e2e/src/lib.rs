//! What the end-to-end tests and benchmarks share.

pub mod account;
pub mod gitea;
pub mod policy;
pub mod stack;
pub mod tools;
pub mod world;
