//! Builds the images of a forge's MicroVM pools, and deletes those that are no longer used. `Images` decides when.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use muster_core::config::Pool;
use muster_core::model::image::{Build, BuildFault, ImageState, Images, Recipe};
use muster_core::model::records::{Stored, key};

use super::ImageNames;
use crate::context::ForgeContext;
use crate::error::Result;
use crate::ports::bucket::{Bucket, build_contexts_prefix};
use crate::ports::microvms::{BuildStart, Deletion, ImageBuilder};
use crate::ports::store::Put;
use crate::records::{Change, RecordStore};

pub(crate) struct ImageKeeper {
    context: Arc<ForgeContext>,
    records: Arc<RecordStore>,
    builder: Arc<dyn ImageBuilder>,
    bucket: Arc<dyn Bucket>,
    names: ImageNames,
}

/// A build that is on record, and has yet to be asked for.
struct NewBuild<'a> {
    pool: &'a Pool,
    name: String,
    context: Bytes,
}

impl ImageKeeper {
    pub fn new(
        context: Arc<ForgeContext>,
        records: Arc<RecordStore>,
        builder: Arc<dyn ImageBuilder>,
        bucket: Arc<dyn Bucket>,
        names: ImageNames,
    ) -> Self {
        Self { context, records, builder, bucket, names }
    }

    pub fn pools(&self) -> impl Iterator<Item = &Pool> {
        self.context.config.pools_of(&self.context.forge).filter(|pool| pool.is_microvm())
    }

    /// Records how the builds have gone, and starts those that are due. `known` is the record as it was last read.
    pub async fn advance(&self, known: Stored<Images>) -> Result<Change> {
        let mut images = known.value.clone();
        images.retain_pools(|name| self.pools().any(|pool| pool.name == name), self.context.now());
        let finished = self.observe(&mut images).await;
        let mut new_builds = Vec::new();
        for pool in self.pools() {
            let context = self.builder.context(pool)?;
            let started_at = self.context.now();
            let name = self.names.name(&pool.name, started_at);
            let build = Build { name: name.clone(), recipe: Recipe::new(pool, &context), started_at };
            if images.begin_if_due(&pool.name, build) {
                new_builds.push(NewBuild { pool, name, context });
            }
        }
        // Only the function that wins this write starts the builds, so overlapping runs start none twice.
        if images == known.value
            || matches!(self.records.table.put(known.version, images).await?, Put::Conflict(_))
        {
            return Ok(Change::Unchanged);
        }
        for build in new_builds {
            self.start(build).await?;
        }
        for name in finished {
            self.bucket.delete(&self.context_key(&name)).await?;
        }
        Ok(Change::Changed)
    }

    /// Asks about each current image, and returns the names of the builds that have ended.
    async fn observe(&self, images: &mut Images) -> Vec<String> {
        let building = |images: &Images| -> HashSet<String> {
            images.pools.values().filter_map(|pool| Some(pool.building.as_ref()?.name.clone())).collect()
        };
        let before = building(images);
        for name in Vec::from_iter(images.current().map(|build| build.name.clone())) {
            match self.builder.state(&name).await {
                Ok(state) => {
                    match &state {
                        ImageState::Failed(error) => {
                            tracing::error!(image = name, error, "an image's build failed")
                        }
                        ImageState::Ready if before.contains(&name) => {
                            tracing::info!(image = name, "an image is ready")
                        }
                        _ => {}
                    }
                    images.observe(&name, &state, self.context.now());
                }
                Err(error) => tracing::warn!(%error, "could not ask about an image"),
            }
        }
        let mut finished = Vec::from_iter(before.difference(&building(images)).cloned());
        finished.sort();
        finished
    }

    async fn start(&self, NewBuild { pool, name, context }: NewBuild<'_>) -> Result<()> {
        tracing::info!(pool = pool.name, image = name, "building an image");
        let key = self.context_key(&name);
        let outcome = match self.bucket.put(&key, context).await {
            Ok(()) => self.builder.build(pool, &name, &key).await,
            Err(error) => BuildStart::Refused(BuildFault::NotStarted, error),
        };
        match outcome {
            BuildStart::Started => Ok(()),
            // A later run finds the image, or finds that there is none.
            BuildStart::Unknown(error) => {
                tracing::warn!(%error, "a build may not have started");
                Ok(())
            }
            BuildStart::Refused(cause, error) => {
                tracing::error!(%error, "could not start a build");
                let detail = error.to_string();
                self.edit(|images| images.refuse(&name, cause, &detail, self.context.now())).await?;
                self.bucket.delete(&key).await
            }
        }
    }

    /// Deletes the retired images that no runner is using.
    pub async fn delete_retired(&self) -> Result<()> {
        let snapshot = self.records.snapshot().await?;
        let runners = snapshot.records().runners.values().filter(|runner| runner.holds_place());
        let in_use: HashSet<_> = runners.filter_map(|runner| runner.image.as_ref()).collect();
        let retired = snapshot.records().images.retired.iter();
        let due = retired.filter(|(name, at)| **at <= self.context.now() && !in_use.contains(name));
        let due: Vec<_> = due.map(|(name, _)| name.clone()).collect();
        drop(snapshot);

        let mut outcome = Ok(());
        for name in due {
            match self.builder.delete(&name).await {
                Ok(Deletion::Done) => {
                    tracing::info!(image = name, "deleted an image");
                    self.edit(|images| _ = images.retired.remove(&name)).await?;
                }
                Ok(Deletion::InUse) => {}
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }

    /// Retires the images that no record has, and returns the names of this forge's images. Those that are being
    /// built are left out, because any VM of theirs is the build's own.
    pub async fn retire_strays(&self) -> Result<Vec<String>> {
        // AWS is asked before the table, because a build is on record before it is started.
        let mut listed = self.builder.names(&self.names.stack_prefix).await?;
        listed.retain(|name| self.names.is_in_our_care(name));
        let retire = |images: &mut Images| {
            for name in &listed {
                if images.current().all(|build| build.name != *name) {
                    images.retire(name.clone(), self.context.now());
                }
            }
        };
        self.edit(retire).await?;
        let snapshot = self.records.snapshot().await?;
        let building = || snapshot.records().images.pools.values().flat_map(|pool| &pool.building);
        listed.retain(|name| self.names.is_own(name) && building().all(|build| build.name != *name));
        Ok(listed)
    }

    /// Deletes the images of every forge of the stack, and returns the names of those that are in use and so stay.
    pub async fn delete_all(&self) -> Result<Vec<String>> {
        let mut in_use = Vec::new();
        for name in self.builder.names(&self.names.stack_prefix).await? {
            if self.names.is_of_stack(&name) && self.builder.delete(&name).await? == Deletion::InUse {
                in_use.push(name);
            }
        }
        Ok(in_use)
    }

    pub async fn edit(&self, edit: impl FnMut(&mut Images)) -> Result<()> {
        self.records.table.edit(key::IMAGES, edit).await
    }

    fn context_key(&self, name: &str) -> String {
        format!("{}{name}.zip", build_contexts_prefix(self.context.name()))
    }
}
