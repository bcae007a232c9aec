//! The repositories that are scanned, by the forge's id, and the sources that list them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_core::config::Forge;
use muster_core::model::job::{Job, JobState};
use muster_core::model::repo::{Repo, RepoInfo, Scope, ScopeId};
use muster_core::time::{Time, hours, minutes};
use serde::{Deserialize, Serialize};

use super::runs::{MAX_RUNS, Runs};
use super::turn::WorkState;
use crate::forge::{Found, Source};

/// How long after its last job a repository is looked at on every pass.
const ACTIVE_FOR: Duration = minutes(12);
const TELL_OF_DEPARTURE_FOR: Duration = hours(24);

/// With these limits, what is remembered fits the function's memory.
const MAX_REPOS: usize = 20_000;
const MAX_OWNERS: usize = 2000;
const MAX_RUNS_IN_ALL: usize = 30_000;
const MAX_DEPARTURES: usize = 5;

/// Returns a repository's key, which is its id. The name is used only where there is no id, as in a job's record of
/// format 1.
pub(super) fn key_of(id: Option<u64>, name: &Repo) -> ScopeId {
    id.map_or_else(|| ScopeId::of_name(&Scope::Repo(name.clone())), ScopeId::of_repo)
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct RepoMemory {
    pub id: Option<u64>,
    pub name: Repo,
    public: bool,
    /// The source that last showed the repository. A repository with no source is kept only to follow the table's
    /// jobs to their end.
    source: Option<Source>,
    /// Whether there is a sign that the repository no longer has this name.
    pub needs_lookup: bool,
    pub active_until: Time,
    pub jobs: WorkState,
    pub runners: WorkState,
    /// When the repository last had its turn in the rotation. The next field is the same for the slower rotation of
    /// full visits.
    pub rotated_at: Time,
    pub fully_rotated_at: Time,
    /// Every job that was queued before this time has been seen.
    pub swept_at: Option<Time>,
    pub runs: Runs,
}

impl RepoMemory {
    fn new(repo: &RepoInfo) -> Self {
        Self {
            id: repo.id,
            name: repo.name.clone(),
            public: repo.public,
            source: None,
            needs_lookup: false,
            active_until: Time::default(),
            jobs: WorkState::default(),
            runners: WorkState::default(),
            rotated_at: Time::default(),
            fully_rotated_at: Time::default(),
            swept_at: None,
            runs: Runs::default(),
        }
    }

    pub fn is_listed(&self) -> bool {
        self.source.is_some()
    }

    /// Returns the first problem among the failing calls about the repository's jobs.
    pub fn problem(&self) -> Option<&str> {
        self.jobs.problem().or_else(|| Some(&self.runs.backoffs().next()?.problem))
    }

    pub fn keep_active(&mut self, until: Time) {
        self.active_until = self.active_until.max(until);
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct SourceMemory {
    pub turn: WorkState,
    /// Whether the source has ever been read to its end.
    pub was_complete: bool,
    /// Whether each search begins with a call that is refused.
    pub is_indirect: bool,
    /// What is wrong although the forge has answered.
    pub problem: Option<String>,
}

/// A repository that is no longer scanned because of something that happened on the forge.
#[derive(Debug, Serialize, Deserialize)]
struct Departure {
    key: ScopeId,
    from: Repo,
    /// The repository's new name, or `None` if the forge does not show where it went.
    to: Option<Repo>,
    at: Time,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Inventory {
    pub repos: BTreeMap<ScopeId, RepoMemory>,
    pub sources: BTreeMap<Source, SourceMemory>,
    /// The listed owners that the App is installed on.
    installed_on: Vec<String>,
    departures: Vec<Departure>,
    /// Names that have passed from one repository to another, whose cached pages are yet to be dropped.
    #[serde(skip)]
    pub reused_names: Vec<Repo>,
}

impl Inventory {
    /// Updates the sources to match the config and the App's installations.
    pub fn choose_sources(&mut self, forge: &Forge) {
        let mut wanted = Source::all_of(forge);
        self.installed_on.retain(|owner| wanted.contains(&Source::Everything) && forge.lists_owner(owner));
        wanted.extend(self.installed_on.iter().cloned().map(Source::Owner));
        wanted.extend(forge.named_repos().map(Source::Repo));
        self.sources.retain(|source, _| wanted.contains(source));
        for repo in self.repos.values_mut() {
            repo.source.take_if(|source| !wanted.contains(source) || !forge.lists(&repo.name));
        }
        for source in wanted {
            self.sources.entry(source).or_default();
        }
    }

    /// Records the result of a search. A repository that the search does not show loses its source only if the search
    /// was complete.
    pub fn note_search(&mut self, source: &Source, found: &Found, forge: &Forge, now: Time) {
        self.learn(&found.repos, forge, now);
        let shown: BTreeSet<_> = found.repos.iter().map(|repo| key_of(repo.id, &repo.name)).collect();
        let is_complete = found.gap.is_none();
        for (key, repo) in &mut self.repos {
            if shown.contains(key) {
                repo.source = forge.lists(&repo.name).then(|| source.clone());
            } else if is_complete && repo.source.as_ref() == Some(source) {
                repo.source = None;
                repo.needs_lookup = true;
            }
        }
        if *source == Source::Everything {
            let mut owners = BTreeSet::from_iter(found.owners.iter().cloned());
            owners.extend(self.installed_on.drain(..).filter(|_| !is_complete));
            self.installed_on = owners.into_iter().take(MAX_OWNERS).collect();
        }
        if let Some(memory) = self.sources.get_mut(source).filter(|_| is_complete) {
            memory.was_complete = true;
            memory.is_indirect = found.is_indirect;
            memory.problem = problem_with(source, found, forge);
        }
    }

    /// Takes in what the forge has just said of these repositories.
    pub fn learn(&mut self, answers: &[RepoInfo], forge: &Forge, now: Time) {
        let holders: BTreeMap<_, _> =
            answers.iter().map(|repo| (&repo.name, key_of(repo.id, &repo.name))).collect();
        for (key, repo) in &mut self.repos {
            if holders.get(&repo.name).is_some_and(|holder| holder != key) {
                // What was read under the name since it changed hands belongs to the other repository.
                repo.runs = Runs::default();
                repo.needs_lookup = true;
                self.reused_names.push(repo.name.clone());
            }
        }
        for answer in answers {
            let key = key_of(answer.id, &answer.name);
            if forge.lists(&answer.name) {
                self.departures.retain(|departure| departure.key != key);
            }
            let Some(repo) = self.entry(answer) else { continue };
            repo.needs_lookup = false;
            if (&repo.name, repo.public) == (&answer.name, answer.public) {
                continue;
            }
            repo.public = answer.public;
            repo.runs.reconsider();
            repo.keep_active(now + ACTIVE_FOR);
            let from = std::mem::replace(&mut repo.name, answer.name.clone());
            if forge.lists(&from) && !forge.lists(&answer.name) {
                repo.source = None;
                self.note_departure(Departure { key, from, to: Some(answer.name.clone()), at: now });
            }
        }
    }

    /// Records that the forge has answered 404 for the repository's id.
    pub fn note_gone(&mut self, key: ScopeId, forge: &Forge, now: Time) {
        let Some(repo) = self.repos.get_mut(&key) else { return };
        repo.source = None;
        let from = repo.name.clone();
        if forge.lists(&from) {
            self.note_departure(Departure { key, from, to: None, at: now });
        }
    }

    fn note_departure(&mut self, departure: Departure) {
        self.departures.retain(|earlier| earlier.key != departure.key);
        self.departures.insert(0, departure);
        self.departures.truncate(MAX_DEPARTURES);
    }

    /// Makes sure that a job in the table is followed to its end, whichever repository it is in. The job's record may
    /// be out of date, so a different name in it causes only a look-up, and never a rename.
    pub fn note_job(&mut self, job: &Job, now: Time) {
        let by_name = || self.repos.iter().find(|(_, repo)| repo.name == job.repo).map(|(key, _)| *key);
        let key = job.repo_id.map(ScopeId::of_repo).or_else(by_name).unwrap_or(key_of(None, &job.repo));
        if job.state != JobState::Done && self.repos.get(&key).is_none_or(|repo| repo.name != job.repo) {
            let Some(repo) = self.entry(&job.repo_info()) else { return };
            repo.needs_lookup = true;
        }
        // A job that waits days for an approval does not keep its repository active.
        let is_under_way = matches!(job.state, JobState::Queued | JobState::Running);
        let last_active = if is_under_way { now } else { job.since.min(now) };
        if let Some(repo) = self.repos.get_mut(&key) {
            repo.keep_active(last_active + ACTIVE_FOR);
        }
    }

    fn entry(&mut self, repo: &RepoInfo) -> Option<&mut RepoMemory> {
        let key = key_of(repo.id, &repo.name);
        if self.repos.len() >= MAX_REPOS && !self.repos.contains_key(&key) {
            return None;
        }
        Some(self.repos.entry(key).or_insert_with(|| RepoMemory::new(repo)))
    }

    /// Drops what is of no more use, and what exceeds the limits. Returns a problem for each limit that was reached.
    pub fn trim(&mut self, has_jobs: impl Fn(&RepoMemory) -> bool, now: Time) -> Vec<String> {
        self.repos.retain(|_, repo| repo.is_listed() || repo.needs_lookup || has_jobs(repo));
        self.departures.retain(|departure| now < departure.at + TELL_OF_DEPARTURE_FOR);
        let mut problems = Vec::new();
        if self.repos.len() >= MAX_REPOS || self.installed_on.len() >= MAX_OWNERS {
            problems.push(format!(
                "Muster scans at most {MAX_REPOS} repositories of {MAX_OWNERS} owners, and has reached that \
                 limit; narrow `repos`"
            ));
        }
        let mut limit = MAX_RUNS;
        while self.repos.values().map(|repo| repo.runs.len().min(limit)).sum::<usize>() > MAX_RUNS_IN_ALL {
            limit /= 2;
        }
        for repo in self.repos.values_mut().filter(|repo| repo.runs.len() > limit) {
            repo.runs.truncate(limit);
            problems.push(format!("{}: only the newest {limit} of its live runs are followed", repo.name));
        }
        problems
    }

    pub fn listed(&self) -> impl Iterator<Item = &RepoMemory> {
        self.repos.values().filter(|repo| repo.is_listed())
    }

    /// Describes the repositories that have left the scan, newest first. A repository that the config names in full
    /// is reported as a problem instead.
    pub fn describe_departures(&self) -> Vec<String> {
        let is_named = |departure: &Departure| {
            let source = self.sources.get(&Source::Repo(departure.from.clone()));
            source.is_some_and(|source| source.problem.is_some())
        };
        let describe = |Departure { from, to, .. }: &Departure| match to {
            Some(to) => format!("{from} {}", has_moved_to(to)),
            None => format!("{from} was deleted, or has moved to where the token or App cannot see it"),
        };
        self.departures.iter().filter(|departure| !is_named(departure)).map(describe).collect()
    }

    pub fn times_mut(&mut self) -> impl Iterator<Item = &mut Time> {
        let of_repos = self.repos.values_mut().flat_map(|repo| {
            let own = [
                &mut repo.active_until,
                &mut repo.jobs.tried_at,
                &mut repo.runners.tried_at,
                &mut repo.rotated_at,
                &mut repo.fully_rotated_at,
            ];
            own.into_iter().chain(&mut repo.swept_at).chain(repo.runs.times_mut())
        });
        of_repos
            .chain(self.sources.values_mut().map(|source| &mut source.turn.tried_at))
            .chain(self.departures.iter_mut().map(|departure| &mut departure.at))
    }
}

fn has_moved_to(name: &Repo) -> String {
    format!("has moved to {name}, which `repos` does not list, so its jobs get no runner")
}

/// Returns what is wrong with a search that succeeded. For example, a token that has lost its access to an owner's
/// repositories can be shown an empty list instead of a refusal.
fn problem_with(source: &Source, found: &Found, forge: &Forge) -> Option<String> {
    match (source, found.repos.first()) {
        (Source::Repo(_), Some(repo)) if !forge.lists(&repo.name) => {
            Some(format!("it {}", has_moved_to(&repo.name)))
        }
        _ if !found.shows_any && Source::all_of(forge).contains(source) => Some(
            "the forge answers with an empty list of repositories; check that the token or App may see them"
                .into(),
        ),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use muster_core::config::Config;

    use super::*;
    use crate::forge::Run;

    const NOW: Time = Time(1_800_000_000_000);

    /// Returns the inventory after one complete search has shown this many repositories and owners.
    fn after_finding(repos: usize, owners: usize) -> Inventory {
        let text = "forges.github = { kind = 'github', repos = ['*/*'] }\npools.linux.labels = ['fargate']";
        let config = Config::parse("muster.toml", text).unwrap();
        let repo = |id| RepoInfo {
            id: Some(id),
            name: Repo::new(&format!("acme/repo-{id}")).unwrap(),
            public: false,
        };
        let found = Found {
            repos: (0..repos as u64).map(repo).collect(),
            owners: (0..owners).map(|number| format!("owner-{number}")).collect(),
            shows_any: true,
            is_indirect: false,
            asked_at: NOW,
            gap: None,
        };
        let mut inventory = Inventory::default();
        inventory.note_search(&Source::Everything, &found, &config.forges["github"], NOW);
        inventory
    }

    #[test]
    fn repositories_and_owners_beyond_the_limits_are_dropped_and_reported() {
        assert!(after_finding(MAX_REPOS - 1, MAX_OWNERS - 1).trim(|_| false, NOW).is_empty());
        for (repos, owners, kept) in
            [(MAX_REPOS + 5, 1, (MAX_REPOS, 1)), (1, MAX_OWNERS + 5, (1, MAX_OWNERS))]
        {
            let mut inventory = after_finding(repos, owners);
            assert!(inventory.trim(|_| false, NOW).concat().contains("has reached that limit"));
            assert_eq!((inventory.repos.len(), inventory.installed_on.len()), kept);
        }
    }

    #[test]
    fn with_too_many_runs_in_all_only_the_largest_repositories_lose_any() {
        let mut inventory = after_finding(8, 1);
        for (position, repo) in inventory.repos.values_mut().enumerate() {
            for id in 1..=if position == 0 { 10 } else { MAX_RUNS as u64 } {
                let created_at = NOW.to_string();
                let updated_at = created_at.clone();
                repo.runs.note_run(
                    &Run { id, status: "queued".into(), run_attempt: 1, created_at, updated_at },
                    NOW,
                );
            }
        }

        assert_eq!(inventory.trim(|_| false, NOW).len(), 7);
        let counts = Vec::from_iter(inventory.repos.values().map(|repo| repo.runs.len()));
        assert!(counts[0] == 10 && counts.iter().sum::<usize>() <= MAX_RUNS_IN_ALL, "{counts:?}");
    }
}
