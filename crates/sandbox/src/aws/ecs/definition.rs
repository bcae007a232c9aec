//! This module checks task definitions, and lists the sizes that Fargate offers.

use anyhow::ensure;
use serde::Deserialize;
use serde_json::Value;

use super::{ON_DEMAND, full_arn, invalid, require};
use crate::aws::wire::ApiResult;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Definition {
    #[serde(skip)]
    pub arn: String,
    pub family: String,
    pub container_definitions: Vec<ContainerDefinition>,
    network_mode: Option<String>,
    #[serde(default)]
    requires_compatibilities: Vec<String>,
    #[serde(flatten)]
    pub task: TaskSettings,
}

/// The settings of a task that both a definition and an override can give.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskSettings {
    cpu: Option<String>,
    memory: Option<String>,
    ephemeral_storage: Option<Storage>,
    pub task_role_arn: Option<String>,
    pub execution_role_arn: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
struct Storage {
    #[serde(rename = "sizeInGiB")]
    gib: u32,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerDefinition {
    pub name: String,
    pub image: String,
    essential: Option<bool>,
    #[serde(default)]
    pub entry_point: Vec<String>,
    pub stop_timeout: Option<u64>,
    #[serde(default)]
    privileged: bool,
    #[serde(flatten)]
    pub settings: ContainerSettings,
}

/// The settings of a container that both a definition and an override can give.
#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ContainerSettings {
    pub command: Option<Vec<String>>,
    pub environment: Vec<Variable>,
    pub environment_files: Option<Vec<EnvironmentFile>>,
}

#[derive(Debug, Deserialize)]
pub struct Variable {
    pub name: String,
    #[serde(default)]
    pub value: String,
}

#[derive(Debug, Deserialize)]
pub struct EnvironmentFile {
    pub value: String,
    #[serde(rename = "type")]
    pub kind: String,
}

#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub cpu: u32,
    pub memory_mib: u32,
    pub storage_gib: u32,
}

pub fn arn_of(name: &str) -> String {
    full_arn("task-definition", name)
}

impl Definition {
    pub fn new(request: &Value, revision: usize) -> anyhow::Result<Self> {
        let mut definition = Self::deserialize(request)?;
        definition.arn = arn_of(&format!("{}:{revision}", definition.family));
        let containers = &definition.container_definitions;
        ensure!(is_name(&definition.family, 255, "-_"), "the family may hold only letters, digits, - and _");
        ensure!(containers.iter().any(ContainerDefinition::is_essential), "no container is essential");
        ensure!(request.to_string().len() <= 64 * 1024, "it is larger than 64 KiB");
        if definition.requires_compatibilities.iter().any(|kind| kind == ON_DEMAND) {
            definition.check_fargate()?;
            definition.task.fargate_size()?;
        }
        Ok(definition)
    }

    /// Returns the container that the sandbox runs.
    pub fn essential(&self) -> &ContainerDefinition {
        self.container_definitions.iter().find(|container| container.is_essential()).expect("checked in new")
    }

    pub fn is_awsvpc(&self) -> bool {
        self.network_mode.as_deref() == Some("awsvpc")
    }

    pub fn check_fargate(&self) -> ApiResult<()> {
        require(self.is_awsvpc(), "Fargate only supports network mode 'awsvpc'.")?;
        self.container_definitions.iter().try_for_each(|container| {
            require(!container.privileged, "Fargate does not support privileged containers.")?;
            let timeout_fits = container.stop_timeout.is_none_or(|seconds| (2..=120).contains(&seconds));
            require(timeout_fits, "On Fargate, stopTimeout must be between 2 and 120 seconds.")
        })
    }
}

impl ContainerDefinition {
    pub fn is_essential(&self) -> bool {
        self.essential.unwrap_or(true)
    }
}

impl TaskSettings {
    pub fn or(&self, base: &Self) -> Self {
        let own = self.clone();
        let base = base.clone();
        Self {
            cpu: own.cpu.or(base.cpu),
            memory: own.memory.or(base.memory),
            ephemeral_storage: own.ephemeral_storage.or(base.ephemeral_storage),
            task_role_arn: own.task_role_arn.or(base.task_role_arn),
            execution_role_arn: own.execution_role_arn.or(base.execution_role_arn),
        }
    }

    pub fn size(&self) -> ApiResult<Size> {
        let storage = self.ephemeral_storage.map(|storage| storage.gib);
        let storage_fits = storage.is_none_or(|gib| (21..=200).contains(&gib));
        require(storage_fits, "EphemeralStorage size should be between 21 and 200 GiB.")?;
        Ok(Size {
            cpu: amount(self.cpu.as_deref(), "vcpu")
                .ok_or_else(|| invalid("Invalid 'cpu' setting for task."))?,
            memory_mib: amount(self.memory.as_deref(), "gb")
                .ok_or_else(|| invalid("Invalid 'memory' setting for task."))?,
            storage_gib: storage.unwrap_or(20),
        })
    }

    pub fn fargate_size(&self) -> ApiResult<Size> {
        let size @ Size { cpu, memory_mib: memory, .. } = self.size()?;
        let gib = |least: u32, most: u32, step: u32| {
            (least * 1024..=most * 1024).contains(&memory) && memory % (step * 1024) == 0
        };
        let offered = match cpu {
            256 => memory == 512 || gib(1, 2, 1),
            512 => gib(1, 4, 1),
            1024 => gib(2, 8, 1),
            2048 => gib(4, 16, 1),
            4096 => gib(8, 30, 1),
            8192 => gib(16, 60, 4),
            16384 => gib(32, 120, 8),
            32768 => [61_440, 122_880, 249_856].contains(&memory),
            _ => false,
        };
        require(
            offered,
            &format!("No Fargate configuration exists for given values: {cpu} CPU, {memory} memory."),
        )?;
        Ok(size)
    }
}

/// Parses a plain number such as `2048`, or a number of `large_unit` (1,024 each) such as `2 vCPU` or `2GB`.
fn amount(text: Option<&str>, large_unit: &str) -> Option<u32> {
    let text = text?.to_lowercase();
    match text.strip_suffix(large_unit) {
        Some(number) => number.trim().parse::<f64>().ok().map(|number| (number * 1024.0) as u32),
        None => text.parse().ok(),
    }
}

/// Returns whether `text` has 1 to `longest` characters, all ASCII letters, digits or `punctuation`.
pub fn is_name(text: &str, longest: usize, punctuation: &str) -> bool {
    (1..=longest).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}
