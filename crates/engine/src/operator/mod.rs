//! What operators ask of a running Muster. The reconciler answers, so it reaches a private forge and
//! the operator needs only the right to invoke it.

mod deletion;
mod locate;
mod prune;
mod status;
mod switch;
mod timeline;
mod usage;
mod why;

use futures::future::try_join_all;
use muster_core::link::Link;
use muster_core::time::Time;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use self::deletion::delete_images;
pub use self::prune::{Leftover, Leftovers, Removals, RunnerList, RunnerLists};
pub use self::status::{ForgeStatus, PoolStatus, Status};
pub use self::switch::Position;
pub use self::timeline::{Layer, Moment};
pub use self::why::{JobRow, Jobs, Why};
use crate::Engine;
use crate::error::CallError;
use crate::forge::Gap;
use crate::services::ForgeServices;

/// An operator's request. The comment on each variant names the type of its answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    /// Asks for the [`Status`] of every forge and pool.
    Status,
    /// Asks why a job is waiting. The answer is a [`Why`].
    Why { url: String },
    /// Asks for the [`Jobs`] of a run.
    Jobs { url: String },
    /// Pauses, drains or resumes a pool, or every pool if none is named. The answer is a [`Status`].
    Switch { pool: Option<String>, to: Position },
    /// Asks for the [`RunnerLists`] that Muster registers runners in or, if `anyones` is set, for all lists that
    /// serve its repositories.
    RunnerLists { forge: Option<String>, anyones: bool },
    /// Asks for the [`Leftovers`] in these lists: our offline runners, or the offline runners whose names match
    /// `pattern`.
    Leftovers { lists: Vec<RunnerList>, pattern: Option<String> },
    /// Removes these runners. The answer is a [`Removals`].
    Remove { runners: Vec<Leftover> },
    /// Asks for the [`muster_core::explain::report::Usage`] after `since`, counting the records that were last
    /// written between `from` and `to`.
    Usage { since: Time, from: Time, to: Time },
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response<T = Value> {
    Answer(T),
    Error(String),
}

/// Why a request has no answer, in words for the operator.
struct Unanswered(String);

impl From<CallError> for Unanswered {
    fn from(error: CallError) -> Self {
        Self(error.to_string())
    }
}

impl From<Gap> for Unanswered {
    fn from(gap: Gap) -> Self {
        Self(gap.to_string())
    }
}

/// `request` is a [`Request`] as JSON, perhaps from another version of the command.
pub(crate) async fn respond(engine: &Engine, request: &Value) -> Response {
    let answer = match Request::deserialize(request) {
        Ok(request) => answer_operator(engine, request).await,
        Err(error) => Err(Unanswered(format!(
            "Muster {} does not understand the request ({error}); use the same version of `muster`",
            status::VERSION
        ))),
    };
    answer.map_or_else(|Unanswered(why)| Response::Error(why), Response::Answer)
}

async fn answer_operator(engine: &Engine, request: Request) -> Result<Value, Unanswered> {
    use serde_json::json;
    Ok(match request {
        Request::Status => json!(status::status(engine).await?),
        Request::Why { url } => {
            let (services, link) = follow_link(engine, &url)?;
            json!(why::why(services, &link, &engine.deployment).await?)
        }
        Request::Jobs { url } => {
            let (services, link) = follow_link(engine, &url)?;
            json!(why::jobs(services, &link).await?)
        }
        Request::Switch { pool, to } => {
            switch::switch(engine, pool.as_deref(), to).await?;
            json!(status::status(engine).await?)
        }
        Request::RunnerLists { forge, anyones } => {
            json!(prune::runner_lists(engine, forge.as_deref(), anyones).await)
        }
        Request::Leftovers { lists, pattern } => {
            json!(prune::find_leftovers(engine, &lists, pattern.as_deref()).await?)
        }
        Request::Remove { runners } => json!(prune::remove_leftovers(engine, &runners).await),
        Request::Usage { since, from, to } => {
            let usages =
                try_join_all(engine.forges.values().map(|services| usage::usage(services, since, from, to)))
                    .await?;
            json!(usages.into_iter().fold(
                muster_core::explain::report::Usage::default(),
                |mut all, usage| {
                    all.extend(usage);
                    all
                }
            ))
        }
    })
}

fn follow_link<'a>(engine: &'a Engine, url: &str) -> Result<(&'a ForgeServices, Link), Unanswered> {
    let link = Link::parse(&engine.config, url).map_err(Unanswered)?;
    Ok((&engine.forges[&link.forge], link))
}
