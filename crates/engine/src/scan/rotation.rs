//! Which repositories a pass visits, and how closely.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_core::config::{Forge, ForgeKind};
use muster_core::repo::Repo;
use muster_core::time::{Time, minutes};

use super::memory::{Memory, RepoMemory};

/// The rotation's aim, where the allowance lets it.
const ROTATION: Duration = minutes(5);
pub(super) const FULL_ROTATION: Duration = minutes(30);
/// So few repositories are cheap enough to visit in full on every pass.
pub(super) const FEW: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Depth {
    /// The newest runs, and those already known.
    Newest,
    /// Also every queued and in-progress run, which finds reruns of old ones.
    Common,
    /// Also the rarer live statuses, and the runner list.
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Complete,
    Failed,
    /// Out of allowance or time. It keeps its place in the rotation.
    Postponed,
}

/// Active repositories alternate with the rotation, so that neither starves the other when calls run short.
pub(super) fn itinerary(memory: &Memory, forge: &Forge, now: Time) -> Vec<(Repo, Depth)> {
    let count = memory.repos.len();
    let longest_ago = |time: fn(&RepoMemory) -> Time| {
        let mut repos: Vec<_> = memory.repos.iter().collect();
        repos.sort_by_key(|(_, remembered)| time(remembered));
        repos
    };

    let overdue = memory
        .repos
        .values()
        .filter(|repo| repo.tried_at + ROTATION <= now + forge.scan_interval() / 2)
        .count();
    // Gitea has no allowance to spare, and without webhooks the scan is all there is.
    let period =
        if forge.kind == ForgeKind::Gitea || !forge.webhooks { forge.scan_interval() } else { ROTATION };
    let share = (count as f64 * forge.scan_interval().div_duration_f64(period)).ceil() as usize;
    let mut rotation = longest_ago(|repo| repo.tried_at);
    rotation.truncate(share.max(overdue).max(FEW));

    // Full visits are spread evenly, so that they keep their share when the pass is cut short.
    let visits_per_full_one = if count <= FEW { 1 } else { FULL_ROTATION.div_duration_f64(period) as usize };
    let in_full = rotation
        .chunks(visits_per_full_one)
        .filter_map(|group| group.iter().min_by_key(|(_, remembered)| remembered.fully_tried_at));
    let mut depths: BTreeMap<_, _> = rotation.iter().map(|(repo, _)| (*repo, Depth::Common)).collect();
    depths.extend(in_full.map(|(repo, _)| (*repo, Depth::Full)));

    let mut active = longest_ago(|repo| repo.glanced_at)
        .into_iter()
        .filter(|(_, remembered)| remembered.active_until > now);
    let mut rotation = rotation.into_iter();
    let mut itinerary = Vec::new();
    let mut planned = std::collections::BTreeSet::new();
    loop {
        let next = [active.next(), active.next(), rotation.next()];
        if next.iter().all(Option::is_none) {
            return itinerary;
        }
        for (repo, _) in next.into_iter().flatten().filter(|(repo, _)| planned.insert(*repo)) {
            itinerary.push((repo.clone(), depths.get(repo).copied().unwrap_or(Depth::Newest)));
        }
    }
}
