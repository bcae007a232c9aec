//! The job record, and how webhooks and API reads change it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::ForgeKind;
use crate::repo::Repo;
use crate::time::{Time, seconds};

/// How long GitHub's API may trail its webhooks.
pub const API_LAG: Duration = seconds(30);

/// The conclusion of a job that the forge no longer knows, or no longer shows to this token.
pub const VANISHED: &str = "vanished";

/// In the order that a job normally passes through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    /// For an approval or for other jobs; not for a runner.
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
pub struct Sighting {
    pub id: u64,
    pub run_id: u64,
    pub repo: Repo,
    pub name: String,
    pub labels: Vec<String>,
    pub state: JobState,
    pub runner: Option<String>,
    pub conclusion: Option<String>,
    pub started_at: Option<Time>,
}

/// A webhook that contradicted the record, which only the API can settle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Doubt {
    pub since: Time,
    pub hinted: JobState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub id: u64,
    pub run_id: u64,
    pub repo: Repo,
    pub public: bool,
    pub name: String,
    pub labels: Vec<String>,
    pub state: JobState,
    /// When it entered this state.
    pub since: Time,
    pub first_seen: Time,
    pub found_by: Source,
    /// The last runner to take it. A runner is busy because a job names it here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runner: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub conclusion: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queued_at: Option<Time>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    /// When a webhook last moved it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heard_at: Option<Time>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub doubt: Option<Doubt>,
}

impl Job {
    pub fn new(seen: Sighting, public: bool, found_by: Source, now: Time) -> Self {
        Self {
            id: seen.id,
            run_id: seen.run_id,
            repo: seen.repo,
            public,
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
            heard_at: (found_by == Source::Webhook).then_some(now),
            doubt: None,
        }
    }

    /// Whether a webhook that says `next` is believed without asking the API. Stores enforce this.
    pub fn accepts(&self, next: JobState) -> bool {
        next > self.state && (next != JobState::Queued || self.queued_at.is_none())
    }

    /// The record with `news` laid over it. What the news leaves out stays, except a doubt.
    pub fn advanced(&self, news: &Self) -> Self {
        Self {
            first_seen: self.first_seen,
            found_by: self.found_by,
            runner: news.runner.clone().or_else(|| self.runner.clone()),
            conclusion: news.conclusion.clone().or_else(|| self.conclusion.clone()),
            queued_at: news.queued_at.or(self.queued_at),
            started_at: news.started_at.or(self.started_at),
            heard_at: news.heard_at.or(self.heard_at),
            ..news.clone()
        }
    }

    /// Whether a webhook that was not believed might still be true, rather than late or repeated.
    pub fn is_put_in_doubt_by(&self, news: &Self, forge: ForgeKind) -> bool {
        let differs = news.state != self.state || (news.runner.is_some() && news.runner != self.runner);
        // Only Gitea runs a job again under the same id.
        differs && (forge == ForgeKind::Gitea || self.state < JobState::Running || self.vanished())
    }

    pub fn vanished(&self) -> bool {
        self.state == JobState::Done && self.conclusion.as_deref() == Some(VANISHED)
    }

    /// The record after the API said `answer`.
    pub fn corrected(&self, answer: &Self, forge: ForgeKind, now: Time) -> Self {
        let trailing = forge == ForgeKind::Github
            && answer.state < self.state
            && match self.state {
                JobState::Done => !self.vanished(),
                JobState::Queued if self.doubt.is_some() => false,
                _ => now < self.since + API_LAG,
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
        job.doubt = self.doubt.filter(|doubt| {
            let confirmed = job.state >= JobState::Running
                || (job.state, doubt.hinted) == (JobState::Queued, JobState::Queued);
            forge == ForgeKind::Github && !confirmed && now < doubt.since + API_LAG
        });
        job
    }

    pub fn as_sighting(&self) -> Sighting {
        let Self { id, run_id, repo, name, labels, state, runner, conclusion, started_at, .. } = self.clone();
        Sighting {
            id,
            run_id,
            repo,
            name,
            labels,
            state,
            runner: runner.filter(|_| state >= JobState::Running),
            conclusion,
            started_at,
        }
    }

    /// What to make of the API answering 404 for this job.
    pub fn as_vanished(&self) -> Sighting {
        let conclusion = self.conclusion.clone().or_else(|| Some(VANISHED.into()));
        Sighting { state: JobState::Done, conclusion, ..self.as_sighting() }
    }

    pub fn is_live(&self) -> bool {
        self.state != JobState::Done || self.doubt.is_some()
    }
}
