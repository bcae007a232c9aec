//! The work that is under way, and whether there is room for more.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use muster_core::time::seconds;
use tokio::time::{Instant, sleep_until};

use super::rotation::Work;
use super::turn::Outcome;

/// Work that has taken this long leaves its place to the next, and no other work waits for it.
const SLOW_AFTER: Duration = seconds(2);
const MAX_FAST_WORK: usize = 8;
/// The most pieces of work under way at once. Each can hold a listing, and all must fit the function's memory.
const MAX_UNDER_WAY: usize = 24;
/// With this much slow work under way, failing work is left for a later pass, so that it never takes the last places.
const NO_RETRIES_ABOVE: usize = MAX_UNDER_WAY - 2 * MAX_FAST_WORK;
/// Work is started only while the pass has about enough calls left for all that is under way.
const CALLS_PER_WORK: u32 = 4;

#[derive(Default)]
pub(super) struct Workers<'a> {
    futures: FuturesUnordered<BoxFuture<'a, (Work, Outcome)>>,
    slow_from: BTreeMap<Work, Instant>,
    /// The work that has been cut short since this list was last emptied.
    pub unfinished: Vec<Work>,
}

impl<'a> Workers<'a> {
    pub fn start(&mut self, work: Work, attempt: impl Future<Output = Outcome> + Send + 'a) {
        self.slow_from.insert(work.clone(), Instant::now() + SLOW_AFTER);
        self.futures.push(Box::pin(async move { (work, attempt.await) }));
    }

    pub fn under_way(&self) -> impl Iterator<Item = &Work> {
        self.slow_from.keys()
    }

    pub fn is_doing(&self, work: &Work) -> bool {
        self.slow_from.contains_key(work)
    }

    pub fn is_idle(&self) -> bool {
        self.slow_from.is_empty()
    }

    pub fn fast_work(&self) -> usize {
        self.slow_from.values().filter(|from| Instant::now() < **from).count()
    }

    pub fn has_room(&self, calls_left: u32) -> bool {
        let affordable = calls_left.div_ceil(CALLS_PER_WORK) as usize;
        self.fast_work() < MAX_FAST_WORK.min(affordable) && self.slow_from.len() < MAX_UNDER_WAY
    }

    pub fn takes_retries(&self) -> bool {
        self.slow_from.len() - self.fast_work() < NO_RETRIES_ABOVE
    }

    /// Waits until some work ends or becomes slow, or until the deadline.
    pub async fn advance(&mut self, deadline: Instant) {
        let next_slow = self.slow_from.values().filter(|from| Instant::now() < **from).min();
        let wake_at = next_slow.map_or(deadline, |from| deadline.min(*from));
        tokio::select! {
            biased;
            Some((work, outcome)) = self.futures.next() => self.note_end(work, &outcome),
            () = sleep_until(wake_at) => {}
        }
    }

    /// Keeps the work going while `other` runs, which may need a lock that the work has been granted.
    pub async fn beside<T>(&mut self, other: impl Future<Output = T>) -> T {
        let mut other = std::pin::pin!(other);
        loop {
            tokio::select! {
                biased;
                Some((work, outcome)) = self.futures.next() => self.note_end(work, &outcome),
                result = &mut other => return result,
            }
        }
    }

    pub async fn finish(&mut self) {
        while let Some((work, outcome)) = self.futures.next().await {
            self.note_end(work, &outcome);
        }
    }

    fn note_end(&mut self, work: Work, outcome: &Outcome) {
        self.slow_from.remove(&work);
        if *outcome == Outcome::Unfinished {
            self.unfinished.push(work);
        }
    }
}
