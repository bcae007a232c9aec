//! Carries the bucket's events to the reconciler, as EventBridge does for those that the stack's rule matches.

use std::sync::Arc;

use serde_json::Value;
use tokio::sync::mpsc::UnboundedReceiver;

use super::Functions;

pub async fn forward(mut events: UnboundedReceiver<Value>, pattern: Value, functions: Arc<Functions>) {
    while let Some(event) = events.recv().await {
        if matches(&pattern, &event) {
            functions.object_created(event);
        }
    }
}

/// Only the syntax that the template uses is supported, and any other causes a panic.
fn matches(pattern: &Value, event: &Value) -> bool {
    match pattern {
        Value::Array(choices) => choices.iter().any(|choice| matches_choice(choice, event)),
        fields => fields.as_object().unwrap().iter().all(|(name, pattern)| matches(pattern, &event[name])),
    }
}

fn matches_choice(choice: &Value, value: &Value) -> bool {
    if let Some(prefix) = choice["prefix"].as_str() {
        return value.as_str().is_some_and(|text| text.starts_with(prefix));
    }
    if choice["numeric"][0] == ">" {
        return value.as_f64() > choice["numeric"][1].as_f64();
    }
    assert!(choice.is_string(), "{choice} is not modelled");
    choice == value
}
