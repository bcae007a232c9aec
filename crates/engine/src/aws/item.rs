//! Records as DynamoDB items. `docs/architecture.md` describes the format.

use std::collections::HashMap;
use std::time::Duration;

use aws_sdk_dynamodb::types::AttributeValue;
use muster_core::facts::{Item, Place, Record, Stored};
use muster_core::time::{Time, hours};

pub type Attributes = HashMap<String, AttributeValue>;

const FORMAT: u32 = 1;

/// Long enough for a weekly report, and short enough for a partition's 10 GB.
const KEEP_CLOSED: Duration = hours(8 * 24);
/// Longer than GitHub lets a run last.
const KEEP_LIVE: Duration = hours(40 * 24);

pub fn text(value: impl Into<String>) -> AttributeValue {
    AttributeValue::S(value.into())
}

pub fn number(value: impl ToString) -> AttributeValue {
    AttributeValue::N(value.to_string())
}

pub fn read_number<T: std::str::FromStr>(attributes: &Attributes, name: &str) -> Option<T> {
    attributes.get(name)?.as_n().ok()?.parse().ok()
}

pub fn key(forge: &str, key: &str) -> Attributes {
    [("pk".into(), text(forge)), ("sk".into(), text(key))].into()
}

/// Everything but the key and the version.
pub fn encode(record: &Record, written_at: Time) -> Result<Attributes, serde_dynamo::Error> {
    let mut attributes: Attributes = serde_dynamo::to_item(record)?;
    attributes.insert("format".into(), number(FORMAT));
    attributes.insert("kind".into(), text(record.kind()));
    attributes.insert("written_at".into(), number(written_at.0));
    if let Some(place) = record.place(written_at) {
        attributes.insert("shelf".into(), text(place.to_string()));
        // A pause must outlast any TTL.
        if !matches!(record, Record::Switches(_)) {
            let keep = if matches!(place, Place::Live(_)) { KEEP_LIVE } else { KEEP_CLOSED };
            attributes.insert("expires".into(), number((written_at + keep).epoch_seconds()));
        }
    }
    Ok(attributes)
}

pub fn decode(attributes: Attributes) -> Result<Item, String> {
    let string =
        |name: &str| attributes.get(name).and_then(|value| value.as_s().ok()).cloned().unwrap_or_default();
    let (key, kind) = (string("sk"), string("kind"));
    let (Some(FORMAT), Some(version), Some(written_at)) = (
        read_number(&attributes, "format"),
        read_number(&attributes, "version"),
        read_number(&attributes, "written_at"),
    ) else {
        return Err(format!(
            "item {key} is not in format {FORMAT}; if a newer Muster wrote it, deploy that version again"
        ));
    };
    let fields = serde_dynamo::Deserializer::from_attribute_value(AttributeValue::M(attributes).into());
    let value = Record::read(&kind, fields).map_err(|error| format!("item {key} cannot be read: {error}"))?;
    Ok(Stored { version, written_at: Time(written_at), value })
}
