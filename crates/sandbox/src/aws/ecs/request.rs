//! This module reads a RunTask request, and refuses it where ECS would.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::definition::{ContainerSettings, Definition, Size, TaskSettings, is_name};
use super::{Settings, State, invalid, require};
use crate::aws::s3;
use crate::aws::wire::{ApiError, ApiResult};
use crate::cluster::{ON_DEMAND, SPOT};

const MAX_OVERRIDES: usize = 8192;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RunTask {
    pub task_definition: String,
    pub client_token: Option<String>,
    pub overrides: Overrides,
    pub tags: Vec<Tag>,
    count: Option<usize>,
    started_by: Option<String>,
    group: Option<String>,
    launch_type: Option<String>,
    capacity_provider_strategy: Vec<StrategyItem>,
    network_configuration: Option<Network>,
    propagate_tags: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Overrides {
    container_overrides: Vec<ContainerOverride>,
    #[serde(flatten)]
    pub task: TaskSettings,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerOverride {
    name: String,
    #[serde(flatten)]
    settings: ContainerSettings,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Tag {
    key: String,
    value: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct StrategyItem {
    capacity_provider: String,
    weight: u32,
    base: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Network {
    awsvpc_configuration: Vpc,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Vpc {
    subnets: Vec<String>,
    security_groups: Vec<String>,
    assign_public_ip: Option<String>,
}

/// An accepted RunTask request, with its overrides applied.
#[derive(Debug)]
pub struct Launch {
    /// The body of the RunTask request.
    pub request: Value,
    pub definition: Arc<Definition>,
    pub count: usize,
    pub capacity_provider: String,
    pub size: Size,
    pub group: String,
    pub started_by: Option<String>,
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// The bucket and key of each environment file.
    pub environment_files: Vec<(String, String)>,
    pub stop_timeout: Duration,
}

impl RunTask {
    pub fn accept(&self, raw: &Value, state: &State) -> ApiResult<Launch> {
        self.check_syntax(raw)?;
        let definition = (state.definition(&self.task_definition))
            .ok_or_else(|| ApiError::new("ClientException", "TaskDefinition not found."))?;
        let capacity_provider = self.capacity_provider(&state.settings)?;
        let task = self.overrides.task.or(&definition.task);
        let size = if [ON_DEMAND, SPOT].contains(&capacity_provider) {
            definition.check_fargate()?;
            task.fargate_size()?
        } else {
            task.size()?
        };
        match &self.network_configuration {
            Some(network) => network.awsvpc_configuration.check(&state.settings)?,
            None => require(
                !definition.is_awsvpc(),
                "Network Configuration must be provided when networkMode 'awsvpc' is specified.",
            )?,
        }

        let container = definition.essential();
        let base = &container.settings;
        let none = ContainerSettings::default();
        let own = self.overrides.of_essential(definition)?.unwrap_or(&none);
        let command = own.command.as_ref().or(base.command.as_ref()).into_iter().flatten();
        let variables = base.environment.iter().chain(&own.environment);
        let files =
            own.environment_files.as_deref().or(base.environment_files.as_deref()).unwrap_or_default();
        require(files.len() <= 10, "A container can have at most 10 environment files.")?;
        require(
            files.is_empty() || task.execution_role_arn.is_some(),
            "When you are specifying environment files, you must also specify a value for \
                'executionRoleArn'.",
        )?;
        let locations = files.iter().map(|file| locate(&file.kind, &file.value));
        Ok(Launch {
            request: raw.clone(),
            definition: definition.clone(),
            count: self.count.unwrap_or(1),
            capacity_provider: capacity_provider.to_owned(),
            size,
            group: self.group.clone().unwrap_or_else(|| format!("family:{}", definition.family)),
            started_by: self.started_by.clone(),
            command: container.entry_point.iter().chain(command).cloned().collect(),
            environment: variables.map(|variable| (variable.name.clone(), variable.value.clone())).collect(),
            environment_files: locations.collect::<Result<_, _>>()?,
            stop_timeout: Duration::from_secs(container.stop_timeout.unwrap_or(30)),
        })
    }

    fn check_syntax(&self, raw: &Value) -> ApiResult<()> {
        let is_token = |token: &str| token.len() <= 64 && token.chars().all(|c| c.is_ascii_graphic());
        require(
            self.client_token.as_deref().is_none_or(is_token),
            "clientToken must be at most 64 ASCII characters in the range 33-126.",
        )?;
        require(
            self.started_by.as_deref().is_none_or(|name| is_name(name, 128, "-_/")),
            "startedBy must be at most 128 letters, numbers, hyphens, underscores and forward slashes.",
        )?;
        require(self.group.as_ref().is_none_or(|group| group.len() <= 255), "group is longer than 255.")?;
        // ECS checks a group's text before the colon. `service:` is the only prefix it is known to refuse.
        require(
            !self.group.as_ref().is_some_and(|group| group.starts_with("service:")),
            "Invalid namespace for group.",
        )?;
        require(self.count.is_none_or(|count| (1..=10).contains(&count)), "count must be between 1 and 10.")?;
        require(
            raw["overrides"].to_string().chars().count() <= MAX_OVERRIDES,
            "Container Overrides length must be at most 8192",
        )?;
        require(
            self.propagate_tags.as_deref() != Some("SERVICE"),
            "Tags cannot be propagated from a service.",
        )?;
        require(self.tags.len() <= 50, "A task can have at most 50 tags.")?;
        let keys: HashSet<_> = self.tags.iter().map(|tag| &tag.key).collect();
        require(keys.len() == self.tags.len(), "Multiple tags contain the same key.")?;
        self.tags.iter().try_for_each(Tag::check)
    }

    /// Chooses the task's capacity provider: the one with the largest base, and then the largest weight.
    fn capacity_provider(&self, settings: &Settings) -> ApiResult<&str> {
        let strategy = &self.capacity_provider_strategy;
        let chosen = strategy.iter().rev().max_by_key(|item| (item.base, item.weight));
        match (self.launch_type.as_deref(), chosen) {
            (Some(_), Some(_)) => {
                Err(invalid("Specifying both a launch type and capacity provider strategy is not supported."))
            }
            (Some(ON_DEMAND), None) => Ok(ON_DEMAND),
            // The cluster has no default strategy, and no instances.
            (_, None) => Err(invalid("No Container Instances were found in your cluster.")),
            (None, Some(chosen)) => {
                require(
                    strategy.iter().all(|item| settings.capacity_providers.contains(&item.capacity_provider)),
                    "The capacity provider strategy contains a provider that is not associated \
                        with the cluster.",
                )?;
                require(
                    strategy.iter().any(|item| item.weight > 0),
                    "At least one capacity provider in the strategy must have a weight greater than zero.",
                )?;
                Ok(&chosen.capacity_provider)
            }
        }
    }
}

impl Overrides {
    fn of_essential(&self, definition: &Definition) -> ApiResult<Option<&ContainerSettings>> {
        for ContainerOverride { name, .. } in &self.container_overrides {
            require(
                definition.container_definitions.iter().any(|container| container.name == *name),
                &format!("Override for container named {name} is not a container in the TaskDefinition."),
            )?;
        }
        let essential = &definition.essential().name;
        Ok(self.container_overrides.iter().find(|own| own.name == *essential).map(|own| &own.settings))
    }
}

impl Tag {
    fn check(&self) -> ApiResult<()> {
        let fits = |text: &str, longest| {
            text.chars().count() <= longest
                && text.chars().all(|c| c.is_alphanumeric() || " +-=._:/@".contains(c))
        };
        require(
            !self.key.is_empty() && fits(&self.key, 128) && fits(&self.value, 256),
            "Some tags are too long or contain invalid characters.",
        )?;
        require(!self.key.to_lowercase().starts_with("aws:"), "Tag keys may not start with 'aws:'.")
    }
}

impl Vpc {
    fn check(&self, settings: &Settings) -> ApiResult<()> {
        require((1..=16).contains(&self.subnets.len()), "subnets must hold between 1 and 16 ids.")?;
        require(self.security_groups.len() <= 5, "securityGroups can hold at most 5 ids.")?;
        require(
            matches!(self.assign_public_ip.as_deref(), None | Some("ENABLED" | "DISABLED")),
            "assignPublicIp must be ENABLED or DISABLED.",
        )?;
        if let Some(id) = self.subnets.iter().find(|id| !settings.subnets.contains(id)) {
            return Err(invalid(format!(
                "Error retrieving subnet information for [{id}]: The subnet ID '{id}' does not exist \
                (ErrorCode: InvalidSubnetID.NotFound)"
            )));
        }
        if let Some(id) = self.security_groups.iter().find(|id| !settings.security_groups.contains(id)) {
            return Err(invalid(format!(
                "Error retrieving security group information for [{id}]: The security group '{id}' does not \
                exist (ErrorCode: InvalidGroup.NotFound)"
            )));
        }
        Ok(())
    }
}

/// Returns the bucket and key of an environment file.
fn locate(kind: &str, arn: &str) -> ApiResult<(String, String)> {
    require(kind == "s3", "The type of an environment file must be s3.")?;
    require(arn.ends_with(".env"), "An environment file must have a .env file extension.")?;
    let (bucket, key) = (arn.strip_prefix(s3::ARN_PREFIX).and_then(|path| path.split_once('/')))
        .ok_or_else(|| invalid("Invalid arn syntax for an environment file."))?;
    Ok((bucket.to_owned(), key.to_owned()))
}
