//! `jobs`, `status`, `pause`, `resume`, `drain` and `report`.

use std::process::Stdio;

use http::StatusCode;
use muster_e2e::account::AwsAccount;
use muster_e2e::deployed::{Deployed, Ran};
use muster_e2e::world::{LABEL, REPO, Runners, Tally, Webhooks, World};
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{JobState, Limits, RunSpec};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{Operator, run_url, serve};

#[tokio::test]
async fn jobs_shows_every_page_of_a_run_and_says_when_one_is_missing() {
    let world = World::github().pool("max_runners = 2").runners(Runners::Hold).start();
    let url = run_url(&world, REPO, world.push_matrix(105));
    world.until("two run", |world| world.jobs_in(JobState::Running) == 2).await;
    world.settled().await;
    let operator = Operator::of(&world);
    let output = operator.run(&["jobs", &url]).await;
    output.assert_says(&[
        "total 105, collected 105, 2 pages",
        "# JOB STATUS RUNNER MUSTER 1",
        "running muster-",
        "started",
        "105",
        "queued - pool full",
        "at its cap of 2",
    ]);
    assert_eq!(output.code, 1);

    world.forge.faults().inject(
        "page=2",
        usize::MAX,
        Fault::reply(StatusCode::INTERNAL_SERVER_ERROR, &[], "down"),
    );
    operator.run(&["jobs", &url]).await.assert_says(&[
        "total 105, collected 100",
        "Incomplete: page 2: GET",
        "answered 500",
    ]);
}

#[tokio::test]
async fn status_counts_each_pool_against_its_cap_and_tells_of_each_forge() {
    let limited =
        |forge: &mut muster_sandbox::forge::Forge| forge.settings.limits = Some(Limits::per_hour(5000));
    let world = World::github().prepare(limited).pool("max_runners = 3").runners(Runners::Hold).start();
    let operator = Operator::of(&world);
    operator.run(&["status"]).await.assert_says(&[
        "small running 0 0 0 0 0/3 -",
        "last webhook never",
        "complete scan never",
    ]);

    world.push_matrix(5);
    world.until("three run", |world| world.jobs_in(JobState::Running) == 3).await;
    world.scan().await;
    world.settled().await;
    let output = operator.run(&["status"]).await;
    output.assert_says(&[
        concat!("Muster ", env!("CARGO_PKG_VERSION")),
        "small running 2 0 0 3 3/3",
        "last webhook",
        "ago complete scan",
        "repositories: 1",
        "of 5000 calls left",
    ]);
    assert_eq!(output.code, 0);
}

