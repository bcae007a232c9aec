use hmac::{Hmac, KeyInit, Mac};
use http::HeaderMap;
use muster_core::config::ForgeKind::{self, Gitea, Github};
use muster_core::model::job::JobState;
use muster_core::model::repo::RepoInfo;
use muster_engine::ports::secrets::{Secret, Secrets};
use muster_engine::webhook::delivery::{Delivery, Event};
use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};
use sha2::Sha256;

const SECRET: &str = "It's a Secret to Everybody";

fn payload(action: &str, status: &str) -> Value {
    json!({
        "action": action,
        "workflow_job": { "id": 7, "run_id": 3, "status": status, "name": "build", "labels": ["ecs"], "runner_name": "r" },
        "repository": { "full_name": "acme/widgets", "private": true },
    })
}

fn headers(signed: &[u8], content_type: &str) -> HeaderMap {
    let digest = Hmac::<Sha256>::new_from_slice(SECRET.as_bytes())
        .unwrap()
        .chain_update(signed)
        .finalize()
        .into_bytes();
    let pairs = [
        ("x-github-event", "workflow_job"),
        ("content-type", content_type),
        ("x-hub-signature-256", &format!("sha256={}", hex::encode(digest))),
    ];
    pairs.into_iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

fn event(body: &str) -> Result<Event, String> {
    Delivery { headers: &headers(b"", "application/json"), body: body.as_bytes() }.event()
}

fn trusted(headers: &HeaderMap, body: &[u8], forge: ForgeKind) -> bool {
    Delivery { headers, body }.is_signed_with(&["another".into(), SECRET.into()], forge)
}

#[test]
fn githubs_published_test_vector_verifies() {
    let signature = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17";
    let headers =
        HeaderMap::from_iter([("x-hub-signature-256".parse().unwrap(), signature.parse().unwrap())]);
    assert!(trusted(&headers, b"Hello, World!", Github));
}

#[test]
fn an_empty_secret_verifies_nothing() {
    let digest = Hmac::<Sha256>::new_from_slice(b"").unwrap().chain_update(b"{}").finalize().into_bytes();
    let headers =
        HeaderMap::from_iter([("x-gitea-signature".parse().unwrap(), hex::encode(digest).parse().unwrap())]);
    assert!(!Delivery { headers: &headers, body: b"{}" }.is_signed_with(&[Secret::from(" \n")], Gitea));
}

#[test]
fn a_pasted_secret_loses_its_line_end_and_a_broken_one_is_not_quoted() {
    let secrets =
        Secrets::parse(r#"{"version": 1, "forges": {"a": {"token": "abc\r\n", "later": 1}}}"#).unwrap();
    assert_eq!(secrets.forges["a"].token.as_ref().unwrap().expose(), "abc");
    assert!(!format!("{secrets:?}").contains("abc"));
    assert!(!Secrets::parse(r#"{"version": 1, "forges": {"a": "abc"}}"#).unwrap_err().contains("abc"));
    assert!(Secrets::parse(r#"{"version": 2, "forges": {}}"#).unwrap_err().contains("newer Muster"));
}

#[test]
fn the_action_and_the_status_are_read_together() {
    for (action, status, state, named) in [
        ("queued", "queued", JobState::Queued, false),
        ("queued", "waiting", JobState::Waiting, false),
        ("queued", "some_new_status", JobState::Waiting, false),
        ("queued", "in_progress", JobState::Running, true),
        ("waiting", "queued", JobState::Waiting, false),
        ("in_progress", "queued", JobState::Running, true),
        ("completed", "in_progress", JobState::Done, true),
    ] {
        let Ok(Event::Job { observation, .. }) = event(&payload(action, status).to_string()) else {
            panic!("{action} {status}")
        };
        assert_eq!((observation.state, observation.runner.is_some()), (state, named), "{action} {status}");
    }
    assert!(matches!(event(&payload("some_new_action", "queued").to_string()), Ok(Event::Unused(_))));
}

#[test]
fn deep_nesting_is_skipped_or_refused_and_overflows_no_stack() {
    let nested = format!("{}{}", "[".repeat(500_000), "]".repeat(500_000));
    let plain = payload("queued", "queued").to_string();
    assert_eq!(event(&plain.replacen('{', &format!("{{\"extra\":{nested},"), 1)), event(&plain));
    assert!(event(&plain.replace("[\"ecs\"]", &nested)).unwrap_err().contains("workflow_job.labels[0]"));
}

#[test]
fn a_hundred_labels_pass_and_more_are_refused() {
    let with = |count| {
        let mut body = payload("queued", "queued");
        body["workflow_job"]["labels"] = json!(vec!["x"; count]);
        event(&body.to_string())
    };
    assert!(with(100).is_ok());
    assert!(with(101).unwrap_err().contains("more than 100 labels"));
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        ".{0,300}".prop_map(Value::from)
    ];
    leaf.prop_recursive(3, 12, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::btree_map(".{0,5}", inner, 0..4).prop_map(|map| json!(map))
        ]
    })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn json_and_each_forges_form_mean_the_same_and_no_altered_json_is_trusted(name in ".{0,40}", extra in any_json(), at: Index, flip in 1..=255_u8) {
        let mut body = payload("queued", "queued");
        body["workflow_job"]["name"] = name.into();
        let expected = event(&body.to_string());
        prop_assert!(expected.is_ok());
        body["new_field"] = extra.clone();
        body["workflow_job"]["new_field"] = extra;
        let json = body.to_string().into_bytes();
        let form = |json: &[u8]| format!("payload={}", form_urlencoded::byte_serialize(json).collect::<String>()).into_bytes();
        let mut altered = json.clone();
        *at.get_mut(&mut altered) ^= flip;

        const FORM: &str = "application/x-www-form-urlencoded";
        for (forge, headers, body, altered) in [
            (Github, headers(&json, "application/json"), json.clone(), altered.clone()),
            (Gitea, headers(&json, "application/json"), json.clone(), altered.clone()),
            (Github, headers(&form(&json), FORM), form(&json), form(&altered)),
            (Gitea, headers(&json, FORM), form(&json), form(&altered)),
        ] {
            prop_assert!(trusted(&headers, &body, forge));
            prop_assert_eq!(&Delivery { headers: &headers, body: &body }.event(), &expected);
            prop_assert!(!trusted(&headers, &altered, forge));
        }
    }

    #[test]
    fn any_value_in_any_field_gives_a_bounded_job_or_a_bounded_cause(
        field in prop::sample::select(&["/action", "/workflow_job", "/workflow_job/id", "/workflow_job/status", "/workflow_job/name", "/workflow_job/labels", "/workflow_job/labels/0", "/workflow_job/runner_name", "/repository/full_name", "/repository/private"][..]),
        value in any_json(),
    ) {
        let mut body = payload("in_progress", "in_progress");
        *body.pointer_mut(field).unwrap() = value;
        match event(&body.to_string()) {
            Ok(Event::Job { observation, repo: RepoInfo { public, .. } }) => {
                prop_assert_eq!(public, body["repository"]["private"] != true);
                prop_assert!(observation.name.chars().count() <= 101 && observation.labels.iter().all(|label| label.chars().count() <= 257));
                prop_assert_eq!(observation.repo.as_str(), "acme/widgets");
            }
            Ok(Event::Unused(text)) | Err(text) => prop_assert!((1..2000).contains(&text.len())),
            Ok(Event::Push { .. }) => prop_assert!(false, "a job's event read as a push"),
        }
    }
}
