//! What the deployed functions say of themselves and of each forge, which they may reach when this machine cannot.

use muster_aws::{Resources, call_error};
use muster_core::config::{Forge, Pool};
use muster_core::explain::images;
use muster_core::model::image::{Images, PoolImages};
use muster_core::model::notes::ScanReport;
use muster_core::text::span;
use muster_core::time::{Time, minutes, seconds};
use muster_engine::operator::{ForgeStatus, Leftovers, Position, Request, RunnerLists, Status};

use super::check::{Check, Finding};
use crate::site::Site;
use crate::terminal::{count, some_of};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The most lists of runners that are searched for leftovers. Each costs a call of the allowance that launches need.
const LISTS_SAMPLED: usize = 30;

/// What the deployed functions report. Each field holds an answer, or the reason why there is none.
pub struct Reports {
    status: Result<Status, String>,

    /// The stack's resources, as the webhook function's environment names them.
    pub resources: Result<Resources, String>,
}

impl Reports {
    pub async fn gather(site: &Site) -> Self {
        let (status, resources) = tokio::join!(site.stack.ask(&Request::Status), resources(site));
        let text = |error| format!("{error:#}");
        Self { status: status.map_err(text), resources: resources.map_err(text) }
    }

    pub fn about_stack(&self, site: &Site) -> Vec<Check> {
        let deploy = site.command("deploy");
        let (version, config) = match &self.status {
            Ok(status) => (
                judge_version(&status.version, &deploy),
                judge_config(&status.config_digest, &site.config.digest, &deploy),
            ),
            Err(why) => {
                let fix = format!(
                    "you need lambda:InvokeFunction; if you have it, see {} or run `{deploy}`",
                    log(site)
                );
                (Finding::fail(why, fix), Finding::unchecked(NO_ANSWER))
            }
        };
        vec![version.of("stack", "version"), config.of("stack", "config")]
    }

    pub async fn about_forge(&self, site: &Site, forge: &Forge, connected_at: Option<Time>) -> Vec<Check> {
        let reported = self.status.as_ref().map_err(|_| NO_ANSWER).and_then(|status| {
            let found = status.forges.iter().find(|reported| reported.name == forge.name);
            Ok((found.ok_or("the deployed config has no such forge")?, status.now))
        });
        let findings = match reported {
            Err(why) => {
                ["deliveries", "scan", "launches", "leftovers"].map(|name| (name, Finding::unchecked(why)))
            }
            Ok((status, now)) => {
                let rotate = site.command(&format!("connect {} --rotate-secret", forge.name));

                [
                    ("deliveries", judge_deliveries(status, now, &rotate)),
                    ("scan", judge_scan(&status.scan, connected_at, now, &log(site))),
                    ("launches", judge_launches(status, &site.command("resume"))),
                    ("leftovers", leftovers(site, forge).await.unwrap_or_else(Finding::unchecked)),
                ]
            }
        };
        let wanted = findings.into_iter().filter(|(name, _)| forge.webhooks || *name != "deliveries");
        wanted.map(|(name, finding)| finding.of(&format!("forge {}", forge.name), name)).collect()
    }

    /// Judges the image of a pool of MicroVMs.
    pub fn about_image(&self, site: &Site, pool: &Pool) -> Finding {
        let Ok(status) = &self.status else { return Finding::unchecked(NO_ANSWER) };
        if status.config_digest != site.config.digest {
            return Finding::unchecked("the deployed config is another");
        }
        let reported =
            status.forges.iter().flat_map(|forge| &forge.pools).find(|reported| reported.name == pool.name);
        judge_image(pool, reported.and_then(|pool| pool.images.clone()).unwrap_or_default(), status.now)
    }
}

const NO_ANSWER: &str = "the reconciler did not answer";

fn log(site: &Site) -> String {
    format!("the log /muster/{}/reconciler", site.stack.name)
}

