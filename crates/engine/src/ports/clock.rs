//! The time, real or virtual.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use muster_core::time::Time;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug)]
pub enum Clock {
    System,
    /// Follows Tokio's clock, which a test can pause and advance.
    Virtual {
        /// The time at `started`, in milliseconds. Copies of the clock share it, so that a step reaches them all.
        origin: &'static AtomicI64,
        started: Instant,
    },
}

impl Clock {
    pub fn starting_at(origin: Time) -> Self {
        Self::Virtual { origin: Box::leak(Box::new(AtomicI64::new(origin.0))), started: Instant::now() }
    }

    /// Sets a virtual clock and its copies forward or back. As on a real machine, sleeps under way do not notice.
    pub fn step(self, by: jiff::SignedDuration) {
        if let Self::Virtual { origin, .. } = self {
            origin.fetch_add(by.as_millis() as i64, Relaxed);
        }
    }

    pub fn now(self) -> Time {
        match self {
            Self::System => jiff::Timestamp::now().into(),
            Self::Virtual { origin, started } => Time(origin.load(Relaxed)) + started.elapsed(),
        }
    }

    pub async fn sleep_until(self, time: Time) {
        tokio::time::sleep(time.since(self.now())).await;
    }
}
