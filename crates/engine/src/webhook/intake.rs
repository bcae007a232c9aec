//! Records what a verified delivery says, with one conditional write where it can be believed.

use std::sync::Arc;

use muster_core::model::job::{Job, JobObservation, JobState, NeedsRefresh, Source};
use muster_core::model::ledger::Ledger;
use muster_core::model::notes::Push;
use muster_core::model::records::key;
use muster_core::model::repo::RepoInfo;
use muster_core::route::route;

use super::answer::Work;
use super::{Answer, Decision};
use crate::context::ForgeContext;
use crate::error::Result;
use crate::ports::store::{Advance, Put};
use crate::records::RecordStore;

pub(crate) struct Intake {
    context: Arc<ForgeContext>,
    records: Arc<RecordStore>,
}

impl Intake {
    pub fn new(context: Arc<ForgeContext>, records: Arc<RecordStore>) -> Self {
        Self { context, records }
    }

    pub(super) async fn take_job(&self, observation: JobObservation, repo: &RepoInfo) -> Result<Answer> {
        let routed =
            route(&self.context.config, &self.context.forge, &repo.name, repo.public, &observation.labels);
        // The forge can give our runner a job that we would not have launched for, and then it is busy all the same.
        let on_our_runner =
            observation.runner.as_ref().is_some_and(|name| self.context.runner_names.owns(name));
        let pool = match routed {
            Ok(route) => route.pool.name.as_str(),
            Err(_) if on_our_runner => "",
            Err(refusal) => return Ok(Answer::new(Decision::Ignored, refusal.to_string())),
        };

        let mut news = Job::new(observation, repo, Source::Webhook, self.context.now());
        // The job's first `queued` delivery may still be on its way, and must not be mistaken for its approval.
        if news.state == JobState::Waiting && self.context.forge.capabilities().announces_gated_jobs_as_queued
        {
            news.queued_at = Some(news.since);
        }
        let state = news.state.as_str();
        let recorded = match news.state {
            JobState::Queued => Answer::new(Decision::Queued, format!("the job is queued for pool {pool}")),
            _ => Answer::new(Decision::Recorded, format!("the job is {state}")),
        };
        let (answer, work) =
            match self.records.table.store.advance_job(self.context.name(), &news, self.context.now()).await?
            {
                Advance::Applied { was } => {
                    let work = match (was, news.state) {
                        // GitHub can leave the runner's name out, and the runner would then pass for a spare.
                        (_, JobState::Running) if news.runner.is_none() => {
                            Some(self.request_refresh(&news).await?)
                        }
                        (_, JobState::Queued | JobState::Running) | (Some(JobState::Queued), _) => {
                            Some(Work::Plan)
                        }
                        (Some(JobState::Running), _) => Some(Work::PlanIfWithheld),
                        _ => on_our_runner.then_some(Work::Plan),
                    };
                    (recorded, work)
                }
                // The delivery could also be a late one about the job that had the id before.
                Advance::Refused(record) if record.is_replaced_by(&news) => {
                    self.records.table.put(record.version, news.clone()).await?;
                    (recorded, Some(self.request_refresh(&news).await?))
                }
                Advance::Refused(record) if record.is_contradicted_by(&news, self.context.forge.kind) => {
                    let reason = format!(
                        "the job is recorded as {}, so Muster asks the API whether it is {state} now",
                        record.state.as_str()
                    );
                    (Answer::new(Decision::Checking, reason), Some(self.request_refresh(&news).await?))
                }
                Advance::Refused(record) => {
                    let reason = format!("the job is already recorded as {}", record.state.as_str());
                    let work = match record.heard_at {
                        None => Some(Work::Confirm(record.id)),
                        // The function that recorded the job may have died before launching a runner.
                        Some(_) => (record.state == JobState::Queued).then_some(Work::Plan),
                    };
                    (Answer::new(Decision::Duplicate, reason), work)
                }
            };
        Ok(match work {
            Some(work) => answer.then(work, self.context.name()),
            None => answer,
        })
    }

    /// Marks the job so that the API will be asked whether `news` is true. The mark is stored before the delivery is
    /// answered, so that an acknowledged delivery is not lost if its function dies.
    async fn request_refresh(&self, news: &Job) -> Result<Work> {
        let needs_refresh = Some(NeedsRefresh { since: news.since, hinted: news.state });
        let request = |job: &mut Job| {
            job.needs_refresh = needs_refresh;
            job.heard_at = job.heard_at.or(news.heard_at);
        };
        self.records.edit_job(news.id, request).await?;
        Ok(Work::Plan)
    }

    /// Does the follow-up's work that comes before planning, and returns whether there is reason to plan.
    pub async fn prepare_follow_up(&self, work: Work) -> Result<bool> {
        let now = self.context.now();
        match work {
            Work::Plan => {}
            Work::Confirm(id) => {
                self.records.edit_job(id, |job| job.heard_at = job.heard_at.or(Some(now))).await?
            }
            Work::PlanIfWithheld => {
                return Ok(!self
                    .records
                    .table
                    .get_or_default::<Ledger>(key::LEDGER)
                    .await?
                    .holdbacks
                    .is_empty());
            }
        }
        Ok(true)
    }

    pub(super) async fn take_push(&self, push: Push) -> Result<Answer> {
        let mut pools = self.context.config.pools_of(&self.context.forge);
        let Some(pool) =
            pools.find(|pool| pool.prewarm.matches(&push.git_ref) && pool.admits(&push.repo, push.public))
        else {
            return Ok(Answer::new(
                Decision::Ignored,
                "no pool pre-warms for this; runners are launched by workflow_job events",
            ));
        };
        Ok(match self.records.table.put(0, push).await? {
            Put::Written(_) => Answer::new(
                Decision::Recorded,
                format!("pool {} pre-warms a runner, unless one is waiting", pool.name),
            )
            .then(Work::Plan, self.context.name()),
            Put::Conflict(_) => Answer::new(Decision::Duplicate, "this push is already recorded"),
        })
    }
}
