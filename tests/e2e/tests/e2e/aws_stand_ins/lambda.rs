use std::time::Duration;

use futures::FutureExt;
use muster_sandbox::aws::lambda::{Config, Encoding, Failure, Function, Gateway, Slots};
use serde_json::json;

use super::until_dead;

/// A runtime whose events are shell commands. `answer` posts its process id.
const RUNTIME: &str = r#"
call() {
  exec 3<>"/dev/tcp/${AWS_LAMBDA_RUNTIME_API/://}"
  printf '%s /2018-06-01/runtime/invocation/%s HTTP/1.0\r\ncontent-length: %s\r\n\r\n%s' "$1" "$2" "${#3}" "$3" >&3
  reply=$(tr -d '\r' <&3)
}
answer() { call POST "$id/${1:-response}" $$; }
while call GET next; do
  id=$(sed -n 's/^lambda-runtime-aws-request-id: //p' <<<"$reply")
  eval "$(tail -n 1 <<<"$reply" | tr -d '"')"
done
"#;

fn function(change: impl FnOnce(&mut Config)) -> Function {
    let mut config = Config::new("test", "bash");
    config.arguments = vec!["-c".into(), RUNTIME.into()];
    change(&mut config);
    Function::new(config).unwrap()
}

#[tokio::test]
async fn an_instance_is_reused_once_it_asks_for_the_next_event() {
    let function = function(|config| config.slots = Slots::new(1));
    let first = function.invoke(&json!("answer; echo afterwards")).await;
    let second = function.invoke_when_free(&json!("answer error")).await;

    assert_eq!((first.cold_start, second.cold_start), (true, false));
    assert_eq!(second.result, Err(Failure::Error(first.result.unwrap())));
    function.idle().await;
    assert_eq!(function.output(), "afterwards\n");
    assert!(function.peak_rss().is_some());
}

#[tokio::test]
async fn an_instance_that_works_on_after_answering_is_busy_until_killed() {
    let function = function(|_| ());
    let busy = function.invoke(&json!("answer; sleep 600")).await.result.unwrap();
    let other = function.invoke(&json!("answer")).await.result.unwrap();
    assert_ne!(busy, other);

    function.kill_all();
    function.idle().await;
    until_dead(&busy.to_string()).await;
    until_dead(&other.to_string()).await;
    assert!(function.invoke(&json!("answer")).await.cold_start);
}

#[tokio::test]
async fn with_the_accounts_slots_taken_a_request_is_refused_and_an_event_is_kept() {
    let slots = Slots::new(1);
    let [one, other] = [(); 2].map(|()| function(|config| config.slots = slots.clone()));
    let answer = json!("answer");
    one.invoke(&json!("answer; sleep 600")).await.result.unwrap();
    assert_eq!(other.invoke(&answer).await.result, Err(Failure::Throttled));

    let mut event = Box::pin(other.invoke_when_free(&answer));
    assert!((&mut event).now_or_never().is_none());
    assert_eq!(other.cold_starts(), 0);
    one.kill_all();
    event.await.result.unwrap();
}

#[tokio::test]
async fn a_crash_and_a_missed_deadline_fail_the_invocation() {
    assert_eq!(function(|_| ()).invoke(&json!("exit 9")).await.result, Err(Failure::Exited(9)));
    let hasty = function(|config| config.timeout = Duration::from_millis(50));
    assert_eq!(hasty.invoke(&json!("sleep 600")).await.result, Err(Failure::TimedOut));
}

#[test]
fn each_gateway_wraps_a_request_in_its_own_way() {
    let headers = [("X-Event", "a"), ("X-Event", "b")];
    let http = Gateway::HttpApi.post("/hook", &headers, b"{}", Encoding::Base64);
    assert_eq!([&http["rawPath"], &http["headers"]["x-event"], &http["body"]], ["/hook", "a,b", "e30="]);
    let rest = Gateway::RestApi.post("/hook", &headers, b"{}", Encoding::Plain);
    assert_eq!([&rest["path"], &rest["headers"]["X-Event"], &rest["body"]], ["/hook", "b", "{}"]);
}
