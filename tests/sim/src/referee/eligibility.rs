//! Decides which jobs are owed a runner, and in which pool. The referee has its own rule, and reads `repos`
//! from the config's text, so that it does not repeat a mistake in Muster's routing.

use muster_core::config::{Architecture, Config, Pool};
use muster_core::model::size::Size;
use muster_sandbox::forge::Repo;
use wildmatch::WildMatch;

/// The patterns of one `repos` key in the config.
#[derive(Clone, Default)]
struct RepoList {
    included: Vec<WildMatch>,
    excluded: Vec<WildMatch>,
}

impl RepoList {
    fn read(document: &toml::Table, section: &str, name: &str) -> Self {
        let written = match document[section][name].get("repos") {
            Some(toml::Value::Array(entries)) => entries.iter().filter_map(toml::Value::as_str).collect(),
            Some(toml::Value::String(entry)) => vec![entry.as_str()],
            _ => Vec::new(),
        };
        let mut list = Self::default();
        for entry in written {
            match entry.strip_prefix('!') {
                Some(pattern) => list.excluded.push(WildMatch::new_case_insensitive(pattern)),
                None => list.included.push(WildMatch::new_case_insensitive(entry)),
            }
        }
        list
    }

    fn contains(&self, name: &str) -> bool {
        let any_matches = |patterns: &[WildMatch]| patterns.iter().any(|pattern| pattern.matches(name));
        (self.included.is_empty() || any_matches(&self.included)) && !any_matches(&self.excluded)
    }
}

#[derive(Clone)]
pub(super) struct PoolRule {
    pub pool: Pool,
    pub site: usize,
    forge_repos: RepoList,
    pool_repos: RepoList,
}

impl PoolRule {
    pub fn allows(&self, repo: &Repo) -> bool {
        !repo.removed
            && (repo.private || self.pool.allow_public)
            && self.forge_repos.contains(&repo.full_name)
            && self.pool_repos.contains(&repo.full_name)
    }

    pub fn offers(&self, label: &str) -> bool {
        self.lists_label(label) || self.implies_label(label)
    }

    fn lists_label(&self, label: &str) -> bool {
        self.pool.labels.iter().any(|own| own.eq_ignore_ascii_case(label))
    }

    fn implies_label(&self, label: &str) -> bool {
        let architecture: &[&str] = match self.pool.architecture {
            Architecture::X86_64 => &["x64", "x86_64", "amd64"],
            Architecture::Arm64 => &["arm64", "aarch64"],
        };
        ["self-hosted", "linux"].iter().chain(architecture).any(|own| own.eq_ignore_ascii_case(label))
    }

    /// Returns the size that a job with these labels gets in this pool, if the pool takes the job.
    fn size_for(&self, labels: &[String]) -> Option<Size> {
        if !labels.iter().any(|label| self.lists_label(label) && !self.implies_label(label)) {
            return None;
        }
        let mut size_labels = labels.iter().filter(|label| !self.offers(label));
        let wanted = size_labels.try_fold(self.pool.size, |size, label| size.raised_by(label))?;
        self.pool
            .backend
            .round_up(wanted)
            .filter(|size| size.fits(self.pool.max_size.unwrap_or(self.pool.size)))
    }
}

#[derive(Default)]
pub(crate) struct Rules {
    pub(super) pools: Vec<PoolRule>,
}

impl Rules {
    /// Builds the rules from `config` and the `text` that it was parsed from.
    pub fn new(config: &Config, text: &str) -> Self {
        let document: toml::Table = text.parse().expect("the config has been parsed before");
        let rule = |pool: &Pool| PoolRule {
            site: config.forges.keys().position(|name| *name == pool.forge).expect("a pool's forge exists"),
            forge_repos: RepoList::read(&document, "forges", &pool.forge),
            pool_repos: RepoList::read(&document, "pools", &pool.name),
            pool: pool.clone(),
        };
        Self { pools: config.pools.values().map(rule).collect() }
    }

    /// Returns the position of the smallest pool that allows the repository and has the labels. Disks of up to
    /// 20 GB count alike.
    pub(super) fn pool_for(&self, site: usize, repo: &Repo, labels: &[String]) -> Option<usize> {
        let candidates = self.pools.iter().enumerate().filter(|(_, rule)| rule.site == site);
        let ranked = candidates.filter_map(|(position, rule)| {
            let size = rule.size_for(labels).filter(|_| rule.allows(repo))?;
            let size = Size { disk_gib: size.disk_gib.max(20), ..size };
            Some((size, rule.pool.labels.len(), position))
        });
        ranked.min().map(|(.., position)| position)
    }
}
