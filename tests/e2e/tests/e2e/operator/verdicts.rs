//! Each verdict of `muster why`, brought about on the GitHub stand-in.

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use muster_aws::Dynamo;
use muster_core::model::records::{Record, key};
use muster_core::time::hours;
use muster_e2e::world::{FORGE, LABEL, REPO, Runners, Webhooks, World};
use muster_engine::ports::store::Store;
use muster_sandbox::aws::ecs::faults;
use muster_sandbox::aws::microvms::Microvms;
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{JobSpec, JobState, RepoSpec, RunSpec};

use super::{Operator, Output, job_url};
use crate::microvms::FailsSmallImages;

fn push(world: &World, repo: &str, job: JobSpec) -> String {
    job_url(world, repo, world.jobs_of(world.push(repo, RunSpec::new([job])))[0])
}

fn push_plain(world: &World) -> String {
    push(world, REPO, JobSpec::new("build", &[LABEL]))
}

async fn stuck(world: &World, url: &str, code: &str) -> Output {
    let output = Operator::of(world).verdict(url, code).await;
    assert_eq!(output.code, 1);
    output
}

async fn fine(world: &World, url: &str, code: &str) -> Output {
    let output = Operator::of(world).verdict(url, code).await;
    assert_eq!(output.code, 0);
    output
}

#[tokio::test]
async fn a_job_is_followed_from_its_failed_boot_to_its_end_across_the_three_layers() {
    let world = World::github().runners(Runners::Idle).start();
    world.aws.ecs().fail_boots(1, "CannotPullContainerError: no such image");
    let url = push_plain(&world);
    world.until("the replacement is there", |world| world.tasks().len() == 2).await;
    fine(&world, &url, "runner_coming").await.assert_says(&[
        "Verdict: Runner muster-",
        "Next: Nothing",
        "Pool: small",
    ]);

    world.release();
    world.finished().await;
    fine(&world, &url, "finished").await.assert_says(&[
        "Verdict: The job is over on muster-",
        "success",
        "muster announced by a webhook",
        "muster reserved muster-",
        "launched \
         https://us-east-1.console.aws.amazon.com/cloudwatch/home?region=us-east-1#logsV2:log-groups/log-group/",
        "/log-events/small$252Frunner$252F",
        "stopped: the task could not start (CannotPullContainerError: no such image",
        "muster reserved muster-",
        "forge started on muster-",
        "forge finished: success",
    ]);
}

#[tokio::test]
async fn a_running_job_points_at_the_workflow_and_the_next_at_the_cap() {
    for (key, code, advice) in [
        ("max_runners", "pool_full", "raise max_runners under"),
        ("max_runners_per_repo", "repository_full", "raise max_runners_per_repo"),
    ] {
        let world = World::github().pool(&format!("{key} = 1")).runners(Runners::Hold).start();
        let first = push_plain(&world);
        fine(&world, &first, "started").await.assert_says(&[
            "has already started on muster-",
            "look at the workflow and its log, not at Muster",
        ]);
        stuck(&world, &push_plain(&world), code).await.assert_says(&[
            "1 runner",
            advice,
            "forge still queued",
        ]);
    }
}

#[tokio::test]
async fn a_job_without_a_webhook_is_not_seen_until_a_scan_finds_it() {
    let world = World::github().webhooks(Webhooks::Drop).runners(Runners::Idle).start();
    let url = push_plain(&world);
    stuck(&world, &url, "not_seen").await.assert_says(&[
        "no webhook has told Muster",
        "No scan has run yet",
        "muster doctor",
        "has no record of this job",
    ]);
    Operator::of(&world).run(&["pause"]).await;
    stuck(&world, &url, "paused").await;
    Operator::of(&world).run(&["resume"]).await;
    world.scan().await;
    fine(&world, &url, "runner_coming").await.assert_says(&["found by a scan"]);
}

#[tokio::test]
async fn a_recorded_job_that_nobody_has_planned_for_yet_is_about_to_launch() {
    let world = World::github().start();
    world.aws.faults().inject("dynamodb:UpdateItem forge lease", usize::MAX, Fault::Hang);
    fine(&world, &push_plain(&world), "launching").await.assert_says(&["is about to be launched"]);
}

