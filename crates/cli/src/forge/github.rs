//! The parts of `muster connect` and `muster doctor` that are specific to GitHub. What concerns only its Apps is in
//! `connect::app` and `connect::manifest`.

use anyhow::Context;
use async_trait::async_trait;
use http::Method;
use jiff::Timestamp;
use muster_core::config::{Config, Forge, Pool, ScopeLevel};
use muster_core::model::repo::Scope;
use muster_core::time::{Time, hours};
use muster_engine::error::{CallError, Rejection};
use muster_engine::forge::{Api, As};
use muster_engine::ports::clock::Clock;
use muster_engine::ports::secrets::Secret;
use serde::Deserialize;
use serde_json::json;

use super::{Conventions, Setup, expect_refusal};
use crate::connect::hooks::Hook;
use crate::connect::needs;
use crate::doctor::{Finding, Reached, version_numbers};

pub struct Github;

#[async_trait]
impl Setup for Github {
    fn conventions(&self) -> &'static Conventions {
        &Conventions {
            token_page: "settings/tokens/new",
            version_path: "/meta",
            jobs_probe: "runs?per_page=1",
            usual_labels: &["self-hosted"],
            newest_runner: [2, 336],
            // GitHub soon refuses an older runner, so the advice cannot be to go back to one.
            advice_on_newer_runner: "upgrade Muster when a newer version is out",
            can_change_hook_secret: true,
            lists_deliveries: true,
        }
    }

    fn token_scopes(&self, config: &Config, forge: &Forge) -> Vec<(&'static str, bool)> {
        vec![
            ("repo", true),
            ("admin:org", needs::registers_at(config, forge, ScopeLevel::Organization)),
            ("admin:org_hook", forge.webhooks && needs::has_wildcard(forge)),
        ]
    }

    async fn probe_runner_changes(&self, api: &Api, scope: &Scope) -> Result<(), CallError> {
        let path = format!("{}/actions/runners/generate-jitconfig", scope.path());
        let nameless = json!({"name": "", "labels": [], "runner_group_id": 1});
        expect_refusal(
            api.client.send(Method::POST, &path, As::Owner(scope), Some(&nameless)).await,
            Rejection::Unprocessable,
        )
    }

    fn complete_hook(&self, hook: &mut Hook, url: &str, _secret: &Secret) {
        // The other settings are read-only.
        hook.other_settings.clear();
        hook.other_settings.insert("name".into(), "web".into());
        hook.config.insert("url".into(), url.into());
    }

    async fn hides_authorization(&self, _api: &Api) -> bool {
        false
    }

    fn judge_version(&self, version: Option<&str>) -> Finding {
        let Some(text) = version else { return Finding::pass("hosted by GitHub, and so current") };
        match version_numbers(text) {
            None => Finding::unchecked(format!("{text:?} is not a version")),
            Some(number) if number < [3, 17, 0] => Finding::warn(
                format!("GitHub Enterprise Server {text} is older than the API that Muster was written to"),
                "upgrade to 3.17 or later if runners fail to register",
            ),
            Some(_) => Finding::pass(format!("GitHub Enterprise Server {text}")),
        }
    }

    async fn judge_runner(
        &self,
        version: &str,
        pool: &Pool,
        reached: Option<&Reached>,
        deploy: &str,
    ) -> Finding {
        let schedule = async {
            let Reached { api, repos, .. } = reached.context("the forge was not reached")?;
            let scope = pool.scope_for(repos.first().context("there is no repository to ask about")?);
            let path = format!("{}/actions/runners/deprecations/{version}", scope.path());
            anyhow::Ok(api.client.get(&path, As::Owner(&scope)).await?)
        };
        match schedule.await {
            Ok(schedule) => judge_end_of_life(version, &schedule, Clock::System.now(), deploy),
            Err(error) => Finding::unchecked(error.context(format!("the end of life of version {version}"))),
        }
    }
}

#[derive(Deserialize)]
struct Deprecation {
    registration_deprecates_at: Option<Timestamp>,
    runtime_deprecates_at: Option<Timestamp>,
}

fn judge_end_of_life(version: &str, schedule: &Deprecation, now: Time, deploy: &str) -> Finding {
    let fix = format!("rebuild the pool's image on the newest runner; if its name changes, run `{deploy}`");
    // Every runner registers afresh, so the earlier date counts.
    let end =
        [schedule.registration_deprecates_at, schedule.runtime_deprecates_at].into_iter().flatten().min();
    match end.map(Time::from) {
        None => Finding::pass(format!("version {version}, with no end of life announced")),
        Some(end) if end <= now => {
            Finding::fail(format!("GitHub has refused version {version} since {end}"), fix)
        }
        Some(end) if end <= now + hours(14 * 24) => {
            Finding::warn(format!("GitHub will refuse version {version} from {end}"), fix)
        }
        Some(end) => Finding::pass(format!("version {version}, good until {end}")),
    }
}
