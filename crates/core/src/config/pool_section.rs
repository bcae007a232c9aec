//! A `[pools.NAME]` section as it is written, and how it becomes a [`Pool`].

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use super::error::{Problem, require};
use super::repos::{Pattern, RepoList};
use super::{Architecture, Forge, Pool, Prewarm, Schedule, ScopeLevel, check, pool_sizes, values};
use crate::backend::Backend;
use crate::model::repo::Scope;
use crate::model::runner::Limits;
use crate::time::{hours, minutes, seconds};

const DEFAULT_MAX_RUNNERS: u32 = 10;
/// Each warm runner that reaches its idle timeout costs another boot, so a pool with warm runners has a longer
/// default.
const DEFAULT_WARM_IDLE_TIMEOUT: Duration = minutes(15);

/// The values of the `compute` key.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Compute {
    Fargate,
    #[serde(alias = "microvms")]
    Microvm,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct PoolSection {
    forge: String,
    #[serde(deserialize_with = "values::list")]
    labels: Vec<String>,
    #[serde(deserialize_with = "values::some_list")]
    repos: Option<Vec<String>>,
    #[serde(deserialize_with = "values::word")]
    scope: ScopeLevel,
    #[serde(deserialize_with = "values::flag")]
    allow_public: bool,
    #[serde(deserialize_with = "values::some_number")]
    runner_group_id: Option<u64>,
    #[serde(deserialize_with = "values::some_number")]
    max_runners: Option<u32>,
    #[serde(deserialize_with = "values::some_number")]
    max_runners_per_repo: Option<u32>,
    #[serde(deserialize_with = "values::some_flag")]
    fair_share: Option<bool>,

    #[serde(deserialize_with = "values::cpu")]
    pub cpu: Option<u32>,
    #[serde(deserialize_with = "values::memory")]
    pub memory: Option<u32>,
    #[serde(deserialize_with = "values::disk")]
    pub disk: Option<u32>,
    #[serde(deserialize_with = "values::cpu")]
    pub max_cpu: Option<u32>,
    #[serde(deserialize_with = "values::memory")]
    pub max_memory: Option<u32>,
    #[serde(deserialize_with = "values::disk")]
    pub max_disk: Option<u32>,

    #[serde(deserialize_with = "values::duration")]
    boot_timeout: Option<Duration>,
    #[serde(deserialize_with = "values::duration")]
    idle_timeout: Option<Duration>,
    #[serde(deserialize_with = "values::duration")]
    job_timeout: Option<Duration>,

    image: Option<String>,
    runner_image: Option<String>,
    image_credentials: Option<String>,
    #[serde(deserialize_with = "values::list")]
    packages: Vec<String>,
    dockerfile: Option<String>,
    #[serde(deserialize_with = "values::word")]
    architecture: Architecture,
    task_role: Option<String>,
    environment: BTreeMap<String, String>,
    secrets: BTreeMap<String, String>,
    #[serde(deserialize_with = "values::some_word")]
    compute: Option<Compute>,
    #[serde(deserialize_with = "values::flag")]
    spot: bool,
    capacity_provider: Option<String>,
    #[serde(deserialize_with = "values::flag")]
    managed_instances: bool,
    #[serde(deserialize_with = "values::flag")]
    docker: bool,

    #[serde(deserialize_with = "values::number")]
    warm_runners: u32,
    warm_schedule: Option<Schedule>,
    prewarm: Prewarm,
}

impl PoolSection {
    pub fn resolve(self, name: &str, forges: &BTreeMap<String, Forge>) -> Result<Pool, Problem> {
        let name = check::name(name)?;
        let forge = self.find_forge(forges)?;
        let list = self.repo_list(forge)?;
        require(
            self.compute.is_none() || self.capacity_provider.is_none(),
            "compute",
            "capacity_provider also says where the pool runs; keep one of the two",
        )?;
        let size = pool_sizes::size(&self)?;
        let max_size = pool_sizes::max_size(&self, size)?;
        let mut pool = Pool {
            name,
            forge: forge.name.clone(),
            runner_labels: self.runner_labels(forge),
            list,
            forge_list: forge.list.clone(),
            written_repos: self.repos.as_ref().map(|written| written.join(", ").to_ascii_lowercase()),
            max_runners: self.max_runners.unwrap_or(DEFAULT_MAX_RUNNERS),
            fair_share: self.fair_share.unwrap_or(true),
            limits: self.limits()?,
            size,
            max_size,
            backend: self.backend(),
            warm_scope: None,
            labels: self.labels,
            scope: self.scope,
            allow_public: self.allow_public,
            runner_group_id: self.runner_group_id,
            max_runners_per_repo: self.max_runners_per_repo,
            image: self.image,
            runner_image: self.runner_image,
            image_credentials: self.image_credentials,
            packages: self.packages,
            dockerfile: self.dockerfile,
            architecture: self.architecture,
            task_role: self.task_role,
            environment: self.environment,
            secrets: self.secrets,
            spot: self.spot,
            capacity_provider: self.capacity_provider,
            managed_instances: self.managed_instances,
            docker: self.docker,
            warm_runners: self.warm_runners,
            warm_schedule: self.warm_schedule,
            prewarm: self.prewarm,
        };
        check::pool(&pool, forge)?;
        // `fair_share` is on by default at every scope, so it is an error only if it is set where it cannot work.
        let has_turns = pool.scope == ScopeLevel::Repository;
        require(has_turns || self.fair_share != Some(true), "fair_share", check::NEEDS_REPOSITORY_SCOPE)?;
        pool.warm_scope = warm_scope(&pool, forge)?;
        Ok(pool)
    }

