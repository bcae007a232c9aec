//! Which pool serves a job, or why none does.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::config::{Config, Forge, Pool, is_generic_label};
use crate::model::repo::Repo;
use crate::model::size::{INCLUDED_DISK_GIB, Size};
use crate::text::nearest;

/// The most labels that GitHub lets a runner have.
const MAX_RUNNER_LABELS: usize = 100;
/// The most text that a job's labels may add to the record of its runner.
const MAX_EXTRA_LABEL_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub struct Route<'a> {
    pub pool: &'a Pool,
    pub size: Size,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(tag = "refusal", rename_all = "snake_case")]
pub enum Refusal {
    #[error("the repository is not listed in `repos`")]
    Unlisted,
    #[error("the repository is excluded by {exclusion:?} in the forge's `repos`")]
    Excluded { exclusion: String },
    #[error("the repository is not allowed in pool {pool}, whose `repos` {}", describe_exclusion(.exclusion))]
    NotInPool { pool: String, exclusion: Option<String> },
    #[error("the repository is public, and pool {pool} does not set allow_public")]
    Public { pool: String },
    #[error("the job asks for no label particular to a pool")]
    NoParticularLabel,
    #[error("no pool has the label {label:?}{}", describe_nearest(.nearest))]
    UnknownLabel { label: String, nearest: Option<String> },
    #[error("no single pool has all of the job's labels")]
    SplitLabels,
    #[error("the job asks for a size, but pool {pool} sets none of max_cpu, max_memory and max_disk")]
    SizesOff { pool: String },
    #[error("the job needs {wanted}, but pool {pool} allows at most {limit}")]
    TooLarge { pool: String, wanted: Size, limit: Size },
    #[error(
        "the job's labels are too many or too long: a runner has at most {MAX_RUNNER_LABELS}, and at most \
         {MAX_EXTRA_LABEL_BYTES} bytes of them beyond its pool's own"
    )]
    TooManyLabels,
}

fn describe_exclusion(exclusion: &Option<String>) -> String {
    exclusion.as_ref().map_or("does not list it".into(), |exclusion| format!("excludes it by {exclusion:?}"))
}

fn describe_nearest(nearest: &Option<String>) -> String {
    nearest.as_ref().map(|label| format!("; the nearest is {label:?}")).unwrap_or_default()
}

impl Refusal {
    /// Ranks a refusal by how far the pool was from serving the job. Of several pools' refusals, the nearest is the
    /// most useful to report.
    fn distance(&self) -> u8 {
        match self {
            Self::TooLarge { .. } => 0,
            Self::NotInPool { .. } => 2,
            _ => 1,
        }
    }
}

/// Refuses a repository that the forge's `repos` leaves out.
pub fn check_listed(forge: &Forge, repo: &Repo) -> Result<(), Refusal> {
    if forge.lists(repo) {
        return Ok(());
    }
    Err(forge.exclusion_of(repo).map_or(Refusal::Unlisted, |exclusion| Refusal::Excluded { exclusion }))
}

/// Chooses the pool and size for a job. Of the pools that could serve the job, the one with the smallest size wins.
pub fn route<'a>(
    config: &'a Config,
    forge: &Forge,
    repo: &Repo,
    public: bool,
    labels: &[String],
) -> Result<Route<'a>, Refusal> {
    check_listed(forge, repo)?;
    config
        .pools_of(forge)
        .filter(|pool| answers_to(pool, labels))
        .map(|pool| route_to(pool, repo, public, labels))
        .min_by_key(|routed| routed.as_ref().map(rank).map_err(Refusal::distance))
        .unwrap_or_else(|| Err(mismatch(config, forge, labels)))
}

/// A disk below what every container has does not make a pool the smaller one. Otherwise a pool of MicroVMs would draw
/// the jobs that ask for none of its further labels.
fn rank(route: &Route<'_>) -> (Size, usize) {
    (Size { disk_gib: route.size.disk_gib.max(INCLUDED_DISK_GIB), ..route.size }, route.pool.labels.len())
}

fn route_to<'a>(pool: &'a Pool, repo: &Repo, public: bool, labels: &[String]) -> Result<Route<'a>, Refusal> {
    if !pool.lists(repo) {
        return Err(Refusal::NotInPool { pool: pool.name.clone(), exclusion: pool.exclusion_of(repo) });
    }
    if !pool.admits(repo, public) {
        return Err(Refusal::Public { pool: pool.name.clone() });
    }
    if !labels_fit(pool, labels) {
        return Err(Refusal::TooManyLabels);
    }
    Ok(Route { pool, size: size_for(pool, labels)? })
}

/// Whether the job's labels fit on a runner. A runner carries its pool's labels and every other spelling that its job
/// uses, since Gitea's labels are case-sensitive.
fn labels_fit(pool: &Pool, labels: &[String]) -> bool {
    let own = &pool.runner_labels;
    let extra: BTreeSet<_> = labels.iter().filter(|label| !own.contains(label)).collect();
    own.len() + extra.len() <= MAX_RUNNER_LABELS
        && extra.iter().map(|label| label.len()).sum::<usize>() <= MAX_EXTRA_LABEL_BYTES
}

fn is_size_label(label: &str) -> bool {
    Size::default().raised_by(label).is_some()
}

fn answers_to(pool: &Pool, labels: &[String]) -> bool {
    labels.iter().all(|label| pool.offers(label) || is_size_label(label))
        && labels.iter().any(|label| !is_generic_label(label) && pool.offers(label))
}

/// Labels only raise the size, because any runner of the pool may be handed a job that counts on the pool's own size.
fn size_for(pool: &Pool, labels: &[String]) -> Result<Size, Refusal> {
    let asked = labels.iter().filter(|label| !pool.offers(label));
    let wanted = asked.fold(pool.size, |size, label| size.raised_by(label).unwrap_or(size));
    let wanted = pool.backend.round_up(wanted).unwrap_or(wanted);
    match pool.max_size {
        limit if wanted.fits(limit.unwrap_or(pool.size)) => Ok(wanted),
        Some(limit) => Err(Refusal::TooLarge { pool: pool.name.clone(), wanted, limit }),
        None => Err(Refusal::SizesOff { pool: pool.name.clone() }),
    }
}

fn mismatch(config: &Config, forge: &Forge, labels: &[String]) -> Refusal {
    let pools = config.pools_of(forge);
    let mut telling =
        labels.iter().filter(|label| !is_generic_label(label) && !is_size_label(label)).peekable();
    if telling.peek().is_none() {
        return Refusal::NoParticularLabel;
    }
    let unknown = |label: &&String| !is_size_label(label) && !pools.clone().any(|pool| pool.offers(label));
    let Some(label) = telling.find(unknown).or_else(|| labels.iter().find(unknown)) else {
        return Refusal::SplitLabels;
    };
    let offered =
        pools.clone().flat_map(|pool| &pool.labels).map(String::as_str).chain(["self-hosted", "linux"]);
    Refusal::UnknownLabel { label: label.clone(), nearest: nearest(label, offered).map(String::from) }
}
