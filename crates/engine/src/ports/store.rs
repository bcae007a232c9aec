//! The table, as the engine needs it. Each forge has its own partition.

use std::ops::RangeInclusive;

use async_trait::async_trait;
use muster_core::model::job::{Job, JobState};
use muster_core::model::records::{Item, Kind, Place, Record, Stored};
use muster_core::time::Time;
use muster_core::timing::{CLOCKS_DIFFER_BY, LEASE};

use crate::error::{CallError, Failure, Result};

#[derive(Debug, PartialEq)]
pub enum Advance {
    Applied { was: Option<JobState> },
    Refused(Box<Stored<Job>>),
}

#[derive(Debug, PartialEq)]
pub enum Put<T> {
    Written(T),
    /// The stored version was not the expected one. The field is the item that is stored instead, if any.
    Conflict(Option<T>),
}

/// The lease keeps planners from doing each other's work. Safety does not rest on it, but on the ledger's version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub holder: u64,
    /// The number of requests for the lease. If it has changed by the release, there is something new to plan.
    pub marks: u64,
}

/// Returns the range of end times for which a lease is in force. A lease that ends later was taken before the clock
/// was set back.
pub fn leases_in_force(now: Time) -> RangeInclusive<Time> {
    Time(now.0 + 1)..=now + LEASE + CLOCKS_DIFFER_BY
}

/// The table's operations. An item that cannot be decoded is returned as [`Record::Unreadable`].
#[async_trait]
pub trait Store: Send + Sync {
    /// Stores `news` if the job is unknown, or [`Job::advanced`] if the record [`Job::accepts`] it, in one write.
    async fn advance_job(&self, forge: &str, news: &Job, now: Time) -> Result<Advance>;

    /// Writes the item if the stored version is the one before its own, or if it is the first.
    async fn put(&self, forge: &str, item: Item) -> Result<Put<Item>>;

    async fn get(&self, forge: &str, key: &str) -> Result<Option<Item>>;

    /// Returns the items in this range of the index, in index order and by a consistent read.
    async fn range(&self, forge: &str, places: RangeInclusive<Place>) -> Result<Vec<Item>>;

    /// Takes the lease if it is free or not among the [`leases_in_force`], and otherwise leaves a mark for its holder.
    async fn acquire(&self, forge: &str, holder: u64, now: Time, until: Time) -> Result<Option<Lease>>;

    /// Releases the lease, and returns whether there is something new to plan.
    async fn release(&self, forge: &str, lease: Lease) -> Result<bool>;
}

/// One forge's partition, with typed records.
#[derive(Clone)]
pub(crate) struct Table {
    pub store: std::sync::Arc<dyn Store>,
    pub forge: String,
    pub clock: crate::ports::clock::Clock,
}

fn typed<T: Kind>(item: Item) -> Option<Stored<T>> {
    let stamp = item.with(());
    Some(stamp.with(item.value.try_into().ok()?))
}

impl Table {
    pub async fn get<T: Kind>(&self, key: &str) -> Result<Option<Stored<T>>> {
        Ok(self.store.get(&self.forge, key).await?.and_then(typed))
    }

    pub async fn range(&self, places: RangeInclusive<Place>) -> Result<Vec<Item>> {
        self.store.range(&self.forge, places).await
    }

    pub async fn get_or_default<T: Kind + Default>(&self, key: &str) -> Result<Stored<T>> {
        Ok(self.get(key).await?.unwrap_or_default())
    }

    /// Writes `value` in place of version `replacing`, which is 0 for a new record. An item that cannot be read
    /// counts as none, so that work on its job or runner can go on.
    pub async fn put<T: Kind>(&self, replacing: u64, value: T) -> Result<Put<Stored<T>>> {
        let item = Stored { version: replacing + 1, written_at: self.clock.now(), value: value.into() };
        let mut put = self.store.put(&self.forge, item.clone()).await?;
        if let Put::Conflict(Some(Stored { version, value: Record::Unreadable(old), .. })) = &put {
            tracing::warn!(key = old.key, error = old.error, "replacing an item that cannot be read");
            put = self.store.put(&self.forge, Stored { version: version + 1, ..item }).await?;
        }
        Ok(match put {
            Put::Written(item) => typed(item).map_or(Put::Conflict(None), Put::Written),
            Put::Conflict(current) => Put::Conflict(current.and_then(typed)),
        })
    }

    /// Applies `change` to the record, starting from what it is `believed` to be, until no other write comes between.
    /// Returns the record if `change` gave a new value.
    pub async fn update<T: Kind>(
        &self,
        believed: Option<Stored<T>>,
        mut change: impl FnMut(Option<&Stored<T>>) -> Option<T>,
    ) -> Result<Option<Stored<T>>> {
        let mut current = believed;
        for _ in 0..10 {
            let changed =
                change(current.as_ref()).filter(|new| current.as_ref().is_none_or(|old| old.value != *new));
            let Some(new) = changed else { return Ok(None) };
            match self.put(current.map_or(0, |old| old.version), new).await? {
                Put::Written(written) => return Ok(Some(written)),
                Put::Conflict(instead) => current = instead,
            }
        }
        Err(CallError::new(
            Failure::Contended,
            "update",
            &self.forge,
            "other writers kept changing the record",
        ))
    }

    /// Edits the record under `key`, starting from its default if there is none.
    pub async fn edit<T: Kind + Default>(&self, key: &str, mut edit: impl FnMut(&mut T)) -> Result<()> {
        let edited = |old: Option<&Stored<T>>| {
            let mut value = old.map(|old| old.value.clone()).unwrap_or_default();
            edit(&mut value);
            Some(value)
        };
        self.update(self.get(key).await?, edited).await.map(drop)
    }
}
