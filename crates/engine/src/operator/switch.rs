//! Pauses, drains and resumes pools.

use std::time::Duration;

use muster_core::model::image::Images;
use muster_core::model::ledger::Ledger;
use muster_core::model::notes::PauseState;
use muster_core::model::records::key;
use muster_core::planner::tally;
use muster_core::text::truncated;
use muster_core::time::seconds;
use serde::{Deserialize, Serialize};

use super::Unanswered;
use crate::Engine;
use crate::error::Result;
use crate::services::ForgeServices;

/// The operator waits while the change is acted on, so planning stops after this long.
const PLAN_FOR: Duration = seconds(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Position {
    Running,
    Paused,
    Draining,
}

impl Position {
    pub(super) fn of(pause_state: &PauseState, pool: &str) -> Self {
        match (pause_state.is_draining(pool), pause_state.is_paused(pool)) {
            (true, _) => Self::Draining,
            (_, true) => Self::Paused,
            _ => Self::Running,
        }
    }
}

pub(super) async fn switch(engine: &Engine, pool: Option<&str>, to: Position) -> Result<(), Unanswered> {
    let Some(name) = pool else {
        futures::future::try_join_all(
            engine.forges.values().map(|services| switch_on_forge(services, PauseState::ALL, to)),
        )
        .await?;
        return Ok(());
    };
    let pool = name.to_ascii_lowercase();
    if let Some(configured) = engine.config.pools.get(&pool) {
        return Ok(switch_on_forge(&engine.forges[&configured.forge], &pool, to).await?);
    }
    // A pool that is gone from the config can still have a pause, or tasks to drain.
    for services in engine.forges.values() {
        let is_shown = tally(services.records.snapshot().await?.input()).contains_key(&pool);
        if is_shown {
            return Ok(switch_on_forge(services, &pool, to).await?);
        }
    }
    let known: Vec<_> = engine.config.pools.keys().map(String::as_str).collect();
    Err(Unanswered(format!("there is no pool {:?}; the pools are {}", truncated(name, 50), known.join(", "))))
}

async fn switch_on_forge(services: &ForgeServices, pool: &str, to: Position) -> Result<()> {
    let edit = |pause_state: &mut PauseState| {
        for (names, position) in
            [(&mut pause_state.paused, Position::Paused), (&mut pause_state.draining, Position::Draining)]
        {
            if pool == PauseState::ALL {
                names.clear();
            } else if position != to && names.remove(PauseState::ALL) {
                // The other pools stay as they are.
                names.extend(
                    services.context.config.pools_of(&services.context.forge).map(|pool| pool.name.clone()),
                );
            }
            if position == to {
                names.insert(pool.into());
            } else {
                names.remove(pool);
            }
        }
    };
    services.records.table.edit(key::PAUSE_STATE, edit).await?;
    tracing::info!(forge = services.context.name(), pool, ?to, "switched by an operator");

    if to == Position::Running {
        services.records.table.edit(key::LEDGER, Ledger::reset_backoff).await?;
        if services.upkeep.images.pools().next().is_some() {
            services.upkeep.images.edit(Images::reset_backoff).await?;
        }
    }
    if to == Position::Draining {
        // The tasks are swept now, so that a lost task event does not keep the operator waiting for the schedule.
        services.tasks.sweep_tasks().await?;
    }
    services.control_loop.run_until_idle(services.context.now() + PLAN_FOR).await;
    if to == Position::Draining && services.scheduled_run.is_drained().await? {
        services.scheduled_run.empty_for_deletion().await?;
    }
    Ok(())
}
