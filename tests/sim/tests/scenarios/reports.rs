//! What operators are told about long stretches of time.

use muster_core::report::Usage;
use muster_core::time::{Time, hours, minutes};
use serde_json::json;

use crate::scene::{GITHUB, ONE_BOOT, assert_says, on};

#[test]
fn a_report_counts_the_part_of_a_long_job_that_lies_in_its_window() {
    on(GITHUB, "", async |scene| {
        let last_hour = async || {
            let since = scene.now() - hours(1);
            let request = json!({ "command": "usage", "since": since, "from": since, "to": Time(i64::MAX) });
            let total = scene.ask::<Usage>(request).await.report().total;
            (total.jobs, (total.minutes / 10.0).round() * 10.0)
        };
        scene.jobs_take(hours(3));
        scene.starts_within(ONE_BOOT, &[scene.queue()]).await;
        scene.pass(hours(2)).await;
        assert_eq!(last_hour().await, (1, 60.0));
        scene.pass(minutes(90)).await;
        assert_eq!(last_hour().await, (1, 30.0));
    });
}

#[test]
fn why_promises_no_scan_when_the_schedule_has_stopped() {
    on(GITHUB, "", async |scene| {
        scene.pass(minutes(2)).await;
        scene.stop_schedule();
        scene.lose_webhooks(true);
        scene.pass(minutes(10)).await;
        let job = scene.queue();
        assert_says(&scene.why(job).await.next_step, "No scan has run for 1");
        scene.cancel(job);
    });
}
