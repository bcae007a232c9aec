//! The images of a forge's MicroVM pools, and when each pool gets a new one.
//!
//! Every build makes an image with a new name, and a pool moves to it only once it is ready. So a build that fails
//! changes nothing for jobs. For example, if Monday's weekly build fails, the pool goes on with last Monday's image
//! while the build is tried again, less and less often.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{Architecture, Pool};
use crate::text::{fingerprint, truncated};
use crate::time::{Time, doubled, hours, minutes};
use crate::timing::TASK_RECORDED_WITHIN;

/// GitHub refuses a runner 30 days after its successor's release, which leaves three weeks to mend a failing build.
const REBUILD_AFTER: Duration = hours(7 * 24);
/// Builds have been seen to take up to 15 minutes, and also never to end.
const MAX_BUILD_TIME: Duration = hours(1);
/// A build that AWS still does not know after this long was never started.
const BUILD_VISIBLE_WITHIN: Duration = minutes(3);
const FIRST_RETRY_DELAY: Duration = minutes(2);
const MAX_RETRY_DELAY: Duration = hours(6);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Images {
    pub pools: BTreeMap<String, PoolImages>,
    /// The images that no pool uses any more, each with the time from which no VM can still be launched from it.
    pub retired: BTreeMap<String, Time>,
    /// When the account was last searched for images and VMs that no record has.
    pub searched_at: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PoolImages {
    /// The last build that succeeded.
    pub ready: Option<Build>,
    pub building: Option<Build>,
    /// The last failure, until a build succeeds or the recipe changes.
    pub failure: Option<BuildFailure>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    pub name: String,
    pub recipe: Recipe,
    pub started_at: Time,
}

/// What an image is built from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recipe {
    /// The settings that a job counts on. An image with other ones cannot serve the pool, even for a while.
    pub machine: String,
    /// A hash of the Dockerfile and of the files beside it.
    pub files: String,
}

impl Recipe {
    pub fn new(pool: &Pool, files: &[u8]) -> Self {
        Self { machine: machine(pool), files: fingerprint(files, 8) }
    }
}

