//! CloudWatch's format for metrics, and the address of a task's log in its console.

use muster_core::time::Time;
use muster_engine::metrics::Metrics;
use muster_engine::microvm::VmTaskId;
use muster_engine::ports::compute::{TaskLogs, short_id};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use crate::ecs::CONTAINER;

/// Returns the metrics as one line of CloudWatch's embedded metric format.
pub fn metrics_line(metrics: &Metrics, stack: &str, now: Time) -> Value {
    let mut line = json!(metrics);
    let unit = |name: &str| if name.ends_with("Seconds") { "Seconds" } else { "Count" };
    let names = line.as_object().into_iter().flat_map(|values| values.keys());
    let definitions: Vec<_> = names.map(|name| json!({ "Name": name, "Unit": unit(name) })).collect();
    line["Stack"] = stack.into();
    let directive = json!({ "Namespace": "Muster", "Dimensions": [["Stack"]], "Metrics": definitions });
    line["_aws"] = json!({ "Timestamp": now, "CloudWatchMetrics": [directive] });
    line
}

/// The log group that the tasks write to.
#[derive(Debug)]
pub struct LogGroup {
    pub name: String,
    pub region: String,
}

/// Returns the name of a task's log stream. `id` is ECS's id of the task, or the runner's name for a MicroVM, whose
/// stream is named before the VM has an id.
pub fn task_stream(pool: &str, id: &str) -> String {
    format!("{pool}/{CONTAINER}/{id}")
}

impl TaskLogs for LogGroup {
    fn location(&self, pool: &str, task: &str) -> String {
        const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
        // The console encodes its fragment twice, and then writes `$` for `%`.
        let encode = |text: &str| utf8_percent_encode(text, RESERVED).to_string().replace('%', "$25");
        let Self { name, region } = self;
        let group = encode(name);
        let stream = encode(&task_stream(pool, VmTaskId::parse(task).map_or(short_id(task), |id| id.runner)));
        let console = format!("https://{region}.console.aws.amazon.com/cloudwatch/home?region={region}");
        format!("{console}#logsV2:log-groups/log-group/{group}/log-events/{stream}")
    }
}
