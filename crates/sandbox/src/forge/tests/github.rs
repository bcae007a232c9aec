use jiff::SignedDuration;
use serde_json::json;

use super::*;

const RUNS: &str = "GET /repos/acme/widgets/actions/runs";

fn register(forge: &mut Forge, body: Value) -> Reply {
    send(forge, "POST /repos/acme/widgets/actions/runners/generate-jitconfig", &[], body, 0)
}

fn named(name: &str) -> Value {
    json!({ "name": name, "runner_group_id": 1, "labels": ["linux"] })
}

#[test]
fn a_filtered_list_ends_at_a_thousand_runs() {
    let mut forge = forge(Kind::GitHub);
    for second in 0..1050 {
        forge.push(REPO, RunSpec::ghost(), at(second));
    }
    let mut list = |query: &str| call(&mut forge, &format!("{RUNS}?{query}"), 2000);
    let first = list("status=queued");
    assert_eq!((first.count("workflow_runs"), &first.body["total_count"]), (30, &json!(1050)));
    assert_eq!(first.body["workflow_runs"][0]["created_at"], json!(at(1049)));
    let next =
        "<https://api.github.com/repositories/70000001/actions/runs?status=queued&page=2>; rel=\"next\"";
    assert!(first.header("link").starts_with(next));
    assert!(!list("status=queued&per_page=500&page=10").header("link").contains("next"));
    assert_eq!(list("status=queued&per_page=100&page=11").count("workflow_runs"), 0);
    assert_eq!(list("per_page=100&page=11").count("workflow_runs"), 50);
    assert_eq!(list(&format!("created={}..{}", at(10), at(19))).body["total_count"], 10);
    assert_eq!(list(&format!("created=%3E%3D{}", at(1040))).body["total_count"], 10);
    assert_eq!(list(&format!("created=%3C%3D{}", at(4))).body["total_count"], 5);
}

#[test]
fn a_stale_filter_hides_a_run_that_the_plain_list_shows() {
    let mut forge = forge(Kind::GitHub);
    forge.settings.filtered_lists = FilteredLists::Stale(SignedDuration::from_secs(60));
    push_one(&mut forge, 0);
    assert_eq!(call(&mut forge, RUNS, 1).body["total_count"], 1);
    assert_eq!(call(&mut forge, &format!("{RUNS}?status=queued"), 59).body["total_count"], 0);
    assert_eq!(call(&mut forge, &format!("{RUNS}?status=queued"), 60).body["total_count"], 1);
}

#[test]
fn a_gated_job_is_announced_queued_twice_and_the_api_lags_its_approval() {
    let mut forge = forge(Kind::GitHub);
    forge.settings.approval_lag = SignedDuration::from_secs(20);
    let run = forge.push(REPO, RunSpec::new([JobSpec::new("deploy", &["linux"]).gated()]), at(0));
    forge.approve(run, at(100));
    assert_eq!(actions(&mut forge), ["queued", "waiting", "queued"]);
    let jobs = format!("{RUNS}/{run}/jobs");
    assert_eq!(call(&mut forge, &jobs, 119).body["jobs"][0]["status"], "waiting");
    assert_eq!(call(&mut forge, &jobs, 120).body["jobs"][0]["status"], "queued");
}

#[test]
fn a_rerun_makes_new_jobs_in_the_old_run() {
    let mut forge = forge(Kind::GitHub);
    let (run, job) = push_one(&mut forge, 0);
    assert!(!forge.rerun(run, at(1)));
    forge.cancel(run, at(1));
    assert!(forge.rerun(run, at(2)));
    let latest = call(&mut forge, &format!("{RUNS}/{run}/jobs"), 3).body;
    assert_eq!((&latest["jobs"][0]["id"], &latest["jobs"][0]["run_attempt"]), (&json!(job + 1), &json!(2)));
    assert_eq!(call(&mut forge, &format!("{RUNS}/{run}/jobs?filter=all"), 3).count("jobs"), 2);
}

#[test]
fn an_etag_is_free_until_the_token_changes_or_a_job_runs() {
    let mut forge = forge(Kind::GitHub);
    forge.settings.limits = Some(Limits::per_hour(10));
    forge.add_token("second", &[]);
    let (run, job) = push_one(&mut forge, 0);
    let read_twice = |forge: &mut Forge, token: &str| {
        let jobs = format!("{RUNS}/{run}/jobs");
        let first = call(forge, &jobs, 1);
        let headers = [("if-none-match", first.header("etag")), ("authorization", &format!("token {token}"))];
        send(forge, &jobs, &headers, Value::Null, 1)
    };
    let unchanged = read_twice(&mut forge, TOKEN);
    assert_eq!((unchanged.status, unchanged.header("x-ratelimit-remaining")), (304, "9"));
    assert_eq!(read_twice(&mut forge, "second").status, 200);
    forge.start_hosted(job, at(1));
    assert_eq!(read_twice(&mut forge, TOKEN).status, 200);
    assert_eq!(forge.usage().of(Call::ListJobs), Count { paid: 5, free: 1, ..Count::default() });
}

