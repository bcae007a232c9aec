//! Settings hold what differs between installations of a forge, and switch on disputed or rare behaviour.

use jiff::SignedDuration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    GitHub,
    Gitea,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// This is Gitea's root URL, or the base of GitHub's API (`https://api.github.com`,
    /// `https://HOST/api/v3`). It has no trailing slash.
    pub base_url: String,
    /// Lean replies leave out the bulky fields that a dispatcher never reads.
    pub lean: bool,
    /// `None` sends no deliveries.
    pub webhook: Option<Webhook>,
    /// GitHub accepts the JWTs of this App.
    pub app: Option<super::App>,
    /// GitHub applies these rate limits. With `None` it has none, as on a new Enterprise Server.
    pub limits: Option<Limits>,
    /// This sets how GitHub's run lists behave when they have a `status` or `created` filter.
    pub filtered_lists: FilteredLists,
    /// GitHub's API still shows an approved job as waiting for this long.
    pub approval_lag: SignedDuration,
    /// GitHub reports busy runners as not busy, and lets them be deleted. Their jobs go on.
    pub hide_busy: bool,
    /// A GitHub organisation's runner group gives its runners the jobs of public repositories.
    pub group_admits_public: bool,
    /// On Gitea before 1.27, a runner that fetches within a second of another's claim loses the race, and
    /// then idles until another job is queued in its scope.
    pub lost_wake_up: bool,
}

#[derive(Clone, Debug)]
pub struct Webhook {
    /// `None` sends deliveries unsigned.
    pub secret: Option<String>,
    /// The webhook sends `payload=...` in place of JSON.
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
    /// A run is missing for this long after each of its changes.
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
