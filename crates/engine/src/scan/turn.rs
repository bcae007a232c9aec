//! When a piece of work was last tried, how that went, and how long it waits after failures.

use std::time::Duration;

use muster_core::text::truncated;
use muster_core::time::{Time, doubled};
use serde::{Deserialize, Serialize};

const MAX_PROBLEM_CHARS: usize = 400;

/// One round through the work that is due.
#[derive(Clone, Copy, Debug)]
pub(super) struct ScanPass {
    pub number: u64,
    pub began_at: Time,
    /// The time from one pass to the next.
    pub interval: Duration,
    /// How many overdue repositories have their newest runs read before any other visit.
    pub calls_for_overdue: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Complete,
    /// The work ran out of calls or time, and goes on from there at its next turn.
    Unfinished,
    /// The work was cut short because the forge asked for a pause, so its next turn is not in this pass.
    RateLimited,
    /// The work could not make a single call, so it keeps its place in the queue.
    Postponed,
    Failed(String),
}

/// The state of work that has failed one or more times in a row. The back-off is counted in passes, so that no step
/// of the clock can lengthen it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Backoff {
    pub problem: String,
    failures: u32,
    /// The number of the pass in which the work last failed, or `None` if the wait has been waived.
    failed_in_pass: Option<u64>,
}

impl Backoff {
    pub fn after(earlier: Option<&Self>, problem: &str, pass: ScanPass) -> Self {
        Self {
            problem: truncated(problem, MAX_PROBLEM_CHARS),
            failures: earlier.map_or(1, |earlier| earlier.failures.saturating_add(1)),
            failed_in_pass: Some(pass.number),
        }
    }

    /// Whether the wait is over. The wait is one pass after the first failure, and doubles up to `longest`.
    pub fn is_over(&self, pass: ScanPass, longest: Duration) -> bool {
        let wait = doubled(pass.interval, self.failures.saturating_sub(1), longest);
        let passes = wait.div_duration_f64(pass.interval).ceil() as u64;
        self.failed_in_pass.is_none_or(|failed_in| pass.number.abs_diff(failed_in) >= passes)
    }

    pub fn is_lasting(&self) -> bool {
        self.failures > 1
    }

    pub fn waive(&mut self) {
        self.failed_in_pass = None;
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct WorkState {
    /// When the work was last tried. The work that was tried longest ago is next in its queue.
    pub tried_at: Time,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unfinished: bool,
    /// Whether an outage has kept the work from its turns, in which case its next turn comes early.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_behind: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backoff: Option<Backoff>,
    /// What failed about a single job last time. It causes no back-off, so that the other jobs do not have to wait.
    #[serde(skip_serializing_if = "Option::is_none")]
    flaw: Option<String>,
}

impl WorkState {
    pub fn note(&mut self, outcome: &Outcome, pass: ScanPass, started_at: Time) {
        match outcome {
            Outcome::Postponed => return,
            // Work that is cut short has not shown that it no longer fails.
            Outcome::Unfinished | Outcome::RateLimited => {}
            Outcome::Complete => self.backoff = None,
            Outcome::Failed(problem) => {
                self.backoff = Some(Backoff::after(self.backoff.as_ref(), problem, pass));
            }
        }
        self.tried_at = started_at;
        self.is_behind = false;
        self.unfinished = matches!(outcome, Outcome::Unfinished | Outcome::RateLimited);
    }

    pub fn note_flaw(&mut self, problem: Option<&str>) {
        self.flaw = problem.map(|problem| truncated(problem, MAX_PROBLEM_CHARS));
    }

    pub fn problem(&self) -> Option<&str> {
        self.backoff.as_ref().map(|backoff| backoff.problem.as_str()).or(self.flaw.as_deref())
    }

    pub fn is_failing(&self) -> bool {
        self.backoff.is_some()
    }

    pub fn was_tried(&self) -> bool {
        self.tried_at != Time::default()
    }

    /// Whether it is time for work that is done once in each `period`, and backs off for `longest` at most.
    pub fn is_due(&self, pass: ScanPass, period: Duration, longest: Duration) -> bool {
        match &self.backoff {
            Some(backoff) => backoff.is_over(pass, longest),
            None => self.unfinished || self.tried_at + period <= pass.began_at + pass.interval / 2,
        }
    }
}
