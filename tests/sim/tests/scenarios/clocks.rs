//! The functions' clock jumps, while ECS and the forges keep the true time.

use jiff::SignedDuration;
use muster_core::time::{minutes, seconds};

use crate::scenario::{ONE_BOOT, on_both};

#[test]
fn a_step_forward_stops_no_young_job_whether_it_began_before_or_after() {
    on_both("", async |scenario| {
        scenario.jobs_take(minutes(20));
        let before = scenario.queue();
        scenario.pass(minutes(3)).await;
        scenario.step_clock(SignedDuration::from_hours(7));
        let after = scenario.queue();

        scenario.finish(&[before, after]).await;
        assert_eq!(scenario.calls("ecs:StopTask"), []);
    });
}

#[test]
fn a_step_back_delays_no_launch() {
    on_both("max_runners = 40", async |scenario| {
        let before = scenario.queue_many(20);
        scenario.pass(seconds(3)).await;
        scenario.step_clock(SignedDuration::from_mins(-10));
        let after = scenario.queue_many(20);

        scenario.starts_within(ONE_BOOT, &after).await;
        scenario.finish(&[before, after].concat()).await;
    });
}
