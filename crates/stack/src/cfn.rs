//! The few pieces of CloudFormation's language that the stack uses.

use muster_core::config::Pool;
use serde_json::{Map, Value, json};

#[derive(Default)]
pub struct Template {
    pub resources: Map<String, Value>,
    pub outputs: Map<String, Value>,
}

impl Template {
    /// Adds a resource and returns it, so that the caller can set attributes such as `DependsOn`.
    pub fn add(&mut self, id: &str, kind: &str, properties: Value) -> &mut Value {
        let resource = json!({"Type": kind, "Properties": properties});
        self.resources.entry(id).or_insert(resource)
    }

    pub fn output(&mut self, id: &str, description: &str, value: Value) {
        self.outputs.insert(id.into(), json!({"Description": description, "Value": value}));
    }

    pub fn add_log_group(&mut self, id: &str, name: &str, retention_days: u32) {
        let name = sub(format!("/muster/${{AWS::StackName}}/{name}"));
        self.add(id, "AWS::Logs::LogGroup", json!({"LogGroupName": name, "RetentionInDays": retention_days}));
    }
}

/// Returns the logical id of one of a pool's resources, such as `PoolLinuxTask`.
pub fn pool_id(pool: &Pool, resource: &str) -> String {
    format!("Pool{}{}{resource}", pool.name[..1].to_ascii_uppercase(), pool.name[1..].replace(['-', '_'], ""))
}

pub fn reference(id: &str) -> Value {
    json!({"Ref": id})
}

pub fn arn(id: &str) -> Value {
    json!({"Fn::GetAtt": [id, "Arn"]})
}

/// Builds an `Fn::Sub`. Never pass it a user's free text, because any `${..}` in the text would be substituted.
pub fn sub(text: impl Into<String>) -> Value {
    json!({"Fn::Sub": text.into()})
}

pub fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().filter(|item| !item.is_null()).map(without_nulls).collect(),
        other => other,
    }
}
