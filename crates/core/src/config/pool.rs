//! A pool of runners, and which repositories, labels and sizes it serves.

use std::collections::BTreeMap;

use serde::Deserialize;
use wildmatch::WildMatch;

use super::repos::{Pattern, RepoList};
use super::{Schedule, values};
use crate::backend::Backend;
use crate::forge::Capabilities;
use crate::model::repo::{Repo, Scope};
use crate::model::runner::Limits;
use crate::model::size::Size;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Architecture {
    #[default]
    #[serde(rename = "x86_64", alias = "x64", alias = "amd64")]
    X86_64,
    #[serde(rename = "arm64", alias = "aarch64")]
    Arm64,
}

impl Architecture {
    /// The labels that are true of every runner with this architecture.
    pub(super) fn implied_labels(self) -> &'static [&'static str] {
        match self {
            Self::X86_64 => &["self-hosted", "linux", "x64", "x86_64", "amd64"],
            Self::Arm64 => &["self-hosted", "linux", "arm64", "aarch64"],
        }
    }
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
    /// Whether a push to `git_ref` starts a runner. `git_ref` is a full ref, such as `refs/heads/main`, and a pattern
    /// may be a full ref or a short name.
    pub fn matches(&self, git_ref: &str) -> bool {
        [("refs/heads/", &self.branches), ("refs/tags/", &self.tags)].iter().any(|(prefix, patterns)| {
            let mut patterns =
                patterns.iter().map(|pattern| WildMatch::new(pattern.trim_start_matches(prefix)));
            git_ref.strip_prefix(prefix).is_some_and(|name| patterns.any(|pattern| pattern.matches(name)))
        })
    }
}

/// A pool, with every default filled in. `pool_section` has the keys as they are written.
#[derive(Clone, Debug)]
pub struct Pool {
    pub name: String,
    pub forge: String,
    /// The labels that the config gives the pool.
    pub labels: Vec<String>,
    /// Every label that the pool's runners have: its own, and then those that are true of all its runners anyway.
    pub runner_labels: Vec<String>,
    pub scope: ScopeLevel,
    pub allow_public: bool,
    pub runner_group_id: Option<u64>,
    /// The pool's own `repos`, which includes everything unless it has an including pattern.
    pub(super) list: RepoList,
    pub(super) forge_list: RepoList,
    /// The pool's own `repos` as text for people to read, if the pool sets that key.
    pub written_repos: Option<String>,

    pub max_runners: u32,
    pub max_runners_per_repo: Option<u32>,
    /// Whether repositories take turns when the pool is full. Otherwise the oldest job goes first.
    pub fair_share: bool,
    pub limits: Limits,
    /// A job gets this size unless its labels ask for more.
    pub size: Size,
    /// Labels may ask for up to this size. It is `None` where size labels are off.
    pub max_size: Option<Size>,

    pub image: Option<String>,
    /// The image that the runner program is copied from.
    pub runner_image: Option<String>,
    /// The ARN of the secret that signs in to a private registry.
    pub image_credentials: Option<String>,
    /// The Ubuntu packages that a MicroVM pool's image has beyond the default ones.
    pub packages: Vec<String>,
    /// The file that a MicroVM pool's image is built from, relative to the config file.
    pub dockerfile: Option<String>,
    pub architecture: Architecture,
    pub task_role: Option<String>,
    pub environment: BTreeMap<String, String>,
    /// Variable names, with the ARN of the secret or parameter that fills each.
    pub secrets: BTreeMap<String, String>,
    pub backend: Backend,
    pub spot: bool,
    pub capacity_provider: Option<String>,
    /// Whether the capacity provider is of the Managed Instances kind, which ECS attaches to its cluster by itself.
    pub managed_instances: bool,
    pub docker: bool,

    pub warm_runners: u32,
    pub warm_schedule: Option<Schedule>,
    /// The scope at which warm runners register, if the pool keeps any.
    pub warm_scope: Option<Scope>,
    pub prewarm: Prewarm,
}

/// Whether `label` is one such as `self-hosted` or `linux`, which says nothing about which pool is meant.
pub fn is_generic_label(label: &str) -> bool {
    const GENERIC: [&str; 11] =
        ["", "self-hosted", "linux", "windows", "macos", "x64", "x86_64", "amd64", "arm", "arm64", "aarch64"];
    GENERIC.iter().any(|generic| generic.eq_ignore_ascii_case(label))
}

impl Pool {
    pub fn is_microvm(&self) -> bool {
        self.backend == Backend::Microvm
    }

    /// The variables that tell the start script of the pool's settings. `docs/runners.md` describes them.
    pub fn script_variables(&self, forge: &Capabilities) -> BTreeMap<&'static str, String> {
        /// This variable makes GitHub's runner print its diagnostic log, which holds each job's event and variables.
        const PRINT_LOG: &str = "ACTIONS_RUNNER_PRINT_LOG_TO_STDOUT";

        let limits = self.limits;
        // Where Muster can deregister an idle runner safely, the script's timer is only a backstop.
        let idle = if forge.protects_busy_runners { limits.idle_backstop() } else { limits.idle() };
        let mut variables = BTreeMap::from([
            ("MUSTER_RUNNER_KIND", forge.name.to_owned()),
            ("MUSTER_CONNECT_TIMEOUT", limits.boot().as_secs().to_string()),
            ("MUSTER_IDLE_TIMEOUT", idle.as_secs().to_string()),
            ("MUSTER_JOB_TIMEOUT", limits.job().as_secs().to_string()),
        ]);
        variables.extend(self.docker.then(|| ("MUSTER_DOCKER", "1".to_owned())));
        // The script drops `PRINT_LOG` unless it is told that the pool set it. An empty value does not count, because
        // it would leave the image's value in place.
        let prints_log = self.environment.get(PRINT_LOG).is_some_and(|value| !value.is_empty());
        variables.extend(prints_log.then(|| ("MUSTER_PRINT_LOG", "1".to_owned())));
        variables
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

    /// Whether the pool lists `label`, or the label is true of all its runners anyway.
    pub fn offers(&self, label: &str) -> bool {
        self.labels.iter().any(|own| own.eq_ignore_ascii_case(label)) || self.implies(label)
    }

    pub(super) fn implies(&self, label: &str) -> bool {
        self.architecture.implied_labels().iter().any(|own| own.eq_ignore_ascii_case(label))
    }
}
