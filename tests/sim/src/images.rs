//! The calls that build and delete the images of MicroVMs, on the sandbox's model of an account's images.

use async_trait::async_trait;
use bytes::Bytes;
use muster_core::config::Pool;
use muster_core::model::image::{BuildFault, ImageState};
use muster_core::time::seconds;
use muster_engine::error::Result;
use muster_engine::ports::microvms::{BuildStart, Deletion, ImageBuilder};
use muster_sandbox::images::{self, Refusal, Status};

use crate::conditions::{Outage, between, chance};
use crate::link::{Fault, Link, Service};
use crate::microvms::live_vms_of;
use crate::world::State;

const CREATE: &str = "lambda:CreateMicrovmImage";

/// An image, whose details are the name of the pool that it was built for.
pub type SimImage = images::Image<String>;
pub(crate) type Images = images::Images<String>;

fn start_build(state: &mut State, pool: &Pool, name: &str, context_key: &str) -> BuildStart {
    if state.images.create(name, pool.name.clone(), state.clock.now().timestamp()) == Err(Refusal::Quota) {
        let error = Fault::Refuse("ServiceQuotaExceededException").into_error(CREATE, name);
        return BuildStart::Refused(BuildFault::Quota, error);
    }
    let time = between(&state.conditions.build_time);
    let (world, name, context_key) = (state.world(), name.to_owned(), context_key.to_owned());
    tokio::spawn(async move {
        world.pass(time).await;
        let mut state = world.state();
        let fails = !state.bucket.contains_key(&context_key)
            || state.conditions.is_down(Outage::Registry)
            || chance(state.conditions.builds_failing);
        state
            .images
            .finish_build(&name, if fails { Err("The container build failed".into()) } else { Ok(()) });
    });
    BuildStart::Started
}

fn delete(state: &mut State, name: &str) -> Deletion {
    let has_live_vms = live_vms_of(state, name).next().is_some();
    if let Err(Refusal::Building | Refusal::HasVms) = state.images.begin_deletion(name, has_live_vms) {
        return Deletion::InUse;
    }
    let (world, name) = (state.world(), name.to_owned());
    tokio::spawn(async move {
        world.pass(seconds(20)).await;
        world.state().images.all.remove(&name);
    });
    Deletion::Done
}

#[async_trait]
impl ImageBuilder for Link {
    fn context(&self, pool: &Pool) -> Result<Bytes> {
        Ok(pool.packages.join(" ").into())
    }

    async fn build(&self, pool: &Pool, name: &str, context_key: &str) -> BuildStart {
        let describe = || format!("{CREATE} {}", pool.name);
        match self
            .call(Service::Microvms, describe, |state| start_build(state, pool, name, context_key))
            .await
        {
            Ok(outcome) => outcome,
            Err(fault @ Fault::Refuse(_)) => {
                BuildStart::Refused(BuildFault::Denied, fault.into_error(CREATE, name))
            }
            Err(fault) => BuildStart::Unknown(fault.into_error(CREATE, name)),
        }
    }

    async fn state(&self, name: &str) -> Result<ImageState> {
        self.aws(Service::Microvms, "lambda:GetMicrovmImage", name, |state| {
            match state.images.all.get(name).map(|image| &image.status) {
                Some(Status::Creating) => ImageState::Building,
                Some(Status::Created) => ImageState::Ready,
                Some(Status::CreateFailed(reason)) => ImageState::Failed(reason.clone()),
                Some(Status::Deleting) | None => ImageState::Missing,
            }
        })
        .await
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        self.aws(Service::Microvms, "lambda:ListMicrovmImages", prefix, |state| {
            let kept = state.images.all.iter().filter(|(_, image)| image.status != Status::Deleting);
            kept.map(|(name, _)| name.clone()).filter(|name| name.starts_with(prefix)).collect()
        })
        .await
    }

    async fn delete(&self, name: &str) -> Result<Deletion> {
        self.aws(Service::Microvms, "lambda:DeleteMicrovmImage", name, |state| delete(state, name)).await
    }
}
