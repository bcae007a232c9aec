//! DynamoDB's limits on one partition, which are 1,000 write units a second and 400 KB an item.

use muster_core::model::records::Record;
use muster_core::time::Time;

const WRITE_UNITS_PER_SECOND: usize = 1000;
const WRITE_UNIT: usize = 1024;
const MAX_ITEM: usize = 400 * 1024;

/// The reason that DynamoDB rejected a write before checking its condition.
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
    /// Spends the units for a write. They stay spent even if the write's condition then fails.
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
