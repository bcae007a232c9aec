//! Muster's JSON logs, kept apart for each test.

use std::io::{self, Write};
use std::sync::{Arc, LazyLock, Mutex};

use serde_json::Value;
use tracing::{Dispatch, Level};

use super::lock;

const LINES_SHOWN: usize = 150;

#[derive(Clone, Default)]
pub struct Capture(Arc<Mutex<Vec<u8>>>);

impl Capture {
    /// Runs `work` with the functions' own subscriber, which writes to this log.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        // With only one subscriber, `tracing` lets a thread that has none disable a log line for all threads.
        static SECOND: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(tracing_subscriber::registry()));
        LazyLock::force(&SECOND);
        let capture = self.clone();
        let subscriber = muster_engine::logging::subscriber_at(Level::DEBUG, move || capture.clone());
        tracing::subscriber::with_default(subscriber, work)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&lock(&self.0)).into_owned()
    }
}

impl Write for Capture {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        lock(&self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn with_message(log: &str, message: &str) -> Vec<Value> {
    let lines = log.lines().filter(|line| line.contains(message));
    let lines = lines.filter_map(|line| serde_json::from_str::<Value>(line).ok());
    lines.filter(|line| line["message"] == message).collect()
}

pub fn show_if_failing(log: impl FnOnce() -> String) {
    if std::thread::panicking() {
        let log = log();
        let lines: Vec<_> = log.lines().collect();
        eprintln!("Muster's log ends:\n{}", lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n"));
    }
}
