//! This module checks the token of a request to Gitea 1.25's REST API, and routes it to its handler.

mod jobs;
mod protocol;
mod repos;
mod runners;
mod shapes;

use http::StatusCode;
use serde_json::json;
pub(super) use shapes::webhook_payload;

use super::wire::{self, Answer, Incoming, Page, Refusal, Reply, parse_id};
use super::{Call, Forge, Owner, Scope};

const DEFAULT_PAGE_SIZE: usize = 30;
const MAX_PAGE_SIZE: usize = 50;

/// Gitea gives this message for a missing repository, job or route, but not for a missing runner.
const NOT_FOUND: &str = "not found";

pub(super) fn answer(forge: &mut Forge, request: &Incoming) -> Reply {
    match request.segments[..] {
        ["api", "actions", "runner.v1.RunnerService", method] => protocol::serve(forge, request, method),
        ["api", "v1", ref path @ ..] => {
            let call = call_of(request.method(), path);
            forge.usage.count(call).paid += 1;
            route(forge, request, call, path).unwrap_or_else(|refusal| refuse(forge, &refusal))
        }
        _ => wire::empty(StatusCode::NOT_FOUND),
    }
}

pub(super) fn classify(forge: &Forge, request: &Incoming) -> (Call, Option<Scope>) {
    let path = match request.segments[..] {
        ["api", "actions", _, "Register"] => {
            let message: serde_json::Value = serde_json::from_slice(request.http.body()).unwrap_or_default();
            let scope = message["token"].as_str().and_then(|token| forge.registration_tokens.get(token));
            return (Call::Register, scope.copied());
        }
        ["api", "v1", ref path @ ..] => path,
        _ => return (Call::Other, None),
    };
    let scope = match path {
        ["repos", owner, name, ..] => {
            forge.repos.find(&format!("{owner}/{name}")).map(|repo| Scope::Repo(repo.id))
        }
        ["repositories", id] => id.parse().ok().filter(|&id| forge.repos.get(id).is_some()).map(Scope::Repo),
        ["orgs" | "users", login, ..] => forge.owners.find(login).map(|owner| Scope::Owner(owner.id)),
        _ => None,
    };
    (call_of(request.method(), path), scope)
}

fn route(forge: &mut Forge, request: &Incoming, call: Call, path: &[&str]) -> Answer {
    if request.token().is_some_and(|token| !forge.tokens.contains_key(token)) {
        return Err(Refusal::new(StatusCode::UNAUTHORIZED, "invalid username, password or token"));
    }
    let (category, scope, rest) = match path {
        ["version"] => return Ok(wire::ok(&json!({ "version": "1.25.5" }))),
        ["settings", "api"] => return Ok(api_settings()),
        ["repos", "search"] => ("repository", Ok(Scope::Instance), &path[1..]),
        ["repos", owner, name, rest @ ..] => {
            ("repository", open_repo(forge, request, &format!("{owner}/{name}"), rest), rest)
        }
        ["repositories", id] => ("repository", open_repo_by_id(forge, id), &[][..]),
        ["orgs", login, rest @ ..] => {
            ("organization", owner_scope(forge.owners.find(login).filter(|owner| !owner.personal)), rest)
        }
        ["users", login, rest @ ..] => ("user", owner_scope(forge.owners.find(login)), rest),
        ["admin", rest @ ..] => ("admin", Ok(Scope::Instance), rest),
        _ => return Err(Refusal::not_found()),
    };
    require_scope(forge, request, category)?;
    match (call, scope?, rest) {
        (Call::GetRepo, Scope::Repo(repo), _) => Ok(wire::ok(&shapes::repo(forge, &forge.repos[&repo]))),
        (Call::ListRepos, Scope::Instance, ["search"]) => Ok(repos::search_repos(forge, request)),
        (Call::ListRepos, scope @ Scope::Owner(_), _) => Ok(repos::list_owner_repos(forge, request, scope)),
        _ if category == "user" => Err(Refusal::not_found()),
        (Call::ListJobs, scope, [_, _]) => jobs::list_jobs(forge, request, scope),
        (Call::ListJobs, Scope::Repo(repo), [_, _, run, _]) => {
            jobs::list_run_jobs(forge, request, repo, parse_id(run)?)
        }
        (Call::GetJob, Scope::Repo(repo), [.., id]) => jobs::get_job(forge, repo, parse_id(id)?),
        (Call::RegistrationToken, Scope::Repo(repo), _) if forge.repos[&repo].refuses_runners => {
            Err(Refusal::new(StatusCode::FORBIDDEN, "user should be the owner of the repo"))
        }
        (Call::RegistrationToken, scope, _) => Ok(runners::registration_token(forge, scope)),
        (Call::ListRunners, scope, _) => Ok(runners::list_runners(forge, request, scope)),
        (Call::GetRunner, scope, [.., id]) => runners::get_runner(forge, scope, parse_id(id)?, request.now),
        (Call::DeleteRunner, scope, [.., id]) => {
            runners::delete_runner(forge, scope, parse_id(id)?, request.now)
        }
        _ => Err(Refusal::not_found()),
    }
}

