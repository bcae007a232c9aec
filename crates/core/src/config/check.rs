//! Checks that refuse settings which cannot work.

use std::collections::BTreeSet;

use super::error::{Problem, require};
use super::overlap::Overlap;
use super::repos::Pattern;
use super::{Config, ConfigFile, Forge, Pool, ScopeLevel, Stack, images, is_generic_label, microvm};
use crate::backend::Backend;
use crate::model::spend::MAX_AMOUNT;

/// A pool's cap is limited, because every live runner is a record that each pass reads.
const MAX_RUNNERS: u32 = 10_000;

pub(super) const NEEDS_REPOSITORY_SCOPE: &str =
    "needs repository scope: in a wider one the forge chooses whose job a runner takes";

pub(super) fn made_of(text: &str, longest: usize, extra: &str) -> bool {
    (1..=longest).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c))
}

/// Checks the name of a forge or pool, and returns it in lower case. Names go into URLs, resource names and variable
/// names.
pub(super) fn name(name: &str) -> Result<String, Problem> {
    require(
        made_of(name, 32, "-_") && name.starts_with(|c: char| c.is_ascii_alphanumeric()),
        "",
        "a name is up to 32 letters, digits, `-` and `_`, and starts with a letter or digit",
    )?;
    Ok(name.to_ascii_lowercase())
}

pub(super) fn sections(config: &ConfigFile) -> Result<(), Problem> {
    require(!config.forges.is_empty(), "forges", "add a [forges.NAME] section, or start with `muster init`")?;
    require(
        !config.pools.is_empty(),
        "pools",
        "add a [pools.NAME] section with the labels that jobs will ask for",
    )?;
    distinct("forges", config.forges.keys())?;
    distinct("pools", config.pools.keys())?;
    require(
        config.spend.daily_limit.is_none_or(|limit| limit > 0.0 && limit <= MAX_AMOUNT),
        "spend.daily_limit",
        format!("must be above zero and at most {MAX_AMOUNT}; to stop launching, use `muster pause`"),
    )?;
    for (name, price, most) in config.spend.prices.with_maximums() {
        let key = format!("spend.prices.{name}");
        require((0.0..=most).contains(&price), &key, format!("must be from 0 to {most}"))?;
    }
    Ok(())
}

/// Refuses names that differ only in case or punctuation, since resource and variable names drop both.
fn distinct<'a>(section: &str, names: impl Iterator<Item = &'a String>) -> Result<(), Problem> {
    let mut seen = BTreeSet::new();
    for name in names {
        let fresh = seen.insert(name.to_ascii_lowercase().replace(['-', '_'], ""));
        require(fresh, "", "differs from another name only in case or punctuation; rename one")
            .map_err(|problem| problem.under(section, name))?;
    }
    Ok(())
}

pub(super) fn stack(stack: &Stack) -> Result<(), Problem> {
    let ids =
        |ids: &[String], prefix: &str| ids.iter().all(|id| id.starts_with(prefix) && made_of(id, 64, "-"));
    require(
        made_of(&stack.name, 40, "-") && stack.name.starts_with(|c: char| c.is_ascii_alphabetic()),
        "stack.name",
        "a stack name is up to 40 letters, digits and `-`, and starts with a letter",
    )?;
    require(
        stack
            .region
            .as_ref()
            .is_none_or(|region| made_of(region, 32, "-") && *region == region.to_lowercase()),
        "stack.region",
        "write it like \"eu-west-1\"",
    )?;
    require(ids(stack.vpc.as_slice(), "vpc-"), "stack.vpc", "give the VPC's id, such as \"vpc-0abc123\"")?;
    for (key, values, prefix, most) in [
        ("stack.subnets", &stack.subnets, "subnet-", 16),
        ("stack.function_subnets", &stack.function_subnets, "subnet-", 16),
        ("stack.security_groups", &stack.security_groups, "sg-", 5),
    ] {
        require(
            ids(values, prefix) && values.len() <= most,
            key,
            format!("give up to {most} ids that start with {prefix:?}"),
        )?;
        require(
            values.is_empty() || stack.vpc.is_some(),
            key,
            "set `vpc` too, to the VPC that these are in",
        )?;
    }
    require(
        stack.vpc.is_none() || !stack.subnets.is_empty(),
        "stack.vpc",
        "set `subnets` too, to where runners should start",
    )?;
    require(
        stack.public_ip || stack.vpc.is_some(),
        "stack.public_ip",
        "the stack's own VPC has no NAT, so runners need a public address; bring a VPC to do without",
    )?;
    require(
        stack.alarm_topic.as_ref().is_none_or(|arn| is_arn(arn, "sns")),
        "stack.alarm_topic",
        "give the ARN of an SNS topic",
    )?;
    const RETENTIONS: [u32; 14] = [1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545];
    require(
        RETENTIONS.contains(&stack.log_retention_days),
        "stack.log_retention_days",
        format!("CloudWatch offers {RETENTIONS:?}"),
    )
}