#[tokio::test]
async fn jobs_that_match_no_pool_are_told_what_to_change() {
    let world = World::github()
        .repos(&["acme/*"])
        .config("[pools.sized]\nlabels = [\"sized\"]\nmax_cpu = 4")
        .prepare(|forge| {
            forge.add_repo(RepoSpec::new("acme/open").public());
            forge.add_repo("other/thing");
        })
        .start();
    for (repo, labels, code, phrases) in [
        ("other/thing", &[LABEL][..], "unlisted_repository", ["not listed in `repos`", "[forges.forge]"]),
        ("acme/open", &[LABEL], "public_repository", ["the repository is public", "allow_public = true"]),
        (
            REPO,
            &["ecs-smal"],
            "unknown_label",
            ["no pool has the label \"ecs-smal\"", "Change \"ecs-smal\" to \"ecs-small\""],
        ),
        (REPO, &["ubuntu-latest"], "unknown_label", ["no pool has the label", "[sized] or [ecs-small]"]),
        (REPO, &["self-hosted"], "no_particular_label", ["no label particular to a pool", "Set `runs-on`"]),
        (REPO, &[LABEL, "sized"], "split_labels", ["no single pool", "Set `runs-on`"]),
        (REPO, &[LABEL, "cpu-4"], "sizes_off", ["asks for a size", "max_cpu under [pools.small]"]),
        (REPO, &["sized", "cpu-8"], "too_large", ["needs 8 vCPU, 16 GB", "at most 4 vCPU, 8 GB"]),
    ] {
        stuck(&world, &push(&world, repo, JobSpec::new("build", labels)), code).await.assert_says(&phrases);
    }
    assert_eq!(world.tasks().len(), 0);
}

#[tokio::test]
async fn a_gated_job_awaits_approval() {
    let world = World::github().webhooks(Webhooks::Drop).start();
    let url = push(&world, REPO, JobSpec::new("deploy", &[LABEL]).gated());
    fine(&world, &url, "awaiting_approval").await.assert_says(&["awaits an approval", "Approve it"]);
}

#[tokio::test]
async fn a_paused_pool_says_how_to_resume() {
    let world = World::github().start();
    Operator::of(&world).run(&["pause", "small"]).await;
    stuck(&world, &push_plain(&world), "paused")
        .await
        .assert_says(&["Pool small is paused", "muster resume small"]);
}

#[tokio::test]
async fn a_used_up_quota_is_quoted_with_the_next_try() {
    let world = World::github().start();
    world.aws.ecs().configure(|settings| settings.vcpu_quota = Some(1));
    let output = stuck(&world, &push_plain(&world), "quota").await;
    output.assert_says(&[
        "limit on the number of vCPUs",
        "L-3032A538",
        "launch failed: the account's quota is used up",
    ]);
    let url = push_plain(&world);
    let retry = muster_e2e::world::eventually(async || {
        Operator::of(&world).run(&["why", &url]).await.says("muster next try, in").then_some(())
    });
    assert!(retry.await.is_some());
}

#[tokio::test]
async fn a_lack_of_capacity_is_being_retried() {
    let world = World::github().start();
    world.aws.faults().inject("ecs:RunTask", usize::MAX, faults::capacity_failure());
    stuck(&world, &push_plain(&world), "retrying")
        .await
        .assert_says(&["holding back launches in pool small", "Capacity is unavailable"]);
}

#[tokio::test]
async fn an_open_breaker_names_its_cause_in_why_and_in_status() {
    let world = World::github().runners(Runners::Exit(82)).start();
    let phrases = [
        "The breaker on boots in pool small for acme/widgets is open",
        "the runner program is too old",
        "an image with a current runner",
    ];
    stuck(&world, &push_plain(&world), "breaker_open").await.assert_says(&phrases);
    let status = Operator::of(&world).run(&["status"]).await;
    status.assert_says(&phrases);
    assert_eq!(status.code, 1);
}

#[tokio::test]
async fn a_rate_limit_is_explained_from_the_table_while_the_forge_cannot_be_asked() {
    let world = World::github().start();
    world.forge.faults().inject(
        "generate-jitconfig",
        1,
        Fault::reply(StatusCode::FORBIDDEN, &[("retry-after", "600")], "{}"),
    );
    let url = push_plain(&world);
    world.settled().await;
    stuck(&world, &url, "rate_limited").await.assert_says(&[
        "rate limit allows no more",
        "Caveat: This is the table's view",
        "next try, in",
    ]);
}

#[tokio::test]
async fn a_reached_spend_limit_holds_the_next_job() {
    let world = World::github().config("[spend]\ndaily_limit = 1\nprices = { vcpu = 60 }").start();
    world.push_job();
    world.finished().await;
    stuck(&world, &push_plain(&world), "spend_limit")
        .await
        .assert_says(&["has reached the daily limit", "spend.daily_limit"]);
    Operator::of(&world)
        .run(&["status"])
        .await
        .assert_says(&["Spent today: 2.", "of 1.00; nothing more is launched today"]);
}

