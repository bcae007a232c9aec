//! Records as DynamoDB items. `docs/formats.md` describes the format.

use std::collections::HashMap;
use std::time::Duration;

use aws_sdk_dynamodb::types::AttributeValue;
use muster_core::model::health::Unreadable;
use muster_core::model::records::{FORMAT, Item, Place, Record, Stored};
use muster_core::text::truncated;
use muster_core::time::{Time, hours};

pub type Attributes = HashMap<String, AttributeValue>;

/// A closed record is kept for this time, which is long enough for a weekly report and short enough to keep a
/// partition within its 10 GB.
const KEEP_CLOSED: Duration = hours(8 * 24);
/// A live record is kept for this time, which is longer than GitHub lets a run last.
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

/// Returns all the attributes of the record's item except the key and the version.
pub fn encode(record: &Record, written_at: Time) -> Result<Attributes, serde_dynamo::Error> {
    let mut attributes: Attributes = serde_dynamo::to_item(record)?;
    attributes.insert("format".into(), number(FORMAT));
    attributes.insert("kind".into(), text(record.kind()));
    attributes.insert("written_at".into(), number(written_at.0));
    if let Some(place) = record.place(written_at) {
        attributes.insert("shelf".into(), text(place.to_string()));
        // A pause must outlast any TTL.
        if !matches!(record, Record::PauseState(_)) {
            let keep = if matches!(place, Place::Live(_)) { KEEP_LIVE } else { KEEP_CLOSED };
            attributes.insert("expires".into(), number((written_at + keep).epoch_seconds()));
        }
    }
    Ok(attributes)
}

/// Decodes an item. One that cannot be read becomes an `Unreadable` record, because an error would stop every read of
/// its forge's records.
pub fn decode(attributes: Attributes) -> Item {
    let string = |name: &str| attributes.get(name).and_then(|value| value.as_s().ok()).cloned();
    let key = string("sk").unwrap_or_default();
    let kind = string("kind").unwrap_or_default();
    let pool = string("pool");
    let live = string("shelf").is_some_and(|shelf| shelf.starts_with("live#"));
    let format = read_number(&attributes, "format").unwrap_or(0);
    let version = read_number(&attributes, "version").unwrap_or(0);
    let written_at = Time(read_number(&attributes, "written_at").unwrap_or(0));
    let fields = serde_dynamo::Deserializer::from_attribute_value(AttributeValue::M(attributes).into());
    let value = Record::read_format(format, &kind, fields).unwrap_or_else(|error| {
        Unreadable { key, error: truncated(&error.to_string(), 200), live, pool }.into()
    });
    Stored { version, written_at, value }
}
