//! The delivery of the forge's webhooks to the webhook function.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use muster_sandbox::forge::{Delivery, ForgeServer};

use super::{Functions, lock};

const AT_ONCE: usize = 4;

#[derive(Clone, Copy, Debug)]
pub enum Webhooks {
    Deliver,
    Drop,
    Double,
    /// Webhooks are kept for the test to deliver, alter or reorder.
    Hold,
}

pub struct WebhookSender {
    forge: Arc<ForgeServer>,
    state: Mutex<State>,
}

struct State {
    handling: Webhooks,
    due: VecDeque<Delivery>,
    under_way: usize,
    held: Vec<Delivery>,
}

impl WebhookSender {
    pub fn new(forge: Arc<ForgeServer>, handling: Webhooks) -> Self {
        Self {
            forge,
            state: Mutex::new(State { handling, due: VecDeque::new(), under_way: 0, held: Vec::new() }),
        }
    }

    pub fn set(&self, handling: Webhooks) {
        self.sorted().handling = handling;
    }

    pub fn take_held(&self) -> Vec<Delivery> {
        std::mem::take(&mut self.sorted().held)
    }

    pub fn is_empty(&self) -> bool {
        let state = self.sorted();
        state.due.is_empty() && state.under_way == 0
    }

    pub async fn deliver_to(self: Arc<Self>, functions: Arc<Functions>) {
        futures::future::join_all([(); AT_ONCE].map(|()| self.carry(&functions))).await;
    }

    /// Delivers webhooks as they come. It never retries one, because neither forge does.
    async fn carry(&self, functions: &Functions) {
        loop {
            let Some(delivery) = self.next() else {
                tokio::time::sleep(Duration::from_millis(20)).await;
                continue;
            };
            functions.deliver(&delivery).await;
            lock(&self.state).under_way -= 1;
        }
    }

    fn next(&self) -> Option<Delivery> {
        let mut state = self.sorted();
        state.due.pop_front().inspect(|_| state.under_way += 1)
    }

    /// Returns the state, once everything that the forge has sent so far has been delivered, dropped or held.
    fn sorted(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        for delivery in self.forge.with(|forge, _| forge.take_deliveries()) {
            match state.handling {
                Webhooks::Deliver => state.due.push_back(delivery),
                Webhooks::Drop => {}
                Webhooks::Double => state.due.extend([delivery.clone(), delivery]),
                Webhooks::Hold => state.held.push(delivery),
            }
        }
        state
    }
}
