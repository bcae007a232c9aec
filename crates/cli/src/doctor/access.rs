//! Checks whether the forge accepts the credentials, and lets them do each thing that Muster does.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use http::Method;
use muster_core::config::{Config, Forge};
use muster_core::model::repo::{Repo, Scope};
use muster_engine::error::{CallError, Failure, Rejection};
use muster_engine::forge::{Api, As, Gap};

use super::check::Finding;
use super::fallback;
use crate::connect::app::{self, Grant, Installation, Settings};
use crate::connect::needs::{self, Access};
use crate::forge::setup;
use crate::site::Site;
use crate::terminal::some_of;

pub const CALLS_AT_ONCE: usize = 4;
/// How many of each owner's repositories are tried, besides those that the config names and one of each pool.
const SAMPLE: usize = 3;

/// A forge that has accepted the credentials.
pub struct Reached {
    pub api: Api,
    pub app: Option<Settings>,
    /// A sample of the repositories, on which permissions are tried.
    pub repos: Vec<Repo>,
    /// What kept the search for repositories from being complete.
    gaps: Vec<Gap>,
}

pub async fn sign_in(site: &Site, api: Api) -> (Finding, Result<Reached, CallError>) {
    let uses_app = api.client.uses_app().await.unwrap_or_default();
    let answer = if uses_app {
        Settings::read(&api).await.map(Some)
    } else {
        api.client
            .send(
                Method::GET,
                setup(api.forge().kind).conventions().version_path,
                As::Owner(&Scope::Instance),
                None,
            )
            .await
            .map(|_| None)
    };
    let app = match answer {
        Ok(app) => app,
        Err(error) => return (judge_refusal(site, api.forge(), uses_app, &error), Err(error)),
    };
    let accepted = app.as_ref().map_or("the token".into(), |app| format!("the key of App {}", app.slug));
    let (found, gaps) = api.discover(None).await;
    let repos = sample(&site.config, api.forge(), &found);
    (Finding::pass(format!("the forge accepts {accepted}")), Ok(Reached { api, app, repos, gaps }))
}

fn judge_refusal(site: &Site, forge: &Forge, uses_app: bool, error: &CallError) -> Finding {
    let connect = site.command(&format!("connect {}", forge.name));
    match (error.failure, error.status) {
        (Failure::Refused, None) => Finding::fail(&error.body, format!("run `{connect}`")),
        (Failure::Refused, Some(401)) if uses_app => Finding::fail(
            error,
            format!(
                "generate a key on the App's settings page, and run `{connect} --app-id ID --key-file FILE`"
            ),
        ),
        (Failure::Refused, Some(401 | 403)) => Finding::fail(error, new_token(site, forge)),
        (Failure::Refused, _) => Finding::fail(error, "check the forge's `url` and `kind` in the config"),
        (_, None) => Finding::unchecked(format!(
            "this machine cannot reach the forge ({error}); the scan shows whether the functions can"
        )),
        _ => Finding::unchecked(error),
    }
}

fn new_token(site: &Site, forge: &Forge) -> String {
    let connect = site.command(&format!("connect {} --ask-token", forge.name));
    format!("{} and run `{connect}`", needs::token_advice(&site.config, forge))
}

fn sample(config: &Config, forge: &Forge, found: &BTreeSet<Repo>) -> Vec<Repo> {
    let first_of_pools: Vec<_> =
        config.pools_of(forge).filter_map(|pool| found.iter().find(|repo| pool.lists(repo))).collect();
    let mut taken: BTreeMap<String, usize> = BTreeMap::new();
    let mut among_first = |repo: &Repo| {
        let count = taken.entry(repo.owner().into()).or_default();
        *count += 1;
        *count <= SAMPLE
    };
    found
        .iter()
        .filter(|repo| {
            among_first(repo)
                || first_of_pools.contains(repo)
                || forge.named_repos().any(|named| named == **repo)
        })
        .cloned()
        .collect()
}

#[derive(Clone, Copy)]
enum Need {
    ReadJobs,
    ListRunners,
    ChangeRunners,
}

impl Need {
    fn words(self) -> &'static str {
        match self {
            Self::ReadJobs => "read the jobs",
            Self::ListRunners => "list the runners",
            Self::ChangeRunners => "register and remove the runners",
        }
    }

    async fn try_at(self, api: &Api, scope: &Scope) -> Result<(), CallError> {
        let setup = setup(api.forge().kind);
        let list = match self {
            Self::ReadJobs => setup.conventions().jobs_probe,
            Self::ListRunners => "runners?page=1",
            Self::ChangeRunners => return setup.probe_runner_changes(api, scope).await,
        };
        let path = format!("{}/actions/{list}", scope.path());
        api.client.send(Method::GET, &path, As::Owner(scope), None).await.map(drop)
    }
}

