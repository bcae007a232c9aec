//! Answering a webhook delivery with one write, and what is left to do afterwards.

use http::StatusCode;
use muster_core::facts::key;
use muster_core::job::{Doubt, Job, JobState, Sighting, Source};
use muster_core::ledger::Ledger;
use muster_core::notes::Push;
use muster_core::repo::RepoInfo;
use muster_core::route::route;
use muster_core::text::bounded;
use muster_core::time::Time;
use serde::Serialize;

use crate::Engine;
use crate::delivery::{Delivery, Event, MAX_BODY_BYTES};
use crate::dispatcher::Dispatcher;
use crate::error::Result;
use crate::secrets::{RECHECK_AFTER, REFRESH_AFTER, TRUST_FOR};
use crate::store::{Advance, Put};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    /// A runner follows.
    Queued,
    Recorded,
    /// Nothing new.
    Duplicate,
    /// It contradicts the record, so the API will be asked.
    Checking,
    Ignored,
    Rejected,
    Failed,
}

/// Its JSON is the reply's body, which people read on the forge's deliveries page.
#[derive(Debug, Serialize)]
pub struct Answer {
    #[serde(skip)]
    pub status: StatusCode,
    pub decision: Decision,
    pub reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<u64>,
    /// To be given to [`Engine::follow_up`] once the reply is sent.
    #[serde(skip)]
    pub follow_up: Option<FollowUp>,
}

#[derive(Debug)]
pub struct FollowUp {
    forge: String,
    work: Work,
}

#[derive(Debug)]
enum Work {
    Plan,
    /// Note that a webhook has come for this job, which a scan found first.
    Confirm(u64),
    /// A job has ended, which changes the plan only if the forge may release another in its place.
    PlanIfWithheld,
}

impl Answer {
    fn new(decision: Decision, reason: impl Into<String>) -> Self {
        let status = if decision == Decision::Queued { StatusCode::ACCEPTED } else { StatusCode::OK };
        Self { status, decision, reason: reason.into(), job: None, follow_up: None }
    }

    pub fn rejected(status: StatusCode, reason: impl Into<String>) -> Self {
        Self { status, ..Self::new(Decision::Rejected, reason) }
    }

    fn then(self, work: Work, dispatcher: &Dispatcher) -> Self {
        Self { follow_up: Some(FollowUp { forge: dispatcher.name().into(), work }), ..self }
    }

    pub fn body(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

impl Engine {
    /// Verifies and records a delivery to `path`, which ends in `/webhook/FORGE`.
    pub async fn receive(&self, path: &str, delivery: Delivery<'_>) -> Answer {
        let answer = self.answer(path, delivery).await.unwrap_or_else(|error| {
            tracing::error!(%error, "could not take a delivery");
            // The caller may be anybody, so the details stay in the log.
            let reason = "Muster could not reach its secret or its table; the next scan will find the job, and the function's log has the cause";
            Answer { status: StatusCode::SERVICE_UNAVAILABLE, ..Answer::new(Decision::Failed, reason) }
        });
        let id = delivery.header("x-github-delivery").map(|id| bounded(id, 64));
        tracing::info!(path = bounded(path, 100), delivery = id, job = answer.job, status = answer.status.as_u16(), decision = ?answer.decision, reason = answer.reason, "delivery");
        answer
    }

    /// Plans and launches. It starts no new pass after `until`.
    pub async fn follow_up(&self, follow_up: FollowUp, until: Time) {
        let Some(dispatcher) = self.dispatchers.get(&follow_up.forge) else { return };
        let plans = dispatcher.prepare_follow_up(follow_up.work).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "could not follow a delivery up; the next scan will");
            true
        });
        if plans {
            dispatcher.settle(until).await;
        }
        // Now, so that no delivery has to wait for it.
        if let Err(error) = self.secrets.of(&follow_up.forge, REFRESH_AFTER).await {
            tracing::warn!(%error, "could not refresh the secret");
        }
    }

    async fn answer(&self, path: &str, delivery: Delivery<'_>) -> Result<Answer> {
        let name =
            path.trim_end_matches('/').rsplit_once("/webhook/").map(|(_, name)| name.to_ascii_lowercase());
        let Some(dispatcher) = name.and_then(|name| self.dispatchers.get(&name)) else {
            return Ok(Answer::rejected(
                StatusCode::NOT_FOUND,
                "the address must end in /webhook/NAME, with the name of a forge in muster.toml",
            ));
        };
        if delivery.body.len() > MAX_BODY_BYTES {
            return Ok(Answer::rejected(
                StatusCode::PAYLOAD_TOO_LARGE,
                format!("the body is larger than {} MiB", MAX_BODY_BYTES >> 20),
            ));
        }
        if let Some(why) = self.distrust(dispatcher, delivery).await? {
            return Ok(Answer::rejected(
                StatusCode::UNAUTHORIZED,
                format!(
                    "{why}; `muster connect {} --rotate-secret` sets the secret on both sides",
                    dispatcher.name()
                ),
            ));
        }
        match delivery.event() {
            Ok(Event::Job { sighting, repo }) => {
                let job = Some(sighting.id);
                Ok(Answer { job, ..dispatcher.take_job(sighting, &repo).await? })
            }
            Ok(Event::Push { id, repo, public, git_ref }) => {
                dispatcher.take_push(Push { id, repo, public, git_ref, at: dispatcher.now() }).await
            }
            Ok(Event::Unused(what)) => Ok(Answer::new(
                Decision::Ignored,
                format!("Muster has no use for {what}; runners are launched by workflow_job events"),
            )),
            Err(cause) => Ok(Answer::rejected(StatusCode::BAD_REQUEST, cause)),
        }
    }

    async fn distrust(
        &self,
        dispatcher: &Dispatcher,
        delivery: Delivery<'_>,
    ) -> Result<Option<&'static str>> {
        if delivery.signature().is_none() {
            return Ok(Some("the delivery is not signed"));
        }
        for max_age in [TRUST_FOR, RECHECK_AFTER] {
            let secrets = self.secrets.of(dispatcher.name(), max_age).await?;
            if delivery.is_signed_with(&secrets.webhook_secrets, dispatcher.forge().kind) {
                return Ok(None);
            }
        }
        Ok(Some("the signature does not match"))
    }
}

