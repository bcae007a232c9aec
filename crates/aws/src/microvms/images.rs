//! The calls that build, describe, list and delete the images of MicroVMs.

use async_trait::async_trait;
use aws_sdk_lambdamicrovms::error::BuildError;
use aws_sdk_lambdamicrovms::operation::create_microvm_image::builders::CreateMicrovmImageFluentBuilder;
use aws_sdk_lambdamicrovms::types::{
    self, Capability, CodeArtifact, CpuConfiguration, HookState, Hooks, MicrovmHooks, MicrovmImageHooks,
    MicrovmImageState,
};
use bytes::Bytes;
use muster_core::config::{Architecture, Pool};
use muster_core::model::image::{BuildFault, ImageState};
use muster_engine::error::{CallError, Failure, Result};
use muster_engine::ports::microvms::{BuildStart, Deletion, ImageBuilder};

use super::{LambdaMicrovms, PAGE_SIZE, if_found, is_named};
use crate::sdk::call_error;

/// The guest program listens here, as `MUSTER_HOOK_PORT` in the image tells it. The usual 9000 would collide with
/// services that jobs start, such as MinIO.
const HOOK_PORT: i32 = 19_127;
const BUILD_HOOK_SECONDS: i32 = 900;
/// The guest answers `run` at once, but its first answer waits for its memory to be read in.
const RUN_HOOK_SECONDS: i32 = 60;
/// The start script gives a runner 25 seconds to cancel its job.
const TERMINATE_HOOK_SECONDS: i32 = 40;

#[async_trait]
impl ImageBuilder for LambdaMicrovms {
    fn context(&self, pool: &Pool) -> Result<Bytes> {
        let path = self.resources.bundle.join(pool.build_context_file());
        let read = std::fs::read(&path).map(Bytes::from);
        read.map_err(|error| {
            CallError::new(Failure::Refused, "read", &path.to_string_lossy(), &error.to_string())
        })
    }

    async fn build(&self, pool: &Pool, name: &str, context_key: &str) -> BuildStart {
        const ACTION: &str = "lambda:CreateMicrovmImage";
        let error = match self.build_request(pool, name, context_key) {
            Ok(request) => match request.send().await {
                Ok(_) => return BuildStart::Started,
                Err(error) => call_error(ACTION, name, &error),
            },
            Err(error) => CallError::new(Failure::Refused, ACTION, name, &error.to_string()),
        };
        if error.failure != Failure::Refused {
            return BuildStart::Unknown(error);
        }
        let cause = match error.status {
            _ if is_named(&error, "ServiceQuotaExceededException") => BuildFault::Quota,
            Some(403) => BuildFault::Denied,
            _ => BuildFault::NotStarted,
        };
        BuildStart::Refused(cause, error)
    }

    async fn state(&self, name: &str) -> Result<ImageState> {
        let output = self.client().get_microvm_image().image_identifier(self.image_arn(name)).send().await;
        let found = if_found(output.map_err(|error| call_error("lambda:GetMicrovmImage", name, &error)))?;
        let Some(image) = found else { return Ok(ImageState::Missing) };
        Ok(match image.state {
            MicrovmImageState::CreateFailed => {
                ImageState::Failed(self.failure_reason(name, image.latest_failed_image_version).await)
            }
            MicrovmImageState::Deleting | MicrovmImageState::Deleted | MicrovmImageState::DeleteFailed => {
                ImageState::Missing
            }
            MicrovmImageState::Creating => ImageState::Building,
            _ if image.latest_active_image_version.is_some() => ImageState::Ready,
            _ => ImageState::Missing,
        })
    }

    async fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let request = self.client().list_microvm_images().name_filter(prefix).max_results(PAGE_SIZE);
        let listed = request.into_paginator().items().send().try_collect().await;
        let mut images = listed.map_err(|error| call_error("lambda:ListMicrovmImages", prefix, &error))?;
        // The filter matches anywhere in a name.
        images.retain(|image| {
            image.name.starts_with(prefix)
                && !matches!(image.state, MicrovmImageState::Deleting | MicrovmImageState::Deleted)
        });
        Ok(images.into_iter().map(|image| image.name).collect())
    }

    async fn delete(&self, name: &str) -> Result<Deletion> {
        let output = self.client().delete_microvm_image().image_identifier(self.image_arn(name)).send().await;
        match if_found(output.map_err(|error| call_error("lambda:DeleteMicrovmImage", name, &error))) {
            // AWS is reported to refuse with a ValidationException that begins so, during a build and while a VM runs.
            Err(error) if is_named(&error, "ConflictException") || error.body.contains("Cannot delete") => {
                Ok(Deletion::InUse)
            }
            outcome => outcome.map(|_| Deletion::Done),
        }
    }
}

impl LambdaMicrovms {
    /// The request names no version of the base image, so each build takes the newest.
    fn build_request(
        &self,
        pool: &Pool,
        name: &str,
        context_key: &str,
    ) -> Result<CreateMicrovmImageFluentBuilder, BuildError> {
        // The SDK has no name for x86 yet.
        let architecture = types::Architecture::from(match pool.architecture {
            Architecture::X86_64 => "X86_64",
            Architecture::Arm64 => "ARM_64",
        });
        let at_build = MicrovmImageHooks::builder()
            .ready(HookState::Enabled)
            .ready_timeout_in_seconds(BUILD_HOOK_SECONDS)
            .validate(HookState::Enabled)
            .validate_timeout_in_seconds(BUILD_HOOK_SECONDS);
        let at_run = MicrovmHooks::builder()
            .run(HookState::Enabled)
            .run_timeout_in_seconds(RUN_HOOK_SECONDS)
            .terminate(HookState::Enabled)
            .terminate_timeout_in_seconds(TERMINATE_HOOK_SECONDS);
        let hooks = Hooks::builder()
            .port(HOOK_PORT)
            .microvm_image_hooks(at_build.build())
            .microvm_hooks(at_run.build());
        let memory = types::Resources::builder().minimum_memory_in_mib(pool.size.memory_mib as i32);
        Ok(self
            .client()
            .create_microvm_image()
            .name(name)
            .client_token(name)
            .description(format!("Pool {} of Muster's stack {}", pool.name, self.resources.deployment.stack))
            .base_image_arn(self.arn("aws", "microvm-image:al2023-1"))
            .set_build_role_arn(self.resources.build_role.clone())
            .code_artifact(CodeArtifact::Uri(format!("s3://{}/{context_key}", self.resources.bucket)))
            .cpu_configurations(CpuConfiguration::builder().architecture(architecture).build()?)
            .resources(memory.build()?)
            .additional_os_capabilities(Capability::All)
            .egress_network_connectors(self.connector("INTERNET_EGRESS"))
            .environment_variables("MUSTER_HOOK_PORT", HOOK_PORT.to_string())
            .hooks(hooks.build())
            .logging(self.logging(format!("{}/build/{name}", pool.name))))
    }

    /// Returns why a build failed, which only the list of an image's builds tells.
    async fn failure_reason(&self, name: &str, version: Option<String>) -> String {
        const NO_REASON: &str = "AWS gives no reason";
        let Some(version) = version else { return NO_REASON.into() };
        let request = self.client().list_microvm_image_builds().image_identifier(self.image_arn(name));
        match request.image_version(version).send().await {
            Ok(builds) => {
                builds.items.into_iter().find_map(|build| build.state_reason).unwrap_or(NO_REASON.into())
            }
            Err(error) => {
                format!(
                    "its reason is unknown, as {}",
                    call_error("lambda:ListMicrovmImageBuilds", name, &error)
                )
            }
        }
    }
}
