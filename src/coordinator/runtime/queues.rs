//! Declaring and measuring work queues.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use dashmap::DashMap;
use futures_util::future::OptionFuture;
use tokio::{sync::Semaphore, time::sleep};

use super::{Config, pool::Pool};
use crate::{
    amqp::{
        self, Link,
        topology::{self, Queue},
    },
    coordinator::{rules::Depth, store::Name},
    protocol::Namespace,
};

const COUNTS_IN_FLIGHT: usize = 64;
const REMEMBERED: usize = 10_000;
/// If a deleted queue is back before RabbitMQ 3.10 has cancelled its consumers, they stay
/// subscribed, and whatever is sent to them never arrives.
const STAY_DELETED_FOR: Duration = Duration::from_secs(1);

pub(super) struct Queues {
    link: Arc<Link>,
    /// For counts, which a busy queue needs many times a second.
    channels: Pool,
    counting: Semaphore,
    pub namespace: Namespace,
    /// Workers whose queues this coordinator has declared.
    declared: Mutex<HashSet<String>>,
    /// How many consumers this coordinator has of each queue.
    own_consumers: DashMap<Name, u32>,
    /// By a hash of the worker. A second declare can return while the first is still starting the
    /// queue.
    declaring: [tokio::sync::Mutex<()>; 32],
}

pub(super) struct OwnConsumer<'a> {
    queues: &'a Queues,
    queue: Name,
}

impl Drop for OwnConsumer<'_> {
    fn drop(&mut self) {
        self.queues.own_consumers.remove_if_mut(&self.queue, |_, count| {
            *count -= 1;
            *count == 0
        });
    }
}

impl Queues {
    pub fn new(config: &Config, link: Arc<Link>) -> Queues {
        Queues {
            channels: Pool::new(link.clone()),
            counting: Semaphore::new(COUNTS_IN_FLIGHT),
            link,
            namespace: config.settings.namespace.clone(),
            declared: Mutex::default(),
            own_consumers: DashMap::new(),
            declaring: Default::default(),
        }
    }

    /// The kind's queue and its exchange. Always asks the broker: either may have been deleted.
    pub async fn declare(&self, worker: &str) -> amqp::Result<()> {
        let _alone = self.lock_kind(worker).await;
        let queue = Queue::work(&self.namespace, worker);
        let was_declared = self.declared().contains(worker);
        if was_declared && self.count(&queue.name).await?.is_none() {
            sleep(STAY_DELETED_FOR).await;
        }
        topology::declare_kind(&*self.link.connection().await?, &queue).await?;
        let mut declared = self.declared();
        if declared.len() == REMEMBERED {
            declared.clear();
        }
        declared.insert(worker.into());
        Ok(())
    }

    pub async fn declare_once(&self, worker: &str) -> amqp::Result<()> {
        let is_declared = self.declared().contains(worker);
        if is_declared { Ok(()) } else { self.declare(worker).await }
    }

    /// Whether it is a work queue that this coordinator has yet to declare.
    pub fn is_undeclared(&self, queue: &str) -> bool {
        self.namespace.worker_of(queue).is_some_and(|worker| !self.declared().contains(worker))
    }

    /// A queue that does not exist is empty.
    pub async fn measure(&self, queue: &str) -> amqp::Result<Depth> {
        // A count can fail the whole connection if it meets a queue that is still starting.
        let undeclared = self.namespace.worker_of(queue).filter(|_| self.is_undeclared(queue));
        let _alone = OptionFuture::from(undeclared.map(|worker| self.lock_kind(worker))).await;
        let own = || self.own_consumers.get(queue).map_or(0, |count| *count);
        let (own_before, counted) = (own(), self.count(queue).await?);
        let (ready, consumers) = counted.unwrap_or_default();
        Ok(Depth { ready, consumers: consumers.saturating_sub(own().max(own_before)) })
    }

    /// Measures leave one consumer of the queue out, until what this returns is dropped.
    pub fn count_as_own(&self, queue: &Name) -> OwnConsumer<'_> {
        *self.own_consumers.entry(queue.clone()).or_default() += 1;
        OwnConsumer { queues: self, queue: queue.clone() }
    }

    async fn count(&self, queue: &str) -> amqp::Result<Option<(u32, u32)>> {
        let _permit = self.counting.acquire().await;
        let borrowed = self.channels.take().await?;
        match borrowed.channel.count(queue).await {
            Err(amqp::Error::NotFound(why)) if why.contains("no queue") => Ok(None),
            counted => counted.inspect(|_| self.channels.give_back(borrowed)).map(Some),
        }
    }

    async fn lock_kind(&self, worker: &str) -> tokio::sync::MutexGuard<'_, ()> {
        let stripe = crc32fast::hash(worker.as_bytes()) as usize % self.declaring.len();
        self.declaring[stripe].lock().await
    }

    fn declared(&self) -> MutexGuard<'_, HashSet<String>> {
        self.declared.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
