use serde_json::json;

use super::*;

const JOBS: &str = "GET /api/v1/repos/acme/widgets/actions/jobs";

#[test]
fn pages_are_capped_silently_and_have_no_link() {
    let mut forge = forge(Kind::Gitea);
    forge.push(REPO, RunSpec::matrix(130, &["linux"]).job(JobSpec::new("deploy", &[]).needs([0])), at(0));
    let mut list = |query: &str| call(&mut forge, &format!("{JOBS}?{query}"), 1);
    let queries = ["limit=5", "page=1&per_page=100", "page=1&limit=100", "page=3&limit=50", "page=9"];
    assert_eq!(
        queries.map(|query| list(&format!("status=queued&{query}")).count("jobs")),
        [130, 30, 50, 30, 0]
    );
    let both = list("status=queued&status=waiting&page=1");
    assert!(both.body["total_count"] == 131 && !both.headers.contains_key("link"));
    assert_eq!(list("status=queued,waiting").status, 400);
}

#[test]
fn a_token_is_refused_outside_its_scope() {
    let mut forge = forge(Kind::Gitea);
    forge.add_token("reader", &["read:organization"]);
    let mut as_reader = |line| send(&mut forge, line, &[("authorization", "token reader")], Value::Null, 0);
    assert_eq!(as_reader("GET /api/v1/orgs/acme/actions/jobs").status, 200);
    assert_eq!([JOBS, "GET /api/v1/admin/actions/jobs"].map(|line| as_reader(line).status), [403; 2]);
    let refused = as_reader("POST /api/v1/orgs/acme/actions/runners/registration-token");
    assert!(refused.body["message"].as_str().unwrap().contains("required=[write:organization]"));
}

#[test]
fn a_rerun_keeps_the_job_id_and_attempts_count_pick_ups() {
    let mut forge = forge(Kind::Gitea);
    let (run, job) = push_one(&mut forge, 0);
    let read = |forge: &mut Forge| call(forge, &format!("{JOBS}/{job}"), 9).body;
    let first = read(&mut forge);
    forge.cancel(run, at(1));
    forge.rerun(run, at(2));
    assert_eq!(read(&mut forge), first);

    forge.start_hosted(job, at(3));
    forge.cancel(run, at(4));
    forge.rerun(run, at(5));
    assert_eq!((&first["run_attempt"], &read(&mut forge)["run_attempt"]), (&json!(0), &json!(1)));
    // Gitea sends no delivery when a running job is cancelled.
    assert_eq!(actions(&mut forge), ["queued", "completed", "queued", "in_progress", "queued"]);
}

#[test]
fn deleting_a_busy_runner_leaves_its_job_in_progress() {
    let mut forge = forge(Kind::Gitea);
    let (_, job) = push_one(&mut forge, 0);
    let runner = forge.add_runner(REPO, "a", &["linux"]);
    forge.fetch(runner, at(0)).unwrap();
    let mut delete = |scope| call(&mut forge, &format!("DELETE /api/v1/{scope}/actions/runners/{runner}"), 5);
    assert_eq!(delete("orgs/acme").body["message"], "No permission to access this runner");
    assert_eq!(delete("repos/acme/widgets").status, 204);
    assert_eq!(delete("repos/acme/widgets").body["message"], "Runner not found");
    assert_eq!(forge.finish(runner, Conclusion::Success, at(6)), Err(Gone));
    assert_eq!(forge.job(job).unwrap().state, JobState::Running);
}

#[test]
fn labels_are_case_sensitive() {
    let mut forge = forge(Kind::Gitea);
    push_one(&mut forge, 0);
    let runner = forge.add_runner(REPO, "a", &["Linux", "linux:host"]);
    assert_eq!(forge.fetch(runner, at(1)), Ok(None));
}

#[test]
fn a_runner_that_lost_a_race_idles_until_another_job_is_queued() {
    let mut forge = forge(Kind::Gitea);
    forge.settings.lost_wake_up = true;
    let [_, (_, second)] = [0, 0].map(|second| push_one(&mut forge, second));
    let [winner, loser] = ["a", "b"].map(|name| forge.add_runner(REPO, name, &["linux"]));
    forge.fetch(winner, at(1)).unwrap();
    assert_eq!([1, 500].map(|second| forge.fetch(loser, at(second))), [Ok(None); 2]);
    push_one(&mut forge, 600);
    assert_eq!(forge.fetch(loser, at(601)), Ok(Some(second)));
}

#[test]
fn a_bad_registration_token_is_a_500() {
    let line = "POST /api/actions/runner.v1.RunnerService/Register";
    let reply = send(&mut forge(Kind::Gitea), line, &[], json!({ "name": "a", "token": "wrong" }), 0);
    assert_eq!((reply.status, &reply.body["message"]), (500, &json!("runner registration token not found")));
}
