//! This module encodes and signs `workflow_job` deliveries as each forge does it.

use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use http::HeaderMap;
use sha2::Sha256;

use super::model::next;
use super::wire::set_header;
use super::{Forge, JobId, JobState, Kind, WEBHOOK_SECRET, gitea, github, uuid};

const GITEA_EVENT_HEADERS: [&str; 5] =
    ["x-gitea-event", "x-gitea-event-type", "x-gogs-event", "x-gogs-event-type", "x-github-event-type"];

#[derive(Clone, Debug)]
pub struct Delivery {
    pub job: JobId,
    /// The action is `queued`, `waiting`, `in_progress` or `completed`.
    pub action: &'static str,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Delivery {
    /// Signs any body as a delivery of `event`, as GitHub does. `job` and `action` are only placeholders.
    pub fn signed(event: &str, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        let mut headers = HeaderMap::new();
        set_header(&mut headers, "content-type", "application/json");
        set_header(&mut headers, "x-github-event", event);
        set_header(
            &mut headers,
            "x-hub-signature-256",
            &format!("sha256={}", signature(WEBHOOK_SECRET, &body)),
        );
        Self { job: 0, action: "", headers, body }
    }

    /// Returns the same event under another delivery id, as a second hook or Gitea's replay sends it.
    pub fn with_id(&self, id: &str) -> Self {
        let mut copy = self.clone();
        for name in ["x-github-delivery", "x-gitea-delivery", "x-gogs-delivery"] {
            if copy.headers.contains_key(name) {
                set_header(&mut copy.headers, name, id);
            }
        }
        copy
    }
}

/// Puts a delivery in the outbox that shows the job's present state.
pub(super) fn announce(forge: &mut Forge, job: JobId) {
    announce_as(forge, job, forge.jobs[&job].state);
}

/// Puts a delivery in the outbox that shows the job in `state`, if the forge has a webhook.
pub(super) fn announce_as(forge: &mut Forge, id: JobId, state: JobState) {
    let job = &forge.jobs[&id];
    let Some(webhook) = forge.settings.webhook.as_ref().filter(|_| !forge.repos[&job.repo].removed) else {
        return;
    };
    let json = Bytes::from(match forge.kind {
        Kind::GitHub => github::webhook_payload(forge, job, state),
        Kind::Gitea => gitea::webhook_payload(forge, job),
    });
    let (content_type, body) = if webhook.form {
        let form: String =
            std::iter::once("payload=").chain(form_urlencoded::byte_serialize(&json)).collect();
        ("application/x-www-form-urlencoded", form.into())
    } else {
        ("application/json", json.clone())
    };
    let sign = |bytes: &[u8]| webhook.secret.as_deref().map(|secret| signature(secret, bytes));

    let guid = uuid(next(&mut forge.ids.delivery));
    let mut headers = HeaderMap::new();
    let mut set = |name, value: &str| set_header(&mut headers, name, value);
    set("content-type", content_type);
    set("x-github-event", "workflow_job");
    set("x-github-delivery", &guid);
    set("x-github-hook-installation-target-type", "repository");
    match forge.kind {
        Kind::GitHub => {
            set("user-agent", "GitHub-Hookshot/sandbox");
            set("x-github-hook-id", "1");
            set("x-github-hook-installation-target-id", &job.repo.to_string());
            if let Some(signature) = sign(&body) {
                set("x-hub-signature-256", &format!("sha256={signature}"));
            }
        }
        Kind::Gitea => {
            // Gitea signs the JSON even inside a form, and sends empty signatures without a secret.
            let signature = sign(&json).unwrap_or_default();
            set("user-agent", "Go-http-client/1.1");
            set("x-hub-signature-256", &format!("sha256={signature}"));
            set("x-gitea-signature", &signature);
            set("x-gogs-signature", &signature);
            set("x-gitea-delivery", &guid);
            set("x-gogs-delivery", &guid);
            set("x-gitea-hook-installation-target-type", "repository");
            for name in GITEA_EVENT_HEADERS {
                set(name, "workflow_job");
            }
        }
    }
    forge.outbox.push(Delivery { job: id, action: state.status(), headers, body });
}

pub(super) fn signature(secret: &str, bytes: &[u8]) -> String {
    let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).expect("HMAC takes a key of any length");
    hex::encode(mac.chain_update(bytes).finalize().into_bytes())
}
