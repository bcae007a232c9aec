//! Deletes a stack whose first deployment failed, which CloudFormation refuses to update.

use anyhow::{Result, bail};
use aws_config::SdkConfig;
use aws_sdk_cloudformation::Client;
use aws_sdk_cloudformation::error::ProvideErrorMetadata;
use aws_sdk_cloudformation::types::{DeletionMode, Stack, StackStatus};
use muster_aws::call_error;
use muster_core::time::{minutes, seconds};

use crate::terminal::{paragraph, say, tell};

/// Deletes the stack if it has never been created. Such a stack holds no credentials, records or running jobs.
pub async fn delete_if_never_created(sdk: &SdkConfig, name: &str) -> Result<()> {
    let client = Client::new(sdk);
    let stack = match once_settled(&client, name).await {
        Ok(Some(stack)) => stack,
        Ok(None) => return Ok(()),
        // SAM reads the stack too, and reports whatever is really in the way.
        Err(error) => {
            tell(&paragraph(
                "warning: ",
                &format!("cannot tell whether an earlier deployment failed: {error}"),
            ));
            return Ok(());
        }
    };
    // A failed update ends in UPDATE_ROLLBACK_COMPLETE or UPDATE_ROLLBACK_FAILED, never in one of these.
    if !matches!(stack.stack_status(), Some(StackStatus::RollbackComplete | StackStatus::RollbackFailed)) {
        return Ok(());
    }
    say(&format!("The first deployment of stack {name} failed. Deleting what is left of it."));
    // The stack is deleted by id, so that one which somebody creates under the same name meanwhile is safe.
    let id = stack.stack_id().unwrap_or(name);
    let Some(reason) = delete(&client, id, None).await? else { return Ok(()) };

    // The reconciler can write to the bucket before the rollback, and CloudFormation deletes only an empty one.
    // The new stack's bucket gets another name.
    if let Some(reason) = delete(&client, id, Some(DeletionMode::ForceDeleteStack)).await? {
        bail!(
            "cannot delete stack {name} ({reason}); delete it in CloudFormation's console, and run this again"
        );
    }
    tell(&paragraph(
        "warning: ",
        &format!("{reason} The stack is gone; delete what it left behind by hand."),
    ));
    Ok(())
}

/// Deletes the stack and waits. Returns CloudFormation's reason if the stack is still there.
async fn delete(client: &Client, id: &str, mode: Option<DeletionMode>) -> Result<Option<String>> {
    let deleted = client.delete_stack().stack_name(id).set_deletion_mode(mode).send().await;
    deleted.map_err(|error| call_error("cloudformation:DeleteStack", id, &error))?;
    let left = once_settled(client, id).await?;
    Ok(left.map(|stack| stack.stack_status_reason.unwrap_or_default()))
}

/// Waits until no rollback of the stack's creation and no deletion is under way. Returns the stack, or `None` if it
/// is gone.
async fn once_settled(client: &Client, name: &str) -> Result<Option<Stack>> {
    // Lambda can take 45 minutes to release the network interfaces of a function in a VPC.
    let deadline = tokio::time::Instant::now() + minutes(60);
    let mut announced = false;
    while tokio::time::Instant::now() < deadline {
        let stack = match client.describe_stacks().stack_name(name).send().await {
            Ok(described) => described.stacks.unwrap_or_default().pop(),
            Err(error) if error.message().is_some_and(|message| message.contains("does not exist")) => None,
            Err(error) => return Err(call_error("cloudformation:DescribeStacks", name, &error).into()),
        };
        match stack.as_ref().and_then(Stack::stack_status) {
            Some(StackStatus::RollbackInProgress | StackStatus::DeleteInProgress) => {
                if !std::mem::replace(&mut announced, true) {
                    say("Waiting for CloudFormation to remove the stack's resources.");
                }
                tokio::time::sleep(seconds(5)).await;
            }
            Some(StackStatus::DeleteComplete) => return Ok(None),
            _ => return Ok(stack),
        }
    }
    bail!(
        "stack {name} is still being rolled back or deleted after an hour; run this again once that is over"
    )
}
