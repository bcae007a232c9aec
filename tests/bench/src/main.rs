//! `muster-bench` measures the figures in `docs/performance.md`. `tests/bench/run` builds and runs it.

mod answer;
mod bench;
mod https;
mod items;
mod launch;
mod meter;
mod operate;
mod planning;
mod table;
mod units;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

/// Measures Muster on loopback, and prints Markdown tables
#[derive(Parser)]
struct Arguments {
    /// All of them, if none is named
    sections: Vec<Section>,
    #[command(flatten)]
    programs: Programs,
}

#[derive(clap::Args)]
struct Programs {
    /// What cargo-lambda built
    #[arg(long, default_value = "target/lambda")]
    functions: PathBuf,
    #[arg(long, default_value = "target/release/muster")]
    muster: PathBuf,
    /// The bundled Node.js handler
    #[arg(long, default_value = "target/baseline.cjs")]
    baseline: PathBuf,
    /// The root certificates that both sides trust, beside the stubs' own
    #[arg(long, default_value = "/etc/ssl/certs/ca-certificates.crt")]
    roots: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Section {
    /// Answering a webhook, against the baseline
    Answer,
    /// From webhook to RunTask, singly and in a burst
    Launch,
    /// The planner alone
    Planning,
    /// DynamoDB units for each job
    Units,
    /// The reconciler and the operator's commands
    Operate,
}

fn main() -> Result<()> {
    let Arguments { sections, programs } = Arguments::parse();
    // The benchmark uses one thread, so that the function has the other core of a two-core machine.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    for section in if sections.is_empty() { Section::value_variants() } else { &sections } {
        let table = match section {
            Section::Answer => runtime.block_on(answer::measure(&programs)),
            Section::Launch => runtime.block_on(launch::measure(&programs)),
            Section::Planning => planning::measure(),
            Section::Units => units::measure(runtime.block_on(units::billed_by_sandbox(&programs))?),
            Section::Operate => runtime.block_on(operate::measure(&programs)),
        };
        println!("{}", table?);
    }
    Ok(())
}
