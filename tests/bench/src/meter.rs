//! A store that counts units as DynamoDB bills them. Consistent reads count by 4 KB. Writes count by 1 KB: in
//! the table whether or not their condition holds, and in the index only if it does.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use muster_core::model::job::Job;
use muster_core::model::records::{Item, Place, Record, Stored, key};
use muster_core::time::Time;
use muster_engine::error::Result;
use muster_engine::ports::store::{Advance, Lease, Put, Store};

use crate::items::{attributes, size, stored};

#[derive(Clone, Copy, Debug, Default)]
pub struct Units {
    pub read: usize,
    pub written: usize,
}

/// The count of units, which all function instances share.
#[derive(Default)]
pub struct Meter {
    pub units: Units,
    /// Each item with its size, by forge and key.
    items: HashMap<(String, String), (Item, usize)>,
}

impl Meter {
    fn find(&self, forge: &str, key: &str) -> Option<&(Item, usize)> {
        self.items.get(&(forge.into(), key.into()))
    }

    fn read<'a>(&mut self, forge: &str, items: impl IntoIterator<Item = &'a Item>) {
        let bytes: usize = items.into_iter().filter_map(|item| Some(self.find(forge, &item.key())?.1)).sum();
        self.units.read += bytes.div_ceil(4096).max(1);
    }

    fn write(&mut self, forge: &str, item: Item, applied: bool) {
        let bytes = size(&attributes(forge, &item));
        let indexed = item.place(item.written_at).is_some();
        let old = self.find(forge, &item.key()).map_or(0, |(_, bytes)| bytes.div_ceil(1024));
        let new = bytes.div_ceil(1024);
        self.units.written += old.max(new);
        if applied {
            // The index is ordered by time of writing, so each write deletes one entry and puts another.
            self.units.written += if indexed { old + new } else { 0 };
            self.items.insert((forge.into(), item.key()), (item, bytes));
        }
    }
}

pub struct Metered {
    pub store: Arc<dyn Store>,
    pub meter: Arc<Mutex<Meter>>,
}

impl Metered {
    fn meter(&self) -> std::sync::MutexGuard<'_, Meter> {
        self.meter.lock().expect("the meter does not panic")
    }
}

#[async_trait]
impl Store for Metered {
    async fn advance_job(&self, forge: &str, news: &Job, now: Time) -> Result<Advance> {
        let advance = self.store.advance_job(forge, news, now).await?;
        let mut meter = self.meter();
        let job = match meter.find(forge, &key::job(news.id)) {
            Some((Stored { value: Record::Job(old), .. }, _)) => old.advanced(news),
            _ => news.clone(),
        };
        meter.write(forge, stored(job, now), matches!(advance, Advance::Applied { .. }));
        Ok(advance)
    }

    async fn put(&self, forge: &str, item: Item) -> Result<Put<Item>> {
        let put = self.store.put(forge, item.clone()).await?;
        self.meter().write(forge, item, matches!(put, Put::Written(_)));
        Ok(put)
    }

    async fn get(&self, forge: &str, key: &str) -> Result<Option<Item>> {
        self.store.get(forge, key).await.inspect(|item| self.meter().read(forge, item))
    }

    async fn range(&self, forge: &str, places: RangeInclusive<Place>) -> Result<Vec<Item>> {
        self.store.range(forge, places).await.inspect(|items| self.meter().read(forge, items))
    }

    async fn acquire(&self, forge: &str, holder: u64, now: Time, until: Time) -> Result<Option<Lease>> {
        self.meter().units.written += 1;
        self.store.acquire(forge, holder, now, until).await
    }

    async fn release(&self, forge: &str, lease: Lease) -> Result<bool> {
        self.meter().units.written += 1;
        self.store.release(forge, lease).await
    }
}
