//! Groups a plan's launches by repository, so that each group asks the forge one question once all have registered.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_core::model::runner::Runner;
use tokio::sync::{Barrier, OnceCell};

pub(super) struct Batch {
    /// Each launch waits here when its registration has ended, whether or not that succeeded.
    pub registered: Barrier,
    pub is_name_reused: OnceCell<bool>,
}

/// Pairs each runner with its batch. A runner that is not registered in a repository has a batch to itself.
pub(super) fn in_batches(runners: Vec<Runner>) -> Vec<(Runner, Arc<Batch>)> {
    let batch_of = |size| Arc::new(Batch { registered: Barrier::new(size), is_name_reused: OnceCell::new() });
    let key = |runner: &Runner| runner.scope.repo().map(|name| (name.clone(), runner.repo_id));
    let mut sizes = BTreeMap::new();
    for key in runners.iter().filter_map(key) {
        *sizes.entry(key).or_default() += 1;
    }
    let batches: BTreeMap<_, _> = sizes.into_iter().map(|(key, size)| (key, batch_of(size))).collect();
    let with_batch = |runner| {
        let batch = key(&runner).map_or_else(|| batch_of(1), |key| batches[&key].clone());
        (runner, batch)
    };
    runners.into_iter().map(with_batch).collect()
}
