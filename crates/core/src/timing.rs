//! The durations that depend on each other. The assertions say how, so a change that breaks one does not compile.
//!
//! A duration that matters to one module alone is a constant there, and those of a pool are in
//! [`Limits`](crate::model::runner::Limits).

use std::time::Duration;

use crate::time::{minutes, seconds};

// Invocations

/// The stack's schedule invokes the reconciler this often.
pub const SCHEDULE_PERIOD: Duration = minutes(1);
pub const WEBHOOK_TIMEOUT: Duration = seconds(60);
pub const RECONCILER_TIMEOUT: Duration = seconds(120);
/// An invocation starts its last pass this long before its timeout, so that the pass's launches can finish.
pub const WIND_DOWN: Duration = seconds(30);
/// The functions' clocks differ by no more than this. A time that is further ahead shows that a clock has jumped.
pub const CLOCKS_DIFFER_BY: Duration = seconds(5);
/// A longer gap between two planning passes is an outage or a jump of the clock.
pub const MAX_GAP_BETWEEN_PASSES: Duration = minutes(3);

const _: () = assert!(is_less(WIND_DOWN, WEBHOOK_TIMEOUT));
// Each scheduled invocation plans until the next has begun.
const _: () = assert!(is_less(SCHEDULE_PERIOD.saturating_add(WIND_DOWN), RECONCILER_TIMEOUT));
// One missed invocation is not taken for an outage.
const _: () = assert!(is_less(SCHEDULE_PERIOD.saturating_mul(2), MAX_GAP_BETWEEN_PASSES));

// The table

/// A call to the table is given up after this long, with all its tries. Gitea waits 5 seconds for a webhook's answer.
pub const TABLE_CALL_TIMEOUT: Duration = seconds(4);
/// A write is stamped before it is sent, and lands no later than this after its stamp.
pub const WRITE_LAG: Duration = seconds(5);
/// One function may plan for this long before another takes over.
pub const LEASE: Duration = seconds(10);

const _: () = assert!(is_less(TABLE_CALL_TIMEOUT, WRITE_LAG));
const _: () = assert!(is_less(TABLE_CALL_TIMEOUT, LEASE));

// Launches

/// The limit for one try of a call to a forge. GitHub gives up after 10 seconds, and its answer then is worth having.
pub const FORGE_CALL_TIMEOUT: Duration = seconds(12);
/// After registering a runner, a launch waits this long to hear that its repository still has its name.
pub const NAME_CHECK_TIMEOUT: Duration = seconds(2);
/// A launch is left to the function that reserved it for this long.
pub const LAUNCH_CLAIM: Duration = seconds(30);
/// By this long after a reservation, an event or a sweep has usually put the runner's task, if any, on its record.
pub const TASK_RECORDED_WITHIN: Duration = seconds(90);
/// For this long, AWS may go on answering that it does not know a task that exists.
pub const TASK_VISIBLE_WITHIN: Duration = minutes(10);
/// A runner that exited as if it had run a job counts as having taken a queued one for at most this long.
pub const UNEXPLAINED_EXIT_GRACE: Duration = minutes(1);

// A launch reads its repository, registers a runner, and checks the repository's name.
const _: () =
    assert!(is_less(FORGE_CALL_TIMEOUT.saturating_mul(2).saturating_add(NAME_CHECK_TIMEOUT), LAUNCH_CLAIM));
const _: () = assert!(is_less(SCHEDULE_PERIOD, TASK_RECORDED_WITHIN));
const _: () = assert!(is_less(TASK_RECORDED_WITHIN, TASK_VISIBLE_WITHIN));

// Scans and retries

/// A job with room in its pool should start within this time, whatever has gone wrong once.
const START_WITHIN: Duration = minutes(10);
/// A launch and a slow boot take this long together.
const LAUNCH_AND_BOOT: Duration = seconds(90);

pub const MAX_SCAN_TIME: Duration = seconds(45);
/// A scan's last calls end, and its results are stored, within this time after `MAX_SCAN_TIME`.
pub const SCAN_WIND_UP: Duration = seconds(5);
/// Every repository is visited this often, where the rate limit allows.
pub const ROTATION: Duration = minutes(4);
/// Every repository's rarer lists are read this often.
pub const FULL_ROTATION: Duration = minutes(30);
/// A run that can gain a job without any sign is listed at least this often.
pub const MAX_MOVING_RUN_INTERVAL: Duration = minutes(3);
/// A cached page is dropped when it has not been used for this long.
pub const ETAG_LIFETIME: Duration = minutes(40);
/// An open breaker lets a trial launch through at least this often.
pub const MAX_BREAKER_DELAY: Duration = minutes(4);
/// Withheld jobs get a trial runner at least this often.
pub const MAX_HOLDBACK_DELAY: Duration = minutes(3);

// A scan ends before the next one is due.
const _: () = assert!(is_less(MAX_SCAN_TIME.saturating_add(SCAN_WIND_UP), SCHEDULE_PERIOD));
// At each visit to a quiet repository, a run that can gain a job without any sign is due to be listed.
const _: () = assert!(is_less(MAX_MOVING_RUN_INTERVAL, ROTATION));
const _: () = assert!(is_less(FULL_ROTATION, ETAG_LIFETIME));
// Each wait must fit twice, because a stale list can hide a job from one visit, and one trial can fail by chance.
const _: () =
    assert!(fits_twice(ROTATION) && fits_twice(MAX_BREAKER_DELAY) && fits_twice(MAX_HOLDBACK_DELAY));

const fn fits_twice(wait: Duration) -> bool {
    is_less(wait.saturating_mul(2).saturating_add(LAUNCH_AND_BOOT), START_WITHIN)
}

/// `Duration` cannot be compared in a constant.
const fn is_less(shorter: Duration, longer: Duration) -> bool {
    shorter.as_millis() < longer.as_millis()
}
