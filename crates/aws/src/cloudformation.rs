//! The custom resource through which CloudFormation has the reconciler delete the MicroVM images.

use http::Request;
use muster_core::text::truncated;
use muster_core::time::seconds;
use muster_engine::Engine;
use muster_engine::error::{CallError, Failure, Result};
use muster_engine::ports::transport::Transport;
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ResourceRequest {
    request_type: String,
    /// A presigned address, which is left out of errors.
    #[serde(rename = "ResponseURL")]
    response_url: String,
    stack_id: String,
    request_id: String,
    logical_resource_id: String,
}

impl ResourceRequest {
    /// Does what is asked, and tells CloudFormation the outcome. Only a deletion has anything to do.
    pub async fn handle(&self, engine: &Engine, transport: &dyn Transport) -> Result<()> {
        let outcome = if self.request_type == "Delete" { engine.delete_images().await } else { Ok(()) };
        let response = json!({
            "Status": if outcome.is_ok() { "SUCCESS" } else { "FAILED" },
            "Reason": truncated(&outcome.err().unwrap_or_default(), 1000),
            // With any other id after an update, CloudFormation would delete the earlier resource.
            "PhysicalResourceId": "microvm-images",
            "StackId": self.stack_id,
            "RequestId": self.request_id,
            "LogicalResourceId": self.logical_resource_id,
        });
        let failed = |why: &str| {
            let address = self.response_url.split('?').next().unwrap_or_default();
            CallError::new(Failure::Unknown, "PUT", address, &why.replace(&self.response_url, address))
        };
        let request = Request::put(&self.response_url).body(response.to_string().into());
        let sending = transport.send(request.map_err(|error| failed(&error.to_string()))?);
        let sent =
            tokio::time::timeout(seconds(15), sending).await.map_err(|_| failed("no answer in 15s"))?;
        let reply = sent.map_err(|error| failed(&error.to_string()))?;
        if reply.status().is_success() {
            return Ok(());
        }
        let request_id = reply.headers().get("x-amz-request-id").and_then(|id| id.to_str().ok());
        Err(failed(&String::from_utf8_lossy(reply.body())).answered(reply.status().as_u16(), request_id))
    }
}
