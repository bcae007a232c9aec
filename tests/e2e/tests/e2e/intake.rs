//! How Muster answers a delivery, and what a delivery may cause.

use futures::future::{join, join_all};
use http::{HeaderValue, StatusCode};
use muster_e2e::world::{KINDS, LABEL, REPO, Runners, Tally, Webhooks, World};
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{Delivery, JobState, RepoSpec, RunSpec};
use serde_json::{Value, json};

/// Queues a job, and returns the webhook that says so. Later webhooks are delivered.
pub fn undelivered_job(world: &World) -> Delivery {
    undelivered(world, REPO, &[LABEL])
}

fn undelivered(world: &World, repo: &str, labels: &[&str]) -> Delivery {
    world.set_webhooks(Webhooks::Hold);
    world.push(repo, RunSpec::matrix(1, labels));
    world.set_webhooks(Webhooks::Deliver);
    world.held_webhooks().into_iter().rfind(|delivery| delivery.action == "queued").unwrap()
}

pub fn edited(delivery: &Delivery, edit: impl FnOnce(&mut Value)) -> Delivery {
    let mut payload = serde_json::from_slice(&delivery.body).unwrap();
    edit(&mut payload);
    Delivery::signed("workflow_job", payload.to_string())
}

#[tokio::test(flavor = "multi_thread")]
async fn fifty_copies_of_a_delivery_beside_two_scans_launch_one_runner() {
    for kind in KINDS {
        let world = World::on(kind).instances(4).runners(Runners::Idle).start();
        let delivery = undelivered_job(&world);
        let renamed = (0..25).map(|number| delivery.with_id(&format!("copy-{number}")));
        let copies: Vec<_> = renamed.flat_map(|renamed| [renamed, delivery.clone()]).collect();

        let deliveries = join_all(copies.iter().map(|copy| world.deliver(copy)));
        let (replies, _) = join(deliveries, join(world.scan(), world.scan())).await;
        let answered = |decision| replies.iter().filter(|reply| reply.decision == decision).count();
        assert!(answered("queued") <= 1 && answered("duplicate") > 0, "{replies:?}");
        world.until("a task starts", |world| !world.tasks().is_empty()).await;
        world.settled().await;

        world.release();
        assert_eq!(world.finished().await, Tally::clean(1));
    }
}

#[tokio::test]
async fn a_delivery_with_no_installation_or_installation_zero_is_served() {
    for installation in [None, Some(json!({ "id": 0 }))] {
        let world = World::github().app().start();
        let delivery = edited(&undelivered_job(&world), |payload| {
            payload.as_object_mut().unwrap().remove("installation").expect("an App's hook names one");
            payload.as_object_mut().unwrap().extend(installation.map(|id| ("installation".into(), id)));
        });
        assert_eq!(world.deliver(&delivery).await.verdict(), (202, "queued"));
        assert_eq!(world.finished().await, Tally::clean(1));

        // A cold instance finds nothing stored that would mislead it.
        world.crash();
        world.push_job();
        assert_eq!(world.finished().await, Tally::clean(2));
        let paths: Vec<_> = world.forge.requests().into_iter().map(|request| request.path).collect();
        assert!(paths.contains(&"/api/v3/orgs/acme/installation".into()));
        assert!(!paths.iter().any(|path| path.contains("/installations/0/")));
    }
}

