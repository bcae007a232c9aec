//! The reconciler function: the schedule, ECS's task events, and operators' requests.

use lambda_runtime::{Error, LambdaEvent, service_fn};
use muster_engine::Engine;
use muster_engine::compute::Task;
use serde::Deserialize;
use serde_json::Value;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    muster_engine::logging::to_stdout();
    let engine = muster_engine::aws::engine_from_env().await?;
    lambda_runtime::run(service_fn(|event| handle(&engine, event))).await
}

async fn handle(
    engine: &Engine,
    LambdaEvent { payload, context }: LambdaEvent<Value>,
) -> Result<Value, Error> {
    let until = muster_engine::aws::last_pass_at(context.deadline, engine.clock().now());
    if let Some(request) = payload.get("operator") {
        return Ok(serde_json::to_value(engine.operate(request).await)?);
    }
    if payload["detail-type"] == "ECS Task State Change" {
        // An error makes Lambda deliver the event again.
        engine.task_changed(&Task::deserialize(&payload["detail"])?, until).await?;
    } else {
        engine
            .reconcile(until, |metrics| {
                println!("{}", metrics.to_emf(&engine.deployment.stack, engine.clock().now()))
            })
            .await;
    }
    Ok(Value::Null)
}
