mod gitea;
mod github;
mod holds;
mod repos;

use bytes::Bytes;
use http::{HeaderMap, Request};
use jiff::Timestamp;
use serde_json::Value;

use super::*;

const REPO: &str = "acme/widgets";

struct Reply {
    status: u16,
    headers: HeaderMap,
    body: Value,
}

impl Reply {
    fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    fn count(&self, key: &str) -> usize {
        self.body[key].as_array().unwrap().len()
    }
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

fn forge(kind: Kind) -> Forge {
    let mut forge = Forge::new(kind);
    forge.settings.lean = true;
    forge.add_repo(REPO);
    forge
}

/// Sends the request in `line`, written as `METHOD /path`. `headers` replace usual ones of the same name.
fn send(forge: &mut Forge, line: &str, headers: &[(&'static str, &str)], body: Value, second: i64) -> Reply {
    let (method, path) = line.split_once(' ').unwrap();
    let mut request =
        Request::builder().method(method).uri(path).body(Bytes::from(body.to_string())).unwrap();
    let bearer = format!("Bearer {TOKEN}");
    let usual = [("user-agent", "test"), ("content-type", "application/json"), ("authorization", &bearer)];
    for (name, value) in usual.iter().chain(headers) {
        wire::set_header(request.headers_mut(), name, value);
    }
    let (parts, body) = forge.handle(&request, at(second)).into_parts();
    let body = serde_json::from_slice(&body).unwrap_or_default();
    Reply { status: parts.status.as_u16(), headers: parts.headers, body }
}

fn call(forge: &mut Forge, line: &str, second: i64) -> Reply {
    send(forge, line, &[], Value::Null, second)
}

fn actions(forge: &mut Forge) -> Vec<&'static str> {
    forge.take_deliveries().iter().map(|delivery| delivery.action).collect()
}

fn push_one(forge: &mut Forge, second: i64) -> (RunId, JobId) {
    let run = forge.push(REPO, RunSpec::matrix(1, &["linux"]), at(second));
    (run, forge.run(run).unwrap().jobs[0])
}

#[test]
fn a_runner_takes_the_longest_waiting_match_in_its_scope_and_is_then_removed() {
    let mut forge = forge(Kind::GitHub);
    forge.add_repo("acme/other");
    forge.push("acme/other", RunSpec::matrix(1, &["linux"]), at(0));
    let unfit = [JobSpec::new("gpu", &["linux", "gpu"]), JobSpec::new("stuck", &["linux"]).withheld()];
    forge.push(REPO, RunSpec::new(unfit), at(1));
    let (_, oldest) = push_one(&mut forge, 2);
    push_one(&mut forge, 3);

    let runner = forge.add_runner(REPO, "a", &["LINUX", "x64"]);
    assert_eq!(forge.fetch(runner, at(4)), Ok(Some(oldest)));
    assert_eq!(forge.fetch(runner, at(5)), Ok(None));
    assert_eq!(forge.finish(runner, Conclusion::Success, at(6)), Ok(()));
    assert_eq!(forge.fetch(runner, at(7)), Err(Gone));
}

#[test]
fn a_vanished_runners_job_fails_after_ten_minutes_and_its_dependants_are_skipped() {
    let mut forge = forge(Kind::GitHub);
    let chain = RunSpec::matrix(1, &["linux"])
        .job(JobSpec::new("deploy", &["linux"]).needs([2]))
        .job(JobSpec::new("test", &["linux"]).needs([0]));
    let run = forge.push(REPO, chain, at(0));
    let runner = forge.add_runner(REPO, "a", &["linux"]);
    forge.fetch(runner, at(0)).unwrap();
    forge.vanish(runner, at(0));
    forge.advance(at(599));
    assert_eq!(actions(&mut forge), ["queued", "in_progress"]);
    forge.advance(at(600));
    assert_eq!(actions(&mut forge), ["completed"; 3]);
    assert_eq!(forge.run(run).unwrap().conclusion, Some(Conclusion::Failure));
}

#[test]
fn only_runs_that_are_still_finished_are_forgotten() {
    for kind in [Kind::GitHub, Kind::Gitea] {
        let mut forge = forge(kind);
        let [old, rerun] = [0, 0].map(|second| push_one(&mut forge, second).0);
        forge.cancel(old, at(1));
        forge.cancel(rerun, at(1));
        assert!(forge.rerun(rerun, at(2)));
        forge.forget_finished(at(100));
        assert!(forge.run(old).is_none() && forge.run(rerun).is_some());
        assert!(forge.jobs().all(|job| job.run == rerun));
    }
}

#[test]
fn a_form_is_signed_over_its_body_by_github_and_over_its_json_by_gitea() {
    let published = "757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17";
    assert_eq!(webhooks::signature("It's a Secret to Everybody", b"Hello, World!"), published);
    for kind in [Kind::GitHub, Kind::Gitea] {
        let mut forge = forge(kind);
        forge.settings.webhook = Some(Webhook { form: true, ..Webhook::default() });
        push_one(&mut forge, 0);
        let Delivery { headers, body, .. } = forge.take_deliveries().remove(0);
        let (_, json) = form_urlencoded::parse(&body).next().unwrap();
        let signed = if kind == Kind::GitHub { &body[..] } else { json.as_bytes() };
        assert_eq!(
            headers["x-hub-signature-256"],
            format!("sha256={}", webhooks::signature(WEBHOOK_SECRET, signed))
        );
    }
}
