//! These handlers list Gitea's repositories. Only these lists carry `Link` and `X-Total-Count`.

use serde::Serialize;

use super::shapes::RepoShape;
use super::{numbered_page, shapes};
use crate::forge::wire::{self, Incoming, Reply, set_header};
use crate::forge::{Forge, Repo, Scope};

#[derive(Serialize)]
struct SearchResults<'a> {
    ok: bool,
    data: Vec<RepoShape<'a>>,
}

pub(super) fn list_owner_repos(forge: &Forge, request: &Incoming, owner: Scope) -> Reply {
    repo_page(forge, request, forge.repos_in(owner).collect(), |rows| rows)
}

pub(super) fn search_repos(forge: &Forge, request: &Incoming) -> Reply {
    let keyword = request.param("q").unwrap_or_default().to_ascii_lowercase();
    let archived = request.param("archived").map(|value| value == "true");
    let private = request.param("is_private").map(|value| value == "true");
    let found = forge
        .repos_in(Scope::Instance)
        .filter(|repo| archived.is_none_or(|archived| repo.archived == archived))
        .filter(|repo| private.is_none_or(|private| repo.private == private))
        .filter(|repo| keyword.is_empty() || repo.name().to_ascii_lowercase().contains(&keyword));
    repo_page(forge, request, found.collect(), |data| SearchResults { ok: true, data })
}

fn repo_page<'a, T: Serialize>(
    forge: &'a Forge,
    request: &Incoming,
    all: Vec<&'a Repo>,
    envelope: impl FnOnce(Vec<RepoShape<'a>>) -> T,
) -> Reply {
    let page = numbered_page(request);
    let mut response =
        wire::ok(&envelope(page.of(all.iter()).map(|repo| shapes::repo(forge, repo)).collect()));
    response.headers_mut().insert("x-total-count", all.len().into());
    let url = || format!("{}/{}", forge.settings.base_url, request.segments.join("/"));
    if let Some(link) = page.link(all.len(), request, url) {
        set_header(response.headers_mut(), "link", &link);
    }
    response
}
