//! This module fills in the fields that GitHub's schemas require and a dispatcher never reads.

use serde_json::{Value, json};

use super::shapes;
use crate::forge::{Forge, Job, Owner, Repo, Run, digest};

pub const LONG_AGO: &str = "2024-01-01T00:00:00Z";

const ACCOUNT_LINKS: &str = "events followers following gists organizations received_events repos starred \
    subscriptions";
const ORGANISATION_LINKS: &str = "events hooks issues members public_members repos";
const REPO_LINKS: &str = "archive assignees blobs branches collaborators comments commits compare contents \
    contributors deployments downloads events forks git_commits git_refs git_tags hooks issue_comment \
    issue_events issues keys labels languages merges milestones notifications pulls releases stargazers \
    statuses subscribers subscription tags teams trees";
const REPO_COUNTS: &str = "forks forks_count network_count open_issues open_issues_count size \
    stargazers_count subscribers_count watchers watchers_count";
const REPO_FLAGS: &str =
    "disabled fork has_discussions has_downloads has_issues has_pages has_projects has_wiki";
const RUN_LINKS: &str = "artifacts cancel check_suite jobs logs rerun workflow";

/// Returns the user who pushes every commit.
pub fn developer() -> Owner {
    Owner::new(1, "developer", true)
}

/// Adds the field `url`, and for each of `names` a field `NAME_url` with the value `url/NAME`.
fn with_links(mut fields: Value, url: &str, names: &str) -> Value {
    for name in names.split(' ') {
        fields[format!("{name}_url")] = format!("{url}/{name}").into();
    }
    fields["url"] = url.into();
    fields
}

pub fn account(forge: &Forge, owner: &Owner) -> Value {
    let page = format!("{}/{}", shapes::web_url(forge), owner.login);
    let fields = json!({
        "node_id": format!("U_{}", owner.id), "avatar_url": format!("{page}.png"), "html_url": page,
        "gravatar_id": "", "site_admin": false,
    });
    with_links(fields, &format!("{}/users/{}", forge.settings.base_url, owner.login), ACCOUNT_LINKS)
}

pub fn organisation(forge: &Forge, owner: &Owner) -> Value {
    let fields = json!({
        "id": owner.id, "login": owner.login, "node_id": format!("O_{}", owner.id), "description": null,
        "avatar_url": format!("{}/{}.png", shapes::web_url(forge), owner.login),
    });
    with_links(fields, &format!("{}/orgs/{}", forge.settings.base_url, owner.login), ORGANISATION_LINKS)
}

pub fn repo(forge: &Forge, repo: &Repo) -> Value {
    let page = format!("{}/{}", shapes::web_url(forge), repo.full_name);
    let clone = format!("{page}.git");
    let mut fields = json!({
        "node_id": format!("R_{}", repo.id), "default_branch": "main",
        "visibility": if repo.private { "private" } else { "public" },
        "html_url": page, "svn_url": page, "clone_url": clone, "git_url": clone, "ssh_url": clone,
        "description": null, "homepage": null, "language": null, "license": null, "mirror_url": null,
        "created_at": LONG_AGO, "updated_at": LONG_AGO, "pushed_at": LONG_AGO,
    });
    REPO_COUNTS.split(' ').for_each(|name| fields[name] = 0.into());
    REPO_FLAGS.split(' ').for_each(|name| fields[name] = false.into());
    with_links(fields, &repo_url(forge, repo), REPO_LINKS)
}

pub fn run(forge: &Forge, run: &Run) -> Value {
    let repo = &forge.repos[&run.repo];
    let repository = json!(shapes::repo(forge, repo));
    let sha = digest("commit", run.id);
    let author = json!({ "name": "developer", "email": "developer@example.com" });
    let fields = json!({
        "node_id": format!("WFR_{}", run.id), "name": "CI", "display_title": "Change something",
        "run_number": run.number, "event": "push", "workflow_id": 1, "path": ".github/workflows/ci.yml",
        "html_url": format!("{}/{}/actions/runs/{}", shapes::web_url(forge), repo.full_name, run.id),
        "head_branch": "main", "head_sha": sha, "pull_requests": [],
        "head_commit": {
            "id": sha, "tree_id": sha, "message": "Change something", "timestamp": run.created_at,
            "author": author, "committer": author,
        },
        "actor": shapes::account(forge, &developer()),
        "repository": repository, "head_repository": repository,
    });
    with_links(fields, &format!("{}/actions/runs/{}", repo_url(forge, repo), run.id), RUN_LINKS)
}

pub fn job(forge: &Forge, job: &Job) -> Value {
    let repo = repo_url(forge, &forge.repos[&job.repo]);
    let step = job.started_at.map(|started_at| {
        json!({
            "name": "Run", "number": 1, "status": job.state.status(),
            "conclusion": job.state.conclusion().map(|conclusion| conclusion.as_str()),
            "started_at": started_at, "completed_at": job.completed_at,
        })
    });
    json!({
        "node_id": format!("CR_{}", job.id), "workflow_name": "CI", "head_branch": "main",
        "head_sha": digest("commit", job.run), "steps": step.as_slice(),
        "run_url": format!("{repo}/actions/runs/{}", job.run),
        "check_run_url": format!("{repo}/check-runs/{}", job.id),
        "runner_group_id": job.runner.as_ref().map(|_| 1),
        "runner_group_name": job.runner.as_ref().map(|_| "Default"),
    })
}

fn repo_url(forge: &Forge, repo: &Repo) -> String {
    format!("{}/repos/{}", forge.settings.base_url, repo.full_name)
}
