//! Answers webhook deliveries: it finds the forge, verifies the signature, and records the event.

mod answer;
pub mod delivery;
mod intake;

use http::StatusCode;
use muster_core::model::notes::Push;
use muster_core::text::truncated;

pub use self::answer::{Answer, Decision, FollowUp};
use self::delivery::{Delivery, Event, MAX_BODY_BYTES};
pub(crate) use self::intake::Intake;
use crate::Engine;
use crate::context::ForgeContext;
use crate::error::Result;
use crate::ports::secrets::{RECHECK_AFTER, SecretCache, TRUST_FOR};

pub(crate) async fn receive(engine: &Engine, path: &str, delivery: Delivery<'_>) -> Answer {
    let answer = answer(engine, path, delivery).await.unwrap_or_else(|error| {
        tracing::error!(%error, "could not take a delivery");
        // The caller may be anybody, so the details stay in the log.
        let reason = "Muster could not reach its secret or its table; the next scan will find the job, and \
            the function's log has the cause";
        Answer { status: StatusCode::SERVICE_UNAVAILABLE, ..Answer::new(Decision::Failed, reason) }
    });
    tracing::info!(
        path = truncated(path, 100),
        delivery = delivery.header("x-github-delivery").map(|id| truncated(id, 64)),
        job = answer.job,
        status = answer.status.as_u16(),
        decision = ?answer.decision,
        reason = answer.reason,
        "delivery"
    );
    answer
}

async fn answer(engine: &Engine, path: &str, delivery: Delivery<'_>) -> Result<Answer> {
    let name = path.trim_end_matches('/').rsplit_once("/webhook/").map(|(_, name)| name.to_ascii_lowercase());
    let Some(forge) = name.and_then(|name| engine.forges.get(&name)) else {
        let reason = "the address must end in /webhook/NAME, with the name of a forge in muster.toml";
        return Ok(Answer::rejected(StatusCode::NOT_FOUND, reason));
    };
    if delivery.body.len() > MAX_BODY_BYTES {
        let reason = format!("the body is larger than {} MiB", MAX_BODY_BYTES >> 20);
        return Ok(Answer::rejected(StatusCode::PAYLOAD_TOO_LARGE, reason));
    }
    if let Some(fault) = signature_fault(&engine.secrets, &forge.context, delivery).await? {
        let name = forge.context.name();
        let reason =
            format!("{fault}; `muster connect {name} --rotate-secret` sets the secret on both sides");
        return Ok(Answer::rejected(StatusCode::UNAUTHORIZED, reason));
    }
    match delivery.event() {
        Ok(Event::Job { observation, repo }) => {
            let job = Some(observation.id);
            Ok(Answer { job, ..forge.intake.take_job(observation, &repo).await? })
        }
        Ok(Event::Push { id, repo, public, git_ref }) => {
            forge.intake.take_push(Push { id, repo, public, git_ref, at: forge.context.now() }).await
        }
        Ok(Event::Unused(what)) => {
            let reason = format!("Muster has no use for {what}; runners are launched by workflow_job events");
            Ok(Answer::new(Decision::Ignored, reason))
        }
        Err(cause) => Ok(Answer::rejected(StatusCode::BAD_REQUEST, cause)),
    }
}

/// Returns what is wrong with the delivery's signature, if anything is.
async fn signature_fault(
    secrets: &SecretCache,
    context: &ForgeContext,
    delivery: Delivery<'_>,
) -> Result<Option<&'static str>> {
    if delivery.signature().is_none() {
        return Ok(Some("the delivery is not signed"));
    }
    // The secret may have been rotated since it was last read.
    for max_age in [TRUST_FOR, RECHECK_AFTER] {
        let stored = secrets.of(context.name(), max_age).await?;
        if delivery.is_signed_with(&stored.webhook_secrets, context.forge.kind) {
            return Ok(None);
        }
    }
    Ok(Some("the signature does not match"))
}
