//! The names of images, which tell one stack's and one forge's from all others.

use muster_core::config::Config;
use muster_core::text::fingerprint;
use muster_core::time::Time;

use crate::Deployment;

/// Makes and recognises the names of one forge's images. A name has at most 64 characters, and the stack's policies
/// allow those that start with the stack's name and `_`, which no stack's name holds.
pub(crate) struct ImageNames {
    deployment: String,
    pub stack_prefix: String,
    own_prefix: String,
    prefixes_of_other_forges: Vec<String>,
}

impl ImageNames {
    pub fn new(deployment: &Deployment, config: &Config, forge: &str) -> Self {
        let stack_prefix = format!("{}_", deployment.stack);
        let prefix = |forge: &str| format!("{stack_prefix}{}_", fingerprint(forge, 4));
        Self {
            deployment: deployment.id.clone(),
            own_prefix: prefix(forge),
            prefixes_of_other_forges: config
                .forges
                .keys()
                .filter(|name| *name != forge)
                .map(|name| prefix(name))
                .collect(),
            stack_prefix,
        }
    }

    /// Returns a name that no other build has had. AWS would take a repeated one for a retry of the earlier build.
    pub fn name(&self, pool: &str, now: Time) -> String {
        format!("{}{}", self.own_prefix, fingerprint(format!("{}\n{pool}\n{}", self.deployment, now.0), 6))
    }

    /// Whether the image is one that a forge of this stack made.
    pub fn is_of_stack(&self, name: &str) -> bool {
        let is_hex =
            |part: &str, length| part.len() == length && part.bytes().all(|byte| byte.is_ascii_hexdigit());
        let parts = name.strip_prefix(&self.stack_prefix).and_then(|rest| rest.split_once('_'));
        parts.is_some_and(|(forge, build)| is_hex(forge, 8) && is_hex(build, 12))
    }

    /// Whether the image is this forge's, or that of a forge which is no longer in the config.
    pub fn is_in_our_care(&self, name: &str) -> bool {
        self.is_of_stack(name) && !self.prefixes_of_other_forges.iter().any(|prefix| name.starts_with(prefix))
    }

    pub fn is_own(&self, name: &str) -> bool {
        name.starts_with(&self.own_prefix)
    }
}
