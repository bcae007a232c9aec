//! The webhook function. It verifies, records and answers a delivery, and only then plans and launches.

mod gateway;

use std::cell::Cell;

use lambda_runtime::{Error, LambdaEvent, LambdaInvocation, Runtime, service_fn};
use muster_core::time::Time;
use muster_engine::FollowUp;
use tower::ServiceExt;
use tower::layer::layer_fn;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    muster_engine::logging::to_stdout();
    let engine = &muster_aws::function_from_env().await?.engine;
    let pending: &Cell<Option<(FollowUp, Time)>> = &Cell::new(None);

    let handler = service_fn(|event: LambdaEvent<gateway::Request>| async move {
        let mut answer = event.payload.deliver_to(engine).await;
        let until = muster_aws::lambda::last_pass_at(event.context.deadline, engine.clock().now());
        pending.set(answer.follow_up.take().map(|follow_up| (follow_up, until)));
        Ok::<_, Error>(gateway::response(&answer))
    });
    // This layer wraps the posting of the response, and Lambda freezes the process only once it returns.
    let after_answering = layer_fn(|service| {
        ServiceExt::<LambdaInvocation>::and_then(service, move |()| async move {
            if let Some((follow_up, until)) = pending.take() {
                engine.follow_up(follow_up, until).await;
            }
            Ok::<_, Error>(())
        })
    });
    Runtime::new(handler).layer(after_answering).run().await
}
