//! A pass's share of the forge's points, which it sets aside in the table so that launches plan around them.

use muster_core::model::allowance::{Allowance, ScanShare};
use muster_core::model::records::key;
use muster_core::planner::{Input, Wait, plan};
use muster_core::time::minutes;

use super::Scan;
use crate::error::Result;

pub(super) struct Share {
    /// This is `None` if the forge has no limit on points.
    of_points: Option<ScanShare>,
    waiting_jobs: u32,
}

impl Share {
    pub fn of(input: Input<'_>) -> Self {
        let waits = plan(input).waits;
        let about_to_launch = waits
            .iter()
            .filter(|(_, wait)| matches!(wait, Wait::Launching | Wait::Pacing | Wait::RateLimited { .. }))
            .count() as u32;
        let passes = minutes(1).div_duration_f64(input.forge.scan_interval).max(1.0) as u32;
        let of_launches = input.ledger.points.recent(input.now);
        let of_points = input.forge.points_per_minute.map(|per_minute| {
            input.records.allowance.scan_share(per_minute, passes, of_launches, about_to_launch, input.now)
        });
        Self { of_points, waiting_jobs: waits.len() as u32 }
    }

    pub fn calls_for_overdue(&self) -> usize {
        self.of_points.map_or(0, |share| share.for_overdue as usize)
    }
}

impl Scan<'_> {
    /// Sets the pass's share aside in the table and refills the budget. What earlier passes overdrew is deducted
    /// first.
    pub(super) async fn set_aside(&self, share: Share) -> Result<()> {
        let points = share.of_points.map(|ScanShare { points, .. }| {
            let mut memory = self.memory();
            let repaid = memory.overdrawn.min(points);
            memory.overdrawn -= repaid;
            points - repaid
        });
        if let Some(points) = points {
            self.share_points(|shared| shared.scan_points.spend(points, self.budget.until())).await?;
        }
        self.budget.refill(points.unwrap_or(u32::MAX), share.waiting_jobs);
        Ok(())
    }

    /// Puts what the pass has spent in place of what it set aside, and shares what it saw of the hourly limits.
    pub(super) async fn settle_points(&self) -> Result<()> {
        let spent = self.budget.take_spent();
        self.findings().calls += spent.points;
        self.memory().overdrawn += spent.overdrawn;
        let now = self.now();
        self.share_points(|shared| {
            shared.scan_points.release(self.budget.until());
            if self.forge().points_per_minute.is_some() {
                shared.scan_points.spend(spent.points, now);
            }
        })
        .await
    }

    async fn share_points(&self, change: impl Fn(&mut Allowance)) -> Result<()> {
        let now = self.now();
        let known = self.scanner.api.client.allowance_with(&Allowance::default());
        let edit = |shared: &mut Allowance| {
            shared.forget_old(now);
            shared.merge_accounts(&known);
            change(shared);
        };
        self.scanner.records.table.edit(key::ALLOWANCE, edit).await
    }
}
