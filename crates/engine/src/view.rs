//! An instance's copy of a forge's records. After one full read it reads only what has been written since,
//! so that a pass costs the same under a long backlog as under none.

use std::time::Duration;

use futures::future::{try_join, try_join_all};
use muster_core::facts::{Facts, Place, Stored, key};
use muster_core::ledger::Ledger;
use muster_core::plan::Input;
use muster_core::time::{Time, minutes, seconds};
use tokio::sync::MutexGuard;

use crate::dispatcher::Dispatcher;
use crate::error::Result;
use crate::store::Table;

/// A write is stamped before it is sent, and given up on sooner than this.
const WRITE_LAG: Duration = seconds(5);
/// Bounds the harm of a write that landed later still.
const FULL_READ_EVERY: Duration = minutes(10);
/// So many jobs put off the next full read by as long again, or a backlog would multiply the reading.
const JOBS_PER_FULL_READ: usize = 2000;
/// How long a finished job may be all that shows its runner to be used.
const CLOSED_MATTERS_FOR: Duration = minutes(5);

#[derive(Default)]
pub(crate) struct View {
    pub facts: Facts,
    read_at: Time,
    read_fully_at: Time,
    /// By the last refresh.
    items_read: usize,
    /// Every runner up to this serial has been seen.
    seen_through: u64,
}

impl View {
    /// After the clock is set back, new writes are stamped before the last read.
    fn can_be_updated(&self, now: Time) -> bool {
        let interval = FULL_READ_EVERY * (1 + self.facts.jobs.len() / JOBS_PER_FULL_READ) as u32;
        (self.read_at..self.read_fully_at + interval).contains(&now)
    }

    /// The cap must not rest on clocks, so a gap in the serials forces a full read.
    fn has_every_runner(&self, ledger: &Ledger) -> bool {
        let wanted = self.seen_through + 1..=ledger.serial;
        let recorded = self.facts.runners.values().map(|runner| &runner.value);
        let reserved =
            ledger.reservations.iter().filter(|runner| !self.facts.runners.contains_key(&runner.name));
        wanted.is_empty()
            || recorded.chain(reserved).filter(|runner| wanted.contains(&runner.serial)).count() as u64
                >= ledger.serial - self.seen_through
    }
}

/// All that the planner needs, as of now. Holding it keeps the instance's other work from the view.
pub(crate) struct Picture<'a> {
    dispatcher: &'a Dispatcher,
    view: MutexGuard<'a, View>,
    pub ledger: Stored<Ledger>,
    spent_elsewhere: f64,
}

impl Picture<'_> {
    pub fn facts(&self) -> &Facts {
        &self.view.facts
    }

    pub fn items_read(&self) -> usize {
        self.view.items_read
    }

    pub fn input(&self) -> Input<'_> {
        let Dispatcher { config, namer, .. } = self.dispatcher;
        Input {
            config,
            forge: self.dispatcher.forge(),
            namer,
            facts: self.facts(),
            ledger: &self.ledger,
            spent_elsewhere: self.spent_elsewhere,
            now: self.dispatcher.now(),
        }
    }
}

impl Dispatcher {
    pub async fn picture(&self) -> Result<Picture<'_>> {
        self.picture_after(self.table.get_or_default(key::LEDGER).await?).await
    }

    pub async fn picture_after(&self, ledger: Stored<Ledger>) -> Result<Picture<'_>> {
        let (mut view, spent_elsewhere) =
            try_join(self.refreshed_view(&ledger), self.spent_elsewhere()).await?;
        view.facts.allowance.value = self.api.allowance_with(&view.facts.allowance);
        Ok(Picture { dispatcher: self, view, ledger, spent_elsewhere })
    }

    /// `ledger` must have been read first: a reservation leaves it only once the runner has a record.
    ///
    /// The view is not locked during a read, or each job that a scan looks up would wait for a whole pass.
    async fn refreshed_view(&self, ledger: &Ledger) -> Result<MutexGuard<'_, View>> {
        let _turn = self.refreshing.lock().await;
        let now = self.now();
        let mut current = self.view.lock().await.can_be_updated(now);
        if current {
            let since = self.view.lock().await.read_at - WRITE_LAG;
            let news = self.table.range(Place::written_since(since, since)).await?;
            let mut view = self.view.lock().await;
            view.items_read = news.len();
            news.into_iter().for_each(|item| view.facts.absorb(item));
            current = view.has_every_runner(ledger);
        }
        if !current {
            let all = self.table.range(Place::written_since(Time(0), now - CLOSED_MATTERS_FOR)).await?;
            let mut view = self.view.lock().await;
            (view.facts, view.read_fully_at, view.items_read) = (Facts::default(), now, all.len());
            all.into_iter().for_each(|item| view.facts.absorb(item));
        }
        let mut view = self.view.lock().await;
        view.read_at = now;
        view.seen_through =
            ledger.reservations.iter().map(|runner| runner.serial - 1).min().unwrap_or(ledger.serial);
        view.facts.forget_closed(now);
        Ok(view)
    }

    async fn spent_elsewhere(&self) -> Result<f64> {
        if self.config.spend.daily_limit.is_none() {
            return Ok(0.0);
        }
        let others = self.config.forges.keys().filter(|forge| *forge != self.name());
        let ledgers = others.map(|forge| async {
            Table { forge: forge.clone(), ..self.table.clone() }.get_or_default::<Ledger>(key::LEDGER).await
        });
        let ledgers = try_join_all(ledgers).await?;
        let (day, _) = self.config.spend.day(self.now());
        Ok(ledgers.iter().map(|ledger| ledger.spend.total(day, self.now())).sum())
    }
}
