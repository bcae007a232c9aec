//! This module writes GitHub's objects as JSON. The typed fields are those that a dispatcher reads; `bulk`
//! holds the rest and is left out in lean mode.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::{bulk, runners};
use crate::forge::wire::{to_json, whole_seconds};
use crate::forge::{Conclusion, Forge, Job, JobState, Owner, Repo, Run, Runner};

#[derive(Serialize)]
pub struct AccountShape {
    id: u64,
    login: String,
    #[serde(rename = "type")]
    pub kind: &'static str,
    #[serde(flatten)]
    bulk: Option<Value>,
}

#[derive(Serialize)]
pub struct RepoShape<'a> {
    id: u64,
    name: &'a str,
    full_name: &'a str,
    private: bool,
    archived: bool,
    owner: AccountShape,
    #[serde(flatten)]
    bulk: Option<Value>,
}

#[derive(Serialize)]
pub struct RunShape {
    id: u64,
    status: &'static str,
    conclusion: Option<&'static str>,
    run_attempt: u32,
    created_at: Timestamp,
    updated_at: Timestamp,
    #[serde(flatten)]
    bulk: Option<Value>,
}

#[derive(Serialize)]
pub struct JobShape<'a> {
    id: u64,
    run_id: u64,
    run_attempt: u32,
    name: &'a str,
    status: &'static str,
    conclusion: Option<&'static str>,
    labels: &'a [String],
    runner_id: Option<u64>,
    runner_name: Option<&'a str>,
    created_at: Timestamp,
    started_at: Timestamp,
    completed_at: Option<Timestamp>,
    url: String,
    html_url: String,
    #[serde(flatten)]
    bulk: Option<Value>,
}

#[derive(Serialize)]
pub struct RunnerShape<'a> {
    id: u64,
    name: &'a str,
    status: &'static str,
    busy: bool,
    #[serde(flatten)]
    bulk: Option<Value>,
}

impl RunnerShape<'_> {
    pub fn content(&self) -> (u64, &'static str, bool) {
        (self.id, self.status, self.busy)
    }
}

#[derive(Serialize)]
struct Payload<'a> {
    action: &'static str,
    workflow_job: JobShape<'a>,
    repository: RepoShape<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    installation: Option<InstallationShape>,
    #[serde(flatten)]
    bulk: Option<Value>,
}

#[derive(Serialize)]
struct InstallationShape {
    id: u64,
    node_id: &'static str,
}

pub fn webhook_payload(forge: &Forge, job: &Job, state: JobState) -> Vec<u8> {
    let repo = &forge.repos[&job.repo];
    let owner = &forge.owners[&repo.owner];
    let installation = owner.installation;
    to_json(&Payload {
        action: state.status(),
        workflow_job: self::job(forge, job, state),
        repository: self::repo(forge, repo),
        installation: installation.map(|id| InstallationShape { id, node_id: "I_sandbox" }),
        bulk: forge.unless_lean(|| {
            let mut fields = json!({ "sender": account(forge, &bulk::developer()) });
            if !owner.personal {
                fields["organization"] = bulk::organisation(forge, owner);
            }
            fields
        }),
    })
}

pub fn account(forge: &Forge, owner: &Owner) -> AccountShape {
    AccountShape {
        id: owner.id,
        login: owner.login.clone(),
        kind: if owner.personal { "User" } else { "Organization" },
        bulk: forge.unless_lean(|| bulk::account(forge, owner)),
    }
}

pub fn repo<'a>(forge: &Forge, repo: &'a Repo) -> RepoShape<'a> {
    RepoShape {
        id: repo.id,
        name: repo.name(),
        full_name: &repo.full_name,
        private: repo.private,
        archived: repo.archived,
        owner: account(forge, &forge.owners[&repo.owner]),
        bulk: forge.unless_lean(|| bulk::repo(forge, repo)),
    }
}

pub fn run(forge: &Forge, run: &Run) -> RunShape {
    RunShape {
        id: run.id,
        status: run.status.as_str(),
        conclusion: run.conclusion.map(Conclusion::as_str),
        run_attempt: run.attempt,
        created_at: run.created_at,
        updated_at: whole_seconds(run.updated_at),
        bulk: forge.unless_lean(|| bulk::run(forge, run)),
    }
}

pub fn job<'a>(forge: &Forge, job: &'a Job, state: JobState) -> JobShape<'a> {
    let repo = &forge.repos[&job.repo].full_name;
    JobShape {
        id: job.id,
        run_id: job.run,
        run_attempt: job.attempt,
        name: &job.spec.name,
        status: state.status(),
        conclusion: state.conclusion().map(Conclusion::as_str),
        labels: &job.spec.labels,
        runner_id: job.runner_id(),
        runner_name: job.runner.as_ref().map(|(_, name)| name.as_str()),
        created_at: whole_seconds(job.created_at),
        // GitHub sets `started_at` long before the job starts.
        started_at: whole_seconds(job.started_at.unwrap_or(job.created_at)),
        completed_at: job.completed_at.map(whole_seconds),
        url: format!("{}/repos/{repo}/actions/jobs/{}", forge.settings.base_url, job.id),
        html_url: format!("{}/{repo}/actions/runs/{}/job/{}", web_url(forge), job.run, job.id),
        bulk: forge.unless_lean(|| bulk::job(forge, job)),
    }
}

pub fn runner<'a>(forge: &Forge, runner: &'a Runner, now: Timestamp) -> RunnerShape<'a> {
    RunnerShape {
        id: runner.id,
        name: &runner.name,
        status: runner.status(now),
        busy: runners::shows_busy(forge, runner),
        bulk: forge.unless_lean(|| {
            let label = |(id, name)| json!({ "id": id, "name": name, "type": "read-only" });
            let labels: Vec<_> = (1..).zip(&runner.labels).map(label).collect();
            json!({ "os": "unknown", "ephemeral": runner.ephemeral, "runner_group_id": 1, "labels": labels })
        }),
    }
}

/// Derives the URL of the web pages from that of the API.
pub fn web_url(forge: &Forge) -> String {
    let api = &forge.settings.base_url;
    api.strip_suffix("/api/v3").map_or_else(|| api.replacen("://api.", "://", 1), str::to_owned)
}
