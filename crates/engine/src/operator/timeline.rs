//! One job's story across the three layers.

use muster_core::job::{Job, JobState, Sighting, Source};
use muster_core::runner::{Purpose, Runner};
use muster_core::time::Time;
use muster_core::verdict::Verdict;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::{Deployment, RunnerLogs};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    Forge,
    Muster,
    Task,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Moment {
    pub at: Time,
    pub layer: Layer,
    pub what: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
}

pub(super) fn timeline<'a>(
    job: &Sighting,
    record: Option<&Job>,
    runners: impl Iterator<Item = &'a Runner>,
    verdict: &Verdict,
    deployment: &Deployment,
    now: Time,
) -> Vec<Moment> {
    let moment = |at, layer, what: String| Moment { at, layer, what, log: None };
    let mut moments = Vec::new();
    match record {
        Some(record) => {
            let how = match record.found_by {
                Source::Webhook => "announced by a webhook",
                Source::Scan => "found by a scan; no webhook had announced it",
            };
            moments.push(moment(record.first_seen, Layer::Muster, how.into()));
            moments.extend(
                record
                    .queued_at
                    .filter(|at| *at > record.first_seen)
                    .map(|at| moment(at, Layer::Forge, "queued".into())),
            );
        }
        None => moments.push(moment(now, Layer::Muster, "has no record of this job".into())),
    }

    let mut runners: Vec<_> = runners.collect();
    runners.sort_by_key(|runner| runner.serial);
    let mut taker_started_at = None;
    for runner in runners {
        let (name, progress) = (&runner.name, &runner.progress);
        let purpose = match runner.purpose {
            Purpose::Job(id) if id == job.id => "",
            Purpose::Job(_) => ", at first for another job",
            Purpose::Warm | Purpose::Prewarm | Purpose::Adopted => ", as a spare",
        };
        let spot = if runner.spot { ", Spot" } else { "" };
        moments.push(moment(
            runner.reserved_at,
            Layer::Muster,
            format!("reserved {name} in pool {} ({}{spot}){purpose}", runner.pool, runner.size),
        ));
        let task = progress.task.as_deref().map(task_id);
        if let (Some(arn), Some(id), Some(at)) = (&progress.task, task, progress.launched_at) {
            let log = deployment.runner_logs.as_ref().map(|logs| log_link(logs, &runner.pool, arn));
            moments.push(Moment { log, ..moment(at, Layer::Task, format!("{id} launched")) });
        }
        let short = task.map(|id| id.chars().take(8).collect::<String>());
        // ECS's clock is not ours, and nothing starts before it is launched.
        let after_launch = |at: Time| at.max(progress.launched_at.unwrap_or(runner.reserved_at));
        moments.extend(
            progress
                .started_at
                .zip(short.as_ref())
                .map(|(at, id)| moment(after_launch(at), Layer::Task, format!("{id} running"))),
        );
        moments.extend(progress.end.as_ref().map(|end| {
            let why = format!("{} ({})", end.cause.describe(), end.detail);
            match &short {
                Some(id) => moment(after_launch(end.at), Layer::Task, format!("{id} stopped: {why}")),
                None => moment(end.at, Layer::Muster, format!("launch failed: {why}")),
            }
        }));
        if job.runner.as_ref() == Some(name) {
            taker_started_at = progress.started_at.map(after_launch);
        }
    }

    let recorded_since = |state| record.filter(|record| record.state == state).map(|record| record.since);
    if let Some(name) = &job.runner {
        // The forge gives whole seconds.
        let at = job.started_at.or(recorded_since(JobState::Running)).max(taker_started_at);
        moments.push(moment(at.unwrap_or(now), Layer::Forge, format!("started on {name}")));
    }
    moments.push(match job.state {
        JobState::Done => moment(
            recorded_since(JobState::Done).unwrap_or(now),
            Layer::Forge,
            format!("finished: {}", job.conclusion.as_deref().unwrap_or("no conclusion")),
        ),
        state => moment(now, Layer::Forge, format!("still {}", state.as_str())),
    });
    moments.extend(
        verdict.retry_at.filter(|at| *at > now).map(|at| moment(at, Layer::Muster, "next try".into())),
    );
    moments.sort_by_key(|moment| moment.at);
    moments
}

fn task_id(arn: &str) -> &str {
    arn.rsplit('/').next().unwrap_or(arn)
}

fn log_link(logs: &RunnerLogs, pool: &str, arn: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    let id = task_id(arn);
    match logs {
        RunnerLogs::Directory(directory) => directory.join(format!("{id}.log")).display().to_string(),
        RunnerLogs::CloudWatch(group) => {
            // The console encodes its fragment twice, and then writes `$` for `%`.
            let encode = |text: &str| utf8_percent_encode(text, RESERVED).to_string().replace('%', "$25");
            let region = arn.split(':').nth(3).unwrap_or_default();
            let stream = format!("{pool}/{}/{id}", crate::compute::CONTAINER);
            format!(
                "https://{region}.console.aws.amazon.com/cloudwatch/home?region={region}#logsV2:log-groups/log-group/{}/log-events/{}",
                encode(group),
                encode(&stream)
            )
        }
    }
}
