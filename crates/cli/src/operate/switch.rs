//! `muster pause`, `resume` and `drain`, which stop and restart launches.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use muster_core::text::parse_span;
use muster_core::time::seconds;
use muster_engine::operator::{PoolStatus, Position, Request, Status};

use super::{Common, exit_code};
use crate::terminal::{count, paragraph};

/// Launch no more runners; running jobs finish and queued ones wait
#[derive(clap::Args)]
#[command(after_help = "Example:\n  muster pause linux")]
pub struct PauseArgs {
    #[command(flatten)]
    pub which: Which,
}

/// Launch runners again, starting with the jobs that waited
#[derive(clap::Args)]
#[command(after_help = "Example:\n  muster resume linux")]
pub struct ResumeArgs {
    #[command(flatten)]
    pub which: Which,
}

/// Pause, retire idle runners, and wait until none is left
#[derive(clap::Args)]
#[command(
    after_help = "Exits with 0 once nothing is running, and 1 if the time runs out first. After a drain \
        with no pool named, the stack can be deleted.

Example:
  muster drain --timeout 1h"
)]
pub struct DrainArgs {
    /// Stop waiting after this long; the drain itself goes on
    #[arg(long, value_parser = parse_span)]
    timeout: Option<Duration>,
    #[command(flatten)]
    which: Which,
}

#[derive(clap::Args)]
pub struct Which {
    /// The pool [default: every pool]
    pool: Option<String>,
    #[command(flatten)]
    common: Common,
}

impl Which {
    fn request(&self, to: Position) -> Request {
        Request::Switch { pool: self.pool.clone(), to }
    }

    fn pools<'a>(&'a self, status: &'a Status) -> impl Iterator<Item = &'a PoolStatus> {
        status
            .forges
            .iter()
            .flat_map(|forge| &forge.pools)
            .filter(|pool| self.pool.as_ref().is_none_or(|name| name.eq_ignore_ascii_case(&pool.name)))
    }

    /// Returns a sentence such as `Pool linux is paused: 2 runners, 5 jobs queued.`
    fn sentence(&self, state: &str, status: &Status) -> String {
        let subject = self.pool.as_ref().map_or("Every pool".into(), |name| format!("Pool {name}"));
        let (runners, queued) = self.pools(status).fold((0, 0), |(runners, queued), pool| {
            (runners + pool.tally.runners(), queued + pool.tally.queued)
        });
        paragraph(
            "",
            &format!("{subject} is {state}: {}, {} queued.", count(runners, "runner"), count(queued, "job")),
        )
    }
}

pub async fn set(which: Which, to: Position) -> Result<ExitCode> {
    let status: Status = which.common.target().await?.ask(&which.request(to)).await?;
    which.common.show(&status, |status| {
        which.sentence(if to == Position::Running { "running" } else { "paused" }, status)
    })?;
    Ok(ExitCode::SUCCESS)
}

pub async fn drain(DrainArgs { timeout, which }: DrainArgs) -> Result<ExitCode> {
    let target = which.common.target().await?;
    let began = Instant::now();
    let mut status: Status = target.ask(&which.request(Position::Draining)).await?;
    let mut said = String::new();
    loop {
        // A scan that is under way would write to the bucket again.
        let scanning = which.pool.is_none()
            && status
                .forges
                .iter()
                .any(|forge| forge.scan.claim.is_some_and(|claim| claim.until > status.now));
        let empty = !scanning && which.pools(&status).all(|pool| pool.tally.is_empty());
        let called_off = which.pools(&status).any(|pool| pool.position != Position::Draining);
        if empty && !called_off {
            // The drain is requested once more, because with nothing left running the request empties the bucket.
            status = target.ask(&which.request(Position::Draining)).await?;
        }
        let state = match (called_off, empty) {
            (true, _) => "no longer draining, on somebody's word",
            (_, true) => "drained",
            _ => "still draining",
        };
        if empty || called_off || timeout.is_some_and(|timeout| began.elapsed() >= timeout) {
            which.common.show(&status, |status| which.sentence(state, status))?;
            return Ok(exit_code(!empty || called_off));
        }
        let progress = which.sentence(state, &status);
        if progress != said {
            eprintln!("{progress}");
            said = progress;
        }
        tokio::time::sleep((began.elapsed() / 10).clamp(seconds(1) / 4, seconds(5))).await;
        status = target.ask(&Request::Status).await?;
    }
}
