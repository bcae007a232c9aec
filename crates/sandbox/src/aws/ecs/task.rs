//! This module holds a task's record, and writes it as ECS and EventBridge do.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::definition::ContainerDefinition;
use super::request::Launch;
use super::{cluster_arn, full_arn};
use crate::aws::{ACCOUNT, REGION, epoch_seconds, unique_id};
use crate::cluster::{self, ON_DEMAND, SPOT, Status, StopCause};

pub type Task = cluster::Task<Details>;

/// The details of a task that the server needs and the cluster model does not.
#[derive(Clone, Debug)]
pub struct Details {
    pub id: String,
    pub arn: String,
    pub launch: Arc<Launch>,
    /// The variables that the container was given. The map is empty until the container starts.
    pub environment: BTreeMap<String, String>,
    /// The reason that each StopTask call gave.
    pub stop_task_reasons: Vec<String>,
    pub(super) version: u64,
    pub(super) sigterm: watch::Sender<bool>,
    cluster_arn: String,
}

pub fn arn_of(cluster_arn: &str, id_or_arn: &str) -> String {
    if id_or_arn.starts_with("arn:") {
        return id_or_arn.to_owned();
    }
    let cluster = cluster_arn.rsplit('/').next().unwrap_or_default();
    full_arn("task", &format!("{cluster}/{id_or_arn}"))
}

impl Details {
    pub(super) fn new(launch: Arc<Launch>, cluster: &str) -> Self {
        let id = unique_id().replace('-', "");
        let cluster_arn = cluster_arn(cluster);
        Self {
            arn: arn_of(&cluster_arn, &id),
            id,
            launch,
            environment: BTreeMap::new(),
            stop_task_reasons: Vec::new(),
            version: 0,
            sigterm: watch::Sender::new(false),
            cluster_arn,
        }
    }
}

impl Task {
    pub(super) fn desired_status(&self) -> &'static str {
        if self.stop_cause.is_some() { "STOPPED" } else { "RUNNING" }
    }

    /// Describes the task as the API does. Stopping a task deletes its tags.
    pub(super) fn describe(&self, with_tags: bool) -> Value {
        let mut task = self.fields(epoch_seconds);
        let tags = self.launch.request.get("tags").filter(|_| with_tags && self.stop_cause.is_none());
        task["tags"] = tags.cloned().unwrap_or_else(|| json!([]));
        task
    }

    pub(super) fn event(&self) -> Value {
        let iso = |time: Timestamp| format!("{time:.3}").into();
        let now = Timestamp::now();
        let mut detail = self.fields(iso);
        detail["updatedAt"] = iso(now);
        json!({
            "version": "0",
            "id": unique_id(),
            "detail-type": "ECS Task State Change",
            "source": "aws.ecs",
            "account": ACCOUNT,
            "time": format!("{now:.0}"),
            "region": REGION,
            "resources": [self.arn],
            "detail": detail,
        })
    }

    fn fields(&self, time: fn(Timestamp) -> Value) -> Value {
        let containers = &self.launch.definition.container_definitions;
        let on_fargate = [ON_DEMAND, SPOT].contains(&self.capacity_provider.as_str());
        let no_overrides =
            || containers.iter().map(|container| json!({ "name": container.name })).collect::<Value>();
        let strategy = self.launch.request.get("capacityProviderStrategy");
        let stop = self.stop_cause.as_ref().map(StopCause::code_and_reason);
        without_nulls(json!({
            "taskArn": self.arn,
            "clusterArn": self.cluster_arn,
            "taskDefinitionArn": self.launch.definition.arn,
            "availabilityZone": format!("{REGION}a"),
            "launchType": if on_fargate { ON_DEMAND } else { "MANAGED_INSTANCES" },
            "capacityProviderName": strategy.map(|_| &self.capacity_provider),
            "platformVersion": on_fargate.then_some("1.4.0"),
            "cpu": self.cpu.to_string(),
            "memory": self.launch.size.memory_mib.to_string(),
            "ephemeralStorage": { "sizeInGiB": self.launch.size.storage_gib },
            "group": self.launch.group,
            "startedBy": self.launch.started_by,
            "overrides": self.launch.request.get("overrides").cloned()
                .unwrap_or_else(|| json!({ "containerOverrides": no_overrides() })),
            "containers": containers.iter().map(|container| self.container(container)).collect::<Value>(),
            "version": self.version,
            "lastStatus": self.status,
            "desiredStatus": self.desired_status(),
            "stopCode": stop.map(|(code, _)| code),
            "stoppedReason": stop.map(|(_, reason)| reason),
            "createdAt": time(self.created_at),
            "pullStartedAt": self.started_at.map(|_| time(self.created_at)),
            "pullStoppedAt": self.started_at.map(time),
            "startedAt": self.started_at.map(time),
            "stoppingAt": self.stopping_at.map(time),
            "stoppedAt": self.stopped_at.map(time),
        }))
    }

    /// Describes a container. One that is not essential is shown as having succeeded before the task started.
    fn container(&self, container: &ContainerDefinition) -> Value {
        let (status, exit_code) = match self.status {
            Status::Provisioning | Status::Pending => (Status::Pending, None),
            _ if !container.is_essential() => (Status::Stopped, self.started_at.map(|_| 0)),
            Status::Running => (Status::Running, None),
            Status::Deprovisioning | Status::Stopped => (Status::Stopped, self.exit_code),
        };
        without_nulls(json!({
            "name": container.name,
            "image": container.image,
            "taskArn": self.arn,
            "lastStatus": status,
            "exitCode": exit_code,
        }))
    }
}

fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
