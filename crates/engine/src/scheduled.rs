//! The work that is due on one forge each minute: the sweeps, the images, the scan and the metrics.

use std::sync::Arc;

use futures::future::{join, join3};
use muster_core::model::image::Images;
use muster_core::model::notes::{PauseState, ScanReport};
use muster_core::model::records::key;
use muster_core::planner::{Input, PoolTally, tally};
use muster_core::time::Time;

use crate::context::ForgeContext;
use crate::control::{Janitor, TaskTracker, Waker};
use crate::error::Result;
use crate::metrics::Metrics;
use crate::microvm::Upkeep;
use crate::records::{Change, RecordStore};
use crate::scan::Scanner;

pub(crate) struct ScheduledRun {
    context: Arc<ForgeContext>,
    records: Arc<RecordStore>,
    tasks: Arc<TaskTracker>,
    janitor: Arc<Janitor>,
    upkeep: Arc<Upkeep>,
    scanner: Scanner,
}

impl ScheduledRun {
    pub fn new(
        context: Arc<ForgeContext>,
        records: Arc<RecordStore>,
        tasks: Arc<TaskTracker>,
        janitor: Arc<Janitor>,
        upkeep: Arc<Upkeep>,
        scanner: Scanner,
    ) -> Self {
        Self { context, records, tasks, janitor, upkeep, scanner }
    }

    /// Starts no scan after `scans_before`, and ends its work by `until`.
    pub async fn run(&self, scans_before: Time, until: Time, waker: &Waker) -> Result<Metrics> {
        let snapshot = self.records.snapshot().await?;
        let is_drained = is_drained(snapshot.input());
        let has_no_runners = snapshot.records().runners.is_empty();
        let images = snapshot.records().images.clone();
        drop(snapshot);
        if is_drained {
            self.empty_for_deletion().await?;
            if self.tasks.sweep_tasks().await? == Change::Unchanged {
                return Ok(Metrics::default());
            }
        }
        let sweep = self.sweep(waker);
        let upkeep = self.upkeep.run(images, waker);
        let scan = self.scan_repeatedly(scans_before, until, waker);
        // A table without runners may have lost them, and they must count before the scan finds their jobs.
        let (failed_sweeps, failed_removals, found) = if has_no_runners {
            let (failed_sweeps, failed_removals) = join(sweep, upkeep).await;
            (failed_sweeps, failed_removals, scan.await)
        } else {
            join3(sweep, upkeep, scan).await
        };
        Ok(self
            .health()
            .await?
            .and(found)
            .and(Metrics { failed_cleanups: failed_sweeps + failed_removals, ..Metrics::default() }))
    }

    /// Deletes what would block the deletion of a drained stack, or outlast it. A stack without a pool of MicroVMs has
    /// no custom resource to delete the images of its earlier ones.
    pub async fn empty_for_deletion(&self) -> Result<()> {
        self.janitor.empty_bucket().await?;
        let has_images = !self.records.snapshot().await?.records().images.is_empty();
        if has_images
            && !self.context.config.has_microvms()
            && self.upkeep.images.delete_all().await?.is_empty()
        {
            self.upkeep.images.edit(|images| *images = Images::default()).await?;
        }
        Ok(())
    }

    pub async fn is_drained(&self) -> Result<bool> {
        Ok(is_drained(self.records.snapshot().await?.input()))
    }

    /// Returns how many of the sweeps failed.
    async fn sweep(&self, waker: &Waker) -> u32 {
        let tasks = self.tasks.sweep_tasks().await;
        if !matches!(tasks, Ok(Change::Unchanged)) {
            waker.wake();
        }
        let errors = [tasks.err(), self.janitor.sweep_credentials().await.err()];
        errors.iter().flatten().inspect(|error| tracing::warn!(%error, "could not sweep")).count() as u32
    }

    async fn scan_repeatedly(&self, scans_before: Time, until: Time, waker: &Waker) -> Metrics {
        let mut found = Metrics::default();
        loop {
            let next_at = self.context.now() + self.context.forge.scan_interval;
            match self.scanner.scan(until, waker).await {
                Ok(Some(report)) => {
                    found.unannounced_jobs += report.unannounced_jobs;
                    found.incomplete_listings += report.incomplete_listings;
                    found.failed_cleanups += report.failed_cleanups;
                }
                Ok(None) => {}
                Err(error) => tracing::error!(%error, "could not scan"),
            }
            if next_at.max(self.context.now()) + self.context.forge.scan_interval / 2
                >= scans_before.min(until)
            {
                return found;
            }
            self.context.clock.sleep_until(next_at).await;
        }
    }

    async fn health(&self) -> Result<Metrics> {
        let scan: ScanReport = self.records.table.get_or_default(key::SCAN).await?.value;
        let snapshot = self.records.snapshot().await?;
        let input = snapshot.input();
        let records = snapshot.records();
        let mut oldest_wait_seconds = 0;
        for (pool, PoolTally { queued, starting, idle, busy, cap, oldest_wait_seconds: wait, .. }) in
            tally(input)
        {
            tracing::info!(forge = self.context.name(), pool, queued, starting, idle, busy, cap, "pool");
            oldest_wait_seconds =
                oldest_wait_seconds.max(if records.pause_state.is_paused(&pool) { 0 } else { wait });
        }
        let failed_builds =
            records.images.pools.values().filter(|pool| pool.failure.is_some()).count() as u32;
        Ok(Metrics {
            failed_image_builds: Some(failed_builds).filter(|count| *count > 0),
            oldest_wait_seconds,
            sweep_age_seconds: scan
                .swept_at
                .or(scan.first_scan_at)
                .map_or(0, |at| input.now.since(at).as_secs()),
            open_breakers: input.ledger.breakers.iter().filter(|breaker| breaker.is_open()).count() as u32
                + u32::from(records.planner_health.failure.is_some()),
            failed_cleanups: input.ledger.failing_cleanups(),
            allowance_left: records.allowance.tightest(input.now).map(|account| account.remaining),
            spend_limit_reached: self
                .context
                .config
                .spend
                .daily_limit
                .map(|limit| u32::from(input.spent_today(input.ledger) >= limit)),
            ..Metrics::default()
        })
    }
}

/// Whether everything is switched off and nothing is left running.
fn is_drained(input: Input<'_>) -> bool {
    input.records.pause_state.draining.contains(PauseState::ALL)
        && tally(input).values().all(PoolTally::is_empty)
}
