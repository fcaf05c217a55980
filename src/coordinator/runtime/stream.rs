//! The journal's stream, on a connection that reads nobody else's messages.

use std::sync::Arc;

use tracing::warn;

use super::{Config, Error, timeouts::Timeout};
use crate::{
    amqp::{
        self, Channel, Connection, Consume, Consumer, Delivery, Message, Offset, ReadLimits,
        topology::Queue,
    },
    coordinator::journal::{Retention, Start},
};

/// Records are up to 1 MiB each.
pub(super) const PREFETCH: u16 = 64;

pub(super) struct Stream {
    connection: Arc<Connection>,
    queue: String,
    consumer_tag: String,
    /// Without confirms: reading a record back proves more.
    appends: Channel,
    subscription: Option<Subscription>,
}

struct Subscription {
    channel: Channel,
    consumer: Consumer,
    /// Delivery tags.
    taken: u64,
    acked: u64,
    ack_every: u64,
}

/// A message, and its offset.
pub(super) type Entry = (u64, Vec<u8>);

impl Stream {
    pub async fn open(config: &Config) -> Result<Stream, Error> {
        let name = config.connection_name("journal");
        let connection = Arc::new(config.broker.connect(&name, ReadLimits::BY_PREFETCH).await?);
        let needed = Retention::retained_bytes(config.settings.max_stored_bytes);
        let queue =
            Queue::journal(&config.settings.namespace, config.journal_bytes.unwrap_or(needed));
        match connection.channel().await?.declare(&queue).await {
            Err(amqp::Error::Differs(how)) => {
                check_fit(&queue.name, &how, config.journal_bytes.is_none().then_some(needed))?;
            }
            declared => declared?,
        }
        let appends = connection.channel().await?;
        let consumer_tag = config.settings.name.clone();
        Ok(Stream { connection, queue: queue.name, consumer_tag, appends, subscription: None })
    }

    pub fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }

    pub async fn seek(&mut self, start: Start) -> amqp::Result<()> {
        self.seek_with(start, PREFETCH).await
    }

    pub async fn seek_with(&mut self, start: Start, prefetch: u16) -> amqp::Result<()> {
        if let Some(old) = self.subscription.take() {
            old.channel.close().await;
        }
        let from = Some(match start {
            Start::First => Offset::First,
            Start::Last => Offset::Last,
            Start::At(offset) => Offset::At(offset),
        });
        let how =
            Consume { queue: &self.queue, tag: &self.consumer_tag, prefetch: Some(prefetch), from };
        let channel = self.connection.channel().await?;
        let consumer = channel.consume(how).await.map_err(|error| match error {
            amqp::Error::Differs(why) if why.contains("replica") => amqp::Error::Differs(format!(
                "{why}; use another node, or run `rabbitmq-streams add_replica {} NODE`",
                self.queue
            )),
            other => other,
        })?;
        let ack_every = prefetch.div_ceil(4).into();
        self.subscription = Some(Subscription { channel, consumer, taken: 0, acked: 0, ack_every });
        Ok(())
    }

    /// The offset of the oldest record that the broker still has.
    pub fn first_offset(&self) -> impl Future<Output = Option<u64>> + use<> {
        let (connection, queue, tag) =
            (self.connection.clone(), self.queue.clone(), self.consumer_tag.clone());
        async move {
            let how =
                Consume { queue: &queue, tag: &tag, prefetch: Some(1), from: Some(Offset::First) };
            let channel = connection.channel().await.ok()?;
            let mut consumer = channel.consume(how).await.ok()?;
            let first = Timeout::wait(&connection, consumer.next()).await;
            channel.close().await;
            first?.ok()?.offset()
        }
    }

    pub async fn append(&self, record: Vec<u8>) -> amqp::Result<()> {
        let message = Message { persistent: true, ..Message::to_queue(&self.queue, record) };
        self.appends.publish(&[message]).await
    }

    /// Safe to cancel. `None` is a message so foreign that not even its offset can be read.
    pub async fn next(&mut self) -> amqp::Result<Option<Entry>> {
        let Some(subscription) = &mut self.subscription else {
            return std::future::pending().await;
        };
        let delivery: Delivery = subscription.consumer.next().await?;
        subscription.taken = delivery.tag;
        let offset = delivery.offset();
        if offset.is_none() {
            warn!("ignoring an unreadable message in the journal");
        }
        Ok(offset.map(|offset| (offset, delivery.body)))
    }

    /// Asks for more, once enough has been taken.
    pub async fn replenish(&mut self) -> amqp::Result<()> {
        self.ack_past(self.subscription.as_ref().map_or(1, |it| it.ack_every)).await
    }

    /// The broker's ack timeout applies to streams too.
    pub async fn ack_all(&mut self) -> amqp::Result<()> {
        self.ack_past(1).await
    }

    async fn ack_past(&mut self, count: u64) -> amqp::Result<()> {
        if let Some(it) = self.subscription.as_mut().filter(|it| it.taken - it.acked >= count) {
            it.channel.ack_through(it.taken).await?;
            it.acked = it.taken;
        }
        Ok(())
    }
}

/// `how` is the broker's word on an argument that differs, which is the only way to read one.
fn check_fit(queue: &str, how: &str, needed_bytes: Option<u64>) -> Result<(), Error> {
    if how.contains("'x-queue-type'") {
        return Err(Error::Unfit(format!(
            "the queue {queue} is not a stream; delete it, or choose another namespace"
        )));
    }
    let current =
        how.rsplit_once("but current is").filter(|_| how.contains("'x-max-length-bytes'"));
    let bytes = current.and_then(|(_, value)| value.split('\'').nth(1)?.parse::<u64>().ok());
    match bytes.zip(needed_bytes) {
        Some((bytes, needed)) if bytes < needed => Err(Error::Unfit(format!(
            "the stream {queue} was declared to retain {bytes} bytes, and this --max-stored needs \
             {needed}; lower --max-stored, or raise the stream's max-length-bytes with a policy \
             and give that figure as --journal-size"
        ))),
        _ => Ok(()),
    }
}
