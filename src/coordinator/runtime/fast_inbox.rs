//! The fast inbox: a classic queue for callers that resend, which costs them no sync of the disk.
//!
//! It belongs to the inbox's connection, and has a new routing key each time. So it goes when its
//! leader does, and no call that a caller has sent again can turn up in it later.

use std::{sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::{Config, REDECLARE_EVERY};
use crate::{
    amqp::{self, Channel, Connection, Consume, Consumer, Delivery},
    coordinator::store::Name,
    protocol::Namespace,
};

const QUEUE_BYTES: u32 = 1 << 30;
const PREFETCH: u16 = 4_000;
/// Acks only ask for more, so they need not wait for the journal.
const ACK_EVERY: u64 = 32;
const ACK_WITHIN: Duration = Duration::from_secs(1);

pub(super) struct FastInbox {
    pub routing_key: Name,
    channel: Channel,
    consumer: Consumer,
    /// The last delivery, if it is not acked, and when it came.
    unacked: Option<(u64, Instant)>,
    _binding: AbortOnDropHandle<()>,
}

impl FastInbox {
    pub async fn open(connection: &Arc<Connection>, config: &Config) -> amqp::Result<FastInbox> {
        let (namespace, tag) = (&config.settings.namespace, &config.settings.name);
        let routing_key = Name::from(format!("fast.{:016x}", fastrand::u64(..)));
        let (channel, queue) = (connection.channel().await?, &namespace.fast_inbox(&routing_key));
        channel.declare_exclusive(queue, QUEUE_BYTES).await?;
        bind(&channel, namespace, &routing_key).await?;
        let consumer =
            channel.consume(Consume { queue, tag, prefetch: Some(PREFETCH), from: None }).await?;
        let binding = keep_bound(connection.clone(), namespace.clone(), routing_key.clone());
        let _binding = AbortOnDropHandle::new(tokio::spawn(binding));
        Ok(FastInbox { routing_key, channel, consumer, unacked: None, _binding })
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> amqp::Result<Delivery> {
        loop {
            let due = self.unacked.map(|(_, came)| came + ACK_WITHIN);
            tokio::select! {
                biased;
                delivery = self.consumer.next() => {
                    let delivery = delivery?;
                    self.unacked = Some((delivery.tag, Instant::now()));
                    if delivery.tag.is_multiple_of(ACK_EVERY) {
                        self.ack();
                    }
                    if delivery.routing_key() != Namespace::ANYONE {
                        return Ok(delivery);
                    }
                }
                () = async { sleep_until(due.unwrap_or_else(Instant::now)).await }, if due.is_some() => self.ack(),
            }
        }
    }

    /// An ack that fails has lost its channel, which the consumer notices.
    fn ack(&mut self) {
        if let Some((tag, _)) = self.unacked.take() {
            self.channel.ack_through(tag).now_or_never();
        }
    }
}

/// A deleted exchange takes its bindings with it. Until this has mended that, callers use the inbox.
async fn keep_bound(connection: Arc<Connection>, namespace: Namespace, routing_key: Name) {
    loop {
        tokio::time::sleep(REDECLARE_EVERY).await;
        if let Ok(channel) = connection.channel().await {
            let _ = bind(&channel, &namespace, &routing_key).await;
        }
    }
}

async fn bind(channel: &Channel, namespace: &Namespace, routing_key: &str) -> amqp::Result<()> {
    let (queue, exchange) = (namespace.fast_inbox(routing_key), namespace.exchange());
    channel.bind(&queue, exchange, routing_key).await?;
    channel.bind(&queue, exchange, Namespace::ANYONE).await
}
