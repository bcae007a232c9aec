//! Everything that is simulated, and the runtime that it lives in.

use std::collections::{BTreeMap, VecDeque};
use std::io::IsTerminal;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use bytes::Bytes;
use jiff::Timestamp;
use muster_core::config::Config;
use muster_core::time::Time;
use muster_engine::metrics::Metrics;
use muster_engine::ports::clock::Clock;
use muster_engine::ports::secrets::{ForgeSecrets, Secrets};
use muster_engine::ports::store::Store;
use muster_sandbox::faults::Faults;
use muster_sandbox::forge::{Forge, JobState, TOKEN, WEBHOOK_SECRET};
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;

use crate::conditions::Conditions;
use crate::ecs::{Cluster, SimTask};
use crate::figures::{Figures, Measurements};
use crate::forges::{self, Site};
use crate::functions::Functions;
use crate::images::Images;
use crate::link::Fault;
use crate::referee::{self, Referee, Rules};
use crate::store::{Partition, Table};
use crate::task::Misbehaviours;

/// The simulated stack's [`Deployment::id`](muster_engine::Deployment::id).
pub const DEPLOYMENT: &str = "simulated";

/// The simulation begins on Monday, 2026-01-05, at 00:00 UTC.
const BEGINNING: Time = Time(1_767_571_200_000);

type WrapStore = dyn Fn(Arc<dyn Store>) -> Arc<dyn Store> + Send + Sync;

/// A handle to the simulated world, which all of its clones share.
#[derive(Clone)]
pub struct World {
    pub(crate) clock: Clock,
    /// The clock that the engine's instances read. A script may step it away from the true time.
    pub(crate) engine_clock: Clock,
    state: Arc<Mutex<State>>,
}

pub(crate) struct State {
    pub clock: Clock,
    pub engine_clock: Clock,
    pub config: Arc<Config>,
    pub secrets: Secrets,
    pub conditions: Conditions,
    pub injected: Faults<Fault>,
    /// The log of calls is kept only if a script asks for it.
    pub calls: Option<Vec<(Time, String)>>,
    pub sites: Vec<Site>,
    pub table: Table,
    pub wrap_store: Arc<WrapStore>,
    pub bucket: BTreeMap<String, Bytes>,
    pub cluster: Cluster,
    pub misbehaviours: Misbehaviours,
    /// The arrival times of the RunTask calls of the last second.
    pub run_task_calls: VecDeque<Time>,
    /// The same for RunMicrovm.
    pub run_vm_calls: VecDeque<Time>,
    pub images: Images,
    pub functions: Functions,
    pub referee: Referee,
    pub measurements: Measurements,
    pub figures: Figures,
    pub metrics: Option<Metrics>,
    itself: Weak<Mutex<State>>,
}

/// Runs `script` in a new world that has this `muster.toml` and no faults. Each of its forges starts empty.
pub fn simulate<T>(seed: u64, config: &str, script: impl AsyncFnOnce(&World) -> T) -> T {
    fastrand::seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime without I/O can be built").block_on(async {
        let world = World::new(parse(config));
        let rules = Rules::new(&world.config(), config);
        referee::adopt_rules(&mut world.state(), rules);
        tokio::spawn(world.clone().run_schedule());
        tokio::spawn(referee::run(world.clone()));
        let result = script(&world).await;
        // The instances and the world refer to each other, so neither would be freed otherwise.
        world.state().functions.retire_instances();
        result
    })
}

pub(crate) fn parse(config: &str) -> Arc<Config> {
    Arc::new(Config::parse("muster.toml", config).unwrap_or_else(|error| panic!("{error}")))
}

impl World {
    fn new(config: Arc<Config>) -> Self {
        let clock = Clock::starting_at(BEGINNING);
        let engine_clock = Clock::starting_at(BEGINNING);
        let secrets = ForgeSecrets {
            webhook_secrets: vec![WEBHOOK_SECRET.into()],
            token: Some(TOKEN.into()),
            app: None,
        };
        let state = Arc::new_cyclic(|itself| {
            Mutex::new(State {
                clock,
                engine_clock,
                secrets: Secrets::new(config.forges.keys().map(|name| (name.clone(), secrets.clone()))),
                conditions: Conditions::default(),
                injected: Faults::default(),
                calls: None,
                sites: config.forges.values().map(Site::new).collect(),
                table: config.forges.keys().map(|name| (name.clone(), Partition::default())).collect(),
                wrap_store: Arc::new(|store| store),
                bucket: BTreeMap::new(),
                cluster: Cluster::default(),
                misbehaviours: Misbehaviours::default(),
                run_task_calls: VecDeque::new(),
                run_vm_calls: VecDeque::new(),
                images: Images::default(),
                functions: Functions::default(),
                referee: Referee::default(),
                measurements: Measurements::default(),
                figures: Figures::default(),
                metrics: None,
                config,
                itself: itself.clone(),
            })
        });
        Self { clock, engine_clock, state }
    }

    pub fn now(&self) -> Time {
        self.clock.now()
    }

    /// Writes the engine's log to standard error, in virtual time, for as long as the guard lives.
    pub fn show_log(&self) -> DefaultGuard {
        let log = tracing_subscriber::fmt()
            .with_timer(self.clone())
            .with_target(false)
            .with_ansi(std::io::stderr().is_terminal());
        tracing::subscriber::set_default(log.with_writer(std::io::stderr).finish())
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        // There is only one thread, so waiting for the lock would be a deadlock.
        self.state.try_lock().expect("the world is not used inside its own closures, nor after a panic")
    }

    /// Runs `action` on a forge, and dispatches the events and webhooks that it causes.
    pub(crate) fn act<T>(&self, site: usize, action: impl FnOnce(&mut Forge, Timestamp) -> T) -> T {
        let mut state = self.state();
        let result = action(&mut state.sites[site].forge, self.now().timestamp());
        forges::dispatch_events(&mut state, site);
        result
    }
}

impl FormatTime for World {
    fn format_time(&self, line: &mut Writer<'_>) -> std::fmt::Result {
        write!(line, "{:.3}", self.now().timestamp())
    }
}

impl State {
    pub fn world(&self) -> World {
        World {
            clock: self.clock,
            engine_clock: self.engine_clock,
            state: self.itself.upgrade().expect("a state lives in its world"),
        }
    }

    pub fn site_named(&self, forge: &str) -> usize {
        let position = self.sites.iter().position(|site| site.name == forge);
        position.unwrap_or_else(|| panic!("the config has no forge {forge}"))
    }

    pub fn partition(&mut self, forge: &str) -> &mut Partition {
        self.table.get_mut(forge).unwrap_or_else(|| panic!("the config has no forge {forge}"))
    }

    pub fn has_running_job(&self, task: &SimTask) -> bool {
        task.job.and_then(|job| self.sites[task.site].forge.job(job)).is_some_and(|job| {
            job.state == JobState::Running && job.runner.as_ref().map(|(id, _)| *id) == task.registration
        })
    }
}
