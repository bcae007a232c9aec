//! The work on a forge's MicroVMs that is due by the schedule.

use std::sync::Arc;
use std::time::Duration;

use muster_core::model::image::Images;
use muster_core::model::records::Stored;
use muster_core::time::minutes;

use super::{ImageKeeper, StrayFinder};
use crate::context::ForgeContext;
use crate::control::{TaskTracker, Waker};
use crate::error::Result;
use crate::records::Change;

/// The service's lists are long and easily throttled, and each list of the bucket has a price.
const SEARCH_EVERY: Duration = minutes(5);

pub(crate) struct Upkeep {
    context: Arc<ForgeContext>,
    tasks: Arc<TaskTracker>,
    pub images: ImageKeeper,
    strays: StrayFinder,
}

impl Upkeep {
    pub fn new(
        context: Arc<ForgeContext>,
        tasks: Arc<TaskTracker>,
        images: ImageKeeper,
        strays: StrayFinder,
    ) -> Self {
        Self { context, tasks, images, strays }
    }

    /// Returns how many removals failed. It makes no call for a forge that has nothing on MicroVMs.
    pub async fn run(&self, known: Stored<Images>, waker: &Waker) -> u32 {
        if self.images.pools().next().is_none() && known.is_empty() {
            return 0;
        }
        let now = self.context.now();
        let mut is_search_due = !(known.searched_at..known.searched_at + SEARCH_EVERY).contains(&now);
        let has_retired = !known.retired.is_empty();
        match self.images.advance(known).await {
            Ok(Change::Unchanged) => {}
            Ok(Change::Changed) => {
                // A search passes over an image while it is being built.
                is_search_due = true;
                waker.wake();
            }
            Err(error) => tracing::error!(%error, "could not keep the images up"),
        }
        let deleted = if has_retired { self.images.delete_retired().await } else { Ok(()) };
        let searched = if is_search_due { self.search(waker).await } else { Ok(()) };
        let errors = [deleted, searched].into_iter().filter_map(Result::err);
        errors.inspect(|error| tracing::warn!(%error, "could not clean up after MicroVMs")).count() as u32
    }

    /// Looks for the VMs, reports and images that no record has. A search that fails, or that leaves a VM in doubt, is
    /// made again the next minute.
    async fn search(&self, waker: &Waker) -> Result<()> {
        if self.strays.has_reports().await? {
            if self.tasks.sweep_microvms().await? == Change::Changed {
                waker.wake();
            }
            self.strays.delete_stray_reports().await?;
        }
        let mut doubtful_vms = 0;
        for image in self.images.retire_strays().await? {
            doubtful_vms += self.strays.terminate_stray_vms(&image).await?;
        }
        if doubtful_vms > 0 {
            return Ok(());
        }
        self.images.edit(|images| images.searched_at = self.context.now()).await
    }
}
