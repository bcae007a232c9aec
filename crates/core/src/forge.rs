//! The kinds of forge, and every way in which they differ that is plain data.
//!
//! Other code asks for a capability and never for the kind. What differs in the calls themselves is in the engine's
//! `forge::Adapter`, and what differs in setting a forge up is in the command's `forge::Setup`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::time::{hours, seconds};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ForgeKind {
    Github,
    Gitea,
}

impl ForgeKind {
    pub fn capabilities(self) -> &'static Capabilities {
        match self {
            Self::Github => &GITHUB,
            Self::Gitea => &GITEA,
        }
    }

    /// Whether the forge itself would take these two labels for the same.
    pub fn same_label(self, one: &str, other: &str) -> bool {
        if self.capabilities().ignores_label_case { one.eq_ignore_ascii_case(other) } else { one == other }
    }
}

/// How a forge's live jobs can be listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobListing {
    /// A repository's runs are listed first, and then the jobs of each run.
    ByRun,
    /// One list has all the live jobs of a repository, an organisation or the instance.
    ByScope,
}

#[derive(Debug)]
pub struct Capabilities {
    /// The kind as the config and the start script spell it.
    pub name: &'static str,
    /// The forge's name in messages.
    pub title: &'static str,
    pub addresses: Addresses,
    pub runner_program: RunnerProgram,

    pub job_listing: JobListing,
    /// A job that is run again keeps its id, so an event that moves a job backwards may be true.
    pub reuses_job_ids: bool,
    /// How long the API can go on showing a job's earlier state after a webhook has announced the next.
    pub api_lag: Option<Duration>,
    /// A job can stay queued in a run that is over.
    pub leaves_jobs_behind: bool,
    /// A job that awaits an approval is first announced as queued, and the two events can come in either order.
    pub announces_gated_jobs_as_queued: bool,
    /// A job that has been queued this long is given to no runner, although the API can go on calling it queued.
    pub queue_expiry: Option<Duration>,
    /// What `muster why` advises when idle runners are not given a queued job.
    pub advice_on_withheld_jobs: &'static str,

    /// Removing a runner's registration fails if it has a job, so a removal that succeeds proves it idle.
    pub protects_busy_runners: bool,
    /// An idle runner can miss a queued job that a fresh runner would be given.
    pub overlooks_idle_runners: bool,
    pub ignores_label_case: bool,
    pub has_runner_groups: bool,
    /// Runners and webhooks can be registered for the whole instance.
    pub has_instance_scope: bool,

    /// Muster can sign in as an App, in place of a token.
    pub has_apps: bool,
    /// When a webhook is sent as a form, the signature covers the JSON inside the form and not the whole body.
    pub signs_payload_of_form: bool,
}

#[derive(Debug)]
pub struct Addresses {
    /// The service that the forge's maker hosts, if there is one.
    pub hosted: Option<HostedService>,
    /// Where the API is on a server of the user's own.
    pub api_path: &'static str,
    /// A server can be installed below a path, such as `https://example.com/git`.
    pub allows_sub_path: bool,
    /// The number in the address of a job's page is the job's id.
    pub links_have_job_ids: bool,
    /// Where a repository keeps its workflows.
    pub workflow_directory: &'static str,
}

/// A service that the forge's maker hosts. Each of its sites has its API on the subdomain `api`.
#[derive(Debug)]
pub struct HostedService {
    /// The public site, which is the default `url`.
    pub domain: &'static str,
    /// How the domains of customers' own sites end.
    pub tenant_suffix: &'static str,
    pub points_per_minute: u32,
}

#[derive(Debug)]
pub struct RunnerProgram {
    /// The names under which the start script looks for the program, the usual one first.
    pub names: &'static [&'static str],
    /// The default of a pool's `image`.
    pub default_image: &'static str,
    /// Whether `default_image` has the program. If not, the program is copied into every task.
    pub is_in_default_image: bool,
    /// The image that the program is copied from, unless a pool sets `runner_image`.
    pub default_runner_image: &'static str,
    /// Where a runner image has the program. A path that ends in `/` is a directory.
    pub path_in_runner_image: &'static str,
}

/// The image is not pinned, because GitHub refuses a runner 30 days after its successor's release.
const GITHUB_RUNNER_IMAGE: &str = "ghcr.io/actions/actions-runner:latest";

const GITHUB: Capabilities = Capabilities {
    name: "github",
    title: "GitHub",
    addresses: Addresses {
        hosted: Some(HostedService {
            domain: "github.com",
            tenant_suffix: ".ghe.com",
            points_per_minute: 900,
        }),
        api_path: "/api/v3",
        allows_sub_path: false,
        links_have_job_ids: true,
        workflow_directory: ".github/workflows",
    },
    runner_program: RunnerProgram {
        names: &["Runner.Listener"],
        default_image: GITHUB_RUNNER_IMAGE,
        is_in_default_image: true,
        default_runner_image: GITHUB_RUNNER_IMAGE,
        path_in_runner_image: "/home/runner/",
    },
    job_listing: JobListing::ByRun,
    reuses_job_ids: false,
    api_lag: Some(MAX_API_LAG),
    leaves_jobs_behind: true,
    announces_gated_jobs_as_queued: true,
    queue_expiry: Some(hours(25)),
    advice_on_withheld_jobs: "That is as it should be under `max-parallel` or `concurrency`. Otherwise check \
        that the runner group admits this repository and workflow, that `runs-on` names no other group, and \
        githubstatus.com.",
    protects_busy_runners: true,
    overlooks_idle_runners: false,
    ignores_label_case: true,
    has_runner_groups: true,
    has_instance_scope: false,
    has_apps: true,
    signs_payload_of_form: false,
};

const GITEA: Capabilities = Capabilities {
    name: "gitea",
    title: "Gitea",
    addresses: Addresses {
        hosted: None,
        api_path: "/api/v1",
        allows_sub_path: true,
        links_have_job_ids: false,
        workflow_directory: ".gitea/workflows",
    },
    runner_program: RunnerProgram {
        names: &["gitea-runner", "act_runner"],
        // This image has the node and git that `actions/checkout` needs, which the runner's own image lacks.
        default_image: "docker.gitea.com/runner-images:ubuntu-latest-slim",
        is_in_default_image: false,
        default_runner_image: "docker.gitea.com/runner:3.3.0",
        path_in_runner_image: "/usr/local/bin/gitea-runner",
    },
    job_listing: JobListing::ByScope,
    reuses_job_ids: true,
    api_lag: None,
    leaves_jobs_behind: false,
    announces_gated_jobs_as_queued: false,
    queue_expiry: None,
    advice_on_withheld_jobs: "Check that Actions is switched on for the repository. Before 1.27 Gitea can \
        also overlook an idle runner; queueing any job wakes it.",
    protects_busy_runners: false,
    overlooks_idle_runners: true,
    ignores_label_case: false,
    has_runner_groups: false,
    has_instance_scope: true,
    has_apps: false,
    signs_payload_of_form: true,
};

/// The longest that any forge's API trails its webhooks.
pub const MAX_API_LAG: Duration = seconds(30);
