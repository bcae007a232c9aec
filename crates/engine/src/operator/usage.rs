//! Collects the usage of jobs and tasks, from which `muster report` is made.

use muster_core::explain::report::{JobUsage, TaskUsage, Usage};
use muster_core::model::records::{Place, Record};
use muster_core::model::spend::{billed_time, cost};
use muster_core::route::route;
use muster_core::time::Time;

use crate::error::Result;
use crate::services::ForgeServices;

pub(super) async fn usage(services: &ForgeServices, since: Time, from: Time, to: Time) -> Result<Usage> {
    // What is still running counts, however long ago its record was written.
    let live_from = if from == since { Time(0) } else { from };
    let (live, closed) = futures::try_join!(
        services.records.table.range(Place::live_within(live_from, to.max(from))),
        services.records.table.range(Place::closed_within(from, to.max(from)))
    )?;
    let mut usage = Usage::default();
    let now = services.context.now();
    for item in live.into_iter().chain(closed) {
        match item.value {
            Record::Job(job) => {
                let Some(runner) = job.runner.filter(|name| services.context.runner_names.owns(name)) else {
                    continue;
                };
                let pool = route(
                    &services.context.config,
                    &services.context.forge,
                    &job.repo,
                    job.public,
                    &job.labels,
                )
                .map_or("unknown", |route| &route.pool.name);
                let wait_seconds = job
                    .started_at
                    .zip(job.queued_at)
                    .map(|(started, queued)| started.since(queued).as_secs_f64());
                usage
                    .jobs
                    .insert(runner, JobUsage { repo: job.repo.into(), pool: pool.into(), wait_seconds });
            }
            Record::Runner(runner) if runner.progress.launched_at.is_some() => {
                let minutes = billed_time(&runner, since, now).as_secs_f64() / 60.0;
                let task = TaskUsage {
                    scope: runner.scope.to_string(),
                    minutes,
                    cost: cost(&services.context.config, &runner, since, now),
                    pool: runner.pool,
                };
                usage.tasks.insert(runner.name, task);
            }
            _ => {}
        }
    }
    Ok(usage)
}
