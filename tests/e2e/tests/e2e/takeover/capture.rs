//! A stack as Muster 0.1.0 left it in mid-job, and how it is put back into a world.
//!
//! The files in `tests/fixtures/stack-0.1.0` were written by a one-off test at commit 4d5603f. In a world
//! with `max_runners = 2` it let one job finish, held a second on its runner, kept the task of a third
//! pending, queued a fourth, scanned once, killed the functions and wrote out what the stand-ins held.
//! Only the one-job credential was edited afterwards, to [`CREDENTIAL`], since the forge that issued it is
//! gone. The files never change.

use std::collections::BTreeMap;
use std::time::Duration;

use muster::embedded::sdk;
use muster_aws::S3;
use muster_core::time::{Time, hours};
use muster_e2e::world::{FORGE, LABEL, REPO, Webhooks, World};
use muster_engine::ports::bucket::Bucket;
use muster_sandbox::aws::ecs::Status;
use muster_sandbox::forge::{Conclusion, JobId, JobState, Kind, RunnerId};
use serde::Deserialize;
use serde_json::Value;

use crate::aws_stand_ins::call_raw;
use crate::stored_formats::put_raw;

const CREDENTIAL: &str = "<credential>";
/// The index key of a closed record is this number minus the time of writing.
const COUNTDOWN: i64 = 9_999_999_999_999;

#[derive(Deserialize)]
pub struct Capture {
    at: Time,
    forge_url: String,
    /// The jobs, in this order: finished, running, waiting for its runner to boot, and waiting under the cap.
    pub jobs: [JobId; 4],
    /// The registrations of the busy runner and of the booting one.
    registrations: [Registration; 2],
    /// The table's properties in the template.
    pub table: Value,
    items: Vec<Value>,
    secret: String,
    objects: BTreeMap<String, String>,
    /// The runners' tasks, in the same order as the registrations.
    tasks: [Task; 2],
}

#[derive(Deserialize)]
struct Registration {
    id: RunnerId,
    name: String,
    labels: Vec<String>,
}

#[derive(Deserialize)]
struct Task {
    arn: String,
    /// The body of the task's RunTask call.
    request: Value,
}

impl Capture {
    pub fn read(kind: Kind) -> Self {
        let path = format!("tests/fixtures/stack-0.1.0/{kind:?}.json").to_lowercase();
        serde_json::from_slice(&std::fs::read(muster_e2e::tools::root().join(path)).unwrap()).unwrap()
    }

    /// Restores the capture into `world` as if it had just been taken. The runners must hold their jobs.
    /// Muster gets no events for any of this, and tasks stay pending from here on.
    pub async fn restore(&self, world: &World) {
        world.set_webhooks(Webhooks::Drop);
        world.set_task_events(false);
        let arns = self.replay(world).await;
        world.settled().await;

        let shift = Time::from(jiff::Timestamp::now()).0 - self.at.0;
        let translate = |text: &str| {
            let text = self.shift_times(text, shift).replace(&self.forge_url, world.forge.url());
            self.tasks.iter().zip(&arns).fold(text, |text, (task, arn)| text.replace(&task.arn, arn))
        };
        for item in &self.items {
            put_raw(&world.aws, &world.resources.table, &translate(&item.to_string())).await;
        }
        let credential = credential_of(world, &self.registrations[1]);
        for (key, body) in &self.objects {
            put_object(world, key, translate(body).replace(CREDENTIAL, &credential));
        }
        world.aws.secrets().create(&world.resources.deployment.stack, self.secret.as_str());

        world.set_webhooks(Webhooks::Deliver);
        world.set_task_events(true);
    }

    /// Brings the forge and ECS to where they were, and returns the tasks' new ARNs. The forge counts its ids
    /// from the same start, so the ids are the same as in the capture.
    async fn replay(&self, world: &World) -> [String; 2] {
        let finished = world.push_job();
        world.forge.with(|forge, now| {
            let runner = forge.add_runner(REPO, "finished", &[LABEL]);
            forge.fetch(runner, now).unwrap();
            forge.finish(runner, Conclusion::Success, now).unwrap();
        });

        let [busy, booting] = &self.registrations;
        let [running_task, pending_task] = &self.tasks;
        let running = world.push_job();
        register(world, busy);
        let key = format!("credentials/{FORGE}/{}.env", busy.name);
        put_object(world, &key, format!("MUSTER_CREDENTIAL={}\n", credential_of(world, busy)));
        let running_arn = run_task(world, running_task).await;
        world.until_job(running, JobState::Running).await;
        S3::new(&sdk(&world.aws), &world.resources.bucket).delete(&key).await.unwrap();

        assert_eq!([finished, running, world.push_job(), world.push_job()], self.jobs);
        register(world, booting);
        world.aws.ecs().configure(|ecs| ecs.boot_time = hours(1));
        let pending_arn = run_task(world, pending_task).await;
        world.until("its task is pending", |world| world.tasks()[1].status == Status::Pending).await;
        [running_arn, pending_arn]
    }

    /// Shifts every number in `text` that is a time near the capture's, or an index key for such a time.
    fn shift_times(&self, text: &str, shift: i64) -> String {
        let is_time = |number| (self.at - hours(24)..self.at + hours(24)).contains(&Time(number));
        let pieces = text.as_bytes().chunk_by(|one, next| one.is_ascii_digit() == next.is_ascii_digit());
        let shifted = pieces.map(|piece| str::from_utf8(piece).unwrap()).map(|piece| match piece.parse() {
            Ok(number) if is_time(number) => (number + shift).to_string(),
            Ok(number) if is_time(COUNTDOWN - number) => (number - shift).to_string(),
            _ => piece.to_owned(),
        });
        shifted.collect()
    }
}

fn register(world: &World, Registration { id, name, labels }: &Registration) {
    let labels = Vec::from_iter(labels.iter().map(String::as_str));
    assert_eq!(world.forge.with(|forge, _| forge.add_runner(REPO, name, &labels)), *id);
}

fn credential_of(world: &World, registration: &Registration) -> String {
    world.forge.with(|forge, _| forge.credential_of(registration.id).encoded())
}

fn put_object(world: &World, key: &str, body: String) {
    world.aws.s3().put(&world.resources.bucket, key, body, Duration::ZERO).unwrap();
}

async fn run_task(world: &World, task: &Task) -> String {
    let reply =
        call_raw(&world.aws, "ecs", "AmazonEC2ContainerServiceV20141113.RunTask", &task.request).await;
    reply["tasks"][0]["taskArn"].as_str().unwrap().into()
}
