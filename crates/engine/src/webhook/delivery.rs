//! A webhook delivery: who signed it, and what it says.

use std::borrow::Cow;

use hmac::{Hmac, KeyInit, Mac};
use http::HeaderMap;
use muster_core::config::ForgeKind;
use muster_core::model::job::{JobObservation, JobState};
use muster_core::model::repo::{Repo, RepoInfo};
use muster_core::text::{fingerprint, truncated};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sha2::Sha256;

use crate::forge::Repository;
use crate::forge::wire::{MAX_LABELS, WireJob, job_state};
use crate::ports::secrets::Secret;

/// The largest body that is accepted. Lambda takes no more than 6 MB, and a job's delivery is about 10 KB.
pub const MAX_BODY_BYTES: usize = 6 << 20;

#[derive(Clone, Copy)]
pub struct Delivery<'a> {
    pub headers: &'a HeaderMap,
    /// The body, exactly as it was sent.
    pub body: &'a [u8],
}

#[derive(Debug, PartialEq)]
pub enum Event {
    Job {
        observation: JobObservation,
        repo: RepoInfo,
    },
    /// A push to a branch, or a new tag. `id` is the same for every delivery of it.
    Push {
        id: String,
        repo: Repo,
        public: bool,
        git_ref: String,
    },
    /// An event that Muster has no use for. The text says what kind of event it is.
    Unused(String),
}

impl<'a> Delivery<'a> {
    pub fn header(self, name: &str) -> Option<&'a str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// Returns the signature. Both forges send it in GitHub's header, and Gitea's own header is the fallback.
    pub fn signature(self) -> Option<Vec<u8>> {
        let digest = self.header("x-hub-signature-256").and_then(|value| value.strip_prefix("sha256="));
        hex::decode(digest.or_else(|| self.header("x-gitea-signature"))?)
            .ok()
            .filter(|digest| !digest.is_empty())
    }

    pub fn is_signed_with(self, secrets: &[Secret], forge: ForgeKind) -> bool {
        let Some(signature) = self.signature() else { return false };
        let signed = if forge.capabilities().signs_payload_of_form { self.json() } else { self.body.into() };
        secrets.iter().filter(|secret| !secret.expose().is_empty()).any(|secret| {
            Hmac::<Sha256>::new_from_slice(secret.expose().as_bytes())
                .is_ok_and(|mac| mac.chain_update(&signed).verify_slice(&signature).is_ok())
        })
    }

    /// Parses the delivery's event. The error names the cause, for the forge's deliveries page.
    pub fn event(self) -> Result<Event, String> {
        let name = self.header("x-github-event").or_else(|| self.header("x-gitea-event"));
        match name.ok_or("there is no X-GitHub-Event header")? {
            "workflow_job" => self.parse::<JobEvent>()?.into_event(),
            "push" | "create" => self.parse::<RefEvent>()?.into_event(),
            other => Ok(Event::Unused(format!("{:?} events", truncated(other, 50)))),
        }
    }

    fn json(self) -> Cow<'a, [u8]> {
        let is_form = self
            .header("content-type")
            .is_some_and(|kind| kind.to_ascii_lowercase().starts_with("application/x-www-form-urlencoded"));
        let payload =
            is_form.then(|| form_urlencoded::parse(self.body).find(|(name, _)| name == "payload")).flatten();
        payload.map_or(self.body.into(), |(_, json)| json.into_owned().into_bytes().into())
    }

    fn parse<T: DeserializeOwned>(self) -> Result<T, String> {
        let json = self.json();
        // Tracking the path slows the parse, so only a body that fails is read that way.
        let with_path =
            |_| serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&json));
        serde_json::from_slice(&json).or_else(with_path).map_err(|error| {
            format!("the body is not this event's JSON: {}", truncated(&error.to_string(), 200))
        })
    }
}

#[derive(Deserialize)]
struct JobEvent {
    action: String,
    workflow_job: WireJob,
    repository: Repository,
}

impl JobEvent {
    fn into_event(mut self) -> Result<Event, String> {
        if !["waiting", "queued", "in_progress", "completed"].contains(&self.action.as_str()) {
            return Ok(Event::Unused(format!("the {:?} action", truncated(&self.action, 50))));
        }
        if self.workflow_job.labels.len() > MAX_LABELS {
            return Err(format!("the job has more than {MAX_LABELS} labels"));
        }
        // `queued` can come with the status `waiting`, and `in_progress` with `queued`.
        let by_action = job_state(&self.action);
        let by_status = job_state(&self.workflow_job.status);
        if by_action > by_status && (by_action, by_status) != (JobState::Queued, JobState::Waiting)
            || by_action == JobState::Waiting
        {
            self.workflow_job.status = self.action;
        }
        let repo = self.repository.info().map_err(|error| error.to_string())?;
        Ok(Event::Job { observation: self.workflow_job.observation(&repo.name), repo })
    }
}

/// The body of a `push` or `create` event.
#[derive(Deserialize)]
struct RefEvent {
    r#ref: String,
    ref_type: Option<String>,
    after: Option<String>,
    repository: Repository,
}

impl RefEvent {
    fn into_event(self) -> Result<Event, String> {
        let after = self.after.unwrap_or_default();
        let git_ref = match self.ref_type.as_deref() {
            Some("tag") => format!("refs/tags/{}", self.r#ref.trim_start_matches("refs/tags/")),
            None if self.r#ref.starts_with("refs/heads/") && after.bytes().any(|digit| digit != b'0') => {
                self.r#ref
            }
            _ => return Ok(Event::Unused("anything but pushes to branches and new tags".into())),
        };
        let repo = Repo::new(&self.repository.full_name).map_err(|error| error.to_string())?;
        let id = fingerprint(format!("{repo} {git_ref} {after}"), 10);
        Ok(Event::Push { id, repo, public: self.repository.is_public(), git_ref: truncated(&git_ref, 300) })
    }
}
