//! The reply to a webhook delivery, and the work that is left for after it.

use http::StatusCode;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    /// The job is queued for a pool, and a runner will be launched for it.
    Queued,
    Recorded,
    /// The delivery says nothing new.
    Duplicate,
    /// The delivery contradicts the job's record, so the API will be asked.
    Checking,
    Ignored,
    Rejected,
    Failed,
}

/// The reply to a delivery. Its JSON is the reply's body, which people read on the forge's deliveries page.
#[derive(Debug, Serialize)]
pub struct Answer {
    #[serde(skip)]
    pub status: StatusCode,
    pub decision: Decision,
    pub reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<u64>,
    /// The work to give to [`Engine::follow_up`](crate::Engine::follow_up) once the reply is sent.
    #[serde(skip)]
    pub follow_up: Option<FollowUp>,
}

#[derive(Debug)]
pub struct FollowUp {
    pub(crate) forge: String,
    pub(crate) work: Work,
}

#[derive(Debug)]
pub(crate) enum Work {
    Plan,
    /// Records that a webhook has come for this job, which a scan found first.
    Confirm(u64),
    /// A job has ended, which changes the plan only if the forge may release another in its place.
    PlanIfWithheld,
}

impl Answer {
    pub(super) fn new(decision: Decision, reason: impl Into<String>) -> Self {
        let status = if decision == Decision::Queued { StatusCode::ACCEPTED } else { StatusCode::OK };
        Self { status, decision, reason: reason.into(), job: None, follow_up: None }
    }

    pub fn rejected(status: StatusCode, reason: impl Into<String>) -> Self {
        Self { status, ..Self::new(Decision::Rejected, reason) }
    }

    pub(super) fn then(self, work: Work, forge: &str) -> Self {
        Self { follow_up: Some(FollowUp { forge: forge.into(), work }), ..self }
    }

    pub fn body(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}
