//! Gitea 1.25's REST API: tokens and their scopes, and its routes.

mod jobs;
mod protocol;
mod repos;
mod runners;
mod shapes;

use bytes::Bytes;
use http::{Response, StatusCode};
use serde_json::json;

use super::wire::{self, Answer, Incoming, Page, Refusal, parse_id};
use super::{Call, Forge, Scope};

const DEFAULT_PAGE_SIZE: usize = 30;

/// Gitea's message for a missing repository, job or route. A missing runner has its own.
const NOT_FOUND: &str = "not found";

impl Forge {
    pub(super) fn answer_as_gitea(&mut self, request: &Incoming) -> Response<Bytes> {
        match request.segments[..] {
            ["api", "actions", "runner.v1.RunnerService", method] => self.serve_gitea_runner(request, method),
            ["api", "v1", ref path @ ..] => {
                let call = classify(request.method(), path);
                self.count(call, request.now).paid += 1;
                self.route_gitea(request, call, path).unwrap_or_else(|refusal| self.refuse_as_gitea(&refusal))
            }
            _ => wire::empty(StatusCode::NOT_FOUND),
        }
    }

    pub(super) fn classify_as_gitea(&self, request: &Incoming) -> (Call, Option<Scope>) {
        let path = match request.segments[..] {
            ["api", "actions", _, "Register"] => {
                let message: serde_json::Value =
                    serde_json::from_slice(request.http.body()).unwrap_or_default();
                let scope = message["token"].as_str().and_then(|token| self.registration_tokens.get(token));
                return (Call::Register, scope.copied());
            }
            ["api", "v1", ref path @ ..] => path,
            _ => return (Call::Other, None),
        };
        let scope = match path {
            ["repos", owner, name, ..] => self.find_repo(owner, name).map(|(repo, _)| Scope::Repo(repo.id)),
            ["repositories", id] => id.parse().ok().filter(|id| self.repos.contains_key(id)).map(Scope::Repo),
            ["orgs" | "users", login, ..] => self.find_owner(login).map(|owner| Scope::Owner(owner.id)),
            _ => None,
        };
        (classify(request.method(), path), scope)
    }

    fn route_gitea(&mut self, request: &Incoming, call: Call, path: &[&str]) -> Answer {
        if request.token().is_some_and(|token| !self.tokens.contains_key(token)) {
            return Err(Refusal::new(StatusCode::UNAUTHORIZED, "invalid username, password or token"));
        }
        let (category, scope, rest) = match path {
            ["version"] => return Ok(wire::ok(&json!({ "version": "1.25.5" }))),
            ["settings", "api"] => return Ok(self.api_settings()),
            ["repos", "search"] => ("repository", Ok(Scope::Instance), &path[1..]),
            ["repos", owner, name, rest @ ..] => {
                ("repository", self.open_repo(request, owner, name, rest), rest)
            }
            ["repositories", id] => ("repository", self.open_repo_by_id(id), &[][..]),
            ["orgs", login, rest @ ..] => ("organization", owner_scope(self.find_organisation(login)), rest),
            ["users", login, rest @ ..] => ("user", owner_scope(self.find_owner(login)), rest),
            ["admin", rest @ ..] => ("admin", Ok(Scope::Instance), rest),
            _ => return Err(Refusal::not_found()),
        };
        self.require_scope(request, category)?;
        match (call, scope?, rest) {
            (Call::GetRepo, Scope::Repo(repo), _) => Ok(wire::ok(&self.gitea_repo(&self.repos[&repo]))),
            (Call::ListRepos, Scope::Instance, ["search"]) => Ok(self.search_repos(request)),
            (Call::ListRepos, scope @ Scope::Owner(_), _) => Ok(self.list_owner_repos(request, scope)),
            _ if category == "user" => Err(Refusal::not_found()),
            (Call::ListJobs, scope, [_, _]) => self.list_scope_jobs(request, scope),
            (Call::ListJobs, Scope::Repo(repo), [_, _, run, _]) => {
                self.list_run_jobs(request, repo, parse_id(run)?)
            }
            (Call::GetJob, Scope::Repo(repo), [.., id]) => self.show_job(repo, parse_id(id)?),
            (Call::RegistrationToken, Scope::Repo(repo), _) if self.repos[&repo].refuses_runners => {
                Err(Refusal::new(StatusCode::FORBIDDEN, "user should be the owner of the repo"))
            }
            (Call::RegistrationToken, scope, _) => Ok(self.registration_token(scope)),
            (Call::ListRunners, scope, _) => Ok(self.list_scope_runners(request, scope)),
            (Call::GetRunner, scope, [.., id]) => self.show_runner(scope, parse_id(id)?, request.now),
            (Call::DeleteRunner, scope, [.., id]) => self.deregister(scope, parse_id(id)?, request.now),
            _ => Err(Refusal::not_found()),
        }
    }

