//! The simulated users, who push, approve, cancel and rerun.

use std::f64::consts::TAU;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use jiff::SignedDuration;
use muster_core::time::{Time, hours, minutes, seconds};
use muster_sandbox::forge::{Forge, JobSpec, JobState, RunId, RunSpec};
use tokio::task::JoinSet;

use crate::conditions::log_scale;
use crate::neighbours::{self, BadRepo};
use crate::{HOSTED, World};

pub const OWNER: &str = "acme";
const JOB_TIME: Range<Duration> = seconds(20)..minutes(30);
const JOBS_A_DAY: f64 = 20_000.0;
/// Each repository has more past runs than the first page of a list holds, like any that is in use.
const RUNS_OF_HISTORY: usize = 35;

#[derive(Clone, Copy, Debug)]
pub struct Habits {
    pub repos: usize,
    /// Whether every fifth repository is on Gitea.
    pub gitea: bool,
    /// Whether some runs are cancelled, and some jobs wait for approval.
    pub second_thoughts: bool,
    /// Whether large jobs carry the common label too, so that common jobs can take their runners.
    pub overlapping_labels: bool,
    /// Whether pushes send a `push` webhook, and some jobs ask for a size.
    pub extras: bool,
}

/// What becomes of the tenth of the repositories that [`neighbours`] calls bad.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BadRepos {
    /// The bad repositories behave like all others.
    Healthy,
    Faulty,
    /// The bad repositories do not exist, and what they would push is dropped.
    Absent,
}

struct Repository {
    forge: &'static str,
    name: String,
    /// A month-old run that may be run again, or `None` if the repository is absent.
    old_run: Option<RunId>,
    bad: Option<Arc<BadRepo>>,
    /// The sum of this repository's share of the runs and the shares of all before it.
    weight_so_far: f64,
}

pub struct Workload {
    world: World,
    habits: Habits,
    repos: Vec<Repository>,
    /// The workload has its own generator, so that a change to the engine does not change what is pushed.
    rng: Rng,
    mean_gap: Duration,
    /// Reruns and cancellations that are yet to come.
    follow_ups: JoinSet<()>,
}

impl Workload {
    /// Makes the repositories. The one at rank `n` is `n` times quieter than the busiest.
    pub fn new(world: &World, habits: Habits, seed: u64) -> Self {
        Self::with_bad_repos(world, habits, seed, BadRepos::Healthy)
    }

    pub(crate) fn with_bad_repos(world: &World, habits: Habits, seed: u64, bad_repos: BadRepos) -> Self {
        world.set(|conditions| {
            conditions.job_time = JOB_TIME;
            conditions.approval_time = Some(seconds(1)..hours(3));
        });
        let mut weight_so_far = 0.0;
        let repos = (1..=habits.repos).map(|rank| {
            let forge = if habits.gitea && rank % 5 == 0 { "gitea" } else { "github" };
            let treatment = if neighbours::is_bad(rank) { bad_repos } else { BadRepos::Healthy };
            let owner = if treatment == BadRepos::Healthy { OWNER } else { neighbours::owner_of(rank) };
            let name = format!("{owner}/repo-{rank}");
            let old_run = (treatment != BadRepos::Absent).then(|| make_history(world, forge, &name, rank));
            let bad = (treatment == BadRepos::Faulty).then(|| BadRepo::new(world, forge, &name, rank, seed));
            weight_so_far += 1.0 / rank as f64;
            Repository { forge, name, old_run, bad, weight_so_far }
        });
        let mut workload = Self {
            world: world.clone(),
            habits,
            repos: repos.collect(),
            rng: Rng::with_seed(seed),
            mean_gap: Duration::ZERO,
            follow_ups: JoinSet::new(),
        };
        let runs = 20_000;
        let mut jobs = 0;
        for _ in 0..runs {
            jobs += workload.draw_jobs().iter().filter(|job| job.labels[0] != HOSTED).count();
        }
        workload.mean_gap = hours(24).mul_f64(jobs as f64 / f64::from(runs) / JOBS_A_DAY);
        workload
    }

    /// Returns a workload that pushes `factor` times as often.
    pub fn times(self, factor: f64) -> Self {
        Self { mean_gap: self.mean_gap.div_f64(factor), ..self }
    }

    /// Lets the bad repositories have their faults until `end`.
    pub(crate) fn cause_lasting_faults(&self, end: Time, seed: u64) -> JoinSet<()> {
        let bad_repos = self.repos.iter().filter_map(|repo| repo.bad.clone());
        bad_repos.map(|repo| repo.cause_faults_until(end, seed)).collect()
    }

    /// Keeps pushing until `end`.
    pub async fn work_until(&mut self, end: Time) {
        while self.world.now() < end {
            // Noon in Tokyo is nearly six times as busy as midnight, so even a short run has a busy morning.
            let day = self.world.now().0 as f64 / hours(24).as_millis() as f64;
            let load = 1.0 + 0.7 * ((day - 3.0 / 24.0) * TAU).cos();
            self.world.pass(self.mean_gap.mul_f64(-(1.0 - self.rng.f64()).ln() / load)).await;
            self.start_run();
        }
        while self.follow_ups.try_join_next().is_some() {}
    }

