//! This module checks a request to GitHub's REST API in GitHub's order, and routes it to its handler.

mod apps;
mod broker;
mod bulk;
mod limits;
mod repos;
mod runners;
mod runs;
mod shapes;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

pub use apps::App;
use apps::{create_access_token, get_app, get_installation, list_installations, token_manages_runners};
use http::StatusCode;
use limits::get_rate_limit;
use repos::{get_repo, list_installation_repos, list_org_repos, list_own_repos, list_public_repos};
use runners::{delete_runner, generate_jit_config, get_runner, get_runner_group, list_runners};
use runs::{get_job, get_run, list_jobs, list_runs};
use serde::Serialize;
use serde_json::json;
pub(super) use shapes::webhook_payload;

use super::model::{OwnerId, next};
use super::wire::{self, Answer, Incoming, Page, Refusal, Reply, parse_id, set_header};
use super::{Call, Forge, Owner, Repo, Scope};

const API_VERSIONS: [&str; 2] = ["2022-11-28", "2026-03-10"];

#[derive(Default)]
pub(super) struct GitHubState {
    pub installations: apps::Installations,
    allowances: BTreeMap<Caller, limits::Allowance>,
    sessions: BTreeMap<super::RunnerId, broker::Session>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Caller {
    /// All personal tokens belong to one user, who owns or administers everything.
    User,
    App,
    Installation(OwnerId),
}

impl Caller {
    fn reaches(self, owner: OwnerId) -> bool {
        self == Self::User || self == Self::Installation(owner)
    }
}

/// The repository or organisation that a path starts with.
#[derive(Clone, Copy)]
enum Subject<'a> {
    RepoName(&'a str, &'a str),
    RepoId(&'a str),
    OrgName(&'a str),
    OrgId(&'a str),
    None,
}

fn split_subject<'a>(path: &'a [&'a str]) -> (Subject<'a>, &'a [&'a str]) {
    match path {
        ["repos", owner, name, rest @ ..] => (Subject::RepoName(owner, name), rest),
        ["repositories", id, rest @ ..] => (Subject::RepoId(id), rest),
        ["orgs", login, rest @ ..] => (Subject::OrgName(login), rest),
        ["organizations", id, rest @ ..] => (Subject::OrgId(id), rest),
        _ => (Subject::None, path),
    }
}

fn call_of(method: &str, path: &[&str]) -> Call {
    match (method, split_subject(path).1) {
        ("POST", ["app", "installations", _, "access_tokens"]) => Call::AccessToken,
        ("GET", ["app"] | ["app", "installations"] | ["installation"] | ["users", _, "installation"]) => {
            Call::App
        }
        ("GET", ["rate_limit"]) => Call::RateLimit,
        ("GET", ["installation", "repositories"] | ["repos"] | ["user", "repos"] | ["users", _, "repos"]) => {
            Call::ListRepos
        }
        ("GET", []) => Call::GetRepo,
        ("GET", ["actions", "runs"]) => Call::ListRuns,
        ("GET", ["actions", "runs", _]) => Call::GetRun,
        ("GET", ["actions", "runs", _, "jobs"] | ["actions", "runs", _, "attempts", _, "jobs"]) => {
            Call::ListJobs
        }
        ("GET", ["actions", "jobs", _]) => Call::GetJob,
        ("POST", ["actions", "runners", "generate-jitconfig"]) => Call::Register,
        ("GET", ["actions", "runners"]) => Call::ListRunners,
        ("GET", ["actions", "runners", _]) => Call::GetRunner,
        ("DELETE", ["actions", "runners", _]) => Call::DeleteRunner,
        ("GET", ["actions", "runner-groups", _]) => Call::GetRunnerGroup,
        _ => Call::Other,
    }
}

pub(super) fn answer(forge: &mut Forge, request: &Incoming) -> Reply {
    let answer = match request.segments[..] {
        ["_runner", action] => runners::serve_stand_in_runner(forge, request, action),
        ["_runner", id, call] => parse_id(id).and_then(|id| broker::serve(forge, request, id, call)),
        _ => admit(forge, request),
    };
    let mut response = answer.unwrap_or_else(refuse);
    let id = format!("5A0D:{:08X}", next(&mut forge.ids.request));
    set_header(response.headers_mut(), "x-github-request-id", &id);
    response
}

pub(super) fn classify(forge: &Forge, request: &Incoming) -> (Call, Option<Scope>) {
    let scope = match split_subject(&request.segments).0 {
        Subject::RepoName(owner, name) => {
            forge.repos.find(&format!("{owner}/{name}")).map(|repo| Scope::Repo(repo.id))
        }
        Subject::RepoId(id) => id.parse().ok().filter(|&id| forge.repos.get(id).is_some()).map(Scope::Repo),
        Subject::OrgName(login) => forge.owners.find(login).map(|owner| Scope::Owner(owner.id)),
        Subject::OrgId(id) => id.parse().ok().filter(|&id| forge.owners.get(id).is_some()).map(Scope::Owner),
        Subject::None => None,
    };
    (call_of(request.method(), &request.segments), scope)
}

fn admit(forge: &mut Forge, request: &Incoming) -> Answer {
    if request.header("user-agent").is_none_or(str::is_empty) {
        return Err(Refusal::new(StatusCode::FORBIDDEN, "Request forbidden: it has no User-Agent header."));
    }
    if let Some(version) = request.header("x-github-api-version").filter(|v| !API_VERSIONS.contains(v)) {
        let message = format!("API version {version} is not supported.");
        return Err(Refusal::new(StatusCode::BAD_REQUEST, message));
    }
    let call = call_of(request.method(), &request.segments);
    let caller = apps::authenticate(forge, request, matches!(call, Call::App | Call::AccessToken))?;
    Ok(limits::metered(forge, request, caller, call, |forge| {
        route(forge, request, caller, call).unwrap_or_else(refuse)
    }))
}

fn route(forge: &mut Forge, request: &Incoming, caller: Caller, call: Call) -> Answer {
    let (subject, rest) = split_subject(&request.segments);
    let scope = resolve(forge, request, caller, subject, rest)?;
    let now = request.now;
    match (call, scope, rest) {
        (Call::App, None, ["app"]) => get_app(forge),
        (Call::App, None, ["app", _]) => Ok(list_installations(forge, request)),
        (Call::App, None, ["users", login, _]) => {
            get_installation(forge, forge.owners.find(login).map(|owner| owner.id))
        }
        (Call::App, Some(Scope::Owner(owner)), [_]) => get_installation(forge, Some(owner)),
        (Call::App, Some(Scope::Repo(repo)), [_]) => get_installation(forge, Some(forge.repos[&repo].owner)),
        (Call::AccessToken, None, [_, _, id, _]) => create_access_token(forge, parse_id(id)?, now),
        (Call::RateLimit, None, _) => get_rate_limit(forge, caller, now),

        (Call::ListRepos, None, ["installation", _]) => list_installation_repos(forge, request, caller),
        (Call::ListRepos, None, ["user", _]) => list_own_repos(forge, request, caller),
        (Call::ListRepos, None, ["users", login, _]) => list_public_repos(forge, request, login),
        (Call::ListRepos, Some(Scope::Owner(org)), [_]) => Ok(list_org_repos(forge, request, caller, org)),
        (Call::GetRepo, Some(Scope::Repo(repo)), _) => Ok(get_repo(forge, request, repo)),

        (Call::ListRuns, Some(Scope::Repo(repo)), _) => list_runs(forge, request, repo),
        (Call::GetRun, Some(Scope::Repo(repo)), [.., id]) => get_run(forge, request, repo, parse_id(id)?),
        (Call::ListJobs, Some(Scope::Repo(repo)), [.., id, "attempts", attempt, _]) => {
            list_jobs(forge, request, repo, parse_id(id)?, Some(parse_id(attempt)?))
        }
        (Call::ListJobs, Some(Scope::Repo(repo)), [.., id, _]) => {
            list_jobs(forge, request, repo, parse_id(id)?, None)
        }
        (Call::GetJob, Some(Scope::Repo(repo)), [.., id]) => get_job(forge, request, repo, parse_id(id)?),

        (_, Some(scope), ["actions", "runners" | "runner-groups", ..])
            if !caller.reaches(forge.owner_of(scope)) || !token_manages_runners(forge, request) =>
        {
            Err(not_accessible())
        }
        (Call::GetRunnerGroup, Some(Scope::Owner(org)), [.., id]) => {
            get_runner_group(forge, request, org, parse_id(id)?)
        }
        (Call::Register, Some(Scope::Repo(repo)), _) if forge.repos[&repo].refuses_runners => {
            let message = "Repository level self-hosted runners are disabled on this repository";
            Err(Refusal::new(StatusCode::FORBIDDEN, message))
        }
        (Call::Register, Some(scope), _) => generate_jit_config(forge, request, scope),
        (Call::ListRunners, Some(scope), _) => Ok(list_runners(forge, request, scope)),
        (Call::GetRunner, Some(scope), [.., id]) => get_runner(forge, request, scope, parse_id(id)?),
        (Call::DeleteRunner, Some(scope), [.., id]) => delete_runner(forge, scope, parse_id(id)?, now),
        _ => Err(Refusal::not_found()),
    }
}

fn resolve(
    forge: &Forge,
    request: &Incoming,
    caller: Caller,
    subject: Subject,
    rest: &[&str],
) -> Result<Option<Scope>, Refusal> {
    let organisation = |owner: &Owner| (!owner.personal).then_some(Scope::Owner(owner.id));
    let scope = match subject {
        Subject::None => return Ok(None),
        Subject::OrgName(login) => forge.owners.find(login).and_then(organisation),
        Subject::OrgId(id) => forge.owners.get(parse_id(id)?).and_then(organisation),
        Subject::RepoId(id) => forge.repos.get(parse_id(id)?).map(|repo| open(repo, caller)).transpose()?,
        Subject::RepoName(owner, name) => {
            let full_name = format!("{owner}/{name}");
            let repo = forge.repos.find(&full_name).ok_or_else(Refusal::not_found)?;
            let scope = open(repo, caller)?;
            if !repo.full_name.eq_ignore_ascii_case(&full_name) {
                let is_read = request.method() == "GET";
                let status =
                    if is_read { StatusCode::MOVED_PERMANENTLY } else { StatusCode::TEMPORARY_REDIRECT };
                let location = url_by_id(forge, scope, rest) + &request.query_suffix();
                return Err(Refusal::plain(status).with_header("location", location));
            }
            Some(scope)
        }
    };
    scope.map(Some).ok_or_else(Refusal::not_found)
}

/// Returns a URL that names its repository or organisation by id, as redirects and `Link` headers do.
fn url_by_id(forge: &Forge, scope: Scope, rest: &[&str]) -> String {
    let base = &forge.settings.base_url;
    let subject = match scope {
        Scope::Repo(id) => format!("{base}/repositories/{id}"),
        Scope::Owner(id) => format!("{base}/organizations/{id}"),
        Scope::Instance => base.clone(),
    };
    rest.iter().fold(subject, |url, segment| url + "/" + segment)
}

/// Adds the `Link` header to one page of `reachable` rows. `scope` is the subject that the path starts with.
fn with_link_header(
    forge: &Forge,
    mut response: Reply,
    request: &Incoming,
    scope: Scope,
    reachable: usize,
) -> Reply {
    let url = || url_by_id(forge, scope, split_subject(&request.segments).1);
    if response.status() == StatusCode::OK
        && let Some(link) = page(request).link(reachable, request, url)
    {
        set_header(response.headers_mut(), "link", &link);
    }
    response
}

fn open(repo: &Repo, caller: Caller) -> Result<Scope, Refusal> {
    let visible = !repo.private || caller == Caller::App || caller.reaches(repo.owner);
    match repo.broken {
        _ if repo.removed || !visible => Err(Refusal::not_found()),
        Some(StatusCode::FORBIDDEN) => Err(not_accessible()),
        Some(status) => Err(Refusal::plain(status)),
        None => Ok(Scope::Repo(repo.id)),
    }
}

fn not_accessible() -> Refusal {
    Refusal::new(StatusCode::FORBIDDEN, "Resource not accessible by integration")
}

fn refuse(refusal: Refusal) -> Reply {
    refusal.reply(&json!({
        "message": refusal.message,
        "documentation_url": "https://docs.github.com/rest",
        "status": refusal.status.as_str(),
    }))
}

fn page(request: &Incoming) -> Page {
    Page {
        number: request.positive("page").unwrap_or(1),
        size: request.positive("per_page").unwrap_or(30).min(100),
    }
}

/// Answers 304 if the client has seen `content`, which stands for everything in the body that can change.
/// The token is part of the ETag, so a new token invalidates every ETag.
fn conditional<T: Serialize>(request: &Incoming, content: impl Hash, body: impl FnOnce() -> T) -> Reply {
    let mut hasher = DefaultHasher::new();
    (request.token(), content).hash(&mut hasher);
    let etag = format!("W/\"{:016x}\"", hasher.finish());
    let seen =
        request.header("if-none-match").is_some_and(|known| known.trim_start_matches("W/") == &etag[2..]);
    let mut response = if seen { wire::empty(StatusCode::NOT_MODIFIED) } else { wire::ok(&body()) };
    set_header(response.headers_mut(), "etag", &etag);
    response
}
