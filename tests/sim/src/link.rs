//! The network between one function instance and the services. It adds latency and injects faults.

use std::future::pending;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use muster_core::time::seconds;
use muster_engine::Ports;
use muster_engine::error::{CallError, Failure};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::conditions::{Outage, chance, millis};
use crate::world::{State, World};

/// What [`World::inject`] does to a call.
#[derive(Clone)]
pub enum Fault {
    /// The call gets a server error, and has no effect.
    Fail,
    /// The call takes effect and the connection breaks. For DynamoDB, the SDK then sends it again.
    LoseReply,
    /// The call takes effect, and no answer comes in the time that the caller allows.
    TimeOut,
    /// The call takes effect, and the answer comes this much later.
    Stall(Duration),
    DieBefore,
    DieAfter,
    /// The forge answers with this response, and the call has no effect.
    Reply(http::Response<Bytes>),
    /// AWS refuses with this message and status 400.
    Refuse(&'static str),
    /// RunTask answers 200 with no task and this reason.
    Decline(&'static str),
    /// This closure runs first, and then the call proceeds as usual.
    Before(Arc<dyn Fn(&World) + Send + Sync>),
}

#[derive(Clone, Copy)]
pub(crate) enum Service {
    Forge,
    DynamoDb,
    S3,
    Ecs,
    Microvms,
}

impl Service {
    fn one_way(self) -> Duration {
        millis(match self {
            Self::Forge => 40..160,
            Self::DynamoDb => 2..6,
            Self::S3 => 8..25,
            Self::Ecs | Self::Microvms => 60..300,
        })
    }

    fn outage(self) -> Outage {
        match self {
            Self::Forge => Outage::Forges,
            Self::DynamoDb => Outage::DynamoDb,
            Self::S3 => Outage::S3,
            Self::Ecs | Self::Microvms => Outage::Ecs,
        }
    }

    /// Returns the timeout that the real adapter sets. For a forge, the engine's own timeout is shorter.
    pub fn timeout(self) -> Duration {
        seconds(match self {
            Self::Forge => 60,
            Self::DynamoDb => 4,
            Self::S3 | Self::Ecs | Self::Microvms => 5,
        })
    }
}

pub(crate) struct Link {
    pub world: World,
    /// How many calls this invocation has made so far.
    pub calls: AtomicU32,
    /// The number of the call at which this invocation dies or stalls, and the fault that it gets.
    pub scheduled_fault: Mutex<Option<(u32, Fault)>>,
    pub died: Notify,
    dead: AtomicBool,
}

impl Link {
    pub fn new(world: &World) -> Arc<Self> {
        Arc::new(Self {
            world: world.clone(),
            calls: AtomicU32::new(0),
            scheduled_fault: Mutex::new(None),
            died: Notify::new(),
            dead: AtomicBool::new(false),
        })
    }

    pub fn ports(self: &Arc<Self>) -> Ports {
        let wrap_store = self.world.state().wrap_store.clone();
        Ports {
            store: wrap_store(self.clone()),
            compute: self.clone(),
            microvms: self.clone(),
            image_builder: self.clone(),
            bucket: self.clone(),
            secrets: Arc::new(self.world.state().secrets.clone()),
            transport: self.clone(),
            clock: self.world.engine_clock,
        }
    }

    /// Applies `effect` after the service's latency. The error is the fault that prevented an answer.
    pub async fn call<T>(
        &self,
        service: Service,
        describe: impl Fn() -> String,
        effect: impl FnOnce(&mut State) -> T,
    ) -> Result<T, Fault> {
        sleep(service.one_way()).await;
        if self.dead.load(Relaxed) {
            return pending().await;
        }
        let fault = self.fault(service, describe);
        match &fault {
            Some(Fault::DieBefore) => return self.die().await,
            Some(Fault::Before(happen)) => happen(&self.world),
            Some(refusal @ (Fault::Fail | Fault::Reply(_) | Fault::Refuse(_) | Fault::Decline(_))) => {
                return Err(refusal.clone());
            }
            _ => {}
        }
        let answer = effect(&mut self.world.state());
        match fault {
            Some(Fault::DieAfter) => return self.die().await,
            Some(Fault::LoseReply) => return Err(Fault::LoseReply),
            Some(Fault::TimeOut) => {
                sleep(service.timeout()).await;
                return Err(Fault::TimeOut);
            }
            Some(Fault::Stall(time)) => sleep(time).await,
            _ => sleep(service.one_way()).await,
        }
        Ok(answer)
    }

    /// Calls AWS, and turns a fault into the error that the real adapter would return.
    pub async fn aws<T>(
        &self,
        service: Service,
        action: &str,
        resource: &str,
        effect: impl FnOnce(&mut State) -> T,
    ) -> Result<T, CallError> {
        let called = self.call(service, || format!("{action} {resource}"), effect).await;
        called.map_err(|fault| fault.into_error(action, resource))
    }

    fn fault(&self, service: Service, describe: impl Fn() -> String) -> Option<Fault> {
        let number = self.calls.fetch_add(1, Relaxed);
        if let Some((_, fault)) = self.scheduled_fault.lock().unwrap().take_if(|(at, _)| *at == number) {
            return Some(fault);
        }
        let mut state = self.world.state();
        if let Some(calls) = &mut state.calls {
            calls.push((self.world.now(), describe()));
        }
        if state.conditions.is_down(service.outage()) {
            return Some(Fault::Fail);
        }
        if !state.injected.is_empty()
            && let Some(fault) = state.injected.take(&describe())
        {
            return Some(fault);
        }
        chance(state.conditions.replies_lost)
            .then(|| if fastrand::bool() { Fault::LoseReply } else { Fault::TimeOut })
    }

    async fn die<T>(&self) -> T {
        self.dead.store(true, Relaxed);
        self.died.notify_one();
        pending().await
    }
}

impl Fault {
    pub(crate) fn into_error(self, action: &str, resource: &str) -> CallError {
        let error = |failure, body| CallError::new(failure, action, resource, body);
        match self {
            Self::Refuse(message) => error(Failure::Refused, message).answered(400, Some("simulated")),
            Self::Fail => error(Failure::Unknown, "ServiceUnavailable").answered(503, Some("simulated")),
            _ => error(Failure::Unknown, "no answer"),
        }
    }
}
