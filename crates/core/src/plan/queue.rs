//! The queued jobs, and their one-to-one pairing with spare runners.

use std::time::Duration;

use foldhash::HashMap;

use super::fleet::{Fleet, Member};
use super::{Input, Plan, Wait};
use crate::config::ForgeKind;
use crate::job::{Job, JobState, Source};
use crate::repo::Scope;
use crate::route::{Refusal, Route, route};
use crate::runner::Runner;
use crate::time::{Time, hours};

/// GitHub fails a job that has been queued for a day, though its API can go on calling it queued.
const GITHUB_GIVES_UP: Duration = hours(25);

/// What a group of interchangeable jobs needs of a runner.
pub(super) struct Demand<'a> {
    pub route: Route<'a>,
    pub scope: Scope,
    pub labels: &'a [String],
    /// Oldest first.
    pub jobs: Vec<&'a Job>,
}

impl Demand<'_> {
    pub fn is_met_by(&self, runner: &Runner, forge: ForgeKind) -> bool {
        runner.scope == self.scope
            && self.labels.iter().all(|label| runner.labels.iter().any(|own| forge.same_label(own, label)))
    }
}

pub(super) struct Queue<'a> {
    pub demands: Vec<Demand<'a>>,
    /// Jobs that have no reason to wait yet, oldest first, each with the position of its demand.
    pub unpaired: Vec<(&'a Job, usize)>,
}

impl<'a> Queue<'a> {
    pub fn gather(input: Input<'a>, plan: &mut Plan) -> Self {
        let (mut demands, mut line, mut earliest) = (Vec::new(), Vec::new(), Time(i64::MAX));
        let mut routed: HashMap<_, Result<usize, Refusal>> = HashMap::default();
        let mut positions = HashMap::default();
        for job in input.facts.jobs.values().rev().filter(|job| job.state == JobState::Queued) {
            earliest = earliest.min(job.since);
            if input.forge.kind == ForgeKind::Github && input.now > job.since + GITHUB_GIVES_UP {
                plan.waits.push((job.id, Wait::Expired));
                continue;
            }
            let demand = routed.entry((&job.repo, job.public, &job.labels)).or_insert_with(|| {
                let route = route(input.config, input.forge, &job.repo, job.public, &job.labels)?;
                let scope = route.pool.scope_for(&job.repo);
                Ok(*positions.entry((&route.pool.name, scope.clone(), &job.labels)).or_insert_with(|| {
                    demands.push(Demand { route, scope, labels: &job.labels, jobs: Vec::new() });
                    demands.len() - 1
                }))
            });
            match demand {
                // A job that a scan found late does not go behind those that the forge made after it, which have higher ids.
                Ok(demand) if job.found_by == Source::Scan => line.push((earliest, &job.value, *demand)),
                Ok(demand) => line.push((job.since, &job.value, *demand)),
                Err(refusal) => plan.waits.push((job.id, Wait::Refused(refusal.clone()))),
            }
        }
        line.reverse();
        line.sort_by_key(|(since, ..)| *since);
        line.iter().for_each(|&(_, job, demand)| demands[demand].jobs.push(job));
        Self { demands, unpaired: line.into_iter().map(|(_, job, demand)| (job, demand)).collect() }
    }

    /// Each job takes a runner made for its needs if there is one, and only then one that merely covers them.
    pub fn pair(&mut self, input: Input<'_>, fleet: &mut Fleet<'a>, plan: &mut Plan) {
        let mut spares: HashMap<&Scope, Vec<usize>> = HashMap::default();
        for (position, member) in fleet.members.iter().enumerate().filter(|(_, member)| member.is_spare()) {
            spares.entry(&member.runner.scope).or_default().push(position);
        }
        for exact in [true, false] {
            // A spare that a demand has once skipped stays useless to it, so each goes through them once.
            let mut candidates: Vec<_> =
                self.demands.iter().map(|demand| spares.get(&demand.scope).into_iter().flatten()).collect();
            self.unpaired.retain(|&(job, position)| {
                let demand = &self.demands[position];
                let suits = |member: &Member<'_>| {
                    let runner = member.runner;
                    let made_for_it = || {
                        runner.pool == demand.route.pool.name
                            && runner.labels.iter().all(|own| {
                                demand.route.pool.labels.contains(own) || demand.labels.contains(own)
                            })
                    };
                    member.paired.is_none()
                        && demand.is_met_by(runner, input.forge.kind)
                        && (!exact || made_for_it())
                };
                let Some(&spare) = candidates[position].find(|spare| suits(&fleet.members[**spare])) else {
                    return true;
                };
                fleet.members[spare].paired = Some(job);
                plan.waits.push((job.id, Wait::Paired { runner: fleet.members[spare].runner.name.clone() }));
                false
            });
        }
    }
}
