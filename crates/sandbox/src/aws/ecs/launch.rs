//! This module serves RunTask, with its rate limit, idempotency, quota and capacity.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::faults::{self, NO_CAPACITY, OVER_QUOTA};
use super::request::{Launch, RunTask};
use super::{Ecs, ON_DEMAND, SPOT, Settings, State, Status, Task};
use crate::aws::wire::{ApiError, ApiResult, parse};

/// ECS remembers a stopped task, and the token that started it, for this long.
const RETENTION: Duration = Duration::from_secs(3600);

/// A receipt keeps what came of a request, to answer its repeats.
pub struct Receipt {
    request: Arc<Value>,
    tasks: Vec<u64>,
    failures: Vec<Value>,
    at: Instant,
}

/// This token bucket counts what has been spent, so that its size can change at any time.
#[derive(Default)]
pub struct RateLimit {
    spent: f64,
    at: Option<Instant>,
}

impl RateLimit {
    fn admit(&mut self, settings: &Settings, now: Instant) -> bool {
        let elapsed = self.at.replace(now).map_or(Duration::ZERO, |then| now - then);
        self.spent = (self.spent - elapsed.as_secs_f64() * f64::from(settings.run_task_per_second)).max(0.0);
        let admitted = self.spent + 1.0 <= f64::from(settings.run_task_burst);
        if admitted {
            self.spent += 1.0;
        }
        admitted
    }
}

impl Ecs {
    pub(super) fn run_task(&self, state: &mut State, input: Value) -> ApiResult {
        let now = Instant::now();
        if !state.rate_limit.admit(&state.settings, now) {
            return Err(faults::throttled());
        }
        state.remove_expired(now);
        let request: RunTask = parse(&input)?;
        if let Some(receipt) = request.client_token.as_ref().and_then(|token| state.receipts.get(token)) {
            return if *receipt.request == input {
                Ok(state.reply(receipt))
            } else {
                Err(state.conflict(receipt))
            };
        }

        let launch = Arc::new(request.accept(&input, state)?);
        let mut receipt =
            Receipt { request: Arc::new(input), tasks: Vec::new(), failures: Vec::new(), at: now };
        for _ in 0..launch.count {
            match state.obstacle(&launch) {
                None => receipt.tasks.push(self.start(state, &launch, &receipt.request)),
                Some(OVER_QUOTA) if state.settings.quota_is_exception && receipt.tasks.is_empty() => {
                    return Err(faults::over_quota());
                }
                Some(reason) => receipt.failures.push(faults::failure(reason)),
            }
        }
        let reply = state.reply(&receipt);
        state.receipts.extend(request.client_token.map(|token| (token, receipt)));
        Ok(reply)
    }

    fn start(&self, state: &mut State, launch: &Arc<Launch>, request: &Arc<Value>) -> u64 {
        state.launched += 1;
        let number = state.launched;
        let task = Task::new(number, launch.clone(), request.clone(), &state.settings);
        let life = self.clone().live(task.clone(), state.settings.boot_time);
        state.tasks.insert(number, task);
        state.update(number, |task| task.status = Status::Provisioning);
        state.peak_tasks = state.peak_tasks.max(state.live_tasks().count());
        if let Some(lives) = &mut state.lives {
            while lives.try_join_next().is_some() {}
            lives.spawn(life);
        }
        number
    }
}

impl State {
    fn obstacle(&self, launch: &Launch) -> Option<&'static str> {
        let shortage = match launch.capacity_provider.as_str() {
            ON_DEMAND => self.settings.on_demand_shortage,
            SPOT => self.settings.spot_shortage,
            _ => return None,
        };
        let peers = self.live_tasks().filter(|task| task.capacity_provider == launch.capacity_provider);
        let cpu = launch.size.cpu + peers.map(|task| task.cpu).sum::<u32>();
        if self.settings.vcpu_quota.is_some_and(|vcpus| cpu.div_ceil(1024) > vcpus) {
            return Some(OVER_QUOTA);
        }
        shortage.then_some(NO_CAPACITY)
    }

    fn tasks_of<'a>(&'a self, receipt: &'a Receipt) -> impl Iterator<Item = &'a Task> {
        receipt.tasks.iter().filter_map(|number| self.tasks.get(number))
    }

    fn reply(&self, receipt: &Receipt) -> Value {
        let tasks = self.tasks_of(receipt).map(|task| match task.status {
            Status::Stopped => {
                json!({ "taskArn": task.arn, "lastStatus": "STOPPED", "desiredStatus": "STOPPED" })
            }
            _ => task.describe(true),
        });
        json!({ "tasks": tasks.collect::<Value>(), "failures": receipt.failures })
    }

    fn conflict(&self, receipt: &Receipt) -> ApiError {
        let mut error =
            ApiError::new("ConflictException", "The clientToken was already used for a different request.");
        error.body["resourceIds"] = self.tasks_of(receipt).map(|task| task.arn.as_str()).collect();
        error
    }

    fn remove_expired(&mut self, now: Instant) {
        if self.keep_stopped_tasks {
            return;
        }
        self.tasks.retain(|_, task| task.ended.is_none_or(|ended| now - ended < RETENTION));
        self.receipts.retain(|_, receipt| {
            now - receipt.at < RETENTION || receipt.tasks.iter().any(|number| self.tasks.contains_key(number))
        });
    }
}
