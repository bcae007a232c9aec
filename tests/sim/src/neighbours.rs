//! The bad repositories, which are a tenth of all. Each goes from one lasting fault to the next.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use muster_core::time::{Time, hours, minutes, seconds};
use muster_sandbox::forge::{Forge, JobSpec, RunId, RunSpec};

use crate::conditions::log_scale;
use crate::workload::OWNER;
use crate::{Misbehaviour, World};

/// An App's permissions belong to its installation, so the repositories that lose them have their own owner.
pub const SECOND_OWNER: &str = "acme-labs";
/// An owner that no config lists, and on which the App is not installed.
const UNLISTED_OWNER: &str = "rival";
/// The config excludes the repositories whose names have this prefix.
pub const EXCLUDED_PREFIX: &str = "attic";

const FAULT_LASTS: Range<Duration> = minutes(30)..hours(6);
const HEALTH_LASTS: Range<Duration> = minutes(2)..minutes(40);
const PILE_OF_APPROVALS: usize = 150;
const MAX_PARALLEL: usize = 2;
/// After this long GitHub and Gitea both cancel a job that is still queued.
const QUEUE_EXPIRY: Duration = hours(24);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LastingFault {
    Runners(Misbehaviour),
    RegistrationsRefused,
    ListsHang,
    JobsWithheld,
    MaxParallel,
    Concurrency,
    RunsFailAtStartup,
    ApprovalsPileUp,
    Transferred,
    /// A new repository takes the old name at once.
    Renamed {
        to_excluded: bool,
    },
    MadePublic,
    PermissionLost,
}

const FAULTS_ON_GITHUB: &[LastingFault] = &[
    LastingFault::Runners(Misbehaviour::NeverOnline),
    LastingFault::MaxParallel,
    LastingFault::Transferred,
    LastingFault::RegistrationsRefused,
    LastingFault::ListsHang,
    LastingFault::Renamed { to_excluded: true },
    LastingFault::Concurrency,
    LastingFault::MadePublic,
    LastingFault::JobsWithheld,
    LastingFault::ApprovalsPileUp,
    LastingFault::Runners(Misbehaviour::ClaimsAJob),
    LastingFault::Renamed { to_excluded: false },
    LastingFault::RunsFailAtStartup,
];

/// Gitea ignores `max-parallel` and `concurrency`, and is not scanned repository by repository.
const FAULTS_ON_GITEA: &[LastingFault] = &[
    LastingFault::Transferred,
    LastingFault::Runners(Misbehaviour::NeverOnline),
    LastingFault::Renamed { to_excluded: true },
    LastingFault::JobsWithheld,
    LastingFault::MadePublic,
    LastingFault::RegistrationsRefused,
    LastingFault::ApprovalsPileUp,
    LastingFault::Renamed { to_excluded: false },
    LastingFault::Runners(Misbehaviour::ClaimsAJob),
];

/// Returns true for one rank in ten. A third of those are multiples of five, which puts them on Gitea.
pub fn is_bad(rank: usize) -> bool {
    rank % 10 == if rank / 10 % 3 == 1 { 5 } else { 3 }
}

pub fn owner_of(rank: usize) -> &'static str {
    if rank % 90 == 23 { SECOND_OWNER } else { OWNER }
}

/// A repository's present fault, and what has to be undone when it ends.
#[derive(Default)]
struct ActiveFault {
    fault: Option<LastingFault>,
    /// The repository's new name, if a new repository has taken its old one.
    renamed_to: Option<String>,
    /// The runs that might never finish, which are cancelled when the fault ends.
    slow_runs: Vec<RunId>,
}

pub(crate) struct BadRepo {
    world: World,
    forge: &'static str,
    name: String,
    rank: usize,
    active: Mutex<ActiveFault>,
    /// The repository has its own generator, so that its faults do not change what the others push.
    rng: Mutex<Rng>,
}

impl BadRepo {
    /// Marks a repository as faulty and takes charge of it. It must already exist on the forge.
    pub fn new(world: &World, forge: &'static str, name: &str, rank: usize, seed: u64) -> Arc<Self> {
        let rng = Rng::with_seed(seed ^ ((rank as u64) << 32));
        let repo = Self {
            world: world.clone(),
            forge,
            name: name.into(),
            rank,
            active: Mutex::default(),
            rng: rng.into(),
        };
        repo.mark_as_faulty();
        Arc::new(repo)
    }

    /// Causes one fault after another, with a short healthy time between them. The last is over by `end`.
    pub async fn cause_faults_until(self: Arc<Self>, end: Time, seed: u64) {
        let faults = match self.forge {
            _ if owner_of(self.rank) == SECOND_OWNER => &[LastingFault::PermissionLost],
            "github" => FAULTS_ON_GITHUB,
            _ => FAULTS_ON_GITEA,
        };
        // All of an owner's repositories lose a permission together, so one of them decides when.
        if faults == [LastingFault::PermissionLost]
            && (1..self.rank).any(|rank| owner_of(rank) == SECOND_OWNER)
        {
            return;
        }
        let first = (self.rank / 10 + seed as usize) % faults.len();
        for (number, &fault) in faults.iter().cycle().skip(first).enumerate() {
            self.pass(&HEALTH_LASTS, end).await;
            if self.world.now() >= end {
                return;
            }
            tracing::info!(repo = self.name, ?fault, "a lasting fault begins");
            self.begin(fault, number).await;
            self.pass(&FAULT_LASTS, end).await;
            tracing::info!(repo = self.name, ?fault, "a lasting fault ends");
            self.end(fault);
        }
    }

