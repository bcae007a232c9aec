//! The one-job credential that a task is given, in each forge's format.

use anyhow::Context;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};

use super::Kind;

/// The fields of Gitea's `.runner` file. The GitHub stand-in puts the same inside its JIT config.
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
    /// As `name` or `name:host`.
    #[serde(default)]
    pub labels: Vec<String>,
    #[serde(default)]
    pub ephemeral: bool,
}

fn gitea() -> Kind {
    Kind::Gitea
}

/// File names and their contents in base64, as in GitHub's.
#[derive(Serialize, Deserialize)]
struct JitFiles {
    #[serde(rename = ".runner")]
    runner: String,
    #[serde(rename = ".credentials_rsaparams")]
    key: String,
}

impl Credential {
    pub fn from_runner_file(json: &str) -> anyhow::Result<Self> {
        serde_json::from_str(json).context("the .runner file is not a runner's registration")
    }

    pub fn from_jit_config(encoded: &str) -> anyhow::Result<Self> {
        let decode = || -> anyhow::Result<Self> {
            let files: JitFiles = serde_json::from_slice(&BASE64.decode(encoded)?)?;
            Ok(Self { kind: Kind::GitHub, ..serde_json::from_slice(&BASE64.decode(files.runner)?)? })
        };
        decode().context("the JIT config is not one that the GitHub stand-in made")
    }

    /// The labels as a runner declares them, without their `:host` or `:docker` part.
    pub fn label_names(&self) -> Vec<&str> {
        self.labels.iter().filter_map(|label| label.split(':').next()).collect()
    }

    pub(super) fn to_jit_config(&self) -> String {
        // Filler in place of the RSA key, which takes real configs past 4,096 bytes.
        let files = JitFiles { runner: BASE64.encode(super::wire::to_json(self)), key: "A".repeat(3072) };
        BASE64.encode(super::wire::to_json(&files))
    }
}
