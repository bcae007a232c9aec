//! Finds the jobs that the webhooks missed, within the forge's rate limits.
//!
//! A scan is made of small pieces of work, such as listing an owner's repositories or one repository's jobs. No piece
//! can keep another from its turn: each keeps its progress when it is cut short, and backs off by itself when it fails.
//! For example, if one repository's lists hang, its visit gives up its place after two seconds and is then tried ever
//! more rarely, while the other repositories are visited on time.
//!
//! One function scans at a time, by a claim on the stored report. It starts from the `Memory` that the last scan left
//! in the bucket, which the report's generation identifies, and makes one or more `ScanPass`es over the work that is due.
//!
//! `rotation` and `runs` decide what is due, without any I/O. `scheduler` runs that work, and `attempt` makes the
//! calls.

mod attempt;
mod by_run;
mod by_scope;
mod discovery;
mod findings;
mod inventory;
mod live_jobs;
mod memory;
mod points;
mod registrations;
mod report;
mod rotation;
mod runs;
mod scheduler;
mod turn;
mod unannounced;
mod workers;

use std::sync::{Arc, Mutex, MutexGuard};

use muster_core::config::Forge;
use muster_core::model::notes::{ScanClaim, ScanReport};
use muster_core::model::records::{Stored, key};
use muster_core::time::Time;
use muster_core::timing::{CLOCKS_DIFFER_BY, MAX_SCAN_TIME, SCAN_WIND_UP};

use self::findings::Findings;
use self::inventory::key_of;
use self::live_jobs::LiveJobs;
use self::memory::Memory;
use self::points::Share;
use self::turn::ScanPass;
use crate::context::ForgeContext;
use crate::control::{Janitor, Waker};
use crate::error::Result;
use crate::forge::{Api, ScanBudget};
use crate::lock;
use crate::ports::bucket::Bucket;
use crate::records::RecordStore;

/// One scan of one forge.
struct Scan<'a> {
    scanner: &'a Scanner,
    budget: ScanBudget,
    waker: &'a Waker,
    memory: Mutex<Memory>,
    findings: Mutex<Findings>,
}

/// What all the work of one pass starts from.
struct Start {
    pass: ScanPass,
    jobs: LiveJobs,
}

pub(crate) struct Scanner {
    context: Arc<ForgeContext>,
    api: Arc<Api>,
    records: Arc<RecordStore>,
    janitor: Arc<Janitor>,
    bucket: Arc<dyn Bucket>,
    /// The memory as this instance's last scan left it.
    memory: Mutex<Option<Memory>>,
}

impl Scanner {
    pub fn new(
        context: Arc<ForgeContext>,
        api: Arc<Api>,
        records: Arc<RecordStore>,
        janitor: Arc<Janitor>,
        bucket: Arc<dyn Bucket>,
    ) -> Self {
        Self { context, api, records, janitor, bucket, memory: Default::default() }
    }

    /// Scans the forge once. Returns `None` if another scan is under way.
    pub async fn scan(&self, until: Time, waker: &Waker) -> Result<Option<ScanReport>> {
        let started_at = self.context.now();
        let until = until.min(started_at + MAX_SCAN_TIME);
        let Some(claimed) = self.claim_scan(until).await? else { return Ok(None) };
        let mut memory = self.recall(claimed.generation).await?;
        memory.generation = claimed.generation + 1;
        memory.note_config(&self.context.config.digest);
        let budget = ScanBudget::new(until, std::mem::take(&mut memory.pages));
        let scan = Scan { scanner: self, budget, waker, memory: memory.into(), findings: Mutex::default() };

        let (passes, last) = scheduler::make_passes(&scan).await?;
        let unannounced_jobs = unannounced::count(&scan).await;
        // What the scan has learnt is kept even if its points cannot be shared.
        let settled = scan.settle_points().await;
        let (memory, report) = scan.conclude(&claimed, passes, &last, started_at);
        let report = ScanReport { unannounced_jobs, ..report };
        tracing::info!(
            repos = report.repos,
            active = report.active_repos,
            calls = report.calls,
            incomplete = report.incomplete_listings,
            found = report.found_jobs,
            unannounced = report.unannounced_jobs,
            bound_seconds = report.bound_seconds,
            "scanned"
        );
        self.remember(memory).await;
        settled?;
        self.records.table.put(claimed.version, report.clone()).await?;
        Ok(Some(report))
    }

    async fn claim_scan(&self, until: Time) -> Result<Option<Stored<ScanReport>>> {
        let claim = Some(ScanClaim { holder: fastrand::u64(..1 << 63), until: until + SCAN_WIND_UP });
        let claimed = |old: Option<&Stored<ScanReport>>| {
            let report = old.map(|old| old.value.clone()).unwrap_or_default();
            let is_held = report.claim.is_some_and(|claim| is_in_force(claim, self.context.now()));
            (!is_held).then_some(ScanReport { claim, ..report })
        };
        self.records.table.update(self.records.table.get(key::SCAN).await?, claimed).await
    }
}

/// A claim that reaches further ahead than any scan lasts was made before the clock was set back.
fn is_in_force(claim: ScanClaim, now: Time) -> bool {
    now < claim.until && claim.until <= now + MAX_SCAN_TIME + SCAN_WIND_UP + CLOCKS_DIFFER_BY
}

impl Scan<'_> {
    fn now(&self) -> Time {
        self.scanner.context.now()
    }

    fn forge(&self) -> &Forge {
        &self.scanner.context.forge
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        lock(&self.memory)
    }

    fn findings(&self) -> MutexGuard<'_, Findings> {
        lock(&self.findings)
    }

    /// Reads the table, and gives the budget this pass's share.
    async fn begin_pass(&self) -> Result<Arc<Start>> {
        let began_at = self.now();
        let (start, share) = {
            let snapshot = self.scanner.records.snapshot().await?;
            let mut memory = self.memory();
            memory.note_time(began_at);
            memory.passes += 1;
            snapshot.records().jobs.values().for_each(|job| memory.inventory.note_job(job, began_at));
            let share = Share::of(snapshot.input());
            let pass = ScanPass {
                number: memory.passes,
                began_at,
                interval: self.forge().scan_interval,
                calls_for_overdue: share.calls_for_overdue(),
            };
            (Start { pass, jobs: LiveJobs::new(snapshot.records()) }, share)
        };
        self.set_aside(share).await?;
        Ok(Arc::new(start))
    }

    fn conclude(
        self,
        before: &ScanReport,
        passes: u32,
        last: &Start,
        started_at: Time,
    ) -> (Memory, ScanReport) {
        let now = self.now();
        let findings = std::mem::take(&mut *self.findings());
        let mut memory = std::mem::take(&mut *self.memory());
        memory.pages = std::mem::take(&mut *self.budget.etags());
        memory.pages.forget_unused(now);
        memory.note_time(now);
        memory.note_pace(findings.rotated as f64 / f64::from(passes));
        let limits = memory
            .inventory
            .trim(|repo| !last.jobs.of(key_of(repo.id, &repo.name), &repo.name).is_empty(), now);
        memory.trim_wide_scopes();

        let report = report::report(before, &memory, limits, last.pass.interval, started_at.min(now));
        let report = ScanReport {
            calls: findings.calls,
            found_jobs: findings.found_jobs,
            last_unannounced_at: report
                .last_scan_at
                .filter(|_| findings.found_jobs > 0)
                .or(report.last_unannounced_at),
            ..report
        };
        (memory, report)
    }
}