#[tokio::test]
async fn a_job_that_max_parallel_holds_back_is_passed_over() {
    let world = World::github().pool("boot_timeout = '4s'").runners(Runners::Hold).start();
    let jobs = world.jobs_of(world.push(REPO, RunSpec::matrix(2, &[LABEL]).max_parallel(1)));
    stuck(&world, &job_url(&world, REPO, jobs[1]), "passed_over")
        .await
        .assert_says(&["has given it to none of them", "`max-parallel`"]);
}

#[tokio::test]
async fn a_job_that_no_runner_is_given_is_unservable() {
    for idle_timeout in ["5m", "2s"] {
        let world =
            World::github().pool(&format!("boot_timeout = '4s'\nidle_timeout = '{idle_timeout}'")).start();
        let url = push(&world, REPO, JobSpec::new("build", &[LABEL]).withheld());
        stuck(&world, &url, "unservable").await.assert_says(&["is unservable", "runner group"]);
    }
}

#[tokio::test]
async fn a_job_that_github_has_called_queued_for_over_a_day_is_expired() {
    let world = World::github().start();
    let operator = Operator::of(&world);
    operator.run(&["pause"]).await;
    let job = world.push_job();
    world.settled().await;
    let store = Dynamo::new(&muster::embedded::sdk(&world.aws), &world.resources.table);
    let mut item = store.get(FORGE, &key::job(job)).await.unwrap().unwrap();
    let Record::Job(record) = &mut item.value else { panic!("{item:?}") };
    record.since = record.since - hours(26);
    item.version += 1;
    store.put(FORGE, item).await.unwrap();
    world.crash();

    Operator::of(&world).run(&["resume"]).await;
    stuck(&world, &job_url(&world, REPO, job), "expired")
        .await
        .assert_says(&["queued for over a day", "Cancel the run"]);
    assert_eq!(world.tasks().len(), 0);
}

#[tokio::test]
async fn a_spot_interruption_is_named_as_the_cause_of_a_failed_job() {
    let world = World::github().pool("spot = true").runners(Runners::Hold).start();
    let job = world.push_job();
    world.until_job(job, JobState::Running).await;
    world.aws.ecs().interrupt(&world.tasks()[0].arn).unwrap();
    let output = stuck(&world, &job_url(&world, REPO, job), "spot_interrupted").await;
    output.assert_says(&["AWS took back the Spot capacity", "Rerun it", "4 GB, Spot)"]);
}

#[tokio::test]
async fn hostile_names_stay_text() {
    let world = World::github().start();
    let name = "a\u{1b}[2J\u{9b}b\nVerdict: fine\u{202e}";
    let url = push(&world, REPO, JobSpec::new(name, &["x\u{1b}]0;title\u{7}"]));
    let output = stuck(&world, &url, "unknown_label").await;
    assert_eq!(output.text.lines().filter(|line| line.starts_with("Verdict:")).count(), 1);
    let operator = Operator::of(&world);
    operator.run(&["jobs", &url]).await;
    assert_eq!(operator.json(&["why", &url]).await["job"]["name"], name);
    world.settled().await;
    assert!(!world.log().contains('\u{1b}'));
}

#[tokio::test]
async fn an_address_that_leads_nowhere_is_an_error_and_no_other_host_is_called() {
    let world = World::github().start();
    let operator = Operator::of(&world);
    let elsewhere = World::github().start();
    let foreign = operator.run(&["why", &push_plain(&elsewhere)]).await;
    assert!(foreign.code == 2 && foreign.errors.contains("is not on a forge of this stack"));
    assert_eq!(world.forge.requests().len(), 0);
    let missing = operator.run(&["why", &format!("{}/{REPO}/actions/runs/1/job/2", world.forge.url())]).await;
    assert!(missing.code == 2 && missing.errors.contains("no such job in acme/widgets"));
}

#[tokio::test]
async fn a_job_that_waits_for_an_image_is_told_why_there_is_none() {
    let denied: fn(&Microvms) = |microvms| microvms.configure(|settings| settings.is_served = false);
    for (obstacle, code, says) in [
        (denied, "microvms_unavailable", "the Region has no Lambda MicroVMs"),
        (|microvms| microvms.set_image_quota(0), "image_quota", "Service Quotas"),
        (
            |microvms| microvms.set_host(Arc::new(FailsSmallImages)),
            "image_failed",
            "apt-get found no such package",
        ),
    ] {
        let world = World::github().pool("docker = true\ncpu = 1").start();
        obstacle(world.aws.microvms());
        let url = push_plain(&world);
        stuck(&world, &url, "image_building").await.assert_says(&["has yet to be built"]);

        world.keep_scanning(Duration::from_millis(300));
        stuck(&world, &url, code).await.assert_says(&[
            "Pool small has no image",
            says,
            "muster resume small",
        ]);
        let status = Operator::of(&world).run(&["status"]).await;
        assert!(status.code == 1 && status.says(says));
    }
}