pub(super) fn is_arn(text: &str, service: &str) -> bool {
    let parts: Vec<_> = text.splitn(6, ':').collect();
    matches!(parts[..], ["arn", _, named, _, _, _] if named == service) && made_of(text, 2048, ":/_+=,.@-!")
}

pub(super) fn pool(pool: &Pool, forge: &Forge) -> Result<(), Problem> {
    require(
        pool.labels.iter().any(|label| !is_generic_label(label)),
        "labels",
        "add a label particular to this pool, such as \"fargate\"; self-hosted, OS and architecture alone \
         match no job",
    )?;
    require(pool.labels.len() <= 50, "labels", "a pool has at most 50 labels")?;
    for label in &pool.labels {
        require(
            made_of(label, 100, "-_.+=/@"),
            "labels",
            format!(
                "{label:?} is not a label: use letters, digits and - _ . + = / @, with each label in its \
                 own quotes"
            ),
        )?;
        require(
            !is_generic_label(label) || pool.implies(label),
            "labels",
            format!(
                "{label:?} would draw jobs that these runners cannot run: they are Linux, and x86_64 unless \
                 architecture = \"arm64\""
            ),
        )?;
    }
    require(
        (1..=MAX_RUNNERS).contains(&pool.max_runners),
        "max_runners",
        format!("must be at least 1 and at most {MAX_RUNNERS}; to stop launching, use `muster pause`"),
    )?;
    require(
        pool.max_runners_per_repo.is_none_or(|cap| (1..=MAX_RUNNERS).contains(&cap)),
        "max_runners_per_repo",
        format!("must be at least 1 and at most {MAX_RUNNERS}"),
    )?;
    require(
        pool.runner_group_id.is_none_or(|id| (1..=u32::MAX.into()).contains(&id)),
        "runner_group_id",
        format!("must be from 1 to {}; it is the number in the address of the group's page", u32::MAX),
    )?;
    require(
        pool.warm_runners <= pool.max_runners,
        "warm_runners",
        "warm runners count toward max_runners; raise that too",
    )?;
    require(
        forge.capabilities().protects_busy_runners
            || pool.max_size.is_none()
            || pool.warm_runners < pool.max_runners,
        "warm_runners",
        "Gitea's idle runners cannot be retired early, so keep this below max_runners to leave a place for \
         jobs that ask for a size",
    )?;
    scope(pool, forge)?;
    if pool.is_microvm() {
        microvm::check(pool)?;
    }
    images::check(pool, forge)?;
    task(pool)
}

fn scope(pool: &Pool, forge: &Forge) -> Result<(), Problem> {
    match pool.scope {
        ScopeLevel::Repository => {}
        ScopeLevel::Organization => {
            for pattern in pool.served() {
                serves_whole_scope(pool, forge, &Pattern::all_of(pattern.owner()))?;
            }
        }
        ScopeLevel::Instance => {
            require(
                forge.capabilities().has_instance_scope,
                "scope",
                "only Gitea has instance scope; use \"organization\"",
            )?;
            serves_whole_scope(pool, forge, &Pattern::all_of("*"))?;
        }
    }
    let narrow = pool.scope == ScopeLevel::Repository;
    require(narrow || pool.max_runners_per_repo.is_none(), "max_runners_per_repo", NEEDS_REPOSITORY_SCOPE)?;
    require(
        pool.runner_group_id.is_none() || (forge.capabilities().has_runner_groups && !narrow),
        "runner_group_id",
        "runner groups exist only on GitHub, with scope = \"organization\"",
    )
}

/// The forge gives a runner any job within its scope, so neither list may leave out a repository in `reach`.
fn serves_whole_scope(pool: &Pool, forge: &Forge, reach: &Pattern) -> Result<(), Problem> {
    let cause = match pool.scope {
        ScopeLevel::Instance => "an instance's runners serve every repository",
        _ => "an organisation's runners serve all its repositories",
    };
    // Excluding a whole organisation is harmless, because no runner then registers with it.
    let is_harmless = |exclusion: &Pattern| {
        pool.scope == ScopeLevel::Organization && exclusion.covers(&Pattern::all_of(exclusion.owner()))
    };
    for (whose, list) in [(format!("forge {}", forge.name), &forge.list), ("this pool".into(), &pool.list)] {
        require(
            list.includes_all(reach),
            "scope",
            format!(
                "{cause}, but {whose} lists only some; list \"{reach}\" in its `repos` or remove this key"
            ),
        )?;
        let mut exclusions = list.excluded.iter().filter(|exclusion| !is_harmless(exclusion));
        if let Some(exclusion) = exclusions.find(|exclusion| exclusion.intersect(reach).is_some()) {
            let message =
                format!("{cause}, but {whose} excludes \"{exclusion}\"; remove that exclusion or this key");
            return Err(Problem::at("scope", message));
        }
    }
    Ok(())
}

