//! Carries ECS's task events to the reconciler, as EventBridge does.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use muster::embedded::forward_task_events;
use muster_sandbox::aws::Aws;

use super::{Functions, lock};

pub struct TaskEvents(Mutex<Shared<BoxFuture<'static, ()>>>);

impl TaskEvents {
    pub fn new(aws: &Aws, functions: Arc<Functions>) -> Self {
        let forwarding =
            forward_task_events(aws.ecs().subscribe(), move |event| functions.task_changed(event));
        Self(Mutex::new(tokio::task::unconstrained(forwarding).boxed().shared()))
    }

    /// Forwards each event as it comes.
    pub async fn forward(self: Arc<Self>) {
        poll_fn(|context| lock(&self.0).poll_unpin(context)).await;
    }

    /// Returns once every event so far has started its invocation.
    pub fn flush(&self) {
        let forwarding = lock(&self.0);
        forwarding.clone().now_or_never();
    }
}
