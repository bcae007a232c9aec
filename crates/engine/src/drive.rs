//! The loop of one invocation: plan, act, and plan again for as long as there is reason to.

use std::time::Duration;

use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::future::{BoxFuture, join};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use muster_core::facts::{Stored, key};
use muster_core::health::{PlanFailure, PlannerHealth};
use muster_core::ledger::Ledger;
use muster_core::plan::{Plan, plan};
use muster_core::time::{Time, seconds};
use tracing::Instrument;

use crate::dispatcher::Dispatcher;
use crate::error::Result;
use crate::store::{LEASE, Lease, Put};

const MOST_FAILED_PASSES: u32 = 3;
/// Each pass reads the last seconds' writes again, so a pass for each event would cost the square of the load.
/// The holder therefore keeps the lease for a moment after a long read, and takes what comes meanwhile in one pass.
const REST_PER_ITEM_READ: Duration = Duration::from_millis(5);
const LONGEST_REST: Duration = Duration::from_millis(500);
const LAST_STRETCH: Duration = seconds(5);

/// Lets work that runs beside the loop say that it has recorded something.
#[derive(Clone)]
pub(crate) struct Nudge(UnboundedSender<()>);

impl Nudge {
    pub fn send(&self) {
        self.0.unbounded_send(()).ok();
    }
}

struct Pass {
    plan: Plan,
    release_at: Time,
    /// The table says that no pass can plan, and this one did.
    ends_failure: bool,
}

enum Step {
    /// With the lease if this pass held it, and the pass if its plan was stored.
    Planned(Option<Lease>, Result<Option<Box<Pass>>>),
    Released {
        again: bool,
    },
    Acted {
        again: bool,
    },
    Nudged(Option<UnboundedReceiver<()>>),
}

impl Dispatcher {
    /// Plans at least once, and starts no other pass after `until`.
    pub async fn settle(&self, until: Time) {
        self.settle_beside(until, |_| async {}).await;
    }

    /// The same, while `work` runs and nudges it.
    pub async fn settle_beside<T, F: Future<Output = T>>(
        &self,
        until: Time,
        work: impl FnOnce(Nudge) -> F,
    ) -> T {
        let (sender, nudges) = unbounded();
        let span = tracing::info_span!("forge", forge = self.name());
        join(self.drive(until, nudges), work(Nudge(sender))).instrument(span).await.1
    }

