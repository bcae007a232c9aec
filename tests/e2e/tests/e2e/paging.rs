//! A scan reads every page, or says that it did not. No webhook is delivered here.

use std::time::Duration;

use futures::future::join_all;
use http::{Response, StatusCode};
use muster_e2e::world::{KINDS, LABEL, REPO, Runners, Tally, Webhooks, World};
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{Conclusion, Forge, ForgeServer, JobSpec, JobState, Kind, RunId, RunSpec};
use serde_json::{Value, json};

use crate::intake::{edited, undelivered_job};

const SIZES: [usize; 12] = [0, 1, 29, 30, 31, 53, 99, 100, 101, 200, 201, 256];
const PAGE_2: &str = "&page=2";
const SUCCEEDED: JobState = JobState::Done(Conclusion::Success);

fn without_webhooks(kind: Kind) -> muster_e2e::world::Builder {
    World::on(kind).pool("max_runners = 20").prepare(|forge| forge.settings.webhook = None)
}

/// Returns a run whose jobs at the positions `ours` ask for Muster's pool. The others ask for another label.
fn mixed(size: usize, ours: &[usize]) -> RunSpec {
    let label = |position| if ours.contains(&position) { LABEL } else { "theirs" };
    RunSpec::new((0..size).map(|position| JobSpec::new(format!("job {position}"), &[label(position)])))
}

async fn until_run(world: &World, jobs: usize) -> Tally {
    world.until("our jobs have run", |world| world.tally().jobs_run == jobs).await;
    world.settled().await;
    world.tally()
}

fn listings_of_jobs(world: &World) -> Vec<Value> {
    let lines = ["listing", "listing incomplete", "listing postponed"].map(|message| world.logged(message));
    lines.concat().into_iter().filter(|line| line["what"] == "jobs").collect()
}

#[tokio::test]
async fn the_last_job_of_a_run_of_any_size_gets_a_runner() {
    for kind in KINDS {
        let world = without_webhooks(kind).start();
        for size in SIZES {
            world.push(REPO, RunSpec::matrix(size, &[LABEL]).first_finished(size.saturating_sub(1)));
        }
        world.scan().await;
        assert_eq!(world.finished().await, Tally::clean(SIZES.len() - 1));
    }
}

/// Gitea is asked only for live jobs, so finished jobs add no pages there.
#[tokio::test]
async fn the_last_job_of_a_gitea_queue_of_any_length_gets_a_runner() {
    for size in [49, 50, 51, 100, 101, 256] {
        let world = without_webhooks(Kind::Gitea).start();
        let run = world.push(REPO, mixed(size, &[size - 1]));
        world.scan().await;
        world.until_job(world.jobs_of(run)[size - 1], SUCCEEDED).await;
    }
}

#[tokio::test]
async fn a_listing_logs_what_proves_it_complete() {
    for (kind, pages) in [(Kind::GitHub, 3), (Kind::Gitea, 5)] {
        let world = without_webhooks(kind).runners(Runners::Idle).start();
        let run = world.push(REPO, mixed(201, &[0, 200]));
        world.scan().await;

        let line = &listings_of_jobs(&world)[0];
        let expected = json!({
            "repository": REPO, "total_count": 201, "returned_count": 201, "page_count": pages,
            "queued_matching": 2, "complete": true,
        });
        for (field, value) in expected.as_object().unwrap() {
            assert_eq!(&line[field], value, "{field} of {line}");
        }
        // Gitea lists by repository, and gives its requests no id.
        if kind == Kind::GitHub {
            assert_eq!(line["run_id"], run);
            assert_eq!(line["request_ids"].as_str().unwrap().split(' ').count(), pages);
        }
    }
}

async fn survives_a_bad_second_page(fault: Fault, reported: &str) {
    let on_forge = async |kind| {
        let world = without_webhooks(kind).forge_timeout(Duration::from_secs(2)).start();
        let jobs = world.jobs_of(world.push(REPO, mixed(101, &[0, 100])));
        world.forge.faults().inject(PAGE_2, usize::MAX, fault.clone());
        world.scan().await;

        let line = &listings_of_jobs(&world)[0];
        let gap = line["gap"].as_str().unwrap();
        assert!(
            line["complete"] == false && gap.starts_with("page 2: GET ") && gap.contains(reported),
            "{line}"
        );
        assert!(kind == Kind::Gitea || line["request_ids"] != "", "{line}");
        let tries = world.forge.requests().iter().filter(|request| request.path.contains(PAGE_2)).count();
        assert_eq!(tries, 3);
        world.until_job(jobs[0], SUCCEEDED).await;

        world.forge.faults().clear();
        world.keep_scanning(Duration::from_millis(500));
        world.until_job(jobs[100], SUCCEEDED).await;
    };
    join_all(KINDS.map(&on_forge)).await;
}

const REQUEST_ID: (&str, &str) = ("x-github-request-id", "PAGE:TWO");

#[tokio::test]
async fn a_page_that_answers_500_makes_the_listing_incomplete() {
    let fault = Fault::reply(StatusCode::INTERNAL_SERVER_ERROR, &[REQUEST_ID], "oops");
    survives_a_bad_second_page(fault, "answered 500 (request PAGE:TWO): oops").await;
}

#[tokio::test]
async fn a_page_that_answers_429_makes_the_listing_incomplete() {
    let fault = Fault::reply(StatusCode::TOO_MANY_REQUESTS, &[REQUEST_ID, ("retry-after", "1")], "slow down");
    survives_a_bad_second_page(fault, "answered 429 (request PAGE:TWO): slow down").await;
}

