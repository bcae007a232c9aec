//! This module holds a task's record, and writes it as ECS and EventBridge do.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;

use super::definition::ContainerDefinition;
use super::request::Launch;
use super::{ON_DEMAND, SPOT, Settings, cluster_arn, full_arn};
use crate::aws::host::StopSignal;
use crate::aws::{ACCOUNT, REGION, epoch_seconds, unique_id};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Status {
    Provisioning,
    Pending,
    Running,
    Deprovisioning,
    Stopped,
}

/// This says why a task is stopping, or has stopped.
#[derive(Clone, Debug)]
pub struct Stop {
    pub code: &'static str,
    pub reason: String,
    pub at: Timestamp,
}

impl Stop {
    pub(super) fn new(code: &'static str, reason: &str) -> Self {
        Self { code, reason: reason.to_owned(), at: Timestamp::now() }
    }
}

#[derive(Clone, Debug)]
pub struct Task {
    pub id: String,
    pub arn: String,
    pub definition_arn: String,
    /// This is the body of the RunTask request.
    pub request: Arc<Value>,
    pub started_by: Option<String>,
    pub group: String,
    pub capacity_provider: String,
    /// One vCPU is 1,024 of these units.
    pub cpu: u32,
    pub memory_mib: u32,
    pub status: Status,
    /// The container was given these variables. There are none until it starts.
    pub environment: BTreeMap<String, String>,
    pub exit_code: Option<i32>,
    pub stop: Option<Stop>,
    /// Each StopTask call adds its reason.
    pub stop_task_reasons: Vec<String>,
    pub created_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub stopped_at: Option<Timestamp>,
    pub(super) number: u64,
    pub(super) version: u64,
    pub(super) launch: Arc<Launch>,
    pub(super) ended: Option<Instant>,
    cluster_arn: String,
    visible_from: Instant,
    sigterm: watch::Sender<bool>,
}

pub fn arn_of(cluster_arn: &str, id_or_arn: &str) -> String {
    if id_or_arn.starts_with("arn:") {
        return id_or_arn.to_owned();
    }
    let cluster = cluster_arn.rsplit('/').next().unwrap_or_default();
    full_arn("task", &format!("{cluster}/{id_or_arn}"))
}

impl Task {
    pub(super) fn new(number: u64, launch: Arc<Launch>, request: Arc<Value>, settings: &Settings) -> Self {
        let id = unique_id().replace('-', "");
        let cluster_arn = cluster_arn(&settings.cluster);
        Self {
            arn: arn_of(&cluster_arn, &id),
            id,
            definition_arn: launch.definition.arn.clone(),
            request,
            started_by: launch.started_by.clone(),
            group: launch.group.clone(),
            capacity_provider: launch.capacity_provider.clone(),
            cpu: launch.size.cpu,
            memory_mib: launch.size.memory_mib,
            status: Status::Provisioning,
            environment: BTreeMap::new(),
            exit_code: None,
            stop: None,
            stop_task_reasons: Vec::new(),
            created_at: Timestamp::now(),
            started_at: None,
            stopped_at: None,
            number,
            version: 0,
            launch,
            ended: None,
            cluster_arn,
            visible_from: Instant::now() + settings.visibility_delay,
            sigterm: watch::Sender::new(false),
        }
    }

    pub(super) fn is_visible(&self) -> bool {
        Instant::now() >= self.visible_from
    }

    pub(super) fn desired_status(&self) -> &'static str {
        if self.stop.is_some() { "STOPPED" } else { "RUNNING" }
    }

    pub(super) fn stop_signal(&self) -> StopSignal {
        StopSignal(self.sigterm.subscribe())
    }

    pub(super) fn begin_stopping(&mut self, stop: Stop) {
        self.stop.get_or_insert(stop);
        self.sigterm.send_replace(true);
    }

    /// Describe the task as the API does. Stopping a task deletes its tags.
    pub(super) fn describe(&self, with_tags: bool) -> Value {
        let mut task = self.fields(epoch_seconds);
        let tags = self.request.get("tags").filter(|_| with_tags && self.stop.is_none());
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
        let strategy = self.request.get("capacityProviderStrategy");
        let stop = self.stop.as_ref();
        without_nulls(json!({
            "taskArn": self.arn,
            "clusterArn": self.cluster_arn,
            "taskDefinitionArn": self.definition_arn,
            "availabilityZone": format!("{REGION}a"),
            "launchType": if on_fargate { ON_DEMAND } else { "MANAGED_INSTANCES" },
            "capacityProviderName": strategy.map(|_| &self.capacity_provider),
            "platformVersion": on_fargate.then_some("1.4.0"),
            "cpu": self.cpu.to_string(),
            "memory": self.memory_mib.to_string(),
            "ephemeralStorage": { "sizeInGiB": self.launch.size.storage_gib },
            "group": self.group,
            "startedBy": self.started_by,
            "overrides": self.request.get("overrides").cloned()
                .unwrap_or_else(|| json!({ "containerOverrides": no_overrides() })),
            "containers": containers.iter().map(|container| self.container(container)).collect::<Value>(),
            "version": self.version,
            "lastStatus": self.status,
            "desiredStatus": self.desired_status(),
            "stopCode": stop.map(|stop| stop.code),
            "stoppedReason": stop.map(|stop| &stop.reason),
            "createdAt": time(self.created_at),
            "pullStartedAt": self.started_at.map(|_| time(self.created_at)),
            "pullStoppedAt": self.started_at.map(time),
            "startedAt": self.started_at.map(time),
            "stoppingAt": stop.map(|stop| time(stop.at)),
            "stoppedAt": self.stopped_at.map(time),
        }))
    }

    /// Containers that are not essential are shown as having succeeded before the task started.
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
