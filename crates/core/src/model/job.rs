//! The job record, and how webhooks and API reads change it.

use serde::{Deserialize, Serialize};

use crate::forge::{ForgeKind, MAX_API_LAG};
use crate::model::repo::{Repo, RepoInfo};
use crate::time::Time;

/// The conclusion of a job that the forge no longer knows, or no longer shows to this token.
pub const VANISHED: &str = "vanished";

/// The conclusion of a job that the forge still calls queued although its run is over.
pub const LEFT_BEHIND: &str = "left_behind";

/// The states of a job, in the order that it normally passes through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    /// The job is waiting for an approval or for other jobs, and not for a runner.
    Waiting,
    Queued,
    Running,
    Done,
}

impl JobState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Done => "done",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Webhook,
    Scan,
}

/// What a forge said about a job at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobObservation {
    pub id: u64,
    pub run_id: u64,
    pub repo: Repo,
    pub name: String,
    pub labels: Vec<String>,
    pub state: JobState,
    pub runner: Option<String>,
    pub conclusion: Option<String>,
    pub started_at: Option<Time>,
    #[serde(default)]
    pub created_at: Option<Time>,
}

/// A webhook that contradicted the record, which only the API can settle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NeedsRefresh {
    pub since: Time,
    pub hinted: JobState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: u64,
    pub run_id: u64,
    pub repo: Repo,
    /// The forge's id for the repository. Records of format 1 have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repo_id: Option<u64>,
    pub public: bool,
    pub name: String,
    pub labels: Vec<String>,
    pub state: JobState,
    /// When the job entered its current state.
    pub since: Time,
    pub first_seen: Time,
    pub found_by: Source,
    /// The last runner to take the job. A runner counts as busy because a job names it here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runner: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub conclusion: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queued_at: Option<Time>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    /// When the job was created, by the forge's clock. This tells the job from a later one that was given the same
    /// id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created_at: Option<Time>,
    /// When a webhook last changed the job's state, or confirmed what a scan had found.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heard_at: Option<Time>,
    #[serde(rename = "doubt", default, skip_serializing_if = "Option::is_none")]
    pub needs_refresh: Option<NeedsRefresh>,
}

impl Job {
    pub fn new(seen: JobObservation, repo: &RepoInfo, found_by: Source, now: Time) -> Self {
        Self {
            id: seen.id,
            run_id: seen.run_id,
            repo: repo.name.clone(),
            repo_id: repo.id,
            public: repo.public,
            name: seen.name,
            labels: seen.labels,
            state: seen.state,
            since: now,
            first_seen: now,
            found_by,
            runner: seen.runner,
            conclusion: seen.conclusion,
            queued_at: (seen.state == JobState::Queued).then_some(now),
            started_at: seen.started_at.or((seen.state == JobState::Running).then_some(now)),
            created_at: seen.created_at,
            heard_at: (found_by == Source::Webhook).then_some(now),
            needs_refresh: None,
        }
    }

    pub fn repo_info(&self) -> RepoInfo {
        RepoInfo { id: self.repo_id, name: self.repo.clone(), public: self.public }
    }

    /// Whether `news` is about a different job with the same id, as after the forge was restored from a backup.
    pub fn is_replaced_by(&self, news: &Self) -> bool {
        let differ =
            |own: Option<u64>, other: Option<u64>| own.zip(other).is_some_and(|(own, other)| own != other);
        // GitHub does not promise that `created_at` stays the same while a job is live.
        let recreated = self.state == JobState::Done
            && news.state != JobState::Done
            && news.created_at > self.created_at.or(Some(self.since + MAX_API_LAG));
        self.run_id != news.run_id || differ(self.repo_id, news.repo_id) || recreated
    }

    /// Whether a webhook that says `next` is believed without asking the API. Stores enforce this.
    pub fn accepts(&self, next: JobState) -> bool {
        next > self.state && (next != JobState::Queued || self.queued_at.is_none())
    }

    /// Returns the record updated with `news`. A field that `news` leaves out keeps its value, except
    /// `needs_refresh`.
    pub fn advanced(&self, news: &Self) -> Self {
        Self {
            first_seen: self.first_seen,
            found_by: self.found_by,
            runner: news.runner.clone().or_else(|| self.runner.clone()),
            conclusion: news.conclusion.clone().or_else(|| self.conclusion.clone()),
            queued_at: news.queued_at.or(self.queued_at),
            started_at: news.started_at.or(self.started_at),
            repo_id: news.repo_id.or(self.repo_id),
            created_at: news.created_at.or(self.created_at),
            heard_at: news.heard_at.or(self.heard_at),
            ..news.clone()
        }
    }

    /// Whether a webhook that was not believed might still be true, rather than late or repeated.
    pub fn is_contradicted_by(&self, news: &Self, forge: ForgeKind) -> bool {
        let differs = news.state != self.state || (news.runner.is_some() && news.runner != self.runner);
        differs
            && (forge.capabilities().reuses_job_ids
                || self.state < JobState::Running
                || self.is_presumed_over())
    }

    /// Whether Muster closed the record without the forge calling the job finished. Such a job can come back.
    pub fn is_presumed_over(&self) -> bool {
        self.state == JobState::Done && matches!(self.conclusion.as_deref(), Some(VANISHED | LEFT_BEHIND))
    }

    /// Returns the record as it should be after the API has given `answer`.
    pub fn corrected(&self, answer: &Self, forge: ForgeKind, now: Time) -> Self {
        if self.is_replaced_by(answer) {
            return answer.clone();
        }
        let api_lag = forge.capabilities().api_lag;
        let may_trail = |event_at: Time| api_lag.is_some_and(|lag| now < event_at + lag);
        let trailing = api_lag.is_some()
            && answer.state < self.state
            && match self.state {
                JobState::Done => !self.is_presumed_over(),
                JobState::Queued if self.needs_refresh.is_some() => false,
                _ => may_trail(self.since),
            };
        let mut job = if trailing {
            self.clone()
        } else if answer.state == self.state {
            Self {
                since: self.since,
                queued_at: self.queued_at,
                started_at: self.started_at,
                ..self.advanced(answer)
            }
        } else {
            Self { conclusion: answer.conclusion.clone(), ..self.advanced(answer) }
        };
        job.needs_refresh = self.needs_refresh.filter(|needs_refresh| {
            let confirmed = job.state == JobState::Done
                || (job.state == JobState::Running && job.runner.is_some())
                || (job.state, needs_refresh.hinted) == (JobState::Queued, JobState::Queued);
            !confirmed && may_trail(needs_refresh.since)
        });
        job
    }

    pub fn as_observation(&self) -> JobObservation {
        let Self { id, run_id, repo, name, labels, state, runner, conclusion, started_at, .. } = self.clone();
        JobObservation {
            id,
            run_id,
            repo,
            name,
            labels,
            state,
            runner: runner.filter(|_| state >= JobState::Running),
            conclusion,
            started_at,
            created_at: self.created_at,
        }
    }

    /// Returns the observation to record when the API answers 404 for this job.
    pub fn as_vanished(&self) -> JobObservation {
        let conclusion = self.conclusion.clone().or_else(|| Some(VANISHED.into()));
        JobObservation { state: JobState::Done, conclusion, ..self.as_observation() }
    }

    /// Returns the observation to record when this job is still queued in a run that is over.
    pub fn as_left_behind(&self) -> JobObservation {
        JobObservation {
            state: JobState::Done,
            conclusion: Some(LEFT_BEHIND.into()),
            ..self.as_observation()
        }
    }

    pub fn is_live(&self) -> bool {
        self.state != JobState::Done || self.needs_refresh.is_some()
    }
}
