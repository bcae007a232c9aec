//! `muster why`, which says why a job is waiting.

use std::process::ExitCode;

use anyhow::Result;
use muster_core::text::span;
use muster_engine::operator::{Layer, Request, Why};

use super::{Common, exit_code};
use crate::terminal::{paragraph, plain};

/// Say why a job is waiting, and what to do about it
#[derive(clap::Args)]
#[command(after_help = "Exits with 0 if the job has started or will by itself, 1 if something is in its way.

Example:
  muster why https://github.com/acme/widgets/actions/runs/123/job/456")]
pub struct Args {
    /// The job's address, as copied from the browser
    job_url: String,
    #[command(flatten)]
    common: Common,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let why: Why = args.common.target().await?.ask(&Request::Why { url: args.job_url }).await?;
    args.common.show(&why, render)?;
    Ok(exit_code(why.verdict.needs_attention))
}

pub fn render(why: &Why) -> String {
    let mut lines =
        vec![paragraph("Verdict: ", &why.verdict.summary), paragraph("Next:    ", &why.verdict.next_step)];
    lines.extend(why.caveat.iter().map(|failure| {
        paragraph("Caveat:  ", &format!("This is the table's view; the forge could not be asked: {failure}"))
    }));
    lines.push(String::new());
    match &why.job {
        Some(job) => {
            lines.push(paragraph("Job:     ", &format!("{} ({}, job {})", job.name, why.repo, job.id)));
            lines.push(paragraph("Labels:  ", &format!("[{}]", job.labels.join(", "))));
            lines.push(paragraph("Pool:    ", why.pool.as_deref().unwrap_or("none")));
        }
        None => lines.push(paragraph("Repository: ", why.repo.as_str())),
    }

    let mut day = String::new();
    for moment in &why.timeline {
        let utc = moment.at.timestamp();
        let date = utc.strftime("%F").to_string();
        if date != day {
            lines.push(format!("\n{date} (UTC)"));
            day = date;
        }
        let layer = match moment.layer {
            Layer::Forge => "forge",
            Layer::Muster => "muster",
            Layer::Task => "task",
        };
        let ahead = if moment.at > why.now {
            format!(", in {}", span(moment.at.since(why.now)))
        } else {
            String::new()
        };
        lines.push(paragraph(
            &format!("  {}  {layer:<6}  ", utc.strftime("%T")),
            &format!("{}{ahead}", moment.what),
        ));
        // The log's address is printed unbroken on a line of its own, so that it can be clicked.
        lines.extend(moment.log.iter().map(|log| format!("{:20}{}", "", plain(log))));
    }
    lines.join("\n")
}
