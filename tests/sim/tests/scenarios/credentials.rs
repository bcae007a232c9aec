//! Muster replaces an App's token once its permissions are fixed, and tells why making a token failed.

use muster_core::time::{hours, minutes, seconds};
use muster_sim::{Misbehaviour, Outage};

use crate::scenario::{GITHUB, LABELS, ONE_BOOT, on, reply, retry_after};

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

#[test]
fn a_token_that_expires_while_the_forge_is_down_is_asked_for_only_now_and_then() {
    on(GITHUB, "", async |scenario| {
        scenario.use_app(GITHUB, "acme");
        let repos = Vec::from_iter((0..20).map(|number| format!("acme/repo-{number}")));
        repos.iter().for_each(|repo| scenario.add_repo(repo));
        scenario.pass(minutes(55)).await;
        let jobs = Vec::from_iter(repos.iter().take(3).map(|repo| scenario.queue_in(repo, LABELS)));
        scenario.misbehave(3, Misbehaviour::PullFails);
        scenario.pass(seconds(10)).await;
        scenario.begin_outage(Outage::Forges);
        scenario.pass(minutes(10)).await;

        scenario.record_calls();
        scenario.pass(hours(1)).await;
        let asked = scenario.calls("/installation").len();
        assert!((1..=600).contains(&asked), "a token was asked for {asked} times in an hour");

        scenario.end_outages();
        scenario.starts_within(minutes(3) + ONE_BOOT, &jobs).await;
    });
}
