//! Reruns, cancellations, leftovers and the cap.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use muster_core::model::runner::RunnerNames;
use muster_e2e::world::{FORGE, LABEL, REPO, Runners, World, eventually};

use super::{SCOPE, Site};

const SCAN_PAUSE: Duration = Duration::from_secs(1);

#[tokio::test]
async fn a_job_runs_again_under_its_id_after_a_cancel_before_its_start_and_after_a_success() {
    let site = Site::start(World::gitea().pool("spot = true")).await;
    let world = &site.world;
    let gitea = &site.gitea;
    world.set_runners(Runners::Idle);
    let run = gitea.push_matrix(REPO, 1, &[LABEL]).await;
    world.until("a task is launched", |world| world.tasks().len() == 1).await;
    gitea.cancel(REPO, run).await;
    let heard =
        |world: &World| world.logged("delivery").iter().any(|line| line["reason"] == "the job is done");
    world.until("Muster hears of the cancel", heard).await;
    // With the first task gone, only a new launch can serve the rerun.
    world.aws.ecs().interrupt(&world.tasks()[0].arn).unwrap();
    site.is_left_clean().await;
    world.release();

    let mut attempts = Vec::new();
    for _ in 0..2 {
        gitea.rerun(REPO, run).await;
        attempts.extend(site.succeeds(run).await);
        site.is_left_clean().await;
    }
    assert_eq!(attempts[0].id, attempts[1].id);
    assert_ne!(attempts[0].runner_name, attempts[1].runner_name);
    assert_eq!(world.tasks().len(), 3);
}

#[tokio::test]
async fn a_running_job_that_is_cancelled_without_an_event_has_its_task_stopped() {
    let endless = Runners::Work(Duration::from_secs(3600));
    let site =
        Site::start(World::gitea().pool("boot_timeout = '8s'\nmax_runners = 1").runners(endless)).await;
    let world = &site.world;
    let gitea = &site.gitea;
    let run = gitea.push_matrix(REPO, 1, &[LABEL]).await;
    site.until_jobs(run, "run", |job| job.status == "in_progress").await;
    world.scan().await;
    assert_eq!(world.aws.ecs().stop_task_calls(), []);

    // Gitea 1.25 usually sends no event for a cancellation, but now and then it does.
    site.loses_webhooks.store(true, Relaxed);
    gitea.cancel(REPO, run).await;
    world.keep_scanning(SCAN_PAUSE);
    site.is_left_clean().await;
    assert_eq!(world.tasks()[0].stop_task_reasons, ["Muster: the runner's job is over"]);
    assert!(world.logged("delivery").iter().all(|line| line["reason"] != "the job is done"));
}

#[tokio::test]
async fn a_pile_of_our_offline_runners_goes_and_other_peoples_stay() {
    let site = Site::start(World::gitea()).await;
    let world = &site.world;
    let gitea = &site.gitea;
    let now = jiff::Timestamp::now().into();
    let ours = RunnerNames::new(&world.resources.deployment.id, FORGE);
    let another = RunnerNames::new("another stack", FORGE);
    let mut theirs = Vec::new();
    for batch in 0..5 {
        let others = [another.name(batch, now), format!("build-box-{batch}")];
        let names = (0..43).map(|serial| ours.name(batch * 43 + serial, now));
        gitea.register_offline_runners(SCOPE, names.chain(others.clone())).await;
        theirs.extend(others);
    }
    theirs.sort();
    let registered = async || {
        let mut names = Vec::from_iter(gitea.runners(SCOPE).await.into_iter().map(|runner| runner.name));
        names.sort();
        names
    };
    assert_eq!(registered().await.len(), 215 + theirs.len());

    let swept = eventually(async || {
        world.scan().await;
        Some(registered().await).filter(|names| !names.iter().any(|name| ours.owns(name)))
    });
    assert_eq!(swept.await, Some(theirs));
}

#[tokio::test]
async fn twenty_five_jobs_pass_through_a_cap_of_fifteen() {
    let pool = "max_runners = 15\nidle_timeout = '10s'";
    let site = Site::start(World::gitea().pool(pool).runners(Runners::Idle)).await;
    let world = &site.world;
    world.keep_scanning(SCAN_PAUSE);
    let run = site.gitea.push_matrix(REPO, 25, &[LABEL]).await;
    let has_all = |world: &World| world.logged("pool").iter().any(|line| line["queued"] == 25);
    world.until("the pool is full", |world| has_all(world) && world.tasks().len() >= 15).await;
    world.release();

    assert_eq!(site.succeeds(run).await.len(), 25);
    site.is_left_clean().await;
    assert_eq!(world.aws.ecs().peak_tasks(), 15);
}
