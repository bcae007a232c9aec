//! This module serves RunTask, with its rate limit, idempotency, quota and capacity.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::request::{Launch, RunTask};
use super::{Details, Ecs, Settings, State, Task, faults};
use crate::aws::wire::{ApiError, ApiResult, parse};
use crate::cluster::{OVER_QUOTA, Placement, Receipt};

/// A token bucket. It counts the tokens spent, not those left, so that its size can change at any time.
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
        if !state.rate_limit.admit(&state.settings, Instant::now()) {
            return Err(faults::throttled());
        }
        let now = Timestamp::now();
        if !state.keep_stopped_tasks {
            state.cluster.forget_expired(now);
        }
        let request: RunTask = parse(&input)?;
        if let Some(receipt) =
            request.client_token.as_ref().and_then(|token| state.cluster.receipts.get(token))
        {
            return if receipt.request == input {
                Ok(state.reply(receipt))
            } else {
                Err(state.conflict(receipt))
            };
        }

        let launch = Arc::new(request.accept(&input, state)?);
        let outcomes: Vec<_> = (0..launch.count).map(|_| self.start(state, &launch, now)).collect();
        if state.settings.quota_is_exception && outcomes[0] == Err(OVER_QUOTA) {
            return Err(faults::over_quota());
        }
        let receipt = Receipt { request: input, outcomes, at: now };
        let reply = state.reply(&receipt);
        state.cluster.receipts.extend(request.client_token.map(|token| (token, receipt)));
        Ok(reply)
    }

    fn start(&self, state: &mut State, launch: &Arc<Launch>, now: Timestamp) -> Result<u64, &'static str> {
        let Settings { vcpu_quota, spot_shortage, visibility_delay, boot_time, .. } = state.settings;
        let capacity_provider = &launch.capacity_provider;
        let cpu = launch.size.cpu;
        let placement = Placement { capacity_provider, cpu, vcpu_quota, spot_shortage, visibility_delay };
        let number =
            state.cluster.place(&placement, Details::new(launch.clone(), &state.settings.cluster), now)?;
        state.publish(number);
        state.peak_tasks = state.peak_tasks.max(state.cluster.live().count());
        if let Some(lives) = &mut state.lives {
            while lives.try_join_next().is_some() {}
            lives.spawn(self.clone().live(state.cluster.task(number).clone(), boot_time));
        }
        Ok(number)
    }
}

impl State {
    fn tasks_of<'a>(&'a self, receipt: &'a Receipt) -> impl Iterator<Item = &'a Task> {
        receipt.outcomes.iter().flatten().filter_map(|number| self.cluster.tasks.get(number))
    }

    fn reply(&self, receipt: &Receipt) -> Value {
        let tasks = self.tasks_of(receipt).map(|task| {
            if task.is_stopped() {
                json!({ "taskArn": task.arn, "lastStatus": "STOPPED", "desiredStatus": "STOPPED" })
            } else {
                task.describe(true)
            }
        });
        let failures = receipt.outcomes.iter().filter_map(|outcome| outcome.err()).map(faults::failure);
        json!({ "tasks": tasks.collect::<Value>(), "failures": failures.collect::<Value>() })
    }

    fn conflict(&self, receipt: &Receipt) -> ApiError {
        let mut error =
            ApiError::new("ConflictException", "The clientToken was already used for a different request.");
        error.body["resourceIds"] = self.tasks_of(receipt).map(|task| task.arn.as_str()).collect();
        error
    }
}
