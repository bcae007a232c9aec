//! Reads single values of the config, in the spellings that people use.

use std::str::FromStr;
use std::time::Duration;

use serde::de::{DeserializeOwned, Error, IntoDeserializer};
use serde::{Deserialize, Deserializer};
use toml::Spanned;
use toml::de::DeValue;

use crate::model::size::{parse_cpu, parse_mib};
use crate::text::parse_span;

/// Turns numbers, booleans and times into the text that they were typed as, so that `PYTHON = 3.10` is not 3.1.
pub fn keep_as_typed<'a>(value: &mut Spanned<DeValue<'a>>, source: &'a str) {
    let typed = value.span();
    match value.get_mut() {
        DeValue::Table(table) => table.iter_mut().for_each(|(_, value)| keep_as_typed(value, source)),
        DeValue::Array(array) => array.iter_mut().for_each(|value| keep_as_typed(value, source)),
        DeValue::String(_) => {}
        other => *other = DeValue::String(source[typed].into()),
    }
}

fn scalar<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    text_of(toml::Value::deserialize(deserializer)?)
}

fn text_of<E: Error>(value: toml::Value) -> Result<String, E> {
    match value {
        toml::Value::String(text) => Ok(text),
        _ => Err(E::custom("expected a single value")),
    }
}

fn parsed<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    example: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<T, D::Error> {
    let text = scalar(deserializer)?;
    // TOML lets digits be grouped, as in 1_000.
    parse(&text.trim().replace('_', ""))
        .ok_or_else(|| D::Error::custom(format!("cannot read {text:?}; write it like {example}")))
}

/// Reads the name of an enum's variant, in any letter case.
pub fn word<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
    T::deserialize(scalar(deserializer)?.trim().to_lowercase().into_deserializer())
}

pub fn some_word<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    word(deserializer).map(Some)
}

/// Reads a list of strings, or one string as a list of one.
pub fn list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let values = match toml::Value::deserialize(deserializer)? {
        toml::Value::Array(values) => values,
        single => vec![single],
    };
    values.into_iter().map(|value| Ok(text_of(value)?.trim().to_owned())).collect()
}

pub fn some_list<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    list(deserializer).map(Some)
}

pub fn some_flag<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<bool>, D::Error> {
    flag(deserializer).map(Some)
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
    // A bare 4 is more likely a mistake than 4 MiB.
    parsed(deserializer, "\"4GB\", or 4096 for MiB", |text| parse_mib(text, 1).filter(|mib| *mib >= 256))
        .map(Some)
}

pub fn disk<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u32>, D::Error> {
    parsed(deserializer, "\"100GB\"", |text| Some(parse_mib(text, 1024)?.div_ceil(1024))).map(Some)
}

pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let parse = |text: &str| parse_span(text).ok();
    parsed(deserializer, "\"90s\", \"5m\" or \"6h\", with its unit", parse).map(Some)
}