#[tokio::test]
async fn a_job_that_is_not_ours_to_run_gets_a_reason_and_no_runner() {
    for kind in KINDS {
        let world = World::on(kind).repos(&["acme/*"]).start();
        world.forge.with(|forge, _| ["other/widgets", "acme/gadgets"].map(|repo| forge.add_repo(repo)));
        world.forge.with(|forge, _| forge.add_repo(RepoSpec::new("acme/open").public()));
        for (repo, label, reason) in [
            ("other/widgets", LABEL, "the repository is not listed in `repos`"),
            ("acme/open", LABEL, "the repository is public, and pool small does not set allow_public"),
            // Every runner has this label, so the forge would give the job to one in its own repository.
            ("acme/gadgets", "self-hosted", "the job asks for no label particular to a pool"),
            (REPO, "ecs-smal", r#"no pool has the label "ecs-smal"; the nearest is "ecs-small""#),
        ] {
            let reply = world.deliver(&undelivered(&world, repo, &[label])).await;
            assert_eq!((reply.verdict(), reply.reason.as_str()), ((200, "ignored"), reason));
        }

        // A scan ignores those jobs too, and still serves a job that matches a pool.
        let ours = undelivered_job(&world).job;
        world.scan().await;
        world.until("our job starts", |world| world.state_of(ours) != JobState::Queued).await;
        world.settled().await;
        assert_eq!((world.tasks().len(), world.jobs_in(JobState::Queued)), (1, 4));
    }
}

#[tokio::test]
async fn a_public_repository_is_served_by_a_pool_that_opts_in() {
    let world = World::gitea().repos(&["acme/open"]).pool("allow_public = true").start();
    world.forge.with(|forge, _| forge.add_repo(RepoSpec::new("acme/open").public()));
    world.push("acme/open", RunSpec::matrix(1, &[LABEL]));
    assert_eq!(world.finished().await, Tally::clean(1));
}

#[tokio::test]
async fn a_wrong_or_missing_signature_gets_401_and_causes_no_write() {
    for kind in KINDS {
        let world = World::on(kind).start();
        let genuine = undelivered_job(&world);
        let digest = genuine.headers["x-hub-signature-256"].to_str().unwrap();
        let wrong = format!("sha256={}", "0".repeat(64));
        for signature in
            [None, Some(""), Some("sha256="), Some("sha256=zz"), Some(&digest[..39]), Some(&wrong)]
        {
            let mut delivery = genuine.clone();
            delivery.headers.remove("x-gitea-signature");
            delivery.headers.remove("x-hub-signature-256");
            if let Some(signature) = signature {
                delivery.headers.insert("x-hub-signature-256", HeaderValue::from_str(signature).unwrap());
            }
            assert_eq!(world.deliver(&delivery).await.verdict(), (401, "rejected"), "{signature:?}");
        }
        world.settled().await;
        assert_eq!(world.aws.dynamodb().usage(), Default::default());
        assert!(world.forge.requests().is_empty());
    }
}

#[tokio::test]
async fn a_signed_but_malformed_body_gets_400_with_the_cause() {
    let world = World::github().start();
    let genuine = undelivered_job(&world);
    let mut nameless = genuine.clone();
    nameless.headers.remove("x-github-event");
    for (delivery, cause) in [
        (Delivery::signed("workflow_job", ""), "EOF while parsing"),
        (Delivery::signed("workflow_job", genuine.body.slice(..200)), "EOF while parsing"),
        (Delivery::signed("workflow_job", &b"\xff\xfe{}"[..]), "line 1 column 1"),
        (Delivery::signed("workflow_job", r#"{"action": "queued"}"#), "missing field `workflow_job`"),
        (edited(&genuine, |payload| payload["workflow_job"]["id"] = "seven".into()), "expected u64"),
        (edited(&genuine, |payload| payload["repository"]["full_name"] = "acme/../x".into()), "acme/../x"),
        (nameless, "no X-GitHub-Event header"),
    ] {
        let reply = world.deliver(&delivery).await;
        assert!(reply.verdict() == (400, "rejected") && reply.reason.contains(cause), "{cause}: {reply:?}");
    }
    assert_eq!(world.items(), [] as [Value; 0]);
}

#[tokio::test]
async fn an_event_or_action_that_muster_does_not_use_gets_200() {
    let world = World::github().start();
    let unknown_action = edited(&undelivered_job(&world), |payload| payload["action"] = "pondered".into());
    for (delivery, named) in
        [(Delivery::signed("ping", "{}"), "\"ping\" events"), (unknown_action, "\"pondered\" action")]
    {
        let reply = world.deliver(&delivery).await;
        assert!(reply.verdict() == (200, "ignored") && reply.reason.contains(named), "{reply:?}");
    }
    assert_eq!(world.items(), [] as [Value; 0]);
}

#[tokio::test]
async fn a_delivery_to_the_wrong_path_is_told_the_right_one() {
    let world = World::github().start();
    let Delivery { headers, body, .. } = undelivered_job(&world);
    for path in ["/", "/webhook", "/webhook/github"] {
        let reply = world.functions.post(path, &headers, &body).await.unwrap();
        assert!(reply.status == 404 && reply.reason.contains("/webhook/NAME"), "{reply:?}");
    }
}

#[tokio::test]
async fn a_failed_write_gets_503_and_the_next_scan_finds_the_job() {
    let world = World::github().start();
    let outage = Fault::reply(StatusCode::INTERNAL_SERVER_ERROR, &[], "{}");
    world.aws.faults().inject("dynamodb:UpdateItem", usize::MAX, outage);
    let reply = world.deliver(&undelivered_job(&world)).await;
    assert_eq!(reply.verdict(), (503, "failed"));
    assert!(!reply.reason.contains(&world.resources.table), "the details are for the log: {reply:?}");
    assert!(world.logged("could not take a delivery")[0].to_string().contains("dynamodb:UpdateItem"));

    world.aws.faults().clear();
    world.scan().await;
    assert_eq!(world.finished().await, Tally::clean(1));
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_still_launches_one_runner() {
    let world = World::github().start();
    world.aws.faults().inject("dynamodb:UpdateItem forge job#", 1, Fault::LoseReply);
    world.push_job();
    assert_eq!(world.finished().await, Tally::clean(1));
}

#[tokio::test]
async fn a_start_that_names_no_runner_is_read_so_that_the_next_job_gets_its_own() {
    let world = World::github().runners(Runners::Hold).webhooks(Webhooks::Hold).start();
    let first = world.push_job();
    world.deliver(&world.held_webhooks()[0]).await;
    world.until_job(first, JobState::Running).await;
    let start = world.held_webhooks().pop().unwrap();
    world.deliver(&edited(&start, |payload| payload["workflow_job"]["runner_name"] = Value::Null)).await;
    world.settled().await;

    world.deliver(&undelivered_job(&world)).await;
    world.settled().await;
    assert_eq!(world.tasks().len(), 2);
}

#[tokio::test]
async fn a_job_with_the_id_of_a_finished_one_runs() {
    for kind in KINDS {
        let world = World::on(kind).start();
        let queued = undelivered_job(&world);
        let before_the_restore = edited(&queued, |payload| {
            payload["action"] = json!("completed");
            payload["workflow_job"]["status"] = json!("completed");
            payload["workflow_job"]["run_id"] = json!(987_654);
        });
        assert_eq!(world.deliver(&before_the_restore).await.verdict(), (200, "recorded"));

        assert_eq!(world.deliver(&queued).await.verdict(), (202, "queued"));
        assert_eq!(world.finished().await, Tally::clean(1));
    }
}
