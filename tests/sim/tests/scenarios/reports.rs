//! These scenarios check what operators are told about long stretches of time.

use muster_core::explain::report::Usage;
use muster_core::time::{Time, hours, minutes, seconds};
use serde_json::json;

use crate::scenario::{GITHUB, ONE_BOOT, assert_says, on};

#[test]
fn a_report_counts_the_part_of_a_long_job_that_lies_in_its_window() {
    on(GITHUB, "", async |scenario| {
        let last_hour = async || {
            let since = scenario.now() - hours(1);
            let request = json!({ "command": "usage", "since": since, "from": since, "to": Time(i64::MAX) });
            let total = scenario.ask::<Usage>(request).await.report().total;
            (total.jobs, (total.minutes / 10.0).round() * 10.0)
        };
        scenario.jobs_take(hours(3));
        scenario.starts_within(ONE_BOOT, &[scenario.queue()]).await;
        scenario.pass(hours(2)).await;
        assert_eq!(last_hour().await, (1, 60.0));
        scenario.pass(minutes(90)).await;
        assert_eq!(last_hour().await, (1, 30.0));
    });
}

#[test]
fn why_promises_no_scan_when_the_schedule_has_stopped() {
    on(GITHUB, "", async |scenario| {
        scenario.pass(minutes(2)).await;
        scenario.stop_schedule();
        scenario.lose_webhooks(true);
        scenario.pass(minutes(10)).await;
        let job = scenario.queue();
        assert_says(&scenario.why(job).await.next_step, "No scan has run for 1");
        scenario.cancel(job);
    });
}

/// The idle cost in `docs/deploy.md` is calculated from these counts.
#[test]
fn an_idle_minute_makes_the_calls_that_are_priced() {
    on(GITHUB, "", async |scenario| {
        scenario.pass(minutes(5) + seconds(30)).await;
        scenario.record_calls();
        scenario.pass(minutes(1)).await;
        let count =
            |actions: [&str; 2]| actions.map(|action| scenario.calls(action).len()).iter().sum::<usize>();
        let reads = count(["dynamodb:GetItem", "dynamodb:Query"]);
        let writes = count(["dynamodb:PutItem", "dynamodb:UpdateItem"]);
        assert_eq!((reads, writes, scenario.calls("s3:").len()), (14, 6, 2));
    });
}
