//! Everything that is simulated, and the runtime that it lives in.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use bytes::Bytes;
use muster_core::config::Config;
use muster_core::time::Time;
use muster_engine::metrics::Metrics;
use muster_engine::ports::clock::Clock;
use muster_engine::ports::secrets::{ForgeSecrets, Secrets};
use muster_engine::ports::store::Store;
use muster_sandbox::forge::{TOKEN, WEBHOOK_SECRET};
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;

use crate::conditions::Conditions;
use crate::ecs::Cluster;
use crate::figures::{Figures, Stopwatch};
use crate::forges::Site;
use crate::functions::Functions;
use crate::link::Rule;
use crate::referee::{Referee, Rules};
use crate::store::{Partition, Table};

/// The simulated stack's [`Deployment::id`](muster_engine::Deployment::id).
pub const DEPLOYMENT: &str = "simulated";

/// Monday, 2026-01-05, 00:00 UTC.
const BEGINNING: Time = Time(1_767_571_200_000);

type WrapStore = dyn Fn(Arc<dyn Store>) -> Arc<dyn Store> + Send + Sync;

/// A handle. Clones share the world.
#[derive(Clone)]
pub struct World {
    pub(crate) clock: Clock,
    /// What the engine's instances read. A script may step it away from the true time.
    pub(crate) engine_clock: Clock,
    state: Arc<Mutex<State>>,
}

pub(crate) struct State {
    pub clock: Clock,
    pub engine_clock: Clock,
    pub config: Arc<Config>,
    pub secrets: Secrets,
    pub conditions: Conditions,
    pub rules: Vec<Rule>,
    /// Kept only if a script asks.
    pub calls: Option<Vec<(Time, String)>>,
    pub sites: Vec<Site>,
    pub table: Table,
    pub wrap_store: Arc<WrapStore>,
    pub bucket: BTreeMap<String, Bytes>,
    pub cluster: Cluster,
    pub functions: Functions,
    pub referee: Referee,
    pub stopwatch: Stopwatch,
    pub figures: Figures,
    pub metrics: Option<Metrics>,
    itself: Weak<Mutex<State>>,
}

/// Runs `script` in a new world with this `muster.toml`, an empty forge for each that it names, and no faults.
pub fn simulate<T>(seed: u64, config: &str, script: impl AsyncFnOnce(&World) -> T) -> T {
    fastrand::seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime without I/O can be built").block_on(async {
        let world = World::new(parse(config));
        let rules = Rules::new(&world.config(), config);
        world.state().adopt_rules(rules);
        tokio::spawn(world.clone().keep_schedule());
        tokio::spawn(world.clone().keep_watch());
        let result = script(&world).await;
        // They hold the world that holds them.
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
                rules: Vec::new(),
                calls: None,
                sites: config.forges.values().map(Site::new).collect(),
                table: config.forges.keys().map(|name| (name.clone(), Partition::default())).collect(),
                wrap_store: Arc::new(|store| store),
                bucket: BTreeMap::new(),
                cluster: Cluster::default(),
                functions: Functions::default(),
                referee: Referee::default(),
                stopwatch: Stopwatch::default(),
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
        // There is one thread, so waiting would be for ever.
        self.state.try_lock().expect("the world is not used inside its own closures, nor after a panic")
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
}
