//! Finding what the webhooks missed, within the forge's allowance.

mod findings;
mod gitea;
mod github;
mod memory;
mod registrations;
mod rotation;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join;
use muster_core::allowance::Allowance;
use muster_core::config::ForgeKind;
use muster_core::facts::{Stored, key};
use muster_core::job::{Job, JobState};
use muster_core::notes::{ScanClaim, ScanReport};
use muster_core::plan::{Wait, plan};
use muster_core::repo::{Repo, Scope};
use muster_core::time::{Time, minutes, seconds};

use self::findings::Findings;
pub(crate) use self::memory::Memory;
use self::memory::RepoMemory;
use self::rotation::{Depth, Outcome};
use crate::dispatcher::Dispatcher;
use crate::drive::Nudge;
use crate::error::Result;
use crate::forge::{Gap, ScanBudget};
use crate::lock;

/// Leaves the next minute's scan a clear start.
const LONGEST_SCAN: Duration = seconds(45);
const REPOS_AT_ONCE: usize = 8;

/// One scan of one forge.
struct Scan<'a> {
    dispatcher: &'a Dispatcher,
    budget: ScanBudget,
    nudge: &'a Nudge,
    /// The table's live jobs when the scan began.
    tracked: BTreeMap<Repo, Vec<Job>>,
    /// Those of them whose end is sure to be noticed without the scan.
    watched: BTreeSet<u64>,
    findings: Mutex<Findings>,
}

impl Dispatcher {
    /// `None` if another scan is under way.
    pub async fn scan(&self, until: Time, nudge: &Nudge) -> Result<Option<ScanReport>> {
        let started_at = self.now();
        let until = until.min(started_at + LONGEST_SCAN);
        let Some(claimed) = self.claim_scan(until).await? else { return Ok(None) };
        let mut memory = self.recall(claimed.generation).await?;
        let (scan, set_aside_until) = self.begin_scan(until, &mut memory, nudge).await?;

        scan.discover(&mut memory).await;
        let covered = match self.forge().kind {
            ForgeKind::Gitea => scan.list_wide_scopes(&mut memory).await,
            ForgeKind::Github => Vec::new(),
        };
        // Side by side, so that neither can spend all the calls before the other begins.
        let sweep = scan.sweep_wide_scopes(&memory);
        if let (Some(swept_at), ()) = join(sweep, scan.visit_repos(&mut memory, &covered)).await {
            memory.wide_scopes_swept_at = swept_at;
        }

        let now = self.now();
        memory.pages = std::mem::take(&mut *scan.budget.etags());
        memory.pages.forget_unused(now);
        memory.generation = claimed.generation + 1;
        let calls = scan.budget.take_spent();
        let report = lock(&scan.findings).report(&claimed, &mut memory, self.forge(), calls, started_at);
        tracing::info!(
            repos = report.repos,
            active = report.active_repos,
            calls,
            incomplete = report.incomplete_listings,
            unannounced = report.unannounced_jobs,
            bound_seconds = report.bound_seconds,
            "scanned"
        );
        self.remember(memory).await;
        self.share_scan_points(Some(set_aside_until), calls, now).await?;
        self.table.put(claimed.version, report.clone()).await?;
        Ok(Some(report))
    }

    async fn claim_scan(&self, until: Time) -> Result<Option<Stored<ScanReport>>> {
        let claim = Some(ScanClaim { holder: fastrand::u64(..1 << 63), until: until + seconds(5) });
        let claimed = |old: Option<&Stored<ScanReport>>| {
            let report = old.map(|old| old.value.clone()).unwrap_or_default();
            report
                .claim
                .is_none_or(|claim| claim.until <= self.now())
                .then_some(ScanReport { claim, ..report })
        };
        self.table.update(self.table.get(key::SCAN).await?, claimed).await
    }

