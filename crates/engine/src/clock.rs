//! The time, real or virtual.

use muster_core::time::Time;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug)]
pub enum Clock {
    System,
    /// Follows Tokio's clock, which a test can pause and advance.
    Virtual {
        origin: Time,
        started: Instant,
    },
}

impl Clock {
    pub fn starting_at(origin: Time) -> Self {
        Self::Virtual { origin, started: Instant::now() }
    }

    pub fn now(self) -> Time {
        match self {
            Self::System => jiff::Timestamp::now().into(),
            Self::Virtual { origin, started } => origin + started.elapsed(),
        }
    }

    pub async fn sleep_until(self, time: Time) {
        tokio::time::sleep(time.since(self.now())).await;
    }
}
