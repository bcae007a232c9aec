//! The loop of one invocation: it plans, acts, and plans again for as long as there is reason to.
//!
//! Any number of functions can run this at once, and no plan is acted on before its ledger has been written on
//! condition of the version that was read. For example, if two functions both read ledger 7 and both plan a runner
//! for one job, only one of them writes ledger 8. The other drops its plan, plans again, and finds the job paired
//! with that runner.
//!
//! A lease keeps such conflicts rare. One function plans at a time, and the others ask it to plan again and exit.

use std::sync::Arc;
use std::time::Duration;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::future::{BoxFuture, join};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use muster_core::model::health::{PlanFailure, PlannerHealth};
use muster_core::model::ledger::Ledger;
use muster_core::model::records::{Stored, key};
use muster_core::planner::{Plan, plan};
use muster_core::time::{Time, seconds};
use muster_core::timing::LEASE;
use tracing::Instrument;

use super::executor::Next;
use crate::context::ForgeContext;
use crate::control::Executor;
use crate::error::Result;
use crate::ports::store::{Lease, Put};
use crate::records::RecordStore;

/// An invocation sleeps until a pass only if it will have this long left for it.
const MIN_TIME_FOR_A_PASS: Duration = seconds(1);
/// A pass that failed is tried again after this long.
const RETRY_AFTER: Duration = seconds(1);
const MAX_FAILED_PASSES: u32 = 3;
/// Each pass reads the last seconds' writes again, so a pass for each event would cost the square of the load. After
/// a long read, the planner therefore keeps the lease for this long per item read, and handles the events that arrive
/// meanwhile in one pass.
const BATCHING_DELAY_PER_ITEM: Duration = Duration::from_millis(5);
const MAX_BATCHING_DELAY: Duration = Duration::from_millis(500);
const RELEASE_BEFORE_END: Duration = seconds(5);

/// Lets work that runs beside the loop say that it has recorded something.
#[derive(Clone)]
pub(crate) struct Waker(UnboundedSender<()>);

impl Waker {
    pub fn wake(&self) {
        self.0.unbounded_send(()).ok();
    }
}

struct Pass {
    plan: Plan,
    release_at: Time,
    /// Whether the table still records a planning failure, which this successful pass has shown to be over.
    ends_failure: bool,
}

enum Step {
    /// A pass has ended. The fields are the lease, if the pass held it, and the pass, if its plan was stored.
    Planned(Option<Lease>, Result<Option<Box<Pass>>>),
    Released(Next),
    Acted(Next),
    Woken(Option<UnboundedReceiver<()>>),
}

pub(crate) struct ControlLoop {
    context: Arc<ForgeContext>,
    records: Arc<RecordStore>,
    executor: Executor,
}

impl ControlLoop {
    pub fn new(context: Arc<ForgeContext>, records: Arc<RecordStore>, executor: Executor) -> Self {
        Self { context, records, executor }
    }

    /// Plans at least once, and starts no other pass after `until`.
    pub async fn run_until_idle(&self, until: Time) {
        self.run_beside(until, |_| async {}).await;
    }

    /// Plans as `run_until_idle` does while `work` runs, and plans again each time that `work` wakes the loop.
    pub async fn run_beside<T, F: Future<Output = T>>(
        &self,
        until: Time,
        work: impl FnOnce(Waker) -> F,
    ) -> T {
        let (sender, wakeups) = unbounded();
        let span = tracing::info_span!("forge", forge = self.context.name());
        join(self.run(until, wakeups), work(Waker(sender))).instrument(span).await.1
    }

    async fn run(&self, until: Time, wakeups: UnboundedReceiver<()>) {
        let listen = |mut wakeups: UnboundedReceiver<()>| {
            async move { Step::Woken(wakeups.next().await.map(|()| wakeups)) }.boxed()
        };
        let mut steps: FuturesUnordered<BoxFuture<'_, Step>> =
            [self.pass(until, None).boxed(), listen(wakeups)].into_iter().collect();
        // A pass counts as planning until its lease has been released.
        let mut planning = true;
        let mut needs_pass = false;
        // This is when the last plan said that time alone would change it.
        let mut wake_at = None;
        let mut failures = 0;
        loop {
            if needs_pass && !planning && self.context.now() < until && failures < MAX_FAILED_PASSES {
                steps.push(self.pass(until, wake_at).boxed());
                planning = true;
                needs_pass = false;
            }
            // With no step under way there is only the timer to wait for. Otherwise it races the steps, below.
            if let Some(at) = wake_at.take_if(|_| steps.is_empty()) {
                // The end-to-end tests tell from these two lines that an invocation is at rest.
                tracing::debug!(%at, "sleeping");
                self.context.clock.sleep_until(at).await;
                tracing::debug!("awake");
                needs_pass = true;
                continue;
            }
            let timer = self.context.clock.sleep_until(wake_at.unwrap_or(until));
            let step = tokio::select! {
                biased;
                Some(step) = steps.next() => step,
                () = timer, if wake_at.is_some() => {
                    needs_pass = true;
                    wake_at = None;
                    continue;
                }
                else => return,
            };
            match step {
                Step::Planned(lease, outcome) => {
                    let release_at =
                        outcome.as_ref().ok().and_then(Option::as_ref).map(|pass| pass.release_at);
                    steps.push(self.release(lease, release_at).boxed());
                    match outcome {
                        Ok(Some(pass)) => {
                            wake_at = pass.plan.next_at;
                            failures = 0;
                            steps.extend(pass.ends_failure.then(|| self.note_health(None).boxed()));
                            let actions = self.executor.carry_out(pass.plan);
                            steps.extend(actions.map(|action| self.finish_action(action).boxed()));
                        }
                        // With the lease, another planner's ledger came first, so this one plans again. Without it, the
                        // holder has been asked to.
                        Ok(None) => needs_pass |= lease.is_some(),
                        Err(error) => {
                            tracing::error!(%error, "could not plan");
                            failures += 1;
                            if failures == MAX_FAILED_PASSES {
                                let failure =
                                    PlanFailure { since: self.context.now(), error: error.to_string() };
                                steps.push(self.note_health(Some(failure)).boxed());
                            }
                            wake_at = Some(self.context.now() + RETRY_AFTER).filter(|at| *at < until);
                        }
                    }
                }
                Step::Released(next) => {
                    planning = false;
                    needs_pass |= next == Next::PlanAgain;
                }
                Step::Acted(next) => needs_pass |= next == Next::PlanAgain,
                Step::Woken(wakeups) => {
                    needs_pass |= wakeups.is_some();
                    steps.extend(wakeups.map(listen));
                }
            }
        }
    }

