//! The queued jobs, and their one-to-one pairing with spare runners.

use foldhash::HashMap;

use super::fleet::{Fleet, Member};
use super::scope_ids::ScopeIds;
use super::{Input, Plan, Wait};
use crate::config::ForgeKind;
use crate::model::job::{Job, JobState};
use crate::model::repo::{Scope, ScopeId};
use crate::route::{Refusal, Route, route};
use crate::text::stable_hash;
use crate::time::Time;

/// What a runner is launched with.
pub(super) struct Spec<'a> {
    pub route: Route<'a>,
    pub scope: Scope,
    pub scope_id: ScopeId,
    /// This is `None` if the scope is wider than a repository.
    pub repo_id: Option<u64>,
    /// The labels that the runner gets in addition to its pool's.
    pub labels: &'a [String],
}

/// A group of interchangeable jobs, and the runner that they need.
pub(super) struct Demand<'a> {
    pub spec: Spec<'a>,
    /// The jobs are in order of age, oldest first.
    pub jobs: Vec<&'a Job>,
}

impl Demand<'_> {
    pub fn is_met_by(&self, member: &Member<'_>, forge: ForgeKind) -> bool {
        let has = |label: &String| member.runner.labels.iter().any(|own| forge.same_label(own, label));
        member.scope == self.spec.scope_id && self.spec.labels.iter().all(has)
    }

    /// Identifies the demand in the ledger, in a fixed size whatever its labels are.
    pub fn key(&self) -> u64 {
        let Spec { route, scope_id, labels, .. } = &self.spec;
        stable_hash(&format!("{}\n{scope_id}\n{}", route.pool.name, labels.join("\n")))
    }
}

/// A job that has no reason to wait yet.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub job: &'a Job,
    /// The position of the job's demand in the queue's `demands`.
    pub demand: usize,
    pub withheld: bool,
}

pub(super) struct Queue<'a> {
    pub demands: Vec<Demand<'a>>,
    /// The jobs that have no spare runner set aside for them, oldest first.
    pub unpaired: Vec<Entry<'a>>,
}

impl<'a> Queue<'a> {
    pub fn gather(input: Input<'a>, scope_ids: &ScopeIds<'_>, plan: &mut Plan) -> Self {
        let mut queue = Self { demands: Vec::new(), unpaired: Vec::new() };
        let mut routed: HashMap<_, Result<usize, Refusal>> = HashMap::default();
        let mut positions = HashMap::default();
        let mut line = Vec::new();
        let mut earliest = Time(i64::MAX);
        for job in input.records.jobs.values().rev().filter(|job| job.state == JobState::Queued) {
            earliest = earliest.min(job.since);
            if input.capabilities().queue_expiry.is_some_and(|expiry| input.now > job.since + expiry) {
                plan.waits.push((job.id, Wait::Expired));
                continue;
            }
            if job.needs_refresh.is_some_and(|needs_refresh| needs_refresh.hinted == JobState::Waiting) {
                plan.waits.push((job.id, Wait::MayAwaitApproval));
                continue;
            }
            let demand =
                routed.entry((&job.repo, job.repo_id, job.public, &job.labels)).or_insert_with(|| {
                    let spec = spec_for(job, input, scope_ids)?;
                    Ok(*positions.entry((&spec.route.pool.name, spec.scope_id, &job.labels)).or_insert_with(
                        || {
                            queue.demands.push(Demand { spec, jobs: Vec::new() });
                            queue.demands.len() - 1
                        },
                    ))
                });
            match demand {
                Ok(demand) => {
                    // A job that was found late does not go behind those that the forge made after it, which
                    // have higher ids.
                    let place = if job.heard_at == Some(job.since) { job.since } else { earliest };
                    line.push((place, Entry { job, demand: *demand, withheld: false }));
                }
                Err(refusal) => plan.waits.push((job.id, Wait::Refused(refusal.clone()))),
            }
        }
        line.reverse();
        line.sort_by_key(|(place, _)| *place);
        for (_, entry) in line {
            queue.demands[entry.demand].jobs.push(entry.job);
            queue.unpaired.push(entry);
        }
        queue
    }

    /// Each job takes a runner that was made for its needs if there is one, and only then one that merely covers
    /// them. Withheld jobs take what is left, so that no other job has to wait for them.
    pub fn pair(&mut self, input: Input<'_>, fleet: &mut Fleet<'a>, plan: &mut Plan) {
        let mut spares: HashMap<ScopeId, Vec<usize>> = HashMap::default();
        for (position, member) in fleet.members.iter().enumerate().filter(|(_, member)| member.is_spare()) {
            spares.entry(member.scope).or_default().push(position);
        }
        for withheld in [false, true] {
            if !self.unpaired.iter().any(|entry| entry.withheld == withheld) {
                continue;
            }
            for exact in [true, false] {
                // A spare runner that a demand has skipped once stays useless to it, so each demand goes through the
                // spares only once.
                let spares_of = |demand: &Demand<'_>| spares.get(&demand.spec.scope_id).into_iter().flatten();
                let mut candidates: Vec<_> = self.demands.iter().map(spares_of).collect();
                self.unpaired.retain(|entry| {
                    if entry.withheld != withheld {
                        return true;
                    }
                    let demand = &self.demands[entry.demand];
                    let suits = |member: &Member<'_>| {
                        member.paired.is_none()
                            && demand.is_met_by(member, input.forge.kind)
                            && (!exact || is_made_for(member, &demand.spec))
                            && !member.passed_over(entry.job)
                    };
                    let Some(&spare) = candidates[entry.demand].find(|spare| suits(&fleet.members[**spare]))
                    else {
                        return true;
                    };
                    let member = &mut fleet.members[spare];
                    member.paired = Some(entry.job);
                    plan.waits.push((entry.job.id, Wait::Paired { runner: member.runner.name.clone() }));
                    false
                });
            }
        }
    }
}

fn spec_for<'a>(job: &'a Job, input: Input<'a>, scope_ids: &ScopeIds<'_>) -> Result<Spec<'a>, Refusal> {
    let route = route(input.config, input.forge, &job.repo, job.public, &job.labels)?;
    let scope = input.records.scope_checks.scope_for(route.pool, &job.repo);
    let repo_id = scope_ids.repo_id(&scope, job.repo_id);
    Ok(Spec { route, scope_id: scope_ids.of(&scope, repo_id), scope, repo_id, labels: &job.labels })
}

fn is_made_for(member: &Member<'_>, spec: &Spec<'_>) -> bool {
    let Route { pool, size } = spec.route;
    member.runner.pool == pool.name
        && member.runner.size == size
        && member.runner.labels.iter().all(|own| spec.labels.contains(own) || pool.offers(own))
}
