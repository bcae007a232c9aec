//! The forges' JSON, cut down to the fields that Muster reads. Unknown fields and values are no error.

use muster_core::model::job::{JobObservation, JobState};
use muster_core::model::repo::{InvalidRepo, Repo, RepoInfo};
use muster_core::text::truncated;
use muster_core::time::Time;
use serde::{Deserialize, Deserializer, Serialize};

use super::Listed;

/// The most labels that GitHub lets a runner have, and so a job usefully ask for.
pub const MAX_LABELS: usize = 100;
const MAX_LABEL_CHARS: usize = 256;

/// Deserializes `null` as the default value, because Gitea writes an empty list as `null`.
pub fn nullable<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WireJob {
    pub id: u64,
    pub run_id: u64,
    pub status: String,
    #[serde(default, deserialize_with = "nullable")]
    pub name: String,
    #[serde(default, deserialize_with = "nullable")]
    pub labels: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runner_name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub conclusion: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_at: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created_at: Option<String>,
    /// The job's address in the API. Muster only takes the repository's name from it, and never calls it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
}

pub fn job_state(status: &str) -> JobState {
    match status {
        "queued" => JobState::Queued,
        "in_progress" => JobState::Running,
        "completed" => JobState::Done,
        // A status that is new to us neither asks for a runner nor says that the job is over.
        _ => JobState::Waiting,
    }
}

impl WireJob {
    /// Returns the repository in the job's URL. Gitea's organisation and instance lists name it nowhere else.
    pub fn repo_in_url(&self) -> Option<Repo> {
        let (before, _) = self.url.as_deref()?.rsplit_once("/actions/jobs/")?;
        let (slash, _) = before.rmatch_indices('/').nth(1)?;
        Repo::new(&before[slash + 1..]).ok()
    }

    pub fn observation(&self, repo: &Repo) -> JobObservation {
        let state = job_state(&self.status);
        // A queued job can carry a start time and a runner that mean nothing.
        let runner =
            self.runner_name.as_deref().filter(|name| !name.is_empty() && state >= JobState::Running);
        let started_at = runner.and(self.started_at.as_deref()).and_then(parse_time).filter(|at| at.0 > 0);
        JobObservation {
            id: self.id,
            run_id: self.run_id,
            repo: repo.clone(),
            name: truncated(&self.name, 100),
            // One label more than the limit is kept, so that a job with too many matches no pool by accident.
            labels: self
                .labels
                .iter()
                .take(MAX_LABELS + 1)
                .map(|label| truncated(label, MAX_LABEL_CHARS))
                .collect(),
            state,
            runner: runner.map(|name| truncated(name, 100)),
            conclusion: self
                .conclusion
                .as_deref()
                .filter(|_| state == JobState::Done)
                .map(|text| truncated(text, 40)),
            started_at,
            created_at: self.created_at.as_deref().and_then(parse_time),
        }
    }
}

pub fn parse_time(text: &str) -> Option<Time> {
    text.parse::<jiff::Timestamp>().ok().map(Time::from)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub id: u64,
    #[serde(default, deserialize_with = "nullable")]
    pub status: String,
    #[serde(default, deserialize_with = "nullable")]
    pub run_attempt: u32,
    pub created_at: String,
    pub updated_at: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Repository {
    #[serde(default)]
    pub id: Option<u64>,
    pub full_name: String,
    /// Unless the forge says so, a repository is not taken for private.
    #[serde(default, deserialize_with = "nullable")]
    private: bool,
    /// On Gitea, this is set for a repository that is not marked private but is in a private organisation.
    #[serde(default, deserialize_with = "nullable")]
    internal: bool,
    #[serde(default, deserialize_with = "nullable")]
    pub archived: bool,
}

impl Repository {
    pub fn info(&self) -> Result<RepoInfo, InvalidRepo> {
        Ok(RepoInfo { id: self.id, name: Repo::new(&self.full_name)?, public: self.is_public() })
    }

    pub fn is_public(&self) -> bool {
        !self.private && !self.internal
    }
}

/// A runner, as its forge lists it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registered {
    pub id: u64,
    pub name: String,
    #[serde(default, deserialize_with = "nullable")]
    pub status: String,
    #[serde(default, deserialize_with = "nullable")]
    pub busy: bool,
}

impl Registered {
    pub fn is_offline(&self) -> bool {
        self.status == "offline" && !self.busy
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Installation {
    pub id: u64,
    #[serde(default, deserialize_with = "nullable")]
    pub account: Account,
    #[serde(default)]
    pub suspended_at: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Account {
    /// The account's name, which is empty for an enterprise.
    #[serde(default)]
    pub login: String,
}

macro_rules! listed_by_id {
    ($($kind:ty),*) => {$(
        impl Listed for $kind {
            type Id = u64;

            fn id(&self) -> u64 {
                self.id
            }
        }
    )*};
}

listed_by_id!(WireJob, Run, Registered, Installation);

impl Listed for Repository {
    type Id = String;

    fn id(&self) -> String {
        self.full_name.clone()
    }
}

/// A job with the address of its page.
#[derive(Serialize, Deserialize)]
pub struct LinkedJob {
    #[serde(flatten)]
    pub job: WireJob,
    pub html_url: Option<String>,
}

impl Listed for LinkedJob {
    type Id = u64;

    fn id(&self) -> u64 {
        self.job.id
    }
}

/// The number that the address of a page ends in.
pub fn last_number(url: &str) -> Option<u64> {
    url.rsplit('/').next()?.parse().ok()
}
