//! Reads the forges' secrets from the environment.

use anyhow::{Context, Result, bail};
use muster_core::config::{Config, Forge};
use muster_engine::ports::secrets::{App, ForgeSecrets, Secret, Secrets};

use crate::config_file;

pub fn read(config: &Config, variable: impl Fn(&str) -> Option<String>) -> Result<Secrets> {
    let forges = config.forges.values().map(|forge| Ok((forge.name.clone(), of_forge(forge, &variable)?)));
    Ok(Secrets::new(forges.collect::<Result<Vec<_>>>()?))
}

fn of_forge(forge: &Forge, variable: impl Fn(&str) -> Option<String>) -> Result<ForgeSecrets> {
    let name = &forge.name;
    let prefix = config_file::variable_prefix(forge);
    let get = |suffix| {
        variable(&format!("{prefix}_{suffix}")).map(Secret::from).filter(|value| !value.expose().is_empty())
    };

    let has_apps = forge.capabilities().has_apps;
    let app = match (has_apps, get("APP_ID"), get("APP_PRIVATE_KEY")) {
        (false, ..) | (_, None, None) => None,
        (_, Some(id), Some(private_key)) => {
            let id = id.expose().parse().ok();
            let id = id.with_context(|| {
                format!("{prefix}_APP_ID is not a number; copy the App ID from the App's settings")
            })?;
            Some(App { id, private_key })
        }
        _ => bail!("set both {prefix}_APP_ID and {prefix}_APP_PRIVATE_KEY, or neither"),
    };
    let token = get("TOKEN");
    if token.is_none() && app.is_none() {
        let or_app = if has_apps {
            format!(", or set {prefix}_APP_ID and {prefix}_APP_PRIVATE_KEY")
        } else {
            String::new()
        };
        bail!("{prefix}_TOKEN is not set; set it to an API token for forge {name}{or_app}");
    }
    let webhook_secrets = Vec::from_iter(get("WEBHOOK_SECRET"));
    if forge.webhooks && webhook_secrets.is_empty() {
        bail!(
            "{prefix}_WEBHOOK_SECRET is not set; set it to the webhook's secret, \
             or write webhooks = false under [forges.{name}]"
        );
    }
    Ok(ForgeSecrets { webhook_secrets, token, app })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secrets(keys: &str, variables: &[(&str, &str)]) -> Result<ForgeSecrets, String> {
        let text =
            format!("[forges.my-hub]\nkind = 'github'\nrepos = ['a/b']\n{keys}\n[pools.p]\nlabels = ['p']");
        let variable = |name: &str| {
            let suffix = name.strip_prefix("MUSTER_MY_HUB_")?;
            variables.iter().find(|(known, _)| *known == suffix).map(|(_, value)| value.to_string())
        };
        let config = Config::parse("muster.toml", &text).unwrap();
        of_forge(&config.forges["my-hub"], variable).map_err(|error| error.to_string())
    }

    #[test]
    fn an_app_takes_the_place_of_the_token() {
        let found = secrets("", &[("APP_ID", "7\n"), ("APP_PRIVATE_KEY", "key"), ("WEBHOOK_SECRET", "s")]);
        assert_eq!(found.unwrap().app.unwrap().id, 7);
    }

    #[test]
    fn a_forge_without_webhooks_needs_no_webhook_secret() {
        assert_eq!(secrets("webhooks = false", &[("TOKEN", "t")]).unwrap().token.unwrap().expose(), "t");
    }

    #[test]
    fn the_variable_at_fault_is_named() {
        for (variables, expected) in [
            (&[("TOKEN", " ")][..], "MUSTER_MY_HUB_TOKEN is not set"),
            (&[("TOKEN", "t")], "MUSTER_MY_HUB_WEBHOOK_SECRET is not set"),
            (&[("APP_ID", "7")], "MUSTER_MY_HUB_APP_PRIVATE_KEY"),
            (&[("APP_ID", "Iv1.0"), ("APP_PRIVATE_KEY", "key")], "MUSTER_MY_HUB_APP_ID is not a number"),
        ] {
            let error = secrets("", variables).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
