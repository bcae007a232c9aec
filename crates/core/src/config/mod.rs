//! Reads and checks `muster.toml`. `docs/configuration.md` describes every key.

mod check;
mod error;
mod forge;
mod forge_section;
mod images;
mod microvm;
mod overlap;
mod pool;
mod pool_section;
mod pool_sizes;
mod repos;
mod schedule;
pub(crate) mod values;
mod warnings;

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::de::DeTable;

pub use self::error::ConfigError;
use self::error::Problem;
pub use self::forge::Forge;
use self::forge_section::ForgeSection;
pub use self::images::EcrRepository;
pub use self::pool::{Architecture, Pool, Prewarm, ScopeLevel, is_generic_label};
use self::pool_section::PoolSection;
pub use self::schedule::Schedule;
pub(crate) use self::schedule::time_zone;
use crate::backend::Backend;
pub use crate::forge::ForgeKind;
use crate::model::spend::SpendConfig;

/// The file as it is written. Its sections have not been checked, and its defaults are not filled in.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct ConfigFile {
    stack: Stack,
    forges: BTreeMap<String, ForgeSection>,
    pools: BTreeMap<String, PoolSection>,
    spend: SpendConfig,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub stack: Stack,
    pub forges: BTreeMap<String, Forge>,
    pub pools: BTreeMap<String, Pool>,
    pub spend: SpendConfig,
    /// A hash that identifies the settings. Comments, layout and the order of keys do not change it.
    pub digest: String,
}

/// Where and how the stack is deployed.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Stack {
    pub name: String,
    pub region: Option<String>,
    /// The functions' architecture. Each pool has its own.
    #[serde(deserialize_with = "values::word")]
    pub architecture: Architecture,
    /// Your own VPC, in place of the one that the stack makes.
    pub vpc: Option<String>,
    #[serde(deserialize_with = "values::list")]
    pub subnets: Vec<String>,
    #[serde(deserialize_with = "values::list")]
    pub security_groups: Vec<String>,
    #[serde(deserialize_with = "values::flag")]
    pub public_ip: bool,
    /// The subnets that put the functions inside the VPC, so that they can reach a private forge.
    #[serde(deserialize_with = "values::list")]
    pub function_subnets: Vec<String>,
    /// A PEM file of further certificate authorities, relative to the config file.
    pub ca_file: Option<String>,
    pub alarm_topic: Option<String>,
    #[serde(deserialize_with = "values::number")]
    pub log_retention_days: u32,
    /// Whether the stack has a dashboard. CloudWatch charges for each dashboard after an account's third.
    #[serde(deserialize_with = "values::flag")]
    pub dashboard: bool,
}

impl Default for Stack {
    fn default() -> Self {
        Self {
            name: "muster".into(),
            region: None,
            architecture: Architecture::default(),
            vpc: None,
            subnets: Vec::new(),
            security_groups: Vec::new(),
            public_ip: true,
            function_subnets: Vec::new(),
            ca_file: None,
            alarm_topic: None,
            log_retention_days: 30,
            dashboard: true,
        }
    }
}

impl Stack {
    /// Renames the stack. If the name is not valid, the error says what a name may be.
    pub fn rename(&mut self, name: &str) -> Result<(), String> {
        self.name = name.into();
        check::stack(self).map_err(|problem| problem.message)
    }
}

impl Config {
    /// Parses and checks the config in `text`. `file` is the name that errors give for it.
    pub fn parse(file: &str, text: &str) -> Result<Self, ConfigError> {
        let syntax = |error: toml::de::Error| ConfigError::in_toml(file, text, None, &error);
        let mut document = DeTable::parse(text).map_err(syntax)?;
        document.get_mut().iter_mut().for_each(|(_, value)| values::keep_as_typed(value, text));
        let read = || toml::Deserializer::from(document.clone());
        let written: ConfigFile = serde_path_to_error::deserialize(read()).map_err(|error| {
            ConfigError::in_toml(file, text, Some(error.path().to_string()), error.inner())
        })?;
        let settings = toml::Table::deserialize(read()).map_err(syntax)?.to_string();
        // The letter keeps YAML from reading a digest such as 727e99976071 as a number.
        let digest = format!("c{}", crate::text::fingerprint(settings, 6));
        Self::resolve(written, digest).map_err(|problem| problem.locate(file, text))
    }

    pub fn pools_of<'a>(&'a self, forge: &Forge) -> impl Iterator<Item = &'a Pool> + Clone {
        self.pools.values().filter(|pool| pool.forge == forge.name)
    }

    /// Whether the pool's tasks get a public address. ECS gives one only to a task on Fargate.
    pub fn gives_public_ip(&self, pool: &Pool) -> bool {
        self.stack.public_ip && pool.backend == Backend::Fargate
    }

    pub fn has_microvms(&self) -> bool {
        self.pools.values().any(Pool::is_microvm)
    }

    /// Whether the traffic of MicroVMs goes through the user's own VPC. They get no public address there, so it takes
    /// subnets with a NAT.
    pub fn routes_microvms_through_vpc(&self) -> bool {
        self.has_microvms() && !self.stack.public_ip
    }

    /// Pairs each Docker pool with every other pool that runs on the same instances.
    fn pools_beside_docker(&self) -> impl Iterator<Item = (&Pool, &Pool)> {
        let privileged = self.pools.values().filter(|pool| pool.docker && pool.backend == Backend::Instances);
        privileged.flat_map(|pool| self.pools.values().map(move |other| (pool, other))).filter(
            |(pool, other)| other.name != pool.name && other.capacity_provider == pool.capacity_provider,
        )
    }

    fn resolve(written: ConfigFile, digest: String) -> Result<Self, Problem> {
        check::stack(&written.stack)?;
        check::sections(&written)?;
        let mut forges = BTreeMap::new();
        for (name, section) in written.forges {
            let forge = section.resolve(&name).map_err(|problem| problem.under("forges", &name))?;
            forges.insert(forge.name.clone(), forge);
        }
        let mut pools = BTreeMap::new();
        for (name, section) in written.pools {
            let pool = section.resolve(&name, &forges).map_err(|problem| problem.under("pools", &name))?;
            pools.insert(pool.name.clone(), pool);
        }
        let config = Self { stack: written.stack, forges, pools, spend: written.spend, digest };
        check::overlaps(&config)?;
        check::privileged_pools(&config)?;
        Ok(config)
    }
}
