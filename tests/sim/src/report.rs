//! The outcome of a long run, and how it is printed.

use std::fmt;

use muster_sandbox::forge::{Call, Usage};

use crate::{Breach, Figures, LongRun, Promise, Samples, World};

/// The report lists at most this many breaches of each promise.
const BREACHES_SHOWN: usize = 10;

pub struct Report {
    pub run: LongRun,
    pub breaches: Vec<Breach>,
    pub figures: Figures,
    /// The counts of all calls to GitHub, and the number of its jobs that ran on Muster's runners.
    pub github: (Usage, usize),
}

impl Report {
    pub(crate) fn of(run: LongRun, breaches: Vec<Breach>, world: &World) -> Self {
        let github = world.forge("github", |github, _| {
            let runners = github.jobs().filter_map(|job| job.runner.as_ref());
            (github.usage(), runners.filter(|(_, name)| name.starts_with("muster-")).count())
        });
        Self { run, breaches, figures: world.figures(), github }
    }

    fn breaches_of(&self, promise: Promise) -> impl Iterator<Item = &Breach> {
        self.breaches.iter().filter(move |breach| breach.promise == promise)
    }

    fn write_calls(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (usage, jobs) = &self.github;
        writeln!(f, "GitHub calls for each of its {jobs} jobs (paid + free)")?;
        for (call, count) in usage.0.iter().filter(|(call, _)| !matches!(call, Call::App | Call::AccessToken))
        {
            let each = |count: u64| count as f64 / *jobs as f64;
            row(f, &format!("  {call:?}"), format!("{:.3} + {:.3}", each(count.paid), each(count.free)))?;
        }
        Ok(())
    }
}

fn row(f: &mut fmt::Formatter<'_>, name: &str, value: impl fmt::Display) -> fmt::Result {
    writeln!(f, "{name:<38}{value}")
}

fn spread(samples: &Samples) -> String {
    let [median, p99, most] = [0.5, 0.99, 1.0].map(|share| samples.within(share).as_secs_f64());
    format!("median {median:.1} s, p99 {p99:.1} s, most {most:.0} s, of {}", samples.count())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let LongRun { preset, seed, repos, hours, .. } = self.run;
        let figures = &self.figures;
        writeln!(f, "{preset:?}, seed {seed}, {repos} repositories, {hours} hours")?;
        for promise in Promise::ALL {
            row(f, &format!("{promise:?}"), self.breaches_of(promise).count())?;
        }
        row(f, "Jobs", figures.waits.count())?;
        row(f, "Runners per job", format!("{:.4}", figures.runners_per_job()))?;
        row(f, "Tasks that ran no job", format!("{:?}", figures.unused_tasks))?;
        row(f, "Launches that filled a pool", figures.launches_to_the_cap)?;
        row(f, "Billed task time", format!("{:.1} hours", figures.billed_time.as_secs_f64() / 3600.0))?;
        row(f, "Wait", spread(&figures.waits))?;
        row(f, "Wait in healthy repositories", spread(&figures.healthy_waits))?;
        row(f, "Wait under an ideal dispatcher", spread(&figures.boots))?;
        row(f, "Longest wait with room and no excuse", format!("{:?}", figures.longest_neglect))?;
        let Figures { invocations, deaths, timeouts, function_time, .. } = figures;
        let outcomes = format!("{deaths} died, {timeouts} timed out, {function_time:.0?} in all");
        row(f, "Invocations", format!("{invocations}: {outcomes}"))?;
        row(f, "Lost webhook found, active repository", spread(&figures.found_in_active_repos))?;
        row(f, "Lost webhook found, any repository", spread(&figures.found_in_any_repo))?;
        row(f, "Worst bound that a scan reported", format!("{:?}", figures.reported_bound))?;
        row(f, "Most paid reads in one hour", figures.most_paid_reads_in_an_hour)?;
        let refused = format!("{} reads, {} writes", figures.refused_reads, figures.refused_writes);
        row(f, "Refused by a rate limit", refused)?;
        row(f, "Throttled by DynamoDB", format!("{} writes", figures.throttled_writes))?;
        row(f, "The scan's memory", format!("{} KB", figures.scan_memory_bytes / 1000))?;
        self.write_calls(f)?;
        let mut shown =
            Promise::ALL.into_iter().flat_map(|promise| self.breaches_of(promise).take(BREACHES_SHOWN));
        shown.try_for_each(|breach| writeln!(f, "{breach}"))
    }
}
