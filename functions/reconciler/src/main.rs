//! The reconciler function: the schedule, ECS's task events, MicroVMs' reports, the stack's deletion, and operators'
//! requests.

use lambda_runtime::{Error, LambdaEvent, service_fn};
use muster_aws::Function;
use muster_aws::cloudformation::ResourceRequest;
use muster_aws::cloudwatch::metrics_line;
use muster_aws::ecs::EcsTask;
use serde::Deserialize;
use serde_json::Value;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    muster_engine::logging::to_stdout();
    let function = muster_aws::function_from_env().await?;
    lambda_runtime::run(service_fn(|event| handle(&function, event))).await
}

async fn handle(
    Function { engine, transport }: &Function,
    LambdaEvent { payload, context }: LambdaEvent<Value>,
) -> Result<Value, Error> {
    let until = muster_aws::lambda::last_pass_at(context.deadline, engine.clock().now());
    if let Some(request) = payload.get("operator") {
        return Ok(serde_json::to_value(engine.operate(request).await)?);
    }
    // An error makes Lambda deliver the event again.
    if payload.get("ResponseURL").is_some() {
        ResourceRequest::deserialize(&payload)?.handle(engine, &**transport).await?;
    } else if payload["detail-type"] == "Object Created" {
        engine.report_written(&String::deserialize(&payload["detail"]["object"]["key"])?, until).await?;
    } else if payload["detail-type"] == "ECS Task State Change" {
        let task = EcsTask::deserialize(&payload["detail"])?.to_task(engine.clock().now());
        engine.task_changed(&task, until).await?;
    } else {
        engine
            .reconcile(until, |metrics| {
                println!("{}", metrics_line(&metrics, &engine.deployment.stack, engine.clock().now()))
            })
            .await;
    }
    Ok(Value::Null)
}
