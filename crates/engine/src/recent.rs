//! Answers that callers share for a moment, so that a burst of launches asks each question once.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_core::time::{Time, seconds};
use tokio::sync::OnceCell;

use crate::error::Result;
use crate::lock;

/// Answers are shared only this briefly, because questions name a repository, and the name can pass to another
/// repository at any time.
const SHARED_FOR: Duration = seconds(2);

/// An answer, with the time at which its question was asked.
type Answer<V> = (Time, Arc<OnceCell<Result<V>>>);

pub(crate) struct Recent<K, V>(Mutex<BTreeMap<K, Answer<V>>>);

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Ord, V: Clone> Recent<K, V> {
    /// Returns the answer for `key` if it was asked for a moment ago, waiting for it if need be. Otherwise it runs
    /// `ask`.
    pub async fn get(&self, key: K, now: Time, ask: impl Future<Output = Result<V>>) -> Result<V> {
        let answer = {
            let mut answers = lock(&self.0);
            answers.retain(|_, (asked_at, _)| (*asked_at..*asked_at + SHARED_FOR).contains(&now));
            answers.entry(key).or_insert_with(|| (now, Arc::default())).1.clone()
        };
        answer.get_or_init(|| ask).await.clone()
    }

    pub fn forget(&self, key: &K) {
        lock(&self.0).remove(key);
    }
}
