//! Checks the forge's version, and the version of the runner that each pool last started.

use anyhow::Result;
use muster_core::config::{ForgeKind, Pool};
use muster_core::model::repo::Scope;
use muster_engine::forge::As;
use serde_json::{Value, json};

use super::access::Reached;
use super::check::{Finding, Outcome};
use super::signed::{LOGS, Signed};
use crate::forge::setup;
use crate::site::Site;

/// The most pages of log streams that are searched. A page has 50 streams, and the newest come first.
const MAX_PAGES: usize = 4;
/// Up to this many log streams are read, because a task that failed early has printed no version.
const MAX_STREAMS: usize = 3;

pub async fn of_forge(Reached { api, repos, .. }: &Reached) -> Finding {
    let scope = repos.first().cloned().map_or(Scope::Instance, Scope::Repo);
    match api.client.get::<Value>(setup(api.forge().kind).conventions().version_path, As::Owner(&scope)).await
    {
        Ok(reply) => setup(api.forge().kind)
            .judge_version(reply["version"].as_str().or(reply["installed_version"].as_str())),
        Err(error) => Finding::unchecked(error),
    }
}

pub async fn of_runner(site: &Site, aws: &Signed<'_>, pool: &Pool, reached: Option<&Reached>) -> Finding {
    let version = match last_printed(site, aws, pool).await {
        Ok(version) => version,
        Err(error) => return Finding::unchecked(error),
    };
    let deploy = site.command("deploy");
    let kind = site.config.forges[&pool.forge].kind;
    let finding = setup(kind).judge_runner(&version, pool, reached, &deploy).await;
    match warn_if_unread(kind, &version) {
        Some(warning) if finding.outcome == Outcome::Pass => warning,
        _ => finding,
    }
}

/// Warns if the runner is newer than the newest release that Muster was checked against. The start script reads the
/// runner's output and relies on how it takes signals, and a release can change both.
fn warn_if_unread(kind: ForgeKind, version: &str) -> Option<Finding> {
    let conventions = setup(kind).conventions();
    let [major, minor] = conventions.newest_runner;
    (numbers(version)? > [major, minor, u32::MAX]).then(|| {
        Finding::warn(
            format!(
                "version {version} is newer than {major}.{minor}, the newest that this Muster was checked \
                 against"
            ),
            conventions.advice_on_newer_runner,
        )
    })
}

/// The version that the start script printed in the pool's newest task.
async fn last_printed(site: &Site, aws: &Signed<'_>, pool: &Pool) -> Result<String> {
    let group = format!("/muster/{}/runners", site.stack.name);
    let prefix = format!("{}/runner/", pool.name);
    let each = |list: &Value, key: &str| -> Vec<String> {
        list.as_array().into_iter().flatten().filter_map(|item| Some(item[key].as_str()?.into())).collect()
    };
    // CloudWatch cannot both filter by prefix and order by time.
    let mut request = json!({"logGroupName": group, "orderBy": "LastEventTime", "descending": true});
    let mut streams = Vec::new();
    for _ in 0..MAX_PAGES {
        let page = aws.json(&LOGS, "DescribeLogStreams", &request).await?;
        streams.extend(
            each(&page["logStreams"], "logStreamName").into_iter().filter(|name| name.starts_with(&prefix)),
        );
        match page.get("nextToken") {
            Some(token) if streams.is_empty() => request["nextToken"] = token.clone(),
            _ => break,
        }
    }
    for stream in streams.iter().take(MAX_STREAMS) {
        let request =
            json!({"logGroupName": group, "logStreamName": stream, "startFromHead": true, "limit": 50});
        let lines = each(&aws.json(&LOGS, "GetLogEvents", &request).await?["events"], "message");
        let printed = |line: &String| numbers(line.strip_prefix("muster: ")?.split_once(" version ")?.1);
        if let Some([major, minor, patch]) = lines.iter().find_map(printed) {
            return Ok(format!("{major}.{minor}.{patch}"));
        }
    }
    anyhow::bail!("no runner of this pool has started lately; run a job")
}

/// Parses a version into its three numbers, such as `[1, 25, 5]` from `1.25.5+dev-3`.
pub fn numbers(version: &str) -> Option<[u32; 3]> {
    let mut parts =
        version.trim().trim_start_matches('v').split(['.', '+', '-']).map(|part| part.parse().ok());
    Some([parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0)])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::check::Outcome::{Fail, Pass, Warn};

    fn named(kind: &str) -> ForgeKind {
        serde_json::from_value(json!(kind)).unwrap()
    }

    #[test]
    fn a_runner_above_the_newest_release_that_was_read_gets_a_warning() {
        for (kind, version, outcome) in [
            ("gitea", "5.4.1", None),
            ("gitea", "6.0.3", None),
            ("gitea", "6.1.0", Some(Warn)),
            ("gitea", "10.0.0", Some(Warn)),
            ("github", "2.336.1", None),
            ("github", "2.337.0", Some(Warn)),
        ] {
            assert_eq!(
                warn_if_unread(named(kind), version).map(|finding| finding.outcome),
                outcome,
                "{version}"
            );
        }
    }

    #[test]
    fn a_forge_passes_only_from_the_version_that_has_what_muster_calls() {
        for (kind, version, outcome) in [
            ("gitea", Some("1.25.0"), Pass),
            ("gitea", Some("1.100.0+dev-12-gabc"), Pass),
            ("gitea", Some("1.24.7"), Fail),
            ("gitea", Some("11.0.3+gitea-1.22.0"), Fail),
            ("gitea", Some("development"), Warn),
            ("gitea", None, Warn),
            ("github", None, Pass),
            ("github", Some("3.17.1"), Pass),
            ("github", Some("3.9.0"), Warn),
        ] {
            assert_eq!(setup(named(kind)).judge_version(version).outcome, outcome, "{kind:?} {version:?}");
        }
    }
}
