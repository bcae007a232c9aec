//! These handlers serve GitHub's runs and jobs.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::ops::RangeInclusive;

use http::StatusCode;
use jiff::{SignedDuration, Timestamp};

use super::{conditional, page, shapes, with_link_header};
use crate::forge::wire::{Answer, Counted, Incoming, Refusal};
use crate::forge::{
    Conclusion, FilteredLists, Forge, Job, JobId, JobState, RepoId, Run, RunId, RunStatus, Scope,
};

/// A filtered list returns at most this many runs, whatever its `total_count` says.
const MAX_FILTERED_RUNS: usize = 1000;

static NO_RUNS: BTreeSet<(Timestamp, RunId)> = BTreeSet::new();

pub(super) fn list_runs(forge: &Forge, request: &Incoming, repo: RepoId) -> Answer {
    let status = request.param("status");
    let created = request.param("created");
    let filtered = status.is_some() || created.is_some();
    let freshness = if filtered { forge.settings.filtered_lists } else { FilteredLists::Fresh };
    let invalid = || Refusal::new(StatusCode::UNPROCESSABLE_ENTITY, "`created` is not a date or a range");
    let period = created.map_or(Some(Timestamp::MIN..=Timestamp::MAX), parse_period).ok_or_else(invalid)?;
    let conclusion = Conclusion::ALL.into_iter().find(|conclusion| Some(conclusion.as_str()) == status);

    let repo = &forge.repos[&repo];
    let with_status = |status| repo.runs_by_status.get(&status);
    let candidates = match status {
        _ if freshness == FilteredLists::Empty => None,
        None => Some(&repo.runs),
        Some(_) if conclusion.is_some() => with_status(RunStatus::Completed),
        Some(name) => RunStatus::ALL.into_iter().find(|status| status.as_str() == name).and_then(with_status),
    };
    let candidates = candidates.unwrap_or(&NO_RUNS);
    let is_indexed = |id: &RunId| match freshness {
        FilteredLists::Stale(lag) => forge.runs[id].updated_at + lag <= request.now,
        _ => true,
    };
    let newest_first = || {
        let until_end = candidates.range(..=(*period.end(), RunId::MAX)).rev();
        let in_period =
            until_end.take_while(|(created_at, _)| created_at >= period.start()).map(|&(_, id)| id);
        in_period
            .filter(is_indexed)
            .filter(|id| conclusion.is_none() || forge.runs[id].conclusion == conclusion)
    };

    let whole_set = created.is_none() && conclusion.is_none() && freshness == FilteredLists::Fresh;
    let total = if whole_set { candidates.len() } else { newest_first().count() };
    let reachable = if filtered { total.min(MAX_FILTERED_RUNS) } else { total };
    let runs: Vec<_> = page(request).of(newest_first().take(reachable)).map(|id| &forge.runs[&id]).collect();
    let content = (total, runs.iter().map(|run| run_content(forge, run)).collect::<Vec<_>>());
    let rows = || runs.iter().map(|run| shapes::run(forge, run)).collect();
    let response = conditional(request, content, || Counted { key: "workflow_runs", total, rows: rows() });
    Ok(with_link_header(forge, response, request, Scope::Repo(repo.id), reachable))
}

pub(super) fn get_run(forge: &Forge, request: &Incoming, repo: RepoId, id: RunId) -> Answer {
    let run = run_in(forge, repo, id)?;
    Ok(conditional(request, run_content(forge, run), || shapes::run(forge, run)))
}

