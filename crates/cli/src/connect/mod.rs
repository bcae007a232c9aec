//! `muster connect`, which stores a forge's credentials and sets up its webhook.

pub(crate) mod app;
mod credentials;
pub(crate) mod hooks;
mod manifest;
pub(crate) mod needs;
mod repair;
mod rotation;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use muster_core::config::{Config, Forge, Pool};
use muster_core::text::parse_span;
use muster_engine::ports::clock::Clock;
use muster_engine::ports::secrets::Secret;

use crate::site::{Choice, Site};
use crate::terminal::{paragraph, print, say};
use crate::{config_file, doctor};

/// Give the stack a forge's credentials, and install or repair the webhook
#[derive(clap::Args)]
#[command(after_help = "On a terminal, with no flag, it creates a GitHub App or asks for a Gitea token.\n\
    A first token may also come from MUSTER_<FORGE>_TOKEN. Only a flag replaces stored credentials.\n\nExamples:\n  \
    muster connect\n  \
    muster connect gitea --token-file - <token.txt\n  \
    muster connect github --rotate-secret")]
pub struct Args {
    /// A forge's name in the config [default: each in turn]
    forge: Option<String>,
    #[command(flatten)]
    source: credentials::Source,
    /// Replace the webhook secret, losing no delivery
    #[arg(long)]
    rotate_secret: bool,
    /// How long the old webhook secret stays valid after the forge has the new one
    #[arg(long, default_value = "5m", value_parser = parse_span)]
    overlap: Duration,
    /// Take over a GitHub App's webhook that points at another address
    #[arg(long)]
    replace_webhook: bool,
    /// How long to wait for each step in the browser
    #[arg(long, default_value = "15m", value_parser = parse_span)]
    wait: Duration,
    /// The loopback port of the page that creates an App [default: any free one]
    #[arg(long)]
    port: Option<u16>,
    #[command(flatten)]
    site: Choice,
}

pub async fn run(args: &Args) -> Result<ExitCode> {
    let bundle = config_file::read_bundle(&args.site.config)?;
    let forges = chosen(&bundle.config, args)?;
    let site = Site::open(&args.site, bundle).await?;
    for forge in &forges {
        say(&format!("Connecting forge {} ({}) to stack {}.", forge.name, forge.url, site.stack.name));
        let secrets = credentials::establish(&site, forge, args).await?;
        let api = site.api(forge, &secrets);
        if forge.webhooks {
            rotation::set_up_webhooks(&site, &api, secrets, args).await?;
        } else {
            say("It has webhooks = false, so it needs no webhook.");
        }
        if api.client.uses_app().await? {
            let installed = app::await_installation(&api, args.wait).await;
            installed.map_err(|error| {
                anyhow!("{error:#}; its key is stored, so install it and run `muster connect` again")
            })?;
        }
    }

    let report = doctor::examine(&site, &forges, Some(Clock::System.now())).await;
    print(&format!("\n{report}"))?;
    for forge in &forges {
        if let Some(pool) = site.config.pools_of(forge).next() {
            print(&format!("\n{}", workflow(forge, pool)))?;
        }
    }
    Ok(report.exit_code())
}

fn chosen(config: &Config, args: &Args) -> Result<Vec<Forge>> {
    let known = config.forges.keys().cloned().collect::<Vec<_>>().join(", ");
    let forges: Vec<_> = match &args.forge {
        // The name is not repeated, in case it is a token in the wrong place.
        Some(name) => config.forges.get(&name.to_ascii_lowercase()).map(|forge| vec![forge.clone()]),
        None => Some(config.forges.values().cloned().collect()),
    }
    .with_context(|| format!("the config has no forge of that name, only: {known}"))?;
    ensure!(
        forges.len() == 1 || !args.source.is_given(),
        "name the forge that these credentials are for: {known}"
    );
    ensure!(
        !args.rotate_secret || forges.iter().any(|forge| forge.webhooks),
        "with webhooks = false there is no webhook secret to rotate"
    );
    Ok(forges)
}

fn workflow(forge: &Forge, pool: &Pool) -> String {
    let directory = forge.capabilities().addresses.workflow_directory;
    let repo = match forge.named_repos().find(|repo| pool.lists(repo)) {
        Some(repo) => repo.to_string(),
        None => {
            format!(
                "a repository of {}",
                pool.written_repos.clone().unwrap_or_else(|| forge.describe_repos())
            )
        }
    };
    let private = if pool.allow_public { "" } else { " The repository must be private." };
    let lead = format!("For a first job, commit this as {directory}/muster.yml in {repo}.{private}");
    format!(
        "{}\n\n\
         on: push\n\
         jobs:\n  \
           hello:\n    \
             runs-on: {:?}\n    \
             steps:\n      \
               - uses: actions/checkout@v4\n      \
               - run: echo \"Hello from a fresh runner\"",
        paragraph("", &lead),
        pool.labels
    )
}

/// Returns 256 random bits, in hex.
pub(crate) fn random_secret() -> Result<Secret> {
    let mut bytes = [0; 32];
    aws_lc_rs::rand::fill(&mut bytes).ok().context("the system gave no random numbers")?;
    Ok(hex::encode(bytes).into())
}
