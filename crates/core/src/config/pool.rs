//! A `[pools.NAME]` section.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use wildmatch::WildMatch;

use super::error::{Problem, require};
use super::repos::{Pattern, RepoList};
use super::{Forge, ForgeKind, Schedule, check, values};
use crate::model::repo::{Repo, Scope};
use crate::model::runner::Limits;
use crate::model::size::{INCLUDED_DISK_GIB, MAX_DISK_GIB, Size};
use crate::time::{hours, minutes, seconds};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Architecture {
    #[default]
    #[serde(rename = "x86_64", alias = "x64", alias = "amd64")]
    X86_64,
    #[serde(rename = "arm64", alias = "aarch64")]
    Arm64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ScopeLevel {
    #[default]
    #[serde(alias = "repo")]
    Repository,
    #[serde(alias = "organisation", alias = "org")]
    Organization,
    Instance,
}

/// Pushes that start a runner before any job is queued.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Prewarm {
    #[serde(deserialize_with = "values::list")]
    pub branches: Vec<String>,
    #[serde(deserialize_with = "values::list")]
    pub tags: Vec<String>,
}

impl Prewarm {
    /// `git_ref` is whole, such as `refs/heads/main`. A pattern may be too.
    pub fn matches(&self, git_ref: &str) -> bool {
        [("refs/heads/", &self.branches), ("refs/tags/", &self.tags)].iter().any(|(prefix, patterns)| {
            let mut patterns =
                patterns.iter().map(|pattern| WildMatch::new(pattern.trim_start_matches(prefix)));
            git_ref.strip_prefix(prefix).is_some_and(|name| patterns.any(|pattern| pattern.matches(name)))
        })
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Pool {
    #[serde(skip)]
    pub name: String,
    pub forge: String,
    #[serde(deserialize_with = "values::list")]
    pub labels: Vec<String>,
    #[serde(deserialize_with = "values::some_list")]
    repos: Option<Vec<String>>,
    #[serde(deserialize_with = "values::word")]
    pub scope: ScopeLevel,
    #[serde(deserialize_with = "values::flag")]
    pub allow_public: bool,
    #[serde(deserialize_with = "values::some_number")]
    pub runner_group_id: Option<u64>,
    #[serde(deserialize_with = "values::some_number")]
    max_runners: Option<u32>,
    #[serde(deserialize_with = "values::some_number")]
    pub max_runners_per_repo: Option<u32>,
    #[serde(rename = "fair_share", deserialize_with = "values::some_flag")]
    pub(super) written_fair_share: Option<bool>,

    #[serde(deserialize_with = "values::cpu")]
    cpu: Option<u32>,
    #[serde(deserialize_with = "values::memory")]
    memory: Option<u32>,
    #[serde(deserialize_with = "values::disk")]
    disk: Option<u32>,
    #[serde(deserialize_with = "values::cpu")]
    max_cpu: Option<u32>,
    #[serde(deserialize_with = "values::memory")]
    max_memory: Option<u32>,
    #[serde(deserialize_with = "values::disk")]
    max_disk: Option<u32>,

    #[serde(deserialize_with = "values::duration")]
    boot_timeout: Option<Duration>,
    #[serde(deserialize_with = "values::duration")]
    idle_timeout: Option<Duration>,
    #[serde(deserialize_with = "values::duration")]
    job_timeout: Option<Duration>,

    pub image: Option<String>,
    /// On Gitea, the image that the runner program is copied from.
    pub runner_image: Option<String>,
    #[serde(deserialize_with = "values::word")]
    pub architecture: Architecture,
    pub task_role: Option<String>,
    pub environment: BTreeMap<String, String>,
    /// Variable names, with the ARN of the secret or parameter that fills each.
    pub secrets: BTreeMap<String, String>,
    #[serde(deserialize_with = "values::flag")]
    pub spot: bool,
    pub capacity_provider: Option<String>,
    /// The provider is of the Managed Instances kind, which ECS attaches to its cluster by itself.
    #[serde(deserialize_with = "values::flag")]
    pub managed_instances: bool,
    #[serde(deserialize_with = "values::flag")]
    pub docker: bool,

    #[serde(deserialize_with = "values::number")]
    pub warm_runners: u32,
    pub warm_schedule: Option<Schedule>,
    pub prewarm: Prewarm,

    /// What a job gets unless its labels ask for more.
    #[serde(skip)]
    pub size: Size,
    /// The most that labels may ask for. `None` where size labels are off.
    #[serde(skip)]
    pub max_size: Option<Size>,
    /// Where warm runners register. `None` without them.
    #[serde(skip)]
    pub warm_scope: Option<Scope>,
    /// Whether repositories take turns when the pool is full. Otherwise the oldest job goes first.
    #[serde(skip)]
    pub fair_share: bool,
    /// The pool's own `repos`. It includes everything unless it has an including pattern.
    #[serde(skip)]
    pub(super) list: RepoList,
    #[serde(skip)]
    forge_list: RepoList,
    #[serde(skip)]
    runner_labels: Vec<String>,
}

/// Labels that say nothing about which runners are meant.
pub fn is_generic_label(label: &str) -> bool {
    const GENERIC: [&str; 11] =
        ["", "self-hosted", "linux", "windows", "macos", "x64", "x86_64", "amd64", "arm", "arm64", "aarch64"];
    GENERIC.iter().any(|generic| generic.eq_ignore_ascii_case(label))
}

fn no_such_size(prefix: &str, next: Size) -> String {
    let (cpu, memory) = (next.vcpus(), next.memory_gib());
    format!("Fargate has no such size; the next is {prefix}cpu = {cpu}, {prefix}memory = \"{memory}GB\"")
}

impl Pool {
    pub fn max_runners(&self) -> u32 {
        self.max_runners.unwrap_or(10)
    }

    pub fn limits(&self) -> Limits {
        // Each warm runner that idles out costs a boot, so they wait longer.
        let idle = minutes(if self.warm_runners > 0 { 15 } else { 5 });
        Limits::new(
            self.boot_timeout.unwrap_or(minutes(2)),
            self.idle_timeout.unwrap_or(idle),
            self.job_timeout.unwrap_or(hours(6)),
        )
    }

    pub fn scope_for(&self, repo: &Repo) -> Scope {
        match self.scope {
            ScopeLevel::Repository => Scope::Repo(repo.clone()),
            ScopeLevel::Organization => Scope::Org(repo.owner().into()),
            ScopeLevel::Instance => Scope::Instance,
        }
    }

    /// Whether the pool, as it is now configured, would register runners for a whole organisation or instance.
    pub fn serves_all_of(&self, scope: &Scope) -> bool {
        match (self.scope, scope) {
            (ScopeLevel::Organization, Scope::Org(org)) => {
                let all = Pattern::all_of(org);
                [&self.forge_list, &self.list]
                    .iter()
                    .all(|list| list.includes_all(&all) && list.contains_any(&all))
            }
            (ScopeLevel::Instance, Scope::Instance) => true,
            _ => false,
        }
    }

    /// Whether both the forge's `repos` and the pool's allow `repo`.
    pub fn lists(&self, repo: &Repo) -> bool {
        self.forge_list.contains(repo) && self.list.contains(repo)
    }

    /// Whether a job of `repo` may run in this pool.
    pub fn admits(&self, repo: &Repo, public: bool) -> bool {
        self.lists(repo) && (self.allow_public || !public)
    }

    /// The `!` entry of the pool's own `repos` that matches `repo`.
    pub fn exclusion_of(&self, repo: &Repo) -> Option<String> {
        self.list.exclusion_of(repo).map(|pattern| format!("!{pattern}"))
    }

    /// The pool's own `repos` for people to read, if it has the key.
    pub fn describe_repos(&self) -> Option<String> {
        self.repos.as_ref().map(|written| written.join(", ").to_ascii_lowercase())
    }

    /// Patterns for the repositories that the pool serves, some of which an exclusion may take away.
    pub(super) fn served(&self) -> Vec<Pattern> {
        self.list.shared_with(&self.forge_list)
    }

    pub(super) fn shares_a_repo_with(&self, other: &Self) -> bool {
        let lists = [&self.list, &self.forge_list, &other.list, &other.forge_list];
        let theirs = other.served();
        self.served()
            .iter()
            .flat_map(|own| theirs.iter().filter_map(|pattern| own.intersect(pattern)))
            .any(|both| !lists.iter().any(|list| list.excludes_all(&both)))
    }

    /// Whether every repository that `other` admits may use this pool too.
    pub(super) fn admits_all_that(&self, other: &Self) -> bool {
        let lists_all_of = |pattern: &Pattern| {
            let mut left_out = self.list.excluded.iter().filter_map(|exclusion| exclusion.intersect(pattern));
            self.list.includes_all(pattern)
                && left_out.all(|part| other.list.excludes_all(&part) || other.forge_list.excludes_all(&part))
        };
        self.forge == other.forge
            && (self.allow_public || !other.allow_public)
            && other.served().iter().all(lists_all_of)
    }

    /// Every label that the pool offers: its own, then those that are true of all its runners anyway.
    pub fn runner_labels(&self) -> Vec<String> {
        self.runner_labels.clone()
    }

    /// Whether the pool lists `label`, or it is true of all its runners anyway.
    pub fn offers(&self, label: &str) -> bool {
        self.labels.iter().any(|own| own.eq_ignore_ascii_case(label)) || self.implies(label)
    }

    pub(super) fn implies(&self, label: &str) -> bool {
        self.implied_labels().iter().any(|own| own.eq_ignore_ascii_case(label))
    }

    fn implied_labels(&self) -> &'static [&'static str] {
        match self.architecture {
            Architecture::X86_64 => &["self-hosted", "linux", "x64", "x86_64", "amd64"],
            Architecture::Arm64 => &["self-hosted", "linux", "arm64", "aarch64"],
        }
    }

    /// The smallest size of at least `wanted` that this pool's capacity offers.
    pub fn round_up(&self, wanted: Size) -> Option<Size> {
        if self.capacity_provider.is_some() { Some(wanted) } else { wanted.on_fargate() }
    }

    pub(super) fn resolve(&mut self, name: &str, forges: &BTreeMap<String, Forge>) -> Result<(), Problem> {
        self.name = check::name(name)?;
        let forge = match self.forge.trim() {
            "" if forges.len() == 1 => forges.values().next(),
            named => forges.get(&named.to_ascii_lowercase()),
        };
        let known = forges.keys().cloned().collect::<Vec<_>>().join(", ");
        let forge = forge
            .ok_or_else(|| Problem::at("forge", format!("name one of the forges in this file: {known}")))?;
        self.forge.clone_from(&forge.name);
        self.fair_share = self.written_fair_share.unwrap_or(true);
        self.resolve_repos(forge)?;
        self.resolve_sizes()?;
        self.check_timeouts()?;
        check::pool(self, forge)?;
        self.resolve_runner_labels(forge.kind);
        self.resolve_warm_scope(forge)
    }

    fn resolve_repos(&mut self, forge: &Forge) -> Result<(), Problem> {
        require(
            self.repos.as_ref().is_none_or(|written| !written.is_empty()),
            "repos",
            "list at least one repository, or remove this key to serve all of the forge's",
        )?;
        self.list = RepoList::parse(self.repos.as_deref().unwrap_or_default())?;
        self.forge_list = forge.list.clone();
        let never_included = self.list.included.iter().find(|pattern| !forge.list.contains_any(pattern));
        // A misspelt exclusion would let in the repository that it was meant to keep out.
        let never_excluded = self.list.excluded.iter().find(|pattern| !forge.list.includes_any(pattern));
        if let Some(pattern) = never_included.or(never_excluded) {
            let message = format!(
                "\"{pattern}\" matches nothing that forge {} lists ({}); correct it, or list it there too",
                forge.name, forge.list
            );
            return Err(Problem::at("repos", message));
        }
        if self.list.included.is_empty() {
            self.list.included.push(Pattern::all_of("*"));
        }
        require(!self.served().is_empty(), "repos", "its `!` entries exclude every repository; remove one")
    }

    fn resolve_runner_labels(&mut self, kind: ForgeKind) {
        for label in self.labels.iter().map(String::as_str).chain(self.implied_labels().iter().copied()) {
            if !self.runner_labels.iter().any(|own| kind.same_label(own, label)) {
                self.runner_labels.push(label.into());
            }
        }
    }

    fn resolve_sizes(&mut self) -> Result<(), Problem> {
        for (key, disk) in [("disk", self.disk), ("max_disk", self.max_disk)] {
            require(
                disk.is_none() || self.capacity_provider.is_none(),
                key,
                "applies to Fargate only; a capacity provider's instances bring their own disk",
            )?;
            require(
                disk.is_none_or(|gib| (INCLUDED_DISK_GIB..=MAX_DISK_GIB).contains(&gib)),
                key,
                "Fargate offers 20GB to 200GB",
            )?;
        }
        if self.capacity_provider.is_some() {
            self.check_instance_sizes()?;
        }
        let cpu = self.cpu.unwrap_or(2048);
        let wanted = Size {
            cpu,
            memory_mib: self.memory.unwrap_or(cpu.saturating_mul(2)),
            disk_gib: self.disk.unwrap_or(INCLUDED_DISK_GIB),
        };
        let too_large = |key| Problem::at(key, "Fargate offers at most 16 vCPUs and 120GB");
        self.size =
            self.round_up(wanted).ok_or_else(|| too_large(if cpu > 16384 { "cpu" } else { "memory" }))?;
        if self.cpu.is_none() && self.size.memory_mib > wanted.memory_mib {
            // Only the memory was chosen, so fewer CPUs are no surprise.
            let smaller = [1024, 512, 256].map(|cpu| Size { cpu, ..wanted });
            self.size =
                smaller.into_iter().find(|size| size.on_fargate() == Some(*size)).unwrap_or(self.size);
        }
        let instead = no_such_size("", self.size);
        require(self.memory.is_none_or(|mib| mib == self.size.memory_mib), "memory", &instead)?;
        require(self.cpu.is_none_or(|cpu| cpu == self.size.cpu), "cpu", instead)?;

        if self.max_cpu.or(self.max_memory).or(self.max_disk).is_none() {
            return Ok(());
        }
        let wanted = Size {
            cpu: self.max_cpu.unwrap_or(self.size.cpu),
            memory_mib: self.max_memory.unwrap_or(self.size.memory_mib),
            disk_gib: self.max_disk.unwrap_or(self.size.disk_gib),
        };
        require(wanted.cpu >= self.size.cpu, "max_cpu", "is less than the pool's cpu")?;
        require(wanted.memory_mib >= self.size.memory_mib, "max_memory", "is less than the pool's memory")?;
        require(wanted.disk_gib >= self.size.disk_gib, "max_disk", "is less than the pool's disk")?;
        // A limit that is left out allows what the others need.
        let needed = self
            .round_up(wanted)
            .ok_or_else(|| too_large(if wanted.cpu > 16384 { "max_cpu" } else { "max_memory" }))?;
        let instead = no_such_size("max_", needed);
        require(self.max_memory.is_none_or(|mib| mib == needed.memory_mib), "max_memory", &instead)?;
        require(self.max_cpu.is_none_or(|cpu| cpu == needed.cpu), "max_cpu", instead)?;
        self.max_size = Some(needed);
        Ok(())
    }

    /// Fargate has its table of sizes. On instances any size will do that ECS accepts and an instance can hold.
    fn check_instance_sizes(&self) -> Result<(), Problem> {
        for (key, cpu) in [("cpu", self.cpu), ("max_cpu", self.max_cpu)] {
            let in_range = cpu.is_none_or(|units| (128..=192 * 1024).contains(&units));
            require(in_range, key, "must be from 0.125 to 192 vCPUs")?;
        }
        for (key, memory) in [("memory", self.memory), ("max_memory", self.max_memory)] {
            require(memory.is_none_or(|mib| mib <= 4096 * 1024), key, "must be from 256MB to 4096GB")?;
        }
        Ok(())
    }

    fn check_timeouts(&self) -> Result<(), Problem> {
        let limits = self.limits();
        require(
            (seconds(4)..=minutes(30)).contains(&limits.boot()),
            "boot_timeout",
            "must be from 4s to 30m",
        )?;
        require((seconds(1)..=hours(12)).contains(&limits.idle()), "idle_timeout", "must be from 1s to 12h")?;
        require((seconds(1)..=hours(5 * 24)).contains(&limits.job()), "job_timeout", "must be from 1s to 5d")
    }

    fn resolve_warm_scope(&mut self, forge: &Forge) -> Result<(), Problem> {
        if self.warm_runners == 0 {
            return require(
                self.warm_schedule.is_none(),
                "warm_schedule",
                "has no effect without warm_runners",
            );
        }
        let served = self.served();
        let first = &served[0];
        self.warm_scope = match self.scope {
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
            self.warm_scope.is_some(),
            "warm_runners",
            format!(
                "a warm runner registers before any job says where, so it needs one scope that covers all that the pool serves: \
                 give the pool's `repos` a single repository, or set scope = \"organization\" with repos = [\"ORG/*\"]{or_instance}"
            ),
        )
    }
}
