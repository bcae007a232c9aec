//! Models what a MicroVM's guest program does before and after the start script.

use std::time::Duration;

use bytes::Bytes;
use muster_core::time::{minutes, seconds};
use serde_json::{Value, json};

use super::{Ending, Environment, Lifecycle, NEVER};
use crate::conditions::{Outage, arrivals, chance, millis};
use crate::microvms::{VmDetails, vm_id};
use crate::referee;

const CANNOT_START: i32 = 81;
const SIGNALLED: i32 = 85;

impl Lifecycle {
    fn with_vm<T>(&self, work: impl FnOnce(&mut VmDetails) -> T) -> T {
        work(self.world.state().cluster.task(self.id).vm.as_mut().expect("the task is a MicroVM"))
    }

    /// Fetches the credential, and writes the VM's id in its report.
    pub(super) async fn start_guest(&self) -> Result<Environment, Ending> {
        self.wait_for_bucket(minutes(1)).await?;
        let key = self.with_vm(|vm| vm.credential_key.clone());
        let credential = self.world.state().bucket.get(&key).cloned();
        let credential = credential.filter(|_| self.report("vm", vm_id(self.id).into()));
        let variables =
            serde_json::from_slice(&credential.ok_or(Ending::Exit(CANNOT_START))?).expect("it is JSON");
        self.world.state().cluster.task(self.id).start_container(self.world.now().timestamp());
        let spoils_report = chance(self.world.state().conditions.reports_spoilt);
        if spoils_report {
            self.write_report("rubbish".repeat(fastrand::usize(1..300)).into());
        }
        Ok(Environment::new(variables, self.kind))
    }

    /// Reports the exit code. The VM then goes on until it is terminated or reaches its maximum duration.
    pub(super) async fn end_vm(&self, ending: Ending) {
        self.note_stopping(ending);
        let end = match ending {
            Ending::Exit(code) => self.outlive_script(code).await.unwrap_or_else(|ending| ending),
            ending => ending,
        };
        self.with_vm(|vm| {
            vm.failure = match end {
                Ending::FailedToStart(_) => Some("The run hook failed."),
                Ending::Interrupted => Some("MicroVM exceeded maximum lifetime."),
                Ending::Exit(_) => Some("The guest powered off."),
                Ending::Stopped => None,
            }
        });
        tokio::time::sleep(millis(100..1000)).await;
        let was_running = self.world.state().cluster.task(self.id).started_at.is_some();
        if matches!(ending, Ending::Stopped) && was_running {
            self.report("exit_code", SIGNALLED.into());
        }
        tokio::time::sleep(millis(500..5000)).await;
        let mut state = self.world.state();
        state.cluster.finish_stopping(self.id, self.world.now().timestamp());
        referee::note_task_stopped(&mut state, self.id);
    }

    /// A guest that cannot write its report powers the VM off. One that has been killed does neither.
    async fn outlive_script(&self, code: i32) -> Result<Ending, Ending> {
        let was_killed = chance(self.world.state().conditions.guests_killed);
        if !was_killed {
            self.wait_for_bucket(minutes(2)).await?;
            if !self.report("exit_code", code.into()) {
                self.sleep(seconds(20)).await?;
                return Ok(Ending::Exit(code));
            }
            self.with_vm(|vm| vm.has_reported_its_end = true);
        }
        loop {
            self.wait_until(NEVER).await?;
        }
    }

    async fn wait_for_bucket(&self, limit: Duration) -> Result<(), Ending> {
        let until = self.world.now() + limit;
        while self.world.state().conditions.is_down(Outage::S3) && self.world.now() < until {
            self.sleep(seconds(5)).await?;
        }
        Ok(())
    }

    /// Adds a field to the report, and returns whether that could be done.
    fn report(&self, field: &str, value: Value) -> bool {
        let key = self.with_vm(|vm| vm.report_key.clone());
        let state = self.world.state();
        let mut report = match state.bucket.get(&key).filter(|_| !state.conditions.is_down(Outage::S3)) {
            None => return false,
            Some(body) if body.is_empty() => json!({}),
            Some(body) => match serde_json::from_slice::<Value>(body) {
                Ok(report) if report["vm"] == vm_id(self.id) => report,
                _ => return false,
            },
        };
        drop(state);
        report[field] = value;
        self.write_report(report.to_string().into());
        true
    }

    fn write_report(&self, body: Bytes) {
        let key = self.with_vm(|vm| vm.report_key.clone());
        let mut state = self.world.state();
        state.bucket.insert(key.clone(), body);
        let conditions = &state.conditions;
        for delay in arrivals(conditions.events_lost, conditions.events_doubled, conditions.events_reordered)
        {
            let (world, key) = (self.world.clone(), key.clone());
            let id = self.id;
            tokio::spawn(async move {
                // S3's events take about a second longer than ECS's.
                tokio::time::sleep(delay + seconds(1)).await;
                if world.handle_report_event(&key).await {
                    world.note_start_heard(id);
                }
            });
        }
    }
}
