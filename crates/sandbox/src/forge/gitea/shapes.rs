//! This module writes Gitea's objects as JSON. Jobs and runners have all of Gitea's fields; repositories and
//! accounts have only the fields that identify them. `bulk` is left out in lean mode.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use crate::forge::wire::{to_json, whole_seconds};
use crate::forge::{Conclusion, Forge, Job, Repo, Runner, digest};

#[derive(Serialize)]
pub struct JobShape<'a> {
    id: u64,
    url: String,
    html_url: String,
    run_id: u64,
    name: &'a str,
    labels: &'a [String],
    run_attempt: u32,
    status: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    conclusion: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    runner_id: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    runner_name: Option<&'a str>,
    created_at: Timestamp,
    started_at: Timestamp,
    completed_at: Timestamp,
    #[serde(flatten)]
    bulk: Option<Value>,
}

#[derive(Serialize)]
struct AccountShape<'a> {
    id: u64,
    login: &'a str,
    username: &'a str,
}

#[derive(Serialize)]
pub struct RepoShape<'a> {
    id: u64,
    owner: AccountShape<'a>,
    name: &'a str,
    full_name: &'a str,
    private: bool,
    internal: bool,
    archived: bool,
    has_actions: bool,
    #[serde(flatten)]
    bulk: Option<Value>,
}

#[derive(Serialize)]
pub struct RunnerShape<'a> {
    id: u64,
    name: &'a str,
    status: &'static str,
    busy: bool,
    ephemeral: bool,
    #[serde(flatten)]
    bulk: Option<Value>,
}

#[derive(Serialize)]
struct Payload<'a> {
    action: &'static str,
    workflow_job: JobShape<'a>,
    repository: RepoShape<'a>,
    #[serde(flatten)]
    bulk: Option<Value>,
}

pub fn webhook_payload(forge: &Forge, job: &Job) -> Vec<u8> {
    let repo = &forge.repos[&job.repo];
    let owner = &forge.owners[&repo.owner];
    to_json(&Payload {
        action: job.state.status(),
        workflow_job: self::job(forge, job),
        repository: self::repo(forge, repo),
        bulk: forge.unless_lean(|| {
            let mut fields =
                json!({ "sender": AccountShape { id: 1, login: "developer", username: "developer" } });
            if !owner.personal {
                fields["organization"] =
                    json!({ "id": owner.id, "name": owner.login, "username": owner.login });
            }
            fields
        }),
    })
}

pub fn job<'a>(forge: &Forge, job: &'a Job) -> JobShape<'a> {
    let repo = &forge.repos[&job.repo];
    let root = &forge.settings.base_url;
    let api = repo_url(forge, repo);
    let epoch_if_unset = |time: Option<Timestamp>| time.map_or(Timestamp::UNIX_EPOCH, whole_seconds);
    // A job's web URL uses the run's number in its repository and the job's position in the run.
    let number = forge.runs[&job.run].number;
    JobShape {
        id: job.id,
        url: format!("{api}/actions/jobs/{}", job.id),
        html_url: format!("{root}/{}/actions/runs/{number}/jobs/{}", repo.full_name, job.position),
        run_id: job.run,
        name: &job.spec.name,
        labels: &job.spec.labels,
        run_attempt: job.attempt,
        status: job.state.status(),
        conclusion: job.state.conclusion().map(Conclusion::as_str),
        runner_id: job.runner_id(),
        runner_name: job.runner.as_ref().map(|(_, name)| name.as_str()),
        created_at: whole_seconds(job.created_at),
        started_at: epoch_if_unset(job.started_at),
        completed_at: epoch_if_unset(job.completed_at),
        bulk: forge.unless_lean(|| {
            json!({
                "run_url": format!("{api}/actions/runs/{}", job.run),
                "head_sha": digest("commit", job.run), "head_branch": "main", "steps": null,
            })
        }),
    }
}

pub fn repo<'a>(forge: &'a Forge, repo: &'a Repo) -> RepoShape<'a> {
    let login = &forge.owners[&repo.owner].login;
    RepoShape {
        id: repo.id,
        owner: AccountShape { id: repo.owner, login, username: login },
        name: repo.name(),
        full_name: &repo.full_name,
        private: repo.private,
        internal: false,
        archived: repo.archived,
        has_actions: true,
        bulk: forge.unless_lean(|| {
            let page = format!("{}/{}", forge.settings.base_url, repo.full_name);
            json!({
                "url": repo_url(forge, repo), "html_url": page, "clone_url": format!("{page}.git"),
                "description": "", "empty": false, "fork": false, "mirror": false, "default_branch": "main",
                "permissions": { "admin": true, "push": true, "pull": true },
            })
        }),
    }
}

pub fn runner<'a>(forge: &Forge, runner: &'a Runner, now: Timestamp) -> RunnerShape<'a> {
    // Gitea calls a runner busy if it reported in the last ten seconds. A job's first report takes a moment.
    let started_at = runner.job.and_then(|job| forge.jobs[&job].started_at);
    let has_reported = started_at.is_some_and(|start| now.duration_since(start).as_secs() >= 1);
    RunnerShape {
        id: runner.id,
        name: &runner.name,
        status: runner.status(now),
        busy: has_reported && runner.seen_within(10, now),
        ephemeral: runner.ephemeral,
        bulk: forge.unless_lean(|| {
            let label = |(id, name)| json!({ "id": id, "name": name, "type": "custom" });
            json!({ "labels": runner.labels.iter().enumerate().map(label).collect::<Vec<_>>() })
        }),
    }
}

pub fn repo_url(forge: &Forge, repo: &Repo) -> String {
    format!("{}/api/v1/repos/{}", forge.settings.base_url, repo.full_name)
}
