//! The built function binaries, driven through the Lambda Runtime API.

use std::fs;

use muster_e2e::policy::assert_allowed;
use muster_e2e::tools;
use muster_e2e::world::{Builder, KINDS, Runners, Tally, Webhooks, World};
use muster_sandbox::aws::lambda::{Encoding, Gateway};
use muster_sandbox::faults::Fault;
use muster_sandbox::forge::{Delivery, Webhook};
use serde_json::Value;

use crate::intake::undelivered_job;

async fn runs_53_jobs_by_webhook_alone(world: Builder) {
    // `muster doctor` warns about fewer than 100 concurrent executions.
    let world = world.built_functions().lambda_slots(100).pool("max_runners = 60").start();
    world.push_matrix(53);
    assert_eq!(world.finished().await, Tally::clean(53));
    assert!(world.logged("scanned").is_empty());
    assert_allowed(&world.stack, &world.aws.calls());
}

async fn runs_130_jobs_by_one_scan_alone(world: Builder) {
    let world = world.built_functions().pool("max_runners = 150").webhooks(Webhooks::Drop).start();
    world.push_matrix(130);
    world.scan().await;
    assert_eq!(world.finished().await, Tally::clean(130));
    assert_eq!(world.functions.lambdas().0.cold_starts(), 0);
    assert_allowed(&world.stack, &world.aws.calls());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_matrix_of_53_runs_by_webhook_alone_with_an_app() {
    runs_53_jobs_by_webhook_alone(World::github().app()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_matrix_of_53_runs_by_webhook_alone_with_a_token() {
    runs_53_jobs_by_webhook_alone(World::github()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_matrix_of_130_runs_by_scan_alone_with_an_app() {
    runs_130_jobs_by_one_scan_alone(World::github().app()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_matrix_of_130_runs_by_scan_alone_with_a_token() {
    runs_130_jobs_by_one_scan_alone(World::github()).await;
}

#[tokio::test]
async fn the_webhook_is_answered_before_anything_is_launched() {
    let world = World::github().built_functions().start();
    world.forge.faults().inject("generate-jitconfig", usize::MAX, Fault::Hang);
    assert_eq!(world.deliver(&undelivered_job(&world)).await.verdict(), (202, "queued"));
    assert!(world.logged("launch failed").is_empty());
    world.until("the same invocation registers a runner", |world| !world.forge.requests().is_empty()).await;
    assert_eq!(world.functions.lambdas().1.cold_starts(), 0);
}

#[tokio::test]
async fn a_job_whose_function_died_after_the_write_is_launched_once_by_the_next_pass() {
    for next_pass_is_a_scan in [true, false] {
        let world = World::github().built_functions().start();
        world.aws.faults().inject("dynamodb:UpdateItem forge lease", usize::MAX, Fault::Hang);
        let delivery = undelivered_job(&world);
        assert_eq!(world.deliver(&delivery).await.verdict(), (202, "queued"));
        world.until("it asks for the lease", |world| world.calls_of("dynamodb:UpdateItem") > 1).await;
        world.crash();
        world.aws.faults().clear();
        assert_eq!((world.items().len(), world.tasks().len()), (1, 0));

        if next_pass_is_a_scan {
            world.scan().await;
        } else {
            assert_eq!(world.deliver(&delivery).await.verdict(), (200, "duplicate"));
        }
        assert_eq!(world.finished().await, Tally::clean(1));
    }
}

#[tokio::test]
async fn json_and_forms_get_the_same_decision_through_every_gateway_plain_or_base64() {
    for kind in KINDS {
        let world = World::on(kind).built_functions().pool("max_runners = 1").runners(Runners::Idle).start();
        let mut cases = Vec::new();
        for form in [false, true] {
            world
                .forge
                .with(|forge, _| forge.settings.webhook = Some(Webhook { form, ..Webhook::default() }));
            for gateway in Gateway::ALL {
                for encoding in [Encoding::Plain, Encoding::Base64] {
                    cases.push((gateway, encoding, undelivered_job(&world)));
                }
            }
        }
        let send = async |gateway: Gateway, encoding, delivery: &Delivery| {
            let headers = delivery.headers.iter().map(|(name, value)| (name, value.to_str().unwrap()));
            let event = gateway.post("/webhook/forge", &Vec::from_iter(headers), &delivery.body, encoding);
            world.functions.invoke_webhook(&event).await.expect("an answer")
        };

        for (gateway, encoding, genuine) in &cases {
            let body = String::from_utf8_lossy(&genuine.body).replacen("widgets", "gadgets", 1).into();
            let mut unsigned = genuine.clone();
            unsigned.headers.remove("x-hub-signature-256");
            unsigned.headers.remove("x-gitea-signature");
            for delivery in [Delivery { body, ..genuine.clone() }, unsigned] {
                assert_eq!(send(*gateway, *encoding, &delivery).await.verdict(), (401, "rejected"));
            }
        }
        assert_eq!(world.aws.dynamodb().usage(), Default::default());

        for (gateway, encoding, delivery) in &cases {
            let reply = send(*gateway, *encoding, delivery).await;
            let case = format!("{kind:?}, {gateway:?}, {encoding:?}, {:?}", delivery.headers["content-type"]);
            assert_eq!((reply.verdict(), reply.job), ((202, "queued"), Some(delivery.job)), "{case}");
        }
    }
}

#[tokio::test]
async fn each_sample_event_gets_the_reply_that_the_readme_promises() {
    let samples = tools::root().join("samples");
    let readme = fs::read_to_string(samples.join("README.md")).unwrap();
    let rows = readme.lines().filter(|line| line.starts_with("| `events/"));
    let rows: Vec<Vec<_>> =
        rows.map(|row| row.split('|').map(|cell| cell.trim().replace('`', "")).collect()).collect();
    assert_eq!(rows.len(), fs::read_dir(samples.join("events")).unwrap().count());

    let world = World::github().built_functions().start();
    for row in rows {
        let [_, file, function, promised, ..] = &row[..] else { panic!("{row:?} is too short") };
        let event: Value = serde_json::from_slice(&fs::read(samples.join(file)).unwrap()).unwrap();
        let reply = if function == "muster-webhook" {
            let reply = world.functions.invoke_webhook(&event).await.expect("an answer");
            format!("{} {}", reply.status, reply.decision)
        } else {
            world.functions.lambdas().1.invoke(&event).await.result.unwrap().to_string()
        };
        assert_eq!(&reply, promised, "{file}");
    }
    world.until("the queued job's runner is launched", |world| world.tasks().len() == 1).await;
}

#[tokio::test]
async fn a_delivery_that_finds_no_lambda_slot_is_lost_and_a_scan_finds_its_job() {
    let world = World::github().built_functions().pool("max_runners = 20").start();
    // Each instance answers, and then holds its slot while it waits for the lease.
    world.aws.faults().inject("dynamodb:UpdateItem forge lease", usize::MAX, Fault::Hang);
    let mut jobs = 0;
    loop {
        jobs += 1;
        assert!(jobs <= 100, "no delivery was refused");
        if world.functions.deliver(&undelivered_job(&world)).await.is_none() {
            break;
        }
    }
    assert_eq!(world.functions.lambdas().0.cold_starts(), 10);

    world.crash();
    world.aws.faults().clear();
    // An instance can still take the lease as it dies, and then only a later scan launches.
    world.keep_scanning(std::time::Duration::from_secs(1));
    assert_eq!(world.finished().await, Tally::clean(jobs));
}
