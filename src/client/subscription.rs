//! A queue that receives a namespace's events.

use crate::{
    amqp::{self, Broker, Channel, Connection, Consume, Consumer, ReadLimits},
    protocol::Namespace,
};

/// A reader that falls this far behind loses the oldest events.
const BACKLOG_BYTES: u32 = 16 << 20;
const PREFETCH: u16 = 64;

/// It has a connection of its own, so that dropping it deletes its queue.
pub(crate) struct Subscription {
    _connection: Connection,
    channel: Channel,
    consumer: Consumer,
}

impl Subscription {
    /// `name` is what the management UI calls the connection.
    pub async fn open(
        broker: &Broker,
        namespace: &Namespace,
        name: &str,
        topics: &[String],
    ) -> amqp::Result<Subscription> {
        let open = async |connection: Connection| {
            let (channel, queue) = (connection.channel().await?, unique_queue(namespace));
            channel.declare_exclusive(&queue, BACKLOG_BYTES).await?;
            for topic in topics {
                channel.bind(&queue, &namespace.events(), topic).await?;
            }
            let how = Consume { queue: &queue, tag: name, prefetch: Some(PREFETCH), from: None };
            let consumer = channel.consume(how).await?;
            Ok(Subscription { _connection: connection, channel, consumer })
        };
        broker.connect_and(name, ReadLimits::BY_PREFETCH, open).await
    }

    /// The next event's JSON.
    pub async fn next(&mut self) -> amqp::Result<Vec<u8>> {
        let delivery = self.consumer.next().await?;
        // If this fails, so does the next read.
        let _ = self.channel.ack(delivery.tag).await;
        Ok(delivery.body)
    }
}

/// A name for an exclusive queue, which no other has had.
pub(super) fn unique_queue(namespace: &Namespace) -> String {
    // The thread's generator could have been seeded by the program, alike in every process.
    let random = || std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0);
    namespace.reply_queue(&format!("{:016x}{:08x}", random(), random() as u32))
}
