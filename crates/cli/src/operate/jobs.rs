//! `muster jobs`, which lists every job of a run with Muster's view of it.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::Result;
use muster_engine::operator::{JobRow, Jobs, Request};

use super::{Common, exit_code};
use crate::terminal::{count, paragraph, table};

/// List every job of a run, with Muster's view of each
#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if the list is incomplete or something is in a job's way.

Example:
  muster jobs https://github.com/acme/widgets/actions/runs/123")]
pub struct Args {
    /// The run's address, as copied from the browser
    run_url: String,
    #[command(flatten)]
    common: Common,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let jobs: Jobs = args.common.target().await?.ask(&Request::Jobs { url: args.run_url }).await?;
    args.common.show(&jobs, render)?;
    Ok(exit_code(jobs.gap.is_some() || jobs.jobs.iter().any(|row| row.verdict.needs_attention)))
}

fn render(jobs: &Jobs) -> String {
    let total = jobs.total.map_or("unknown".into(), |total| total.to_string());
    let mut lines = vec![paragraph(
        "",
        &format!(
            "{}: total {total}, collected {}, {}",
            jobs.repo,
            jobs.collected,
            count(jobs.pages as usize, "page")
        ),
    )];
    lines.extend(jobs.gap.iter().map(|gap| paragraph("Incomplete: ", gap)));

    let view = |row: &JobRow| row.verdict.code.replace('_', " ");
    let rows = jobs.jobs.iter().map(|row| {
        let status = row.job.conclusion.as_deref().unwrap_or(row.job.state.as_str());
        vec![
            row.position.to_string(),
            row.job.name.clone(),
            status.into(),
            row.job.runner.clone().unwrap_or_else(|| "-".into()),
            view(row),
        ]
    });
    lines.push(format!("\n{}", table(&["#", "JOB", "STATUS", "RUNNER", "MUSTER"], rows)));

    let troubles: BTreeMap<_, _> = jobs
        .jobs
        .iter()
        .filter(|row| row.verdict.needs_attention)
        .map(|row| ((view(row), &row.verdict.summary), &row.verdict.next_step))
        .collect();
    lines.extend(troubles.into_iter().map(|((view, summary), next_step)| {
        format!("\n{view}:\n{}", paragraph("  ", &format!("{summary} {next_step}")))
    }));
    lines.join("\n")
}
