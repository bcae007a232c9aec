//! The functions' clock jumps, while ECS and the forges keep the true time.

use jiff::SignedDuration;
use muster_core::time::{minutes, seconds};

use crate::scene::{ONE_BOOT, on_both};

#[test]
fn a_step_forward_stops_no_young_job_whether_it_began_before_or_after() {
    on_both("", async |scene| {
        scene.jobs_take(minutes(20));
        let before = scene.queue();
        scene.pass(minutes(3)).await;
        scene.step_clock(SignedDuration::from_hours(7));
        let after = scene.queue();

        scene.finish(&[before, after]).await;
        assert_eq!(scene.calls("ecs:StopTask"), []);
    });
}

#[test]
fn a_step_back_delays_no_launch() {
    on_both("max_runners = 40", async |scene| {
        let before = scene.queue_many(20);
        scene.pass(seconds(3)).await;
        scene.step_clock(SignedDuration::from_mins(-10));
        let after = scene.queue_many(20);

        scene.starts_within(ONE_BOOT, &after).await;
        scene.finish(&[before, after].concat()).await;
    });
}
