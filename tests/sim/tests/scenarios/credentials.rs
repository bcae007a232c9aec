//! An App's token follows what was fixed on the forge, and a failure to make one keeps its class.

use muster_core::time::{minutes, seconds};
use muster_sim::Mishap;

use crate::scene::{GITHUB, ONE_BOOT, on, reply};

#[test]
fn a_permission_that_is_granted_later_is_used_without_waiting_for_the_token_to_expire() {
    on(GITHUB, "", async |scene| {
        scene.use_app(GITHUB, "acme");
        scene.on_forge(|forge| forge.set_app_manages_runners("acme", false));
        let job = scene.queue();
        scene.pass(minutes(15)).await;
        assert_eq!(scene.tasks().len(), 0);
        let tokens = scene.calls("/access_tokens").len();
        assert!(tokens <= 15, "{tokens} tokens were made in vain");

        scene.on_forge(|forge| forge.set_app_manages_runners("acme", true));
        scene.starts_within(minutes(8) + ONE_BOOT, &[job]).await;
    });
}

#[test]
fn a_new_token_that_is_not_valid_yet_is_tried_again_and_not_replaced() {
    on(GITHUB, "", async |scene| {
        scene.stop_schedule();
        scene.use_app(GITHUB, "acme");
        scene.inject("/repos/acme/widgets", 1, reply(401, r#"{"message":"Bad credentials"}"#));

        scene.starts_within(ONE_BOOT, &[scene.queue()]).await;
        assert_eq!(scene.calls("/access_tokens").len(), 1);
    });
}

#[test]
fn a_rate_limit_on_making_a_token_is_waited_out_and_not_called_a_refusal() {
    on(GITHUB, "", async |scene| {
        scene.stop_schedule();
        scene.use_app(GITHUB, "acme");
        let pause = http::Response::builder().status(403).header("retry-after", "120");
        scene.inject("/access_tokens", 1, Mishap::Reply(pause.body("Slow down".into()).unwrap()));
        let job = scene.queue();
        scene.pass(seconds(30)).await;

        let codes: Vec<_> = scene.status().await.faults.into_iter().map(|fault| fault.code).collect();
        assert!(
            codes.contains(&"rate_limited".into()) && !codes.contains(&"breaker_open".into()),
            "{codes:?}"
        );
        assert_eq!(scene.calls("/access_tokens").len(), 1);
        scene.finish(&[job]).await;
    });
}