fn machine(pool: &Pool) -> String {
    let architecture = match pool.architecture {
        Architecture::X86_64 => "x86_64",
        Architecture::Arm64 => "arm64",
    };
    format!("{architecture}, {} MiB{}", pool.size.memory_mib, if pool.docker { ", Docker" } else { "" })
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuildFailure {
    pub cause: BuildFault,
    /// What AWS said.
    pub detail: String,
    pub build: Build,
    /// How many builds in a row have failed.
    pub count: u32,
    pub retry_at: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BuildFault {
    /// The build ran, and the Dockerfile or the check of the image failed.
    Failed,
    /// The account has too many images or builds, or too little memory left for one.
    Quota,
    /// AWS answers alike for a Region that has no MicroVMs and for a missing permission.
    Denied,
    /// The build did not start, for another reason.
    NotStarted,
}

/// What AWS says of one image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ImageState {
    Building,
    Ready,
    /// The build failed for this reason.
    Failed(String),
    /// There is no such image, or it can no longer be run.
    Missing,
}

impl Images {
    /// Returns the image that the pool's next VM starts from.
    pub fn usable(&self, pool: &Pool) -> Option<&Build> {
        self.pools.get(&pool.name)?.ready.as_ref().filter(|build| build.recipe.machine == machine(pool))
    }

    /// Returns the images that pools are using or building.
    pub fn current(&self) -> impl Iterator<Item = &Build> {
        self.pools.values().flat_map(|pool| pool.ready.iter().chain(&pool.building))
    }

    pub fn is_empty(&self) -> bool {
        self.pools.is_empty() && self.retired.is_empty()
    }

    /// Takes in what AWS has said of the image with this name.
    pub fn observe(&mut self, name: &str, state: &ImageState, now: Time) {
        let is_named = |build: &mut Build| build.name == name;
        let mut replaced = None;
        for pool in self.pools.values_mut() {
            if *state == ImageState::Missing && pool.ready.take_if(is_named).is_some() {
                replaced = Some(name.to_owned());
            }
            let Some(build) = pool.building.as_ref().filter(|build| build.name == name) else { continue };
            let age = now.since(build.started_at);
            match state {
                ImageState::Ready => {
                    replaced = std::mem::replace(&mut pool.ready, pool.building.take()).map(|old| old.name);
                    pool.failure = None;
                }
                ImageState::Failed(reason) => {
                    pool.fail(BuildFault::Failed, reason, now);
                    self.retired.insert(name.into(), now);
                }
                ImageState::Building if age > MAX_BUILD_TIME => {
                    pool.fail(BuildFault::Failed, "the build did not end within an hour", now);
                    self.retired.insert(name.into(), now);
                }
                ImageState::Missing if age > BUILD_VISIBLE_WITHIN => {
                    pool.fail(BuildFault::NotStarted, "AWS has no image with the build's name", now);
                }
                ImageState::Building | ImageState::Missing => {}
            }
        }
        replaced.into_iter().for_each(|name| self.retire(name, now));
    }

    /// Notes a new build if the pool is due for one, and returns whether it was. A build of an earlier recipe is given
    /// up.
    pub fn begin_if_due(&mut self, pool: &str, build: Build) -> bool {
        let now = build.started_at;
        let images = self.pools.entry(pool.into()).or_default();
        let is_outdated = |other: &Build| other.recipe != build.recipe;
        if let Some(given_up) = images.building.take_if(|other| is_outdated(other)) {
            self.retired.insert(given_up.name, now);
        }
        images.failure.take_if(|failure| is_outdated(&failure.build));
        let is_fresh = |ready: &Build| !is_outdated(ready) && now < ready.started_at + REBUILD_AFTER;
        // A retry that is further off than any delay shows that the clock has been set back.
        let must_wait =
            |failure: &BuildFailure| now < failure.retry_at && failure.retry_at <= now + MAX_RETRY_DELAY;
        let is_due = images.building.is_none()
            && !images.ready.as_ref().is_some_and(is_fresh)
            && !images.failure.as_ref().is_some_and(must_wait);
        if is_due {
            images.building = Some(build);
        }
        is_due
    }

    /// Records that AWS has refused to start the build with this name.
    pub fn refuse(&mut self, name: &str, cause: BuildFault, detail: &str, now: Time) {
        let is_building =
            |pool: &&mut PoolImages| pool.building.as_ref().is_some_and(|build| build.name == name);
        self.pools.values_mut().filter(is_building).for_each(|pool| pool.fail(cause, detail, now));
    }

    /// Retires the images of the pools that `is_wanted` rejects.
    pub fn retain_pools(&mut self, is_wanted: impl Fn(&str) -> bool, now: Time) {
        let unwanted: Vec<_> = self.pools.extract_if(.., |name, _| !is_wanted(name)).collect();
        for build in unwanted.into_iter().flat_map(|(_, pool)| pool.ready.into_iter().chain(pool.building)) {
            self.retire(build.name, now);
        }
    }

    /// Marks an image for deletion, once each launch that has been planned with it has a record to hold it by.
    pub fn retire(&mut self, name: String, now: Time) {
        self.retired.entry(name).or_insert(now + TASK_RECORDED_WITHIN);
    }

    /// Lets every failed build be tried again at once.
    pub fn reset_backoff(&mut self) {
        self.pools
            .values_mut()
            .filter_map(|pool| pool.failure.as_mut())
            .for_each(|failure| failure.retry_at = Time(0));
    }
}

impl PoolImages {
    /// Ends the build that is under way as a failure.
    fn fail(&mut self, cause: BuildFault, detail: &str, now: Time) {
        let Some(build) = self.building.take() else { return };
        let earlier = self.failure.as_ref().map_or(0, |failure| failure.count);
        // A build that never started costs nothing, so it can be tried often.
        let longest = if cause == BuildFault::Failed { MAX_RETRY_DELAY } else { minutes(10) };
        self.failure = Some(BuildFailure {
            cause,
            detail: truncated(detail, 400),
            build,
            count: earlier.saturating_add(1),
            retry_at: now + doubled(FIRST_RETRY_DELAY, earlier, longest),
        });
    }
}