fn task(pool: &Pool) -> Result<(), Problem> {
    let fargate = pool.backend == Backend::Fargate;
    require(
        !(pool.docker && fargate),
        "docker",
        "Fargate cannot run a Docker daemon; remove `compute`, and the pool runs on MicroVMs (docs/docker.md)",
    )?;
    require(
        fargate || !pool.spot,
        "spot",
        "applies to Fargate only; choose Spot instances in the capacity provider",
    )?;
    if let Some(provider) = &pool.capacity_provider {
        require(
            made_of(provider, 255, "-_"),
            "capacity_provider",
            "give the provider's name, of letters, digits, `-` and `_`",
        )?;
        require(
            !provider.to_ascii_uppercase().starts_with("FARGATE"),
            "capacity_provider",
            "leave this out for Fargate, and set spot = true for Fargate Spot",
        )?;
    }
    require(
        !pool.managed_instances || pool.backend == Backend::Instances,
        "managed_instances",
        "set capacity_provider too, to the Managed Instances provider's name",
    )?;
    require(
        pool.task_role.as_ref().is_none_or(|arn| is_arn(arn, "iam")),
        "task_role",
        "give the ARN of an IAM role",
    )?;
    for (section, variables) in [("environment", &pool.environment), ("secrets", &pool.secrets)] {
        for name in variables.keys() {
            let key = format!("{section}.{name}");
            require(
                made_of(name, 255, "_") && !name.starts_with(|c: char| c.is_ascii_digit()),
                &key,
                "a variable's name is letters, digits and `_`, and starts with no digit",
            )?;
            require(
                !name.starts_with("MUSTER_"),
                &key,
                "names that start with MUSTER_ belong to the start script",
            )?;
        }
    }
    for (name, arn) in &pool.secrets {
        let key = format!("secrets.{name}");
        require(
            is_arn(arn, "secretsmanager") || is_arn(arn, "ssm"),
            &key,
            "give the ARN of a Secrets Manager secret or SSM parameter, never the value",
        )?;
        require(!pool.environment.contains_key(name), &key, "is also set in `environment`; keep one")?;
    }
    Ok(())
}

/// Pools that the same job can ask for must be interchangeable, and must belong to the same forge.
pub(super) fn overlaps(config: &Config) -> Result<(), Problem> {
    for overlap in config.overlaps() {
        let Overlap { first, second, label } = overlap;
        let cause = if first.forge != second.forge {
            format!(
                "forges {} and {} are the same server, so a job that asks for it would get two runners",
                first.forge, second.forge
            )
        } else if first.architecture != second.architecture {
            "the two differ in architecture, so the forge could run a job on the wrong one".into()
        } else if first.task_role != second.task_role || first.secrets != second.secrets {
            "the two differ in task_role or secrets, so a job could be handed the other pool's".into()
        } else {
            continue;
        };
        let message = format!(
            "pool {} has the label {label:?} too, and {cause}; give each pool labels of its own, or `repos` \
             of its own",
            first.name
        );
        return Err(Problem::at("labels", message).under("pools", &second.name));
    }
    Ok(())
}

/// A privileged job can take over its instance, where it finds the roles and the secrets of the other tasks.
pub(super) fn privileged_pools(config: &Config) -> Result<(), Problem> {
    for (pool, other) in config.pools_beside_docker().filter(|(pool, other)| !other.admits_all_that(pool)) {
        let has_secret = |arn| pool.secrets.values().any(|own| own == arn);
        let grant = if !other.secrets.values().all(has_secret) {
            "secrets"
        } else if other.task_role.is_some() && other.task_role != pool.task_role {
            "task_role"
        } else if other.image_credentials.is_some() && other.image_credentials != pool.image_credentials {
            "image_credentials"
        } else {
            continue;
        };
        let message = format!(
            "a privileged job can take over its instance and use the {grant} of pool {}, which does not \
             serve all of this pool's repositories; narrow this pool's `repos`, or give each pool a capacity \
             provider of its own",
            other.name
        );
        return Err(Problem::at("docker", message).under("pools", &pool.name));
    }
    Ok(())
}