    async fn drive(&self, until: Time, nudges: UnboundedReceiver<()>) {
        let listen = |mut nudges: UnboundedReceiver<()>| {
            async move { Step::Nudged(nudges.next().await.map(|()| nudges)) }.boxed()
        };
        let mut steps: FuturesUnordered<BoxFuture<'_, Step>> =
            [self.pass(until, None).boxed(), listen(nudges)].into_iter().collect();
        let (mut planning, mut wanted, mut alarm, mut failures) = (true, false, None, 0);
        loop {
            if wanted && !planning && self.now() < until && failures < MOST_FAILED_PASSES {
                steps.push(self.pass(until, alarm).boxed());
                (planning, wanted) = (true, false);
            }
            if let Some(at) = alarm.take_if(|_| steps.is_empty()) {
                // The end-to-end tests tell from these two lines that an invocation is at rest.
                tracing::debug!(%at, "sleeping");
                self.clock.sleep_until(at).await;
                tracing::debug!("awake");
                wanted = true;
                continue;
            }
            let step = tokio::select! {
                biased;
                Some(step) = steps.next() => step,
                () = self.clock.sleep_until(alarm.unwrap_or(until)), if alarm.is_some() => {
                    (wanted, alarm) = (true, None);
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
                            (alarm, failures) = (pass.plan.next_at, 0);
                            steps.extend(pass.ends_failure.then(|| self.note_health(None).boxed()));
                            steps.extend(self.actions(pass.plan));
                        }
                        // Another planner's ledger came first, or another planner has the lease.
                        Ok(None) => wanted |= lease.is_some(),
                        Err(error) => {
                            tracing::error!(%error, "could not plan");
                            failures += 1;
                            if failures == MOST_FAILED_PASSES {
                                let failure = PlanFailure { since: self.now(), error: error.to_string() };
                                steps.push(self.note_health(Some(failure)).boxed());
                            }
                            alarm = Some(self.now() + seconds(1)).filter(|at| *at < until);
                        }
                    }
                }
                Step::Released { again } => (planning, wanted) = (false, wanted || again),
                Step::Acted { again } => wanted |= again,
                Step::Nudged(nudges) => {
                    wanted |= nudges.is_some();
                    steps.extend(nudges.map(listen));
                }
            }
        }
    }

    async fn pass(&self, until: Time, alarm: Option<Time>) -> Step {
        let now = self.now();
        let acquire = self.table.store.acquire(self.name(), fastrand::u64(..1 << 63), now, now + LEASE);
        match join(acquire, self.table.get_or_default(key::LEDGER)).await {
            (Ok(Some(lease)), Ok(ledger)) => {
                Step::Planned(Some(lease), self.plan_and_fence(ledger, until, alarm).await)
            }
            (Ok(None), _) => Step::Planned(None, Ok(None)),
            (Ok(lease), Err(error)) => Step::Planned(lease, Err(error)),
            (Err(error), _) => Step::Planned(None, Err(error)),
        }
    }

    /// The plan's `next_at` is kept only if this invocation is the one to wait for it.
    async fn plan_and_fence(
        &self,
        ledger: Stored<Ledger>,
        until: Time,
        alarm: Option<Time>,
    ) -> Result<Option<Box<Pass>>> {
        let picture = self.picture_after(ledger).await?;
        let mut plan = plan(picture.input());
        let (version, now) = (picture.ledger.version, self.now());

        let rest = (REST_PER_ITEM_READ * picture.items_read() as u32).min(LONGEST_REST);
        // Near its end an invocation rests no more, or it would collect marks that it has no time to plan for.
        let release_at = (now + rest).min(plan.next_at.unwrap_or(until)).min(until - LAST_STRETCH);

        let others_alarm = plan.ledger.wake_at.filter(|at| *at > now && Some(*at) != alarm);
        plan.next_at = plan
            .next_at
            .filter(|at| *at + seconds(1) < until && others_alarm.is_none_or(|others| others > *at));
        if plan.next_at.is_some() || plan.ledger.wake_at == alarm {
            plan.ledger.wake_at = plan.next_at;
        }
        let unchanged = plan.ledger == picture.ledger.value;
        let ends_failure = picture.facts().planner_health.failure.is_some();
        drop(picture);
        let stored = unchanged
            || matches!(self.table.put(version, std::mem::take(&mut plan.ledger)).await?, Put::Written(_));
        Ok(stored.then(|| Box::new(Pass { plan, release_at, ends_failure })))
    }

    /// Lets `status`, `why` and the alarm know whether plans can be stored.
    async fn note_health(&self, failure: Option<PlanFailure>) -> Step {
        let note = |health: &mut PlannerHealth| {
            let since = health.failure.as_ref().map(|earlier| earlier.since);
            health.failure =
                failure.clone().map(|new| PlanFailure { since: since.unwrap_or(new.since), ..new });
        };
        if let Err(error) = self.table.edit(key::PLANNER_HEALTH, note).await {
            tracing::warn!(%error, "could not note the planner's health");
        }
        Step::Acted { again: false }
    }

    async fn release(&self, lease: Option<Lease>, at: Option<Time>) -> Step {
        let Some(lease) = lease else { return Step::Released { again: false } };
        if let Some(at) = at.filter(|at| *at > self.now()) {
            self.clock.sleep_until(at).await;
        }
        let released = self.table.store.release(self.name(), lease).await;
        Step::Released {
            again: released
                .inspect_err(|error| tracing::warn!(%error, "could not release the lease"))
                .unwrap_or(false),
        }
    }

    fn actions(&self, plan: Plan) -> impl Iterator<Item = BoxFuture<'_, Step>> {
        let backlogged = plan.backlogged;
        let launches = plan
            .launches
            .into_iter()
            .map(move |runner| async move { !self.launch(runner).await || backlogged }.boxed());
        launches.chain(self.carry_out(plan.actions)).map(|action| {
            async {
                let again = action.await;
                if again {
                    self.share_any_pause().await;
                }
                Step::Acted { again }
            }
            .boxed()
        })
    }
}
