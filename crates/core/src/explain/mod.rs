//! What the operator commands say about a job, about the stack's health, and about usage.

pub mod images;
pub mod report;
pub mod status;
pub mod verdict;
