//! Settings that work, but may surprise.

use url::{Host, Url};

use super::overlap::Overlap;
use super::{Config, Forge, Pool};

impl Config {
    /// What `muster check` points out about a valid config.
    pub fn warnings(&self) -> Vec<String> {
        let of_forges = self.forges.values().flat_map(|forge| self.forge_warnings(forge));
        let of_pools = self.pools.values().flat_map(pool_warnings);
        let of_pairs = self.overlaps().map(|Overlap { first, second, label }| {
            format!(
                "pools {} and {} overlap: a job that asks only for {label:?} can take a runner of either, \
                 which costs a spare runner and delays the job that it was for; give each pool labels of \
                 its own",
                first.name, second.name
            )
        });
        let of_instances = self.pools_beside_docker().map(|(pool, other)| {
            format!(
                "pools {} and {} share a capacity provider, so a privileged job of the first can take over \
                 the jobs of the second; give each pool a provider of its own",
                pool.name, other.name
            )
        });
        let bypasses_vpc =
            self.has_microvms() && self.stack.vpc.is_some() && !self.routes_microvms_through_vpc();
        let of_network = bypasses_vpc.then(|| {
            "MicroVMs reach the internet directly and cannot reach stack.vpc; to route them through it, use \
             subnets with a NAT and set stack.public_ip = false"
                .to_owned()
        });
        of_forges.chain(of_pools).chain(of_pairs).chain(of_instances).chain(of_network).collect()
    }

    fn forge_warnings(&self, forge: &Forge) -> Vec<String> {
        let name = &forge.name;
        let mut warnings = Vec::new();
        if self.pools_of(forge).next().is_none() {
            warnings.push(format!("forge {name} has no pool, so none of its jobs will run"));
        }
        if forge.url.starts_with("http:") && !is_loopback(&forge.url) {
            warnings.push(format!("forge {name} is reached without TLS, so its token travels in clear"));
        }
        let has_wildcard_owner = |pool: &Pool| pool.served().iter().any(|repos| repos.owner().contains('*'));
        if forge.url == "https://github.com" && self.pools_of(forge).any(has_wildcard_owner) {
            warnings.push(format!(
                "forge {name} serves owners by wildcard, so if its App is public, anybody who installs it \
                 gets runners; name each owner in `repos`"
            ));
        }
        for exclusion in forge.list.excluded.iter().filter(|exclusion| !forge.list.includes_any(exclusion)) {
            warnings.push(format!(
                "forge {name} excludes \"{exclusion}\", which matches nothing that it lists; check the \
                 spelling"
            ));
        }
        warnings
    }
}

fn pool_warnings(pool: &Pool) -> Vec<String> {
    let name = &pool.name;
    let mut warnings = Vec::new();
    if (pool.task_role.is_some() || !pool.secrets.is_empty())
        && let Some(wildcard) = pool.served().iter().find(|pattern| pattern.as_repo().is_none())
    {
        warnings.push(format!(
            "pool {name} has a task_role or secrets, which the jobs of every repository that matches the \
             wildcard \"{wildcard}\" can use; name the repositories in the pool's `repos`"
        ));
    }
    if pool.docker && !pool.is_microvm() && pool.image.is_none() {
        warnings.push(format!(
            "pool {name} starts a Docker daemon, which the default image is not equipped for; \
             set `image` to one that is (docs/docker.md)"
        ));
    }
    warnings
}

fn is_loopback(url: &str) -> bool {
    Url::parse(url).is_ok_and(|url| match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    })
}
