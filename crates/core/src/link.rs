//! The address of a job or run, as copied from a browser.

use url::Url;

use crate::config::{Config, Forge};
use crate::model::repo::Repo;
use crate::text::truncated;

/// The parts of the address of a job or run. On Gitea 1.25 `run` and `job` are not ids, but positions within the
/// repository and the run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub forge: String,
    pub repo: Repo,
    pub run: Option<u64>,
    pub job: Option<u64>,
    /// The attempt of a run that was run again. `None` means the newest attempt.
    pub attempt: Option<u32>,
}

impl Link {
    /// Parses an address, and refuses one that is not on a configured forge. So no other host is ever called,
    /// whatever the text names.
    pub fn parse(config: &Config, text: &str) -> Result<Self, String> {
        let text = text.trim().trim_matches(['<', '>']);
        let shown = truncated(text, 200);
        let expected = || {
            format!(
                "{shown:?} is not the address of a job or run; copy it from the browser, such as \
                 https://github.com/acme/widgets/actions/runs/123/job/456"
            )
        };
        let url = Url::parse(&if text.contains("://") { text.into() } else { format!("https://{text}") })
            .map_err(|_| expected())?;

        let on_host: Vec<_> =
            config.forges.values().filter_map(|forge| Some((forge, path_within(forge, &url)?))).collect();
        if on_host.is_empty() {
            let known: Vec<_> = config.forges.values().map(|forge| forge.url.as_str()).collect();
            return Err(format!(
                "{shown:?} is not on a forge of this stack, which serves {}",
                known.join(" and ")
            ));
        }
        let links =
            on_host.into_iter().filter_map(|(forge, path)| Some((forge, Self::within(forge, path, &url)?)));
        // Two forges may share a server, each with its own repositories.
        links.min_by_key(|(forge, link)| !forge.lists(&link.repo)).map(|(_, link)| link).ok_or_else(expected)
    }

    fn within(forge: &Forge, path: &str, url: &Url) -> Option<Self> {
        let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
        let (run, job) = match parts.get(2..)? {
            ["actions", "runs", run, .., "job" | "jobs", job] => {
                (Some(run.parse().ok()?), Some(job.parse().ok()?))
            }
            ["actions", "runs", run, ..] => (Some(run.parse().ok()?), None),
            // These are GitHub's checks pages, where a check run's id is also its job's id.
            ["runs", job] => (None, Some(job.parse().ok()?)),
            ["pull" | "commit", _, "checks"] => {
                (None, Some(url.query_pairs().find(|(name, _)| name == "check_run_id")?.1.parse().ok()?))
            }
            _ => return None,
        };
        let attempt = match parts[2..] {
            ["actions", "runs", _, "attempts", attempt, ..] => Some(attempt.parse().ok()?),
            _ => None,
        };
        Some(Self {
            forge: forge.name.clone(),
            repo: Repo::new(&parts[..2].join("/")).ok()?,
            run,
            job,
            attempt,
        })
    }
}

fn path_within<'a>(forge: &Forge, url: &'a Url) -> Option<&'a str> {
    let base = Url::parse(&forge.url).ok()?;
    let same_host = url.host_str()?.trim_start_matches("www.") == base.host_str()?.trim_start_matches("www.")
        && url.port() == base.port();
    url.path()
        .strip_prefix(base.path().trim_end_matches('/'))
        .filter(|path| same_host && path.starts_with('/'))
}
