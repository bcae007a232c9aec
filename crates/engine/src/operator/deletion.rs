//! Deletes the images, which CloudFormation does not know of, when it deletes the stack.

use super::Unanswered;
use super::switch::{Position, switch};
use crate::Engine;

pub(crate) async fn delete_images(engine: &Engine) -> Result<(), String> {
    try_to_delete(engine).await.map_err(|Unanswered(why)| why)
}

async fn try_to_delete(engine: &Engine) -> Result<(), Unanswered> {
    // After an update that removed the last pool of MicroVMs, the function already has the new config.
    let is_stack_going = engine.config.has_microvms();
    if is_stack_going {
        // This keeps a scheduled run that is still under way from starting another build.
        switch(engine, None, Position::Draining).await?;
    }
    let mut has_vms = false;
    for services in engine.forges.values() {
        let snapshot = services.records.snapshot().await?;
        has_vms |=
            snapshot.records().runners.values().any(|runner| runner.is_microvm() && runner.holds_place());
    }
    let in_use = match engine.forges.values().next() {
        Some(services) if !has_vms => services.upkeep.images.delete_all().await?,
        _ => Vec::new(),
    };
    let why = match in_use.first() {
        // The schedule goes on, and deletes the rest as they come free.
        _ if !is_stack_going => return Ok(()),
        _ if has_vms => "MicroVMs are still running; wait for them with `muster drain`".into(),
        Some(image) => format!("image {image} is being built or has a VM; wait for that to end"),
        None => return Ok(()),
    };
    Err(Unanswered(format!("{why}, and delete the stack again")))
}
