//! `muster deploy`, which builds the functions and deploys the stack through AWS SAM.

mod recovery;
mod removed_forges;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_credential_types::provider::ProvideCredentials;

use crate::next_step::quoted;
use crate::site::Choice;
use crate::terminal::{paragraph, say, tell};
use crate::{config_file, stack};

/// Build the functions and deploy the stack, through AWS SAM
#[derive(clap::Args)]
#[command(after_help = "It needs the SAM CLI, cargo-lambda with Zig, make and Muster's source.\n\n\
    Example:\n  muster deploy --dry-run")]
pub struct Args {
    #[command(flatten)]
    site: Choice,
    /// A checkout of Muster [default: the one you are in, or the one this program was built from]
    #[arg(long, env = "MUSTER_SOURCE")]
    source: Option<PathBuf>,

    /// Write the SAM project and print the commands, without running them
    #[arg(long)]
    dry_run: bool,
}

/// The tools that a deployment needs, each with a command that shows it to be installed and a way to get it.
const TOOLS: [(&str, &[&str], &str); 3] = [
    ("the SAM CLI", &["sam", "--version"], "`pipx install aws-sam-cli`"),
    (
        "cargo-lambda",
        &["cargo", "lambda", "--version"],
        "`pip install cargo-lambda` in an active virtual environment, which brings Zig too",
    ),
    ("make", &["make", "--version"], "your system's package manager"),
];

pub async fn run(args: &Args) -> Result<ExitCode> {
    let mut bundle = config_file::read_bundle(&args.site.config)?;
    if let Some(name) = &args.site.stack {
        bundle.config.stack.rename(name).map_err(|why| anyhow!("--stack: {why}"))?;
    }
    let config = &bundle.config;
    for warning in config.warnings() {
        tell(&paragraph("warning: ", &warning));
    }
    let source = find_source(args.source.as_deref())?;
    let home = args.site.config.with_file_name(".muster");
    let project = home.join(&config.stack.name);
    muster_stack::write_sam_project(&bundle, &source, &project)?;
    std::fs::write(home.join(".gitignore"), "*\n")
        .with_context(|| format!("cannot write in {}", home.display()))?;
    check_tools()?;

    let (sdk, region) =
        stack::sdk_config(args.site.region.as_deref().or(config.stack.region.as_deref())).await?;
    let build: &[&str] = &["build"];
    let deploy: &[&str] = &["deploy", "--no-confirm-changeset", "--region", region.as_ref()];
    let what =
        format!("stack {} to {region}, with the functions built in {}", config.stack.name, source.display());
    if args.dry_run {
        say(&format!("This would deploy {what}:"));
        tell(&format!("  cd {}", quoted(&project)));
        [build, deploy].iter().for_each(|step| tell(&format!("  sam {}", step.join(" "))));
        return Ok(ExitCode::SUCCESS);
    }

    // The credentials are checked now, rather than after a build of several minutes.
    let provider = sdk.credentials_provider().context(NO_CREDENTIALS)?;
    provider.provide_credentials().await.context(NO_CREDENTIALS)?;
    say(&format!("Deploying {what}. The first build takes several minutes."));
    let again = args.site.command("deploy");
    run_sam(build, &project, &again)?;
    // A failed stack is deleted only after the build, so that it and its events can be read until it can be replaced.
    recovery::delete_if_never_created(&sdk, &config.stack.name).await?;
    removed_forges::ensure_drained(config, region.as_ref()).await?;
    run_sam(deploy, &project, &again)?;
    tell(&format!("Stack {} is deployed.", config.stack.name));
    if config.has_microvms() {
        let status = args.site.command("status");
        tell(&paragraph(
            "",
            &format!("A new or changed image for MicroVMs takes some minutes to build, as `{status}` shows."),
        ));
    }
    tell(&format!("Next: {}", args.site.command("connect")));
    Ok(ExitCode::SUCCESS)
}

fn run_sam(arguments: &[&str], project: &Path, again: &str) -> Result<()> {
    let status = Command::new("sam").args(arguments).current_dir(project).stdin(Stdio::null()).status();
    let status = status.context("cannot run sam")?;
    ensure!(
        status.success(),
        "`sam {}` failed in {} ({status}); mend what it reports above, and run `{again}` again",
        arguments[0],
        project.display()
    );
    Ok(())
}

const NO_CREDENTIALS: &str =
    "found no AWS credentials; set AWS_PROFILE, or run `aws login`, `aws sso login` or `aws configure`";

fn find_source(given: Option<&Path>) -> Result<PathBuf> {
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    let here = std::env::current_dir().context("cannot tell the working directory")?;
    let candidates: Vec<_> = match given {
        Some(path) => vec![path],
        None => here.ancestors().chain(Path::new(env!("CARGO_MANIFEST_DIR")).ancestors()).collect(),
    };
    let Some((path, version)) = candidates.iter().find_map(|path| Some((path, checkout_version(path)?)))
    else {
        bail!(
            "the functions are built from Muster's source, which is not in {}; \
             clone Muster's repository at version {VERSION}, and name the clone with --source",
            candidates[0].display()
        );
    };
    // This program renders the template, which has to fit the functions.
    ensure!(
        version == VERSION,
        "{} holds Muster {version}, but this program is {VERSION}; \
         run `cargo install --locked --path crates/cli` there, or name another checkout with --source",
        path.display()
    );
    Ok(path.into())
}

/// Returns the version of Muster in `directory`, or `None` if that is not a checkout of Muster.
fn checkout_version(directory: &Path) -> Option<String> {
    let manifest = |path| std::fs::read_to_string(directory.join(path)).ok()?.parse::<toml::Table>().ok();
    let webhook = manifest("functions/webhook/Cargo.toml")?;
    let version = manifest("Cargo.toml")?.get("workspace")?.get("package")?.get("version")?.as_str()?.into();
    (webhook.get("package")?.get("name")?.as_str()? == "muster-webhook").then_some(version)
}

fn check_tools() -> Result<()> {
    let works = |words: &[&str]| {
        Command::new(words[0]).args(&words[1..]).output().is_ok_and(|output| output.status.success())
    };
    let missing: Vec<_> = TOOLS
        .iter()
        .filter(|(_, probe, _)| !works(probe))
        .map(|(name, probe, how)| format!("`{}` fails: install {name} with {how}", probe.join(" ")))
        .collect();
    ensure!(missing.is_empty(), "{}", missing.join("; "));
    Ok(())
}
