//! These handlers serve GitHub's repositories.

use serde::Serialize;

use super::shapes::RepoShape;
use super::{Caller, conditional, not_accessible, page, shapes, with_link_header};
use crate::forge::wire::{Answer, Incoming, Refusal, Reply};
use crate::forge::{Forge, OwnerId, Repo, RepoId, Scope};

#[derive(Serialize)]
struct RepoList<'a> {
    total_count: usize,
    repository_selection: &'static str,
    repositories: Vec<RepoShape<'a>>,
}

pub(super) fn get_repo(forge: &Forge, request: &Incoming, id: RepoId) -> Reply {
    let repo = &forge.repos[&id];
    conditional(request, content(repo), || shapes::repo(forge, repo))
}

pub(super) fn list_installation_repos(forge: &Forge, request: &Incoming, caller: Caller) -> Answer {
    let Caller::Installation(owner) = caller else { return Err(not_accessible()) };
    let envelope =
        |total_count, repositories| RepoList { total_count, repository_selection: "all", repositories };
    Ok(repo_page(forge, request, Scope::Instance, forge.repos_in(Scope::Owner(owner)), envelope))
}

pub(super) fn list_own_repos(forge: &Forge, request: &Incoming, caller: Caller) -> Answer {
    if caller != Caller::User {
        return Err(not_accessible());
    }
    Ok(repo_page(forge, request, Scope::Instance, forge.repos_in(Scope::Instance), |_, rows| rows))
}

pub(super) fn list_public_repos(forge: &Forge, request: &Incoming, login: &str) -> Answer {
    let owner = forge.owners.find(login).ok_or_else(Refusal::not_found)?;
    let public = forge.repos_in(Scope::Owner(owner.id)).filter(|repo| !repo.private);
    Ok(repo_page(forge, request, Scope::Instance, public, |_, rows| rows))
}

pub(super) fn list_org_repos(forge: &Forge, request: &Incoming, caller: Caller, org: OwnerId) -> Reply {
    let visible = forge.repos_in(Scope::Owner(org)).filter(|repo| !repo.private || caller.reaches(org));
    let wanted = visible.filter(|repo| match request.param("type") {
        Some("public") => !repo.private,
        Some("private") => repo.private,
        _ => true,
    });
    repo_page(forge, request, Scope::Owner(org), wanted, |_, rows| rows)
}

fn repo_page<'a, T: Serialize>(
    forge: &'a Forge,
    request: &Incoming,
    path_scope: Scope,
    repos: impl Iterator<Item = &'a Repo>,
    envelope: impl FnOnce(usize, Vec<RepoShape<'a>>) -> T,
) -> Reply {
    let all: Vec<_> = repos.collect();
    let rows = || page(request).of(all.iter().copied());
    let body = || envelope(all.len(), rows().map(|repo| shapes::repo(forge, repo)).collect());
    let response = conditional(request, (all.len(), rows().map(content).collect::<Vec<_>>()), body);
    with_link_header(forge, response, request, path_scope, all.len())
}

fn content(repo: &Repo) -> (RepoId, &str, bool, bool) {
    (repo.id, &repo.full_name, repo.archived, repo.private)
}
