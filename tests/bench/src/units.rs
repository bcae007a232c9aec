//! DynamoDB units for each job. They are measured in the simulation, because they depend on real time scales.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use muster_core::time::{hours, minutes, seconds};
use muster_sandbox::forge::RunSpec;
use muster_sim::{Habits, Workload, World, simulate};

use crate::Programs;
use crate::bench::{Bench, FORGE, LABELS, REPO, config_text, deliver};
use crate::meter::{Meter, Metered, Units};
use crate::table::Table;

const REPOS: usize = 300;
const WARM_UP: Duration = minutes(15);
const CALIBRATION_JOBS: usize = 10;
const CALIBRATION_GAP: Duration = Duration::from_millis(1200);

#[derive(Clone, Copy)]
struct Load {
    times: f64,
    length: Duration,
    backlog: usize,
    cap: usize,
}

/// Returns the units that the sandbox's own meter counts when the built function launches for a few jobs.
pub async fn billed_by_sandbox(programs: &Programs) -> Result<Units> {
    let bench = Bench::new(programs)?;
    let function = bench.webhook(programs)?;
    for event in bench.queue(CALIBRATION_JOBS) {
        tokio::join!(deliver(&function, &event), tokio::time::sleep(CALIBRATION_GAP)).0?;
    }
    function.idle().await;
    let usage = bench.aws.dynamodb().usage();
    Ok(Units { read: usage.read_units as usize, written: usage.write_units as usize })
}

pub fn measure(billed_by_sandbox: Units) -> Result<Table> {
    let usual = Load { times: 1.0, length: hours(4), backlog: 0, cap: 5000 };
    let loads = [
        ("20,000 jobs a day", usual),
        ("Ten times that", Load { times: 10.0, length: minutes(40), ..usual }),
        // The cap is about as many runners as the load keeps busy, so that the backlog stays.
        (
            "20,000 a day, behind a backlog of 10,000",
            Load { length: hours(1), backlog: 10_000, cap: 100, ..usual },
        ),
    ];
    let loads = std::thread::scope(|scope| {
        let runs = loads.map(|(what, load)| (what, scope.spawn(move || per_job(load))));
        let finished =
            runs.map(|(what, run)| Ok((what, run.join().expect("the simulation does not panic")?)));
        finished.into_iter().collect::<Result<Vec<_>>>()
    })?;
    let mut table = Table::new(&["DynamoDB units per job", "Read", "Write", "Both"]);
    let usual = loads[0].1;
    for (position, (what, units)) in loads.into_iter().enumerate() {
        let [read, written, both] = [0, 1, 2].map(|column| match position {
            0 => format!("{:.0}", units[column]),
            _ => format!("{:.0} ({:.1}x)", units[column], units[column] / usual[column]),
        });
        table.row(&[what, &read, &written, &both]);
    }
    let simulated = billed_by_simulation();
    let [read, written] =
        [(simulated.read, billed_by_sandbox.read), (simulated.written, billed_by_sandbox.written)]
            .map(|(simulated, sandbox)| format!("{simulated} / {sandbox}"));
    table.row(&["Calibration: ten launches, simulation / sandbox", &read, &written, ""]);
    Ok(table)
}

/// Returns the units read, written and in total for each job that starts, including the reconciler's work.
fn per_job(load: Load) -> Result<[f64; 3]> {
    // The forge is an Enterprise Server, because github.com would not allow ten times the load.
    let config = config_text("https://github.example.com", load.cap)
        + "\npools.large = { labels = [\"large\"], cpu = 8, max_runners = 1000 }";
    simulate(1, &config, async |world| {
        let meter = attach_meter(world);
        let habits = Habits {
            repos: REPOS,
            gitea: false,
            second_thoughts: false,
            overlapping_labels: false,
            extras: false,
        };
        let mut workload = Workload::new(world, habits, 1).times(load.times);
        // The load is at its daily mean around six in the morning.
        world.set(|conditions| conditions.schedule = false);
        world.pass(hours(6) - load.length / 2 - WARM_UP).await;
        world.set(|conditions| conditions.schedule = true);
        for run in 1..=load.backlog / 200 {
            world.push(FORGE, &format!("acme/repo-{run}"), RunSpec::matrix(200, &LABELS));
            world.pass(seconds(1)).await;
        }
        workload.work_until(world.now() + WARM_UP).await;

        meter.lock().expect("the meter does not panic").units = Units::default();
        let started_before = world.figures().waits.count();
        workload.work_until(world.now() + load.length).await;
        ensure!(world.breaches().is_empty(), "the simulation broke a promise: {:?}", world.breaches());
        let Units { read, written } = reading(&meter);
        let jobs = world.figures().waits.count() - started_before;
        Ok([read, written, read + written].map(|units| units as f64 / jobs as f64))
    })
}

fn billed_by_simulation() -> Units {
    simulate(1, &config_text("https://github.example.com", 1000), async |world| {
        let meter = attach_meter(world);
        world.set(|conditions| conditions.schedule = false);
        world.forge(FORGE, |forge, _| forge.add_repo(REPO));
        for _ in 0..CALIBRATION_JOBS {
            world.push(FORGE, REPO, RunSpec::matrix(1, &LABELS));
            world.pass(CALIBRATION_GAP).await;
        }
        reading(&meter)
    })
}

fn attach_meter(world: &World) -> Arc<Mutex<Meter>> {
    let meter = Arc::<Mutex<Meter>>::default();
    let shared = meter.clone();
    world.wrap_store(move |store| Arc::new(Metered { store, meter: shared.clone() }));
    meter
}

fn reading(meter: &Mutex<Meter>) -> Units {
    meter.lock().expect("the meter does not panic").units
}
