//! What Muster knows and how it decides. Nothing here does I/O or reads a clock.

pub mod allowance;
pub mod breaker;
pub mod capabilities;
pub mod config;
pub mod exposure;
pub mod facts;
mod format1;
pub mod health;
pub mod holdback;
pub mod job;
pub mod ledger;
pub mod link;
pub mod notes;
pub mod plan;
pub mod repo;
pub mod report;
pub mod route;
pub mod runner;
pub mod size;
pub mod spend;
pub mod stop;
pub mod text;
pub mod time;
pub mod trouble;
pub mod verdict;
