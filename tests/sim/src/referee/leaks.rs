//! P5: no task, registration, credential or live record outlasts its use.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use muster_core::model::records::Record;
use muster_core::model::runner::Purpose;
use muster_core::time::Time;
use muster_sandbox::forge::{RunStatus, Scope};

use super::excuses::Duty;
use super::{Promise, ROUND, just_passed};
use crate::ecs::SimTask;
use crate::world::State;

/// A registration that no record accounts for is found by the scan's half-hourly rotation, and gets two of those.
const DEADLINES_FOR_A_REGISTRATION: u32 = 6;

/// For each useless thing, how long it has been kept while it could have been removed.
pub(super) type Ages = BTreeMap<String, Duration>;

struct Useless {
    what: String,
    duty: Duty,
    /// A fault of its repository's own keeps Muster from it.
    out_of_reach: bool,
}

impl State {
    pub(super) fn judge_leaks(&mut self) {
        let before = std::mem::take(&mut self.referee.leaks);
        for Useless { what, duty, out_of_reach } in self.useless_things() {
            let mut kept = before.get(&what).copied().unwrap_or_default();
            if !out_of_reach && !self.outage_excuses(duty) {
                kept += ROUND;
                let deadlines = if duty == Duty::Deregister { DEADLINES_FOR_A_REGISTRATION } else { 1 };
                if just_passed(kept, self.conditions.deadline * deadlines) {
                    self.breach(Promise::Leaked, format!("{what} for {kept:?}"));
                }
            }
            self.referee.leaks.insert(what, kept);
        }
    }

    fn useless_things(&self) -> Vec<Useless> {
        let tasks: HashMap<_, _> =
            self.cluster.live().map(|task| (task.runner.name.as_str(), task)).collect();
        let mut useless: Vec<_> = self.cluster.live().filter_map(|task| self.useless_task(task)).collect();
        for (position, site) in self.sites.iter().enumerate() {
            let ours = site.forge.runners().filter(|runner| site.is_ours(&runner.name));
            for runner in ours.filter(|runner| !tasks.contains_key(runner.name.as_str())) {
                let out_of_reach =
                    matches!(runner.scope, Scope::Repo(repo) if !self.can_manage_runners(position, repo));
                useless.push(Useless {
                    what: format!("registration {}", runner.name),
                    duty: Duty::Deregister,
                    out_of_reach,
                });
            }
        }
        for key in self.bucket.keys() {
            if let Some((_, name)) = key.strip_suffix(".env").and_then(|key| key.rsplit_once('/'))
                && tasks.get(name).is_none_or(|task| task.ecs.started_at.is_some())
            {
                useless.push(Useless {
                    what: format!("credential {key}"),
                    duty: Duty::DeleteCredential,
                    out_of_reach: false,
                });
            }
        }
        useless
    }

    fn useless_task(&self, task: &SimTask) -> Option<Useless> {
        let now = self.clock.now();
        let limits = task.runner.limits;
        let (is_useless, duty) = match (task.job, task.ecs.started_at) {
            (Some(_), _) => (!self.has_running_job(task), Duty::StopStartedTask),
            (None, Some(started_at)) => {
                (now > Time::from(started_at) + limits.idle_backstop(), Duty::StopStartedTask)
            }
            (None, None) => (now > task.launched_at + limits.boot(), Duty::StopPendingTask),
        };
        is_useless.then(|| Useless { what: format!("task {}", task.runner.name), duty, out_of_reach: false })
    }

    /// What a world at rest does not have. It may have warm runners.
    pub(super) fn leftovers(&self) -> Vec<String> {
        let in_reach = self.useless_things().into_iter().filter(|useless| !useless.out_of_reach);
        let mut left: Vec<_> = in_reach.map(|useless| useless.what).collect();
        let tasks =
            self.cluster.live().filter(|task| task.job.is_some() || task.runner.purpose != Purpose::Warm);
        left.extend(tasks.map(|task| format!("task {}", task.runner.name)));
        for site in &self.sites {
            for item in self.table[&site.name].live() {
                let outdated = match &item.value {
                    Record::Job(record) => site.forge.job(record.id).is_none_or(|job| {
                        job.state.conclusion().is_some()
                            || site.forge.run(job.run).is_none_or(|run| run.status == RunStatus::Completed)
                    }),
                    Record::Runner(runner) => self.cluster.live().all(|task| task.runner.name != runner.name),
                    _ => false,
                };
                left.extend(outdated.then(|| format!("live record {}", item.key())));
            }
        }
        left
    }
}