    /// Ends the workload, with its pending reruns and cancellations, and approves every job that is waiting.
    pub fn finish(self) {
        self.world.set(|conditions| conditions.approval_time = Some(seconds(1)..seconds(1)));
        for forge in self.world.config().forges.keys() {
            self.world.forge(forge, |forge, now| {
                let gated = forge.jobs().filter(|job| job.state == JobState::Waiting);
                let runs: Vec<_> = gated.map(|job| job.run).collect();
                runs.into_iter().for_each(|run| forge.approve(run, now));
            });
        }
    }

    fn start_run(&mut self) {
        let pick = self.rng.f64() * self.repos.last().map_or(0.0, |repo| repo.weight_so_far);
        let position = self.repos.partition_point(|repo| repo.weight_so_far < pick);
        let jobs = self.draw_jobs();
        // The rest is drawn from a forked generator, so that dropping this run changes no other run.
        let mut rng = self.rng.fork();
        let Repository { forge, ref name, old_run, ref bad, .. } = self.repos[position];
        let Some(old_run) = old_run else { return };
        let world = &self.world;
        if self.habits.extras {
            world.announce_push(forge, name, if rng.f64() < 0.3 { "main" } else { "topic" });
        }
        let run = match bad {
            Some(repo) => repo.push(jobs),
            None => world.push(forge, name, RunSpec::new(jobs)).0,
        };
        for job in
            world.forge(forge, |forge, _| forge.run(run).map(|run| run.jobs.clone()).unwrap_or_default())
        {
            world.set_job_time(forge, job, log_scale(&JOB_TIME, rng.f64().midpoint(rng.f64())));
        }

        let mut sometimes = |share: f64, delays, action: fn(&mut _, RunId, _), run| {
            if rng.f64() < share {
                let world = world.clone();
                let delay = log_scale(&delays, rng.f64());
                self.follow_ups.spawn(async move {
                    world.pass(delay).await;
                    world.forge(forge, |forge, now| action(forge, run, now));
                });
            }
        };
        let rerun = |forge: &mut Forge, run, now| _ = forge.rerun(run, now);
        sometimes(0.03, minutes(5)..hours(2), rerun, run);
        sometimes(0.003, seconds(1)..hours(2), rerun, old_run);
        if self.habits.second_thoughts {
            sometimes(0.03, seconds(2)..minutes(10), Forge::cancel, run);
        }
    }

    /// Draws the jobs of a run. Most runs are small, and one in a thousand is a matrix of 65 to 256 jobs.
    fn draw_jobs(&mut self) -> Vec<JobSpec> {
        let rng = &mut self.rng;
        let hosted = JobSpec::new("lint", &[HOSTED]);
        let labels: &[&str] = match rng.u32(..100) {
            0..5 if self.habits.overlapping_labels => &["self-hosted", "fargate", "large"],
            0..5 => &["self-hosted", "large"],
            5..8 if self.habits.extras => &["self-hosted", "fargate", "cpu-4", "memory-16gb"],
            _ => &["self-hosted", "fargate"],
        };
        let job = JobSpec::new("test", labels);
        let mut jobs = match rng.u32(..1000) {
            0..100 => return vec![hosted],
            100..510 => vec![job],
            510..760 => vec![job; rng.usize(2..=4)],
            760..910 => {
                let tests = rng.usize(1..=4);
                let deploy = job.clone().needs(1..=tests);
                let deploy =
                    if self.habits.second_thoughts && rng.f64() < 0.2 { deploy.gated() } else { deploy };
                [vec![job.clone()], vec![job.needs([0]); tests], vec![deploy]].concat()
            }
            910..990 => vec![job; rng.usize(5..=16)],
            990..999 => vec![job; rng.usize(17..=64)],
            _ => vec![job; rng.usize(65..=320).min(256)],
        };
        if rng.f64() < 0.2 {
            jobs.push(hosted);
        }
        jobs
    }
}

/// Creates a repository with past runs, and returns the oldest. Some also get a queued run with no jobs.
fn make_history(world: &World, forge: &str, repo: &str, rank: usize) -> RunId {
    let days = |count: i64| SignedDuration::from_hours(24 * count);
    let finished = RunSpec::matrix(1, &["self-hosted", "fargate"]).first_finished(1);
    world.forge(forge, |forge, now| {
        forge.add_repo(repo);
        let oldest = forge.push(repo, finished.clone().backdated(days(29)), now);
        if rank % 50 == 1 {
            forge.push(repo, RunSpec::ghost().backdated(days(21)), now);
        }
        for _ in 1..RUNS_OF_HISTORY {
            forge.push(repo, finished.clone().backdated(days(7)), now);
        }
        oldest
    })
}
