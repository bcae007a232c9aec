//! How Muster marks its ECS tasks, and how it reads what ECS says about them.

use muster_core::model::runner::{Cause, End, Runner, TaskObservation};
use muster_core::planner::stop::TaskPhase;
use muster_core::text::fingerprint;
use muster_core::time::Time;
use muster_engine::ports::compute::{Owner, Task};
use serde::Deserialize;

/// The name of the essential container in every pool's task definition.
pub const CONTAINER: &str = "runner";

/// The `startedBy` of a deployment's tasks.
pub fn started_by(deployment: &str) -> String {
    format!("muster-{}", fingerprint(deployment, 8))
}

/// Returns the `group` of a runner's task. Unlike tags, the group comes back in ECS's events. It has no colon,
/// because RunTask checks the text before one.
pub fn group(forge: &str, runner: &Runner) -> String {
    format!("muster/{forge}/{}/{}", runner.pool, runner.name)
}

/// The fields of an ECS task that matter, as an event's `detail` has them.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct EcsTask {
    pub task_arn: String,
    pub group: String,
    pub last_status: String,
    pub created_at: Option<jiff::Timestamp>,
    pub started_at: Option<jiff::Timestamp>,
    /// When the task began to stop. ECS takes up to a minute from then to report it stopped.
    pub stopping_at: Option<jiff::Timestamp>,
    pub stopped_at: Option<jiff::Timestamp>,
    pub stop_code: Option<String>,
    pub stopped_reason: Option<String>,
    pub containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Container {
    pub name: String,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
}

impl EcsTask {
    /// Converts the task to the engine's type, using `now` for the times that ECS leaves out.
    pub fn to_task(&self, now: Time) -> Task {
        Task {
            observation: self.observation(now),
            owner: self.owner(),
            phase: self.phase(),
            created_at: self.created_at.map_or(now, Time::from),
        }
    }

    fn owner(&self) -> Option<Owner> {
        // Muster 0.1.0 separated the parts of the group with colons.
        match self.group.split(['/', ':']).collect::<Vec<_>>()[..] {
            ["muster", forge, pool, runner] => {
                Some(Owner { forge: forge.into(), pool: pool.into(), runner: runner.into(), image: None })
            }
            _ => None,
        }
    }

    /// Returns `None` if the status tells neither whether the container has started nor whether it has exited.
    fn phase(&self) -> Option<TaskPhase> {
        match self.last_status.as_str() {
            _ if self.stopping_at.is_some() || self.exit_code().is_some() => Some(TaskPhase::Stopping),
            "DEACTIVATING" | "STOPPING" | "DEPROVISIONING" | "STOPPED" | "DELETED" => {
                Some(TaskPhase::Stopping)
            }
            status if status == "RUNNING" || self.started_at.is_some() => Some(TaskPhase::Running),
            "PROVISIONING" | "PENDING" => Some(TaskPhase::Pending),
            _ => None,
        }
    }

    fn exit_code(&self) -> Option<i32> {
        self.containers.iter().find(|container| container.name == CONTAINER)?.exit_code
    }

    fn observation(&self, now: Time) -> TaskObservation {
        let stopped = matches!(self.last_status.as_str(), "STOPPED" | "DELETED");
        TaskObservation {
            id: self.task_arn.clone(),
            started_at: self.started_at.map(Time::from).or((self.last_status == "RUNNING").then_some(now)),
            exited_at: self.stopping_at.map(Time::from),
            end: stopped.then(|| self.end(self.stopped_at.map_or(now, Time::from))),
        }
    }

    fn end(&self, at: Time) -> End {
        let exit_code = self.exit_code();
        let reasons = self
            .stopped_reason
            .iter()
            .chain(self.containers.iter().filter_map(|container| container.reason.as_ref()));
        let detail = reasons
            .cloned()
            .chain(exit_code.map(|code| format!("exit code {code}")))
            .collect::<Vec<_>>()
            .join("; ");
        let cause = match (self.stop_code.as_deref(), exit_code) {
            (Some("SpotInterruption" | "TerminationNotice"), _) => Cause::SpotInterruption,
            (_, None) if self.started_at.is_none() => shortage(&detail).unwrap_or(Cause::CouldNotStart),
            (Some("UserInitiated" | "InfrastructureHealth"), _) => Cause::Stopped,
            (_, Some(code)) => Cause::of_exit(code),
            (_, None) => Cause::Died,
        };
        End::new(at, cause, &detail)
    }
}

/// Returns the shortage that a message from ECS reports, if any, whichever exception or failure the message came in.
pub fn shortage(text: &str) -> Option<Cause> {
    const SIGNS: [(&str, Cause); 8] = [
        ("throttl", Cause::Throttled),
        ("requestlimitexceeded", Cause::Throttled),
        ("rate exceeded", Cause::Throttled),
        ("limit on the number of", Cause::Quota),
        ("capacity is unavailable", Cause::NoCapacity),
        ("no container instances", Cause::NoCapacity),
        ("insufficientfreeaddresses", Cause::NoCapacity),
        ("provisioning capacity limit", Cause::NoCapacity),
    ];
    // This sign must be in capitals, because the message for a denied permission contains "resource:" too.
    if text.contains("RESOURCE:") {
        return Some(Cause::NoCapacity);
    }
    let text = text.to_lowercase();
    SIGNS.iter().find(|(sign, _)| text.contains(sign)).map(|(_, cause)| *cause)
}
