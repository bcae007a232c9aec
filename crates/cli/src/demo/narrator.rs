//! Prints the demo's text and, on a terminal, its progress bar.

use std::cell::Cell;
use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use anyhow::Result;
use console::style;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::setup::{Demo, Tally};
use crate::terminal::paragraph;

/// After this long the demo waits for nothing more, and shows the tally as it is.
const PATIENCE: Duration = Duration::from_secs(90);

pub struct Narrator<'a> {
    demo: &'a Demo,
    bar: ProgressBar,
    chapters: Cell<u32>,
    started: Instant,
}

impl<'a> Narrator<'a> {
    pub fn new(demo: &'a Demo, jobs: usize) -> Self {
        let look = ProgressStyle::with_template("\n   {bar:24.green/dim} {pos}/{len} done{wide_msg}");
        let bar = ProgressBar::with_draw_target(Some(jobs as u64), ProgressDrawTarget::stdout())
            .with_style(look.expect("a valid template"))
            .with_finish(ProgressFinish::AndClear);
        Self { demo, bar, chapters: Cell::new(0), started: Instant::now() }
    }

    pub fn say(&self, text: &str) -> Result<()> {
        self.print(&paragraph("", text))
    }

    pub fn chapter(&self, title: &str) -> Result<()> {
        self.chapters.update(|number| number + 1);
        self.print(&format!("\n{}", style(paragraph(&format!("{}. ", self.chapters.get()), title)).bold()))
    }

    pub fn line(&self, text: &str) -> Result<()> {
        self.print(&paragraph("   ", text))
    }

    /// Clears the progress bar and prints a command's own output, unwrapped.
    pub fn quote(&self, output: &str) -> Result<()> {
        self.bar.finish_and_clear();
        self.print(output)
    }

    pub fn conclude(&self, text: &str) -> Result<()> {
        self.quote(&format!("\n{}", paragraph("", text)))
    }

    pub fn show_progress(&self) -> Result<Tally> {
        let tally @ Tally { queued, running, live_tasks, .. } = self.demo.tally()?;
        self.bar.set_position(tally.succeeded as u64);
        self.bar.set_message(format!(", {running} running, {queued} queued; tasks: {live_tasks}"));
        Ok(tally)
    }

    pub async fn wait_until(&self, condition: impl Fn(&Tally) -> bool) -> Result<Tally> {
        loop {
            let tally = self.show_progress()?;
            if condition(&tally) || self.started.elapsed() > PATIENCE {
                return Ok(tally);
            }
            tokio::time::sleep(Duration::from_millis(80)).await;
        }
    }

    fn print(&self, text: &str) -> Result<()> {
        Ok(self.bar.suspend(|| writeln!(stdout(), "{text}"))?)
    }
}
