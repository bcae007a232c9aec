//! An in-memory model of the table. One contract suite checks that it behaves like the DynamoDB adapter.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::{Bound, RangeInclusive};
use std::time::Duration;

use async_trait::async_trait;
use muster_core::model::job::{Job, JobState};
use muster_core::model::records::{Item, Place, Record, Stored, key};
use muster_core::time::{Time, seconds};
use muster_engine::error::Result;
use muster_engine::ports::store::{Advance, Lease, Put, Store, leases_in_force};

use crate::conditions::millis;
use crate::figures;
use crate::link::{Fault, Link, Service};
use crate::world::State;
use crate::write_capacity::{Rejection, WriteCapacity, size_of};

/// The real adapter configures the SDK with these retry limits.
const ATTEMPTS: u32 = 8;
const MAX_BACKOFF: Duration = seconds(1);

const THROTTLED: &str = "ThrottlingException: Throughput exceeds the current capacity of your table or index";
const TOO_LARGE: &str = "ValidationException: Item size has exceeded the maximum allowed size";
const LEASE_BYTES: usize = 100;

/// A place in the index, and the key of the item there.
type Entry = (Place, String);

#[derive(Default)]
pub(crate) struct Partition {
    /// Each item is kept with the id of the `put` that wrote it, so that a retry recognises its own write.
    items: HashMap<String, (Item, u64)>,
    index: BTreeSet<Entry>,
    /// The holder of the planner's lease, and when the lease expires.
    lease: Option<(u64, Time)>,
    marks: u64,
    capacity: WriteCapacity,
}

pub(crate) type Table = BTreeMap<String, Partition>;

fn entry(item: &Item) -> Option<Entry> {
    Some((item.place(item.written_at)?, item.key()))
}

impl Partition {
    pub fn get(&self, key: &str) -> Option<&Item> {
        self.items.get(key).map(|(item, _)| item)
    }

    pub fn items(&self) -> impl Iterator<Item = &Item> {
        self.items.values().map(|(item, _)| item)
    }

    pub fn live(&self) -> impl Iterator<Item = &Item> {
        self.after((Place::Live(Time(0)), String::new()), Place::Live(Time(i64::MAX)))
    }

    /// Removes the records that were closed before `cutoff`, as the table's TTL does.
    pub fn expire(&mut self, cutoff: Time) {
        let old = (*Place::closed_within(Time(0), cutoff).start(), String::new())..;
        for (_, key) in self.index.extract_if(old, |_| true) {
            self.items.remove(&key);
        }
    }

    fn after(&self, entry: Entry, last: Place) -> impl Iterator<Item = &Item> {
        let rest = self.index.range((Bound::Excluded(entry), Bound::Unbounded));
        rest.take_while(move |(place, _)| *place <= last).map(|(_, key)| &self.items[key].0)
    }

    fn write(&mut self, item: Item, writer: u64) {
        let key = item.key();
        if let Some(old) = self.get(&key).and_then(entry) {
            self.index.remove(&old);
        }
        self.index.extend(entry(&item));
        self.items.insert(key, (item, writer));
    }

    fn advance(&mut self, news: &Job, now: Time) -> Advance {
        let Some((item, writer)) = self.items.get(&key::job(news.id)) else {
            self.write(Stored { version: 1, written_at: now, value: news.clone().into() }, 0);
            return Advance::Applied { was: None };
        };
        let Record::Job(old) = &item.value else { unreachable!("a job's key holds a job") };
        if !old.accepts(news.state) {
            return Advance::Refused(Box::new(item.with(old.clone())));
        }
        let was = Some(old.state);
        let item = Stored { version: item.version + 1, written_at: now, value: old.advanced(news).into() };
        self.write(item, *writer);
        Advance::Applied { was }
    }

    fn put(&mut self, item: &Item, writer: u64) -> Put<Item> {
        match self.items.get(&item.key()) {
            Some((_, last_writer)) if *last_writer == writer => {}
            current if current.map_or(0, |(old, _)| old.version) + 1 != item.version => {
                return Put::Conflict(current.map(|(old, _)| old.clone()));
            }
            _ => self.write(item.clone(), writer),
        }
        Put::Written(item.clone())
    }

    fn acquire(&mut self, holder: u64, now: Time, until: Time) -> Option<Lease> {
        self.marks += 1;
        self.lease.take_if(|(_, held_until)| !leases_in_force(now).contains(held_until));
        (self.lease.get_or_insert((holder, until)).0 == holder).then_some(Lease { holder, marks: self.marks })
    }

