//! The long runs: a config, a workload and a mix of faults.

use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;
use jiff::SignedDuration;
use muster_core::time::{hours, minutes};
use muster_sandbox::forge::{FilteredLists, Limits};

use crate::workload::{Habits, OWNER, Workload};
use crate::{Conditions, Outage, Report, World, simulate};

const CALLS_PER_HOUR: u32 = 12_500;
/// With more, the scan may slow down.
const REPOS_IN_STRIDE: usize = 300;
const OUTAGE: Duration = minutes(30);
const OUTAGES: [Outage; 7] = [
    Outage::Forges,
    Outage::Webhooks,
    Outage::Lambda,
    Outage::DynamoDb,
    Outage::S3,
    Outage::Ecs,
    Outage::Registry,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Preset {
    /// No faults, cancellations or approvals, and no labels that overlap
    Calm,
    /// Every fault but outages; no cancellations or approvals
    Faults,
    /// Every fault, two outages a day, cancellations, approvals, and pools that fill up
    Storm,
    /// The storm without outages, with all repositories on GitHub
    Github,
    /// The storm with warm runners, pre-warming, sizes, Spot, fair shares and a spend limit
    Options,
}

#[derive(Clone, Copy, Debug)]
pub struct Trial {
    pub preset: Preset,
    pub seed: u64,
    pub repos: usize,
    /// Of pushing. The world then gets time to settle.
    pub hours: u64,
    pub log: bool,
}

impl Preset {
    /// Waits are measured in pools with room, since a full pool delays an ideal dispatcher too.
    fn config(self) -> String {
        let roomy = matches!(self, Self::Calm | Self::Faults);
        let [common, large, gitea] = if roomy { [1000; 3] } else { [200, 20, 60] };
        let overlap = if self == Self::Calm { "" } else { r#""fargate", "# };
        let (spend, github_options, gitea_options) = match self {
            Self::Options => (
                "spend.daily_limit = 220",
                r#"scope = "organization", warm_runners = 5, spot = true, max_cpu = 4, max_memory = "16GB",
                   warm_schedule = { days = "mon-fri", from = "07:00", to = "19:00", time_zone = "Asia/Tokyo" }"#,
                r#"prewarm.branches = ["main"], fair_share = true, max_runners_per_repo = 30, spot = true,
                   max_cpu = 4, max_memory = "16GB""#,
            ),
            _ => ("", "", ""),
        };
        format!(
            r#"{spend}
            forges.github = {{ kind = "github", repos = ["{OWNER}/*"] }}
            forges.gitea = {{ kind = "gitea", url = "https://git.example.com", repos = ["{OWNER}/*"] }}
            [pools]
            common = {{ forge = "github", labels = ["fargate"], max_runners = {common}, {github_options} }}
            large = {{ forge = "github", labels = [{overlap}"large"], cpu = 8, max_runners = {large} }}
            gitea = {{ forge = "gitea", labels = ["fargate"], max_runners = {gitea}, {gitea_options} }}
            gitea-large = {{ forge = "gitea", labels = [{overlap}"large"], cpu = 8, max_runners = {large} }}"#
        )
    }

    fn habits(self, repos: usize) -> Habits {
        Habits {
            repos,
            gitea: self != Self::Github,
            second_thoughts: !matches!(self, Self::Calm | Self::Faults),
            overlapping_labels: self != Self::Calm,
            extras: self == Self::Options,
        }
    }
}

impl Trial {
    pub fn run(self) -> Report {
        simulate(self.seed, &self.preset.config(), async |world| {
            let _log = self.log.then(|| world.show_log());
            self.prepare(world);
            let mut workload = Workload::new(world, self.preset.habits(self.repos), self.seed);
            let (beginning, outages) = (world.now(), tokio::spawn(self.cause_outages(world.clone())));
            for hour in 1..=self.hours {
                workload.work_until(beginning + hours(hour)).await;
                world.forget_the_past();
            }
            outages.await.expect("outages do not panic");
            workload.go_home();
            Report::of(self, world.settle().await, world)
        })
    }

    fn prepare(self, world: &World) {
        world.use_app("github", OWNER);
        world.forge("github", |github, _| github.settings.limits = Some(Limits::per_hour(CALLS_PER_HOUR)));
        for forge in ["github", "gitea"] {
            world.add_foreign_runners(forge, &format!("{OWNER}/shared"));
        }
        if self.preset != Preset::Calm {
            world.set(|conditions| {
                *conditions = Conditions { spot_interrupted: 0.005, ..Conditions::faulty() }
            });
            world.forge("github", |github, _| {
                github.settings.approval_lag = SignedDuration::from_secs(20);
                github.settings.filtered_lists = FilteredLists::Stale(SignedDuration::from_secs(10));
            });
        }
        world.set(|conditions| conditions.wait_for_rotation = self.repos > REPOS_IN_STRIDE);
    }

    /// One in each half of a day, or of a shorter run. The kinds take turns.
    async fn cause_outages(self, world: World) {
        let alongside: &[Outage] = match self.preset {
            Preset::Storm => &[],
            Preset::Options => &[Outage::Spot],
            _ => return,
        };
        let (mut rng, period) = (Rng::with_seed(!self.seed), hours(self.hours.min(24)) / 2);
        let kinds = OUTAGES.iter().cycle().skip(self.seed as usize % OUTAGES.len());
        for kind in kinds.take(hours(self.hours).div_duration_f64(period) as usize) {
            let calm = period.saturating_sub(OUTAGE);
            let before = calm.mul_f64(rng.f64());
            world.set(|conditions| conditions.outages.clear());
            world.pass(before).await;
            world.set(|conditions| conditions.outages = [*kind].into());
            world.pass(OUTAGE).await;
            world.set(|conditions| conditions.outages = alongside.iter().copied().collect());
            world.pass(calm - before).await;
        }
    }
}