impl Dispatcher {
    async fn take_job(&self, sighting: Sighting, repo: &RepoInfo) -> Result<Answer> {
        let routed = route(&self.config, self.forge(), &repo.name, repo.public, &sighting.labels);
        // The forge can give our runner a job that we would not have launched for, and then it is busy all the same.
        let on_our_runner = sighting.runner.as_ref().is_some_and(|name| self.namer.owns(name));
        let pool = match routed {
            Ok(route) => route.pool.name.as_str(),
            Err(_) if on_our_runner => "",
            Err(refusal) => return Ok(Answer::new(Decision::Ignored, refusal.to_string())),
        };

        let mut news = Job::new(sighting, repo, Source::Webhook, self.now());
        // The job's first `queued` may still be on its way, and must not pass for its approval.
        if news.state == JobState::Waiting && self.forge().kind.capabilities().announces_gated_jobs_as_queued
        {
            news.queued_at = Some(news.since);
        }
        let state = news.state.as_str();
        let recorded = match news.state {
            JobState::Queued => Answer::new(Decision::Queued, format!("the job is queued for pool {pool}")),
            _ => Answer::new(Decision::Recorded, format!("the job is {state}")),
        };
        let (answer, work) = match self.table.store.advance_job(self.name(), &news, self.now()).await? {
            Advance::Applied { was } => {
                let work = match (was, news.state) {
                    // GitHub can leave the runner's name out, and the runner would then pass for a spare.
                    (_, JobState::Running) if news.runner.is_none() => Some(self.put_in_doubt(&news).await?),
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
                self.table.put(record.version, news.clone()).await?;
                (recorded, Some(self.put_in_doubt(&news).await?))
            }
            Advance::Refused(record) if record.is_put_in_doubt_by(&news, self.forge().kind) => {
                let reason = format!(
                    "the job is recorded as {}, so Muster asks the API whether it is {state} now",
                    record.state.as_str()
                );
                (Answer::new(Decision::Checking, reason), Some(self.put_in_doubt(&news).await?))
            }
            Advance::Refused(record) => {
                let reason = format!("the job is already recorded as {}", record.state.as_str());
                let work = match record.heard_at {
                    None => Some(Work::Confirm(record.id)),
                    // Whoever recorded it may have died before launching.
                    Some(_) => (record.state == JobState::Queued).then_some(Work::Plan),
                };
                (Answer::new(Decision::Duplicate, reason), work)
            }
        };
        Ok(match work {
            Some(work) => answer.then(work, self),
            None => answer,
        })
    }

    /// Has the API asked whether `news` is true. This is stored before the answer, so that a delivery which was
    /// acknowledged is never lost with its function.
    async fn put_in_doubt(&self, news: &Job) -> Result<Work> {
        let doubt = Some(Doubt { since: news.since, hinted: news.state });
        self.edit_job(news.id, |job| (job.doubt, job.heard_at) = (doubt, job.heard_at.or(news.heard_at)))
            .await?;
        Ok(Work::Plan)
    }

    /// Returns whether there is reason to plan.
    async fn prepare_follow_up(&self, work: Work) -> Result<bool> {
        let now = self.now();
        match work {
            Work::Plan => {}
            Work::Confirm(id) => self.edit_job(id, |job| job.heard_at = job.heard_at.or(Some(now))).await?,
            Work::PlanIfWithheld => {
                return Ok(!self.table.get_or_default::<Ledger>(key::LEDGER).await?.holdbacks.is_empty());
            }
        }
        Ok(true)
    }

    async fn take_push(&self, push: Push) -> Result<Answer> {
        let mut pools = self.config.pools_of(self.forge());
        let Some(pool) =
            pools.find(|pool| pool.prewarm.matches(&push.git_ref) && pool.admits(&push.repo, push.public))
        else {
            return Ok(Answer::new(
                Decision::Ignored,
                "no pool pre-warms for this; runners are launched by workflow_job events",
            ));
        };
        Ok(match self.table.put(0, push).await? {
            Put::Written(_) => Answer::new(
                Decision::Recorded,
                format!("pool {} pre-warms a runner, unless one is waiting", pool.name),
            )
            .then(Work::Plan, self),
            Put::Conflict(_) => Answer::new(Decision::Duplicate, "this push is already recorded"),
        })
    }

    /// Whether a listed job wants one of our runners, if its repository is private.
    pub fn wants_runner(&self, job: &Sighting) -> bool {
        job.state == JobState::Queued
            && route(&self.config, self.forge(), &job.repo, false, &job.labels).is_ok()
    }
}
