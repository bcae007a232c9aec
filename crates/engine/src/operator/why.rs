//! Explains why a job waits, from the forge's answer, the table's records and the planner's reason.

use std::collections::HashMap;
use std::time::Duration;

use muster_core::explain::verdict::{Case, Verdict, judge, refused};
use muster_core::link::Link;
use muster_core::model::job::{Job, JobObservation, JobState};
use muster_core::model::notes::ScanReport;
use muster_core::model::records::{Place, Record, key};
use muster_core::model::repo::Repo;
use muster_core::model::runner::{Purpose, Runner};
use muster_core::planner::{Wait, plan};
use muster_core::route::{check_listed, route};
use muster_core::time::{Time, hours, minutes};
use serde::{Deserialize, Serialize};

use super::Unanswered;
use super::locate::{locate_job, locate_jobs};
use super::timeline::{Moment, timeline};
use crate::Deployment;
use crate::error::Result;
use crate::forge::Repository;
use crate::services::ForgeServices;

/// A runner that did not get the job has been cleaned up this long after the job's start.
const RUNNER_CLOSED_WITHIN: Duration = minutes(15);
/// The timeline shows the runners that were launched for a job up to this long before its wait ended.
const RUNNERS_SHOWN_FOR: Duration = hours(2);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Why {
    pub verdict: Verdict,
    pub repo: Repo,
    /// The job, or `None` if it is in a repository that Muster does not ask the forge about.
    pub job: Option<JobObservation>,
    pub pool: Option<String>,
    /// The error, if the forge could not be asked. The verdict then rests on the table alone.
    pub caveat: Option<String>,
    pub timeline: Vec<Moment>,
    pub now: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Jobs {
    pub repo: Repo,
    /// The total number of jobs, if the forge states one.
    pub total: Option<usize>,
    pub collected: usize,
    pub pages: u32,
    /// Why the list is incomplete, if it is.
    pub gap: Option<String>,
    pub jobs: Vec<JobRow>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobRow {
    /// The job's position in the list, counted from 1.
    pub position: usize,
    pub job: JobObservation,
    pub verdict: Verdict,
}

pub(super) async fn why(
    services: &ForgeServices,
    link: &Link,
    deployment: &Deployment,
) -> Result<Why, Unanswered> {
    let repo = link.repo.clone();
    if let Err(refusal) = check_listed(&services.context.forge, &repo) {
        let verdict = refused(&refusal, services.records.snapshot().await?.input());
        return Ok(Why {
            verdict,
            repo,
            job: None,
            pool: None,
            caveat: None,
            timeline: Vec::new(),
            now: services.context.now(),
        });
    }
    let (job, public, caveat) =
        match futures::join!(locate_job(services, link), services.api.repository(&repo, None)) {
            (Ok(job), Ok(repository)) => (under_present_name(job, &repository), repository.is_public(), None),
            (located, repository) => {
                // The table's record is used instead, since an explanation is needed most when the token is broken.
                let id = located.as_ref().map(|job| job.id).ok().or(link
                    .job
                    .filter(|_| services.context.forge.capabilities().addresses.links_have_job_ids));
                let failure = located
                    .err()
                    .or(repository.err().map(Unanswered::from))
                    .map(|Unanswered(why)| why)
                    .unwrap_or_default();
                let record = match id {
                    Some(id) => services
                        .records
                        .table
                        .get::<Job>(&key::job(id))
                        .await?
                        .filter(|record| record.repo == repo),
                    None => None,
                };
                let record = record.ok_or_else(|| Unanswered(failure.clone()))?;
                (record.as_observation(), record.public, Some(failure))
            }
        };

    let job_key = key::job(job.id);
    let (record, scan) = futures::try_join!(
        services.records.table.get::<Job>(&job_key),
        services.records.table.get_or_default::<ScanReport>(key::SCAN)
    )?;
    let record = record.map(|record| record.value);
    let mut runners = past_runners(services, &job, record.as_ref()).await?;
    let snapshot = services.records.snapshot().await?;
    let input = snapshot.input();
    let plan = plan(snapshot.input());
    let wait = plan.wait_of(job.id);
    let concerns = |runner: &&Runner| {
        runner.purpose == Purpose::Job(job.id)
            || job.runner.as_ref() == Some(&runner.name)
            || matches!(wait, Some(Wait::Paired { runner: name }) if *name == runner.name)
    };
    let current =
        input.ledger.reservations.iter().chain(input.records.runners.values().map(|runner| &runner.value));
    runners.extend(current.filter(concerns).map(|runner| (runner.name.clone(), runner.clone())));

    let runner = job.runner.as_ref().and_then(|name| runners.get(name));
    let verdict =
        judge(Case { job: &job, public, record: record.as_ref(), runner, wait, scan: &scan }, input, &plan);
    let pool = route(&services.context.config, &services.context.forge, &job.repo, public, &job.labels)
        .ok()
        .map(|route| route.pool.name.clone());
    let timeline = timeline(&job, record.as_ref(), runners.values(), &verdict, deployment, input.now);
    Ok(Why { verdict, repo, job: Some(job), pool, caveat, timeline, now: input.now })
}

/// Returns the runner that took the job, and the runners launched for it in its last hours of waiting.
async fn past_runners(
    services: &ForgeServices,
    job: &JobObservation,
    record: Option<&Job>,
) -> Result<HashMap<String, Runner>> {
    let mut runners = HashMap::new();
    if let Some(record) = record {
        let waited_until = if record.state > JobState::Queued {
            record.started_at.unwrap_or(record.since)
        } else {
            services.context.now()
        };
        let places = Place::closed_within(
            record.first_seen.max(waited_until - RUNNERS_SHOWN_FOR),
            waited_until.max(record.first_seen) + RUNNER_CLOSED_WITHIN,
        );
        for item in services.records.table.range(places).await? {
            if let Record::Runner(runner) = item.value
                && runner.purpose == Purpose::Job(job.id)
            {
                runners.insert(runner.name.clone(), runner);
            }
        }
    }
    runners.extend(runner_of(services, job).await?.map(|runner| (runner.name.clone(), runner)));
    Ok(runners)
}

async fn runner_of(services: &ForgeServices, job: &JobObservation) -> Result<Option<Runner>> {
    let Some(name) = job.runner.as_ref().filter(|name| services.context.runner_names.owns(name)) else {
        return Ok(None);
    };
    Ok(services.records.table.get::<Runner>(&key::runner(name)).await?.map(|record| record.value))
}

pub(super) async fn jobs(services: &ForgeServices, link: &Link) -> Result<Jobs, Unanswered> {
    if !services.context.forge.lists(&link.repo) {
        return Err(Unanswered(format!(
            "{} is not listed in `repos` under [forges.{}], so Muster does not look at it",
            link.repo,
            services.context.name()
        )));
    }
    let listing = locate_jobs(services, link).await?;
    let (repository, scan) = futures::try_join!(
        services.api.repository(&link.repo, None),
        services.records.table.get_or_default::<ScanReport>(key::SCAN)
    )?;
    // Only a job that did not succeed can have lost its runner.
    let troubled = listing.items.iter().filter(|(_, job)| job.conclusion.as_deref() != Some("success"));
    let runners = futures::future::try_join_all(troubled.map(|(_, job)| runner_of(services, job))).await?;
    let runners: HashMap<_, _> = runners.iter().flatten().map(|runner| (&runner.name, runner)).collect();

    // The snapshot has only the live records, and the record of a queued job is closed once its run is over.
    let mut closed = HashMap::new();
    let live: Vec<_> = services.records.snapshot().await?.records().jobs.keys().copied().collect();
    for (_, job) in listing
        .items
        .iter()
        .filter(|(_, job)| services.context.wants_runner(job) && live.binary_search(&job.id).is_err())
    {
        closed.extend(
            services.records.table.get::<Job>(&key::job(job.id)).await?.map(|record| (job.id, record)),
        );
    }

    let snapshot = services.records.snapshot().await?;
    let input = snapshot.input();
    let plan = plan(snapshot.input());
    let waits: HashMap<_, _> = plan.waits.iter().map(|(id, wait)| (*id, wait)).collect();
    let rows = listing.items.into_iter().zip(1..).map(|((_, job), position)| {
        let job = under_present_name(job, &repository);
        let runner = job.runner.as_ref().and_then(|name| runners.get(name).copied());
        let case = Case {
            job: &job,
            public: repository.is_public(),
            record: input.records.jobs.get(&job.id).or(closed.get(&job.id)).map(|record| &record.value),
            runner,
            wait: waits.get(&job.id).copied(),
            scan: &scan,
        };
        JobRow { position, verdict: judge(case, input, &plan), job }
    });
    let jobs: Vec<_> = rows.collect();
    Ok(Jobs {
        repo: link.repo.clone(),
        total: listing.total,
        collected: jobs.len(),
        pages: listing.pages,
        gap: listing.gap.map(|gap| gap.to_string()),
        jobs,
    })
}

/// Gives the job its repository's current name. A link keeps working after its repository has moved, and the new name
/// is the one that `repos` has to list.
fn under_present_name(job: JobObservation, repository: &Repository) -> JobObservation {
    match repository.info() {
        Ok(present) => JobObservation { repo: present.name, ..job },
        Err(_) => job,
    }
}
