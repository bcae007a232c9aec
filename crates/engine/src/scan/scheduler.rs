//! Runs a scan's passes. A scan is one pass, unless slow work is still under way when the next is due.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use tokio::time::Instant;

use super::attempt::Attempt;
use super::rotation::{self, Depth, Work};
use super::workers::Workers;
use super::{Scan, Start, registrations};
use crate::error::Result;

/// Discovery takes up to three steps, because a list of installations can name owners, whose lists can show that a
/// name has passed to another repository.
const DISCOVERY_STEPS: usize = 3;
/// Wide listings take up to two steps, because the organisations' lists are tried if the instance's is refused.
const WIDE_LISTING_STEPS: usize = 2;

/// One pass's progress through its work.
struct Scheduler<'a, 'w> {
    scan: &'a Scan<'a>,
    workers: &'w mut Workers<'a>,
    start: Arc<Start>,
    /// When the next pass is due, or the scan ends.
    deadline: Instant,
    started: BTreeSet<Work>,
    ran_short: bool,
}

/// Makes the scan's passes. Returns how many there were, and what the last one started from.
pub(super) async fn make_passes(scan: &Scan<'_>) -> Result<(u32, Arc<Start>)> {
    let interval = scan.forge().scan_interval;
    // Deadlines use the runtime's monotonic clock, which a step of the system clock cannot move.
    let end = Instant::now() + scan.budget.until().since(scan.now());
    let mut workers = Workers::default();
    let mut deadline = end.min(Instant::now() + interval);
    let mut start = scan.begin_pass().await?;
    let mut passes = 1;
    loop {
        Scheduler::new(scan, &mut workers, start.clone(), deadline).make_pass().await;
        if workers.is_idle() || deadline == end {
            break;
        }
        deadline = end.min(Instant::now() + interval);
        let next = async {
            scan.settle_points().await?;
            scan.begin_pass().await
        };
        match workers.beside(next).await {
            Ok(next) => start = next,
            Err(error) => {
                tracing::warn!(%error, "could not begin another pass");
                break;
            }
        }
        passes += 1;
    }
    workers.finish().await;
    Ok((passes, start))
}

impl<'a, 'w> Scheduler<'a, 'w> {
    fn new(scan: &'a Scan<'a>, workers: &'w mut Workers<'a>, start: Arc<Start>, deadline: Instant) -> Self {
        Self { scan, workers, start, deadline, started: BTreeSet::new(), ran_short: false }
    }

    async fn make_pass(&mut self) {
        let scan = self.scan;
        let pass = self.start.pass;
        for _ in 0..DISCOVERY_STEPS {
            scan.memory().inventory.choose_sources(scan.forge());
            let work = rotation::discovery(&scan.memory(), pass);
            self.prepare(work).await;
        }
        for _ in 0..WIDE_LISTING_STEPS {
            let work = rotation::wide_listings(&scan.memory(), scan.forge(), pass);
            self.prepare(work).await;
        }

        let runner_lists = registrations::runner_lists(scan);
        let itinerary = rotation::itinerary(&scan.memory(), scan.forge(), runner_lists, pass);
        self.start_all(itinerary).await;
        // With calls to spare, visits that had more to do get further turns.
        loop {
            let mut unfinished = std::mem::take(&mut self.workers.unfinished);
            unfinished.retain(|work| matches!(work, Work::Jobs(_)));
            self.start_all(unfinished.into_iter().map(|work| (work, Depth::Newest)).collect()).await;
            if self.workers.is_idle() || self.is_over() {
                break;
            }
            self.workers.advance(self.deadline).await;
        }
        scan.memory().ran_short = self.ran_short;
    }

    /// Does work whose results decide what comes next. It is waited for until it has become slow, and a source that has
    /// never been tried is waited for in any case.
    async fn prepare(&mut self, mut work: Vec<Work>) {
        work.retain(|work| !self.started.contains(work));
        self.start_all(work.into_iter().map(|work| (work, Depth::Full)).collect()).await;
        while !self.is_over() && (self.workers.fast_work() > 0 || self.awaits_first_search()) {
            self.workers.advance(self.deadline).await;
        }
    }

    fn awaits_first_search(&self) -> bool {
        let memory = self.scan.memory();
        let is_first = |work| memory.turn(work).is_some_and(|turn| !turn.was_tried());
        let searches = self.workers.under_way().filter(|work| matches!(work, Work::Search(_)));
        searches.filter(|work| self.started.contains(work)).any(is_first)
    }

    async fn start_all(&mut self, mut queue: VecDeque<(Work, Depth)>) {
        while let Some((work, depth)) = queue.pop_front() {
            if self.workers.is_doing(&work) {
                continue;
            }
            if !self.wait_for_room().await {
                self.ran_short = true;
                return;
            }
            let is_retry = self.scan.memory().is_failing(&work);
            if is_retry && !self.workers.takes_retries() {
                continue;
            }
            let attempt = Attempt::new(self.scan, self.start.clone(), is_retry);
            self.started.insert(work.clone());
            self.workers.start(work.clone(), attempt.make(work, depth));
        }
    }

    /// Returns false if the pass is out of calls or time.
    async fn wait_for_room(&mut self) -> bool {
        loop {
            let calls_left = self.scan.budget.left(self.scan.now());
            if calls_left == 0 || self.is_over() {
                return false;
            }
            if self.workers.has_room(calls_left) {
                return true;
            }
            self.workers.advance(self.deadline).await;
        }
    }

    fn is_over(&self) -> bool {
        Instant::now() >= self.deadline
    }
}
