//! What the end-to-end tests and benchmarks share.

pub mod gitea;
pub mod policy;
pub mod stack;
pub mod tools;
