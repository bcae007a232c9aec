//! CloudWatch's format for metrics, and the address of a task's log in its console.

use muster_core::time::Time;
use muster_engine::metrics::Metrics;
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

/// The name of the log group that the tasks write to.
#[derive(Debug)]
pub struct LogGroup(pub String);

impl TaskLogs for LogGroup {
    fn location(&self, pool: &str, task: &str) -> String {
        const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
        // The console encodes its fragment twice, and then writes `$` for `%`.
        let encode = |text: &str| utf8_percent_encode(text, RESERVED).to_string().replace('%', "$25");
        let region = task.split(':').nth(3).unwrap_or_default();
        let group = encode(&self.0);
        let stream = encode(&format!("{pool}/{CONTAINER}/{}", short_id(task)));
        let console = format!("https://{region}.console.aws.amazon.com/cloudwatch/home?region={region}");
        format!("{console}#logsV2:log-groups/log-group/{group}/log-events/{stream}")
    }
}
