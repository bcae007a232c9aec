//! The timeline of one job, with events from the forge, from Muster and from the runners' tasks.

use muster_core::explain::verdict::Verdict;
use muster_core::model::job::{Job, JobObservation, JobState, Source};
use muster_core::model::runner::{Purpose, Runner};
use muster_core::time::Time;
use serde::{Deserialize, Serialize};

use crate::Deployment;
use crate::ports::compute::short_id;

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
    job: &JobObservation,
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
        let name = &runner.name;
        let progress = &runner.progress;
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
        let task = progress.task.as_deref().map(short_id);
        if let (Some(full_id), Some(id), Some(at)) = (&progress.task, task, progress.launched_at) {
            let log = deployment.runner_logs.as_ref().map(|logs| logs.location(&runner.pool, full_id));
            moments.push(Moment { log, ..moment(at, Layer::Task, format!("{id} launched")) });
        }
        let short = task.map(|id| id.chars().take(8).collect::<String>());
        // ECS's clock can differ from ours, so its times are moved up to the launch if they are earlier.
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
