//! Small helpers for text that people read.

use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::time::hours;

/// Returns at most `limit` characters of `text`, followed by an ellipsis if something was cut.
pub fn truncated(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Formats a duration in its two largest units, such as `45s`, `3m 20s` or `2h 5m`.
pub fn span(duration: Duration) -> String {
    let exact = humantime::format_duration(Duration::from_secs(duration.as_secs())).to_string();
    exact.split(' ').take(2).collect::<Vec<_>>().join(" ").replace("days", "d").replace("day", "d")
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("give a time of at most 365d with its unit, such as 90s, 5m or 6h")]
pub struct InvalidSpan;

/// Reads `90s` or `1h 30m` in any letter case, so that `5M` is not five months.
/// The result is short enough to add to any clock's time.
pub fn parse_span(text: &str) -> Result<Duration, InvalidSpan> {
    // humantime panics on a sum at the edge of 64 bits of seconds, which this few digits cannot reach.
    const MAX_DIGITS: usize = 11;
    if text.bytes().filter(u8::is_ascii_digit).count() > MAX_DIGITS {
        return Err(InvalidSpan);
    }
    let duration = humantime::parse_duration(&text.trim().to_lowercase()).ok();
    duration.filter(|duration| *duration <= hours(365 * 24)).ok_or(InvalidSpan)
}

/// Returns the candidate that `word` is most likely a misspelling of, if any is close.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let tolerance = (word.chars().count() / 4).clamp(1, 3);
    candidates
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(&word, &candidate.to_lowercase()), candidate))
        .filter(|(distance, _)| *distance <= tolerance)
        .min()
        .map(|(_, candidate)| candidate)
}

/// Returns the first `bytes` bytes of the SHA-256 of `text`, in hex.
pub fn fingerprint(text: impl AsRef<[u8]>, bytes: usize) -> String {
    hex::encode(&Sha256::digest(text)[..bytes])
}

/// Returns a hash that stands for `text` in stored data, in a fixed size. Its 48 bits survive any reader of JSON
/// numbers.
pub fn stable_hash(text: &str) -> u64 {
    Sha256::digest(text)[..6].iter().fold(0, |hash, byte| hash << 8 | u64::from(*byte))
}

/// Formats a number with its noun, such as `1 job` or `3 jobs`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
