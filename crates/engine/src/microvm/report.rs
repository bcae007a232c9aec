//! Works out a task's state from its VM's state and its report.

use muster_core::model::runner::{Cause, End, TaskObservation};
use muster_core::planner::stop::TaskPhase;
use muster_core::time::Time;
use serde::{Deserialize, Serialize};

use crate::ports::microvms::{Vm, VmState};

/// A job can overwrite its own report with anything, so no more than this is read.
pub(super) const MAX_REPORT_BYTES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Report {
    /// The id of the VM, which its guest writes before it starts the runner.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vm: Option<String>,
    /// The start script's exit code.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// Why Muster terminated the VM, if it did so before the start script had exited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped: Option<String>,
}

/// The outcome of reading a report.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Reading {
    Read(Report),
    /// The report is gone, or holds something else. The VM may be running a job.
    Spoilt,
    /// The bucket did not answer.
    Unavailable,
}

impl Reading {
    pub fn parse(body: &[u8]) -> Self {
        if body.is_empty() {
            return Self::Read(Report::default());
        }
        // The id goes into URLs and logs.
        let is_id = |id: &String| {
            (1..=128).contains(&id.len()) && id.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        let report = serde_json::from_slice::<Report>(body).ok();
        report.filter(|report| report.vm.as_ref().is_none_or(is_id)).map_or(Self::Spoilt, Self::Read)
    }

    pub fn report(&self) -> Option<&Report> {
        if let Self::Read(report) = self { Some(report) } else { None }
    }

    pub fn vm(&self) -> Option<&str> {
        self.report()?.vm.as_deref()
    }

    fn exit_code(&self) -> Option<i32> {
        self.report()?.exit_code
    }

    fn shows_a_start(&self) -> bool {
        *self == Self::Spoilt || self.vm().is_some()
    }
}

/// `vm` is `None` if the service has said nothing of the VM.
pub(super) fn phase(vm: Option<&Vm>, reading: &Reading) -> TaskPhase {
    match reading {
        _ if vm.is_some_and(|vm| vm.state != VmState::Live) => TaskPhase::Stopping,
        Reading::Read(Report { exit_code: Some(_), .. }) => TaskPhase::Exited,
        Reading::Read(Report { vm: None, .. }) => TaskPhase::Pending,
        _ => TaskPhase::Running,
    }
}

/// Neither the report nor the service says when the runner started or exited, so those times are `now`.
pub(super) fn observation(id: String, vm: Option<&Vm>, reading: &Reading, now: Time) -> TaskObservation {
    // The end waits for the bucket, which alone can tell its cause.
    let ended = vm.filter(|vm| vm.state == VmState::Terminated && *reading != Reading::Unavailable);
    let has_exited = matches!(phase(vm, reading), TaskPhase::Exited | TaskPhase::Stopping);
    // A task that is first seen after its exit would otherwise seem to have exited at once.
    let started_at = vm.filter(|_| has_exited).map_or(now, |vm| vm.launched_at);
    TaskObservation {
        id,
        started_at: reading.shows_a_start().then_some(started_at),
        exited_at: has_exited.then(|| vm.and_then(|vm| vm.ended_at).unwrap_or(now)),
        end: ended.map(|vm| end(vm, reading, now)),
    }
}

fn end(vm: &Vm, reading: &Reading, now: Time) -> End {
    let stopped = reading.report().and_then(|report| report.stopped.clone());
    let reached_limit = vm.reason.as_ref().is_some_and(|reason| reason.contains("maximum lifetime"));
    let cause = match reading.exit_code() {
        _ if !reading.shows_a_start() => Cause::CouldNotStart,
        _ if stopped.is_some() => Cause::Stopped,
        Some(code) => Cause::of_exit(code),
        None if reached_limit => Cause::TimeLimit,
        None => Cause::Died,
    };
    let exit =
        reading.exit_code().map_or("the VM reported no exit code".into(), |code| format!("exit code {code}"));
    let details = [stopped, vm.reason.clone(), Some(exit)];
    End::new(vm.ended_at.unwrap_or(now), cause, &Vec::from_iter(details.into_iter().flatten()).join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vm(state: VmState, reason: Option<&str>) -> Vm {
        let reason = reason.map(String::from);
        Vm { id: "vm-1".into(), image: "image".into(), state, launched_at: Time(0), ended_at: None, reason }
    }

    #[test]
    fn only_an_unclaimed_report_shows_that_a_live_vm_has_no_job() {
        let live = vm(VmState::Live, None);
        for (body, expected) in [
            ("", TaskPhase::Pending),
            (r#"{"vm":"vm-1"}"#, TaskPhase::Running),
            (r#"{"vm":"vm-1","exit_code":0}"#, TaskPhase::Exited),
            (r#"{"exit_code":81}"#, TaskPhase::Exited),
            (r#"{"vm":"../images"}"#, TaskPhase::Running),
            (r#"{"vm":"vm-1","exit_code":"none"}"#, TaskPhase::Running),
            ("\u{0}", TaskPhase::Running),
        ] {
            assert_eq!(phase(Some(&live), &Reading::parse(body.as_bytes())), expected, "{body}");
        }
        assert_eq!(phase(Some(&live), &Reading::Unavailable), TaskPhase::Running);
    }

    #[test]
    fn the_cause_of_an_end_comes_from_the_report_and_else_from_the_service() {
        let cause = |reading: &Reading, reason| {
            let ended = vm(VmState::Terminated, reason);
            observation(String::new(), Some(&ended), reading, Time(1)).end.map(|end| end.cause)
        };
        for (body, reason, expected) in [
            ("", Some("The run hook returned HTTP status 500"), Cause::CouldNotStart),
            (r#"{"vm":"vm-1","exit_code":80}"#, None, Cause::Idle),
            (r#"{"vm":"vm-1","exit_code":0,"stopped":"retired"}"#, None, Cause::Stopped),
            (r#"{"vm":"vm-1"}"#, Some("MicroVM exceeded maximum lifetime."), Cause::TimeLimit),
            (r#"{"vm":"vm-1"}"#, None, Cause::Died),
        ] {
            assert_eq!(cause(&Reading::parse(body.as_bytes()), reason), Some(expected), "{body}");
        }
        assert_eq!(cause(&Reading::Unavailable, None), None);
    }
}
