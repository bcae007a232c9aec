//! Single values, in the spellings that people use.

use std::str::FromStr;
use std::time::Duration;

use serde::de::{DeserializeOwned, Error, IntoDeserializer};
use serde::{Deserialize, Deserializer};

use crate::size::{parse_cpu, parse_mib};

/// A string, number or boolean, as text.
fn scalar<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    text_of(toml::Value::deserialize(deserializer)?)
}

fn text_of<E: Error>(value: toml::Value) -> Result<String, E> {
    match value {
        toml::Value::String(text) => Ok(text),
        toml::Value::Array(_) | toml::Value::Table(_) => Err(E::custom("expected a single value")),
        other => Ok(other.to_string()),
    }
}

fn parsed<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    example: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<T, D::Error> {
    let text = scalar(deserializer)?;
    parse(text.trim())
        .ok_or_else(|| D::Error::custom(format!("cannot read {text:?}; write it like {example}")))
}

/// One of an enum's words, in any letter case.
pub fn word<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
    T::deserialize(scalar(deserializer)?.trim().to_lowercase().into_deserializer())
}

/// A list of strings, or one string.
pub fn list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let values = match toml::Value::deserialize(deserializer)? {
        toml::Value::Array(values) => values,
        single => vec![single],
    };
    values.into_iter().map(|value| Ok(text_of(value)?.trim().to_owned())).collect()
}

/// Names with values, where a number or boolean stands for its text.
pub fn variables<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<std::collections::BTreeMap<String, String>, D::Error> {
    toml::Table::deserialize(deserializer)?
        .into_iter()
        .map(|(name, value)| Ok((name, text_of(value)?)))
        .collect()
}

pub fn flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    parsed(deserializer, "true or false", |text| text.to_lowercase().parse().ok())
}

pub fn number<'de, D: Deserializer<'de>, T: FromStr>(deserializer: D) -> Result<T, D::Error> {
    parsed(deserializer, "50, as a plain number", |text| text.parse().ok())
}

pub fn some_number<'de, D: Deserializer<'de>, T: FromStr>(deserializer: D) -> Result<Option<T>, D::Error> {
    number(deserializer).map(Some)
}

pub fn cpu<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    parsed(deserializer, "2 or 0.5", parse_cpu).map(Some)
}

pub fn memory<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    // A bare 4 is more likely a slip than 4 MiB.
    parsed(deserializer, "\"4GB\", or 4096 for MiB", |text| parse_mib(text, 1).filter(|mib| *mib >= 256))
        .map(Some)
}

pub fn disk<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    parsed(deserializer, "\"100GB\"", |text| Some(parse_mib(text, 1024)?.div_ceil(1024))).map(Some)
}

pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    // In lower case, so that "5M" is not five months.
    let parse = |text: &str| humantime::parse_duration(&text.to_lowercase()).ok();
    parsed(deserializer, "\"90s\", \"5m\" or \"6h\", with its unit", parse).map(Some)
}
