//! The `muster` command.

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use muster::check;

/// Gives every queued GitHub or Gitea job one fresh runner on ECS, with no server.
#[derive(Parser)]
#[command(version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Check(check::Args),
    Synth(muster::synth::Args),
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Check(args) => check::run(&args),
        Command::Synth(args) => muster::synth::run(&args),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {}", muster::terminal::plain(&format!("{error:#}")));
        ExitCode::from(2)
    })
}