pub async fn permissions(site: &Site, reached: &Reached) -> Vec<Finding> {
    let Reached { api, app, repos, gaps } = reached;
    let forge = api.forge();
    let (mut findings, fix) = match app {
        None => (Vec::new(), new_token(site, forge)),
        Some(app) => {
            let findings = match app::installations(api).await {
                Ok((found, missing)) => {
                    let needed = needs::app_permissions(&site.config, forge);
                    let mut findings = vec![judge_app(forge, &needed, app, &found, &missing)];
                    findings.extend(fallback::examine(site, reached, app, &found).await);
                    findings
                }
                Err(gap) => vec![Finding::unchecked(gap)],
            };
            (findings, format!("give the App these repositories at {}", app.installation_page(forge)))
        }
    };
    if let Some(gap) = gaps.first() {
        findings.push(if gap.is_any(&[Rejection::Unauthorized, Rejection::Forbidden, Rejection::NotFound]) {
            Finding::fail(format!("cannot list the repositories: {gap}"), &fix)
        } else {
            Finding::unchecked(gap)
        });
    }
    if repos.is_empty() {
        let detail = format!("no repository in sight matches {}", forge.describe_repos());
        findings.push(Finding::fail(detail, format!("check `repos` in the config, or {fix}")));
        return findings;
    }

    let of_jobs: BTreeSet<_> = repos.iter().cloned().map(Scope::Repo).collect();
    let pools = site.config.pools_of(forge);
    let of_runners: BTreeSet<_> = pools
        .flat_map(|pool| repos.iter().filter(|repo| pool.lists(repo)).map(|repo| pool.scope_for(repo)))
        .collect();
    let wanted =
        [(Need::ReadJobs, &of_jobs), (Need::ListRunners, &of_runners), (Need::ChangeRunners, &of_runners)];
    for (need, scopes) in wanted.into_iter().filter(|(_, scopes)| !scopes.is_empty()) {
        let tries = stream::iter(scopes).map(async |scope| (scope, need.try_at(api, scope).await));
        findings.push(judge_tries(need, &tries.buffered(CALLS_AT_ONCE).collect::<Vec<_>>().await, &fix));
    }
    findings
}

fn judge_tries(need: Need, tries: &[(&Scope, Result<(), CallError>)], fix: &str) -> Finding {
    let errors = tries.iter().filter_map(|(scope, tried)| Some((scope, tried.as_ref().err()?)));
    let (refused, unanswered): (Vec<_>, Vec<_>) =
        errors.partition(|(_, error)| error.failure == Failure::Refused);
    match (refused.first(), unanswered.first()) {
        (Some((_, error)), _) => {
            let scopes = some_of(refused.iter().map(|(scope, _)| scope));
            Finding::fail(format!("may not {} of {scopes}: {error}", need.words()), fix)
        }
        (_, Some((_, error))) => Finding::unchecked(error),
        _ => Finding::pass(format!(
            "may {} of {}",
            need.words(),
            some_of(tries.iter().map(|(scope, _)| scope))
        )),
    }
}

fn judge_app(
    forge: &Forge,
    needed: &BTreeMap<&str, Access>,
    app: &Settings,
    installations: &[Installation],
    missing: &[String],
) -> Finding {
    let lacking = |grant: &Grant| {
        let lacking = needed.iter().filter(|(name, access)| grant.permissions.get(**name) < Some(access));
        let lacking = lacking.map(|(name, access)| format!("{name}: {access:?}").to_lowercase());
        Some(lacking.collect::<Vec<_>>().join(", ")).filter(|list| !list.is_empty())
    };
    if let Some(lacking) = lacking(&app.grant) {
        let fix =
            format!("add it at {}/permissions and accept the change in each installation", app.page(forge));
        return Finding::fail(format!("the App lacks {lacking}"), fix);
    }
    if !missing.is_empty() {
        let fix = format!("install it at {}", app.installation_page(forge));
        return Finding::fail(format!("the App is not installed on {}", some_of(missing)), fix);
    }
    for installation in installations {
        let owner = installation.owner();
        let page = &installation.html_url;
        if installation.suspended_at.is_some() {
            return Finding::fail(
                format!("{owner} has suspended the App"),
                format!("unsuspend it at {page}"),
            );
        }
        if let Some(lacking) = lacking(&installation.grant) {
            return Finding::fail(
                format!("{owner} has not accepted {lacking}"),
                format!("accept the request at {page}"),
            );
        }
    }
    let owners = some_of(installations.iter().map(Installation::owner));
    Finding::pass(format!("the App is installed on {owners}, with what the config needs"))
}