    fn require_scope(&self, request: &Incoming, category: &str) -> Result<(), Refusal> {
        let token =
            request.token().ok_or_else(|| Refusal::new(StatusCode::UNAUTHORIZED, "token is required"))?;
        let needed = if request.method() == "GET" { "read" } else { "write" };
        let scopes = &self.tokens[token];
        let suffices = |scope: &String| match scope.split_once(':') {
            Some((level, granted)) => granted == category && (level == needed || level == "write"),
            None => scope == "all",
        };
        if scopes.iter().any(suffices) {
            return Ok(());
        }
        let message = format!(
            "token does not have at least one of required scope(s), required=[{needed}:{category}], token scope={}",
            scopes.join(",")
        );
        Err(Refusal::new(StatusCode::FORBIDDEN, message))
    }

    fn open_repo(
        &self,
        request: &Incoming,
        owner: &str,
        name: &str,
        rest: &[&str],
    ) -> Result<Scope, Refusal> {
        let (repo, renamed) = self.find_repo(owner, name).ok_or_else(Refusal::not_found)?;
        if renamed {
            let url = rest.iter().fold(self.gitea_repo_url(repo), |url, segment| url + "/" + segment);
            let moved = Refusal::plain(StatusCode::MOVED_PERMANENTLY);
            return Err(moved.with_header("location", url + &request.query_suffix()));
        }
        repo.broken.map_or(Ok(Scope::Repo(repo.id)), |status| Err(Refusal::plain(status)))
    }

    fn open_repo_by_id(&self, id: &str) -> Result<Scope, Refusal> {
        let repo =
            self.repos.get(&parse_id(id)?).filter(|repo| !repo.removed).ok_or_else(Refusal::not_found)?;
        repo.broken.map_or(Ok(Scope::Repo(repo.id)), |status| Err(Refusal::plain(status)))
    }

    fn api_settings(&self) -> Response<Bytes> {
        wire::ok(&json!({
            "max_response_items": self.settings.max_page_size, "default_paging_num": DEFAULT_PAGE_SIZE,
            "default_git_trees_per_page": 1000, "default_max_blob_size": 10_485_760,
            "default_max_response_size": 104_857_600,
        }))
    }

    fn numbered_page(&self, request: &Incoming) -> Page {
        let size = request.positive("limit").unwrap_or(DEFAULT_PAGE_SIZE).min(self.settings.max_page_size);
        Page { number: request.positive("page").unwrap_or(1), size }
    }

    /// Lists of jobs and runners return everything when no page is named.
    fn page_or_all(&self, request: &Incoming) -> Page {
        request.positive("page").map_or(Page { number: 1, size: usize::MAX }, |_| self.numbered_page(request))
    }

    fn refuse_as_gitea(&self, refusal: &Refusal) -> Response<Bytes> {
        let mut body =
            json!({ "message": refusal.message, "url": format!("{}/api/swagger", self.settings.base_url) });
        if refusal.status == StatusCode::NOT_FOUND {
            body["errors"] = json!(null);
            if refusal.message.eq_ignore_ascii_case(NOT_FOUND) {
                (body["message"], body["errors"]) = (json!(NOT_FOUND), json!(["resource does not exist"]));
            }
        }
        refusal.reply(&body)
    }
}

fn owner_scope(owner: Option<&super::model::Owner>) -> Result<Scope, Refusal> {
    owner.map(|owner| Scope::Owner(owner.id)).ok_or_else(Refusal::not_found)
}

fn classify(method: &str, path: &[&str]) -> Call {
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
