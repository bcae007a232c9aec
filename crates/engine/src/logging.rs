//! Writes logs as JSON lines, so that untrusted text cannot forge a log entry.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

/// Returns a subscriber that logs Muster's own events and not the AWS SDK's, which can hold request bodies.
/// `MUSTER_LOG=debug` shows more of Muster's.
pub fn subscriber(
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> impl tracing::Subscriber + Send + Sync {
    let level = std::env::var("MUSTER_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO);
    subscriber_at(level, writer)
}

pub fn subscriber_at(
    level: Level,
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
) -> impl tracing::Subscriber + Send + Sync {
    let lines = tracing_subscriber::fmt::layer()
        .json()
        .flatten_event(true)
        .with_target(false)
        .with_span_list(false)
        .with_writer(writer);
    tracing_subscriber::registry()
        .with(Targets::new().with_target("muster", level).with_target("lambda_runtime", Level::WARN))
        .with(lines)
}

pub fn to_stdout() {
    subscriber(std::io::stdout).init();
}
