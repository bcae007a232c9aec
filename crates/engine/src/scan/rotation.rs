//! What a pass does, and in which order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use muster_core::config::Forge;
use muster_core::forge::JobListing;
use muster_core::model::repo::{Scope, ScopeId};
use muster_core::time::{Time, minutes, seconds};
use muster_core::timing::{FULL_ROTATION, ROTATION};

use super::inventory::{RepoMemory, SourceMemory};
use super::memory::Memory;
use super::turn::{ScanPass, WorkState};
use crate::forge::{LIVE_RUN_STATUSES, Source};

const DISCOVER_EVERY: Duration = minutes(4);
/// Some searches begin with a refused call, which counts toward the rate limit, so they are repeated less often.
const MIN_INDIRECT_PERIOD: Duration = seconds(30);
/// The longest back-off is one rotation, so that a repository that has recovered waits no longer than a quiet one.
pub(super) const MAX_BACKOFF: Duration = ROTATION;
/// The longest back-off for the lists that many repositories depend on.
const MAX_SHARED_BACKOFF: Duration = minutes(1);

/// With no more repositories than this, it is cheap enough to visit them all in full on every pass.
const MAX_REPOS_ALWAYS_VISITED: usize = 10;
/// With fewer repositories than this, searching a source takes one conditional call.
const REPOS_PER_PAGE: usize = 100;

/// A piece of a scan's work. Each piece takes its turns, fails and backs off independently of the others.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Work {
    Search(Source),
    /// Asks what a repository is called now.
    LookUp(ScopeId),
    Jobs(ScopeId),
    Runners(ScopeId),
    WideJobs(Scope),
    WideRunners(Scope),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Depth {
    /// The visit reads the newest runs, and the runs that are already known.
    Newest,
    /// The visit also lists every queued and in-progress run, which finds reruns of old ones.
    Common,
    /// The visit also lists the runs that have the rarer live statuses.
    Full,
}

impl Depth {
    /// How many of [`LIVE_RUN_STATUSES`] are listed.
    pub fn statuses(self) -> usize {
        match self {
            Self::Newest => 0,
            Self::Common => 2,
            Self::Full => LIVE_RUN_STATUSES.len(),
        }
    }
}

#[derive(Clone, Copy)]
enum Line {
    Active,
    Rotation,
    Runners,
    Failing,
}

/// The order in which the four queues of work are served, so that none starves another when calls run short.
const LINES: [Line; 20] = {
    use Line::{Active as A, Failing, Rotation as R, Runners};
    [A, A, R, A, A, R, A, A, R, Runners, A, A, R, A, A, R, A, A, R, Failing]
};

/// Returns the searches and look-ups that are due, which find out which repositories there are.
pub(super) fn discovery(memory: &Memory, pass: ScanPass) -> Vec<Work> {
    // Discovery comes before all other work, so it skips every other pass when calls are short. It could otherwise
    // take the calls of every pass.
    if memory.ran_short && pass.number.is_multiple_of(2) {
        return Vec::new();
    }
    let inventory = &memory.inventory;
    let is_cheap =
        inventory.repos.len() < REPOS_PER_PAGE && inventory.sources.len() <= MAX_REPOS_ALWAYS_VISITED;
    let period = match (is_cheap, memory.ran_short) {
        (true, false) => seconds(0),
        (true, true) => DISCOVER_EVERY.min(pass.interval * 10),
        (false, _) => DISCOVER_EVERY,
    };
    let is_due = |known: &SourceMemory| {
        let period = if known.is_indirect { period.max(MIN_INDIRECT_PERIOD) } else { period };
        known.turn.is_due(pass, period, MAX_SHARED_BACKOFF)
    };
    let mut sources: Vec<_> = inventory.sources.iter().filter(|(_, known)| is_due(known)).collect();
    sources.sort_by_key(|(_, known)| (known.turn.is_failing(), known.turn.tried_at));
    let doubtful = inventory.repos.iter().filter(|(_, repo)| repo.needs_lookup);
    let searches = sources.into_iter().map(|(source, _)| Work::Search(source.clone()));
    searches.chain(doubtful.map(|(key, _)| Work::LookUp(*key))).collect()
}

/// Returns the scopes whose jobs are listed as a whole, to save calls: the instance, and the organisations while the
/// instance's list cannot be read.
fn wide_lists(memory: &Memory, forge: &Forge) -> Vec<Scope> {
    if forge.capabilities().job_listing == JobListing::ByRun {
        return Vec::new();
    }
    let mut repos_of: BTreeMap<&str, usize> = BTreeMap::new();
    for repo in memory.inventory.listed() {
        *repos_of.entry(repo.name.owner()).or_default() += 1;
    }
    let instance = (repos_of.len() > 1).then_some(Scope::Instance);
    if instance.is_some() && is_readable(memory, &Scope::Instance) {
        return vec![Scope::Instance];
    }
    let orgs = repos_of.into_iter().filter(|(_, repos)| *repos > 1);
    instance.into_iter().chain(orgs.map(|(owner, _)| Scope::Org(owner.into()))).collect()
}

