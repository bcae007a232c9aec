//! Pausing, draining and resuming.

use muster_core::facts::key;
use muster_core::ledger::Ledger;
use muster_core::notes::Switches;
use muster_core::plan::tally;
use muster_core::text::bounded;
use muster_core::time::seconds;
use serde::{Deserialize, Serialize};

use super::Unanswered;
use crate::Engine;
use crate::dispatcher::Dispatcher;
use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Position {
    Running,
    Paused,
    Draining,
}

impl Position {
    pub(super) fn of(switches: &Switches, pool: &str) -> Self {
        match (switches.is_draining(pool), switches.is_paused(pool)) {
            (true, _) => Self::Draining,
            (_, true) => Self::Paused,
            _ => Self::Running,
        }
    }
}

impl Engine {
    pub(super) async fn switch(&self, pool: Option<&str>, to: Position) -> Result<(), Unanswered> {
        let Some(name) = pool else {
            futures::future::try_join_all(
                self.dispatchers.values().map(|dispatcher| dispatcher.switch(Switches::ALL, to)),
            )
            .await?;
            return Ok(());
        };
        let pool = name.to_ascii_lowercase();
        if let Some(configured) = self.config.pools.get(&pool) {
            return Ok(self.dispatchers[&configured.forge].switch(&pool, to).await?);
        }
        // A pool that is gone from the config can still have a pause, or tasks to drain.
        for dispatcher in self.dispatchers.values() {
            let is_shown = tally(dispatcher.picture().await?.input()).contains_key(&pool);
            if is_shown {
                return Ok(dispatcher.switch(&pool, to).await?);
            }
        }
        let known: Vec<_> = self.config.pools.keys().map(String::as_str).collect();
        Err(Unanswered(format!(
            "there is no pool {:?}; the pools are {}",
            bounded(name, 50),
            known.join(", ")
        )))
    }
}

impl Dispatcher {
    async fn switch(&self, pool: &str, to: Position) -> Result<()> {
        let edit = |switches: &mut Switches| {
            for (names, position) in
                [(&mut switches.paused, Position::Paused), (&mut switches.draining, Position::Draining)]
            {
                if pool == Switches::ALL {
                    names.clear();
                } else if position != to && names.remove(Switches::ALL) {
                    // The other pools stay as they are.
                    names.extend(self.config.pools_of(self.forge()).map(|pool| pool.name.clone()));
                }
                if position == to {
                    names.insert(pool.into());
                } else {
                    names.remove(pool);
                }
            }
        };
        self.table.edit(key::SWITCHES, edit).await?;
        tracing::info!(forge = self.name(), pool, ?to, "switched by an operator");

        if to == Position::Running {
            self.table.edit(key::LEDGER, Ledger::reset_backoff).await?;
        }
        if to == Position::Draining {
            // So that a lost event does not keep the operator waiting for the schedule.
            self.sweep_tasks().await?;
        }
        self.settle(self.now() + seconds(2)).await;
        if to == Position::Draining && self.is_drained().await? {
            self.empty_bucket().await?;
        }
        Ok(())
    }
}
