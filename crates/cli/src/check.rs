//! `muster check`, which validates a config offline and describes it.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use muster_core::config::Pool;
use muster_core::text::span;

use crate::config_file;
use crate::terminal::{count, paragraph, print};

/// Validate a config and show what it means, offline
#[derive(clap::Args)]
#[command(after_help = "Example:\n  muster check samples/configs/two-forges.toml")]
pub struct Args {
    #[arg(default_value = config_file::DEFAULT)]
    file: PathBuf,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let bundle = config_file::read_bundle(&args.file)?;
    // The template is rendered because some limits are checked only then.
    muster_stack::template(&bundle)?;
    let config = bundle.config;
    for forge in config.forges.values() {
        let intake = if forge.webhooks {
            format!("POST /webhook/{}", forge.name)
        } else {
            format!("no webhooks, a scan every {}", span(forge.scan_interval))
        };
        print(&paragraph(
            &format!("forge {}: ", forge.name),
            &format!("{} for {}; {intake}", forge.url, forge.describe_repos()),
        ))?;
        for pool in config.pools_of(forge) {
            print(&paragraph(&format!("  pool {}: ", pool.name), &describe(pool)))?;
        }
    }
    for warning in config.warnings() {
        print(&paragraph("warning: ", &warning))?;
    }
    print(&format!(
        "The config is valid: {}, {}.",
        count(config.forges.len(), "forge"),
        count(config.pools.len(), "pool")
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn describe(pool: &Pool) -> String {
    let limits = pool.limits;
    let traits = [
        Some(format!("runs-on [{}]", pool.labels.join(", "))),
        pool.written_repos.clone().map(|repos| format!("repos {repos}")),
        Some(format!("up to {} of {}", count(pool.max_runners as usize, "runner"), pool.size)),
        pool.max_size.map(|size| format!("by label up to {size}")),
        Some(format!("idle for {}, jobs for {}", span(limits.idle()), span(limits.job()))),
        pool.warm_scope.as_ref().map(|scope| format!("{} warm for {scope}", pool.warm_runners)),
        pool.spot.then(|| "on Spot".into()),
        pool.is_microvm().then(|| "on MicroVMs".into()),
        pool.docker.then(|| "with Docker".into()),
        pool.capacity_provider.as_ref().map(|provider| format!("on {provider}")),
        pool.allow_public.then(|| "public repositories too".into()),
    ];
    traits.into_iter().flatten().collect::<Vec<_>>().join("; ")
}
