//! The parts of `muster connect` and `muster doctor` that are specific to Gitea.

use async_trait::async_trait;
use http::Method;
use muster_core::config::{Config, Forge, Pool, ScopeLevel};
use muster_core::model::repo::Scope;
use muster_engine::error::{CallError, Rejection};
use muster_engine::forge::{Api, As};
use muster_engine::ports::secrets::Secret;
use serde_json::Value;

use super::{Conventions, Setup, expect_refusal};
use crate::connect::hooks::{self, Hook};
use crate::connect::needs;
use crate::doctor::{Finding, Reached, version_numbers};

pub struct Gitea;

#[async_trait]
impl Setup for Gitea {
    fn conventions(&self) -> &'static Conventions {
        &Conventions {
            token_page: "user/settings/applications",
            version_path: "/version",
            jobs_probe: "jobs?page=1&limit=1",
            usual_labels: &[],
            newest_runner: [6, 0],
            advice_on_newer_runner: "upgrade Muster, or set the pool's runner_image to an older runner",
            can_change_hook_secret: false,
            lists_deliveries: false,
        }
    }

    fn token_scopes(&self, config: &Config, forge: &Forge) -> Vec<(&'static str, bool)> {
        let system_hook = forge.webhooks && needs::spans_owners(forge);
        let org_hook = forge.webhooks && needs::has_wildcard(forge) && !system_hook;
        let writes_orgs = org_hook || needs::registers_at(config, forge, ScopeLevel::Organization);
        vec![
            ("write:repository", true),
            ("write:organization", writes_orgs),
            ("read:organization", needs::has_wildcard(forge) && !writes_orgs),
            ("write:admin", system_hook || needs::registers_at(config, forge, ScopeLevel::Instance)),
        ]
    }

    async fn probe_runner_changes(&self, api: &Api, scope: &Scope) -> Result<(), CallError> {
        let runners = format!("{}/actions/runners", scope.path());
        // A scope that the token cannot see would answer the removal with 404 too.
        api.client.send(Method::GET, &format!("{runners}?page=1"), As::Owner(scope), None).await?;
        let nobody = format!("{runners}/{}", i64::MAX);
        expect_refusal(
            api.client.send(Method::DELETE, &nobody, As::Owner(scope), None).await,
            Rejection::NotFound,
        )
    }

    fn complete_hook(&self, hook: &mut Hook, url: &str, secret: &Secret) {
        // In a listed hook these two names mean single events, but in a request Gitea takes them for whole families.
        for event in hook.events.iter_mut().flatten() {
            if matches!(event.as_str(), "issues" | "pull_request") {
                event.push_str("_only");
            }
        }
        hook.other_settings.insert("type".into(), "gitea".into());
        hook.config.insert("url".into(), hooks::marked(url, secret).into());
    }

    /// Gitea hides the authorization header from version 1.27. If the version cannot be read, this assumes that it
    /// does.
    async fn hides_authorization(&self, api: &Api) -> bool {
        let reply =
            api.client.get::<Value>("/version", As::Owner(&Scope::Instance)).await.unwrap_or_default();
        reply["version"].as_str().and_then(version_numbers).is_none_or(|version| version >= [1, 27, 0])
    }

    fn judge_version(&self, version: Option<&str>) -> Finding {
        let text = version.unwrap_or_default();
        match version_numbers(text) {
            None => Finding::unchecked(format!("{text:?} is not a version")),
            Some(_) if text.contains("+gitea-") => Finding::fail(
                format!("{text} is Forgejo, whose Actions API differs"),
                "use Gitea 1.25 or later",
            ),
            Some(number) if number < [1, 25, 0] => {
                Finding::fail(format!("Gitea {text} cannot list jobs"), "upgrade to Gitea 1.25 or later")
            }
            Some(_) => Finding::pass(format!("Gitea {text}")),
        }
    }

    async fn judge_runner(&self, version: &str, _: &Pool, _: Option<&Reached>, deploy: &str) -> Finding {
        if version_numbers(version) < Some([0, 2, 12]) {
            let fix =
                format!("set the pool's runner_image to gitea/runner 1.0.0 or later, and run `{deploy}`");
            return Finding::fail(format!("version {version} has no one-job mode"), fix);
        }
        Finding::pass(format!("version {version}; Gitea sets no end of life"))
    }
}