fn is_readable(memory: &Memory, scope: &Scope) -> bool {
    memory.wide_scopes.get(&scope.path()).is_none_or(|known| !known.is_denied && !known.jobs.is_failing())
}

pub(super) fn wide_listings(memory: &Memory, forge: &Forge, pass: ScanPass) -> Vec<Work> {
    let is_due = |scope: &Scope| {
        memory.wide_scopes.get(&scope.path()).is_none_or(|known| {
            let period = if known.is_denied { FULL_ROTATION } else { seconds(0) };
            known.jobs.is_due(pass, period, MAX_SHARED_BACKOFF)
        })
    };
    wide_lists(memory, forge).into_iter().filter(is_due).map(Work::WideJobs).collect()
}

/// Returns the pass's visits to repositories and its clean-ups, in order. `runner_lists` are all the lists of runners
/// that there are.
pub(super) fn itinerary(
    memory: &Memory,
    forge: &Forge,
    runner_lists: Vec<Work>,
    pass: ScanPass,
) -> VecDeque<(Work, Depth)> {
    let mut covered = wide_lists(memory, forge);
    covered.retain(|scope| is_readable(memory, scope));
    let repos = memory.inventory.repos.iter().map(|(key, repo)| (*key, repo));
    let (mut behind, others): (Vec<_>, Vec<_>) = repos
        .filter(|(_, repo)| !covered.iter().any(|scope| scope.contains(&repo.name)))
        .partition(|(_, repo)| repo.jobs.is_behind);
    let (failing, healthy): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|(_, repo)| repo.jobs.is_failing());
    let has_few = memory.inventory.repos.len() <= MAX_REPOS_ALWAYS_VISITED && !memory.ran_short;

    let overdue = overdue_visits(&healthy, pass);
    let rotation = rotation(healthy.clone(), forge, has_few, pass);
    let depths: BTreeMap<_, _> = rotation.iter().cloned().collect();
    let is_active = |repo: &RepoMemory| repo.active_until > pass.began_at || repo.jobs.unfinished;
    let mut active: Vec<_> = healthy.into_iter().filter(|(_, repo)| is_active(repo)).collect();
    active.sort_by_key(|(_, repo)| repo.jobs.tried_at);
    let active = active.into_iter().map(|(key, _)| Work::Jobs(key));

    let mut retries: Vec<_> =
        failing.into_iter().filter(|(_, repo)| repo.jobs.is_due(pass, ROTATION, MAX_BACKOFF)).collect();
    retries.sort_by_key(|(_, repo)| (!is_active(repo), repo.jobs.tried_at));
    let (due_lists, failing_lists) = runner_lists_due(memory, runner_lists, pass);
    let retries = retries.into_iter().map(|(key, _)| Work::Jobs(key)).chain(failing_lists);

    let mut lines = [
        active.map(|work| (work.clone(), depths.get(&work).copied().unwrap_or(Depth::Newest))).collect(),
        rotation.into(),
        due_lists.into_iter().map(|work| (work, Depth::Full)).collect(),
        retries.map(|work| (work, Depth::Common)).collect(),
    ];
    if !behind.is_empty() {
        // After an outage any repository may have jobs, and one call finds nearly all of them. Until each has had
        // that call, the rotation has the larger share.
        behind.sort_by_key(|(_, repo)| (!is_active(repo), repo.jobs.tried_at));
        let depth = if has_few { Depth::Full } else { Depth::Newest };
        let rotation: &mut VecDeque<_> = &mut lines[Line::Rotation as usize];
        behind.into_iter().rev().for_each(|(key, _)| rotation.push_front((Work::Jobs(key), depth)));
        lines.swap(Line::Active as usize, Line::Rotation as usize);
    }
    interleave(overdue, lines, pass)
}

/// Returns the visits that come first while launches leave the scan few calls. One call for each repository that has
/// gone a whole rotation unread finds nearly every job, at a third of the cost of the rotation's visits.
fn overdue_visits(repos: &[(ScopeId, &RepoMemory)], pass: ScanPass) -> VecDeque<(Work, Depth)> {
    let mut overdue: Vec<_> = repos.iter().filter(|(_, repo)| is_overdue(repo.jobs.tried_at, pass)).collect();
    overdue.sort_by_key(|(_, repo)| repo.jobs.tried_at);
    overdue
        .into_iter()
        .take(pass.calls_for_overdue)
        .map(|(key, _)| (Work::Jobs(*key), Depth::Newest))
        .collect()
}

