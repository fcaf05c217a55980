//! The leader's own consumers of work queues, through which takers get the jobs that are there.

use std::{collections::HashMap, sync::Arc};

use tokio::{sync::mpsc, task::JoinSet};
use tracing::{debug, warn};

use super::queues::Queues;
use crate::{
    amqp::{self, Channel, Consume, Consumer, Delivery, Link, Retry},
    coordinator::{
        rules::{Input, QueuedMessage, ReadBack},
        store::Name,
    },
    protocol::{Json, limits},
};

/// Batches that may wait for the rules. Past this, the readers do too.
const BATCHES: usize = 16;

pub(super) struct Readers {
    link: Arc<Link>,
    queues: Arc<Queues>,
    /// What the management UI shows.
    tag: String,
    /// By queue. Each holds at most one order for each unacked delivery. Dropping it stops the reader.
    orders: HashMap<Name, mpsc::UnboundedSender<ReadBack>>,
    tasks: JoinSet<()>,
    read: (mpsc::Sender<Input<'static>>, mpsc::Receiver<Input<'static>>),
}

struct Reader {
    link: Arc<Link>,
    queues: Arc<Queues>,
    queue: Name,
    tag: String,
    prefetch: u16,
    orders: mpsc::UnboundedReceiver<ReadBack>,
    read: mpsc::Sender<Input<'static>>,
}

impl Readers {
    pub fn new(coordinator: &str, link: Arc<Link>, queues: Arc<Queues>) -> Readers {
        let (tag, read) = (format!("{coordinator}, for takers"), mpsc::channel(BATCHES));
        Readers { link, queues, tag, orders: HashMap::new(), tasks: JoinSet::new(), read }
    }

    pub fn carry_out(&mut self, queue: Name, order: ReadBack) {
        match order {
            ReadBack::Start { prefetch } => {
                while self.tasks.try_join_next().is_some() {}
                let (sender, orders) = mpsc::unbounded_channel();
                self.orders.insert(queue.clone(), sender);
                let (link, queues) = (self.link.clone(), self.queues.clone());
                let (tag, read) = (self.tag.clone(), self.read.0.clone());
                self.tasks.spawn(Reader { link, queues, queue, tag, prefetch, orders, read }.run());
            }
            ReadBack::Settle { .. } => drop(self.orders.get(&queue).map(|it| it.send(order))),
            ReadBack::Stop => drop(self.orders.remove(&queue)),
        }
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Option<Input<'static>> {
        self.read.1.recv().await
    }
}

impl Reader {
    async fn run(mut self) {
        let mut retry = Retry::default();
        while !self.orders.is_closed() {
            match self.consume(&mut retry).await {
                Ok(()) => return,
                Err(error) if retry.is_to_be_logged() => {
                    warn!(queue = %self.queue, "cannot read it for takers: {error}; trying again");
                }
                Err(error) => debug!(queue = %self.queue, "{error}"),
            }
            retry.pause().await;
        }
    }

    /// Returns once it is told to stop.
    async fn consume(&mut self, retry: &mut Retry) -> amqp::Result<()> {
        let queues = self.queues.clone();
        queues.declare(queues.namespace.worker_of(&self.queue).unwrap_or_default()).await?;
        let (channel, _counted) = (self.link.channel().await?, queues.count_as_own(&self.queue));
        // A quorum queue treats a tag that it has seen before as the old consumer.
        let id = fastrand::u64(..);
        let (queue, tag) = (&self.queue, &format!("{} #{id:x}", self.tag));
        let how = Consume { queue, tag, prefetch: Some(self.prefetch), from: None };
        let mut consumer = channel.consume(how).await?;
        *retry = Retry::default();
        loop {
            tokio::select! {
                first = consumer.next() => {
                    let (queue, messages) = (self.queue.clone(), batch(first?, &mut consumer)?);
                    // The receiver lives as long as this task does.
                    let _ = self.read.send(Input::Read { queue, consumer: id, messages }).await;
                }
                order = self.orders.recv() => match order {
                    Some(order) => settle(&channel, id, order).await?,
                    None => break,
                },
            }
        }
        channel.close_after_acks(&mut consumer).await;
        Ok(())
    }
}

/// This delivery, and those that have already come behind it.
fn batch(first: Delivery, consumer: &mut Consumer) -> amqp::Result<Vec<QueuedMessage>> {
    let read = |Delivery { tag, body, .. }| {
        let text = String::from_utf8(body).ok().filter(|text| text.len() <= limits::BODY_BYTES);
        QueuedMessage { tag, job: text.and_then(|text| Json::from_text(text).ok()) }
    };
    let later = std::iter::from_fn(|| consumer.try_next());
    std::iter::once(Ok(first)).chain(later).map(|delivery| delivery.map(read)).collect()
}

async fn settle(channel: &Channel, id: u64, order: ReadBack) -> amqp::Result<()> {
    // An earlier consumer's tags mean nothing now.
    if let ReadBack::Settle { consumer, rejected, acked_through } = order
        && consumer == id
    {
        for tag in rejected {
            channel.reject(tag).await?;
        }
        if let Some(tag) = acked_through {
            channel.ack_through(tag).await?;
        }
    }
    Ok(())
}
