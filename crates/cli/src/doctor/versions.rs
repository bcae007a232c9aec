//! The forge's version, and that of the runner which each pool last started.

use anyhow::{Context, Result};
use jiff::Timestamp;
use muster_core::config::{Forge, ForgeKind, Pool};
use muster_core::model::repo::Scope;
use muster_core::time::{Time, hours};
use muster_engine::forge::As;
use muster_engine::ports::clock::Clock;
use serde::Deserialize;
use serde_json::{Value, json};

use super::access::Reached;
use super::check::{Finding, Outcome};
use super::signed::{LOGS, Signed};
use crate::site::Site;

/// Of 50 log streams each, newest first.
const MAX_PAGES: usize = 4;
/// A task that failed early has printed no version.
const MAX_STREAMS: usize = 3;

/// The newest releases whose source the start script was checked against. Patch releases count as the same.
const NEWEST_GITHUB_RUNNER: [u32; 2] = [2, 336];
const NEWEST_GITEA_RUNNER: [u32; 2] = [6, 0];

#[derive(Deserialize)]
struct Deprecation {
    registration_deprecates_at: Option<Timestamp>,
    runtime_deprecates_at: Option<Timestamp>,
}

/// Where a forge tells its version. It needs no permission.
pub fn path(forge: &Forge) -> &'static str {
    match forge.kind {
        ForgeKind::Github => "/meta",
        ForgeKind::Gitea => "/version",
    }
}

pub async fn of_forge(Reached { api, repos, .. }: &Reached) -> Finding {
    let scope = repos.first().cloned().map_or(Scope::Instance, Scope::Repo);
    match api.client.get::<Value>(path(&api.forge), As::Owner(&scope)).await {
        Ok(reply) => {
            judge_forge(api.forge.kind, reply["version"].as_str().or(reply["installed_version"].as_str()))
        }
        Err(error) => Finding::unchecked(error),
    }
}

fn judge_forge(kind: ForgeKind, version: Option<&str>) -> Finding {
    let text = version.unwrap_or_default();
    match (kind, numbers(text)) {
        (ForgeKind::Github, None) if version.is_none() => Finding::pass("hosted by GitHub, and so current"),
        (_, None) => Finding::unchecked(format!("{text:?} is not a version")),
        (ForgeKind::Github, Some(number)) if number < [3, 17, 0] => Finding::warn(
            format!("GitHub Enterprise Server {text} is older than the API that Muster was written to"),
            "upgrade to 3.17 or later if runners fail to register",
        ),
        (ForgeKind::Github, _) => Finding::pass(format!("GitHub Enterprise Server {text}")),
        (ForgeKind::Gitea, _) if text.contains("+gitea-") => {
            Finding::fail(format!("{text} is Forgejo, whose Actions API differs"), "use Gitea 1.25 or later")
        }
        (ForgeKind::Gitea, Some(number)) if number < [1, 25, 0] => {
            Finding::fail(format!("Gitea {text} cannot list jobs"), "upgrade to Gitea 1.25 or later")
        }
        (ForgeKind::Gitea, _) => Finding::pass(format!("Gitea {text}")),
    }
}

pub async fn of_runner(site: &Site, aws: &Signed<'_>, pool: &Pool, reached: Option<&Reached>) -> Finding {
    let version = match last_printed(site, aws, pool).await {
        Ok(version) => version,
        Err(error) => return Finding::unchecked(error),
    };
    let deploy = site.command("deploy");
    let kind = site.config.forges[&pool.forge].kind;
    let finding = match kind {
        ForgeKind::Gitea => judge_gitea_runner(&version, &deploy),
        ForgeKind::Github => of_github_runner(&version, pool, reached, &deploy).await,
    };
    match warn_if_unread(kind, &version) {
        Some(warning) if finding.outcome == Outcome::Pass => warning,
        _ => finding,
    }
}

