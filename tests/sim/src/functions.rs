//! A model of how Lambda runs the two functions, with warm instances, cold starts, timeouts and crashes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use muster_aws::ecs::EcsTask;
use muster_core::time::{Time, minutes, seconds};
use muster_engine::webhook::delivery;
use muster_engine::{Answer, Deployment, Engine};
use muster_sandbox::forge::Delivery;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::conditions::{Conditions, Outage, chance, millis};
use crate::ecs::TaskId;
use crate::link::{Fault, Link};
use crate::world::{DEPLOYMENT, World};
use crate::{figures, referee};

const WIND_DOWN: Duration = seconds(30);
const KEPT_WARM: Duration = minutes(7);

#[derive(Clone, Copy)]
enum Trigger {
    Webhook,
    TaskEvent,
    Schedule,
}

impl Trigger {
    /// Returns the function's position in [`Functions::warm`], and its timeout.
    fn function(self) -> (usize, Duration) {
        match self {
            Self::Webhook => (0, seconds(60)),
            Self::TaskEvent | Self::Schedule => (1, seconds(120)),
        }
    }
}

struct Instance {
    engine: Arc<Engine>,
    link: Arc<Link>,
    last_used: Time,
}

#[derive(Default)]
pub(crate) struct Functions {
    /// The idle instances of each function, with the most recently used one last.
    warm: [Vec<Instance>; 2],
    fault_schedules: [FaultSchedule; 3],
}

impl Functions {
    pub fn retire_instances(&mut self) {
        self.warm = Default::default();
    }
}

/// Spreads deaths and stalls over all the calls of one trigger's invocations.
#[derive(Default)]
struct FaultSchedule {
    /// If an invocation ends before its fault is due, a later one gets the fault, so that the rate holds.
    pending: Vec<Fault>,
    usual_calls: u32,
}

impl FaultSchedule {
    fn draw(&mut self, conditions: &Conditions) -> Option<(u32, Fault)> {
        if chance(conditions.invocations_dying) {
            self.pending.push(if fastrand::bool() { Fault::DieBefore } else { Fault::DieAfter });
        }
        if chance(conditions.invocations_stalling) {
            self.pending.push(Fault::Stall(millis(10_000..25_000)));
        }
        self.pending.pop().map(|fault| (fastrand::u32(..=self.usual_calls), fault))
    }
}

impl World {
    /// Returns an engine outside the simulated Lambda, for an operator's requests.
    pub fn engine(&self) -> Arc<Engine> {
        self.new_instance().engine
    }

    fn new_instance(&self) -> Instance {
        let link = Link::new(self);
        let config = self.config();
        let engine = Arc::new(Engine::new(config, Deployment::new(DEPLOYMENT, "muster"), link.ports()));
        Instance { engine, link, last_used: self.now() }
    }

    async fn instance(&self, function: usize) -> Instance {
        let warm = {
            let warm = &mut self.state().functions.warm[function];
            warm.drain(..warm.partition_point(|instance| instance.last_used + KEPT_WARM < self.now()));
            warm.pop()
        };
        if let Some(instance) = warm {
            return instance;
        }
        sleep(millis(100..300)).await;
        self.new_instance()
    }

    /// Runs `handler`, giving it the deadline for starting a pass. Returns `None` if it did not finish.
    async fn invoke<T, F: Future<Output = T>>(
        &self,
        trigger: Trigger,
        handler: impl FnOnce(Arc<Engine>, Time) -> F,
    ) -> Option<T> {
        if self.state().conditions.is_down(Outage::Lambda) {
            return None;
        }
        let (function, time_limit) = trigger.function();
        let Instance { engine, link, .. } = self.instance(function).await;
        link.calls.store(0, Relaxed);
        *link.scheduled_fault.lock().unwrap() = {
            let state = &mut *self.state();
            state.functions.fault_schedules[trigger as usize].draw(&state.conditions)
        };

        let started_at = self.now();
        let work = Box::pin(handler(engine.clone(), self.engine_clock.now() + time_limit - WIND_DOWN));
        let finished = tokio::select! {
            biased;
            () = link.died.notified() => None,
            finished = timeout(time_limit, work) => Some(finished.ok()),
        };

        let mut state = self.state();
        state.figures.invocations += 1;
        state.figures.function_time += self.now().since(started_at);
        let schedule = &mut state.functions.fault_schedules[trigger as usize];
        schedule.pending.extend(link.scheduled_fault.lock().unwrap().take().map(|(_, fault)| fault));
        match &finished {
            None => state.figures.deaths += 1,
            Some(None) => state.figures.timeouts += 1,
            Some(Some(_)) => {
                schedule.usual_calls = link.calls.load(Relaxed);
                if Arc::ptr_eq(&engine.config, &state.config) {
                    state.functions.warm[function].push(Instance { engine, link, last_used: self.now() });
                }
            }
        }
        finished.flatten()
    }

    pub(crate) async fn invoke_webhook(
        &self,
        forge: &str,
        delivery: Delivery,
        reply: Option<oneshot::Sender<Answer>>,
    ) {
        self.invoke(Trigger::Webhook, |engine, until| async move {
            let request = delivery::Delivery { headers: &delivery.headers, body: &delivery.body };
            let reply = |answer: Answer| {
                if answer.status.is_success() {
                    let mut state = self.state();
                    let site = state.site_named(forge);
                    referee::note_acknowledged(&mut state, site, &delivery);
                }
                reply.map(|reply| reply.send(answer));
            };
            engine.deliver(&format!("/webhook/{forge}"), request, until, reply).await;
        })
        .await;
    }

    /// Invokes the reconciler with a task event. Lambda retries a failed invocation twice.
    pub async fn task_event(&self, task: &EcsTask) {
        self.handle_task_event(task).await;
    }

    pub(crate) async fn handle_task_event(&self, task: &EcsTask) -> bool {
        self.handle_event(|engine, until| async move {
            engine.task_changed(&task.to_task(engine.clock().now()), until).await
        })
        .await
    }

    pub(crate) async fn handle_report_event(&self, key: &str) -> bool {
        self.handle_event(|engine, until| async move { engine.report_written(key, until).await }).await
    }

    pub(crate) fn note_start_heard(&self, id: TaskId) {
        if let Some(task) = self.state().cluster.tasks.get_mut(&id) {
            task.start_heard = true;
        }
    }

    /// Invokes the reconciler with an event up to three times, and returns whether a try succeeded.
    async fn handle_event<F>(&self, handler: impl Fn(Arc<Engine>, Time) -> F + Copy) -> bool
    where
        F: Future<Output = muster_engine::error::Result<()>>,
    {
        for pause in [Duration::ZERO, minutes(1), minutes(2)] {
            sleep(pause).await;
            if let Some(Ok(())) = self.invoke(Trigger::TaskEvent, handler).await {
                return true;
            }
        }
        false
    }

    /// Invokes the reconciler as the schedule does, and waits for it to end.
    pub async fn reconcile(&self) {
        self.invoke(Trigger::Schedule, |engine, until| async move {
            engine.reconcile(until, |metrics| figures::note_metrics(&mut self.state(), metrics)).await;
        })
        .await;
    }

    pub(crate) async fn run_schedule(self) {
        loop {
            let world = self.clone();
            tokio::spawn(async move {
                sleep(millis(500..4000)).await;
                if world.state().conditions.schedule {
                    world.reconcile().await;
                }
            });
            sleep(minutes(1)).await;
        }
    }
}