pub(super) fn list_jobs(
    forge: &Forge,
    request: &Incoming,
    repo: RepoId,
    run: RunId,
    attempt: Option<u64>,
) -> Answer {
    let run = run_in(forge, repo, run)?;
    if attempt.is_some_and(|attempt| !(1..=run.attempt.into()).contains(&attempt)) {
        return Err(Refusal::not_found());
    }
    let attempt = attempt.or((request.param("filter") != Some("all")).then_some(run.attempt.into()));
    let created = run.earlier_jobs.iter().chain(&run.jobs).map(|id| &forge.jobs[id]);
    let created = created
        .filter(|job| is_created(job) && attempt.is_none_or(|wanted| wanted == u64::from(job.attempt)));
    let total = created.clone().count();
    let jobs: Vec<_> = page(request).of(created).map(|job| (job, shown_state(job, request.now))).collect();

    let states: Vec<_> = jobs.iter().map(|(job, state)| (job.id, state)).collect();
    let content = (total, states, steps(forge, run.tally.contains_key(&JobState::Running)));
    let rows = || jobs.iter().map(|&(job, state)| shapes::job(forge, job, state)).collect();
    let response = conditional(request, content, || Counted { key: "jobs", total, rows: rows() });
    Ok(with_link_header(forge, response, request, Scope::Repo(repo), total))
}

pub(super) fn get_job(forge: &Forge, request: &Incoming, repo: RepoId, id: JobId) -> Answer {
    let job =
        forge.job(id).filter(|job| job.repo == repo && is_created(job)).ok_or_else(Refusal::not_found)?;
    let state = shown_state(job, request.now);
    let content = (id, state, steps(forge, state == JobState::Running));
    Ok(conditional(request, content, || shapes::job(forge, job, state)))
}

fn run_in(forge: &Forge, repo: RepoId, id: RunId) -> Result<&Run, Refusal> {
    forge.run(id).filter(|run| run.repo == repo).ok_or_else(Refusal::not_found)
}

fn run_content(forge: &Forge, run: &Run) -> impl Hash {
    let repo = &forge.repos[&run.repo];
    (run.id, run.attempt, run.status, run.updated_at.as_second(), &repo.full_name, repo.private)
}

/// Returns a value that changes the ETag on every request while a job runs, as its steps would.
fn steps(forge: &Forge, running: bool) -> Option<u64> {
    running.then_some(forge.ids.request)
}

/// Returns whether GitHub shows the job. GitHub creates a job only once its `needs` have ended.
fn is_created(job: &Job) -> bool {
    job.state != JobState::Blocked
}

fn shown_state(job: &Job, now: Timestamp) -> JobState {
    let lagging = job.state == JobState::Queued && job.shown_waiting_until.is_some_and(|until| now < until);
    if lagging { JobState::Waiting } else { job.state }
}

/// Parses GitHub's search syntax: `>=A`, `>A`, `<=A`, `<A`, `A..B` (either end may be `*`) or `A`.
fn parse_period(text: &str) -> Option<RangeInclusive<Timestamp>> {
    const SECOND: SignedDuration = SignedDuration::from_secs(1);
    Some(if let Some((from, to)) = text.split_once("..") {
        *parse_moment(from)?.start()..=*parse_moment(to)?.end()
    } else if let Some(from) = text.strip_prefix(">=") {
        *parse_moment(from)?.start()..=Timestamp::MAX
    } else if let Some(to) = text.strip_prefix("<=") {
        Timestamp::MIN..=*parse_moment(to)?.end()
    } else if let Some(after) = text.strip_prefix('>') {
        parse_moment(after)?.end().checked_add(SECOND).ok()?..=Timestamp::MAX
    } else if let Some(before) = text.strip_prefix('<') {
        Timestamp::MIN..=parse_moment(before)?.start().checked_sub(SECOND).ok()?
    } else {
        parse_moment(text)?
    })
}

/// Returns the seconds that a date, a date and time, or `*` covers.
fn parse_moment(text: &str) -> Option<RangeInclusive<Timestamp>> {
    Some(match text {
        "*" => Timestamp::MIN..=Timestamp::MAX,
        _ if text.contains('T') => text.parse().ok()?..=text.parse().ok()?,
        _ => format!("{text}T00:00:00Z").parse().ok()?..=format!("{text}T23:59:59Z").parse().ok()?,
    })
}
