//! Jobs, waits, minutes and cost, by repository and by pool.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

/// What a report needs of the records that were last written in some span of time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// The jobs, by the name of the runner that took each.
    pub jobs: HashMap<String, JobUsage>,
    /// The tasks, by the name of their runner.
    pub tasks: HashMap<String, TaskUsage>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobUsage {
    pub repo: String,
    pub pool: String,
    /// The wait is `None` if the job had already started when Muster first heard of it.
    pub wait_seconds: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskUsage {
    pub scope: String,
    pub pool: String,
    pub minutes: f64,
    pub cost: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Line {
    pub name: String,
    pub jobs: usize,
    pub wait_p50_seconds: Option<f64>,
    pub wait_p95_seconds: Option<f64>,
    pub minutes: f64,
    pub cost: f64,
}

/// Each list of lines is in order of cost, highest first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub total: Line,
    pub repositories: Vec<Line>,
    pub pools: Vec<Line>,
}

impl Usage {
    pub fn extend(&mut self, later: Self) {
        self.jobs.extend(later.jobs);
        self.tasks.extend(later.tasks);
    }

    pub fn report(&self) -> Report {
        let total = self.lines(|_, _| "total").pop();
        Report {
            total: total.unwrap_or_else(|| Line { name: "total".into(), ..Line::default() }),
            repositories: self.lines(|repo, _| repo),
            pools: self.lines(|_, pool| pool),
        }
    }

    /// A task counts toward the repository whose job it took or, if it took none, toward its scope.
    fn lines<'a>(&'a self, name: impl Fn(&'a str, &'a str) -> &'a str) -> Vec<Line> {
        let mut groups: BTreeMap<&str, (Line, Vec<f64>)> = BTreeMap::new();
        for (runner, job) in &self.jobs {
            let pool = self.tasks.get(runner).map_or(&job.pool, |task| &task.pool);
            let (line, waits) = groups.entry(name(&job.repo, pool)).or_default();
            line.jobs += 1;
            waits.extend(job.wait_seconds);
        }
        for (runner, task) in &self.tasks {
            let repo = self.jobs.get(runner).map_or(&task.scope, |job| &job.repo);
            let (line, _) = groups.entry(name(repo, &task.pool)).or_default();
            line.minutes += task.minutes;
            line.cost += task.cost;
        }
        let mut lines: Vec<_> = groups
            .into_iter()
            .map(|(name, (line, mut waits))| {
                waits.sort_by(f64::total_cmp);
                let nearest_rank = |percent: usize| {
                    waits.get((waits.len() * percent).div_ceil(100).saturating_sub(1)).copied()
                };
                // The sums are rounded, since the order in which their terms were added is arbitrary.
                let minutes = (line.minutes * 100.0).round() / 100.0;
                let cost = (line.cost * 1e6).round() / 1e6;
                Line {
                    name: name.into(),
                    wait_p50_seconds: nearest_rank(50),
                    wait_p95_seconds: nearest_rank(95),
                    minutes,
                    cost,
                    ..line
                }
            })
            .collect();
        lines.sort_by(|one, other| other.cost.total_cmp(&one.cost));
        lines
    }
}
