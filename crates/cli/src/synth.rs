//! `muster synth`, which prints the stack's SAM template.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use crate::config_file;

/// Print the stack's SAM template for a config, offline
#[derive(clap::Args)]
#[command(after_help = "Example:\n  muster synth --config muster.toml > template.json")]
pub struct Args {
    /// The config to render
    #[arg(long, value_name = "FILE", default_value = config_file::DEFAULT)]
    config: PathBuf,
    /// Also write the files that ship with the functions to this directory
    #[arg(long, value_name = "DIR")]
    bundle: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let bundle = config_file::read_bundle(&args.config)?;
    let template = muster_stack::render(&bundle)?;
    if let Some(directory) = &args.bundle {
        let holds_config = args.config.canonicalize()?.parent() == directory.canonicalize().ok().as_deref();
        ensure!(
            !holds_config,
            "--bundle would write over the files beside the config; name another directory"
        );
        bundle.write(directory)?;
    }
    std::io::stdout().write_all(template.as_bytes()).context("could not print the template")?;
    Ok(ExitCode::SUCCESS)
}
