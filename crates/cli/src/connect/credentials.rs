//! Gets a token or an App's key, tries it, and stores it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use muster_core::config::Forge;
use muster_engine::forge::app_jwt;
use muster_engine::ports::clock::Clock;
use muster_engine::ports::secrets::{App, ForgeSecrets, Secret};

use super::{Args, manifest, needs, say};
use crate::site::Site;
use crate::terminal::can_ask;
use crate::{config_file, doctor};

/// No flag takes a secret itself, which would show in the process list and the shell's history.
#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("credentials").args(["new_app", "app_id", "token_file", "ask_token"])))]
pub struct Source {
    /// Create a GitHub App in the browser, even if credentials are stored
    #[arg(long)]
    new_app: bool,
    /// Use this existing GitHub App
    #[arg(long, value_name = "ID", requires = "key_file")]
    app_id: Option<u64>,
    /// That App's private key; - for standard input
    #[arg(long, value_name = "FILE", requires = "app_id")]
    key_file: Option<PathBuf>,
    /// Read a token from this file; - for standard input
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Ask for a token on the terminal
    #[arg(long)]
    ask_token: bool,
}

impl Source {
    pub fn is_given(&self) -> bool {
        self.names_app() || self.token_file.is_some() || self.ask_token
    }

    fn names_app(&self) -> bool {
        self.new_app || self.app_id.is_some()
    }
}

/// Returns the forge's secrets as they are stored afterwards.
pub async fn establish(site: &Site, forge: &Forge, args: &Args) -> Result<ForgeSecrets> {
    let source = &args.source;
    let has_apps = forge.capabilities().has_apps;
    ensure!(
        has_apps || !source.names_app(),
        "{} has no Apps; give a token with --token-file or --ask-token",
        forge.capabilities().title
    );
    let stored = site.secrets().await?.0.forges.remove(&forge.name).unwrap_or_default();
    let variable = config_file::variable_prefix(forge) + "_TOKEN";
    let replacing = stored.has_credentials();
    let token = |token| ForgeSecrets { token: Some(token), ..ForgeSecrets::default() };

    let offered = if let (Some(id), Some(file)) = (source.app_id, &source.key_file) {
        let app = App { id, private_key: read(file, "--key-file")? };
        app_jwt(&app, Clock::System.now()).map_err(anyhow::Error::msg)?;
        ForgeSecrets { app: Some(app), ..ForgeSecrets::default() }
    } else if let Some(file) = &source.token_file {
        token(read(file, "--token-file")?)
    } else if source.ask_token {
        token(ask_token(site, forge)?)
    } else if source.new_app {
        return manifest::create_app(site, forge, args, replacing).await;
    } else if replacing {
        // The stored credentials are kept even if the variable is set, since it may be left over from `muster local`.
        say("Keeping the credentials that are stored; --token-file, --app-id or --new-app replaces them.");
        return Ok(stored);
    } else if let Some(exported) = std::env::var(&variable).ok().filter(|token| !token.trim().is_empty()) {
        say(&format!("Using the token in {variable}."));
        token(exported.into())
    } else if !can_ask() {
        let or_app = if has_apps { "; or use --new-app, or --app-id with --key-file" } else { "" };
        bail!(
            "forge {} has no credentials, and there is no terminal to ask on; {}, and give it in {variable} \
             or with --token-file{or_app}",
            forge.name,
            needs::token_advice(&site.config, forge)
        );
    } else if has_apps {
        return manifest::create_app(site, forge, args, replacing).await;
    } else {
        token(ask_token(site, forge)?)
    };

    // Credentials that cannot work must not displace ones that do.
    // A new key for the same App changes no permission, and the old key may be revoked.
    let same_app = stored.app.is_some_and(|app| Some(app.id) == source.app_id);
    let tried = doctor::try_credentials(site, site.api(forge, &offered), replacing && !same_app).await;
    let tried = tried.map_err(|objection| anyhow!("nothing was stored: {objection}"))?;
    let stored = site.store(forge, |entry| (entry.token, entry.app) = (offered.token, offered.app)).await?;
    let what = if stored.app.is_some() { "the App's key" } else { "the token" };
    say(&format!("Stored {what}{}.", if tried { "" } else { " untried, as the forge did not answer" }));
    Ok(stored)
}

fn read(path: &Path, flag: &str) -> Result<Secret> {
    let text = if path == Path::new("-") {
        std::io::read_to_string(std::io::stdin())
    } else {
        std::fs::read_to_string(path)
    };
    // The path is not repeated, in case it is the secret itself.
    let secret = Secret::from(text.with_context(|| format!("cannot read the file that {flag} names"))?);
    ensure!(!secret.expose().is_empty(), "the file that {flag} names is empty");
    Ok(secret)
}

fn ask_token(site: &Site, forge: &Forge) -> Result<Secret> {
    ensure!(can_ask(), "there is no terminal to ask on; use --token-file");
    say(&format!("Muster needs a token: {}", needs::token_advice(&site.config, forge)));
    Ok(dialoguer::Password::new().with_prompt("Token").interact()?.into())
}
