//! A task is given a credential for one job. This module reads and writes it in each forge's format.

use anyhow::Context;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Kind, RunnerId, uuid};

/// A credential has the fields of Gitea's `.runner` file. A JIT config holds the same, except for the labels.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credential {
    #[serde(skip, default = "gitea")]
    pub kind: Kind,
    #[serde(default)]
    pub id: u64,
    #[serde(default)]
    pub name: String,
    pub address: String,
    pub uuid: String,
    pub token: String,
    /// Each label is written as `name` or `name:host`.
    #[serde(default)]
    pub labels: Vec<String>,
    #[serde(default)]
    pub ephemeral: bool,
}

fn gitea() -> Kind {
    Kind::Gitea
}

/// A JIT config holds the runner's files by name, each as JSON in base64.
#[derive(Serialize, Deserialize)]
struct JitFiles {
    #[serde(rename = ".runner")]
    settings: String,
    #[serde(rename = ".credentials")]
    login: String,
    #[serde(rename = ".credentials_rsaparams")]
    key: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct JitSettings {
    agent_id: RunnerId,
    agent_name: String,
    ephemeral: bool,
    disable_update: bool,
    server_url: String,
    server_url_v2: String,
    use_v2_flow: bool,
    git_hub_url: String,
    work_folder: String,
}

/// A real JIT config has the runner request a token with its key. The runner also accepts a ready token.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct JitLogin {
    scheme: String,
    data: JitToken,
}

#[derive(Serialize, Deserialize)]
struct JitToken {
    token: String,
}

impl Credential {
    pub fn from_runner_file(json: &str) -> anyhow::Result<Self> {
        serde_json::from_str(json).context("the .runner file is not a runner's registration")
    }

    pub fn from_jit_config(encoded: &str) -> anyhow::Result<Self> {
        let read = || -> anyhow::Result<Self> {
            let files: JitFiles = decode(encoded)?;
            let settings: JitSettings = decode(&files.settings)?;
            Ok(Self {
                kind: Kind::GitHub,
                id: settings.agent_id,
                name: settings.agent_name,
                address: settings.git_hub_url,
                uuid: uuid(settings.agent_id),
                token: decode::<JitLogin>(&files.login)?.data.token,
                labels: Vec::new(),
                ephemeral: settings.ephemeral,
            })
        };
        read().context("the JIT config is not one that the GitHub stand-in made")
    }

    /// Returns the labels as a runner declares them, without their `:host` or `:docker` part.
    pub fn label_names(&self) -> Vec<&str> {
        self.labels.iter().filter_map(|label| label.split(':').next()).collect()
    }

    /// Reads a credential in the form that a task is given.
    pub fn decode(kind: Kind, encoded: &str) -> anyhow::Result<Self> {
        match kind {
            Kind::GitHub => Self::from_jit_config(encoded),
            Kind::Gitea => decode(encoded),
        }
    }

    /// Encodes the credential in the form that a task is given.
    pub fn encoded(&self) -> String {
        match self.kind {
            Kind::GitHub => self.to_jit_config(),
            Kind::Gitea => encode(self),
        }
    }

    fn to_jit_config(&self) -> String {
        let settings = JitSettings {
            agent_id: self.id,
            agent_name: self.name.clone(),
            ephemeral: self.ephemeral,
            disable_update: true,
            // If the two differ, the runner also connects to GitHub's older service.
            server_url: broker_url(&self.address, self.id),
            server_url_v2: broker_url(&self.address, self.id),
            use_v2_flow: true,
            git_hub_url: self.address.clone(),
            work_folder: "_work".into(),
        };
        let login =
            JitLogin { scheme: "OAuthAccessToken".into(), data: JitToken { token: self.token.clone() } };
        // Filler stands in for the RSA key, which takes real configs past 4,096 bytes.
        encode(&JitFiles { settings: encode(&settings), login: encode(&login), key: "A".repeat(3072) })
    }
}

/// Returns the URL that GitHub's real runner puts before the name of each of its calls.
pub(super) fn broker_url(base_url: &str, runner: RunnerId) -> String {
    format!("{base_url}/_runner/{runner}/")
}

fn encode(file: &impl Serialize) -> String {
    BASE64.encode(super::wire::to_json(file))
}

fn decode<T: DeserializeOwned>(encoded: &str) -> anyhow::Result<T> {
    Ok(serde_json::from_slice(&BASE64.decode(encoded)?)?)
}
