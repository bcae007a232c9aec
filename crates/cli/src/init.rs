//! `muster init`, which writes a commented config.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use dialoguer::{Confirm, Input, Select};
use muster_core::config::Config;
use muster_core::forge::ForgeKind;
use toml::Value;

use crate::forge::{CHOICES, setup};
use crate::terminal::{can_ask, say, tell};
use crate::{config_file, next_step};

/// Write a commented config, from a few questions or from flags
#[derive(Clone, clap::Args)]
#[command(after_help = "Without --repos it asks, which needs a terminal.\n\nExamples:\n  \
    muster init --repos 'acme/*'\n  \
    muster init --forge gitea --url https://git.example.com --repos acme/widgets")]
pub struct Args {
    /// The kind of forge [default: github]
    #[arg(long, value_parser = kind_parser(), ignore_case = true)]
    forge: Option<ForgeKind>,
    /// The address of Gitea or GitHub Enterprise
    #[arg(long)]
    url: Option<String>,
    /// The repositories to serve, such as acme/widgets or 'acme/*'
    #[arg(long, alias = "repo", value_delimiter = ',', num_args = 1..)]
    repos: Vec<String>,
    /// The label that jobs ask for
    #[arg(long, default_value = "fargate")]
    label: String,
    /// The most runners at once. A new account's quota fits three
    #[arg(long, default_value_t = 3)]
    max_runners: u32,
    /// The AWS Region [default: that of your AWS profile]
    #[arg(long)]
    region: Option<String>,
    /// The CloudFormation stack's name
    #[arg(long, default_value = "muster")]
    stack: String,
    /// The file to write
    #[arg(long, default_value = config_file::DEFAULT)]
    config: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

fn kind_parser() -> impl TypedValueParser<Value = ForgeKind> {
    let mut names = CHOICES.map(|(_, kind, _)| kind.capabilities().name).to_vec();
    names.dedup();
    PossibleValuesParser::new(names).try_map(|name| serde_json::from_value(name.to_lowercase().into()))
}

/// Returns the kind of forge that was chosen. The default is the first choice of the menu.
fn kind_of(args: &Args) -> ForgeKind {
    args.forge.unwrap_or(CHOICES[0].1)
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    let name = args.config.display().to_string();
    let asking = args.repos.is_empty() && can_ask();
    if args.config.exists() && !args.force {
        args.force =
            asking && Confirm::new().with_prompt(format!("Replace {name}?")).default(false).interact()?;
        if !args.force {
            bail!(
                "{name} already exists; edit it, name another file with --config, or replace it with --force"
            );
        }
    }
    if asking {
        ask(&mut args)?;
    } else if args.repos.is_empty() {
        bail!("there is no terminal to ask on; say which repositories to serve, as in --repos acme/widgets");
    } else if args.url.is_some() && args.forge.is_none() {
        bail!("say what is at that address, with --forge gitea or --forge github");
    }

    let text = checked_text(&args)?;
    let file = if args.force { File::create(&args.config) } else { File::create_new(&args.config) };
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {name}"))?;
    say(&format!("Wrote {name}. Its comments explain the usual changes."));
    tell(&format!("Next: {}", next_step::command("deploy", &args.config)));
    Ok(ExitCode::SUCCESS)
}

/// Asks for what the flags left open.
fn ask(args: &mut Args) -> Result<()> {
    if args.forge.is_none() {
        let question = Select::new().with_prompt("Where are your repositories?");
        let (_, kind, needs_url) =
            CHOICES[question.items(CHOICES.map(|(words, ..)| words)).default(0).interact()?];
        args.forge = Some(kind);
        if needs_url {
            args.url.get_or_insert_default();
        }
    }
    let has_no_default = kind_of(args).capabilities().addresses.hosted.is_none();
    let needs_url = args.url.as_ref().map_or(has_no_default, String::is_empty);
    // Placeholders fill the open settings, so that each answer can be checked in a config that is otherwise complete.
    args.repos = vec!["acme/widgets".into()];
    if needs_url {
        args.url = Some("https://git.example.com".into());
    }
    // The flags are checked first, because an invalid flag would cause every answer to be refused.
    checked_text(args)?;
    if needs_url {
        ask_until_valid(args, "Its address, such as https://git.example.com", |args, url| {
            args.url = Some(url.into());
        })?;
    }
    ask_until_valid(args, "Repositories to serve, such as acme/widgets or acme/*", |args, repos| {
        args.repos = repos.split([',', ' ']).map(String::from).collect();
    })?;
    if args.region.is_none() {
        ask_until_valid(args, "AWS Region (empty for that of your AWS profile)", |args, region| {
            args.region = Some(region.to_owned()).filter(|region| !region.is_empty());
        })?;
    }
    Ok(())
}

fn ask_until_valid(args: &mut Args, prompt: &str, take: fn(&mut Args, &str)) -> Result<()> {
    let mut trial = args.clone();
    let answer = Input::new()
        .with_prompt(prompt)
        .allow_empty(true)
        .validate_with(|answer: &String| {
            take(&mut trial, answer.trim());
            checked_text(&trial).map(drop)
        })
        .interact_text()?;
    take(args, answer.trim());
    Ok(())
}

fn checked_text(args: &Args) -> Result<String> {
    let text = text(args);
    Config::parse("", &text).map_err(|error| anyhow!("{}: {}", error.key, error.message))?;
    Ok(text)
}

fn text(args: &Args) -> String {
    let optional = |key: &str, value: &Option<String>, example: &str| match value {
        Some(value) => format!("{key} = {}", Value::from(value.as_str())),
        None => format!("# {key} = \"{example}\""),
    };
    let kind = kind_of(args);
    let forge = kind.capabilities().name;
    let labels = [setup(kind).conventions().usual_labels, &[args.label.as_str()]].concat();
    let repos: Vec<_> = args.repos.iter().map(|repo| repo.trim()).filter(|repo| !repo.is_empty()).collect();
    format!(
        r#"# Muster's settings; docs/configuration.md describes every key. Secrets never go here.
# After a change, run `muster deploy`.

[stack]
name = {stack}
# Without a region, that of your AWS profile applies.
{region}

[forges.{forge}]
kind = "{forge}"
# The address of Gitea or GitHub Enterprise.
{url}
# Only these get runners. "acme/*" stands for every repository of acme.
repos = {repos}
# For a forge that cannot reach AWS; it is then scanned several times a minute.
# webhooks = false

[pools.linux]
forge = "{forge}"
# A job gets a runner of this pool when its `runs-on` asks for these.
labels = {labels}
cpu = 2
memory = "4GB"
# A new AWS account may run 6 Fargate vCPUs at once, which is three such runners.
# `muster doctor` compares this cap with your quota.
max_runners = {max_runners}
# Public repositories are refused, since a fork's pull request would run in your account.
# allow_public = true
# An image with your own tools, in place of the forge's default.
# image = "ghcr.io/acme/runner:1"
# Cheaper, but AWS may end a job part of the way through.
# spot = true
# job_timeout = "6h"

# For docker build, container: and services:, add a pool with `docker = true`; see docs/docker.md.
"#,
        stack = Value::from(args.stack.as_str()),
        region = optional("region", &args.region, "eu-west-1"),
        url = optional("url", &args.url, "https://ghe.example.com"),
        repos = Value::from(repos),
        labels = Value::from(labels),
        max_runners = args.max_runners,
    )
}