async fn of_github_runner(version: &str, pool: &Pool, reached: Option<&Reached>, deploy: &str) -> Finding {
    let schedule = async {
        let Reached { api, repos, .. } = reached.context("the forge was not reached")?;
        let scope = pool.scope_for(repos.first().context("there is no repository to ask about")?);
        let path = format!("{}/actions/runners/deprecations/{version}", scope.path());
        anyhow::Ok(api.client.get(&path, As::Owner(&scope)).await?)
    };
    match schedule.await {
        Ok(schedule) => judge_github_runner(version, &schedule, Clock::System.now(), deploy),
        Err(error) => Finding::unchecked(error.context(format!("the end of life of version {version}"))),
    }
}

/// The start script reads the runner's output and relies on how it takes signals, and a release can change both.
fn warn_if_unread(kind: ForgeKind, version: &str) -> Option<Finding> {
    let ([major, minor], fix) = match kind {
        // GitHub soon refuses an older runner, so there is no going back.
        ForgeKind::Github => (NEWEST_GITHUB_RUNNER, "upgrade Muster when a newer version is out"),
        ForgeKind::Gitea => {
            (NEWEST_GITEA_RUNNER, "upgrade Muster, or set the pool's runner_image to an older runner")
        }
    };
    (numbers(version)? > [major, minor, u32::MAX]).then(|| {
        Finding::warn(
            format!("version {version} is newer than {major}.{minor}, the newest that this Muster was checked against"),
            fix,
        )
    })
}

fn judge_gitea_runner(version: &str, deploy: &str) -> Finding {
    if numbers(version) < Some([0, 2, 12]) {
        let fix = format!("set the pool's runner_image to gitea/runner 1.0.0 or later, and run `{deploy}`");
        return Finding::fail(format!("version {version} has no one-job mode"), fix);
    }
    Finding::pass(format!("version {version}; Gitea sets no end of life"))
}

fn judge_github_runner(version: &str, schedule: &Deprecation, now: Time, deploy: &str) -> Finding {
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

/// The version that the start script printed in the pool's newest task.
async fn last_printed(site: &Site, aws: &Signed<'_>, pool: &Pool) -> Result<String> {
    let (group, prefix) = (format!("/muster/{}/runners", site.stack.name), format!("{}/runner/", pool.name));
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

/// Such as `[1, 25, 5]` from `1.25.5+dev-3`.
pub fn numbers(version: &str) -> Option<[u32; 3]> {
    let mut parts =
        version.trim().trim_start_matches('v').split(['.', '+', '-']).map(|part| part.parse().ok());
    Some([parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0)])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::check::Outcome::{Fail, Pass, Warn};

    #[test]
    fn a_runner_above_the_newest_release_that_was_read_gets_a_warning() {
        for (kind, version, outcome) in [
            (ForgeKind::Gitea, "5.4.1", None),
            (ForgeKind::Gitea, "6.0.3", None),
            (ForgeKind::Gitea, "6.1.0", Some(Warn)),
            (ForgeKind::Gitea, "10.0.0", Some(Warn)),
            (ForgeKind::Github, "2.336.1", None),
            (ForgeKind::Github, "2.337.0", Some(Warn)),
        ] {
            assert_eq!(warn_if_unread(kind, version).map(|finding| finding.outcome), outcome, "{version}");
        }
    }

    #[test]
    fn a_forge_passes_only_from_the_version_that_has_what_muster_calls() {
        for (kind, version, outcome) in [
            (ForgeKind::Gitea, Some("1.25.0"), Pass),
            (ForgeKind::Gitea, Some("1.100.0+dev-12-gabc"), Pass),
            (ForgeKind::Gitea, Some("1.24.7"), Fail),
            (ForgeKind::Gitea, Some("11.0.3+gitea-1.22.0"), Fail),
            (ForgeKind::Gitea, Some("development"), Warn),
            (ForgeKind::Gitea, None, Warn),
            (ForgeKind::Github, None, Pass),
            (ForgeKind::Github, Some("3.17.1"), Pass),
            (ForgeKind::Github, Some("3.9.0"), Warn),
        ] {
            assert_eq!(judge_forge(kind, version).outcome, outcome, "{kind:?} {version:?}");
        }
    }
}
