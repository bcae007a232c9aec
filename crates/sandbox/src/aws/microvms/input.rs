//! The inputs of the two calls that create something. A field that the stand-in does not act on is refused.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use super::api::{Outcome, invalid, require};
use crate::aws::{ACCOUNT, REGION};

const MEMORY_SIZES: [u64; 5] = [512, 1024, 2048, 4096, 8192];

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RunMicrovm {
    pub image_identifier: String,
    pub client_token: String,
    pub execution_role_arn: Option<String>,
    pub run_hook_payload: Option<String>,
    pub maximum_duration_in_seconds: u64,
    pub ingress_network_connectors: Vec<String>,
    pub egress_network_connectors: Vec<String>,
    pub logging: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct CreateMicrovmImage {
    pub name: String,
    pub base_image_arn: String,
    pub build_role_arn: String,
    pub code_artifact: CodeArtifact,
    pub resources: [Resources; 1],
    pub hooks: Hooks,
    #[serde(default)]
    pub environment_variables: BTreeMap<String, String>,
    #[serde(default)]
    egress_network_connectors: Vec<String>,
    cpu_configurations: [CpuConfiguration; 1],
    #[serde(rename = "additionalOsCapabilities")]
    _capabilities: Option<[Capability; 1]>,
    #[serde(rename = "clientToken")]
    _token: IgnoredAny,
    #[serde(rename = "description")]
    _description: Option<IgnoredAny>,
    #[serde(rename = "logging")]
    _logging: Option<IgnoredAny>,
}

#[derive(Deserialize)]
pub(super) struct CodeArtifact {
    pub uri: String,
}

#[derive(Deserialize)]
pub(super) struct Resources {
    #[serde(rename = "minimumMemoryInMiB")]
    pub memory_mib: u64,
}

#[derive(Deserialize)]
struct CpuConfiguration {
    architecture: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Capability {
    All,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Hooks {
    pub port: u16,
    microvm_hooks: Option<Value>,
    microvm_image_hooks: Option<Value>,
}

pub(super) fn parse<T: DeserializeOwned>(body: &Value) -> Outcome<T> {
    T::deserialize(body).map_err(|error| invalid(error.to_string()))
}

fn aws_connector(name: &str) -> String {
    format!("arn:aws:lambda:{REGION}:aws:network-connector:aws-network-connector:{name}")
}

fn is_role(arn: &str) -> bool {
    arn.starts_with(&format!("arn:aws:iam::{ACCOUNT}:role/"))
}

fn check_egress(connectors: &[String], own: &[String]) -> Outcome<()> {
    let is_known = |arn: &String| *arn == aws_connector("INTERNET_EGRESS") || own.contains(arn);
    require(connectors.len() <= 1 && connectors.iter().all(is_known), "Unknown egress network connector")
}

impl RunMicrovm {
    pub(super) fn check(&self, own_connectors: &[String]) -> Outcome<()> {
        let is_ingress = |arn: &String| ["NO_INGRESS", "ALL_INGRESS"].map(aws_connector).contains(arn);
        require((1..=128).contains(&self.client_token.len()), "clientToken must have 1 to 128 characters")?;
        require(self.execution_role_arn.as_deref().is_none_or(is_role), "executionRoleArn is not a role")?;
        let payload = self.run_hook_payload.as_deref().unwrap_or_default();
        require(payload.len() <= 4096, "runHookPayload must have at most 4096 bytes")?;
        require(
            (1..=28_800).contains(&self.maximum_duration_in_seconds),
            "maximumDurationInSeconds is out of range",
        )?;
        require(self.ingress_network_connectors.iter().all(is_ingress), "Unknown ingress network connector")?;
        check_egress(&self.egress_network_connectors, own_connectors)
    }
}

impl CreateMicrovmImage {
    pub fn check(&self, own_connectors: &[String]) -> Outcome<()> {
        let is_name = self.name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        require(is_name && (1..=64).contains(&self.name.len()), "name must match [a-zA-Z0-9-_]{1,64}")?;
        let base = format!("arn:aws:lambda:{REGION}:aws:microvm-image:al2023-1");
        require(self.base_image_arn == base, "Unknown base image")?;
        require(is_role(&self.build_role_arn), "buildRoleArn is not a role")?;
        require(MEMORY_SIZES.contains(&self.resources[0].memory_mib), "Unsupported minimumMemoryInMiB")?;
        let architecture = self.cpu_configurations[0].architecture.as_str();
        require(["ARM_64", "X86_64"].contains(&architecture), "Unsupported architecture")?;
        require(!self.environment_variables.contains_key("AWS_REGION"), "AWS_REGION is reserved")?;
        let has_ready =
            self.hooks.microvm_image_hooks.as_ref().is_some_and(|hooks| hooks["ready"] == "ENABLED");
        require(has_ready || self.hooks.microvm_hooks.is_none(), "A runtime hook needs the ready hook")?;
        check_egress(&self.egress_network_connectors, own_connectors)
    }
}
