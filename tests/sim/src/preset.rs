//! The long runs, each of which combines a config, a workload and a mix of faults.

use std::time::Duration;

use clap::ValueEnum;
use fastrand::Rng;
use jiff::SignedDuration;
use muster_core::time::{hours, minutes};
use muster_sandbox::forge::{FilteredLists, Limits};

use crate::neighbours::{EXCLUDED_PREFIX, SECOND_OWNER};
use crate::workload::{BadRepos, Habits, OWNER, Workload};
use crate::{Conditions, Outage, Report, World, simulate};

const CALLS_PER_HOUR: u32 = 12_500;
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
    /// The storm without outages, with lasting faults in a tenth of the repositories, and a redeployment
    Neighbours,
}

#[derive(Clone, Copy, Debug)]
pub struct LongRun {
    pub preset: Preset,
    pub seed: u64,
    pub repos: usize,
    /// For how many hours runs are pushed. The world then gets time to settle.
    pub hours: u64,
    /// Whether [`Preset::Neighbours`] omits the bad repositories. The others push the same runs either way.
    pub without_bad_repos: bool,
    /// Whether [`Preset::Neighbours`] raises the caps so far that no pool fills. In a full pool a job also
    /// waits for the bad repositories' fair turns, as it would under an ideal dispatcher.
    pub never_full: bool,
    /// Whether one of each forge's two pools runs Docker on MicroVMs. On GitHub an even seed picks the busier pool,
    /// and on Gitea an odd one does.
    pub mixed: bool,
    pub log: bool,
}

/// The keys that give each pool its back end and size.
struct Machines {
    common: &'static str,
    large: &'static str,
    gitea: &'static str,
    gitea_large: &'static str,
}

