//! Samples, and the Markdown that shows them.

use std::fmt;
use std::time::Duration;

pub struct Table(Vec<String>);

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        Self(vec![format!("| {} |", headings.join(" | ")), "|---".repeat(headings.len()) + "|"])
    }

    pub fn row(&mut self, cells: &[&str]) {
        self.0.push(format!("| {} |", cells.join(" | ")));
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|line| writeln!(f, "{line}"))
    }
}

/// Returns the shortest time that `percent` of the samples do not exceed.
pub fn percentile(samples: &[Duration], percent: usize) -> Duration {
    *samples.to_vec().select_nth_unstable((samples.len() * percent).div_ceil(100) - 1).1
}

pub fn time(time: Duration) -> String {
    match time.as_secs_f64() * 1000.0 {
        ms @ ..1.0 => format!("{ms:.2} ms"),
        ms @ ..20.0 => format!("{ms:.1} ms"),
        ms @ ..1000.0 => format!("{ms:.0} ms"),
        ms => format!("{:.1} s", ms / 1000.0),
    }
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