async fn resources(site: &Site) -> anyhow::Result<Resources> {
    let function = site.stack.output("WebhookFunction")?;
    let lambda = aws_sdk_lambda::Client::new(&site.stack.sdk);
    let described = lambda.get_function_configuration().function_name(function).send().await;
    let described =
        described.map_err(|error| call_error("lambda:GetFunctionConfiguration", function, &error))?;
    Resources::from_variables(|name| described.environment()?.variables()?.get(name).cloned())
        .map_err(anyhow::Error::msg)
}

async fn leftovers(site: &Site, forge: &Forge) -> anyhow::Result<Finding> {
    let RunnerLists { lists, problems } =
        site.stack.ask(&Request::RunnerLists { forge: Some(forge.name.clone()), anyones: false }).await?;
    let widest = lists.iter().rev().take(LISTS_SAMPLED).cloned().collect();
    let mut found: Leftovers = site.stack.ask(&Request::Leftovers { lists: widest, pattern: None }).await?;
    found.problems.extend(problems.into_iter().chain(found.postponed.pop()));
    Ok(judge_leftovers(&found, lists.len(), &site.command("prune")))
}

fn judge_image(pool: &Pool, state: PoolImages, now: Time) -> Finding {
    let has_failed = state.failure.is_some();
    let age = state.ready.as_ref().map(|image| span(now.since(image.started_at))).unwrap_or_default();
    let all = Images { pools: [(pool.name.clone(), state)].into(), ..Images::default() };
    match (images::missing(pool, &all, now), images::outdated(pool, &all, now)) {
        (Some(verdict), _) if has_failed => Finding::fail(verdict.summary, verdict.next_step),
        (Some(verdict), _) => Finding::warn(verdict.summary, verdict.next_step),
        (None, Some(verdict)) if has_failed => Finding::warn(verdict.summary, verdict.next_step),
        (None, _) => Finding::pass(format!("the image is ready, and {age} old")),
    }
}

fn judge_version(running: &str, deploy: &str) -> Finding {
    if running == VERSION {
        return Finding::pass(format!("the functions run Muster {running}, as this program does"));
    }
    Finding::fail(
        format!("the functions run Muster {running}, and this program is {VERSION}"),
        format!("run `{deploy}`, or use version {running} of this program"),
    )
}

fn judge_config(running: &str, local: &str, deploy: &str) -> Finding {
    if running == local {
        return Finding::pass(format!("the functions run this config ({local})"));
    }
    Finding::fail(
        format!("the functions run config {running}, and this one is {local}"),
        format!("run `{deploy}`"),
    )
}

fn judge_deliveries(status: &ForgeStatus, now: Time, rotate: &str) -> Finding {
    let fix = format!("see the hook's recent deliveries on the forge; if they got 401, run `{rotate}`");
    let ago = |at| span(now.since(at));
    // The last webhook's time is kept to the minute.
    let heard_until = status.last_webhook.map(|at| at + minutes(1));
    let missed_since = status.scan.last_unannounced_at.filter(|at| Some(*at) > heard_until);
    match (status.scan.unannounced_jobs, missed_since, status.last_webhook) {
        (0, None, Some(at)) => Finding::pass(format!("the last webhook about a job came {} ago", ago(at))),
        (0, None, None) => Finding::unchecked("no webhook about a job has come yet; run a job"),
        (0, Some(at), _) => Finding::warn(
            format!("a scan found a job {} ago that no webhook announced, and none has come since", ago(at)),
            fix,
        ),
        (jobs, ..) => Finding::warn(
            format!(
                "scans found {} that no webhook announced, then or in the minutes since",
                count(jobs as usize, "job")
            ),
            fix,
        ),
    }
}

