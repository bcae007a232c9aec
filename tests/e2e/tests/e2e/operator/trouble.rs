//! What `status` and `why` say when the trouble lies in Muster's own table or config.

use http::StatusCode;
use muster_core::model::records::{FORMAT, key};
use muster_e2e::world::{FORGE, POOL, REPO, Runners, Tally, World};
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{JobState, RunSpec};
use serde_json::{Value, json};

use super::{Operator, job_url};
use crate::stored_formats::put_raw;

/// Returns a live item as a later version of Muster might write it.
fn of_a_later_format(kind: &str, key: &str) -> Value {
    let now = jiff::Timestamp::now().as_millisecond();
    json!({
        "pk": { "S": FORGE }, "sk": { "S": key }, "shelf": { "S": format!("live#{now}") },
        "format": { "N": (FORMAT + 1).to_string() }, "kind": { "S": kind },
        "version": { "N": "100" }, "written_at": { "N": now.to_string() }, "pool": { "S": POOL },
    })
}

async fn put(world: &World, item: &Value) {
    put_raw(&world.aws, &world.resources.table, &item.to_string()).await;
}

#[tokio::test]
async fn items_that_cannot_be_read_are_reported_and_only_a_runners_holds_a_place_in_its_own_pool() {
    let world = World::github().pool("max_runners = 3").runners(Runners::Hold).start();
    world.scan().await;
    assert_eq!(Operator::of(&world).run(&["status"]).await.code, 0);

    let mut damaged_job = of_a_later_format("Job", &key::job(7));
    damaged_job["format"]["N"] = FORMAT.to_string().into();
    let mut in_another_pool = of_a_later_format("Runner", &key::runner("second"));
    in_another_pool["pool"]["S"] = "other".into();
    let unknown_kind = of_a_later_format("Novelty", "novelty#1");
    for item in
        [damaged_job, of_a_later_format("Runner", &key::runner("first")), in_another_pool, unknown_kind]
    {
        put(&world, &item).await;
    }
    world.push_matrix(3);
    world.until("two run", |world| world.jobs_in(JobState::Running) >= 2).await;
    world.scan().await;
    world.settled().await;
    assert_eq!(world.tasks().len(), 2);

    let status = Operator::of(&world).run(&["status"]).await;
    status.assert_says(&[
        "4 items in the table that it cannot read, such as job#7",
        "deploy that version again",
    ]);
    assert_eq!(status.code, 1);
    world.release();
    assert_eq!((world.finished().await, world.aws.ecs().peak_tasks()), (Tally::clean(3), 2));
}

#[tokio::test]
async fn after_a_rollback_a_job_whose_records_cannot_be_read_finishes_and_keeps_its_place_until_then() {
    let world = World::github().pool("max_runners = 1").runners(Runners::Hold).start();
    let first = world.push_job();
    world.until_job(first, JobState::Running).await;
    world.settled().await;
    world.crash();
    put(&world, &of_a_later_format("Job", &key::job(first))).await;
    put(&world, &of_a_later_format("Runner", &key::runner(&world.registrations()[0]))).await;

    world.push_job();
    world.settled().await;
    assert_eq!(world.tasks().len(), 1);
    world.scan().await;
    world.settled().await;
    assert_eq!((world.tasks().len(), world.state_of(first)), (1, JobState::Running));

    world.release();
    assert_eq!((world.finished().await, world.calls_of("ecs:StopTask")), (Tally::clean(2), 0));
    assert_eq!(Operator::of(&world).run(&["status"]).await.code, 0);
}

#[tokio::test]
async fn while_no_pass_can_plan_status_and_why_quote_the_error_and_exit_with_1() {
    let world = World::github().start();
    let operator = Operator::of(&world);
    world.scan().await;
    assert_eq!(operator.run(&["status"]).await.code, 0);

    let message = "Item size has exceeded the maximum allowed size";
    let refusal = json!({ "__type": "com.amazon.coral.validate#ValidationException", "message": message });
    let refusal = Fault::reply(StatusCode::BAD_REQUEST, &[], refusal.to_string());
    world.aws.faults().inject("dynamodb:PutItem forge ledger", usize::MAX, refusal);
    let url = job_url(&world, REPO, world.push_job());
    for output in [operator.verdict(&url, "cannot_plan").await, operator.run(&["status"]).await] {
        output.assert_says(&["has been unable to plan since", message]);
        assert_eq!(output.code, 1);
    }

    world.aws.faults().clear();
    world.scan().await;
    assert_eq!(world.finished().await, Tally::clean(1));
    assert_eq!(operator.run(&["status"]).await.code, 0);
}

#[tokio::test]
async fn status_shows_the_task_and_the_pause_of_a_pool_that_is_gone() {
    const OLD: &str = "[pools.old]\nlabels = ['old']";
    let world = World::github().config(OLD).runners(Runners::Hold).start();
    let job = world.jobs_of(world.push(REPO, RunSpec::matrix(1, &["old"])))[0];
    world.until_job(job, JobState::Running).await;
    Operator::of(&world).run(&["pause", "old"]).await;
    world.settled().await;
    world.redeploy(|config| config.replace(OLD, ""));
    let operator = Operator::of(&world);
    operator.run(&["status"]).await.assert_says(&["old removed, paused 0 0 0 1 1/0"]);

    operator.run(&["resume", "old"]).await;
    operator.run(&["status"]).await.assert_says(&["old removed 0 0 0 1 1/0"]);
    world.release();
    assert_eq!(world.finished().await, Tally::clean(1));
    assert!(!operator.run(&["status"]).await.says("removed"));
}
