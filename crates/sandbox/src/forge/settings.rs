//! The settings that differ between installations of a forge, and switches for disputed or rare behaviour.

use jiff::SignedDuration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    GitHub,
    Gitea,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// Gitea's root URL, or the base of GitHub's API (`https://api.github.com`,
    /// `https://HOST/api/v3`). It has no trailing slash.
    pub base_url: String,
    /// Whether replies leave out the bulky fields that a dispatcher never reads.
    pub lean: bool,
    /// The forge's webhook. With `None`, the forge sends no deliveries.
    pub webhook: Option<Webhook>,
    /// GitHub accepts the JWTs of this App.
    pub app: Option<super::App>,
    /// GitHub's rate limits. With `None` there are no limits, as on a new Enterprise Server.
    pub limits: Option<Limits>,
    /// The behaviour of GitHub's run lists when they have a `status` or `created` filter.
    pub filtered_lists: FilteredLists,
    /// GitHub's API still shows an approved job as waiting for this long.
    pub approval_lag: SignedDuration,
    /// Whether GitHub reports busy runners as not busy, and lets them be deleted while their jobs go on.
    pub hide_busy: bool,
    /// Whether a GitHub organisation's runner group gives its runners the jobs of public repositories.
    pub group_admits_public: bool,
    /// Whether a runner that fetches within a second of another's claim gets no job, and then idles until
    /// another job is queued in its scope. Gitea behaves this way before 1.27.
    pub lost_wake_up: bool,
}

#[derive(Clone, Debug)]
pub struct Webhook {
    /// The secret that signs deliveries. With `None`, deliveries are unsigned.
    pub secret: Option<String>,
    /// Whether the webhook sends a form (`payload=...`) in place of JSON.
    pub form: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// This primary limit applies to each installation, and to all personal tokens together.
    pub calls_per_hour: u32,
    /// Under this secondary limit a read costs 1 point, a write 5.
    pub points_per_minute: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FilteredLists {
    Fresh,
    /// A run is missing from filtered lists for this long after each of its changes.
    Stale(SignedDuration),
    Empty,
}

impl Default for Webhook {
    fn default() -> Self {
        Self { secret: Some(super::WEBHOOK_SECRET.to_owned()), form: false }
    }
}

impl Limits {
    pub fn per_hour(calls_per_hour: u32) -> Self {
        Self { calls_per_hour, points_per_minute: 900 }
    }
}

impl Settings {
    pub(super) fn new(kind: Kind) -> Self {
        let base_url = match kind {
            Kind::GitHub => "https://api.github.com",
            Kind::Gitea => "https://gitea.example.com",
        };
        Self {
            base_url: base_url.to_owned(),
            lean: false,
            webhook: Some(Webhook::default()),
            app: None,
            limits: None,
            filtered_lists: FilteredLists::Fresh,
            approval_lag: SignedDuration::ZERO,
            hide_busy: false,
            group_admits_public: true,
            lost_wake_up: false,
        }
    }

    pub(super) fn base_path(&self) -> &str {
        self.base_url.match_indices('/').nth(2).map_or("", |(start, _)| &self.base_url[start..])
    }
}