    pub fn backend(&self) -> Backend {
        match self.compute {
            _ if self.capacity_provider.is_some() => Backend::Instances,
            Some(Compute::Microvm) => Backend::Microvm,
            None if self.docker => Backend::Microvm,
            Some(Compute::Fargate) | None => Backend::Fargate,
        }
    }

    fn find_forge<'a>(&self, forges: &'a BTreeMap<String, Forge>) -> Result<&'a Forge, Problem> {
        let forge = match self.forge.trim() {
            "" if forges.len() == 1 => forges.values().next(),
            named => forges.get(&named.to_ascii_lowercase()),
        };
        let known = forges.keys().cloned().collect::<Vec<_>>().join(", ");
        forge.ok_or_else(|| Problem::at("forge", format!("name one of the forges in this file: {known}")))
    }

    fn repo_list(&self, forge: &Forge) -> Result<RepoList, Problem> {
        require(
            self.repos.as_ref().is_none_or(|written| !written.is_empty()),
            "repos",
            "list at least one repository, or remove this key to serve all of the forge's",
        )?;
        let mut list = RepoList::parse(self.repos.as_deref().unwrap_or_default())?;
        let never_included = list.included.iter().find(|pattern| !forge.list.contains_any(pattern));
        // A misspelt exclusion would let in the repository that it was meant to keep out.
        let never_excluded = list.excluded.iter().find(|pattern| !forge.list.includes_any(pattern));
        if let Some(pattern) = never_included.or(never_excluded) {
            let message = format!(
                "\"{pattern}\" matches nothing that forge {} lists ({}); correct it, or list it there too",
                forge.name, forge.list
            );
            return Err(Problem::at("repos", message));
        }
        if list.included.is_empty() {
            list.included.push(Pattern::all_of("*"));
        }
        let serves_any = !list.shared_with(&forge.list).is_empty();
        require(serves_any, "repos", "its `!` entries exclude every repository; remove one")?;
        Ok(list)
    }

    fn runner_labels(&self, forge: &Forge) -> Vec<String> {
        let mut labels: Vec<String> = Vec::new();
        for label in
            self.labels.iter().map(String::as_str).chain(self.architecture.implied_labels().iter().copied())
        {
            if !labels.iter().any(|own| forge.kind.same_label(own, label)) {
                labels.push(label.into());
            }
        }
        labels
    }

    fn limits(&self) -> Result<Limits, Problem> {
        let defaults = Limits::DEFAULT;
        let idle = if self.warm_runners > 0 { DEFAULT_WARM_IDLE_TIMEOUT } else { defaults.idle() };
        let limits = Limits::new(
            self.boot_timeout.unwrap_or(defaults.boot()),
            self.idle_timeout.unwrap_or(idle),
            self.job_timeout.unwrap_or(defaults.job()),
        );
        require(
            (seconds(4)..=minutes(30)).contains(&limits.boot()),
            "boot_timeout",
            "must be from 4s to 30m",
        )?;
        require((seconds(1)..=hours(12)).contains(&limits.idle()), "idle_timeout", "must be from 1s to 12h")?;
        require(
            (seconds(1)..=hours(5 * 24)).contains(&limits.job()),
            "job_timeout",
            "must be from 1s to 5d",
        )?;
        Ok(limits)
    }
}

fn warm_scope(pool: &Pool, forge: &Forge) -> Result<Option<Scope>, Problem> {
    if pool.warm_runners == 0 {
        require(pool.warm_schedule.is_none(), "warm_schedule", "has no effect without warm_runners")?;
        return Ok(None);
    }
    let served = pool.served();
    let first = &served[0];
    let scope = match pool.scope {
        ScopeLevel::Repository => {
            first.as_repo().filter(|_| served.iter().all(|other| other == first)).map(Scope::Repo)
        }
        ScopeLevel::Organization => Some(first.owner())
            .filter(|org| !org.contains('*') && served.iter().all(|other| other.owner() == *org))
            .map(|org| Scope::Org(org.into())),
        ScopeLevel::Instance => Some(Scope::Instance),
    };
    let or_instance = if forge.capabilities().has_instance_scope {
        ", or scope = \"instance\" with repos = [\"*/*\"]"
    } else {
        ""
    };
    require(
        scope.is_some(),
        "warm_runners",
        format!(
            "a warm runner registers before any job says where, so it needs one scope that covers all that \
             the pool serves: give the pool's `repos` a single repository, or set scope = \"organization\" \
             with repos = [\"ORG/*\"]{or_instance}"
        ),
    )?;
    Ok(scope)
}
