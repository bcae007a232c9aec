//! The stack's one secret: each forge's API credentials and webhook secrets.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use muster_core::time::{Time, minutes, seconds};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::ports::clock::Clock;

const FORMAT: u32 = 1;

/// After this age, the cached secret is read again once a delivery has been answered.
pub const REFRESH_AFTER: Duration = minutes(5);
/// After this age, the cached secret is not used without being read again.
pub const TRUST_FOR: Duration = minutes(15);
/// After a refused signature or token, the secret may have been rotated, so it is read again if it is older than
/// this. Forged deliveries therefore cause at most one read in this time.
pub const RECHECK_AFTER: Duration = seconds(5);

/// Text that `Debug` hides, without the white space that pasting adds.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "String")]
pub struct Secret(SecretString);

impl Secret {
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<&str> for Secret {
    fn from(text: &str) -> Self {
        Self(text.trim_start_matches('\u{feff}').trim().into())
    }
}

impl Serialize for Secret {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.expose())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Secrets {
    version: u32,
    pub forges: BTreeMap<String, ForgeSecrets>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ForgeSecrets {
    /// The webhook secrets, with the current one first. Any of them may sign a delivery, which allows rotation.
    pub webhook_secrets: Vec<Secret>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<Secret>,
    /// The GitHub App, which is used in preference to the token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub app: Option<App>,
}

impl ForgeSecrets {
    pub fn has_credentials(&self) -> bool {
        self.token.is_some() || self.app.is_some()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct App {
    pub id: u64,
    pub private_key: Secret,
}

impl Secrets {
    pub fn new(forges: impl IntoIterator<Item = (String, ForgeSecrets)>) -> Self {
        Self { version: FORMAT, forges: forges.into_iter().collect() }
    }

    /// Parses the secret's JSON. The error quotes nothing of the text.
    pub fn parse(json: &str) -> Result<Self, String> {
        let secrets: Self = serde_json::from_str(json.trim_start_matches('\u{feff}')).map_err(|error| {
            format!(
                "the secret is not in Muster's format (line {}, column {}); see docs/configuration.md or \
                 run `muster connect`",
                error.line(),
                error.column()
            )
        })?;
        if secrets.version > FORMAT {
            return Err(format!("the secret has format {}, which needs a newer Muster", secrets.version));
        }
        Ok(secrets)
    }
}

#[async_trait]
pub trait SecretSource: Send + Sync {
    async fn read(&self) -> Result<Secrets>;
}

#[async_trait]
impl SecretSource for Secrets {
    async fn read(&self) -> Result<Secrets> {
        Ok(self.clone())
    }
}

pub struct SecretCache {
    source: Arc<dyn SecretSource>,
    clock: Clock,
    last_read: tokio::sync::Mutex<Option<(Time, Secrets)>>,
}

impl SecretCache {
    pub fn new(source: Arc<dyn SecretSource>, clock: Clock) -> Self {
        Self { source, clock, last_read: tokio::sync::Mutex::default() }
    }

    /// Returns one forge's secrets, read no longer than `max_age` ago. They are empty if none are stored for it.
    pub async fn of(&self, forge: &str, max_age: Duration) -> Result<ForgeSecrets> {
        let mut last_read = self.last_read.lock().await;
        let now = self.clock.now();
        // `muster connect` may store the first credentials at any moment.
        let good_for = |secrets: &Secrets| match secrets.forges.get(forge) {
            Some(found) if found.has_credentials() => max_age,
            _ => max_age.min(RECHECK_AFTER),
        };
        let (_, secrets) = match &mut *last_read {
            // After the clock is set back, the age of the last read is unknown.
            Some(fresh) if (fresh.0..fresh.0 + good_for(&fresh.1)).contains(&now) => fresh,
            stale => {
                let read = self.source.read().await;
                stale.insert((now, read.map_err(|error| error.while_getting("the stack's secret"))?))
            }
        };
        Ok(secrets.forges.get(forge).cloned().unwrap_or_default())
    }
}
