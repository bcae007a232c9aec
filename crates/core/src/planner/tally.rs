//! Counts the jobs and runners of each pool, for `muster status` and the metrics.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::fleet::{Fleet, Role};
use super::queue::Queue;
use super::scope_ids::ScopeIds;
use super::{Input, Plan};
use crate::model::notes::PauseState;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolTally {
    pub queued: usize,
    pub starting: usize,
    pub idle: usize,
    pub busy: usize,
    /// The runners that are used or retired, and whose task ECS has not yet reported stopped.
    pub stopping: usize,
    /// The runners that have ended, and whose registration or credential is still to be removed.
    pub cleaning: usize,
    /// The cap is zero for a pool that is no longer in the config.
    pub cap: u32,
    pub oldest_wait_seconds: u64,
}

impl PoolTally {
    /// Whether the pool has nothing running, and nothing left to remove.
    pub fn is_empty(&self) -> bool {
        self.runners() + self.cleaning == 0
    }

    pub fn runners(&self) -> usize {
        self.starting + self.idle + self.busy + self.stopping
    }
}

pub fn tally(input: Input<'_>) -> BTreeMap<String, PoolTally> {
    let mut pools: BTreeMap<_, _> = input
        .config
        .pools_of(input.forge)
        .map(|pool| (pool.name.clone(), PoolTally { cap: pool.max_runners, ..PoolTally::default() }))
        .collect();
    // A pause outlasts its pool, so it is listed too. It would otherwise be lost silently when the pool is renamed.
    let pause_state = &input.records.pause_state;
    for name in pause_state.paused.union(&pause_state.draining).filter(|name| *name != PauseState::ALL) {
        pools.entry(name.clone()).or_default();
    }
    let scope_ids = ScopeIds::new(input);
    for demand in Queue::gather(input, &scope_ids, &mut Plan::default()).demands {
        let pool = pools.entry(demand.spec.route.pool.name.clone()).or_default();
        pool.queued += demand.jobs.len();
        let longest = demand.jobs.iter().map(|job| input.now.since(job.since).as_secs()).max().unwrap_or(0);
        pool.oldest_wait_seconds = pool.oldest_wait_seconds.max(longest);
    }
    for member in
        Fleet::survey(input, &scope_ids).members.iter().filter(|member| !member.runner.progress.cleaned)
    {
        let pool = pools.entry(member.runner.pool.clone()).or_default();
        *match member.role {
            Role::Starting | Role::Late => &mut pool.starting,
            Role::Idle => &mut pool.idle,
            Role::Busy => &mut pool.busy,
            Role::Leaving | Role::Revoked => &mut pool.stopping,
            Role::RanUnknownJob | Role::Ended => &mut pool.cleaning,
        } += 1;
    }
    pools
}
