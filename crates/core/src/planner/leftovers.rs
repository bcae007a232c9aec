//! The two decisions that a sweep makes about what it finds outside the table.

use crate::model::records::Stored;
use crate::model::runner::Runner;
use crate::time::Time;

/// Whether a runner that the compute service did not describe has no task. `listed` are the ids of the tasks that
/// the service listed at `listed_at`. A new task can be missing from both answers for some minutes.
pub fn is_lost(runner: &Runner, listed: &[String], listed_at: Time) -> bool {
    runner.should_be_visible(listed_at) && runner.progress.task.as_ref().is_none_or(|id| !listed.contains(id))
}

/// Whether one of Muster's own registrations, which the forge listed as offline at `listed_at`, may be removed.
///
/// A runner is offline while it boots, so a registration stays while its runner has a reservation or a live record.
/// If the record was closed after the list was read, the clean-up that closed it has removed the registration.
pub fn is_leftover(record: Option<&Stored<Runner>>, is_reserved: bool, listed_at: Time) -> bool {
    match record {
        Some(record) => record.progress.cleaned && record.written_at < listed_at,
        None => !is_reserved,
    }
}
