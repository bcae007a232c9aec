//! From a queued job to one task, whatever fails on the way.

use muster_e2e::world::{Runners, Tally, Webhooks, World};
use muster_sandbox::forge::{JobState, Kind};

#[tokio::test]
async fn a_job_queued_beside_a_busy_runner_gets_its_own() {
    for kind in [Kind::GitHub, Kind::Gitea] {
        let world = World::on(kind).runners(Runners::Hold).start();
        let first = world.push_job();
        world.until_job(first, JobState::Running).await;

        let second = world.push_job();
        world.until_job(second, JobState::Running).await;
        assert_eq!(world.state_of(first), JobState::Running);

        world.release();
        assert_eq!(world.finished().await, Tally::clean(2));
    }
}

#[tokio::test]
async fn a_scan_finds_jobs_whose_webhooks_were_lost() {
    for kind in [Kind::GitHub, Kind::Gitea] {
        let world = World::on(kind).webhooks(Webhooks::Drop).start();
        world.push_matrix(3);
        world.scan().await;
        assert_eq!(world.finished().await, Tally::clean(3));
    }
}
