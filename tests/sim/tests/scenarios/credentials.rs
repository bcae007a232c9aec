//! An App's token follows what was fixed on the forge, and a failure to make one keeps its class.

use muster_core::time::{minutes, seconds};

use crate::scenario::{GITHUB, ONE_BOOT, on, reply, retry_after};

#[test]
fn a_permission_that_is_granted_later_is_used_without_waiting_for_the_token_to_expire() {
    on(GITHUB, "", async |scenario| {
        scenario.use_app(GITHUB, "acme");
        scenario.on_forge(|forge| forge.set_app_manages_runners("acme", false));
        let job = scenario.queue();
        scenario.pass(minutes(15)).await;
        assert_eq!(scenario.tasks().len(), 0);
        let tokens = scenario.calls("/access_tokens").len();
        assert!(tokens <= 15, "{tokens} tokens were made in vain");

        scenario.on_forge(|forge| forge.set_app_manages_runners("acme", true));
        scenario.starts_within(minutes(8) + ONE_BOOT, &[job]).await;
    });
}

#[test]
fn a_new_token_that_is_not_valid_yet_is_tried_again_and_not_replaced() {
    on(GITHUB, "", async |scenario| {
        scenario.stop_schedule();
        scenario.use_app(GITHUB, "acme");
        scenario.inject("/repos/acme/widgets", 1, reply(401, r#"{"message":"Bad credentials"}"#));

        scenario.starts_within(ONE_BOOT, &[scenario.queue()]).await;
        assert_eq!(scenario.calls("/access_tokens").len(), 1);
    });
}

#[test]
fn a_rate_limit_on_making_a_token_is_waited_out_and_not_called_a_refusal() {
    on(GITHUB, "", async |scenario| {
        scenario.stop_schedule();
        scenario.use_app(GITHUB, "acme");
        scenario.inject("/access_tokens", 1, retry_after(403, 120));
        let job = scenario.queue();
        scenario.pass(seconds(30)).await;

        let codes: Vec<_> = scenario.status().await.faults.into_iter().map(|fault| fault.code).collect();
        assert!(codes.contains(&"rate_limited".into()), "{codes:?}");
        assert!(!codes.contains(&"breaker_open".into()), "{codes:?}");
        assert_eq!(scenario.calls("/access_tokens").len(), 1);
        scenario.finish(&[job]).await;
    });
}
