//! The records that Muster stores, and the values that they are made of.
//!
//! These types are the table's format. Read "Changing a stored format" in `CONTRIBUTING.md` before you rename a
//! field or a variant.

pub mod allowance;
pub mod breaker;
pub mod exposure;
mod format1;
pub mod health;
pub mod holdback;
pub mod image;
pub mod job;
pub mod ledger;
pub mod notes;
pub mod records;
pub mod repo;
pub mod runner;
pub mod size;
pub mod spend;
