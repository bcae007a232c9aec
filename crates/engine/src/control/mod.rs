//! Plans and acts. [`ControlLoop`] runs the planner, and [`Executor`] hands each part of a plan to the type that
//! does it.

mod access;
mod auditor;
mod batch;
mod control_loop;
mod executor;
mod janitor;
mod launcher;
mod tasks;

pub(crate) use self::access::AccessChecker;
pub(crate) use self::auditor::Auditor;
pub(crate) use self::control_loop::{ControlLoop, Waker};
pub(crate) use self::executor::Executor;
pub(crate) use self::janitor::Janitor;
pub(crate) use self::launcher::Launcher;
pub(crate) use self::tasks::TaskTracker;