fn require_scope(forge: &Forge, request: &Incoming, category: &str) -> Result<(), Refusal> {
    let token = request.token().ok_or_else(|| Refusal::new(StatusCode::UNAUTHORIZED, "token is required"))?;
    let needed = if request.method() == "GET" { "read" } else { "write" };
    let scopes = &forge.tokens[token];
    let suffices = |scope: &String| match scope.split_once(':') {
        Some((level, granted)) => granted == category && (level == needed || level == "write"),
        None => scope == "all",
    };
    if scopes.iter().any(suffices) {
        return Ok(());
    }
    let message = format!(
        "token does not have at least one of required scope(s), required=[{needed}:{category}], \
        token scope={}",
        scopes.join(",")
    );
    Err(Refusal::new(StatusCode::FORBIDDEN, message))
}

fn open_repo(forge: &Forge, request: &Incoming, full_name: &str, rest: &[&str]) -> Result<Scope, Refusal> {
    let repo = forge.repos.find(full_name).ok_or_else(Refusal::not_found)?;
    if !repo.full_name.eq_ignore_ascii_case(full_name) {
        let url = rest.iter().fold(shapes::repo_url(forge, repo), |url, segment| url + "/" + segment);
        let moved = Refusal::plain(StatusCode::MOVED_PERMANENTLY);
        return Err(moved.with_header("location", url + &request.query_suffix()));
    }
    repo.broken.map_or(Ok(Scope::Repo(repo.id)), |status| Err(Refusal::plain(status)))
}

fn open_repo_by_id(forge: &Forge, id: &str) -> Result<Scope, Refusal> {
    let repo = forge.repos.get(parse_id(id)?).filter(|repo| !repo.removed).ok_or_else(Refusal::not_found)?;
    repo.broken.map_or(Ok(Scope::Repo(repo.id)), |status| Err(Refusal::plain(status)))
}

fn api_settings() -> Reply {
    wire::ok(&json!({
        "max_response_items": MAX_PAGE_SIZE, "default_paging_num": DEFAULT_PAGE_SIZE,
        "default_git_trees_per_page": 1000, "default_max_blob_size": 10_485_760,
        "default_max_response_size": 104_857_600,
    }))
}

fn numbered_page(request: &Incoming) -> Page {
    let size = request.positive("limit").unwrap_or(DEFAULT_PAGE_SIZE).min(MAX_PAGE_SIZE);
    Page { number: request.positive("page").unwrap_or(1), size }
}

/// Returns the requested page. Gitea's lists of jobs and runners return every row when no page is named.
fn page_or_all(request: &Incoming) -> Page {
    request.positive("page").map_or(Page { number: 1, size: usize::MAX }, |_| numbered_page(request))
}

fn refuse(forge: &Forge, refusal: &Refusal) -> Reply {
    let mut body =
        json!({ "message": refusal.message, "url": format!("{}/api/swagger", forge.settings.base_url) });
    if refusal.status == StatusCode::NOT_FOUND {
        body["errors"] = json!(null);
        if refusal.message.eq_ignore_ascii_case(NOT_FOUND) {
            body["message"] = json!(NOT_FOUND);
            body["errors"] = json!(["resource does not exist"]);
        }
    }
    refusal.reply(&body)
}

fn owner_scope(owner: Option<&Owner>) -> Result<Scope, Refusal> {
    owner.map(|owner| Scope::Owner(owner.id)).ok_or_else(Refusal::not_found)
}

fn call_of(method: &str, path: &[&str]) -> Call {
    match (method, path) {
        ("GET", ["repos", "search"] | ["orgs" | "users", _, "repos"]) => Call::ListRepos,
        ("GET", ["repos", _, _] | ["repositories", _]) => Call::GetRepo,
        (
            _,
            ["repos", _, _, "actions", rest @ ..]
            | ["orgs", _, "actions", rest @ ..]
            | ["admin", "actions", rest @ ..],
        ) => match (method, rest) {
            ("GET", ["jobs"] | ["runs", _, "jobs"]) => Call::ListJobs,
            ("GET", ["jobs", _]) => Call::GetJob,
            ("POST", ["runners", "registration-token"]) => Call::RegistrationToken,
            ("GET", ["runners"]) => Call::ListRunners,
            ("GET", ["runners", _]) => Call::GetRunner,
            ("DELETE", ["runners", _]) => Call::DeleteRunner,
            _ => Call::Other,
        },
        _ => Call::Other,
    }
}
