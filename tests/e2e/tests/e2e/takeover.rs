//! An upgrade in mid-job: this version takes over the table, secret, bucket and tasks of Muster 0.1.0.

mod capture;

use std::time::Duration;

use muster_core::explain::report::Usage;
use muster_core::time::Time;
use muster_e2e::world::{KINDS, Runners, Tally, World};
use muster_engine::operator::{Response, Status};
use muster_sandbox::forge::{JobState, Kind};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::capture::Capture;

async fn upgraded(kind: Kind) -> (World, Capture) {
    let world = World::on(kind).pool("max_runners = 2").runners(Runners::Hold).start();
    let capture = Capture::read(kind);
    capture.restore(&world).await;
    (world, capture)
}

fn finish_boots(world: &World) {
    world.aws.ecs().configure(|ecs| ecs.boot_time = Duration::ZERO);
    world.aws.ecs().finish_boots();
}

async fn ask<T: DeserializeOwned>(world: &World, request: Value) -> T {
    match world.embedded().operate(request).await.expect("the engine answers") {
        Response::Answer(answer) => serde_json::from_value(answer).unwrap(),
        Response::Error(error) => panic!("{error}"),
    }
}

#[tokio::test]
async fn the_table_is_defined_as_it_was_so_an_update_does_not_replace_it() {
    assert_eq!(World::github().start().stack.properties("Table"), Capture::read(Kind::GitHub).table);
}

#[tokio::test]
async fn the_old_runners_count_toward_the_cap_finish_their_jobs_and_make_way_for_those_that_wait() {
    for kind in KINDS {
        let (world, Capture { jobs: [_, running, booting, waiting], .. }) = upgraded(kind).await;
        let left_behind =
            Tally { jobs_left: 3, tasks: 2, live_tasks: 2, registrations: 2, credentials: 1, jobs_run: 0 };
        assert_eq!(world.tally(), left_behind);
        assert!(world.tasks().iter().all(|task| task.launch.group.starts_with("muster:")));

        world.scan().await;
        world.push_job();
        world.settled().await;
        assert_eq!(world.tally(), Tally { jobs_left: 4, ..left_behind });
        let forge = ask::<Status>(&world, json!({ "command": "status" })).await.forges.remove(0);
        let pool = &forge.pools[0].tally;
        assert_eq!((pool.busy, pool.starting, pool.queued), (1, 1, 3));
        assert_eq!((forge.faults, forge.scan.problems, forge.scan.generation), (vec![], vec![], 2));

        // The old credential's key has no pool in it, so it is the schedule that deletes it.
        finish_boots(&world);
        world.until_job(booting, JobState::Running).await;
        world.settled().await;
        world.scan().await;
        world.settled().await;
        assert_eq!(world.tally(), Tally { jobs_left: 4, credentials: 0, ..left_behind });
        assert_eq!([running, waiting].map(|job| world.state_of(job)), [JobState::Running, JobState::Queued]);

        // No scan follows, so only the old tasks' events can free their places under the cap.
        world.release();
        assert_eq!(world.finished().await, Tally::clean(4));
        assert_eq!((world.aws.ecs().peak_tasks(), world.calls_of("ecs:StopTask")), (2, 0));
        let serials =
            Vec::from_iter(world.tasks().iter().filter_map(|task| task.launch.group.chars().last()));
        assert!(matches!(serials[..], ['2', '3', '4', '5'] | ['2', '3', '5', '4']), "{serials:?}");

        let ever = json!({ "command": "usage", "since": Time(0), "from": Time(0), "to": Time(i64::MAX) });
        assert_eq!(ask::<Usage>(&world, ever).await.report().total.jobs, 5, "with the one that had finished");
        let items = world.items();
        let mut live = items
            .iter()
            .filter(|item| item["shelf"]["S"].as_str().is_some_and(|shelf| shelf.starts_with("live#")));
        assert_eq!(live.find(|item| item["kind"]["S"] == "Job" || item["kind"]["S"] == "Runner"), None);
    }
}

#[tokio::test]
async fn the_old_tasks_are_followed_by_the_schedule_alone_when_their_events_are_lost() {
    for kind in KINDS {
        let (world, _) = upgraded(kind).await;
        world.set_task_events(false);
        finish_boots(&world);
        world.release();
        world.until("the old tasks have stopped", |world| world.tally().live_tasks == 0).await;
        world.settled().await;
        assert_eq!(world.tasks().len(), 2, "only ECS frees a place");

        world.set_task_events(true);
        world.scan().await;
        assert_eq!(world.finished().await, Tally::clean(3));
        assert_eq!(world.calls_of("ecs:StopTask"), 0);
        let causes = Vec::from_iter(world.logged("task stopped").iter().map(|line| line["cause"].clone()));
        assert_eq!(causes, ["RanJob"; 3]);
    }
}
