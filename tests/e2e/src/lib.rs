//! What the end-to-end tests and benchmarks share.

pub mod account;
pub mod deployed;
pub mod gitea;
pub mod github_site;
pub mod guest;
pub mod policy;
pub mod real_runner;
pub mod stack;
pub mod tools;
pub mod world;