impl Preset {
    /// Returns the config. The caps are high where waits are measured, as a full pool delays any dispatcher.
    fn config(self, never_full: bool, machines: &Machines) -> String {
        let Machines { common: on_common, large: on_large, gitea: on_gitea, gitea_large: on_gitea_large } =
            machines;
        let [common, large, gitea] = match self {
            Self::Calm | Self::Faults => [1000; 3],
            Self::Storm | Self::Github | Self::Options => [200, 20, 60],
            Self::Neighbours => return neighbours_config(false, never_full, machines),
        };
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
            common = {{ forge = "github", labels = ["fargate"], {on_common}, max_runners = {common}, {github_options} }}
            large = {{ forge = "github", labels = [{overlap}"large"], {on_large}, max_runners = {large} }}
            gitea = {{ forge = "gitea", labels = ["fargate"], {on_gitea}, max_runners = {gitea}, {gitea_options} }}
            gitea-large = {{ forge = "gitea", labels = [{overlap}"large"], {on_gitea_large}, max_runners = {large} }}"#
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

/// Returns a config whose pools the largest matrices fill. The redeployed one renames a pool, bans the
/// busiest bad repository from it, raises a second pool's cap, and lowers a third's cap and idle limit.
fn neighbours_config(redeployed: bool, never_full: bool, machines: &Machines) -> String {
    let Machines { common, large, gitea, gitea_large } = machines;
    let caps = if redeployed { [320, 60, 110, 40] } else { [300, 60, 120, 40] };
    let [common_cap, large_cap, gitea_cap, gitea_large_cap] =
        caps.map(|cap| if never_full { cap + 1000 } else { cap });
    let gitea_idle = if redeployed { ", idle_timeout = '4m'" } else { "" };
    let large_name = if redeployed { "big" } else { "large" };
    let large_repos = if redeployed { format!("repos = ['!{OWNER}/repo-3']") } else { String::new() };
    let repos = format!("'{OWNER}/*', '!{OWNER}/{EXCLUDED_PREFIX}-*'");
    format!(
        "[forges]
        github = {{ kind = 'github', repos = [{repos}, '{SECOND_OWNER}/*'] }}
        gitea = {{ kind = 'gitea', url = 'https://git.example.com', repos = [{repos}] }}
        [pools]
        common = {{ forge = 'github', labels = ['fargate'], {common}, max_runners = {common_cap} }}
        gitea = {{ forge = 'gitea', labels = ['fargate'], {gitea}, max_runners = {gitea_cap}{gitea_idle} }}
        gitea-large = {{ forge = 'gitea', labels = ['fargate', 'large'], {gitea_large}, max_runners = {gitea_large_cap} }}
        {large_name} = {{ forge = 'github', labels = ['fargate', 'large'], {large}, max_runners = {large_cap}, {large_repos} }}"
    )
}

impl LongRun {
    pub fn run(self) -> Report {
        simulate(self.seed, &self.preset.config(self.never_full, &self.machines()), async |world| {
            let _log = self.log.then(|| world.show_log());
            self.prepare(world);
            world.until_images_are_ready().await;
            let mut workload =
                Workload::with_bad_repos(world, self.preset.habits(self.repos), self.seed, self.bad_repos());
            let beginning = world.now();
            let mut faults = workload.cause_lasting_faults(beginning + hours(self.hours), self.seed);
            faults.spawn(self.cause_outages(world.clone()));
            faults.spawn(self.redeploy(world.clone()));
            for hour in 1..=self.hours {
                workload.work_until(beginning + hours(hour)).await;
                world.expire_old_data();
            }
            faults.join_all().await;
            workload.finish();
            Report::of(self, world.settle().await, world)
        })
    }

    fn machines(self) -> Machines {
        const DOCKER: &str = "docker = true";
        const LARGE_DOCKER: &str = "docker = true, cpu = 4";
        let fargate = Machines {
            common: "docker = false",
            large: "cpu = 8",
            gitea: "docker = false",
            gitea_large: "cpu = 8",
        };
        match (self.mixed, self.seed % 2) {
            (false, _) => fargate,
            (true, 0) => Machines { common: DOCKER, gitea_large: LARGE_DOCKER, ..fargate },
            (true, _) => Machines { large: LARGE_DOCKER, gitea: DOCKER, ..fargate },
        }
    }

    fn bad_repos(self) -> BadRepos {
        match self.preset {
            Preset::Neighbours if self.without_bad_repos => BadRepos::Absent,
            Preset::Neighbours => BadRepos::Faulty,
            _ => BadRepos::Healthy,
        }
    }

    async fn redeploy(self, world: World) {
        if self.preset == Preset::Neighbours {
            world.pass(hours(self.hours) / 2).await;
            world.deploy(&neighbours_config(true, self.never_full, &self.machines()));
        }
    }

    fn prepare(self, world: &World) {
        world.use_app("github", OWNER);
        if self.preset == Preset::Neighbours {
            world.use_app("github", SECOND_OWNER);
        }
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
    }

    /// Causes an outage in each half of a day or of a shorter run, taking the kinds in turn. Outages last at
    /// most a third of the time, since they excuse much of what the referee judges.
    async fn cause_outages(self, world: World) {
        let alongside: &[Outage] = match self.preset {
            Preset::Storm => &[],
            Preset::Options => &[Outage::Spot],
            _ => return,
        };
        let mut rng = Rng::with_seed(!self.seed);
        let period = hours(self.hours.min(24)) / 2;
        let kinds = OUTAGES.iter().cycle().skip(self.seed as usize % OUTAGES.len());
        for kind in kinds.take(hours(self.hours).div_duration_f64(period) as usize) {
            let length = OUTAGE.min(period / 3);
            let calm = period - length;
            let before = calm.mul_f64(rng.f64());
            world.set(|conditions| conditions.outages.clear());
            world.pass(before).await;
            world.set(|conditions| conditions.outages = [*kind].into());
            world.pass(length).await;
            world.set(|conditions| conditions.outages = alongside.iter().copied().collect());
            world.pass(calm - before).await;
        }
    }
}