#[tokio::test]
async fn a_page_of_broken_json_makes_the_listing_incomplete() {
    let fault = Fault::reply(StatusCode::OK, &[REQUEST_ID], r#"{"total_count": 101, "jobs": [{"id"#);
    survives_a_bad_second_page(fault, "answered 200 (request PAGE:TWO): the reply's 34 bytes are not").await;
}

#[tokio::test]
async fn a_page_that_hangs_makes_the_listing_incomplete() {
    survives_a_bad_second_page(Fault::Hang, "no answer in 2s").await;
}

#[tokio::test]
async fn a_run_cancelled_between_two_pages_gets_no_runner() {
    for kind in KINDS {
        let world = without_webhooks(kind).start();
        let run = world.push_matrix(101);
        world.forge.before(PAGE_2, move |forge, now| forge.cancel(run, now));
        world.scan().await;
        world.settled().await;
        assert_eq!(world.tally(), Tally::default(), "{kind:?}");
    }
}

async fn skips_nothing_when_between_two_pages(change: fn(&mut Forge, RunId, jiff::Timestamp)) {
    for kind in KINDS {
        let world = without_webhooks(kind).start();
        // Muster's jobs are those that a shift of five would move from the top of a page to the page before.
        let run = world.push(REPO, mixed(110, &[50, 54, 100, 104]));
        world.forge.before(PAGE_2, move |forge, now| change(forge, run, now));
        world.scan().await;
        assert_eq!(until_run(&world, 4).await.tasks, 4, "{kind:?}");
    }
}

fn start_five(forge: &mut Forge, run: RunId, now: jiff::Timestamp) -> Vec<u64> {
    let five = forge.run(run).unwrap().jobs[..5].to_vec();
    assert!(five.iter().all(|job| forge.start_hosted(*job, now)));
    five
}

#[tokio::test]
async fn no_job_is_skipped_when_five_start_between_two_pages() {
    skips_nothing_when_between_two_pages(|forge, run, now| drop(start_five(forge, run, now))).await;
}

#[tokio::test]
async fn no_job_is_skipped_when_five_finish_between_two_pages() {
    skips_nothing_when_between_two_pages(|forge, run, now| {
        for job in start_five(forge, run, now) {
            forge.finish_job(job, Conclusion::Success, now);
        }
    })
    .await;
}

fn another_host() -> ForgeServer {
    let server = ForgeServer::start(Forge::github());
    server.log_requests();
    server
}

#[tokio::test]
async fn a_link_or_redirect_to_another_host_sends_nothing_there() {
    let elsewhere = another_host();
    let target = format!("{}/api/v3/repos/{REPO}/actions/runs/1/jobs?page=2", elsewhere.url());
    let link = Response::builder().header("link", format!("<{target}>; rel=\"next\""));
    let redirect = Response::builder().status(StatusCode::MOVED_PERMANENTLY).header("location", &target);
    for (reply, is_link) in [(link, true), (redirect, false)] {
        let world = without_webhooks(Kind::GitHub).start();
        world.push_job();
        let reply = reply.body(r#"{"total_count": 1, "jobs": []}"#.into()).unwrap();
        world.forge.faults().inject("/jobs", 1, Fault::Reply(reply));
        world.scan().await;

        if is_link {
            assert!(
                world.forge.requests().iter().any(|request| request.path.ends_with("/runs/1/jobs?page=2"))
            );
        } else {
            let line = &world.logged("listing incomplete")[0];
            assert!(line["gap"].as_str().unwrap().contains("check the forge's `url`"), "{line}");
        }
        assert!(elsewhere.requests().is_empty());
    }
}

#[tokio::test]
async fn a_job_whose_url_names_another_host_is_read_from_our_own() {
    let elsewhere = another_host();
    let world = World::github().runners(Runners::Idle).start();
    let queued = undelivered_job(&world);
    world.set_webhooks(Webhooks::Drop);
    // `waiting` after `queued` leaves the job's state in doubt, so Muster reads the job from the forge.
    for action in ["queued", "waiting"] {
        let delivery = edited(&queued, |payload| {
            let moved = payload.to_string().replace(world.forge.url(), elsewhere.url());
            *payload = serde_json::from_str(&moved).unwrap();
            payload["action"] = action.into();
        });
        assert!(String::from_utf8_lossy(&delivery.body).contains(elsewhere.url()));
        world.deliver(&delivery).await;
    }
    let read = format!("/actions/jobs/{}", queued.job);
    let is_read = |world: &World| world.forge.requests().iter().any(|request| request.path.ends_with(&read));
    world.until("the job is read", is_read).await;
    assert!(elsewhere.requests().is_empty());
}

#[tokio::test]
async fn a_reply_beyond_the_limit_is_refused_with_its_cause() {
    use muster_engine::ports::transport::{MAX_REPLY_BYTES, Network, SendError, Transport};
    let reply = async |path: axum::extract::Path<usize>| vec![b' '; path.0];
    let server =
        muster_sandbox::serve::Server::start(axum::Router::new().route("/{size}", axum::routing::get(reply)));
    let fetch = async |size: usize| {
        let request = http::Request::get(format!("{}/{size}", server.url())).body(Default::default());
        Network::loopback().send(request.unwrap()).await.map(|reply| reply.body().len())
    };
    assert_eq!(fetch(MAX_REPLY_BYTES).await, Ok(MAX_REPLY_BYTES));
    assert_eq!(fetch(MAX_REPLY_BYTES + 1).await, Err(SendError::TooLarge));
}
