//! `muster prune`, which removes offline runners.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use muster_core::model::repo::Scope;
use muster_engine::operator::{Leftover, Leftovers, Removals, Request, RunnerLists};
use serde::Serialize;

use super::{Common, Target, exit_code};
use crate::terminal::{count, paragraph, print, some_of, table};

const LISTS_PER_REQUEST: usize = 100;
const REMOVALS_PER_REQUEST: usize = 24;

/// Remove offline runners: Muster's own, or those that an earlier set-up left
#[derive(clap::Args)]
#[command(
    after_help = "Exits with 1 if a runner could not be removed, or a list could not be read other than for want of a \
        permission that Muster does not need.

Example:
  muster prune --name 'ecs-runner-*'"
)]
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

#[derive(Default, Serialize)]
struct Outcome {
    runners: Vec<Leftover>,
    problems: Vec<String>,
    forbidden: Vec<Scope>,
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
    let mut outcome = search(&target, &args.name).await?;
    if !args.common.json {
        print(&listing(&outcome))?;
    }
    let number = outcome.runners.len();
    if number > 0 && !args.dry_run && (args.yes || agrees(number)?) {
        remove(&target, &mut outcome).await?;
    }
    args.common.show(&outcome, summary)?;
    Ok(exit_code(!outcome.failures.is_empty() || !outcome.problems.is_empty()))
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

/// The progress of work that is done in batches, with the pauses that the forge's rate limit asks for.
struct Progress {
    bar: ProgressBar,
    total: usize,
}

impl Progress {
    fn new(doing: &'static str, total: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}")?;
        let bar = ProgressBar::new(total as u64).with_style(style).with_message(doing);
        Ok(Self { bar: bar.with_finish(ProgressFinish::AndClear), total })
    }

    async fn advance(&self, done: usize, pause_seconds: f64) -> Result<()> {
        self.bar.inc(done as u64);
        if (self.bar.position() as usize) < self.total {
            if self.bar.is_hidden() {
                eprintln!("{}: {} of {}.", self.bar.message(), self.bar.position(), self.total);
            }
            tokio::time::sleep(Duration::try_from_secs_f64(pause_seconds)?).await;
        }
        Ok(())
    }
}

async fn search(target: &Target, pattern: &Option<String>) -> Result<Outcome> {
    let RunnerLists { lists, problems } =
        target.ask(&Request::RunnerLists { forge: None, anyones: pattern.is_some() }).await?;
    let mut outcome = Outcome { problems, ..Outcome::default() };
    let mut seen = BTreeSet::new();
    let progress = Progress::new("Searching", lists.len())?;
    let mut unread = Vec::new();
    for batch in lists.chunks(LISTS_PER_REQUEST) {
        let request = Request::Leftovers { lists: batch.to_vec(), pattern: pattern.clone() };
        let mut found = target.ask(&request).await.unwrap_or_else(|error| Leftovers {
            postponed: vec![format!("{error:#}"); batch.len()],
            ..Leftovers::default()
        });
        unread.extend(found.postponed);
        // Gitea's instance list repeats the narrower ones.
        found.runners.retain(|runner| seen.insert((runner.forge.clone(), runner.id, runner.name.clone())));
        outcome.runners.extend(found.runners);
        outcome.problems.extend(found.problems);
        outcome.forbidden.extend(found.forbidden);
        progress.advance(batch.len(), found.pause_seconds).await?;
    }
    if let Some(why) = unread.first() {
        outcome.problems.push(format!("{} of {}, such as: {why}", unread.len(), count(lists.len(), "scope")));
    }
    Ok(outcome)
}

async fn remove(target: &Target, outcome: &mut Outcome) -> Result<()> {
    let progress = Progress::new("Removing", outcome.runners.len())?;
    for batch in outcome.runners.chunks(REMOVALS_PER_REQUEST) {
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
        progress.advance(batch.len(), removals.pause_seconds).await?;
    }
    Ok(())
}

fn listing(found: &Outcome) -> String {
    let rows = found.runners.iter().map(|runner| {
        vec![runner.forge.clone(), runner.scope.to_string(), runner.id.to_string(), runner.name.clone()]
    });
    let runners = (!found.runners.is_empty()).then(|| table(&["FORGE", "SCOPE", "ID", "NAME"], rows) + "\n");
    let problems = found.problems.iter().map(|problem| paragraph("Could not list: ", problem));
    let forbidden = (!found.forbidden.is_empty()).then(|| {
        let scopes = some_of(found.forbidden.iter().rev());
        paragraph(
            "Not searched: ",
            &format!("{scopes}. Give the token or App the right to manage runners there."),
        )
    });
    runners
        .into_iter()
        .chain(problems)
        .chain(forbidden)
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
