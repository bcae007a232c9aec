//! Records to fill a table with, and their form in DynamoDB.

use muster_core::config::Config;
use muster_core::model::job::{Job, JobObservation, JobState, Source};
use muster_core::model::records::{Item, Record, Stored};
use muster_core::model::repo::{Repo, RepoInfo};
use muster_core::model::runner::{Assignment, Progress, Purpose, Runner, RunnerNames};
use muster_core::time::{Time, hours};
use serde_json::{Value, json};

use crate::bench::{FORGE, LABELS, NAME};

pub fn repo(number: usize) -> Repo {
    Repo::new(&format!("acme/service-{number}")).expect("a valid name")
}

/// Returns a job and the runner that was launched for it. A job that has started did so on that runner.
pub fn job_and_runner(config: &Config, id: u64, repo: Repo, state: JobState, at: Time) -> (Job, Runner) {
    let pool = &config.pools["linux"];
    let labels = LABELS.map(String::from).to_vec();
    let started = state >= JobState::Running;
    let runner = Runner {
        name: RunnerNames::new(NAME, FORGE).name(id, at),
        serial: id,
        pool: pool.name.clone(),
        scope: pool.scope_for(&repo),
        repo_id: None,
        labels: labels.clone(),
        size: pool.size,
        spot: false,
        image: None,
        purpose: Purpose::Job(id),
        limits: pool.limits,
        reserved_at: at,
        skipped_seconds: 0,
        progress: Progress {
            registration: Some(id),
            task: Some(format!("arn:aws:ecs:us-east-1:123456789012:task/{NAME}/{id:032x}")),
            launched_at: Some(at),
            started_at: started.then_some(at),
            assignment: started.then(|| Assignment { job: id, repo: repo.clone(), at }),
            credential_deleted: started,
            ..Progress::default()
        }
        .into(),
    };
    let observation = JobObservation {
        id,
        run_id: id,
        repo,
        name: "test (linux, stable)".into(),
        labels,
        state,
        runner: started.then(|| runner.name.clone()),
        conclusion: None,
        started_at: started.then_some(at),
        created_at: Some(at),
    };
    let repo = RepoInfo { id: None, name: observation.repo.clone(), public: false };
    (Job { queued_at: Some(at), ..Job::new(observation, &repo, Source::Webhook, at) }, runner)
}

pub fn stored(record: impl Into<Record>, written_at: Time) -> Item {
    Stored { version: 1, written_at, value: record.into() }
}

/// Returns an item's attributes as plain JSON, as `docs/formats.md` describes them.
pub fn attributes(forge: &str, item: &Item) -> Value {
    let mut attributes = json!(item.value);
    for (name, value) in [
        ("pk", json!(forge)),
        ("sk", json!(item.key())),
        ("format", json!(2)),
        ("kind", json!(item.kind())),
        ("version", json!(item.version)),
        ("written_at", json!(item.written_at)),
        ("writer", json!(i64::MAX)),
    ] {
        attributes[name] = value;
    }
    if let Some(place) = item.place(item.written_at) {
        attributes["shelf"] = json!(place.to_string());
        attributes["expires"] = json!((item.written_at + hours(8 * 24)).epoch_seconds());
    }
    attributes
}

/// Returns the number of bytes that DynamoDB counts for the attributes of an item or a map.
pub fn size(attributes: &Value) -> usize {
    attributes.as_object().into_iter().flatten().map(|(name, value)| name.len() + size_of_value(value)).sum()
}

fn size_of_value(value: &Value) -> usize {
    match value {
        Value::Null | Value::Bool(_) => 1,
        Value::Number(number) => number.to_string().len().div_ceil(2) + 1,
        Value::String(text) => text.len(),
        Value::Array(items) => 3 + items.len() + items.iter().map(size_of_value).sum::<usize>(),
        Value::Object(fields) => 3 + fields.len() + size(value),
    }
}
