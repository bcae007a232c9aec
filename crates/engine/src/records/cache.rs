//! A function instance's copy of one forge's records.
//!
//! After one full read, an instance reads only what has been written since, so most passes read no more under a
//! long backlog than under none. "Since" rests on clocks, and a pool's cap must not. Runners therefore have serial numbers,
//! and the cache is used only if it has every runner up to the ledger's serial. For example, if the ledger says 41
//! and the cache has 39 and 41, runner 40 was written with a wrong time, and everything is read again.

use std::time::Duration;

use futures::future::{try_join, try_join_all};
use muster_core::model::ledger::Ledger;
use muster_core::model::records::{Place, Records, Stored, key};
use muster_core::planner::Input;
use muster_core::time::{Time, minutes};
use muster_core::timing::WRITE_LAG;
use tokio::sync::MutexGuard;

use super::RecordStore;
use crate::context::ForgeContext;
use crate::error::Result;
use crate::ports::store::Table;

/// All of the forge's live and recently closed records are read this often, which limits the harm of a write that
/// landed later than `WRITE_LAG` allows.
const FULL_READ_EVERY: Duration = minutes(10);
/// For each time this many jobs are cached, full reads are another `FULL_READ_EVERY` apart. Otherwise a backlog would
/// multiply the reading.
const JOBS_PER_FULL_READ: usize = 2000;
/// A full read includes the records closed this recently, because for that long a finished job may be the only sign
/// that its runner has been used.
const CLOSED_MATTERS_FOR: Duration = minutes(5);

#[derive(Default)]
pub(super) struct RecordCache {
    pub records: Records,
    read_at: Time,
    read_fully_at: Time,
    /// How many items the last refresh read.
    items_read: usize,
    /// Every runner up to this serial has been seen.
    seen_through: u64,
}

impl RecordCache {
    /// Whether reading only the recent writes is enough. It is not if a full read is due, or if the clock was set
    /// back, since new writes are then stamped before the last read.
    fn can_be_updated(&self, now: Time) -> bool {
        let interval = FULL_READ_EVERY * (1 + self.records.jobs.len() / JOBS_PER_FULL_READ) as u32;
        (self.read_at..self.read_fully_at + interval).contains(&now)
    }

    /// Whether the cache has every runner up to the ledger's serial. The cap must not rest on clocks, so a gap in the
    /// serials forces a full read.
    fn has_every_runner(&self, ledger: &Ledger) -> bool {
        let wanted = self.seen_through + 1..=ledger.serial;
        let recorded = self.records.runners.values().map(|runner| &runner.value);
        let reserved =
            ledger.reservations.iter().filter(|runner| !self.records.runners.contains_key(&runner.name));
        wanted.is_empty()
            || recorded.chain(reserved).filter(|runner| wanted.contains(&runner.serial)).count() as u64
                >= ledger.serial - self.seen_through
    }
}

/// All that the planner needs, as of now. A snapshot locks the cache against the instance's other work.
pub(crate) struct Snapshot<'a> {
    context: &'a ForgeContext,
    cache: MutexGuard<'a, RecordCache>,
    pub ledger: Stored<Ledger>,
    spent_elsewhere: f64,
}

impl Snapshot<'_> {
    pub fn records(&self) -> &Records {
        &self.cache.records
    }

    pub fn items_read(&self) -> usize {
        self.cache.items_read
    }

    pub fn input(&self) -> Input<'_> {
        let ForgeContext { config, forge, runner_names, clock } = self.context;
        Input {
            config,
            forge,
            runner_names,
            records: self.records(),
            ledger: &self.ledger,
            spent_elsewhere: self.spent_elsewhere,
            now: clock.now(),
        }
    }
}

impl RecordStore {
    pub async fn snapshot(&self) -> Result<Snapshot<'_>> {
        self.snapshot_after(self.table.get_or_default(key::LEDGER).await?).await
    }

    pub async fn snapshot_after(&self, ledger: Stored<Ledger>) -> Result<Snapshot<'_>> {
        let (mut cache, spent_elsewhere) =
            try_join(self.refreshed_cache(&ledger), self.spent_elsewhere()).await?;
        // This instance may have seen a rate limit that is not in the table yet.
        cache.records.allowance.value = self.api.client.allowance_with(&cache.records.allowance);
        Ok(Snapshot { context: &self.context, cache, ledger, spent_elsewhere })
    }

    /// Brings the cache up to date. `ledger` must have been read first, because a reservation leaves the ledger only
    /// once the runner has a record.
    ///
    /// The cache is not locked during a read, or each job that a scan looks up would wait for a whole pass.
    async fn refreshed_cache(&self, ledger: &Ledger) -> Result<MutexGuard<'_, RecordCache>> {
        let _turn = self.refreshing.lock().await;
        let now = self.context.now();
        let mut current = self.cache.lock().await.can_be_updated(now);
        if current {
            let since = self.cache.lock().await.read_at - WRITE_LAG;
            let news = self.table.range(Place::written_since(since, since)).await?;
            let mut cache = self.cache.lock().await;
            cache.items_read = news.len();
            news.into_iter().for_each(|item| cache.records.absorb(item));
            current = cache.has_every_runner(ledger);
        }
        if !current {
            let all = self.table.range(Place::written_since(Time(0), now - CLOSED_MATTERS_FOR)).await?;
            let mut cache = self.cache.lock().await;
            cache.records = Records::default();
            cache.read_fully_at = now;
            cache.items_read = all.len();
            all.into_iter().for_each(|item| cache.records.absorb(item));
        }
        let mut cache = self.cache.lock().await;
        cache.read_at = now;
        cache.seen_through =
            ledger.reservations.iter().map(|runner| runner.serial - 1).min().unwrap_or(ledger.serial);
        cache.records.forget_closed(now);
        Ok(cache)
    }

    async fn spent_elsewhere(&self) -> Result<f64> {
        if self.context.config.spend.daily_limit.is_none() {
            return Ok(0.0);
        }
        let others = self.context.config.forges.keys().filter(|forge| *forge != self.context.name());
        let ledgers = others.map(|forge| async {
            Table { forge: forge.clone(), ..self.table.clone() }.get_or_default::<Ledger>(key::LEDGER).await
        });
        let ledgers = try_join_all(ledgers).await?;
        let (day, _) = self.context.config.spend.day(self.context.now());
        Ok(ledgers.iter().map(|ledger| ledger.spend.total(day, self.context.now())).sum())
    }
}