fn is_overdue(visited_at: Time, pass: ScanPass) -> bool {
    visited_at + ROTATION <= pass.began_at + pass.interval / 2
}

/// Returns the rotation's visits for this pass: its share of the repositories, or all that are overdue.
fn rotation(
    mut repos: Vec<(ScopeId, &RepoMemory)>,
    forge: &Forge,
    has_few: bool,
    pass: ScanPass,
) -> Vec<(Work, Depth)> {
    // A list by scope takes one call, and without webhooks the scan is the only way to learn of a job.
    let is_cheap = forge.capabilities().job_listing == JobListing::ByScope;
    let period = if is_cheap || !forge.webhooks { pass.interval } else { ROTATION };
    let overdue = repos.iter().filter(|(_, repo)| is_overdue(repo.rotated_at, pass)).count();
    repos.sort_by_key(|(_, repo)| repo.rotated_at);
    repos.truncate(share(repos.len(), period, pass).max(overdue).max(MAX_REPOS_ALWAYS_VISITED));

    // Full visits are spread evenly, so that they keep their share when the pass is cut short.
    let group_size = if has_few { 1 } else { visits_per_full_one(period) };
    let mut visits = Vec::new();
    for group in repos.chunks(group_size) {
        let in_full = group.iter().min_by_key(|(_, repo)| repo.fully_rotated_at).map(|(key, _)| key);
        let depth = |key| if Some(key) == in_full { Depth::Full } else { Depth::Common };
        visits.extend(group.iter().map(|(key, _)| (Work::Jobs(*key), depth(key))));
    }
    visits
}

/// `muster local` allows a period that is longer than the full rotation, and then every visit is a full one.
fn visits_per_full_one(period: Duration) -> usize {
    (FULL_ROTATION.div_duration_f64(period) as usize).max(1)
}

/// Returns the lists of runners whose turn it is, and the failing ones that are due again.
fn runner_lists_due(memory: &Memory, lists: Vec<Work>, pass: ScanPass) -> (Vec<Work>, Vec<Work>) {
    // A token that may not list runners is refused in every repository, and each refusal is paid for.
    let longest_backoff = if lists.len() <= MAX_REPOS_ALWAYS_VISITED { MAX_BACKOFF } else { FULL_ROTATION };
    let (mut failing, mut healthy): (Vec<_>, Vec<_>) =
        lists.into_iter().partition(|work| memory.is_failing(work));
    failing.retain(|work| memory.turn(work).is_some_and(|turn| turn.is_due(pass, ROTATION, longest_backoff)));
    let tried_at = |work: &Work| memory.turn(work).map_or(Time::default(), |turn| turn.tried_at);
    failing.sort_by_key(tried_at);
    healthy.sort_by_key(tried_at);

    let has_few = memory.inventory.repos.len() <= MAX_REPOS_ALWAYS_VISITED && !memory.ran_short;
    let turns = if has_few { healthy.len() } else { share(healthy.len(), FULL_ROTATION, pass) };
    let is_unfinished = |work: &Work| memory.turn(work).is_some_and(|turn: &WorkState| turn.unfinished);
    let due = healthy.into_iter().enumerate().filter(|(place, work)| *place < turns || is_unfinished(work));
    (due.map(|(_, work)| work).collect(), failing)
}

/// How many of `count` one pass takes, to get through all of them in `period`.
fn share(count: usize, period: Duration, pass: ScanPass) -> usize {
    (count as f64 * pass.interval.div_duration_f64(period)).ceil() as usize
}

/// Adds the queues of work to `itinerary` in the order of [`LINES`]. Each pass begins at another place in that order,
/// since it may have calls for only the first piece of work.
fn interleave(
    mut itinerary: VecDeque<(Work, Depth)>,
    mut lines: [VecDeque<(Work, Depth)>; 4],
    pass: ScanPass,
) -> VecDeque<(Work, Depth)> {
    let mut planned: BTreeSet<_> = itinerary.iter().map(|(work, _)| work.clone()).collect();
    for line in LINES.iter().cycle().skip(pass.number as usize % LINES.len()) {
        if lines.iter().all(VecDeque::is_empty) {
            break;
        }
        itinerary.extend(lines[*line as usize].pop_front().filter(|(work, _)| planned.insert(work.clone())));
    }
    itinerary
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn with_scans_further_apart_than_the_full_rotation_every_visit_is_a_full_one() {
        assert_eq!([FULL_ROTATION / 3, FULL_ROTATION, FULL_ROTATION * 2].map(visits_per_full_one), [3, 1, 1]);
    }
}