    fn release(&mut self, lease: Lease) -> bool {
        self.lease.take_if(|(holder, _)| *holder == lease.holder);
        self.marks != lease.marks
    }
}

/// Measures how long a job whose webhook was lost took to reach the table. The referee does not use this.
fn note_written(state: &mut State, forge: &str, record: &Record) {
    if let Record::Job(job) = record
        && job.state == JobState::Queued
    {
        figures::note_found(state, state.site_named(forge), job.id);
    }
}

impl Link {
    async fn read<T>(&self, action: &str, subject: &str, effect: impl Fn(&mut State) -> T) -> Result<T> {
        self.dynamodb(action, subject, |state| Ok(effect(state))).await
    }

    /// Writes an item of this many bytes, if its partition has the capacity.
    async fn write<T>(
        &self,
        action: &str,
        subject: &str,
        forge: &str,
        bytes: usize,
        effect: impl Fn(&mut State) -> T,
    ) -> Result<T> {
        self.dynamodb(action, subject, |state| {
            let now = state.clock.now();
            let spent = state.partition(forge).capacity.spend(bytes, now);
            state.figures.throttled_writes += u64::from(spent == Err(Rejection::Throttled));
            spent.map(|()| effect(state))
        })
        .await
    }

    async fn dynamodb<T>(
        &self,
        action: &str,
        subject: &str,
        effect: impl Fn(&mut State) -> Result<T, Rejection>,
    ) -> Result<T> {
        let deadline = self.world.now() + Service::DynamoDb.timeout();
        let mut attempt = 1;
        loop {
            let called = self.call(Service::DynamoDb, || format!("{action} {subject}"), &effect).await;
            let is_transient =
                matches!(called, Ok(Err(Rejection::Throttled)) | Err(Fault::LoseReply | Fault::Fail));
            let fault = match called {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(Rejection::Throttled)) => Fault::Refuse(THROTTLED),
                Ok(Err(Rejection::TooLarge)) => Fault::Refuse(TOO_LARGE),
                Err(fault) => fault,
            };
            let pause = millis(1..50 << attempt).min(MAX_BACKOFF);
            if !is_transient || attempt == ATTEMPTS || self.world.now() + pause >= deadline {
                return Err(fault.into_error(action, subject));
            }
            tokio::time::sleep(pause).await;
            attempt += 1;
        }
    }
}

#[async_trait]
impl Store for Link {
    async fn advance_job(&self, forge: &str, news: &Job, now: Time) -> Result<Advance> {
        let advance = |state: &mut State| state.partition(forge).advance(news, now);
        let bytes = size_of(&news.clone().into());
        self.write("dynamodb:UpdateItem", &key::job(news.id), forge, bytes, advance).await
    }

    async fn put(&self, forge: &str, item: Item) -> Result<Put<Item>> {
        let writer = fastrand::u64(1..);
        self.write("dynamodb:PutItem", &item.key(), forge, size_of(&item), |state| {
            let put = state.partition(forge).put(&item, writer);
            if matches!(put, Put::Written(_)) {
                note_written(state, forge, &item);
            }
            put
        })
        .await
    }

    async fn get(&self, forge: &str, key: &str) -> Result<Option<Item>> {
        self.read("dynamodb:GetItem", key, |state| state.partition(forge).get(key).cloned()).await
    }

    async fn range(&self, forge: &str, places: RangeInclusive<Place>) -> Result<Vec<Item>> {
        let mut items: Vec<Item> = Vec::new();
        loop {
            let reached = items.last().and_then(entry).unwrap_or((*places.start(), String::new()));
            let read_page = |state: &mut State| {
                let size = state.conditions.items_per_page;
                let rest = state.partition(forge).after(reached.clone(), *places.end());
                let page: Vec<_> = rest.take(size).cloned().collect();
                (page.len() < size, page)
            };
            let (is_last, page) = self.read("dynamodb:Query", forge, read_page).await?;
            items.extend(page);
            if is_last {
                return Ok(items);
            }
        }
    }

    async fn acquire(&self, forge: &str, holder: u64, now: Time, until: Time) -> Result<Option<Lease>> {
        let acquire = |state: &mut State| state.partition(forge).acquire(holder, now, until);
        self.write("dynamodb:UpdateItem", "lease acquire", forge, LEASE_BYTES, acquire).await
    }

    async fn release(&self, forge: &str, lease: Lease) -> Result<bool> {
        let release = |state: &mut State| state.partition(forge).release(lease);
        self.write("dynamodb:UpdateItem", "lease release", forge, LEASE_BYTES, release).await
    }
}
