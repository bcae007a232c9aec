//! The names of runners, which tell Muster's own from everybody else's.

use crate::text::fingerprint;
use crate::time::Time;

/// Makes and recognises the names of one deployment's runners on one forge.
#[derive(Clone, Debug)]
pub struct RunnerNames {
    prefix: String,
}

impl RunnerNames {
    pub fn new(deployment: &str, forge: &str) -> Self {
        Self { prefix: format!("muster-{}-", fingerprint(format!("{deployment}\n{forge}"), 4)) }
    }

    /// Returns a runner's name. The time in it keeps names unique even if the table, and so the serial, starts again.
    pub fn name(&self, serial: u64, now: Time) -> String {
        format!("{}{:x}-{serial}", self.prefix, now.epoch_seconds())
    }

    /// Returns when the runner with this name was reserved, to the second.
    pub fn reserved_at(name: &str) -> Option<Time> {
        i64::from_str_radix(name.rsplit('-').nth(1)?, 16).ok().map(Time::from_epoch_seconds)
    }

    pub fn owns(&self, name: &str) -> bool {
        name.strip_prefix(&self.prefix).and_then(|rest| rest.split_once('-')).is_some_and(|(time, serial)| {
            u64::from_str_radix(time, 16).is_ok() && serial.parse::<u64>().is_ok()
        })
    }
}