    /// Works out the scan's share of this minute's points, and sets them aside so that launches plan around them.
    async fn begin_scan<'a>(
        &'a self,
        until: Time,
        memory: &mut Memory,
        nudge: &'a Nudge,
    ) -> Result<(Scan<'a>, Time)> {
        let picture = self.picture().await?;
        let (input, facts) = (picture.input(), picture.facts());
        let waits = plan(input).waits;
        let about_to_launch = waits
            .iter()
            .filter(|(_, wait)| matches!(wait, Wait::Launching | Wait::Pacing | Wait::RateLimited { .. }))
            .count() as u32;
        let passes = minutes(1).div_duration_f64(self.forge().scan_interval()).max(1.0) as u32;
        let points = self.forge().points_per_minute.map(|per_minute| {
            facts.allowance.points_for_scan(
                per_minute,
                passes,
                input.ledger.points.recent(input.now),
                about_to_launch,
                input.now,
            )
        });

        let (mut tracked, mut watched) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
        for job in facts.jobs.values() {
            let on_live_runner = job
                .runner
                .as_ref()
                .and_then(|name| facts.runners.get(name))
                .is_some_and(|runner| runner.holds_place());
            if job.state == JobState::Queued || (job.state == JobState::Running && on_live_runner) {
                watched.insert(job.id);
            }
            memory.note_activity(job, input.now);
            if job.state != JobState::Done {
                tracked.entry(job.repo.clone()).or_default().push(job.value.clone());
            }
        }
        drop(picture);

        if let Some(points) = points {
            self.share_scan_points(None, points, until).await?;
        }
        let budget = ScanBudget::new(until, std::mem::take(&mut memory.pages));
        budget.refill(points.unwrap_or(u32::MAX), waits.len() as u32);
        Ok((Scan { dispatcher: self, budget, nudge, tracked, watched, findings: Mutex::default() }, until))
    }

    async fn share_scan_points(&self, instead_of: Option<Time>, points: u32, at: Time) -> Result<()> {
        let (now, known) = (self.now(), self.api.allowance_with(&Allowance::default()));
        let edit = |shared: &mut Allowance| {
            shared.merge_accounts(&known);
            shared.scan_points.forget_old(now);
            instead_of.into_iter().for_each(|set_aside| shared.scan_points.release(set_aside));
            if self.forge().points_per_minute.is_some() {
                shared.scan_points.spend(points, at);
            }
        };
        self.table.edit(key::ALLOWANCE, edit).await
    }
}

impl Scan<'_> {
    fn now(&self) -> Time {
        self.dispatcher.now()
    }

    /// Follows additions, renames, archiving and removal. Only a complete search removes anything.
    async fn discover(&self, memory: &mut Memory) {
        let forge = self.dispatcher.forge();
        if memory.is_discovery_due(self.now()) {
            let (found, gaps) = self.dispatcher.api.discover(Some(&self.budget)).await;
            if gaps.is_empty() {
                memory.repos.retain(|repo, _| found.contains(repo));
                memory.discovered_at = self.now();
            }
            memory.discovery_fails = gaps.iter().any(|gap| !gap.is_postponement());
            gaps.iter().for_each(|gap| self.note_gap("discovery", gap));
            for repo in found {
                memory.repos.entry(repo).or_default();
            }
        }
        memory.repos.retain(|repo, _| forge.lists(repo));
        // A job in the table is followed to its end, wherever it is.
        for repo in self.tracked.keys() {
            memory.repos.entry(repo.clone()).or_insert_with(|| RepoMemory::active(self.now()));
        }
    }

    /// `covered` are the scopes whose jobs one wide list has already given.
    async fn visit_repos(&self, memory: &mut Memory, covered: &[(Scope, Outcome)]) {
        let itinerary = rotation::itinerary(memory, self.dispatcher.forge(), self.now());
        let visits = itinerary.into_iter().map(|(repo, depth)| {
            let mut remembered = memory.repos.get(&repo).cloned().unwrap_or_default();
            async move {
                if self.budget.left(self.now()) == 0 {
                    return None;
                }
                let started_at = self.now();
                let scope = Scope::Repo(repo.clone());
                let outcome = match (
                    self.dispatcher.forge().kind,
                    covered.iter().find(|(wide, _)| wide.contains(&repo)),
                ) {
                    (_, Some((_, outcome))) => *outcome,
                    (ForgeKind::Gitea, None) => self.outcome(&scope, self.list_gitea_jobs(&scope).await),
                    (ForgeKind::Github, None) => {
                        self.outcome(&scope, self.visit_github_repo(&repo, depth, &mut remembered).await)
                    }
                };
                let swept = depth == Depth::Full && self.sweep_registrations(&scope).await;
                remembered.note_visit(
                    if swept { depth } else { depth.min(Depth::Common) },
                    outcome,
                    started_at,
                );
                Some((repo, remembered, depth > Depth::Newest && outcome != Outcome::Postponed))
            }
        });
        // Collected first, as a stream that holds the closure is not provably `Send`.
        let visited: Vec<_> =
            futures::stream::iter(visits.collect::<Vec<_>>()).buffer_unordered(REPOS_AT_ONCE).collect().await;
        memory.note_pace(visited.iter().flatten().filter(|(_, _, rotated)| *rotated).count());
        memory.repos.extend(visited.into_iter().flatten().map(|(repo, remembered, _)| (repo, remembered)));
    }

    fn outcome(&self, scope: &Scope, listed: Result<(), Gap>) -> Outcome {
        let Err(gap) = listed else { return Outcome::Complete };
        self.note_gap(&scope.to_string(), &gap);
        if gap.is_postponement() { Outcome::Postponed } else { Outcome::Failed }
    }
}
