//! The calls about images. Each image has one version, with one build.

use std::collections::BTreeMap;
use std::io::{Cursor, Read};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use zip::ZipArchive;

use super::api::{Outcome, image_arn, invalid};
use super::input::{self, CreateMicrovmImage};
use super::{Microvms, Recipe};
use crate::aws::{epoch_seconds, lock};
use crate::images::{Image, Refusal, Status};

pub(super) const VERSION: &str = "1.0";
const DELETION_TIME: Duration = Duration::from_millis(200);

impl Microvms {
    pub(super) fn create_image(&self, body: &Value) -> Outcome {
        let input: CreateMicrovmImage = input::parse(body)?;
        let mut state = lock(&self.state);
        input.check(&state.settings.connectors)?;
        let name = input.name;
        let is_repeat = state.images.all.get(&name).is_some_and(|image| image.details.request == *body);
        if !is_repeat {
            let location =
                input.code_artifact.uri.strip_prefix("s3://").and_then(|path| path.split_once('/'));
            let archive = location.and_then(|(bucket, key)| self.s3.object(bucket, key));
            let archive = archive.ok_or_else(|| invalid("codeArtifact.uri names no object"))?;
            let recipe = Arc::new(Recipe {
                files: unzip(&archive.body).unwrap_or_default(),
                environment: input.environment_variables,
                hook_port: input.hooks.port,
                memory_mib: input.resources[0].memory_mib,
                request: body.clone(),
            });
            state.images.create(&name, recipe.clone(), Timestamp::now())?;
            let (service, host, name) = (self.clone(), state.host.clone(), name.clone());
            state.spawn(async move {
                let outcome = if recipe.files.contains_key("Dockerfile") {
                    host.build(recipe).await
                } else {
                    Err("The archive has no Dockerfile at its root".into())
                };
                lock(&service.state).images.finish_build(&name, outcome);
            });
        }
        let mut reply = summary(&name, &state.images.all[&name]);
        reply["imageVersion"] = VERSION.into();
        reply["baseImageArn"] = input.base_image_arn.into();
        reply["buildRoleArn"] = input.build_role_arn.into();
        reply["codeArtifact"] = body["codeArtifact"].clone();
        Ok(reply)
    }

    pub(super) fn get_image(&self, name: &str) -> Outcome {
        Ok(summary(name, lock(&self.state).images.all.get(name).ok_or(Refusal::NotFound)?))
    }

    /// The filter matches anywhere in a name.
    pub(super) fn list_images(&self, filter: Option<&str>) -> Vec<Value> {
        let state = lock(&self.state);
        let listed = state.images.all.iter().filter(|(name, _)| name.contains(filter.unwrap_or_default()));
        listed.map(|(name, image)| summary(name, image)).collect()
    }

    pub(super) fn build_of(&self, name: &str) -> Outcome {
        let state = lock(&self.state);
        let image = state.images.all.get(name).ok_or(Refusal::NotFound)?;
        let architecture = &image.details.request["cpuConfigurations"][0]["architecture"];
        let mut build = json!({
            "imageArn": image_arn(name),
            "imageVersion": VERSION,
            "buildId": "1",
            "buildState": if image.status == Status::Creating { "IN_PROGRESS" } else { "SUCCESSFUL" },
            "architecture": architecture,
            "chipset": if architecture == "ARM_64" { "GRAVITON" } else { "INTEL" },
            "chipsetGeneration": "1",
            "createdAt": epoch_seconds(image.created_at),
        });
        if let Status::CreateFailed(reason) = &image.status {
            build["buildState"] = "FAILED".into();
            build["stateReason"] = reason.as_str().into();
        }
        Ok(build)
    }

    pub(super) fn delete_image(&self, name: &str) -> Outcome {
        let mut state = lock(&self.state);
        let arn = image_arn(name);
        let has_live_vms = state.live_vms().any(|vm| vm.launch.image_identifier == arn);
        state.images.begin_deletion(name, has_live_vms)?;
        let (service, name) = (self.clone(), name.to_owned());
        state.spawn(async move {
            tokio::time::sleep(DELETION_TIME).await;
            lock(&service.state).images.all.remove(&name);
        });
        Ok(json!({"imageIdentifier": arn, "state": "DELETING"}))
    }
}

fn summary(name: &str, image: &Image<Arc<Recipe>>) -> Value {
    let (state, version) = match image.status {
        Status::Creating => ("CREATING", None),
        Status::Created => ("CREATED", Some("latestActiveImageVersion")),
        Status::CreateFailed(_) => ("CREATE_FAILED", Some("latestFailedImageVersion")),
        Status::Deleting => ("DELETING", None),
    };
    let created_at = epoch_seconds(image.created_at);
    let mut summary =
        json!({"imageArn": image_arn(name), "name": name, "state": state, "createdAt": created_at});
    if let Some(field) = version {
        summary[field] = VERSION.into();
    }
    summary
}

fn unzip(archive: &[u8]) -> anyhow::Result<BTreeMap<String, Vec<u8>>> {
    let mut archive = ZipArchive::new(Cursor::new(archive))?;
    let mut files = BTreeMap::new();
    for position in 0..archive.len() {
        let mut file = archive.by_index(position)?;
        let mut contents = Vec::new();
        file.read_to_end(&mut contents)?;
        files.insert(String::from_utf8(file.name_raw().into())?, contents);
    }
    Ok(files)
}
