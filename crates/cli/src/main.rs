//! The `muster` command.

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use muster::operate::{jobs, prune, report, status, switch, why};
use muster::{check, connect, deploy, doctor, init};
use muster_engine::operator::Position;

/// Gives every queued GitHub or Gitea job one fresh runner on ECS, with no server.
#[derive(Parser)]
#[command(version, max_term_width = 80)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Demo(muster::demo::Args),
    Local(muster::local::Args),
    Init(init::Args),
    Deploy(deploy::Args),
    Connect(connect::Args),
    Doctor(doctor::Args),
    Check(check::Args),
    Synth(muster::synth::Args),
    Status(status::Args),
    Why(why::Args),
    Jobs(jobs::Args),
    Report(report::Args),
    Pause(switch::PauseArgs),
    Resume(switch::ResumeArgs),
    Drain(switch::DrainArgs),
    Prune(prune::Args),
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Demo(_) => muster::demo::run().await,
        Command::Local(args) => muster::local::run(args).await,
        Command::Init(args) => init::run(args),
        Command::Deploy(args) => deploy::run(&args).await,
        Command::Connect(args) => connect::run(&args).await,
        Command::Doctor(args) => doctor::run(&args).await,
        Command::Check(args) => check::run(&args),
        Command::Synth(args) => muster::synth::run(&args),
        Command::Status(args) => status::run(args).await,
        Command::Why(args) => why::run(args).await,
        Command::Jobs(args) => jobs::run(args).await,
        Command::Report(args) => report::run(args).await,
        Command::Pause(args) => switch::set(args.which, Position::Paused).await,
        Command::Resume(args) => switch::set(args.which, Position::Running).await,
        Command::Drain(args) => switch::drain(args).await,
        Command::Prune(args) => prune::run(args).await,
    };
    outcome.unwrap_or_else(|error| {
        let reader_left = error
            .downcast_ref()
            .is_some_and(|error: &std::io::Error| error.kind() == std::io::ErrorKind::BrokenPipe);
        if !reader_left {
            eprintln!("error: {}", muster::terminal::plain(&format!("{error:#}")));
        }
        ExitCode::from(2)
    })
}
