//! What differs between installations of a forge, and the switches for behaviour that is disputed or rare.

use jiff::SignedDuration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    GitHub,
    Gitea,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// Without a trailing slash. GitHub: the API's base (`https://api.github.com`, `https://HOST/api/v3`).
    /// Gitea: the root URL.
    pub base_url: String,
    /// Leave out the bulky fields that a dispatcher never reads.
    pub lean: bool,
    /// `None` sends no deliveries.
    pub webhook: Option<Webhook>,
    /// GitHub: the App whose JWTs are accepted.
    pub app: Option<super::App>,
    /// GitHub: `None` is no rate limit, as on a new Enterprise Server.
    pub limits: Option<Limits>,
    /// GitHub: how run lists with a `status` or `created` filter behave.
    pub filtered_lists: FilteredLists,
    /// GitHub: for how long the API still shows an approved job as waiting.
    pub approval_lag: SignedDuration,
    /// GitHub: move a run's `updated_at` with every change to a job. Nothing promises that, so by default
    /// it moves only with the run's own status.
    pub jobs_touch_run: bool,
    /// GitHub: report busy runners as not busy, and let them be deleted. Their jobs go on.
    pub hide_busy: bool,
    /// GitHub: whether an organisation's runner group gives its runners the jobs of public repositories.
    pub group_admits_public: bool,
    /// Gitea: the largest page.
    pub max_page_size: usize,
    /// Gitea before 1.27: a runner that fetches within a second of another's claim loses the race, and
    /// then idles until another job is queued in its scope.
    pub lost_wake_up: bool,
}

#[derive(Clone, Debug)]
pub struct Webhook {
    /// `None` sends deliveries unsigned.
    pub secret: Option<String>,
    /// Send `payload=...` in place of JSON.
    pub form: bool,
    /// GitHub: name the owner's installation, if it has one, as an App's own hook does.
    pub names_installation: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The primary limit, for each installation and for all personal tokens together.
    pub calls_per_hour: u32,
    /// The secondary limit: a read is 1 point, a write 5.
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
        Self { secret: Some(super::WEBHOOK_SECRET.to_owned()), form: false, names_installation: true }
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
            jobs_touch_run: false,
            hide_busy: false,
            group_admits_public: true,
            max_page_size: 50,
            lost_wake_up: false,
        }
    }

    pub(super) fn base_path(&self) -> &str {
        self.base_url.match_indices('/').nth(2).map_or("", |(start, _)| &self.base_url[start..])
    }
}