fn judge_scan(scan: &ScanReport, connected_at: Option<Time>, now: Time, log: &str) -> Finding {
    let overdue = |at: Time| now > at + ScanReport::OVERDUE_AFTER;
    let schedule_fix =
        format!("check that the stack's schedule rule is enabled in EventBridge, and see {log}");
    let finding = match (scan.last_scan_at, scan.swept_at, scan.problems.first()) {
        (None, ..) => Finding::fail("no scan has run", schedule_fix),
        (Some(at), ..) if overdue(at) => {
            Finding::fail(format!("no scan has run for {}", span(now.since(at))), schedule_fix)
        }
        (_, _, Some(problem)) => Finding::fail(
            format!("the last scan met {}, such as: {problem}", count(scan.problems.len(), "problem")),
            format!(
                "mend that; for a private forge, check stack.function_subnets and stack.ca_file; see {log}"
            ),
        ),
        _ if scan.repos == 0 => Finding::fail(
            "the last scan found no repository",
            "check `repos` in the config, and that the token or App can see them",
        ),
        (_, Some(at), _) if !overdue(at + seconds(scan.bound_seconds)) => {
            let repos = scan.repos;
            let age = span(now.since(at));
            return Finding::pass(format!("every repository ({repos}) was last listed completely {age} ago"));
        }
        (_, Some(at), _) => Finding::fail(
            format!("the last complete scan was {} ago", span(now.since(at))),
            format!("see {log}"),
        ),
        (_, None, _) => {
            Finding::warn("the first complete scan is still under way", "look again in a few minutes")
        }
    };
    if connected_at.is_some_and(|at| !overdue(at) && scan.last_scan_at < Some(at)) {
        return Finding::unchecked("no scan has run since the forge was connected; look again in a minute");
    }
    finding
}

fn judge_launches(status: &ForgeStatus, resume: &str) -> Finding {
    // The scan has a finding of its own.
    let mut faults = status.faults.iter().filter(|fault| fault.code != "no_scan");
    let lasting = faults.clone().find(|fault| ["breaker_open", "cannot_plan"].contains(&fault.code.as_str()));
    let stopped: Vec<_> = status
        .pools
        .iter()
        .filter(|pool| pool.position != Position::Running)
        .map(|pool| &pool.name)
        .collect();
    match (lasting, faults.next().or(status.notices.first())) {
        (Some(fault), _) => Finding::fail(&fault.summary, &fault.next_step),
        _ if !stopped.is_empty() => {
            Finding::warn(format!("paused: {}", some_of(stopped)), format!("run `{resume}`"))
        }
        (_, Some(verdict)) => Finding::warn(&verdict.summary, &verdict.next_step),
        _ => Finding::pass("no pool is paused or held back by failures"),
    }
}

fn judge_leftovers(leftovers: &Leftovers, lists: usize, prune: &str) -> Finding {
    let names: Vec<_> = leftovers.runners.iter().map(|runner| &runner.name).collect();
    match leftovers.problems.first() {
        _ if !names.is_empty() => Finding::fail(
            format!(
                "{} of this stack left registered: {}",
                count(names.len(), "offline runner"),
                some_of(&names)
            ),
            format!("run `{prune}`, and see that the permissions pass"),
        ),
        Some(problem) => Finding::unchecked(problem),
        None if lists > LISTS_SAMPLED => Finding::pass(format!(
            "no offline runner of this stack is left in {LISTS_SAMPLED} of {lists} scopes; `{prune}` \
             searches them all"
        )),
        None => Finding::pass("no offline runner of this stack is left registered"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::check::Outcome::{Fail, Pass, Warn};

    #[test]
    fn a_scan_passes_only_if_it_is_recent_and_complete() {
        let now = Time(0) + minutes(100);
        let ago = |count| Some(now - minutes(count));
        let outcome = |last_scan_at, swept_at, bound_seconds, connected_at| {
            let scan =
                ScanReport { last_scan_at, swept_at, bound_seconds, repos: 1, ..ScanReport::default() };
            judge_scan(&scan, connected_at, now, "the log").outcome
        };
        assert_eq!(outcome(ago(1), ago(1), 60, ago(0)), Pass);
        assert_eq!(outcome(ago(1), ago(20), 1200, None), Pass);
        assert_eq!(outcome(ago(1), ago(20), 60, None), Fail);
        assert_eq!(outcome(ago(9), ago(9), 1200, None), Fail);
        assert_eq!(outcome(ago(1), None, 60, None), Warn);
        assert_eq!(outcome(None, None, 0, ago(1)), Warn);
        assert_eq!(outcome(None, None, 0, ago(30)), Fail);
    }
}
