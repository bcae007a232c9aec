//! Builds a scan's report. Work that is backing off is reported as failing in every scan until it has succeeded.

use std::time::Duration;

use muster_core::model::notes::ScanReport;
use muster_core::time::Time;
use muster_core::timing::CLOCKS_DIFFER_BY;

use super::inventory::RepoMemory;
use super::memory::Memory;
use super::turn::WorkState;
use crate::forge::Source;

const MAX_PROBLEMS: usize = 5;

/// Builds the report of the scan that began at `started_at`. `limits` are the problems that came from trimming the
/// memory.
pub(super) fn report(
    before: &ScanReport,
    memory: &Memory,
    limits: Vec<String>,
    interval: Duration,
    started_at: Time,
) -> ScanReport {
    let inventory = &memory.inventory;
    let is_past = |time: &Time| *time <= started_at + CLOCKS_DIFFER_BY;
    let first_scan_at = before.first_scan_at.filter(is_past).unwrap_or(started_at);
    let swept_at = swept_at(memory).max(before.swept_at.filter(is_past));
    let unvisited_for =
        |repo: &RepoMemory| started_at.since(repo.rotated_at.max(swept_at.unwrap_or(first_scan_at)));
    let longest_unvisited = readable(memory).map(unvisited_for).max().unwrap_or_default();
    let repos = inventory.listed().count();
    let passes = (repos as f64 / memory.pace.max(0.1)).ceil().max(1.0);

    let wide_scopes = || memory.wide_scopes.values();
    let listings: Vec<_> = problems_of(inventory.sources.values().map(|source| &source.turn))
        .chain(problems_of(wide_scopes().map(|scope| &scope.jobs)))
        .chain(inventory.repos.values().filter_map(RepoMemory::problem))
        .collect();
    let cleanups: Vec<_> = problems_of(wide_scopes().map(|scope| &scope.runners))
        .chain(problems_of(inventory.listed().map(|repo| &repo.runners)))
        .collect();
    let of_sources = inventory
        .sources
        .iter()
        .filter(|(_, known)| !known.turn.is_failing())
        .filter_map(|(source, known)| Some(format!("{source}: {}", known.problem.as_ref()?)));
    let failing = listings.iter().chain(&cleanups).map(|problem| problem.to_string());
    let mut problems: Vec<_> = of_sources.chain(failing).chain(limits).take(MAX_PROBLEMS).collect();
    if problems.is_empty() && repos == 0 && inventory.sources.values().all(|source| source.was_complete) {
        problems.push("no repository that the token or App can see matches `repos`".into());
    }

    ScanReport {
        generation: memory.generation,
        first_scan_at: Some(first_scan_at),
        last_scan_at: Some(started_at),
        swept_at,
        bound_seconds: (interval.mul_f64(passes).max(longest_unvisited) + interval).as_secs(),
        repos,
        active_repos: inventory.listed().filter(|repo| repo.active_until > started_at).count(),
        incomplete_listings: listings.len() as u32,
        last_unannounced_at: before.last_unannounced_at.filter(is_past),
        failed_cleanups: cleanups.len() as u32,
        problems,
        departures: inventory.describe_departures(),
        ..ScanReport::default()
    }
}

fn problems_of<'a>(turns: impl Iterator<Item = &'a WorkState>) -> impl Iterator<Item = &'a str> {
    turns.filter_map(WorkState::problem)
}

fn readable(memory: &Memory) -> impl Iterator<Item = &RepoMemory> {
    memory.inventory.listed().filter(|repo| repo.problem().is_none())
}

/// Returns the time as of which every readable repository has been scanned completely. Returns `None` if the scan
/// cannot see an owner, or can read no repository at all.
fn swept_at(memory: &Memory) -> Option<Time> {
    let knows_all = memory.inventory.sources.iter().all(|(source, known)| match source {
        Source::Repo(_) => known.turn.was_tried(),
        Source::Everything | Source::Owner(_) => known.was_complete && !known.turn.is_failing(),
    });
    readable(memory).map(|repo| repo.swept_at).min().flatten().filter(|_| knows_all)
}