#[test]
fn the_primary_limit_refuses_until_the_hour_is_over() {
    let mut forge = forge(Kind::GitHub);
    forge.settings.limits = Some(Limits::per_hour(5000));
    forge.set_remaining(1, at(0));
    assert_eq!(call(&mut forge, RUNS, 1).status, 200);
    let refused = call(&mut forge, RUNS, 3599);
    assert_eq!((refused.status, refused.header("x-ratelimit-reset")), (403, "1800003600"));
    assert_eq!(call(&mut forge, "GET /rate_limit", 3599).body["rate"]["remaining"], 0);
    assert_eq!(call(&mut forge, RUNS, 3600).header("x-ratelimit-remaining"), "4999");
}

#[test]
fn the_secondary_limit_slides_and_counts_a_write_as_five() {
    let mut forge = forge(Kind::GitHub);
    forge.settings.limits = Some(Limits::per_hour(5000));
    register(&mut forge, named("a"));
    let mut answered = |second| (0..1000).filter(|_| call(&mut forge, RUNS, second).status == 200).count();
    assert_eq!([answered(30), answered(59), answered(60)], [895, 0, 5]);
    assert_eq!(call(&mut forge, RUNS, 60).header("retry-after"), "60");
}

#[test]
fn bad_registrations_are_refused() {
    let mut forge = forge(Kind::GitHub);
    assert!(register(&mut forge, named("a")).body["encoded_jit_config"].as_str().unwrap().len() > 4096);
    assert_eq!(register(&mut forge, named("a")).status, 409);
    assert_eq!(register(&mut forge, named(&"b".repeat(65))).status, 422);
    assert_eq!(register(&mut forge, json!({ "name": "c", "labels": ["linux"] })).status, 422);
    assert_eq!(register(&mut forge, json!({ "name": "d", "runner_group_id": 1, "labels": [] })).status, 422);
    assert_eq!(forge.runners().count(), 1);
}

#[test]
fn a_busy_runner_is_deleted_only_when_the_api_hides_its_job_which_then_finishes() {
    let mut forge = forge(Kind::GitHub);
    let (_, job) = push_one(&mut forge, 0);
    let config = register(&mut forge, named("a")).body["encoded_jit_config"].take();
    let runner = forge.connect(&Credential::from_jit_config(config.as_str().unwrap()).unwrap()).unwrap();
    forge.fetch(runner, at(1)).unwrap();
    let delete = format!("DELETE /repos/acme/widgets/actions/runners/{runner}");
    assert_eq!(call(&mut forge, &delete, 2).status, 422);
    assert_eq!(call(&mut forge, &format!("DELETE /orgs/acme/actions/runners/{runner}"), 2).status, 404);
    forge.settings.hide_busy = true;
    assert_eq!([2, 3].map(|second| call(&mut forge, &delete, second).status), [204, 404]);
    forge.finish(runner, Conclusion::Success, at(4)).unwrap();
    assert_eq!(forge.job(job).unwrap().state, JobState::Done(Conclusion::Success));
}

#[test]
fn a_renamed_repository_redirects_and_a_removed_one_is_gone() {
    let mut forge = forge(Kind::GitHub);
    forge.rename_repo(REPO, "gadgets");
    let moved = call(&mut forge, &format!("{RUNS}?status=queued"), 0);
    let location = "https://api.github.com/repositories/70000001/actions/runs?status=queued";
    assert_eq!((moved.status, moved.header("location")), (301, location));
    assert_eq!(call(&mut forge, &format!("GET {location}"), 0).status, 200);
    assert_eq!(call(&mut forge, "GET /repos/ACME/Gadgets", 0).status, 200);
    forge.remove_repo("acme/gadgets", at(1));
    assert_eq!(call(&mut forge, &format!("GET {location}"), 1).status, 404);
}

#[test]
fn a_request_needs_a_user_agent_a_token_and_a_known_version() {
    let mut forge = forge(Kind::GitHub);
    let faults =
        [("user-agent", ""), ("authorization", "Bearer wrong"), ("x-github-api-version", "2020-01-01")];
    assert_eq!(
        faults.map(|header| send(&mut forge, RUNS, &[header], Value::Null, 0).status),
        [403, 401, 400]
    );
}