#[tokio::test]
async fn watching_shows_changes_as_lines_of_json() {
    let world = World::github().runners(Runners::Hold).start();
    let operator = Operator::of(&world);
    let mut watcher =
        operator.command(&["status", "--watch", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watcher.stdout.take().unwrap()).lines();
    let mut busy = async || {
        serde_json::from_str::<serde_json::Value>(&lines.next_line().await.unwrap().unwrap()).unwrap()["forges"][0]["pools"][0]["busy"].take()
    };
    assert_eq!(busy().await, 0);
    world.push_job();
    assert!(muster_e2e::world::eventually(async || (busy().await == 1).then_some(())).await.is_some());
}

#[tokio::test]
async fn a_pause_lets_running_jobs_finish_and_queued_ones_run_after_it() {
    let world = World::github().config("[pools.other]\nlabels = [\"other\"]").runners(Runners::Hold).start();
    let operator = Operator::of(&world);
    world.until_job(world.push_job(), JobState::Running).await;
    world.settled().await;
    operator.run(&["pause"]).await.assert_says(&["Every pool is paused: 1 runner, 0 jobs queued."]);
    world.push_matrix(2);
    world.push(REPO, RunSpec::matrix(1, &["other"]));
    world.release();
    world.until("the first is over", |world| world.tally().jobs_run == 1).await;
    world.scan().await;
    world.settled().await;
    assert_eq!(world.tasks().len(), 1);

    operator.run(&["resume", "SMALL"]).await;
    world.until("its jobs have run", |world| world.tally().jobs_run == 3).await;
    operator.run(&["status"]).await.assert_says(&["other paused 1", "small running 0"]);
    operator.run(&["resume"]).await;
    assert_eq!(world.finished().await, Tally::clean(4));

    let unknown = operator.run(&["pause", "smal"]).await;
    assert!(unknown.code == 2 && unknown.errors.contains("the pools are other, small"));
}

#[tokio::test]
async fn a_drain_waits_for_the_running_job_retires_the_warm_runner_and_empties_the_bucket() {
    let world = World::github().app().pool("warm_runners = 1").runners(Runners::Hold).start();
    let operator = Operator::of(&world);
    world.scan().await;
    let job = world.push_job();
    world.until_job(job, JobState::Running).await;
    world.until("the reserve is refilled", |world| world.tally().live_tasks == 2).await;

    let impatient = operator.run(&["drain", "--timeout", "1s"]).await;
    assert!(impatient.code == 1 && impatient.says("still draining"));
    world.until("the warm runner has gone", |world| world.tally().live_tasks == 1).await;
    assert_eq!(world.state_of(job), JobState::Running);

    world.release();
    let output = operator.run(&["drain"]).await;
    assert!(output.code == 0 && output.says("Every pool is drained: 0 runners"));
    world.push_job();
    world.scan().await;
    world.settled().await;
    assert_eq!(world.tally(), Tally { jobs_run: 1, jobs_left: 1, tasks: 2, ..Tally::default() });
    assert_eq!(world.aws.s3().objects(&world.resources.bucket).unwrap().len(), 0);
}

#[tokio::test]
async fn report_adds_up_jobs_minutes_and_cost_by_repository_and_pool() {
    let world = World::github()
        .repos(&["acme/*"])
        .config(
            "[pools.large]\nlabels = [\"large\"]\ncpu = 8\n[spend.prices]\nvcpu = 30\nmemory_gb = \
            0\npublic_ip = 0",
        )
        .prepare(|forge| _ = forge.add_repo("acme/api"))
        .start();
    let operator = Operator::of(&world);
    operator.run(&["report"]).await.assert_says(&["No runner has run in the last 1d"]);
    world.push_matrix(3);
    world.push("acme/api", RunSpec::matrix(2, &["large"]));
    world.finished().await;

    // Each task is billed for the minimum of a minute, at a price of 0.50 for each vCPU.
    let report = operator.json(&["report", "--since", "3h"]).await;
    let figures =
        |line: &serde_json::Value| json!([line["name"], line["jobs"], line["minutes"], line["cost"]]);
    assert_eq!(
        report["repositories"].as_array().unwrap().iter().map(figures).collect::<Vec<_>>(),
        [json!(["acme/api", 2, 2.0, 8.0]), json!([REPO, 3, 3.0, 3.0])]
    );
    assert!(report["total"]["wait_p95_seconds"].is_number());
    operator.run(&["report"]).await.assert_says(&[
        "acme/api 2",
        "8.00 ████████████ acme/widgets 3",
        "3.00 █████ total 5",
        "11.00",
        "POOL",
        "large 2",
        "small 3",
    ]);
}

#[tokio::test]
async fn the_commands_reach_a_stack_through_its_built_reconciler() {
    let world = World::github().built_functions().start();
    let account = AwsAccount::in_front_of(&world.aws);
    account.add_stack("ci", [("ReconcilerFunction", "reconciler")]);
    let functions = world.functions.clone();
    account.add_function("reconciler", Default::default(), move |payload| {
        let functions = functions.clone();
        async move { functions.lambdas().1.invoke(&payload).await.result }
    });
    let variables = account.environment().iter().map(|(name, value)| (name.clone(), value.clone())).collect();
    let mut operator = Operator { target: vec!["--stack".into(), "ci".into()], variables, _server: None };

    operator.run(&["pause"]).await;
    let url = run_url(&world, REPO, world.push_matrix(1));
    operator.verdict(&url, "paused").await;
    operator.run(&["resume"]).await;
    assert_eq!(world.finished().await, Tally::clean(1));
    assert_eq!(operator.json(&["report", "--since", "1h"]).await["total"]["jobs"], 1);

    operator.target[1] = "cj".into();
    let missing = operator.run(&["status"]).await;
    assert!(missing.code == 2 && missing.errors.contains("there is no stack cj in us-east-1"));
}

#[tokio::test]
async fn the_operator_endpoint_answers_only_this_machine() {
    let world = World::github().start();
    let pause = json!({ "command": "switch", "pool": null, "to": "paused" });
    let local = serve(&world, ([127, 0, 0, 1], 1).into());
    let remote = serve(&world, ([192, 0, 2, 1], 1).into());
    let post = |server: &muster_sandbox::serve::Server| {
        reqwest::Client::new().post(format!("{}/operator", server.url()))
    };
    for (request, status) in [
        (post(&remote).json(&pause), 403),
        (post(&local).header("x-forwarded-for", "192.0.2.1").json(&pause), 403),
        (post(&local).header("host", "tunnel.example.com").json(&pause), 403),
        (post(&local).header("content-type", "text/plain").body(pause.to_string()), 415),
    ] {
        assert_eq!(request.send().await.unwrap().status(), status);
    }
    Operator::of(&world).run(&["status"]).await.assert_says(&["small running"]);
}

#[tokio::test]
async fn every_command_has_help_with_an_example() {
    for command in ["status", "why", "jobs", "report", "pause", "resume", "drain", "prune"] {
        let help = Operator::at("127.0.0.1:1").command(&[command, "--help"]).output().await.unwrap().stdout;
        let help = String::from_utf8(help).unwrap();
        assert!(
            help.contains(&format!("Example:\n  muster {command}"))
                && help.contains("--json")
                && help.contains("--local"),
            "{help}"
        );
    }
}

#[tokio::test]
async fn jobs_shows_the_attempt_that_the_address_names() {
    let world = World::github().webhooks(Webhooks::Drop).start();
    let run = world.push(REPO, RunSpec::matrix(1, &[LABEL]).first_finished(1));
    assert!(world.forge.with(|forge, now| forge.rerun(run, now)));
    let operator = Operator::of(&world);
    for (ending, state) in [("", "queued"), ("/attempts/1", "done"), ("/attempts/2", "queued")] {
        let jobs = operator.json(&["jobs", &(run_url(&world, REPO, run) + ending)]).await;
        assert_eq!((&jobs["collected"], &jobs["jobs"][0]["job"]["state"]), (&json!(1), &json!(state)));
    }
}

/// Gitea 1.27 lists only a run's newest attempt. The stand-in lists no runs, so only the id finds the job.
#[tokio::test]
async fn why_reads_a_gitea_job_of_an_earlier_attempt_by_its_id() {
    let world = World::gitea().start();
    let operator = Operator::of(&world);
    let runs = format!("{}/{REPO}/actions/runs", world.forge.url());
    let why_if_job_7_is_at = async |address: &str| {
        let job = json!({
            "id": 7, "run_id": 3, "name": "first attempt", "labels": [LABEL],
            "status": "completed", "conclusion": "failure", "html_url": format!("{runs}/{address}"),
        });
        let reply = Fault::reply(StatusCode::OK, &[], job.to_string());
        world.forge.faults().inject(format!("/repos/{REPO}/actions/jobs/7"), 1, reply);
        operator.run(&["why", &format!("{runs}/3/jobs/7")]).await
    };
    why_if_job_7_is_at("3/jobs/7").await.assert_says(&["Job: first attempt"]);

    // An older Gitea's addresses hold positions in place of ids, so the job with id 7 is a different job.
    for address in ["3/jobs/0", "2/jobs/7"] {
        let output = why_if_job_7_is_at(address).await;
        assert!(output.errors.contains("no such run"), "{address}: {}{}", output.text, output.errors);
    }
}

#[tokio::test]
async fn a_stack_that_is_named_is_still_looked_for_in_the_region_of_the_config() {
    let stack = Deployed::new(
        "stack.region = 'us-east-1'\nforges.hub = { kind = 'github', url = 'http://127.0.0.1:1', repos = \
         'a/b' }\npools.p.labels = 'p'",
    );
    let mut pause = stack.command("pause --stack muster");
    Ran::from(pause.env("AWS_REGION", "eu-west-1"), "").await.expect(0, &["Every pool is paused"]);
}
