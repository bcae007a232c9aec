//! `muster doctor`. Each module gathers facts about one part, and judges them in functions that do no I/O.

mod access;
mod check;
mod concurrency;
mod fallback;
mod functions;
mod images;
mod network;
mod quota;
mod signed;
mod versions;
mod webhook;

use std::process::ExitCode;

use anyhow::Result;
use futures::future::join_all;
use muster_core::config::Forge;
use muster_core::time::Time;
use muster_engine::forge::Api;
use muster_engine::ports::secrets::Secrets;

pub(crate) use self::access::Reached;
use self::check::Check;
pub(crate) use self::check::Finding;
pub use self::check::Report;
use self::signed::Signed;
pub(crate) use self::versions::numbers as version_numbers;
use crate::site::{Choice, Site};
use crate::{config_file, terminal};

/// Check that everything works, and say how to mend what does not
#[derive(clap::Args)]
#[command(after_help = "It changes nothing, and exits with 1 if any check fails.\n\nExample:\n  muster \
    doctor --json")]
pub struct Args {
    /// Print the checks as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    site: Choice,
}

pub async fn run(args: &Args) -> Result<ExitCode> {
    let bundle = config_file::read_bundle(&args.site.config)?;
    let forges: Vec<_> = bundle.config.forges.values().cloned().collect();
    let report = match Site::open(&args.site, bundle).await {
        Ok(site) => examine(&site, &forges, None).await,
        Err(error) => {
            let finding =
                Finding::fail(format!("{error:#}"), "mend this first; every other check needs the stack");
            Report::new(vec![finding.of("stack", "stack")])
        }
    };
    terminal::print(&if args.json { terminal::json(&report)? } else { report.to_string() })?;
    Ok(report.exit_code())
}

/// Checks the stack, and `forges` with their pools. A scan from before `connected_at` is not held against them.
pub async fn examine(site: &Site, forges: &[Forge], connected_at: Option<Time>) -> Report {
    let aws = &Signed::new(&site.stack.sdk);
    let (secrets, reports) = tokio::join!(site.secrets(), functions::Reports::gather(site));
    let connected_at = connected_at.or_else(|| secrets.as_ref().ok().and_then(|(_, written_at)| *written_at));
    let secrets = secrets.map(|(secrets, _)| secrets).map_err(|error| format!("{error:#}"));
    let (tasks, quotas, concurrency, network) = tokio::join!(
        images::recent_tasks(site),
        quota::examine(site, aws),
        concurrency::examine(site, aws.region()),
        network::examine(site, aws, &reports.resources),
    );

    let each_forge = forges.iter().map(async |forge| {
        let (mut checks, reached) = examine_forge(site, forge, &secrets).await;
        checks.extend(reports.about_forge(site, forge, connected_at).await);
        for pool in site.config.pools_of(forge) {
            let subject = format!("pool {}", pool.name);
            let image = async {
                if pool.is_microvm() {
                    return reports.about_image(site, pool);
                }
                images::examine(site, aws, pool, &reports.resources, &tasks).await
            };
            let (image, runner) = tokio::join!(image, versions::of_runner(site, aws, pool, reached.as_ref()));
            checks.extend([image.of(&subject, "image"), runner.of(&subject, "runner")]);
        }
        checks
    });
    let of_stack = reports.about_stack(site).into_iter().chain(quotas).chain([concurrency]).chain(network);
    Report::new(of_stack.chain(join_all(each_forge).await.into_iter().flatten()).collect())
}

/// Makes the checks that call the forge directly from the operator's machine. The checks that the functions answer do
/// not depend on these.
async fn examine_forge(
    site: &Site,
    forge: &Forge,
    secrets: &Result<Secrets, String>,
) -> (Vec<Check>, Option<access::Reached>) {
    let stored = secrets.as_ref().map(|secrets| secrets.forges.get(&forge.name).cloned().unwrap_or_default());
    let (credentials, reached) = match &stored {
        Ok(stored) => {
            let (finding, reached) = access::sign_in(site, site.api(forge, stored)).await;
            (finding, reached.ok())
        }
        Err(why) => (Finding::unchecked(why), None),
    };
    let skipped = || Finding::unchecked("this machine has not signed in to the forge");
    let mut findings = vec![("credentials", credentials)];
    match &reached {
        Some(reached) => {
            findings.extend(
                access::permissions(site, reached).await.into_iter().map(|found| ("permissions", found)),
            );
            findings.push(("version", versions::of_forge(reached).await));
        }
        None => findings.extend([("permissions", skipped()), ("version", skipped())]),
    }
    if forge.webhooks {
        match (&reached, &stored) {
            (Some(reached), Ok(stored)) => {
                let found = webhook::examine(site, reached, &stored.webhook_secrets).await;
                findings.extend(found.into_iter().map(|found| ("webhook", found)));
            }
            _ => findings.push(("webhook", skipped())),
        }
        let endpoint = match &stored {
            Ok(stored) => webhook::ping(site, forge, &stored.webhook_secrets).await,
            Err(why) => Finding::unchecked(why),
        };
        findings.push(("endpoint", endpoint));
    }
    let subject = format!("forge {}", forge.name);
    (findings.into_iter().map(|(name, finding)| finding.of(&subject, name)).collect(), reached)
}

/// Returns whether the forge could be asked about the credentials of `api`, or an error that says why they cannot
/// work. An App need not be installed yet, unless it is `replacing` credentials that are stored.
pub async fn try_credentials(site: &Site, api: Api, replacing: bool) -> Result<bool, String> {
    let (credentials, reached) = access::sign_in(site, api).await;
    let permissions = match &reached {
        Ok(reached) if replacing || reached.app.is_none() => access::permissions(site, reached).await,
        Err(error) if replacing && error.status.is_some() => vec![Finding::fail(error, "try again later")],
        _ => Vec::new(),
    };
    std::iter::once(credentials)
        .chain(permissions)
        .find_map(Finding::into_failure)
        .map_or(Ok(reached.is_ok()), Err)
}
