//! What DynamoDB lets one partition take: 1,000 write units a second, in items of at most 400 KB.

use muster_core::model::records::Record;
use muster_core::time::Time;

const WRITE_UNITS_PER_SECOND: usize = 1000;
const WRITE_UNIT: usize = 1024;
const MAX_ITEM: usize = 400 * 1024;

/// Why DynamoDB did not look at a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rejection {
    Throttled,
    TooLarge,
}

#[derive(Default)]
pub(crate) struct WriteCapacity {
    second: i64,
    used: usize,
}

impl WriteCapacity {
    /// A write whose condition then fails has used its units too.
    pub fn spend(&mut self, bytes: usize, now: Time) -> Result<(), Rejection> {
        if bytes > MAX_ITEM {
            return Err(Rejection::TooLarge);
        }
        if self.second != now.epoch_seconds() {
            *self = Self { second: now.epoch_seconds(), used: 0 };
        }
        let units = bytes.div_ceil(WRITE_UNIT).max(1);
        if self.used + units > WRITE_UNITS_PER_SECOND {
            return Err(Rejection::Throttled);
        }
        self.used += units;
        Ok(())
    }
}

/// Returns the length of the record's JSON, which is a little more than DynamoDB counts.
pub(crate) fn size_of(record: &Record) -> usize {
    serde_json::to_vec(record).expect("a record can be written as JSON").len()
}
