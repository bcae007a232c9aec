//! The reconciler's two triggers: the schedule, and ECS's task events.

use futures::future::{join, join_all};
use muster_core::facts::key;
use muster_core::notes::{ScanReport, Switches};
use muster_core::plan::{Input, PoolTally, tally};
use muster_core::time::{Time, minutes};

use crate::Engine;
use crate::compute::Task;
use crate::dispatcher::Dispatcher;
use crate::drive::Nudge;
use crate::error::Result;
use crate::metrics::Metrics;

impl Engine {
    /// Records a task's change of state, and acts on it. It starts no new pass after `until`.
    pub async fn task_changed(&self, task: &Task, until: Time) -> Result<()> {
        if let Some(dispatcher) = task.owner().and_then(|owner| self.dispatchers.get(owner.forge))
            && dispatcher.task_changed(task).await?
        {
            dispatcher.settle(until).await;
        }
        Ok(())
    }

    /// One scheduled minute's work. `report` gets the metrics as soon as the scans are over.
    pub async fn reconcile(&self, until: Time, report: impl FnOnce(Metrics)) {
        self.reconcile_until(self.clock().now() + minutes(1), until, report).await;
    }

    /// The same with one scan of each forge, for a caller that keeps its own schedule.
    pub async fn reconcile_once(&self, until: Time, report: impl FnOnce(Metrics)) {
        self.reconcile_until(Time(0), until, report).await;
    }

    async fn reconcile_until(&self, scans_before: Time, until: Time, report: impl FnOnce(Metrics)) {
        let (senders, receivers): (Vec<_>, Vec<_>) =
            self.dispatchers.values().map(|_| futures::channel::oneshot::channel()).unzip();
        let forges = self.dispatchers.values().zip(senders).map(|(dispatcher, sender)| {
            dispatcher.settle_beside(until, move |nudge| async move {
                match dispatcher.patrol(scans_before, until, &nudge).await {
                    Ok(metrics) => drop(sender.send(metrics)),
                    Err(error) => tracing::error!(%error, "could not reconcile"),
                }
            })
        });
        let reporting = async {
            // With a forge missing the numbers would look better than things are. No numbers raise the alarm.
            if let Ok(all) = futures::future::try_join_all(receivers).await {
                report(all.into_iter().fold(Metrics::default(), Metrics::and));
            }
        };
        join(join_all(forges), reporting).await;
    }
}

impl Dispatcher {
    async fn patrol(&self, scans_before: Time, until: Time, nudge: &Nudge) -> Result<Metrics> {
        let picture = self.picture().await?;
        let (is_drained, is_new) = (is_drained(picture.input()), picture.ledger.serial == 0);
        drop(picture);
        if is_drained {
            self.empty_bucket().await?;
            if !self.sweep_tasks().await? {
                return Ok(Metrics::default());
            }
        }
        let (sweep, scan) = (self.sweep(nudge), self.scan_repeatedly(scans_before, until, nudge));
        // A table that starts afresh may have lost runners, which must count before the scan finds their jobs.
        let (failed_sweeps, found) = if is_new { (sweep.await, scan.await) } else { join(sweep, scan).await };
        Ok(self
            .health()
            .await?
            .and(found)
            .and(Metrics { failed_cleanups: failed_sweeps, ..Metrics::default() }))
    }

    pub async fn is_drained(&self) -> Result<bool> {
        Ok(is_drained(self.picture().await?.input()))
    }

    /// Returns how many of the sweeps failed.
    async fn sweep(&self, nudge: &Nudge) -> u32 {
        let tasks = self.sweep_tasks().await;
        if !matches!(tasks, Ok(false)) {
            nudge.send();
        }
        let errors = [tasks.err(), self.sweep_credentials().await.err()];
        errors.iter().flatten().inspect(|error| tracing::warn!(%error, "could not sweep")).count() as u32
    }

    async fn scan_repeatedly(&self, scans_before: Time, until: Time, nudge: &Nudge) -> Metrics {
        let mut found = Metrics::default();
        loop {
            let next_at = self.now() + self.forge().scan_interval();
            match self.scan(until, nudge).await {
                Ok(Some(report)) => {
                    found.unannounced_jobs += report.unannounced_jobs;
                    found.incomplete_listings += report.incomplete_listings;
                    found.failed_cleanups += report.failed_cleanups;
                }
                Ok(None) => {}
                Err(error) => tracing::error!(%error, "could not scan"),
            }
            if next_at.max(self.now()) + self.forge().scan_interval() / 2 >= scans_before.min(until) {
                return found;
            }
            self.clock.sleep_until(next_at).await;
        }
    }

    async fn health(&self) -> Result<Metrics> {
        let scan: ScanReport = self.table.get_or_default(key::SCAN).await?.value;
        let picture = self.picture().await?;
        let (input, facts) = (picture.input(), picture.facts());
        let mut oldest_wait_seconds = 0;
        for (pool, PoolTally { queued, starting, idle, busy, cap, oldest_wait_seconds: wait, .. }) in
            tally(input)
        {
            tracing::info!(forge = self.name(), pool, queued, starting, idle, busy, cap, "pool");
            oldest_wait_seconds =
                oldest_wait_seconds.max(if facts.switches.is_paused(&pool) { 0 } else { wait });
        }
        Ok(Metrics {
            oldest_wait_seconds,
            sweep_age_seconds: scan
                .swept_at
                .or(scan.first_scan_at)
                .map_or(0, |at| input.now.since(at).as_secs()),
            open_breakers: input.ledger.breakers.iter().filter(|breaker| breaker.is_open()).count() as u32
                + u32::from(facts.planner_health.failure.is_some()),
            failed_cleanups: input.ledger.failing_cleanups(),
            allowance_left: facts.allowance.tightest(input.now).map(|account| account.remaining),
            spend_limit_reached: self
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
    input.facts.switches.draining.contains(Switches::ALL) && tally(input).values().all(PoolTally::is_empty)
}
