//! Asking the broker whether a caller is bound to a kind's exchange, by a probe through that.

use std::{sync::Arc, time::Duration};

use tokio::{sync::Semaphore, time::sleep};
use tracing::debug;

use super::{pool::Pool, queues::Queues};
use crate::amqp::{self, Confirmation, Link, Message};

const CHECKS_IN_FLIGHT: usize = 32;
const CONFIRM_WITHIN: Duration = Duration::from_secs(3);
/// The caller takes again at once, which must not spin.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(250);

pub(super) struct Bindings {
    pool: Pool,
    checking: Semaphore,
    queues: Arc<Queues>,
}

impl Bindings {
    pub fn new(link: Arc<Link>, queues: Arc<Queues>) -> Bindings {
        Bindings { pool: Pool::new(link), checking: Semaphore::new(CHECKS_IN_FLIGHT), queues }
    }

    /// `None` if the broker cannot say.
    pub async fn check(&self, caller: &str, exchange: &str) -> Option<bool> {
        match self.probe(caller, exchange).await {
            Ok(Some(Confirmation::Routed)) => return Some(true),
            Ok(Some(Confirmation::Returned)) => return Some(false),
            // An answer sent to a missing exchange closes the channel that all answers share.
            Err(amqp::Error::NotFound(_)) => {
                let _ = self.queues.declare(self.queues.namespace.worker_of(exchange)?).await;
                return Some(false);
            }
            other => debug!(%caller, "cannot check its binding: {other:?}"),
        }
        sleep(PAUSE_AFTER_FAILURE).await;
        None
    }

    async fn probe(&self, caller: &str, exchange: &str) -> amqp::Result<Option<Confirmation>> {
        let _permit = self.checking.acquire().await;
        let lease = self.pool.take().await?;
        let probe = Message::to_exchange(exchange, caller, Vec::new());
        let probe = [Message { expiration: Some(Duration::ZERO), ..probe }];
        let confirmed = lease.channel.publish_within(&probe, CONFIRM_WITHIN).await?.pop().flatten();
        if confirmed.is_some() {
            self.pool.give_back(lease);
        }
        Ok(confirmed)
    }
}
