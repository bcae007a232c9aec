//! `muster prune`.

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use muster_engine::operator::{Leftover, Leftovers, Removals, Request};
use serde::Serialize;

use super::{Common, Target, exit_code};
use crate::terminal::{count, paragraph, print, table};

const PER_REQUEST: usize = 24;

/// Remove offline runners: Muster's own, or those that an earlier set-up left
#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if a list could not be read or a runner could not be removed.

Example:
  muster prune --name 'ecs-runner-*'")]
pub struct Args {
    /// Offline runners with such a name, whoever registered them; `*` stands for anything
    #[arg(long, value_name = "PATTERN")]
    name: Option<String>,
    /// Remove them without asking
    #[arg(long, short)]
    yes: bool,
    /// Only list them
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Serialize)]
struct Outcome {
    #[serde(flatten)]
    found: Leftovers,
    removed: usize,
    failures: Vec<Failure>,
}

#[derive(Serialize)]
struct Failure {
    runner: Leftover,
    error: String,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let target = args.common.target().await?;
    let found: Leftovers = target.ask(&Request::Leftovers { pattern: args.name.clone() }).await?;
    if !args.common.json {
        print(&listing(&found))?;
    }
    let mut outcome = Outcome { found, removed: 0, failures: Vec::new() };
    let number = outcome.found.runners.len();
    if number > 0 && !args.dry_run && (args.yes || agrees(number)?) {
        remove(&target, &mut outcome).await?;
    }
    args.common.show(&outcome, summary)?;
    Ok(exit_code(!outcome.failures.is_empty() || !outcome.found.problems.is_empty()))
}

fn agrees(number: usize) -> Result<bool> {
    ensure!(
        std::io::stdin().is_terminal(),
        "there is no terminal to ask on; give --yes to remove them, or --dry-run to list them"
    );
    Ok(dialoguer::Confirm::new()
        .with_prompt(format!("Remove {}?", count(number, "runner")))
        .default(false)
        .interact()?)
}

async fn remove(target: &Target, outcome: &mut Outcome) -> Result<()> {
    let runners = &outcome.found.runners;
    let bar = ProgressBar::new(runners.len() as u64)
        .with_style(ProgressStyle::with_template("Removing {wide_bar} {pos}/{len}")?);
    let mut pause = Duration::ZERO;
    for batch in runners.chunks(PER_REQUEST) {
        tokio::time::sleep(pause).await;
        // A batch that gets no answer is reported like any other failure, so that the tally is not lost.
        let removals = target.ask(&Request::Remove { runners: batch.to_vec() }).await;
        let removals = removals.unwrap_or_else(|error| Removals {
            failures: vec![Some(format!("{error:#}")); batch.len()],
            pause_seconds: 0.0,
        });
        for (runner, failure) in batch.iter().zip(removals.failures) {
            match failure {
                Some(error) => outcome.failures.push(Failure { runner: runner.clone(), error }),
                None => outcome.removed += 1,
            }
        }
        bar.inc(batch.len() as u64);
        if bar.is_hidden() {
            eprintln!("Tried {} of {}.", bar.position(), runners.len());
        }
        pause = Duration::try_from_secs_f64(removals.pause_seconds)?;
    }
    bar.finish_and_clear();
    Ok(())
}

fn listing(found: &Leftovers) -> String {
    let rows = found.runners.iter().map(|runner| {
        vec![runner.forge.clone(), runner.scope.to_string(), runner.id.to_string(), runner.name.clone()]
    });
    let runners = (!found.runners.is_empty()).then(|| table(&["FORGE", "SCOPE", "ID", "NAME"], rows) + "\n");
    let problems = found.problems.iter().map(|problem| paragraph("Could not list: ", problem));
    runners
        .into_iter()
        .chain(problems)
        .chain([format!("Found {}.", count(found.runners.len(), "offline runner"))])
        .collect::<Vec<_>>()
        .join("\n")
}

fn summary(outcome: &Outcome) -> String {
    if outcome.removed + outcome.failures.len() == 0 {
        return "Nothing was removed.".into();
    }
    let failures = outcome
        .failures
        .iter()
        .map(|Failure { runner, error }| paragraph("Failed: ", &format!("{}: {error}", runner.name)));
    failures
        .chain([format!("Removed {}, {} failed.", outcome.removed, outcome.failures.len())])
        .collect::<Vec<_>>()
        .join("\n")
}