    async fn pass(&self, until: Time, wake_at: Option<Time>) -> Step {
        let now = self.context.now();
        let acquire =
            self.records.table.store.acquire(self.context.name(), fastrand::u64(..1 << 63), now, now + LEASE);
        match join(acquire, self.records.table.get_or_default(key::LEDGER)).await {
            (Ok(Some(lease)), Ok(ledger)) => {
                Step::Planned(Some(lease), self.plan_and_store(ledger, until, wake_at).await)
            }
            (Ok(None), _) => Step::Planned(None, Ok(None)),
            (Ok(lease), Err(error)) => Step::Planned(lease, Err(error)),
            (Err(error), _) => Step::Planned(None, Err(error)),
        }
    }

    /// Makes a plan and stores its ledger. Returns `None` if another planner wrote the ledger first. The plan's
    /// `next_at` is kept only if this invocation is the one to wait for that time.
    async fn plan_and_store(
        &self,
        ledger: Stored<Ledger>,
        until: Time,
        wake_at: Option<Time>,
    ) -> Result<Option<Box<Pass>>> {
        let snapshot = self.records.snapshot_after(ledger).await?;
        let mut plan = plan(snapshot.input());
        let version = snapshot.ledger.version;
        let now = self.context.now();

        let rest = (BATCHING_DELAY_PER_ITEM * snapshot.items_read() as u32).min(MAX_BATCHING_DELAY);
        // Near its end an invocation releases the lease at once, or it would collect requests that
        // it has no time to plan for.
        let release_at = (now + rest).min(plan.next_at.unwrap_or(until)).min(until - RELEASE_BEFORE_END);

        // The ledger says when some invocation will next wake, so that only one stays asleep. For example, if another
        // will wake at 12:00:10, this one exits rather than sleep until 12:00:15. A time that this invocation wrote
        // itself is replaced or removed, since nobody else is waiting for it.
        let others_wake_at = plan.ledger.wake_at.filter(|at| *at > now && Some(*at) != wake_at);
        plan.next_at = plan.next_at.filter(|at| {
            *at + MIN_TIME_FOR_A_PASS < until && others_wake_at.is_none_or(|others| others > *at)
        });
        if plan.next_at.is_some() || plan.ledger.wake_at == wake_at {
            plan.ledger.wake_at = plan.next_at;
        }
        let unchanged = plan.ledger == snapshot.ledger.value;
        let ends_failure = snapshot.records().planner_health.failure.is_some();
        drop(snapshot);
        let stored = unchanged
            || matches!(
                self.records.table.put(version, std::mem::take(&mut plan.ledger)).await?,
                Put::Written(_)
            );
        Ok(stored.then(|| Box::new(Pass { plan, release_at, ends_failure })))
    }

    /// Lets `status`, `why` and the alarm know whether plans can be stored.
    async fn note_health(&self, failure: Option<PlanFailure>) -> Step {
        let note = |health: &mut PlannerHealth| {
            let since = health.failure.as_ref().map(|earlier| earlier.since);
            health.failure =
                failure.clone().map(|new| PlanFailure { since: since.unwrap_or(new.since), ..new });
        };
        if let Err(error) = self.records.table.edit(key::PLANNER_HEALTH, note).await {
            tracing::warn!(%error, "could not note the planner's health");
        }
        Step::Acted(Next::Nothing)
    }

    async fn release(&self, lease: Option<Lease>, at: Option<Time>) -> Step {
        let Some(lease) = lease else { return Step::Released(Next::Nothing) };
        if let Some(at) = at.filter(|at| *at > self.context.now()) {
            self.context.clock.sleep_until(at).await;
        }
        match self.records.table.store.release(self.context.name(), lease).await {
            Ok(true) => Step::Released(Next::PlanAgain),
            Ok(false) => Step::Released(Next::Nothing),
            Err(error) => {
                tracing::warn!(%error, "could not release the lease");
                Step::Released(Next::Nothing)
            }
        }
    }

    async fn finish_action(&self, action: BoxFuture<'_, Next>) -> Step {
        let next = action.await;
        if next == Next::PlanAgain {
            self.records.share_rate_limit().await;
        }
        Step::Acted(next)
    }
}
