//! Says how the image of a MicroVM pool stands, and what to do if it cannot be built.

use crate::config::Pool;
use crate::explain::verdict::Verdict;
use crate::model::image::{BuildFailure, BuildFault, Images};
use crate::text::span;
use crate::time::Time;

/// Returns why the pool can launch nothing, if it has no image.
pub fn missing(pool: &Pool, images: &Images, now: Time) -> Option<Verdict> {
    if !pool.is_microvm() || images.usable(pool).is_some() {
        return None;
    }
    let name = &pool.name;
    let state = images.pools.get(name).cloned().unwrap_or_default();
    Some(match (&state.failure, &state.building) {
        (Some(failure), building) => {
            failed(&format!("Pool {name} has no image"), name, failure, building.is_some())
        }
        (None, Some(build)) => Verdict::stuck(
            "image_building",
            format!("The image of pool {name} has been building for {}.", span(now.since(build.started_at))),
            "Nothing: a build takes some minutes, and the pool's jobs start when it ends.",
        ),
        (None, None) => Verdict::stuck(
            "image_building",
            format!("The image of pool {name} has yet to be built."),
            "The build starts within a minute of a deployment. If it does not, check the stack's schedule \
             rule and the reconciler's log.",
        ),
    })
}

/// Returns why the pool is launching from an earlier image than it should, if it is.
pub fn outdated(pool: &Pool, images: &Images, now: Time) -> Option<Verdict> {
    let age = span(now.since(images.usable(pool).filter(|_| pool.is_microvm())?.started_at));
    let name = &pool.name;
    let state = &images.pools[name];
    let meanwhile = format!("Pool {name} uses its last good image, which is {age} old");
    match (&state.failure, &state.building) {
        (Some(failure), building) => Some(failed(&meanwhile, name, failure, building.is_some())),
        (None, Some(_)) => Some(Verdict::fine(
            "image_building",
            format!("{meanwhile}, while a new one is built."),
            "Nothing: new runners get the new image when it is ready.",
        )),
        (None, None) => None,
    }
}

fn failed(effect: &str, pool: &str, failure: &BuildFailure, is_being_retried: bool) -> Verdict {
    let (code, cause, remedy) = match failure.cause {
        BuildFault::Failed => (
            "image_failed",
            "the build failed",
            format!(
                "Read the stream {pool}/build/{} in the runners' log group. Mend `packages` or the \
                 `dockerfile`, and deploy.",
                failure.build.name
            ),
        ),
        BuildFault::Quota => (
            "image_quota",
            "a quota of the account leaves no room for the build",
            "Ask for more in Service Quotas, under Lambda. Builds count toward the memory of MicroVMs \
             (L-CD1C0CC4), and images and builds have quotas of their own."
                .into(),
        ),
        BuildFault::Denied => (
            "microvms_unavailable",
            "AWS denies the build",
            "Either the Region has no Lambda MicroVMs, or a policy of your organisation forbids them; \
             CloudTrail names a denied permission. Use another Region, or a capacity_provider."
                .into(),
        ),
        BuildFault::NotStarted => (
            "image_failed",
            "the build did not start",
            "Fix what the error names, if it does not pass.".into(),
        ),
    };
    let summary = format!("{effect}: {cause} ({}).", failure.detail);
    if is_being_retried {
        return Verdict::stuck(code, format!("{summary} Another build is under way."), remedy);
    }
    Verdict::stuck(code, summary, format!("{remedy} `muster resume {pool}` tries again within a minute."))
        .retrying_at(failure.retry_at)
}
