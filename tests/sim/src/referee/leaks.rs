//! Checks promise P5, that no task, registration, credential, report, image or live record outlasts its use.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use muster_core::config::Pool;
use muster_core::model::records::Record;
use muster_core::model::runner::Purpose;
use muster_core::time::Time;
use muster_sandbox::forge::{RunStatus, Scope};
use muster_sandbox::images::Status;

use super::excuses::Duty;
use super::{Promise, ROUND, breach, just_passed};
use crate::ecs::SimTask;
use crate::images::SimImage;
use crate::microvms::live_vms_of;
use crate::world::State;

/// A registration with no record is found only by the scan's half-hourly rotation, so it gets two rotations.
const DEADLINES_FOR_A_REGISTRATION: u32 = 6;

/// For each unneeded resource, how long it has been kept while it could have been removed.
pub(super) type Ages = BTreeMap<String, Duration>;

struct Unneeded {
    what: String,
    duty: Duty,
    /// Whether a fault of the repository keeps Muster from removing the resource.
    out_of_reach: bool,
}

pub(super) fn judge(state: &mut State) {
    let before = std::mem::take(&mut state.referee.leaks);
    for Unneeded { what, duty, out_of_reach } in unneeded_resources(state) {
        let mut kept = before.get(&what).copied().unwrap_or_default();
        if !out_of_reach && !duty.is_excused(&state.conditions) {
            kept += ROUND;
            let deadlines = if duty == Duty::Deregister { DEADLINES_FOR_A_REGISTRATION } else { 1 };
            if just_passed(kept, state.conditions.deadline * deadlines) {
                breach(state, Promise::Leaked, format!("{what} for {kept:?}"));
            }
        }
        state.referee.leaks.insert(what, kept);
    }
}

fn unneeded_resources(state: &State) -> Vec<Unneeded> {
    let tasks: HashMap<_, _> = state.cluster.live().map(|task| (task.runner.name.as_str(), task)).collect();
    let mut unneeded: Vec<_> = state.cluster.live().filter_map(|task| unneeded_task(state, task)).collect();
    for site in &state.sites {
        let ours = site.forge.runners().filter(|runner| site.is_ours(&runner.name));
        for runner in ours.filter(|runner| !tasks.contains_key(runner.name.as_str())) {
            let out_of_reach = matches!(runner.scope, Scope::Repo(repo) if !site.can_manage_runners(repo));
            let what = format!("registration {}", runner.name);
            unneeded.push(Unneeded { what, duty: Duty::Deregister, out_of_reach });
        }
    }
    for key in state.bucket.keys() {
        let task =
            tasks.get(key.rsplit('/').next().and_then(|file| file.split(['.', '~']).next()).unwrap_or(key));
        let (kind, duty) = match key.split('/').next() {
            Some("credentials") if task.is_none_or(|task| task.started_at.is_some()) => {
                ("credential", Duty::DeleteCredential)
            }
            Some("reports") if task.is_none() => ("report", Duty::DeleteReport),
            _ => continue,
        };
        unneeded.push(Unneeded { what: format!("{kind} {key}"), duty, out_of_reach: false });
    }
    unneeded.extend(unneeded_images(state));
    unneeded
}

/// A pool needs its newest good image and any that is being built. A VM needs the one that it runs on.
fn unneeded_images(state: &State) -> impl Iterator<Item = Unneeded> {
    let images = &state.images.all;
    let is_needed = |name: &str, image: &SimImage| {
        let good =
            images.values().filter(|other| other.details == image.details && other.status == Status::Created);
        let is_current = state.config.pools.get(&image.details).is_some_and(Pool::is_microvm)
            && good.map(|other| other.created_at).max() == Some(image.created_at);
        is_current || image.status == Status::Creating || live_vms_of(state, name).next().is_some()
    };
    let unneeded = images.iter().filter(move |(name, image)| !is_needed(name, image));
    unneeded.map(|(name, _)| Unneeded {
        what: format!("image {name}"),
        duty: Duty::DeleteImage,
        out_of_reach: false,
    })
}

fn unneeded_task(state: &State, task: &SimTask) -> Option<Unneeded> {
    let now = state.clock.now();
    let limits = task.runner.limits;
    let (is_unneeded, duty) = match (task.job, task.started_at) {
        (Some(_), _) => (!state.has_running_job(task), Duty::StopStartedTask),
        (None, Some(started_at)) => {
            (now > Time::from(started_at) + limits.idle_backstop(), Duty::StopStartedTask)
        }
        (None, None) => (now > task.launched_at + limits.boot(), Duty::StopPendingTask),
    };
    let (is_unneeded, duty) = match &task.vm {
        Some(vm) => (is_unneeded || vm.has_reported_its_end, Duty::TerminateVm),
        None => (is_unneeded, duty),
    };
    is_unneeded.then(|| Unneeded { what: format!("task {}", task.runner.name), duty, out_of_reach: false })
}

/// Lists the resources that remain although no work is left. Warm runners may remain.
pub(super) fn leftovers(state: &State) -> Vec<String> {
    let in_reach = unneeded_resources(state).into_iter().filter(|unneeded| !unneeded.out_of_reach);
    let mut left: Vec<_> = in_reach.map(|unneeded| unneeded.what).collect();
    let tasks =
        state.cluster.live().filter(|task| task.job.is_some() || task.runner.purpose != Purpose::Warm);
    left.extend(tasks.map(|task| format!("task {}", task.runner.name)));
    for site in &state.sites {
        for item in state.table[&site.name].live() {
            let outdated = match &item.value {
                Record::Job(record) => site.forge.job(record.id).is_none_or(|job| {
                    job.state.conclusion().is_some()
                        || site.forge.run(job.run).is_none_or(|run| run.status == RunStatus::Completed)
                }),
                Record::Runner(runner) => state.cluster.live().all(|task| task.runner.name != runner.name),
                _ => false,
            };
            left.extend(outdated.then(|| format!("live record {}", item.key())));
        }
    }
    left
}
