//! This crate runs the real engine and planner against models of Lambda, DynamoDB, S3, ECS, MicroVMs, runners
//! and both forges. A run uses one thread and virtual time, so its seed reproduces it. See `docs/reliability.md`.
//!
//! [`simulate`] gives a script a [`World`]. A referee checks the promises throughout, from what happens to
//! jobs, tasks and registrations, and [`World::settle`] returns its verdict.

mod bucket;
mod conditions;
mod ecs;
mod figures;
mod forges;
mod functions;
mod images;
mod link;
mod microvms;
mod neighbours;
mod preset;
mod referee;
mod report;
mod script;
mod store;
mod task;
mod workload;
mod world;
mod write_capacity;

pub use self::conditions::{Conditions, Outage};
pub use self::ecs::{SimTask, TaskDetails, billed_time};
pub use self::figures::{Figures, Samples};
pub use self::forges::HOSTED;
pub use self::images::SimImage;
pub use self::link::Fault;
pub use self::preset::{LongRun, Preset};
pub use self::referee::{Breach, Promise};
pub use self::report::Report;
pub use self::task::Misbehaviour;
pub use self::workload::{Habits, Workload};
pub use self::world::{DEPLOYMENT, World, simulate};
