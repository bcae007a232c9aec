//! Keeps the template's strings from changing type on their way through YAML.
//!
//! SAM uploads the template as YAML, and quotes only what its own parser would take for another type.
//! CloudFormation's parser takes more: `1e3` reaches a task as `1000.0`.

use serde_json::{Value, json};

/// Replaces each string that could change its type with a substitution that gives the same text.
pub fn protect_strings(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(protect_strings),
        Value::Array(items) => items.iter_mut().for_each(protect_strings),
        Value::String(text) if is_ambiguous(text) => {
            *value = json!({"Fn::Sub": [format!("{text}${{Nothing}}"), {"Nothing": ""}]});
        }
        _ => {}
    }
}

/// Whether some versions of YAML read `text` as a boolean or a number, and others as text.
/// What they all read as another type, such as `yes`, `3.10` or a date, is always quoted.
fn is_ambiguous(text: &str) -> bool {
    matches!(text, "y" | "Y" | "n" | "N") || (looks_like_number(text) && !is_plain_decimal(text))
}

fn looks_like_number(text: &str) -> bool {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let digits = unsigned.replace('_', "").to_ascii_lowercase();
    if let Some(digits) = ["0x", "0o", "0b"].iter().find_map(|prefix| digits.strip_prefix(prefix)) {
        return digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    }
    // YAML 1.1 lets an underscore stand wherever a digit may, even alone.
    let decimal = unsigned.replace('_', "0");
    decimal.contains(|c: char| c.is_ascii_digit()) && decimal.parse::<f64>().is_ok()
}

/// Whether `text` is a number such as `2048`, `-1` or `0.50`, with no exponent, no leading zero, and a digit on both
/// sides of any point.
fn is_plain_decimal(text: &str) -> bool {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "0"));
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    is_digits(whole) && is_digits(fraction) && (whole == "0" || !whole.starts_with('0'))
}
