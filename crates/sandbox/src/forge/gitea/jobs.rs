//! These handlers serve Gitea's jobs. Lists come in id order and without a `Link` header.

use std::collections::BTreeSet;

use http::StatusCode;

use super::{page_or_all, shapes};
use crate::forge::wire::{self, Answer, Counted, Incoming, Refusal};
use crate::forge::{Conclusion, Forge, JobId, JobState, RepoId, RunId, Scope};

pub(super) fn list_jobs(forge: &Forge, request: &Incoming, scope: Scope) -> Answer {
    let index = &forge.scopes[&scope].jobs;
    let sets: Vec<_> = wanted_states(request)?.iter().filter_map(|state| index.get(state)).collect();
    // Each state's ids are sorted, so only the first `end` ids of each state can be on the page.
    let page = page_or_all(request);
    let end = page.number.saturating_mul(page.size);
    let mut ids: Vec<_> = sets.iter().flat_map(|set| set.iter().take(end).copied()).collect();
    ids.sort_unstable();
    job_page(forge, request, sets.iter().map(|set| set.len()).sum(), ids)
}

pub(super) fn list_run_jobs(forge: &Forge, request: &Incoming, repo: RepoId, run: RunId) -> Answer {
    let states = wanted_states(request)?;
    let jobs = forge.run(run).filter(|run| run.repo == repo).into_iter().flat_map(|run| &run.jobs);
    let ids: Vec<_> = jobs.copied().filter(|id| states.contains(&forge.jobs[id].state)).collect();
    job_page(forge, request, ids.len(), ids)
}

pub(super) fn get_job(forge: &Forge, repo: RepoId, id: JobId) -> Answer {
    let job = forge.job(id).filter(|job| job.repo == repo).ok_or_else(Refusal::not_found)?;
    Ok(wire::ok(&shapes::job(forge, job)))
}

fn job_page(forge: &Forge, request: &Incoming, total: usize, ids: Vec<JobId>) -> Answer {
    let rows = page_or_all(request).of(ids.iter()).map(|id| shapes::job(forge, &forge.jobs[id])).collect();
    Ok(wire::ok(&Counted { key: "jobs", total, rows }))
}

/// Returns the states that the repeated `status` parameter selects, or all of them if it is absent.
fn wanted_states(request: &Incoming) -> Result<BTreeSet<JobState>, Refusal> {
    let live = [JobState::Blocked, JobState::Waiting, JobState::Queued, JobState::Running];
    let all = || live.into_iter().chain(Conclusion::ALL.map(JobState::Done));
    let mut wanted = BTreeSet::new();
    for name in request.params("status") {
        let is_named = |state: &JobState| {
            state.status() == name || state.conclusion().map(Conclusion::as_str) == Some(name)
        };
        if !all().any(|state| is_named(&state)) {
            return Err(Refusal::new(StatusCode::BAD_REQUEST, format!("Invalid status {name}")));
        }
        wanted.extend(all().filter(is_named));
    }
    Ok(if wanted.is_empty() { all().collect() } else { wanted })
}
