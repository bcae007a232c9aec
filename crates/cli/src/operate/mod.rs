//! The commands that operate a stack, or a running `muster local`.

pub mod jobs;
pub mod prune;
pub mod report;
pub mod status;
pub mod switch;
pub mod why;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use muster_core::text::truncated;
use muster_engine::operator::Request;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::config_file;
use crate::stack::{Stack, read_response};
use crate::terminal::{json, print};

#[derive(clap::Args)]
#[command(next_help_heading = "Where and how")]
pub struct Common {
    /// A running `muster local`, in place of a stack
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["stack", "region", "config"])]
    local: Option<String>,
    /// The CloudFormation stack [default: stack.name of the config, or muster]
    #[arg(long, value_name = "NAME")]
    stack: Option<String>,
    /// Its region [default: stack.region of the config, or that of your AWS profile]
    #[arg(long)]
    region: Option<String>,
    /// The config that names the stack [default: muster.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub enum Target {
    Stack(Box<Stack>),
    Local(reqwest::Client, String),
}

impl Common {
    async fn target(&self) -> Result<Target> {
        if let Some(address) = &self.local {
            let address = address.trim().trim_start_matches("http://").trim_end_matches('/');
            // The request is plain HTTP to the local machine, so it needs no proxy and no certificates.
            let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
            return Ok(Target::Local(client, format!("http://{address}/operator")));
        }
        let needed = self.stack.is_none() || self.region.is_none();
        let default = Some(Path::new(config_file::DEFAULT)).filter(|path| needed && path.exists());
        let settings = self
            .config
            .as_deref()
            .or(default)
            .map(config_file::read)
            .transpose()?
            .map(|config| config.stack)
            .unwrap_or_default();
        let region = self.region.as_deref().or(settings.region.as_deref());
        Ok(Target::Stack(Box::new(
            Stack::open(self.stack.as_deref().unwrap_or(&settings.name), region).await?,
        )))
    }

    fn show<T: Serialize>(&self, answer: &T, render: impl FnOnce(&T) -> String) -> Result<()> {
        print(&if self.json { json(answer)? } else { render(answer) })
    }
}

impl Target {
    async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        match self {
            Self::Stack(stack) => stack.ask(request).await,
            Self::Local(client, url) => {
                let reply = client
                    .post(url)
                    .json(request)
                    .send()
                    .await
                    .with_context(|| format!("cannot reach {url}; is `muster local` listening there?"))?;
                let status = reply.status();
                let body = reply.bytes().await?;
                ensure!(
                    status.is_success(),
                    "POST {url} answered {status}: {}",
                    truncated(&String::from_utf8_lossy(&body), 300)
                );
                read_response(&body)
            }
        }
    }
}

fn exit_code(something_is_wrong: bool) -> ExitCode {
    ExitCode::from(u8::from(something_is_wrong))
}
