//! `muster status`, which shows the state of the pools and the forges.

use std::process::ExitCode;

use anyhow::Result;
use muster_core::text::span;
use muster_core::time::{Time, seconds};
use muster_engine::operator::{ForgeStatus, PoolStatus, Position, Request, Status};

use super::{Common, exit_code};
use crate::terminal::{paragraph, plain, table};

/// Show the pools, the forges and the running version
#[derive(clap::Args)]
#[command(after_help = "Exits with 1 unless Muster can see its repositories, plan and launch.

Example:
  muster status --watch")]
pub struct Args {
    /// Show it afresh every two seconds, until interrupted
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    common: Common,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let target = args.common.target().await?;
    if !args.watch {
        let status: Status = target.ask(&Request::Status).await?;
        args.common.show(&status, render)?;
        return Ok(exit_code(
            status.forges.iter().any(|forge| !forge.faults.is_empty() || !forge.scan.problems.is_empty()),
        ));
    }
    let screen = console::Term::stdout();
    loop {
        let status = target.ask::<Status>(&Request::Status).await;
        if screen.is_term() && !args.common.json {
            screen.clear_screen()?;
        }
        match status {
            Ok(status) => args.common.show(&status, render)?,
            // An error does not end the watch, which is needed most while things are failing.
            Err(error) => eprintln!("error: {}", plain(&format!("{error:#}"))),
        }
        tokio::time::sleep(seconds(2)).await;
    }
}

pub(super) fn render(status: &Status) -> String {
    let mut lines = vec![paragraph(
        "",
        &format!("Stack {}: Muster {}, config {}", status.stack, status.version, status.config_digest),
    )];
    if let (Some(spent), Some(limit)) = (status.spent_today, status.daily_limit) {
        let reached = if spent >= limit { "; nothing more is launched today" } else { "" };
        lines.push(format!("Spent today: {spent:.2} of {limit:.2}{reached}"));
    }
    let pools = status.forges.iter().flat_map(|forge| &forge.pools).map(pool_row);
    lines.push(format!(
        "\n{}",
        table(&["POOL", "STATE", "QUEUED", "STARTING", "IDLE", "BUSY", "USED/CAP", "OLDEST WAIT"], pools)
    ));
    lines.extend(status.forges.iter().flat_map(|forge| forge_lines(forge, status.now)));
    lines.join("\n")
}

fn pool_row(pool: &PoolStatus) -> Vec<String> {
    let tally = &pool.tally;
    let state = match pool.position {
        Position::Running if tally.cap == 0 => "removed",
        _ if tally.cap == 0 => "removed, paused",
        Position::Running => "running",
        Position::Paused => "paused",
        Position::Draining if tally.is_empty() => "drained",
        Position::Draining => "draining",
    };
    let counts = [tally.queued, tally.starting, tally.idle, tally.busy].map(|count| count.to_string());
    let oldest = if tally.queued == 0 { "-".into() } else { span(seconds(tally.oldest_wait_seconds)) };
    [pool.name.clone(), state.into()]
        .into_iter()
        .chain(counts)
        .chain([format!("{}/{}", tally.runners(), tally.cap), oldest])
        .collect()
}

fn forge_lines(forge: &ForgeStatus, now: Time) -> Vec<String> {
    let ago = |at: Option<Time>| at.map_or("never".into(), |at| format!("{} ago", span(now.since(at))));
    let field = |name: &str, text: &str| paragraph(&format!("  {name:<14} "), text);
    let scan = &forge.scan;
    let reach = match scan.last_scan_at {
        Some(_) => format!(
            "; repositories: {} ({} active), each seen within {}",
            scan.repos,
            scan.active_repos,
            span(seconds(scan.bound_seconds))
        ),
        None => String::new(),
    };
    let allowance = forge.allowance.map_or("no limit reported".into(), |account| {
        format!(
            "{} of {} calls left, renewed in {}",
            account.remaining,
            account.limit,
            span(account.resets_at.since(now))
        )
    });

    let mut lines = vec![
        format!("\n{}", paragraph("", &format!("Forge {} ({})", forge.name, forge.url))),
        field("last webhook", &if forge.webhooks { ago(forge.last_webhook) } else { "not used".into() }),
        field("complete scan", &format!("{}{reach}", ago(scan.swept_at))),
        field("allowance", &allowance),
    ];
    lines.extend(scan.problems.iter().map(|problem| field("scan problem", problem)));
    lines.extend(scan.departures.iter().map(|departure| field("not scanned", departure)));
    for pool in &forge.pools {
        lines.extend(pool.images.as_ref().and_then(|images| images.ready.as_ref()).map(|image| {
            field(
                "image",
                &format!("pool {}: {}, built {}", pool.name, image.name, ago(Some(image.started_at))),
            )
        }));
        lines.extend(pool.spot_paused_until.map(|until| {
            field(
                "spot",
                &format!("pool {} launches on demand for another {}", pool.name, span(until.since(now))),
            )
        }));
    }
    for verdict in forge.faults.iter().chain(&forge.notices) {
        let retry = verdict
            .retry_at
            .filter(|at| *at > now)
            .map(|at| format!(" Next try in {}.", span(at.since(now))))
            .unwrap_or_default();
        lines.push(field(
            &verdict.code.replace('_', " "),
            &format!("{} {}{retry}", verdict.summary, verdict.next_step),
        ));
    }
    lines
}
