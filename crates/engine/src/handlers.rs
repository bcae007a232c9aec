//! One handler for each thing that can invoke a function. Lambda, `muster local` and the simulation all call these.
//!
//! A handler that takes `until` starts no new planning pass after that time.

use futures::future::{join, join_all};
use muster_core::time::Time;
use muster_core::timing::SCHEDULE_PERIOD;
use serde_json::Value;

use crate::error::Result;
use crate::metrics::Metrics;
use crate::ports::bucket::{reports_prefix, runner_of};
use crate::ports::compute::Task;
use crate::ports::secrets::REFRESH_AFTER;
use crate::records::Change;
use crate::webhook::delivery::Delivery;
use crate::{Answer, Engine, FollowUp, operator, webhook};

impl Engine {
    /// Verifies and records a delivery to `path`, which ends in `/webhook/FORGE`. The caller sends the answer, and
    /// then passes the answer's follow-up to [`Self::follow_up`].
    pub async fn receive(&self, path: &str, delivery: Delivery<'_>) -> Answer {
        webhook::receive(self, path, delivery).await
    }

    /// Plans and launches after a delivery has been answered.
    pub async fn follow_up(&self, follow_up: FollowUp, until: Time) {
        let Some(forge) = self.forges.get(&follow_up.forge) else { return };
        let should_plan = forge.intake.prepare_follow_up(follow_up.work).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "could not follow a delivery up; the next scan will");
            true
        });
        if should_plan {
            forge.control_loop.run_until_idle(until).await;
        }
        // The secret is refreshed now, so that no delivery has to wait for it.
        if let Err(error) = self.secrets.of(&follow_up.forge, REFRESH_AFTER).await {
            tracing::warn!(%error, "could not refresh the secret");
        }
    }

    /// Does [`Self::receive`] and then [`Self::follow_up`], for a caller that can send its `reply` in between.
    pub async fn deliver(&self, path: &str, delivery: Delivery<'_>, until: Time, reply: impl FnOnce(Answer)) {
        let mut answer = self.receive(path, delivery).await;
        let follow_up = answer.follow_up.take();
        reply(answer);
        if let Some(follow_up) = follow_up {
            self.follow_up(follow_up, until).await;
        }
    }

    /// Answers an [`operator::Request`], which comes as JSON and perhaps from another version of the command.
    pub async fn operate(&self, request: &Value) -> operator::Response {
        operator::respond(self, request).await
    }

    /// Records a task's change of state, and acts on it.
    pub async fn task_changed(&self, task: &Task, until: Time) -> Result<()> {
        if let Some(forge) = task.owner.as_ref().and_then(|owner| self.forges.get(&owner.forge))
            && forge.tasks.task_changed(task).await? == Change::Changed
        {
            forge.control_loop.run_until_idle(until).await;
        }
        Ok(())
    }

    /// Reads a MicroVM's report, which has been written under `key`, and acts on it.
    pub async fn report_written(&self, key: &str, until: Time) -> Result<()> {
        if let Some((_, forge)) = self.forges.iter().find(|(name, _)| key.starts_with(&reports_prefix(name)))
            && forge.tasks.inspect_runner(runner_of(key)).await? == Change::Changed
        {
            forge.control_loop.run_until_idle(until).await;
        }
        Ok(())
    }

    /// Deletes the images, as the stack or its last pool of MicroVMs is being deleted. The error says why one stays.
    pub async fn delete_images(&self) -> Result<(), String> {
        operator::delete_images(self).await
    }

    /// Does one scheduled minute's work. `report` gets the metrics as soon as the scans are over.
    pub async fn reconcile(&self, until: Time, report: impl FnOnce(Metrics)) {
        self.reconcile_until(self.clock().now() + SCHEDULE_PERIOD, until, report).await;
    }

    /// Does the work of [`Self::reconcile`] with one scan of each forge, for a caller that keeps its own schedule.
    pub async fn reconcile_once(&self, until: Time, report: impl FnOnce(Metrics)) {
        self.reconcile_until(Time(0), until, report).await;
    }

    async fn reconcile_until(&self, scans_before: Time, until: Time, report: impl FnOnce(Metrics)) {
        let (senders, receivers): (Vec<_>, Vec<_>) =
            self.forges.values().map(|_| futures::channel::oneshot::channel()).unzip();
        let forges = self.forges.values().zip(senders).map(|(forge, sender)| {
            forge.control_loop.run_beside(until, move |waker| async move {
                match forge.scheduled_run.run(scans_before, until, &waker).await {
                    Ok(metrics) => drop(sender.send(metrics)),
                    Err(error) => tracing::error!(%error, "could not reconcile"),
                }
            })
        });
        let reporting = async {
            // With a forge missing, the metrics would look better than things are. So none are reported, which raises
            // the alarm.
            if let Ok(all) = futures::future::try_join_all(receivers).await {
                report(all.into_iter().fold(Metrics::default(), Metrics::and));
            }
        };
        join(join_all(forges), reporting).await;
    }
}
