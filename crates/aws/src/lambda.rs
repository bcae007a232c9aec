//! How long a Lambda invocation may go on working.

use muster_core::time::{Time, hours, minutes};
use muster_core::timing::WIND_DOWN;

/// Returns when an invocation starts its last pass. `deadline` is the one that Lambda gave it, in epoch milliseconds.
pub fn last_pass_at(deadline: u64, now: Time) -> Time {
    // `cargo lambda watch` gives every invocation a deadline in 1970.
    let deadline = Some(Time(deadline.cast_signed())).filter(|at| *at > now - hours(24));
    deadline.unwrap_or(now + minutes(1)) - WIND_DOWN
}

#[cfg(test)]
mod tests {
    use muster_core::time::seconds;

    use super::*;

    #[test]
    fn only_a_deadline_that_cannot_be_real_is_replaced() {
        let now = Time(1_800_000_000_000);
        assert_eq!(last_pass_at(1_800_000_120_000, now), now + seconds(90));
        assert_eq!(last_pass_at(1_799_999_999_000, now), now - seconds(31));
        assert_eq!(last_pass_at(600_000, now), now + seconds(30));
    }
}