    /// Starts a run of these jobs, which the present fault may alter.
    pub fn push(&self, jobs: Vec<JobSpec>) -> RunId {
        let fault = self.active().fault;
        let spec = match fault {
            Some(LastingFault::JobsWithheld) => RunSpec::new(jobs.into_iter().map(JobSpec::withheld)),
            Some(LastingFault::ApprovalsPileUp) => RunSpec::new(jobs.into_iter().map(JobSpec::gated)),
            Some(LastingFault::MaxParallel) => RunSpec::new(jobs).max_parallel(MAX_PARALLEL),
            Some(LastingFault::Concurrency) => RunSpec::new(jobs).concurrency("deploy"),
            _ => RunSpec::new(jobs),
        };
        let renamed_to = self.active().renamed_to.clone().filter(|_| self.rng().bool());
        let (run, _) = self.world.push(self.forge, renamed_to.as_ref().unwrap_or(&self.name), spec);
        match fault {
            Some(LastingFault::RunsFailAtStartup) => {
                self.world.forge(self.forge, |forge, now| forge.fail_run_at_startup(run, now))
            }
            Some(
                LastingFault::JobsWithheld
                | LastingFault::ApprovalsPileUp
                | LastingFault::MaxParallel
                | LastingFault::Concurrency,
            ) => self.active().slow_runs.push(run),
            _ => {}
        }
        let world = self.world.clone();
        let forge = self.forge;
        tokio::spawn(async move {
            world.pass(QUEUE_EXPIRY).await;
            world.forge(forge, |forge, now| forge.cancel(run, now));
        });
        run
    }

    async fn begin(&self, fault: LastingFault, number: usize) {
        self.active().fault = Some(fault);
        self.switch(fault, true);
        match fault {
            LastingFault::Transferred => {
                self.on_forge(|forge| forge.transfer_repo(&self.name, UNLISTED_OWNER))
            }
            LastingFault::Renamed { to_excluded } => {
                let prefix = if to_excluded { EXCLUDED_PREFIX } else { "former" };
                let name = format!("{prefix}-{}-{number}", self.rank);
                self.on_forge(|forge| {
                    forge.rename_repo(&self.name, &name);
                    forge.add_repo(self.name.as_str());
                });
                self.mark_as_faulty();
                self.active().renamed_to = Some(format!("{OWNER}/{name}"));
            }
            LastingFault::ApprovalsPileUp => {
                for _ in 0..PILE_OF_APPROVALS {
                    self.push(vec![JobSpec::new("deploy", &["self-hosted", "fargate"])]);
                    self.world.pass(seconds(2)).await;
                }
            }
            _ => {}
        }
    }

    fn end(&self, fault: LastingFault) {
        let ActiveFault { renamed_to, slow_runs, .. } = std::mem::take(&mut *self.active());
        self.switch(fault, false);
        self.world.forge(self.forge, |forge, now| {
            // The newest run is cancelled first, so that no run is released only to be cancelled.
            slow_runs.into_iter().rev().for_each(|run| forge.cancel(run, now));
            if let Some(name) = renamed_to {
                forge.remove_repo(&name, now);
            }
            if fault == LastingFault::Transferred {
                forge.transfer_repo(&self.name, OWNER);
            }
        });
    }

    /// Turns a fault on or off, if it is one of those that a setting of the world controls.
    fn switch(&self, fault: LastingFault, on: bool) {
        match fault {
            LastingFault::Runners(misbehaviour) => {
                self.world.misbehave_in(&self.name, on.then_some(misbehaviour))
            }
            LastingFault::RegistrationsRefused => self.on_forge(|forge| forge.refuse_runners(&self.name, on)),
            LastingFault::ListsHang => self.world.hang_lists(self.forge, &self.name, on),
            LastingFault::ApprovalsPileUp => self.world.ignore_approvals(self.forge, &self.name, on),
            LastingFault::MadePublic => self.on_forge(|forge| forge.set_private(&self.name, !on)),
            LastingFault::PermissionLost => {
                self.on_forge(|forge| forge.set_app_manages_runners(SECOND_OWNER, !on))
            }
            _ => {}
        }
    }

    fn mark_as_faulty(&self) {
        let mut state = self.world.state();
        let site = state.site_named(self.forge);
        let site = &mut state.sites[site];
        site.faulty_repos.insert(site.forge.repo_id(&self.name));
    }

    async fn pass(&self, times: &Range<Duration>, end: Time) {
        let time = log_scale(times, self.rng().f64());
        self.world.pass(time.min(end.since(self.world.now()))).await;
    }

    fn on_forge(&self, action: impl FnOnce(&mut Forge)) {
        self.world.forge(self.forge, |forge, _| action(forge));
    }

    fn active(&self) -> MutexGuard<'_, ActiveFault> {
        self.active.lock().expect("nothing panics while it holds the lock")
    }

    fn rng(&self) -> MutexGuard<'_, Rng> {
        self.rng.lock().expect("drawing a number does not panic")
    }
}
